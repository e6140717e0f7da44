"""Rows of the SoftSort matrix for any method, and products with them in chunks."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import is_inexact, result_dtype, working_dtype
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._order.ordering import Ordering, points_at
from jax_relax._selection.choice import Choice
from jax_relax._selection.readout import read_values
from jax_relax._selection.tables import PyTree

_WEIGHTS_AT_ONCE = 2**22


def choices(
    ordering: Ordering, slots: Array, slot_of_items: Array, chunk: Array | int = 0
) -> Choice:
    """For each of `slots` `[..., S]`, the choice of an item by `-|sorted[slot] - scores|`."""
    outcome, options = ordering.outcome(slots), ordering.options
    rows, columns = points_at(ordering.items, outcome.chosen[..., 0]), ordering.items
    differences = rows.positions[..., None] - columns.positions[..., None, :]
    if rows.residues is not None and columns.residues is not None:
        differences += rows.residues[..., None] - columns.residues[..., None, :]
    # From the order, since at a tie `abs` would give both items the same sign.
    signs = jnp.sign(slot_of_items[..., None, :] - slots[..., None]).astype(differences.dtype)
    keep = (slot_of_items < ordering.count)[..., None, :] & (slots < ordering.count)[..., None]
    logits = Logits(2 * signs * differences, keep, ordering.temperature[..., None])
    if options.key is not None:
        # `sample_mean` folds small numbers into the key, so chunks count down from the top.
        key = jax.random.fold_in(options.key, ~jnp.uint32(chunk))
        options = dataclasses.replace(options, key=key)
    method = jax.tree.map(lambda field: field[..., None], ordering.method)
    return Choice(method, logits, logits.pivot(), outcome, options)


def read_slots(values: PyTree, ordering: Ordering, slots: Array, batch_dims: int) -> PyTree:
    """Each leaf `[*batch, N, *features]` at these slots, as `[*batch, *queries, S, *features]`."""
    axis, length, slot_of_items = slots.ndim - 1, slots.shape[-1], ordering.slot_of_items()
    size = ordering.order.size
    if not isinstance(size, int) or size * length <= _WEIGHTS_AT_ONCE:
        return read_values(values, choices(ordering, slots, slot_of_items), batch_dims)

    width = max(1, _WEIGHTS_AT_ONCE // size)
    count = -(-length // width)
    padded = jnp.pad(slots, [(0, 0)] * axis + [(0, count * width - length)])
    # Once, so that the cotangents from every chunk add up in float32.
    wide = jax.tree.map(lambda x: x.astype(working_dtype(x.dtype)) if is_inexact(x) else x, values)

    @rules.recomputed
    def read(chunk: Array) -> PyTree:
        some = lax.dynamic_slice_in_dim(padded, chunk * width, width, axis)
        return read_values(wide, choices(ordering, some, slot_of_items, chunk), batch_dims)

    def joined(chunks: Array, leaf: Array) -> Array:
        x = lax.collapse(jnp.moveaxis(chunks, 0, axis), axis, axis + 2)
        x = lax.slice_in_dim(x, 0, length, axis=axis)
        return x.astype(result_dtype(leaf)) if is_inexact(x) else x

    with without_scan3():
        return jax.tree.map(joined, lax.map(read, jnp.arange(count)), values)

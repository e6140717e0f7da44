"""Gives what was read at a chosen place the gradient of a product with the choice's weights."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._core.arithmetic.products import Products
from jax_relax._core.arithmetic.reductions import any_in_batch
from jax_relax._core.derivatives import rules
from jax_relax._order.ordering import Ordering
from jax_relax._order.sort import read_in_order
from jax_relax._selection.options import Options
from jax_relax._selection.readout import Table
from jax_relax._selection.tables import mix_rows
from jax_relax._transforms.following.surrogates import attach
from jax_relax._transforms.primitives.discrete import Relaxation, Sorted
from jax_relax._transforms.tracing.guards import finite_or_zero


@functools.partial(jax.jit, static_argnames="forward_mode")
def steered(result: Array, rows: Array, weights: Array, *, forward_mode: bool) -> Array:
    """`result` `[*positions, *window]`, with the derivatives of `weights @ rows` added.

    The `weights` are `[*positions, N]` and the `rows` `[*positions, N, *window]`, both with size 1
    where positions share them. An entry of a row that is not finite counts as no change.
    """
    rank = weights.ndim - 1
    batch = [axis for axis in range(rank) if rows.shape[axis] != 1]
    order = [*batch, *(axis for axis in range(rank) if axis not in batch), rank]
    shape = [*(rows.shape[axis] for axis in batch), -1, math.prod(result.shape[rank:])]

    def change(rows: Array, weights: Array, actual: Array) -> Array:
        table = Table.of(rules.skip_cotangent(rows, forward_mode=forward_mode).reshape(shape))
        product = Products.for_table(None, rows, forward_mode).steer
        weights = jnp.broadcast_to(weights, (*actual.shape[:rank], weights.shape[-1]))

        def mixed(entries: Array) -> Array:
            total = mix_rows(product, weights.transpose(order), entries)
            return total.transpose(np.argsort(order).tolist()).reshape(actual.shape)

        @rules.recomputed
        def unchanged(values: Array, actual: Array) -> Array:
            share = mixed(~jnp.isfinite(values))
            return share * finite_or_zero(actual).astype(share.dtype)

        return mixed(table.finite) + lax.cond(
            any_in_batch(table.tainted),
            unchanged,
            lambda *args: jnp.zeros_like(unchanged(*args)),
            *lax.stop_gradient((table.values, actual)),
        )

    return attach(result, change, rows, weights, result, forward_mode=forward_mode)


def in_sorted_order(result: Array, rows: Array, weights: Sorted, relaxation: Relaxation) -> Array:
    """The same for slots of a sort, with the derivatives of `sort_by` in place of its own."""
    rank = weights.slots.ndim - 1
    shape = jnp.broadcast_shapes(weights.scores.shape, rows.shape[: rank + 1])
    scores, order = (jnp.broadcast_to(x, shape) for x in (weights.scores, weights.order))
    method, forward_mode = relaxation.method, relaxation.forward_mode
    temperature = relaxation.options.get("temperature", "auto")
    options = Options.check(shape, -1, method, temperature, None, True, None, forward_mode)
    ordering = Ordering.make(scores, options, descending=False, order=order)
    table = Table.of(rows.reshape(*rows.shape[: rank + 1], -1)).finite
    read = read_in_order(table, ordering, batch_dims=rank)
    surrogate = jnp.take_along_axis(read, weights.slots[..., None], axis=-2)
    rule = rules.register_hard(lambda result, _: result, lambda _, x: x, forward_mode=forward_mode)
    return rule(result, surrogate.reshape(result.shape).astype(result.dtype))

"""Reads a table with a choice: `weights @ table`, kept exact, cheap and clear of NaN padding."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import is_inexact, result_dtype, working_dtype
from jax_relax._core.arithmetic.products import Products
from jax_relax._core.arithmetic.reductions import any_in_batch
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._selection.choice import Choice, Outcome
from jax_relax._selection.options import Options
from jax_relax._selection.tables import PyTree, map_tables, mix_rows, per_query, read_rows


class Table(NamedTuple):
    """`[*batch, N, F]`, ready for products, in which a zero weight does not silence a NaN."""

    values: Array
    cleaned: Array  # The values with zero in place of infinities and NaN, and no gradient.
    tainted: Array  # `[*batch, N]`, True for the rows where the two differ.

    @classmethod
    def of(cls, values: Array, *, maskable: bool = True) -> Self:
        """Widens to float32 at least. If no row can be masked, none needs a cleaned copy."""
        values = values.astype(working_dtype(values.dtype))
        fixed = lax.stop_gradient(values)
        if not maskable:
            return cls(values, fixed, jnp.zeros(values.shape[:-1], bool))
        finite = jnp.isfinite(fixed)
        return cls(values, jnp.where(finite, fixed, 0), ~finite.all(axis=-1))

    @property
    def finite(self) -> Array:
        """`cleaned`, with the gradient of the values."""
        return rules.stand_in(self.cleaned, self.values)


def read_values(values: PyTree, choice: Choice, batch_dims: int) -> PyTree:
    """Each leaf `[*batch, N, *features]` as `[*batch, *queries, *features]`."""
    weights, visible, options = choice.weights(), choice.visible, choice.options

    def read(leaf: Array) -> Array:
        if options.hard:
            return read_hard(leaf, choice.outcome, steer, (weights, visible), options)
        return blend(options.products(leaf), Table.of(leaf), weights, visible).astype(
            result_dtype(leaf)
        )

    return map_tables(read, values, batch_dims)


def read_hard(
    values: Array,
    outcome: Outcome,
    steering: Callable[..., Array],
    args: tuple[Any, ...],
    options: Options,
) -> Array:
    """The chosen rows. Indexing gives the values their gradient, and `steering` the logits.

    `steering(products, table, *args)` is `steer`, or a streamed form of it.
    """
    # Past the last row, a read gives zero and its cotangent is dropped.
    index = jnp.where(outcome.exhausted | outcome.invalid, values.shape[-2], outcome.chosen)
    if not is_inexact(values):
        return read_rows(values, index)
    products, forward_mode = options.products(values), options.forward_mode

    def value(taken: Array, values: Array, outcome: Outcome, *args: Any) -> Array:
        return outcome.settle(taken)

    def surrogate(taken: Array, values: Array, outcome: Outcome, *args: Any) -> Array:
        table = Table.of(rules.skip_cotangent(values, forward_mode=forward_mode))
        return taken + steering(products, table, *args).astype(taken.dtype)

    # Widened, so that the cotangents of a row read many times add up in float32.
    wide = values.astype(working_dtype(values.dtype))
    rule = rules.register_hard(value, surrogate, forward_mode=forward_mode)
    return rule(read_rows(wide, index), wide, outcome, *args).astype(values.dtype)


def steer(products: Products, table: Table, weights: Array, visible: Array) -> Array:
    """Zero, with the derivatives of `weights @ table` that pass through the weights."""

    @rules.recomputed
    def poisoned(change: Array, tainted: Array, visible: Array) -> Array:
        # The gradient towards an unmasked row that is not finite is not finite either.
        reached = visible & per_query(tainted, visible.ndim)
        return jnp.where(visible, change, 0) * (1 + nan_where(reached, change.dtype))

    change = poisoned(rules.variation(weights), table.tainted, visible)
    return mix_rows(products.steer, change, table.finite)


def blend(products: Products, table: Table, weights: Array, visible: Array) -> Array:
    """`weights @ table` over the visible rows alone."""
    blind = ~visible.any(axis=-1, keepdims=True)
    weights = rules.select(visible, weights, 0)
    result = rules.select(blind, 0, mix_rows(products.blend, weights, table.finite))
    spill = functools.partial(_non_finite_part, products, lax.stop_gradient(table.values), visible)
    needed = any_in_batch(visible & per_query(table.tainted, visible.ndim))
    return result + lax.cond(needed, spill, lambda: jnp.zeros_like(spill())).astype(result.dtype)


def _non_finite_part(products: Products, values: Array, visible: Array) -> Array:
    """What the infinities and NaNs in the visible rows add to each result."""
    if jnp.iscomplexobj(values):
        parts = (_non_finite_part(products, part, visible) for part in (values.real, values.imag))
        return lax.complex(*(part.astype(values.real.dtype) for part in parts))

    def total(infinity: float) -> Array:
        reached = mix_rows(products.full, visible, (values == infinity) | jnp.isnan(values)) > 0
        return jnp.where(reached, infinity, 0)

    return total(jnp.inf) + total(-jnp.inf)

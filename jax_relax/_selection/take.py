"""The gather for a real-valued index."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import (
    check_flag,
    check_real,
    is_float,
    is_inexact,
    result_dtype,
    working_dtype,
)
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._selection.tables import (
    PyTree,
    check_values,
    map_tables,
    read_rows,
    resolve_batch_dims,
    table_specs,
)


def take(
    values: PyTree,
    index: ArrayLike,
    *,
    batch_dims: int | None = None,
    hard: bool = True,
    forward_mode: bool = False,
) -> PyTree:
    """`values[index]` for a real-valued index on an ordered axis, with a gradient for the index.

    With `i = floor(index)`, the soft result is `v[i] + (index - i) (v[i + 1] - v[i])`. The index
    receives that slope, or `(v[i + 1] - v[i - 1]) / 2` when it is whole. It sees neighbours only:
    where rows have no order, or the scores are at hand, prefer `gather`.

    Jaderberg, Simonyan, Zisserman and Kavukcuoglu (2015),
    [Spatial Transformer Networks](https://arxiv.org/abs/1506.02025).

    Args:
        values: An array `[*batch, N, *features]`, or a pytree of them.
        index: `[*batch, *queries]`, such as `argmax` returns. It is clamped to `[0, N - 1]`, with
            no gradient outside, and never wraps. NaN gives NaN.
        batch_dims: The number of batch axes; those of size 1 broadcast. Inferred when exactly
            one reading fits the shapes, so `[B, N, D]` with `[B]` needs `batch_dims=1`.
        hard: Read the row at `jnp.round(index)` exactly, which alone receives the gradient for
            `values`. If False, interpolate.
        forward_mode: As in `one_hot`.

    Returns:
        `[*batch, *queries, *features]` for each leaf, with dtypes as in `gather`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> values = jnp.array([0.0, 10.0, 40.0])
        >>> print(rx.take(values, 1.25), rx.take(values, 1.25, hard=False))
        10.0 17.5
        >>> print(jax.grad(rx.take, argnums=1)(values, 1.0))
        20.0
    """
    values, index = check_values(values), check_real("index", index)
    if index.dtype == bool:
        raise TypeError(
            "index must hold positions, got dtype bool. To select by a mask, use where."
        )
    selector = f"index of shape {index.shape}"
    return _take(
        values,
        index,
        batch_dims=resolve_batch_dims(batch_dims, values, index.shape, None, selector),
        hard=check_flag("hard", hard),
        forward_mode=check_flag("forward_mode", forward_mode),
    )


def _take_specs(values: PyTree, index: Array, *, batch_dims: int, **_: bool) -> PyTree:
    return table_specs(values, spec_of(index), batch_dims)


@compiled(_take_specs, static=("batch_dims", "hard", "forward_mode"))
def _take(
    values: PyTree, index: Array, *, batch_dims: int, hard: bool, forward_mode: bool
) -> PyTree:
    index = index[..., None]

    def read(table: Array) -> Array:
        dtype, last = table.dtype if hard else result_dtype(table), table.shape[-2] - 1
        wide = table.astype(working_dtype(dtype)) if jnp.issubdtype(dtype, jnp.inexact) else table
        if not is_float(index):
            clamped = jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max))
            return read_rows(wide, clamped.astype(jnp.int32)).astype(dtype)
        position = index.astype(working_dtype(index.dtype))
        position = recording.hard_step(position) if hard else position
        return _read_between(wide, position, hard, forward_mode).astype(dtype)

    return map_tables(read, values, batch_dims)


def _read_between(table: Array, index: Array, hard: bool, forward_mode: bool) -> Array:
    last, missing = table.shape[-2] - 1, jnp.isnan(index)
    clamped = jnp.clip(jnp.nan_to_num(lax.stop_gradient(index)), 0, last)
    floor, fraction = jnp.floor(clamped).astype(jnp.int32), clamped - jnp.floor(clamped)
    nearest = jnp.minimum(jnp.round(clamped).astype(jnp.int32), last)
    value = read_rows(table, jnp.where(missing, last + 1, nearest))
    if not is_inexact(table):
        return value

    # A whole index looks both ways.
    left = jnp.where(fraction == 0, jnp.maximum(floor - 1, 0), floor)
    right = jnp.minimum(floor + 1, last)
    below, above = read_rows(table, left), read_rows(table, right)
    if not hard:
        share = fraction.astype(table.dtype)
        value = jnp.where(fraction == 0, value, (1 - share) * below + share * above)
    slope = (above - below) / jnp.maximum(right - left, 1).astype(table.dtype)
    nan = nan_where(missing, table.dtype)
    slope = jnp.where(missing, nan, jnp.where(index == clamped, slope, 0))

    def surrogate(value: Array, index: Array, slope: Array) -> Array:
        return value + rules.variation(index).astype(slope.dtype) * slope

    rule = rules.register_hard(lambda value, *_: value, surrogate, forward_mode=forward_mode)
    return rule(jnp.where(missing, nan, value), index, slope)

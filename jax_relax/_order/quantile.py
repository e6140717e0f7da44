"""Quantiles, from the rows of the SoftSort matrix on either side."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arguments.axes import Axis
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._elementwise.where import where as mix
from jax_relax._methods.protocol import Method
from jax_relax._order.ordering import Ordering, check_orders, items_last
from jax_relax._order.sort import sorted_values
from jax_relax._selection.options import Options


def quantile(
    x: ArrayLike,
    q: ArrayLike,
    axis: Axis | None = None,
    *,
    keepdims: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = "auto",
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`jnp.quantile`, with a gradient for the entries near it as well as the two that set it.

    It interpolates linearly in `sort(x, ...)` at the position `q * (n - 1)`, for `n` unmasked
    entries. `q` has a gradient too.

    It takes O(N log N) time under softmax. Other methods take O(N) more for each `q`.

    Args:
        x: Real numbers of any shape. Infinities are values, and an unmasked NaN makes its row NaN.
        q: From 0 to 1: a number, or an array of them.
        axis: The axis, a tuple of them, or None for all.
        keepdims: Keep those axes, with size 1.
        method: As in `sort`.
        temperature: As in `sort`.
        where: A mask that broadcasts to `x`. Masked entries are ignored, and a fully masked row
            gives 0.
        hard: If False, the value is smoothed too. If True, the gradient for `x` interpolates two
            rows of the soft `permutation_matrix`: it is never negative, and sums to 1.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape of `q`, then that of `x` without the axes. The dtype of `x`; float32 for integers.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.quantile(jnp.array([4.0, 0.0, 2.0]), jnp.array([0.25, 1.0])))
        [1. 4.]
    """
    x, known = checks.check_real("x", x), checks.concrete("q", q)
    if known is not None and not np.all((known >= 0) & (known <= 1)):
        raise ValueError(f"q must be from 0 to 1, got {q}. For percentiles, divide by 100.")
    if axis is None and x.ndim == 0:
        x, keepdims = x[None], False
    axis = tuple(range(x.ndim)) if axis is None else axis
    options = Options.check(x.shape, axis, method, temperature, where, hard, key, forward_mode)
    check_orders("quantile", options.method)
    q, keepdims = checks.check_real("q", q), checks.check_flag("keepdims", keepdims)
    return _quantile(x, q, options, keepdims=keepdims)


def median(
    x: ArrayLike,
    axis: Axis | None = None,
    *,
    keepdims: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = "auto",
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`quantile(x, 0.5, ...)`: the middle entry, or the mean of the middle two.

    Shapes and options as in `quantile`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> x = jnp.array([1.0, 2.0, 3.0])
        >>> print(rx.median(x), rx.median(x, where=x > 1))
        2.0 2.5
    """
    return quantile(
        x,
        0.5,
        axis,
        keepdims=keepdims,
        method=method,
        temperature=temperature,
        where=where,
        hard=hard,
        key=key,
        forward_mode=forward_mode,
    )


def _quantile_spec(x: Array, q: Array, options: Options, *, keepdims: bool) -> PartitionSpec:
    return PartitionSpec(*(None,) * q.ndim, *options.row_spec(x, keepdims=keepdims))


@compiled(_quantile_spec, static=("keepdims",))
def _quantile(x: Array, q: Array, options: Options, *, keepdims: bool) -> Array:
    dtype, axes = checks.working_dtype(x.dtype), options.axes
    rows, per_row = items_last(x.astype(dtype), options)
    ordering = Ordering.make(rows, per_row, descending=False, hold_pairs=False)

    levels = lax.broadcast_to_rank(q.astype(dtype).ravel(), rows.ndim)
    valid, last = (levels >= 0) & (levels <= 1), jnp.maximum(ordering.count - 1, 0)
    position = jnp.where(valid, levels, 0) * last.astype(dtype)
    # At q = 1 the pair is the last two, so that q keeps its gradient.
    lower = jnp.minimum(position.astype(jnp.int32), jnp.maximum(last - 1, 0))
    slots = jnp.concatenate([lower, jnp.minimum(lower + 1, last)], axis=-1)
    below, above = jnp.split(sorted_values(rows, ordering, slots), 2, axis=-1)
    result = _between(below, above, position - lower.astype(dtype), options.forward_mode)
    result = jnp.moveaxis(result + nan_where(~valid, dtype), -1, 0)
    shape = axes.keepdims_shape if keepdims else axes.batch_shape
    return result.reshape(q.shape + shape).astype(checks.result_dtype(x))


def _between(below: Array, above: Array, fraction: Array, forward_mode: bool) -> Array:
    """Interpolates. A weighted sum would miss equal ends, and could fall as `fraction` rises."""
    mixed = mix(fraction, above, below, forward_mode=forward_mode)
    below, above, fraction, fixed = lax.stop_gradient((below, above, fraction, mixed))
    is_plain = (jnp.abs(below) / 2 + jnp.abs(above) / 2 < jnp.finfo(below.dtype).max / 2) & (
        fraction < 1
    )
    below, above = (jnp.where(is_plain, end, 0) for end in (below, above))
    rising = jnp.minimum(below + fraction * (above - below), above)
    return rules.stand_in(jnp.where(is_plain, rising, fixed), mixed)

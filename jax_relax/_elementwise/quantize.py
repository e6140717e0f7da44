"""Uniform quantisation with a step that can be learned."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._selection.options import logits_spec


def quantize(
    x: ArrayLike,
    step: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`step * round(clip(x / step, low, high))`, with a gradient for `x` and for `step`.

    With `v = x / step`, the derivatives are 1 for `x` and `round(v) - v` for `step` where
    `low <= v <= high`, up to rounding. Elsewhere they are 0 for `x`, and for `step` the level that
    `v` was clipped to. The step's gradient is not scaled, which an optimiser such as Adam does not
    need.

    For signed `b` bits, `low` is `-2 ** (b - 1)` and `high` is `2 ** (b - 1) - 1`. An entry on the
    first or last level has a gradient, so a step of `abs(x).max() / high` passes one to every
    entry.

    Esser, McKinstry, Bablani, Appuswamy and Modha (2020),
    [Learned Step Size Quantization](https://arxiv.org/abs/1902.08153).

    Args:
        x: Real numbers of any shape.
        step: The distance between levels: a scalar, or an array that broadcasts to `x`, such as
            one per channel. It must stay positive, so learn its logarithm; a traced step that is
            not gives NaN. Only entries of 0 may have a step of 0, as `abs(x).max()` gives them.
        low: The lowest level, in steps: -8 for signed 4 bits, -1 for ternary. Broadcasts to `x`.
        high: The highest level, in steps: 7 and 1 for those.
        key: With a PRNG key, round up or down at random, so that the mean is the clipped `x`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `x`; float32 for integers. Levels are found in float32 at least.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> x = jnp.array([-0.9, 0.125, 0.375])
        >>> print(rx.quantize(x, 0.5, -1, 1))
        [-0.5  0.   0.5]
        >>> print(jax.jacrev(rx.quantize, argnums=1)(x, 0.5, -1, 1))
        [-1.   -0.25  0.25]
    """
    x = checks.check_real("x", x)
    step = _check_step(step, x)
    low = checks.check_per_entry("low", low, x.shape)
    high = checks.check_per_entry("high", high, x.shape)
    _check_range(low, high)
    key = None if key is None else checks.check_key(key, "quantize")
    forward_mode = checks.check_flag("forward_mode", forward_mode)
    return _quantize(x, step, low, high, key, forward_mode=forward_mode)


def _check_step(given: ArrayLike, x: Array) -> Array:
    step = checks.check_per_entry("step", given, x.shape)
    known = checks.concrete("step", step)
    # An array of steps may have been computed from a channel of zeros.
    may_be_zero = not isinstance(given, int | float)
    if known is not None and not np.all(checks.is_positive(known) | (may_be_zero & (known == 0))):
        raise ValueError(f"step must be positive and finite, got {step}.")
    return step


def _check_range(low: Array, high: Array) -> None:
    lowest, highest = checks.concrete("low", low), checks.concrete("high", high)
    if lowest is not None and highest is not None and not np.all(lowest <= highest):
        raise ValueError(f"low must be at most high, got low={low} and high={high}.")


@compiled(logits_spec, static=("forward_mode",))
def _quantize(
    x: Array, step: Array, low: Array, high: Array, key: Array | None, *, forward_mode: bool
) -> Array:
    dtype = checks.working_dtype(x.dtype)
    # The step is only as exact as the dtypes that it was computed in.
    limits = [jnp.finfo(dtype), *(jnp.finfo(a.dtype) for a in (x, step) if checks.is_float(a))]
    slack = max(4 * float(limits[0].eps), *(float(limit.eps) for limit in limits))
    tiny = max(float(limit.tiny) for limit in limits)
    # A subnormal step, as a float16 one soon is, has fewer digits still.
    grain = float(jnp.finfo(checks.result_dtype(step)).smallest_subnormal)
    wide, step, low, high = (
        lax.broadcast_to_rank(a.astype(dtype), x.ndim) for a in (x, step, low, high)
    )
    wide, step, low, high = recording.hard_step((wide, step, low, high), is_sample=key is not None)
    uniform = None if key is None else jax.random.uniform(key, x.shape, dtype)
    on_grid = rules.with_tangent(
        functools.partial(_value, tiny=tiny),
        functools.partial(_tangent, tiny=tiny, slack=slack, grain=grain),
    )
    rule = rules.register(rules.protected(on_grid), forward_mode=forward_mode)
    return rule(wide, step, low, high, uniform).astype(checks.result_dtype(x))


def _levels(ratio: Array, low: Array, high: Array, uniform: Array | None) -> Array:
    clipped = jnp.clip(ratio, low, high)
    if uniform is None:
        return jnp.round(clipped)
    # `floor(clipped + uniform)` would round the sum, and now and then move an exact level.
    below = jnp.floor(clipped)
    return jnp.where(uniform < clipped - below, below + 1, below)


def _ratio(x: Array, step: Array) -> Array:
    return x / jnp.where(step == 0, 1, step)


def _validity(x: Array, step: Array, low: Array, high: Array, tiny: float) -> Array:
    """1, or NaN for a step or range that could not be refused.

    A step of 0 suits the entries so small that a step fitted to them underflows.
    """
    vanishes = (step == 0) & (jnp.abs(x) <= tiny * (high - low))
    return 1 + nan_where(~((checks.is_positive(step) | vanishes) & (low <= high)), step.dtype)


def _value(
    x: Array, step: Array, low: Array, high: Array, uniform: Array | None, *, tiny: float
) -> Array:
    return step * _validity(x, step, low, high, tiny) * _levels(_ratio(x, step), low, high, uniform)


def _tangent(
    _: Array,
    args: tuple[Any, ...],
    tangents: tuple[Any, ...],
    *,
    tiny: float,
    slack: float,
    grain: float,
) -> Array:
    (x, step, low, high, uniform), (d_x, d_step, d_low, d_high, _) = args, tangents
    ratio = lax.stop_gradient(_ratio(x, step))
    error = slack + _ratio(jnp.full_like(step, grain), lax.stop_gradient(step))
    below, above = ratio < low - error * jnp.abs(low), ratio > high + error * jnp.abs(high)
    inside = ~below & ~above & jnp.isfinite(ratio)
    levels = _levels(ratio, *lax.stop_gradient((low, high)), uniform)
    # Inside the range the error of rounding is held fixed. Outside, the level follows its bound.
    bound = jnp.where(below, rules.variation(low), rules.variation(high))
    by_step = levels + jnp.where(inside, -ratio, bound)
    change = by_step * d_step + jnp.where(inside, d_x, step * jnp.where(below, d_low, d_high))
    return change * _validity(x, step, low, high, tiny)

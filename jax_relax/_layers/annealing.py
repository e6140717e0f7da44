"""A temperature that is annealed all the way to 0, where a choice is exact and has no slope."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import concrete, is_float, unboxed, working_dtype

# It stands for 0. A second derivative divides by its square, which float32 still holds.
_COLDEST = 2.0**-60
# Compiled, a linear schedule that should end at 0 can end a rounding error below it. This is that
# error's bound, for a schedule that starts at 1 or less.
_OVERSHOOT = 1e-4


def above_zero(temperature: Any) -> ArrayLike:
    """The temperature, with the coldest usable one where it has reached 0 or underflowed."""
    known = concrete("temperature", unboxed(temperature))
    if known is not None and not np.any(_has_run_out(known)):
        return temperature
    wide = _widened(temperature)
    return jnp.where(_has_run_out(wide), _COLDEST, wide)


def scheduled(schedule: Callable[[Any], Any], step: ArrayLike) -> ArrayLike:
    """The schedule's temperature at `step`."""
    temperature = schedule(step)
    if isinstance(step, jax.core.Tracer):
        wide, start = _widened(temperature), _widened(schedule(jnp.zeros_like(step)))
        overshoots = (wide < 0) & (wide > -_OVERSHOOT * start) & jnp.isfinite(start)
        temperature = jnp.where(overshoots, 0, wide)
    return above_zero(temperature)


def as_annealed(temperature: ArrayLike) -> ArrayLike:
    """An array may be a schedule's value, and so may be 0. A plain number must be positive."""
    return above_zero(temperature) if isinstance(unboxed(temperature), Array) else temperature


def held_at_zero(scores: ArrayLike, temperature: Any, dtype: DTypeLike | None = None) -> ArrayLike:
    """`scores`, with no gradient once the temperature is 0 to `dtype`, by default their own.

    The slope is 0 there, except at a tie, where it would overflow or wreck the parameters.
    """
    if isinstance(temperature, str) or not is_float(array := jnp.asarray(scores)):
        return scores
    zero = max(_COLDEST, float(jnp.finfo(dtype or array.dtype).tiny))
    known = concrete("temperature", unboxed(temperature))
    if known is not None and np.any(known > zero):
        return scores
    return jnp.where(jnp.all(_widened(temperature) <= zero), lax.stop_gradient(array), array)


def _has_run_out(temperature: Any) -> Any:
    return (temperature > -_OVERSHOOT) & (temperature < _COLDEST)


def _widened(temperature: ArrayLike) -> Array:
    temperature = jnp.asarray(temperature)
    return temperature.astype(working_dtype(temperature.dtype))

"""Shadows: the float arrays that travel beside integers and carry their gradient.

The shadow of an index `[...]` is `[..., N]`. It has the derivatives of the choice's one-hot, and
is 1 for the classes that could have been chosen. The shadow of flags is `[..., 1]`. An entry that
no choice made has a shadow of zeros.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core import rules
from jax_relax._core.reductions import class_ids
from jax_relax._methods.protocol import Method
from jax_relax._selection.one_hot import one_hot


@dataclasses.dataclass(frozen=True)
class Relaxation:
    """The options of `relax`, and the dtype of all shadows."""

    method: Method
    temperature: ArrayLike
    forward_mode: bool
    dtype: DTypeLike

    def shadow(self, scores: Array, axis: int) -> Array:
        """The shadow of `argmax(scores, axis)`."""
        weights = one_hot(
            scores.astype(self.dtype),
            axis=axis,
            method=self.method,
            temperature=self.temperature,
            forward_mode=self.forward_mode,
        )
        return _shadow_of(weights, scores, axis)


@functools.partial(jax.jit, static_argnums=2)
def _shadow_of(weights: Array, scores: Array, axis: int) -> Array:
    visible = (scores > -jnp.inf).astype(weights.dtype)
    return jnp.moveaxis(rules.stand_in(visible, weights), axis, -1)


def attach(value: Array, change: Callable[..., Array], *args: Any, forward_mode: bool) -> Array:
    """Exactly `value`, with the derivatives of `change(*args)`, which is zero, added."""
    rule = rules.register_hard(
        lambda value, *_: value,
        lambda value, *args: value + change(*args).astype(value.dtype),
        forward_mode=forward_mode,
    )
    return rule(value, *args)


@functools.partial(jax.jit, static_argnames=("is_flags", "forward_mode"))
def cast(value: Array, shadow: Array, *, is_flags: bool, forward_mode: bool) -> Array:
    """Gives an index or flags, cast to float, the derivatives of their expected value."""

    def change(shadow: Array) -> Array:
        worth = 1 if is_flags else class_ids(shadow).astype(shadow.dtype)
        return jnp.sum(rules.variation(shadow) * worth, axis=-1)

    return attach(value, change, shadow, forward_mode=forward_mode)


@functools.partial(jax.jit, static_argnames="forward_mode")
def blend(value: Array, shadow: Array, unset: Array, chosen: Array, *, forward_mode: bool) -> Array:
    """Gives `where(flags, chosen, unset)` the derivatives of `unset + flags * (chosen - unset)`."""

    def change(shadow: Array, gap: Array) -> Array:
        flags = rules.variation(shadow)[..., 0].astype(gap.dtype)
        return flags * jnp.where(jnp.isfinite(gap), gap, 0)

    return attach(value, change, shadow, chosen - unset, forward_mode=forward_mode)


@functools.partial(jax.jit, static_argnums=2)
def compared(shadow: Array, other: Array, axis: int) -> Array:
    """The shadow of `index == other`, which is zero unless `other` is a range along `axis`."""
    shadow = jnp.expand_dims(shadow, range(other.ndim + 1 - shadow.ndim))
    row = resized(lax.slice_in_dim(shadow, 0, 1, axis=axis), other.shape[axis])
    is_range = jnp.all(other == lax.broadcasted_iota(other.dtype, other.shape, axis))
    return jnp.where(is_range, jnp.swapaxes(row, axis, -1), 0)


def moved(move: Callable[..., list[Array]], shadows: list[Array]) -> list[Array]:
    """Applies to each class of the shadows what `move` does to their values."""
    return jax.vmap(move, in_axes=-1, out_axes=-1)(*shadows)


def resized(shadow: Array, classes: int) -> Array:
    """Pads the class axis with classes that are never chosen, or cuts it short."""
    extra = classes - shadow.shape[-1]
    padding = [(0, 0, 0)] * (shadow.ndim - 1) + [(0, extra, 0)]
    return lax.pad(shadow, jnp.zeros((), shadow.dtype), padding) if extra else shadow

"""The class axes of the caller's layout, and how several become one."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array

Axis = int | Sequence[int]


@dataclasses.dataclass(frozen=True)
class ClassAxes:
    """The axes of the logits over which one choice is made."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], axis: Axis) -> Self:
        """Checks `axis` against the shape of the logits."""
        try:
            given = [operator.index(a) for a in (axis if isinstance(axis, Sequence) else [axis])]
        except TypeError:
            fix = (
                "Pass a temperature or an alpha by keyword"
                if isinstance(axis, float)
                else "Under jit, make it static; to choose over the whole array, pass "
                "tuple(range(logits.ndim))"
            )
            raise TypeError(
                f"axis must be a Python int or a tuple of them, got {axis!r}. {fix}."
            ) from None
        rank = len(shape)
        if not all(-rank <= a < rank for a in given):
            raise ValueError(
                f"axis={axis} is out of range for logits of shape {shape}. "
                "Pass the axis that holds one score per class."
            )
        axes = tuple(a % rank for a in given)
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(f"axis={axis} must name at least one axis, and each only once.")
        if any(shape[a] == 0 for a in axes):
            raise ValueError(
                f"logits of shape {shape} have an empty class axis (axis={axis}), so there is "
                "nothing to choose. Pad it to at least one class and mask the padding with where=."
            )
        return cls(shape, axes)

    @property
    def class_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[a] for a in self.axes)

    @property
    def num_classes(self) -> int:
        return math.prod(self.class_shape)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(size for a, size in enumerate(self.shape) if a not in self.axes)

    @property
    def keepdims_shape(self) -> tuple[int, ...]:
        return tuple(1 if a in self.axes else size for a, size in enumerate(self.shape))

    @property
    def axis(self) -> int:
        """Where `merge` leaves the classes, counted from the end."""
        return min(self.axes) - len(self.batch_shape) - 1

    def merge(self, x: Array) -> Array:
        """Gives an array that broadcasts to the logits one class axis, of size 1 if it can be.

        A single axis stays where it is, and so do neighbours that are named in order.
        """
        x = x.reshape((1,) * (len(self.shape) - x.ndim) + x.shape)
        x = jnp.moveaxis(x, self.axes, self._together)
        before, after = x.shape[: self._together.start], x.shape[self._together.stop :]
        if all(x.shape[a] == 1 for a in self._together):
            return x.reshape(*before, 1, *after)
        x = jnp.broadcast_to(x, before + self.class_shape + after)
        return x.reshape(*before, self.num_classes, *after)

    def split(self, x: Array) -> Array:
        """The inverse of `merge`, for an array with as many entries as the logits."""
        first = self._together.start
        x = x.reshape(self.batch_shape[:first] + self.class_shape + self.batch_shape[first:])
        return jnp.moveaxis(x, self._together, self.axes)

    @property
    def _together(self) -> range:
        return range(min(self.axes), min(self.axes) + len(self.axes))

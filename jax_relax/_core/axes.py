"""Moves between the caller's layout and rows with the classes on the last axis."""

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
            mend = (
                "Pass a temperature or an alpha by keyword"
                if isinstance(axis, float)
                else "Under jit, make it static; to choose over the whole array, pass "
                "tuple(range(logits.ndim))"
            )
            raise TypeError(
                f"axis must be a Python int or a tuple of them, got {axis!r}. {mend}."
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

    def to_rows(self, x: Array) -> Array:
        """Lays out an array that broadcasts to the logits as `[..., classes]` or `[..., 1]`."""
        x = x.reshape((1,) * (len(self.shape) - x.ndim) + x.shape)
        x = jnp.moveaxis(x, self.axes, self._last_axes)
        batch = x.shape[: -len(self.axes)]
        if all(size == 1 for size in x.shape[len(batch) :]):
            return x.reshape(*batch, 1)
        return jnp.broadcast_to(x, batch + self.class_shape).reshape(*batch, self.num_classes)

    def from_rows(self, rows: Array) -> Array:
        """Returns `[..., classes]` to the layout of the logits."""
        rows = rows.reshape(self.batch_shape + self.class_shape)
        return jnp.moveaxis(rows, self._last_axes, self.axes)

    @property
    def _last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.axes), 0))

"""One description of the many ways to read or write at an index: windows of an array."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait


class Start(NamedTuple):
    """Where the windows start on one axis: a scalar, or a column of indices `[*positions, k]`."""

    value: Value
    column: int | None

    def of(self, x: Any, *, trailing: int = 0) -> Any:
        """This column of an array that broadcasts to the value's shape, then `trailing` axes."""
        if self.column is None:
            return x
        axis = x.ndim - 1 - trailing
        return lax.index_in_dim(x, min(self.column, x.shape[axis] - 1), axis, keepdims=False)


@dataclasses.dataclass(frozen=True)
class Windows:
    """Windows `[*positions, *sizes]` of the step's first operand.

    Attributes:
        positions: The shape of the indices.
        sizes: The shape of a window, of the operand's rank.
        starts: For some axes of the operand, where each window starts.
        aligned: For others, the axis of `positions` that runs along them, as a batch axis does.
        window_axes: The axes of the result or the updates that lie within a window.
        fills: Whether a window that is out of range is dropped, and not clipped.
    """

    step: Step
    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: dict[int, Start]
    aligned: dict[int, int]
    window_axes: tuple[int, ...]
    fills: bool

    @classmethod
    def of(cls, step: Step) -> Self:
        """For a gather, a scatter or either kind of dynamic slice."""
        rank = len(step.inputs[0].shape)
        if "dimension_numbers" not in step.params:
            sizes = tuple(step.params.get("slice_sizes") or step.inputs[1].shape)
            starts = (Start(value, None) for value in step.inputs[len(step.inputs) - rank :])
            return cls(step, (), sizes, dict(enumerate(starts)), {}, tuple(range(rank)), False)
        numbers = step.params["dimension_numbers"]
        if not step.rule.write:
            window_axes, _, indexed, *batch = numbers
            sizes = tuple(step.params["slice_sizes"])
        else:
            window_axes, inserted, indexed, *batch = numbers
            lengths = iter(step.inputs[2].shape[axis] for axis in window_axes)
            sizes = tuple(1 if a in (*inserted, *batch[0]) else next(lengths) for a in range(rank))
        return cls(
            step,
            step.inputs[1].shape[:-1],
            sizes,
            dict(zip(map(int, indexed), _columns(step), strict=True)),
            dict(zip(*batch, strict=True)),
            tuple(map(int, window_axes)),
            step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP,
        )

    @property
    def updates(self) -> Value:
        """What a write puts there."""
        return self.step.inputs[2 if "dimension_numbers" in self.step.params else 1]

    def axis_along(self, dim: int) -> int | None:
        """The axis of the positions whose entry `i` is at `i` on this axis of the operand."""
        if dim not in self.starts or self.sizes[dim] != 1:
            return self.aligned.get(dim)
        value, length = self.starts[dim].value, self.step.inputs[0].shape[dim]
        axes = [a for a in range(len(self.positions)) if constants.varies(value, a)]
        fits = len(axes) == 1 and self.positions[axes[0]] == length
        return axes[0] if fits and constants.is_range(value, axes[0]) else None

    def split(self, x: Array) -> Array:
        """The step's result or updates, as `[*positions, *sizes]`."""
        trailing = range(len(self.positions), x.ndim)
        return jnp.moveaxis(x, self.window_axes, trailing).reshape(self.positions + self.sizes)

    def joined(self, x: Array, shape: tuple[int, ...]) -> Array:
        """The inverse, for a result of this shape. Axes that `x` has broadcast keep size 1."""
        rank, lengths = len(self.positions), [shape[axis] for axis in self.window_axes]
        x = x.reshape(*x.shape[:rank], *lengths, *x.shape[rank + len(self.sizes) :])
        return jnp.moveaxis(x, range(rank, len(shape)), self.window_axes)


def _columns(step: Step) -> list[Start]:
    """Indexing joins its columns. Apart, each keeps its own surrogate and its own broadcasting."""
    indices = step.inputs[1]
    source, parts = indices.made_by(Trait.CONCATENATION), [indices]
    if source and step.sees(source) and source.params["dimension"] == len(indices.shape) - 1:
        parts = source.inputs
    return [Start(part, column) for part in parts for column in range(part.shape[-1])]

"""One form for the many ways to read or write at an index: windows of an array."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.primitives import constants
from jax_relax._transforms.relax.facts import Fact, Term
from jax_relax._transforms.relax.shadows import Alternatives, Scope
from jax_relax._transforms.tracing.graph import Step, Value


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

    def term(self, term: Term) -> Term:
        """A term of the value, as one of this column."""
        last = len(self.value.shape) - 1
        if last not in term.varying:
            return term
        axes = tuple(pair for pair in term.axes if pair[0] != last)
        return dataclasses.replace(term, origin=(term.origin, self.column), axes=axes)


class Jump(NamedTuple):
    """A choice that moves the windows, and for each axis which term of its start it is."""

    term: Term
    members: dict[int, int]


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
        if step.name.startswith("dynamic"):
            sizes = tuple(step.params.get("slice_sizes") or step.inputs[1].shape)
            starts = (Start(value, None) for value in step.inputs[len(step.inputs) - rank :])
            return cls(step, (), sizes, dict(enumerate(starts)), {}, tuple(range(rank)), False)
        numbers = step.params["dimension_numbers"]
        if step.name == "gather":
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

    def jumps(self, facts: dict[Value, Fact]) -> list[Jump] | None:
        """None if a start is a number whose other values are unknown."""
        jumps: dict[Hashable, Jump] = {}
        for dim, start in self.starts.items():
            if start.value not in facts:
                continue
            if not (terms := facts[start.value].terms_of(start.value)):
                return None
            for n, term in enumerate(map(start.term, terms)):
                if not term.is_constant:
                    jumps.setdefault(term.key, Jump(term, {})).members[dim] = n
        return list(jumps.values())

    def operands(self, jumps: list[Jump]) -> list[Value]:
        return [self.starts[dim].value for jump in jumps for dim in jump.members]

    def alternatives(self, scope: Scope, jump: Jump) -> dict[int, Alternatives]:
        """For each axis that the choice moves, as `[*positions, classes]`."""
        found = {}
        for dim, n in jump.members.items():
            start, last = self.starts[dim], self.step.inputs[0].shape[dim] - self.sizes[dim]
            whole = scope.alternatives(start.value, last)[n]
            found[dim] = jax.tree.map(lambda x, start=start: start.of(x, trailing=1), whole)
        return found

    def in_form(self, x: Array) -> Array:
        """The step's result or updates, as `[*positions, *sizes]`."""
        trailing = range(len(self.positions), x.ndim)
        return jnp.moveaxis(x, self.window_axes, trailing).reshape(self.positions + self.sizes)

    def out_of_form(self, x: Array, shape: tuple[int, ...]) -> Array:
        """The inverse, for a result of this shape. Axes that `x` has broadcast keep size 1."""
        rank, lengths = len(self.positions), [shape[axis] for axis in self.window_axes]
        x = x.reshape(*x.shape[:rank], *lengths, *x.shape[rank + len(self.sizes) :])
        return jnp.moveaxis(x, range(rank, len(shape)), self.window_axes)

    def located(self, scope: Scope) -> "Places":
        """As small as can be, so that a table is never copied for each query."""
        starts, aligned = {}, dict(self.aligned)
        for dim, start in self.starts.items():
            value, length = start.value, self.step.inputs[0].shape[dim]
            if self.sizes[dim] == length and not self.fills:
                continue
            array = start.of(constants.unbroadcast(value, jnp.asarray(scope.arrays[value])))
            match [axis for axis, size in enumerate(array.shape) if size != 1]:
                case [axis] if (
                    (array.shape[axis], self.sizes[dim]) == (length, 1)
                    and axis not in aligned.values()
                    and constants.is_range(value, axis)
                ):
                    aligned[dim] = axis
                case _:
                    starts[dim] = array
        return Places(self, self.positions, starts, aligned)


@dataclasses.dataclass(frozen=True)
class Places:
    """Where windows lie at run time. An axis with neither a start nor an alignment starts at 0."""

    windows: Windows
    positions: tuple[int, ...]
    starts: dict[int, Array]
    aligned: dict[int, int]

    def for_each(self, classes: int, outcomes: dict[int, Array | None]) -> Self:
        """With a last axis of positions for the classes. None stands for `arange(classes)`."""
        starts = {dim: x[..., None] for dim, x in self.starts.items() if dim not in outcomes}
        starts |= {dim: x for dim, x in outcomes.items() if x is not None}
        in_order = {dim: len(self.positions) for dim, x in outcomes.items() if x is None}
        positions = (*self.positions, classes)
        return type(self)(self.windows, positions, starts, self.aligned | in_order)

    def read(self, operand: Array, fill: Any = 0) -> Array:
        """`[*positions, *sizes]`, with size 1 for the positions that all read the same window."""
        rank, sizes, aligned = len(self.positions), self.windows.sizes, self.aligned
        shape = [n if a in aligned.values() else 1 for a, n in enumerate(self.positions)]
        if not self.starts:
            limits = [shape[aligned[d]] if d in aligned else size for d, size in enumerate(sizes)]
            operand = lax.slice(operand, [0] * len(sizes), limits)
            batch = sorted(aligned, key=aligned.__getitem__)
            return jnp.moveaxis(operand, batch, range(len(batch))).reshape(*shape, *sizes)
        columns = {dim: jnp.asarray(start).astype(int) for dim, start in self.starts.items()}
        columns |= {dim: lax.broadcasted_iota(int, shape, axis) for dim, axis in aligned.items()}
        return lax.gather(
            operand,
            jnp.stack(jnp.broadcast_arrays(*columns.values()), axis=-1),
            lax.GatherDimensionNumbers(tuple(range(rank, rank + len(sizes))), (), tuple(columns)),
            sizes,
            mode="fill" if self.windows.fills else "clip",
            fill_value=fill,
        )


def _columns(step: Step) -> list[Start]:
    """Indexing joins its columns. Apart, each keeps its own shadow and its own broadcasting."""
    indices = step.inputs[1]
    source, parts = indices.source, [indices]
    is_joined = source is not None and source.name == "concatenate" and step.sees(source)
    if source and is_joined and source.params["dimension"] == len(indices.shape) - 1:
        parts = source.inputs
    return [Start(part, column) for part in parts for column in range(part.shape[-1])]

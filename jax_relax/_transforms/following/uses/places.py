"""Where the windows of a read or write lie, and where they would under each class of a choice."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.following.facts import Fact, Term
from jax_relax._transforms.following.surrogates import Alternatives, Scope
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.program import Value
from jax_relax._transforms.graph.windows import Windows


class Shift(NamedTuple):
    """A choice that moves the windows, and for each axis which term of its start it is."""

    term: Term
    members: dict[int, int]

    def alternatives(self, windows: Windows, scope: Scope) -> dict[int, Alternatives]:
        """For each axis that it moves, as `[*positions, classes]`."""
        found = {}
        for dim, n in self.members.items():
            start, length = windows.starts[dim], windows.step.inputs[0].shape[dim]
            whole = scope.alternatives(start.value, length - windows.sizes[dim])[n]
            found[dim] = jax.tree.map(lambda x, start=start: start.of(x, trailing=1), whole)
        return found


def shifts_of(windows: Windows, facts: dict[Value, Fact]) -> list[Shift] | None:
    """None if a start is a number whose other values are unknown."""
    shifts: dict[Hashable, Shift] = {}
    for dim, (value, column) in windows.starts.items():
        if value in facts and not facts[value].terms_of(value):
            return None
        for n, term in enumerate(facts[value].terms_of(value) if value in facts else ()):
            if (last := len(value.shape) - 1) in term.varying:
                axes = tuple(pair for pair in term.axes if pair[0] != last)
                term = dataclasses.replace(term, origin=(term.origin, column), axes=axes)
            if not term.is_constant:
                shifts.setdefault(term.key, Shift(term, {})).members[dim] = n
    return list(shifts.values())


@dataclasses.dataclass(frozen=True)
class Places:
    """Where windows lie at run time. An axis with neither a start nor an alignment starts at 0."""

    windows: Windows
    positions: tuple[int, ...]
    starts: dict[int, Array]
    aligned: dict[int, int]

    @classmethod
    def of(cls, windows: Windows, scope: Scope) -> Self:
        """As small as can be, so that a table is never copied for each query."""
        starts, aligned = {}, dict(windows.aligned)
        for dim, start in windows.starts.items():
            if windows.sizes[dim] == windows.step.inputs[0].shape[dim] and not windows.fills:
                continue
            if (axis := windows.axis_along(dim)) is not None and axis not in aligned.values():
                aligned[dim] = axis
            else:
                array = jnp.asarray(scope.arrays[start.value])
                starts[dim] = start.of(constants.unbroadcast(start.value, array))
        return cls(windows, windows.positions, starts, aligned)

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

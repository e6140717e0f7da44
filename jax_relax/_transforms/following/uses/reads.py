"""Reads and writes at a chosen index, with the gradient of `gather` over each class's result."""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._transforms.following.facts import Fact, Group, grouped, number, with_terms
from jax_relax._transforms.following.surrogates import Alternatives, Scope, Surrogate, Use
from jax_relax._transforms.following.uses.rows import in_sorted_order, steered
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.windows import Windows
from jax_relax._transforms.primitives.discrete import Sorted
from jax_relax._transforms.tracing.guards import finite_or_zero


def shifts_of(windows: Windows, facts: dict[Value, Fact]) -> list[Group] | None:
    """The choices that move the windows, by axis. None if a start's other values are unknown."""
    members = []
    for dim, (value, column) in windows.starts.items():
        if value in facts and not facts[value].terms_of(value):
            return None
        for n, term in enumerate(facts[value].terms_of(value) if value in facts else ()):
            if (last := len(value.shape) - 1) in term.varying:
                axes = tuple(pair for pair in term.axes if pair[0] != last)
                term = dataclasses.replace(term, origin=(term.origin, column), axes=axes)
            if not term.is_constant:
                members.append((term, dim, n))
    return grouped(members)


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


@dataclasses.dataclass(eq=False)
class _Indexed(Use):
    windows: Windows
    shifts: list[Group]

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> Self | None:
        windows, (output,) = Windows.of(step), step.outputs
        if not output.is_numeric or (shifts := shifts_of(windows, facts)) is None:
            return None
        if not shifts or not (windows.updates if step.rule.write else output).size:
            return cls(step, [], {}, [], windows, [])
        starts = [windows.starts[dim].value for shift in shifts for dim in shift.members]
        use = cls(step, starts, {}, [output] * output.is_inexact, windows, shifts)
        if not use.revived:
            use.facts[output] = use.fact({value: facts[value] for value in starts})
        return use

    def fact(self, starts: dict[Value, Fact]) -> Fact:
        """That of a result that is not a float."""
        raise NotImplementedError

    def _alternatives(self, scope: Scope, shift: Group, places: Places) -> tuple[Any, Places]:
        """The weights of a choice, and where the windows would be for each of its classes."""
        extra = len(places.positions) - len(self.windows.positions)  # Other choices' classes.
        found = {dim: self._along(scope, dim, n) for dim, n in shift.members.items()}
        (dim, first), *others = found.items()
        length, term = self.step.inputs[0].shape[dim], shift.term
        weights, classes = first.weights, term.classes
        outcomes = {dim: alternatives.outcomes for dim, alternatives in found.items()}
        if not others and self.windows.sizes[dim] == 1:
            if term.is_identity and classes <= length:
                outcomes[dim] = None
            elif self._is_cheaper_by_row(first, length):
                weights, classes, outcomes[dim] = self._by_row(scope, shift, first), length, None
        weights, outcomes = jax.tree.map(
            lambda x: jnp.expand_dims(x, range(x.ndim - 1, x.ndim - 1 + extra)), (weights, outcomes)
        )
        return weights, places.for_each(classes, outcomes)

    def _along(self, scope: Scope, dim: int, n: int) -> Alternatives:
        """Those of the `n`-th term of an axis's start, as `[*positions, classes]`."""
        start, length = self.windows.starts[dim], self.step.inputs[0].shape[dim]
        whole = scope.alternatives(start.value, length - self.windows.sizes[dim])[n]
        return jax.tree.map(lambda x: start.of(x, trailing=1), whole)

    def _is_cheaper_by_row(self, alternatives: Alternatives, length: int) -> bool:
        """Rows are copied for each class, and for each query that has outcomes of its own."""
        *queries, classes = alternatives.outcomes.shape
        fill = self.step.params.get("fill_value")
        is_read = not self.step.rule.write and bool(self.revived)
        is_plain = is_read and (fill is None or math.isnan(abs(fill)))
        is_repeated = length < classes or (math.prod(queries) != 1 and length <= 4 * classes)
        return is_plain and is_repeated and math.prod(self.windows.sizes) != 1

    def _by_row(self, scope: Scope, shift: Group, alternatives: Alternatives) -> Array:
        (dim,), outcomes = shift.members, alternatives.outcomes.astype(int)
        start, length = self.windows.starts[dim], self.step.inputs[0].shape[dim]
        rows = jnp.clip(outcomes, 0, length - 1)
        if self.windows.fills:  # It would read NaN, which counts as no change.
            actual = start.of(jnp.asarray(scope.arrays[start.value])).astype(int)
            rows = jnp.where(rows == outcomes, rows, actual[..., None])
        term = dataclasses.replace(shift.term, table=None)
        return scope.by_value(alternatives._replace(outcomes=rows), term, length)


@dataclasses.dataclass(eq=False)
class Read(_Indexed):
    """A gather or a dynamic slice. From a table of integers, the result is an index again."""

    def fact(self, starts: dict[Value, Fact]) -> Fact:
        moved = (shift.term.along(self._axes) for shift in self.shifts)
        return with_terms(starts.values(), (dataclasses.replace(t, table=None) for t in moved if t))

    @property
    def _axes(self) -> dict[int, int]:
        """Where the axes of the positions are in the result."""
        axes = range(len(self.step.outputs[0].shape))
        return dict(enumerate(axis for axis in axes if axis not in self.windows.window_axes))

    def run(self, scope: Scope) -> dict[Value, Surrogate]:
        windows, (output,) = self.windows, self.step.outputs
        places, surrogate = Places.of(windows, scope), []
        if self.revived:
            result = self._steered(scope, windows.split(scope.arrays[output]), places, self.shifts)
            scope.arrays[output] = windows.joined(result, output.shape)
            return {}
        lay_out = functools.partial(relaid, axes=self._axes, rank=len(output.shape), trailing=1)
        for shift in self.shifts:
            weights, others = self._alternatives(scope, shift, places)
            rows = jnp.moveaxis(self._read(scope, others), len(windows.positions), -1)
            outcomes = windows.joined(rows, output.shape)
            surrogate.append(Alternatives(jax.tree.map(lay_out, weights), outcomes))
        return {output: tuple(surrogate)}

    def _steered(self, scope: Scope, result: Array, places: Places, shifts: list[Group]) -> Array:
        relaxation = scope.relaxation
        for count, shift in enumerate(shifts):
            weights, others = self._alternatives(scope, shift, places)
            rows = self._read(scope, others)
            if isinstance(weights, Sorted) and len(self.shifts) == 1:
                return in_sorted_order(result, rows, weights, relaxation)
            # In `table[i, j]`, the rows that j chooses among depend on i in their turn.
            if earlier := [s for s in shifts[:count] if s.members.keys().isdisjoint(shift.members)]:
                rows = jnp.broadcast_to(rows, others.positions + self.windows.sizes)
                rows = self._steered(scope, rows, others, earlier)
            weights = scope.dense(weights)
            result = steered(result, rows, weights, forward_mode=relaxation.forward_mode)
        return result

    def _read(self, scope: Scope, places: Places) -> Array:
        table = jnp.asarray(scope.arrays[self.step.inputs[0]])
        return places.read(table, self.step.params.get("fill_value"))


@dataclasses.dataclass(eq=False)
class Write(_Indexed):
    """A scatter or a dynamic update: `x + one_hot * (written - x)`, added up over the updates."""

    def fact(self, starts: dict[Value, Fact]) -> Fact:
        fact = number(starts, is_flag=self.step.outputs[0].is_bool)
        # A choice moves a count from one entry to another.
        adds_one = bool(constants.known_scalar(self.windows.updates) == 1)
        return dataclasses.replace(fact, is_ordinal=fact.is_ordinal or adds_one)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        write, rank = self.step.rule.write, len(self.windows.positions)
        assert write is not None
        target = scope.as_float(self.step.inputs[0])
        updates = jnp.expand_dims(self.windows.split(scope.as_float(self.windows.updates)), rank)
        total = jnp.zeros_like(target)
        for shift in self.shifts:
            weights, others = self._alternatives(scope, shift, Places.of(self.windows, scope))
            old, add_back = jax.vjp(others.read, target)
            gaps = write(old, updates) - old
            weights = jnp.expand_dims(scope.dense(weights), range(rank + 1, old.ndim))
            change = rules.summed_to(weights * finite_or_zero(gaps), lax.stop_gradient(old))
            total += add_back(change)[0]
        return {self.step.outputs[0]: total}

"""Reads and writes at a chosen index, with the gradient of `gather` over each class's result."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._transforms.following.facts import Fact, number, with_terms
from jax_relax._transforms.following.surrogates import Alternatives, Scope, Surrogate, varied
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.following.uses.places import Places, Shift, shifts_of
from jax_relax._transforms.following.uses.rows import in_sorted_order, steered
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.windows import Windows
from jax_relax._transforms.primitives.discrete import Sorted
from jax_relax._transforms.tracing.guards import finite_or_zero


@dataclasses.dataclass(eq=False)
class _Indexed(Use):
    windows: Windows
    shifts: list[Shift]

    def _alternatives(self, scope: Scope, shift: Shift, places: Places) -> tuple[Any, Places]:
        """The weights of a choice, and where the windows would be for each of its classes."""
        extra = len(places.positions) - len(self.windows.positions)  # Other choices' classes.
        found = shift.alternatives(self.windows, scope)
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

    def _is_cheaper_by_row(self, alternatives: Alternatives, length: int) -> bool:
        return False

    def _by_row(self, scope: Scope, shift: Shift, alternatives: Alternatives) -> Array:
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

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> "Read | None":
        windows, (output,) = Windows.of(step), step.outputs
        if not output.is_numeric or (shifts := shifts_of(windows, facts)) is None:
            return None
        operands = _starts(windows, shifts)
        if not shifts or not output.size or output.is_inexact:
            return cls(
                step, operands, {}, step.outputs if shifts and output.size else [], windows, shifts
            )
        moved = (shift.term.along(_result_axes(windows)) for shift in shifts)
        terms = tuple(dataclasses.replace(term, table=None) for term in moved if term)
        fact = with_terms((facts[value] for value in operands), terms)
        return cls(step, operands, {output: fact}, [], windows, shifts)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        windows, (output,) = self.windows, self.step.outputs
        places, rank, surrogate = Places.of(windows, scope), len(windows.positions), []
        lay_out = functools.partial(
            relaid, axes=_result_axes(windows), rank=len(output.shape), trailing=1
        )
        for shift in self.shifts:
            weights, others = self._alternatives(scope, shift, places)
            rows = jnp.moveaxis(self._read(scope, others), rank, -1)
            outcomes = windows.joined(rows, output.shape)
            surrogate.append(Alternatives(jax.tree.map(lay_out, weights), outcomes))
        return {output: tuple(surrogate)}

    def results(self, scope: Scope) -> dict[Value, Array]:
        windows, (output,) = self.windows, self.step.outputs
        result = windows.split(scope.arrays[output])
        result = self._steered(scope, result, Places.of(windows, scope), self.shifts)
        return {output: windows.joined(result, output.shape)}

    def _steered(self, scope: Scope, result: Array, places: Places, shifts: list[Shift]) -> Array:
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

    def _is_cheaper_by_row(self, alternatives: Alternatives, length: int) -> bool:
        """Rows are copied for each class, and for each query that has outcomes of its own."""
        *queries, classes = alternatives.outcomes.shape
        fill = self.step.params.get("fill_value")
        is_plain = self.step.outputs[0].is_inexact and (fill is None or math.isnan(abs(fill)))
        is_repeated = length < classes or (math.prod(queries) != 1 and length <= 4 * classes)
        return is_plain and is_repeated and math.prod(self.windows.sizes) != 1


@dataclasses.dataclass(eq=False)
class Write(_Indexed):
    """A scatter or a dynamic update: `x + one_hot * (written - x)`, added up over the updates."""

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> "Write | None":
        windows, (output,) = Windows.of(step), step.outputs
        if not output.is_numeric or (shifts := shifts_of(windows, facts)) is None:
            return None
        if not shifts or not windows.updates.size:
            return cls(step, [], {}, [], windows, [])
        operands = _starts(windows, shifts)
        if output.is_inexact:
            return cls(step, operands, {}, [output], windows, shifts)
        fact = number({value: facts[value] for value in operands}, is_flag=output.is_bool)
        # A choice moves a count from one entry to another.
        adds_one = bool(constants.known_scalar(windows.updates) == 1)
        fact = dataclasses.replace(fact, is_ordinal=fact.is_ordinal or adds_one)
        return cls(step, operands, {output: fact}, [], windows, shifts)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        return {self.step.outputs[0]: self._change(scope)}

    def results(self, scope: Scope) -> dict[Value, Array]:
        (output,), forward_mode = self.step.outputs, scope.relaxation.forward_mode
        return {
            output: varied(scope.arrays[output], self._change(scope), forward_mode=forward_mode)
        }

    def _change(self, scope: Scope) -> Array:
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
            total += add_back(
                rules.summed_to(weights * finite_or_zero(gaps), lax.stop_gradient(old))
            )[0]
        return total


def _result_axes(windows: Windows) -> dict[int, int]:
    """Where the axes of the positions are in the step's result."""
    axes = range(len(windows.step.outputs[0].shape))
    return dict(enumerate(axis for axis in axes if axis not in windows.window_axes))


def _starts(windows: Windows, shifts: list[Shift]) -> list[Value]:
    return [windows.starts[dim].value for shift in shifts for dim in shift.members]

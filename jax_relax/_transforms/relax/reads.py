"""Reads and writes at a chosen index, with the gradient of `gather` over each class's result."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.axes import relaid
from jax_relax._transforms.primitives.discrete import Sorted
from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.relax.facts import Fact, number, with_terms
from jax_relax._transforms.relax.guards import finite_or_zero
from jax_relax._transforms.relax.rows import in_sorted_order, steered
from jax_relax._transforms.relax.shadows import Alternatives, Scope, Shadow, varied
from jax_relax._transforms.relax.uses import Use
from jax_relax._transforms.relax.windows import Jump, Places, Windows
from jax_relax._transforms.tracing.graph import Step, Value


@dataclasses.dataclass(eq=False)
class _Indexed(Use):
    windows: Windows
    jumps: list[Jump]

    def _alternatives(self, scope: Scope, jump: Jump, places: Places) -> tuple[Any, Places]:
        """The weights of a choice, and where the windows would be for each of its classes."""
        extra = len(places.positions) - len(self.windows.positions)  # Other choices' classes.
        found = self.windows.alternatives(scope, jump)
        (dim, first), *others = found.items()
        length, term = self.step.inputs[0].shape[dim], jump.term
        weights, classes = first.weights, term.classes
        outcomes = {dim: alternatives.outcomes for dim, alternatives in found.items()}
        if not others and self.windows.sizes[dim] == 1:
            if term.is_identity and classes <= length:
                outcomes[dim] = None
            elif self._is_cheaper_by_row(first, length):
                weights, classes, outcomes[dim] = self._by_row(scope, jump, first), length, None
        weights, outcomes = jax.tree.map(
            lambda x: jnp.expand_dims(x, range(x.ndim - 1, x.ndim - 1 + extra)), (weights, outcomes)
        )
        return weights, places.for_each(classes, outcomes)

    def _is_cheaper_by_row(self, alternatives: Alternatives, length: int) -> bool:
        return False

    def _by_row(self, scope: Scope, jump: Jump, alternatives: Alternatives) -> Array:
        (dim,), outcomes = jump.members, alternatives.outcomes.astype(int)
        start, length = self.windows.starts[dim], self.step.inputs[0].shape[dim]
        rows = jnp.clip(outcomes, 0, length - 1)
        if self.windows.fills:  # It would read NaN, which counts as no change.
            actual = start.of(jnp.asarray(scope.arrays[start.value])).astype(int)
            rows = jnp.where(rows == outcomes, rows, actual[..., None])
        return scope.by_value(alternatives._replace(outcomes=rows), jump.term, length)


@dataclasses.dataclass(eq=False)
class Read(_Indexed):
    """A gather or a dynamic slice. From a table of integers, the result is an index again."""

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> "Read | None":
        windows, (output,) = Windows.of(step), step.outputs
        if not output.is_numeric or (jumps := windows.jumps(facts)) is None:
            return None
        operands = windows.operands(jumps)
        if not jumps or not output.size or output.is_inexact:
            return cls(
                step, operands, {}, step.outputs if jumps and output.size else [], windows, jumps
            )
        moved = (jump.term.along(_result_axes(windows)) for jump in jumps)
        terms = tuple(dataclasses.replace(term, table=None) for term in moved if term)
        fact = with_terms((facts[value] for value in operands), terms)
        return cls(step, operands, {output: fact}, [], windows, jumps)

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        windows, (output,) = self.windows, self.step.outputs
        places, rank, shadow = windows.located(scope), len(windows.positions), []
        lay_out = functools.partial(
            relaid, axes=_result_axes(windows), rank=len(output.shape), trailing=1
        )
        for jump in self.jumps:
            weights, others = self._alternatives(scope, jump, places)
            rows = jnp.moveaxis(self._read(scope, others), rank, -1)
            outcomes = windows.out_of_form(rows, output.shape)
            shadow.append(Alternatives(jax.tree.map(lay_out, weights), outcomes))
        return {output: tuple(shadow)}

    def results(self, scope: Scope) -> dict[Value, Array]:
        windows, (output,) = self.windows, self.step.outputs
        result = windows.in_form(scope.arrays[output])
        result = self._steered(scope, result, windows.located(scope), self.jumps)
        return {output: windows.out_of_form(result, output.shape)}

    def _steered(self, scope: Scope, result: Array, places: Places, jumps: list[Jump]) -> Array:
        relaxation = scope.relaxation
        for count, jump in enumerate(jumps):
            weights, others = self._alternatives(scope, jump, places)
            rows = self._read(scope, others)
            if isinstance(weights, Sorted) and len(self.jumps) == 1:
                return in_sorted_order(result, rows, weights, relaxation)
            # In `table[i, j]`, the rows that j chooses among depend on i in their turn.
            if earlier := [j for j in jumps[:count] if j.members.keys().isdisjoint(jump.members)]:
                rows = jnp.broadcast_to(rows, others.positions + self.windows.sizes)
                rows = self._steered(scope, rows, others, earlier)
            weights = scope.dense(weights)
            result = steered(result, rows, weights, forward_mode=relaxation.forward_mode)
        return result

    def _read(self, scope: Scope, places: Places) -> Array:
        table = jnp.asarray(scope.arrays[self.step.inputs[0]])
        return places.read(table, self.step.params.get("fill_value"))

    def _is_cheaper_by_row(self, alternatives: Alternatives, length: int) -> bool:
        """If each query has outcomes of its own, their rows would be copied for each."""
        *queries, classes = alternatives.outcomes.shape
        fill = self.step.params.get("fill_value")
        is_plain = self.step.outputs[0].is_inexact and (fill is None or math.isnan(abs(fill)))
        is_large = math.prod(queries) != 1 and math.prod(self.windows.sizes) != 1
        return is_plain and is_large and length <= 4 * classes


@dataclasses.dataclass(eq=False)
class Write(_Indexed):
    """A scatter or a dynamic update: `x + one_hot * (written - x)`, added up over the updates."""

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> "Write | None":
        """None for a mask, too."""
        windows, (output,) = Windows.of(step), step.outputs
        if not output.is_numeric or (jumps := windows.jumps(facts)) is None:
            return None
        if not jumps or not _updates(step).size:
            return cls(step, [], {}, [], windows, [])
        if any(map(constants.is_masking, (step.inputs[0], _updates(step)))):
            return None
        operands = windows.operands(jumps)
        if output.is_inexact:
            return cls(step, operands, {}, [output], windows, jumps)
        fact = number({value: facts[value] for value in operands}, is_flag=output.is_bool)
        # A choice moves a count from one entry to another.
        fact = dataclasses.replace(fact, is_ordinal=fact.is_ordinal or _adds_flags(step))
        return cls(step, operands, {output: fact}, [], windows, jumps)

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        return {self.step.outputs[0]: self._change(scope)}

    def results(self, scope: Scope) -> dict[Value, Array]:
        (output,), forward_mode = self.step.outputs, scope.relaxation.forward_mode
        return {
            output: varied(scope.arrays[output], self._change(scope), forward_mode=forward_mode)
        }

    def _change(self, scope: Scope) -> Array:
        write, rank = rule_of(self.step).write, len(self.windows.positions)
        assert write is not None
        target = scope.as_float(self.step.inputs[0])
        updates = jnp.expand_dims(self.windows.in_form(scope.as_float(_updates(self.step))), rank)
        total = jnp.zeros_like(target)
        for jump in self.jumps:
            weights, others = self._alternatives(scope, jump, self.windows.located(scope))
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


def _updates(step: Step) -> Value:
    return step.inputs[1 if step.name == "dynamic_update_slice" else 2]


def _adds_flags(step: Step) -> bool:
    return bool(constants.known_scalar(_updates(step)) == 1)

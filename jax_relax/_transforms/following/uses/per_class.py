"""Follows a choice through a step by running the step for each class."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._transforms.following.facts import Fact, Term, with_terms
from jax_relax._transforms.following.surrogates import (
    Alternatives,
    Scope,
    Surrogate,
    expected_change,
    varied,
)
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait


class _Group(NamedTuple):
    """A term of the output, and for each operand's position that of the same term among its own."""

    term: Term
    members: dict[int, int]


@dataclasses.dataclass(eq=False)
class PerClass(Use):
    """Operands that depend on the same choice vary together, while the others keep their value."""

    groups: list[_Group]

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact]) -> "PerClass | None":
        """None if an output entry would depend on several choices of one term."""
        if step.has(Trait.LINK, Trait.CUSTOM_RULE, Trait.UNKNOWN) or step.eqn.effects:
            return None
        if not step.outputs or not all(value.is_numeric for value in step.outputs):
            return None
        groups = _groups(step, operands, keep_constants=True)
        if not groups or groups[0].term.table is None:
            groups = _groups(step, operands, keep_constants=False)
        if not groups:
            return None
        used = {step.inputs[p]: operands[p] for group in groups for p in group.members}
        fact = with_terms(used.values(), (group.term for group in groups))
        # A float that is made from an index has its gradient from then on.
        passes_on = step.has(Trait.CAST) or all(v.is_inexact for v in used)
        facts = {value: fact for value in step.outputs if passes_on or not value.is_inexact}
        revived = [value for value in step.outputs if value not in facts]
        return cls(step, list(used), facts, revived, groups)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        found = [self._alternatives(scope, group) for group in self.groups]
        return {v: tuple(each[self.step.outputs.index(v)] for each in found) for v in self.facts}

    def results(self, scope: Scope) -> dict[Value, Array]:
        results = {value: scope.arrays[value] for value in self.revived}
        for group in self.groups:
            found = dict(zip(self.step.outputs, self._alternatives(scope, group), strict=True))
            for value, result in results.items():
                weights, outcomes = found[value]
                change = expected_change(scope.dense(weights), outcomes, result)
                results[value] = varied(result, change, forward_mode=scope.relaxation.forward_mode)
        return results

    def _alternatives(self, scope: Scope, group: _Group) -> list[Alternatives]:
        step = self.step
        given = {p: scope.alternatives(step.inputs[p])[n] for p, n in group.members.items()}
        position, (weights, _) = next(iter(given.items()))
        axes = step.rule.axes(step, position)
        outcomes = [None] * len(step.outputs) if group.term.table else self._outcomes(scope, given)

        def for_output(value: Value) -> Any:
            lay_out = functools.partial(relaid, axes=axes, rank=len(value.shape), trailing=1)
            return jax.tree.map(lay_out, weights)

        return list(map(Alternatives, map(for_output, step.outputs), outcomes))

    def _outcomes(self, scope: Scope, given: dict[int, Alternatives]) -> list[Any]:
        """They stay as small as they can: what all entries share is computed once."""
        step, rule = self.step, self.step.rule
        if step.moved == step.inputs[:1] == step.inputs:
            outcomes, axes = given[0].outcomes, rule.axes(step, 0)
            if all(size == 1 or axis in axes for axis, size in enumerate(outcomes.shape[:-1])):
                return [relaid(outcomes, axes, len(v.shape), trailing=1) for v in step.outputs]
        args = list(map(jnp.asarray, lax.stop_gradient(scope.read(step.inputs))))
        shapes = [value.shape for value in step.inputs]
        if rule.is_elementwise:
            args = list(map(constants.unbroadcast, step.inputs, args))
            used = (
                given[p].outcomes.shape[:-1] if p in given else x.shape for p, x in enumerate(args)
            )
            shapes = [jnp.broadcast_shapes(*used)] * len(args)
        for position, shape in enumerate(shapes):
            x = given[position].outcomes if position in given else args[position]
            args[position] = jnp.broadcast_to(x, shape + x.shape[-1:] * (position in given))
        in_axes = [-1 if position in given else None for position in range(len(args))]
        return jax.vmap(step.bind, in_axes, out_axes=-1)(*args)


def _groups(step: Step, operands: dict[int, Fact], *, keep_constants: bool) -> list[_Group] | None:
    groups: dict[Hashable, _Group] = {}
    tables: dict[int, tuple[float, ...] | None] = {}
    for position, fact in operands.items():
        if not (terms := fact.terms_of(step.inputs[position])):
            return None
        for n, term in enumerate(terms):
            if term.is_constant and not keep_constants:
                continue
            if (moved := term.along(step.rule.axes(step, position))) is None:
                return None
            groups.setdefault(moved.key, _Group(moved, {})).members[position] = n
            tables[position] = term.table
    table = _table(step, tables) if len(groups) == 1 else None
    return [
        _Group(dataclasses.replace(term, table=table), members) for term, members in groups.values()
    ]


def _table(step: Step, tables: dict[int, tuple[float, ...] | None]) -> tuple[float, ...] | None:
    """The step's output under each class, if that can be worked out now."""
    moved = range(len(step.inputs))[step.rule.moved]
    if list(tables) == list(moved) and len(set(tables.values())) == 1:
        return tables[moved[0]]
    if step.outputs[0].is_inexact and not step.has(Trait.CAST):
        return None
    operands = []
    for position, value in enumerate(step.inputs):
        contents = tables[position] if position in tables else constants.known_scalar(value)
        if contents is None:
            return None
        operands.append(np.asarray(contents, value.aval.dtype))
    result = constants.apply_elementwise(step, operands)
    return None if result is None else tuple(result.tolist())

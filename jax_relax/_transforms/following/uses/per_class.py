"""Follows a choice through a step by running the step for each class, or each of its branches."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._transforms.following.facts import Fact, Group, grouped, with_terms
from jax_relax._transforms.following.surrogates import (
    Alternatives,
    Scope,
    Surrogate,
    Use,
)
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import holds


@dataclasses.dataclass(eq=False)
class PerClass(Use):
    """Operands that depend on the same choice vary together, while the others keep their value."""

    groups: list[Group]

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
        return dict(zip(self.step.outputs, zip(*found, strict=True), strict=True))

    def _alternatives(self, scope: Scope, group: Group) -> list[Alternatives]:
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


def _groups(step: Step, operands: dict[int, Fact], *, keep_constants: bool) -> list[Group] | None:
    members, tables = [], {}
    for position, fact in operands.items():
        if not (terms := fact.terms_of(step.inputs[position])):
            return None
        for n, term in enumerate(terms):
            if keep_constants or not term.is_constant:
                if (moved := term.along(step.rule.axes(step, position))) is None:
                    return None
                members.append((moved, position, n))
                tables[position] = term.table
    groups = grouped(members)
    table = _table(step, tables) if len(groups) == 1 else None
    return [Group(dataclasses.replace(term, table=table), members) for term, members in groups]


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


@dataclasses.dataclass(eq=False)
class Branches(Use):
    """One output of a `cond` or `switch`. Only the branch that is taken gets a cotangent."""

    @classmethod
    def plan(cls, link: Step, fact: Fact) -> "Branches | None":
        """None if it would not be safe to run the other branches."""
        (predicate, *_), (output,) = link.inputs, link.outputs
        terms = [dataclasses.replace(term, table=None) for term in fact.terms_of(predicate)]
        is_unsafe = link.eqn.effects or holds(link, Trait.WHILE, Trait.CALLBACK)
        if not terms or not output.is_numeric or is_unsafe:
            return None
        if output.is_inexact:
            return cls(link, [predicate], {}, [output])
        return cls(link, [predicate], {output: with_terms([fact], terms)}, [])

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        (predicate,), (output,), results = self.operands, self.step.outputs, self._results(scope)
        count, entries = results.shape[-1], range(len(output.shape))
        terms, surrogate = scope.facts[predicate].terms_of(predicate), []
        for term, found in zip(terms, scope.alternatives(predicate, count - 1), strict=True):
            taken = jnp.clip(found.outcomes.astype(int), 0, count - 1)
            if self.revived:  # A float needs no result for each class, but one for each branch.
                unknown = dataclasses.replace(term, table=None)
                weights = scope.by_value(found._replace(outcomes=taken), unknown, count)
            else:
                weights = scope.dense(found.weights)
            outcomes = results if self.revived else results[..., taken]
            surrogate.append(Alternatives(jnp.expand_dims(weights, entries), outcomes))
        return {output: tuple(surrogate)}

    def _results(self, scope: Scope) -> Array:
        """This output of every branch, as `[..., branches]`."""
        cond = self.step.parent
        assert cond is not None
        if cond not in scope.branch_results:
            args = lax.stop_gradient(scope.read(cond.inputs)[1:])
            scope.branch_results[cond] = [
                cond.bind(np.int32(k), *args) for k in range(len(cond.blocks))
            ]
        position = cond.outputs.index(self.step.outputs[0])
        return jnp.stack([results[position] for results in scope.branch_results[cond]], axis=-1)

"""Runs a program with surrogates beside the values that a plan names."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_relax._transforms.following.facts import Fact
from jax_relax._transforms.following.plan import Plan
from jax_relax._transforms.following.surrogates import Scope
from jax_relax._transforms.following.uses.moves import Move, surrogate_as
from jax_relax._transforms.following.uses.sources import Source
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Block, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.interpreter import Interpreter


class Reviver(Interpreter[Scope]):
    """Carries out a plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan, uses, reached = plan, plan.needed, plan.gradients.downstream(plan.revived)
        singular, self.borders = _protect(plan, reached)
        self.held = {
            (b.source, a) for a, b in plan.held if b.source and a.is_inexact and a in reached
        }
        steps = [*plan.uses, *plan.cut, *self.borders, *(step for step, _ in self.held)]
        super().__init__(steps, (value for use in uses for value in use.operands), singular)
        self.opened -= plan.cut
        self.moved = {v: f for use in uses if isinstance(use, Move) for v, f in use.facts.items()}

    def step(self, step: Step, scope: Scope) -> None:
        guarded = {value: scope.arrays[value] for value in self.borders.get(step, [])}
        scope.arrays.update({v: guards.finite(x, forward_mode=False) for v, x in guarded.items()})
        super().step(step, scope)
        is_cond = step in self.opened and step.has(Trait.COND)
        for each in [value.source for value in step.outputs] if is_cond else [step]:
            if each in self.plan.uses:
                with jaxprs.context(step.eqn):
                    self._apply(each, scope)
        scope.arrays.update(guarded)

    def bind(self, step: Step, args: list[Any]) -> list[Any]:
        if step in self.plan.cut:
            return step.bind(*lax.stop_gradient(args))
        if not any(isinstance(use, Source) for use in self.plan.uses.get(step, [])):
            pairs = zip(step.inputs, args, strict=True)
            return super().bind(
                step, [lax.stop_gradient(x) if (step, v) in self.held else x for v, x in pairs]
            )
        # So that `diagnose`, or a second `relax`, sees that this step is taken care of.
        results, discrete = step.bind(*lax.stop_gradient(args)), self.plan.analysis.results(step)
        usual = results if discrete == step.outputs else step.bind(*args)
        return [
            (results if v in discrete and not v.is_inexact else usual)[n]
            for n, v in enumerate(step.outputs)
        ]

    def extras(self, scope: Scope, values: list[Value], targets: list[Value]) -> Any:
        """The surrogate that each value must have to become its target, if it needs one."""

        def surrogate(value: Value, target: Value) -> Any:
            if target is value or target not in self.moved:
                return scope.surrogates.get(value) if target is value else None
            is_link = bool(target.made_by(Trait.MERGE))
            return surrogate_as(scope, value, self.moved[target], is_link=is_link)

        return list(map(surrogate, values, targets))

    def _apply(self, step: Step, scope: Scope) -> None:
        parts: dict[Value, list[tuple[Any, Fact]]] = {}
        for use in self.plan.uses[step]:
            for value, surrogate in use.run(scope).items():
                parts.setdefault(value, []).append((surrogate, use.facts[value]))
        for value, found in parts.items():
            if scope.facts[value].terms:
                scope.surrogates[value] = tuple(each for some, _ in found for each in some)
            else:
                variations = (scope.as_variation(*part, value) for part in found)
                scope.surrogates[value] = functools.reduce(jnp.add, variations)


def _protect(
    plan: Plan, reached: set[Value]
) -> tuple[dict[Step, list[bool]], dict[Step, list[Value]]]:
    """Among the steps that only `relax` gives a cotangent, those that `guards.py` must look after.

    They are those where a NaN could arise; and the outermost ones, with the inputs and operands
    through which it would join a gradient that worked.
    """
    analysis, borders = plan.analysis, {}
    targets = next(filter(None, map(reached.intersection, analysis.groups)), ())
    old = analysis.gradients.upstream(targets)
    new = (plan.gradients.upstream(plan.scores) & analysis.varied) - old

    def is_border(value: Value) -> bool:
        is_entry = value.source is None or value.source.has(Trait.LINK)
        return value.is_inexact and value in analysis.varied and (value in old or is_entry)

    def visit(block: Block) -> None:
        for step in block.steps:
            outputs = {value for value in step.outputs if value.is_inexact}
            if not new.isdisjoint(outputs) and old.isdisjoint(outputs):
                borders[step] = list(dict.fromkeys(filter(is_border, step.inputs)))
            elif step.blocks and guards.can_open(step):
                for inner in step.blocks:
                    visit(inner)

    if new and not plan.forward_mode:
        visit(analysis.program.main)
    return guards.find_singular(new, analysis.varied), borders

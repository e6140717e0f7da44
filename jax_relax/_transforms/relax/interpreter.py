"""Runs a program as it stands, with shadows beside the values that a plan names."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jax_relax._transforms.primitives.dataflow import routes
from jax_relax._transforms.relax import guards
from jax_relax._transforms.relax.facts import Fact
from jax_relax._transforms.relax.moves import Move, shadow_as
from jax_relax._transforms.relax.planner import Plan
from jax_relax._transforms.relax.protection import Protection
from jax_relax._transforms.relax.shadows import Scope, Shadow
from jax_relax._transforms.relax.uses import Source, Use
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Block, Step, Value

# An array and its shadow, if it needs one: what crosses the edge of a loop, branch or checkpoint.
Pair = tuple[Any, Shadow | None]


class Interpreter:
    """Opens the calls, loops and branches that it has work in, and runs all else unchanged."""

    def __init__(self, plan: Plan, protection: Protection) -> None:
        self.plan, self.protection = plan, protection
        uses = [use for uses in plan.uses.values() for use in uses]
        steps = [*plan.uses, *plan.cut, *protection.poles, *protection.borders]
        self.opened = graph.to_open(steps, (v for use in uses for v in use.operands)) - plan.cut
        self.moved = {v: f for use in uses if isinstance(use, Move) for v, f in use.facts.items()}

    def run(self, block: Block, scope: Scope) -> None:
        """Computes the values of a block whose inputs are in scope."""
        for step in block.steps:
            guarded = {
                value: scope.arrays[value] for value in self.protection.borders.get(step, [])
            }
            scope.arrays.update(
                {v: guards.finite(x, forward_mode=False) for v, x in guarded.items()}
            )
            if step not in self.opened:
                self._primitive(step, scope)
            elif step.name in graph.CALLS:
                self.run(step.blocks[0], scope)
            elif step.name == "checkpoint":
                self._checkpoint(step, scope)
            elif step.name == "cond":
                self._cond(step, scope)
            else:
                self._scan(step, scope)
            scope.arrays.update(guarded)

    def _primitive(self, step: Step, scope: Scope) -> None:
        args, uses = scope.operands(step), self.plan.uses.get(step, [])
        if step in self.protection.poles:
            with jaxprs.context(step.eqn):
                results = [guards.without_poles(step, args, self.protection.poles[step])]
        elif step in self.plan.cut:
            results = step.bind(*lax.stop_gradient(args))
        elif any(isinstance(use, Source) for use in uses):
            # So that `diagnose`, or a second `relax`, sees that this step is taken care of.
            results = step.bind(*lax.stop_gradient(args))
            if smooth := [n for n in range(len(results)) if routes(step, n)]:
                usual = step.bind(*args)
                results = [usual[n] if n in smooth else x for n, x in enumerate(results)]
        else:
            results = step.bind(*args)
        scope.arrays.update(zip(step.outputs, results, strict=True))
        with jaxprs.context(step.eqn):
            self._apply(uses, scope)

    def _apply(self, uses: list[Use], scope: Scope) -> None:
        parts: dict[Value, list[tuple[Any, Fact]]] = {}
        for use in uses:
            if use.revived:
                scope.arrays.update(use.results(scope))
            for value, shadow in use.shadows(scope).items() if use.facts else ():
                parts.setdefault(value, []).append((shadow, use.facts[value]))
        for value, found in parts.items():
            if scope.facts[value].terms:
                scope.shadows[value] = tuple(each for shadow, _ in found for each in shadow)
            else:
                variations = (scope.as_variation(*part, value) for part in found)
                scope.shadows[value] = functools.reduce(jnp.add, variations)

    def _checkpoint(self, step: Step, scope: Scope) -> None:
        def body() -> list[Pair]:
            inner = scope.inner()
            self.run(step.blocks[0], inner)
            return [(inner.arrays[value], inner.shadows.get(value)) for value in step.outputs]

        _write(scope, step.outputs, jaxprs.checkpointed(step.params, body)())

    def _cond(self, step: Step, scope: Scope) -> None:
        def branch(block: Block) -> list[Pair]:
            inner = scope.inner()
            self.run(block, inner)
            return self._pairs(inner, block.outputs, step.outputs)

        branches = [functools.partial(branch, block) for block in step.blocks]
        _write(scope, step.outputs, lax.switch(scope.arrays[step.inputs[0]], branches))
        for value in step.outputs:
            self._apply(self.plan.uses.get(value.source, []), scope)  # type: ignore[arg-type]

    def _scan(self, step: Step, scope: Scope) -> None:
        (block,), (start, stop) = step.blocks, graph.carry_span(step)
        carry, slices = block.inputs[start:stop], block.inputs[stop:]
        final, stacked = step.outputs[: len(carry)], step.outputs[len(carry) :]

        # The next step and the code after the loop may each want a shadow of the carry, or not.
        def state_of(scope: Scope, values: list[Value]) -> tuple[list[Pair], list[Any]]:
            after = self._pairs(scope, values, final)
            return self._pairs(scope, values, carry), [shadow for _, shadow in after]

        def body(state: tuple[list[Pair], Any], xs: list[Pair]) -> tuple[Any, list[Pair]]:
            inner = scope.inner()
            _write(inner, carry + slices, state[0] + xs)
            self.run(block, inner)
            updated, emitted = block.outputs[: len(carry)], block.outputs[len(carry) :]
            return state_of(inner, updated), self._pairs(inner, emitted, stacked)

        (last, final_shadows), ys = lax.scan(
            body,
            state_of(scope, step.inputs[start:stop]),
            self._pairs(scope, step.inputs[stop:], slices),
            **graph.scan_options(step),
        )
        arrays = (array for array, _ in last)
        _write(scope, step.outputs, [*zip(arrays, final_shadows, strict=True), *ys])

    def _pairs(self, scope: Scope, values: list[Value], targets: list[Value]) -> list[Pair]:
        """The `values`, each with the shadow that it must have to become its target."""

        def shadow(value: Value, target: Value) -> Shadow | None:
            if target not in self.moved:
                return None
            is_compact = target.source is not None and target.source.name != graph.RESIZE
            return shadow_as(scope, value, self.moved[target], is_link=is_compact)

        return [(scope.arrays[v], shadow(v, t)) for v, t in zip(values, targets, strict=True)]


def _write(scope: Scope, values: list[Value], pairs: Sequence[Pair]) -> None:
    for value, (array, shadow) in zip(values, pairs, strict=True):
        scope.arrays[value] = array
        if shadow is not None:
            scope.shadows[value] = shadow

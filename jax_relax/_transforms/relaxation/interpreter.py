"""Runs a program as it stands, with shadows beside the indices that a plan names."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.program import graph, jaxprs
from jax_relax._transforms.program.graph import Block, Step, Value
from jax_relax._transforms.relaxation import shadows
from jax_relax._transforms.relaxation.facts import Flags, Index, Mapped, Role, Use
from jax_relax._transforms.relaxation.reads import Read
from jax_relax._transforms.relaxation.shadows import Relaxation
from jax_relax._transforms.relaxation.tracking import MOVED, Plan

# An array and its shadow, if it needs one: what crosses the edge of a loop, branch or checkpoint.
Pair = tuple[Any, Array | None]


class _Arrays(dict[Value, Any]):
    def __missing__(self, value: Value) -> Any:
        return value.constant


class Interpreter:
    """The arrays and shadows of one scope. Inner scopes close over those of the outer."""

    def __init__(self, plan: Plan, relaxation: Relaxation) -> None:
        self.plan, self.relaxation = plan, relaxation
        self.opened = {outer for step in plan.uses for outer in step.ancestors()}
        self.arrays = _Arrays()
        self.shadows: dict[Value, Array] = {}

    def run(self, block: Block) -> None:
        """Computes the values of a block whose inputs are in scope."""
        for step in block.steps:
            if step in self.plan.uses:
                with jaxprs.context(step.eqn):
                    self._use(step, self.plan.uses[step])
            elif step not in self.opened:
                self.arrays.update(zip(step.outputs, step.bind(*self._operands(step)), strict=True))
            elif step.name in graph.CALLS:
                self.run(step.blocks[0])
            elif step.name == "checkpoint":
                self._checkpoint(step)
            elif step.name == "cond":
                self._cond(step)
            else:
                self._scan(step)

    def _use(self, step: Step, use: Use) -> None:
        args, output = self._operands(step), step.outputs[0]
        if use.role is Role.CHOOSE:
            # So that `diagnose`, or a second `relax`, sees that this choice is taken care of.
            args = lax.stop_gradient(args)
        if use.role is Role.PRODUCT:
            args = [
                self._cast(jnp.asarray(arg, output.aval.dtype), value)
                if value in use.operands
                else arg
                for value, arg in zip(step.inputs, args, strict=True)
            ]
        results = step.bind(*args)
        if use.role.gives_gradient:
            results = [self._with_gradient(step, use, results[0])]
        self.arrays.update(zip(step.outputs, results, strict=True))
        if not self.plan.shadowed.isdisjoint(step.outputs):
            for value, shadow in zip(step.outputs, self._shadows(step, use), strict=True):
                self.shadows[value] = jnp.broadcast_to(shadow, (*value.shape, shadow.shape[-1]))

    def _with_gradient(self, step: Step, use: Use, result: Array) -> Array:
        given = {value: self.shadows[value] for value in use.operands}
        forward_mode = self.relaxation.forward_mode
        if use.role is Role.CAST:
            return self._cast(result, step.inputs[0])
        if use.role is Role.BLEND:
            cases = self._operands(step)[1:]
            return shadows.blend(result, given[step.inputs[0]], *cases, forward_mode=forward_mode)
        if read := Read.of(step):
            return read.with_gradient(result, self.arrays, given, forward_mode)
        return result

    def _cast(self, result: Array, operand: Value) -> Array:
        return shadows.cast(
            result,
            self.shadows[operand],
            is_flags=isinstance(self.plan.facts[operand], Flags),
            forward_mode=self.relaxation.forward_mode,
        )

    def _shadows(self, step: Step, use: Use) -> list[Array]:
        if use.role is Role.CHOOSE:
            scores = jnp.asarray(self.arrays[step.inputs[0]])
            scores = -scores if step.name == "argmin" else scores
            return [self.relaxation.shadow(scores, step.params["axes"][0])]
        if use.role is Role.MOVE:
            return self._moved(step)
        shadow = self.shadows[use.operands[0]]
        if use.role is Role.COMPARE:
            (other,) = (value for value in step.inputs if value not in use.operands)
            shadow = shadows.compared(shadow, jnp.asarray(self.arrays[other]), use.axis)
        is_complement = use.role is Role.NEGATE or (use.role, step.name) == (Role.COMPARE, "ne")
        return [-shadow if is_complement else shadow]

    def _moved(self, step: Step) -> list[Array]:
        args, moved = self._operands(step), MOVED[step.name]

        def move(*entries: Array) -> list[Array]:
            args[moved] = entries
            return step.bind(*args)

        return shadows.moved(
            move, [self._shadow_as(v, step.outputs[0]) for v in step.inputs[moved]]
        )

    def _checkpoint(self, step: Step) -> None:
        body = functools.partial(self._call, step.blocks[0], step.outputs)
        prevent_cse = any(jax.tree.leaves(step.params["prevent_cse"]))
        recomputed = jax.checkpoint(body, prevent_cse=prevent_cse, policy=step.params["policy"])
        self._write(step.outputs, recomputed())

    def _cond(self, step: Step) -> None:
        branches = [functools.partial(self._call, block, step.outputs) for block in step.blocks]
        self._write(step.outputs, lax.switch(self.arrays[step.inputs[0]], branches))

    def _scan(self, step: Step) -> None:
        (block,), (start, stop) = step.blocks, graph.carry_span(step)
        carry, slices = block.inputs[start:stop], block.inputs[stop:]
        final, stacked = step.outputs[: len(carry)], step.outputs[len(carry) :]

        # The next step and the code after the loop may each want a shadow of the carry, or not.
        def body(state: tuple[list[Pair], Any], xs: list[Pair]) -> tuple[Any, list[Pair]]:
            scope = self._scope()
            scope._write(carry + slices, state[0] + xs)
            scope.run(block)
            updated, emitted = block.outputs[: len(carry)], block.outputs[len(carry) :]
            return scope._state(updated, carry, final), scope._pairs(emitted, stacked)

        (last, final_shadows), ys = lax.scan(
            body,
            self._state(step.inputs[start:stop], carry, final),
            self._pairs(step.inputs[stop:], slices),
            **{name: step.params[name] for name in ("length", "reverse", "unroll")},
        )
        arrays = (array for array, _ in last)
        self._write(step.outputs, [*zip(arrays, final_shadows, strict=True), *ys])

    def _state(
        self, values: list[Value], carry: list[Value], final: list[Value]
    ) -> tuple[list[Pair], list[Array | None]]:
        return self._pairs(values, carry), [shadow for _, shadow in self._pairs(values, final)]

    def _call(self, block: Block, targets: list[Value]) -> list[Pair]:
        scope = self._scope()
        scope.run(block)
        return scope._pairs(block.outputs, targets)

    def _scope(self) -> Self:
        scope = copy.copy(self)
        scope.arrays, scope.shadows = _Arrays(self.arrays), dict(self.shadows)
        return scope

    def _operands(self, step: Step) -> list[Any]:
        return [self.arrays[value] for value in step.inputs]

    def _pairs(self, values: list[Value], targets: list[Value]) -> list[Pair]:
        """The `values`, each with the shadow that it must have to become its target."""
        return [
            (self.arrays[v], self._shadow_as(v, target) if target in self.plan.shadowed else None)
            for v, target in zip(values, targets, strict=True)
        ]

    def _shadow_as(self, value: Value, target: Value) -> Array:
        fact = self.plan.facts[target]
        assert isinstance(fact, Index | Flags | Mapped)
        if value in self.shadows and type(self.plan.facts[value]) is type(fact):
            return shadows.resized(self.shadows[value], fact.classes)
        # Made from the array, so that it is spread over a mesh in the same way.
        zeros = jnp.zeros_like(self.arrays[value], self.relaxation.dtype)
        return jnp.broadcast_to(zeros[..., None], (*value.shape, fact.classes))

    def _write(self, values: list[Value], pairs: Sequence[Pair]) -> None:
        for value, (array, shadow) in zip(values, pairs, strict=True):
            self.arrays[value] = array
            if shadow is not None:
                self.shadows[value] = shadow

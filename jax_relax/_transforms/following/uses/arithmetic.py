"""Follows flags and counts through a step by doing it in floats."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core import rules
from jax_relax._transforms.following.facts import Fact, number
from jax_relax._transforms.following.surrogates import Scope, Surrogate, attach, varied
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.guards import finite_or_zero


@dataclasses.dataclass(eq=False)
class Arithmetic(Use):
    """The step has an integer or boolean result."""

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact]) -> "Arithmetic | None":
        rule, given = step.rule, {step.inputs[p]: fact for p, fact in operands.items()}
        if rule.on_floats is None or step.outputs[0].is_inexact:
            return None
        is_binary = all(v.is_bool or (v in given and given[v].is_binary(v)) for v in step.inputs)
        needs_flags = step.has(Trait.LOGIC) or step.outputs[0].is_bool
        if needs_flags and not is_binary and not step.has(Trait.SELECT):
            return None
        if not step.has(Trait.LINEAR) and not number(given, is_flag=False).is_ordinal:
            return None
        is_flag = step.outputs[0].is_bool or (is_binary and step.has(Trait.KEEPS_FLAGS))
        is_weighted = step.has(Trait.PRODUCT, Trait.DOT) and not is_binary
        fact = number(given, is_flag=is_flag, keeps_steps=not is_weighted)
        return cls(step, list(given), {step.outputs[0]: fact}, [])

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        step, rule, (output,) = self.step, self.step.rule, self.step.outputs
        if step.has(Trait.CAST):
            return {output: scope.variation(step.inputs[0])}
        args = list(map(scope.as_float, step.inputs))
        args[rule.indexed] = scope.read(step.inputs)[rule.indexed]
        assert rule.on_floats is not None
        return {
            output: jnp.broadcast_to(rules.variation(rule.on_floats(step, *args)), output.shape)
        }


@dataclasses.dataclass(eq=False)
class Cast(Use):
    """A cast to float or a matrix product, which has the derivatives of the expected value."""

    def results(self, scope: Scope) -> dict[Value, Array]:
        step, (output,) = self.step, self.step.outputs
        forward_mode = scope.relaxation.forward_mode

        def cast(array: Array, operand: Value) -> Array:
            return varied(array, scope.variation(operand), forward_mode=forward_mode)

        if step.has(Trait.CAST):
            return {output: cast(scope.arrays[output], step.inputs[0])}
        args = (
            cast(jnp.asarray(arg, output.aval.dtype), value) if value in self.operands else arg
            for value, arg in zip(step.inputs, scope.read(step.inputs), strict=True)
        )
        return {output: step.bind(*args)[0]}


@dataclasses.dataclass(eq=False)
class Blend(Use):
    """`where(flags, x, y)` of floats, with the derivatives of `y + flags * (x - y)`."""

    def results(self, scope: Scope) -> dict[Value, Array]:
        (output,), (_, unset, chosen) = self.step.outputs, scope.read(self.step.inputs)
        flags, forward_mode = scope.variation(self.operands[0]), scope.relaxation.forward_mode
        return {output: _blend(scope.arrays[output], flags, unset, chosen, forward_mode)}


@jax.jit(static_argnums=4)
def _blend(result: Array, flags: Array, unset: Array, chosen: Array, forward_mode: bool) -> Array:
    def change(flags: Array, unset: Array, chosen: Array) -> Array:
        gap = chosen - unset
        return flags.astype(gap.dtype) * finite_or_zero(gap)

    return attach(result, change, flags, unset, chosen, forward_mode=forward_mode)

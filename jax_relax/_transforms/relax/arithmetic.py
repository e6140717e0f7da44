"""Follows flags and counts through a step by doing it in floats."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core import rules
from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.relax.facts import Fact, number
from jax_relax._transforms.relax.guards import finite_or_zero
from jax_relax._transforms.relax.shadows import Scope, Shadow, attach, varied
from jax_relax._transforms.relax.uses import Use
from jax_relax._transforms.tracing.graph import Step, Value

_ON_BITS = frozenset({"and", "or", "xor", "not", "reduce_and", "reduce_or", "eq", "ne"})
_KEEP_FLAGS = frozenset({"convert_element_type", "mul", "cumprod", "reduce_prod", "max", "min"})


@dataclasses.dataclass(eq=False)
class Arithmetic(Use):
    """The step has an integer or boolean result."""

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact]) -> "Arithmetic | None":
        rule, given = rule_of(step), {step.inputs[p]: fact for p, fact in operands.items()}
        if rule.on_floats is None or step.outputs[0].is_inexact:
            return None
        is_binary = all(v.is_bool or (v in given and given[v].is_binary(v)) for v in step.inputs)
        needs_flags = step.name in _ON_BITS or step.outputs[0].is_bool
        if needs_flags and not is_binary and step.name != "select_n":
            return None
        if not rule.is_linear and not number(given, is_flag=False).is_ordinal:
            return None
        is_flag = step.outputs[0].is_bool or (is_binary and step.name in _KEEP_FLAGS)
        is_weighted = step.name in ("mul", "dot_general") and not is_binary
        fact = number(given, is_flag=is_flag, keeps_steps=not is_weighted)
        return cls(step, list(given), {step.outputs[0]: fact}, [])

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        step, rule, (output,) = self.step, rule_of(self.step), self.step.outputs
        if step.name == "convert_element_type":
            return {output: scope.variation(step.inputs[0])}
        args = list(map(scope.as_float, step.inputs))
        args[rule.indexed] = scope.operands(step)[rule.indexed]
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

        if step.name != "dot_general":
            return {output: cast(scope.arrays[output], step.inputs[0])}
        args = (
            cast(jnp.asarray(arg, output.aval.dtype), value) if value in self.operands else arg
            for value, arg in zip(step.inputs, scope.operands(step), strict=True)
        )
        return {output: step.bind(*args)[0]}


@dataclasses.dataclass(eq=False)
class Blend(Use):
    """`where(flags, x, y)` of floats, with the derivatives of `y + flags * (x - y)`."""

    @classmethod
    def plan(cls, step: Step) -> "Blend | None":
        """None for a mask."""
        if any(map(constants.is_masking, step.inputs[1:])):
            return None
        return cls(step, step.inputs[:1], {}, step.outputs)

    def results(self, scope: Scope) -> dict[Value, Array]:
        (output,), (_, unset, chosen) = self.step.outputs, scope.operands(self.step)
        flags, forward_mode = scope.variation(self.operands[0]), scope.relaxation.forward_mode
        return {output: _blend(scope.arrays[output], flags, unset, chosen, forward_mode)}


@jax.jit(static_argnums=4)
def _blend(result: Array, flags: Array, unset: Array, chosen: Array, forward_mode: bool) -> Array:
    def change(flags: Array, unset: Array, chosen: Array) -> Array:
        gap = chosen - unset
        return flags.astype(gap.dtype) * finite_or_zero(gap)

    return attach(result, change, flags, unset, chosen, forward_mode=forward_mode)

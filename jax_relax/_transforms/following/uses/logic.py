"""Logic in which a flag occurs twice, as in `a & ~(a & b)`, where products would count it twice."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from jax_relax._transforms.following.facts import Fact, number
from jax_relax._transforms.following.surrogates import Scope, Surrogate
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.graph.program import Step, Value

_MAX_STEPS = 24


@dataclasses.dataclass(eq=False)
class Logic(Use):
    """Connected steps, as one function of the `operands`. A flag's slope is what its flip changes.

    Attributes:
        inner: For each flag that is not among the operands, those that it is made from.
    """

    inner: dict[Value, list[Value]]

    @classmethod
    def plan(cls, step: Step, facts: dict[Value, Fact]) -> "Logic | None":
        """None if each flag occurs once."""

        def is_logic(each: Step | None) -> bool:
            if each is None or not each.rule.is_elementwise or not step.sees(each):
                return False
            has_terms = any(facts[value].terms for value in each.inputs if value in facts)
            return (
                not has_terms
                and bool(each.inputs)
                and all(v.is_bool for v in each.inputs + each.outputs)
            )

        flags, inner, uses = list(step.outputs), dict[Value, list[Value]](), 0
        for value in flags:
            if value.source and is_logic(value.source) and len(inner) < _MAX_STEPS:
                inner[value] = [next(filter(v.equals, flags), v) for v in value.source.inputs]
                flags += dict.fromkeys(v for v in inner[value] if v not in flags)
                uses += len(inner[value])
        given = {value: facts[value] for value in flags if value in facts and value not in inner}
        if uses < len(flags) or not given:
            return None
        operands = [value for value in flags if value not in inner]
        return cls(step, operands, {step.outputs[0]: number(given, is_flag=True)}, [], inner)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        (output,), total = self.step.outputs, scope.zeros(self.step.outputs[0])
        for flag in filter(scope.surrogates.__contains__, self.operands):
            on, off = (
                self._with(flag, state, scope).astype(total.dtype) for state in (True, False)
            )
            total += (on - off) * scope.variation(flag)
        return {output: total}

    def _with(self, flag: Value, state: bool, scope: Scope) -> Array:
        @functools.cache
        def contents(value: Value) -> Array:
            if value not in self.inner:
                return (
                    jnp.full_like(scope.arrays[value], state)
                    if value is flag
                    else scope.arrays[value]
                )
            assert value.source is not None
            return value.source.bind(*map(contents, self.inner[value]))[0]

        return contents(self.step.outputs[0])

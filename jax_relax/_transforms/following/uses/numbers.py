"""The uses that make or take a flag or a count, whose surrogate is a single array."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._transforms.following.facts import Fact, number
from jax_relax._transforms.following.surrogates import Scope, Surrogate, Use, attach, varied
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.guards import finite_or_zero

_MAX_STEPS = 24


@dataclasses.dataclass(eq=False)
class Arithmetic(Use):
    """The step has an integer or boolean result, or is a cast. It is done in floats."""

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
class Product(Use):
    """A matrix product with a float result, which has the derivatives of the expected value."""

    def run(self, scope: Scope) -> dict[Value, Surrogate]:
        (output,), args = self.step.outputs, scope.read(self.step.inputs)
        vary = functools.partial(varied, forward_mode=scope.relaxation.forward_mode)
        for n, value in enumerate(self.step.inputs):
            if value in self.operands:
                args[n] = vary(jnp.asarray(args[n], output.aval.dtype), scope.variation(value))
        scope.write([output], self.step.bind(*args))
        return {}


@dataclasses.dataclass(eq=False)
class Blend(Use):
    """`where(flags, x, y)` of floats, with the derivatives of `y + flags * (x - y)`."""

    def run(self, scope: Scope) -> dict[Value, Surrogate]:
        (output,), (_, unset, chosen) = self.step.outputs, scope.read(self.step.inputs)
        flags, forward_mode = scope.variation(self.operands[0]), scope.relaxation.forward_mode
        scope.arrays[output] = _blend(scope.arrays[output], flags, unset, chosen, forward_mode)
        return {}


@jax.jit(static_argnums=4)
def _blend(result: Array, flags: Array, unset: Array, chosen: Array, forward_mode: bool) -> Array:
    def change(flags: Array, unset: Array, chosen: Array) -> Array:
        gap = chosen - unset
        return flags.astype(gap.dtype) * finite_or_zero(gap)

    return attach(result, change, flags, unset, chosen, forward_mode=forward_mode)


@dataclasses.dataclass(eq=False)
class Logic(Use):
    """Logic in which a flag occurs twice, as in `a & ~(a & b)`. Products would count it twice.

    The steps are one function of the `operands`, and a flag's slope is what its flip changes.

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
            are_flags = all(value.is_bool for value in each.inputs + each.outputs)
            return bool(each.inputs) and are_flags and not has_terms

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
            if value is flag:
                return jnp.full_like(scope.arrays[value], state)
            if value not in self.inner:
                return scope.arrays[value]
            assert value.source is not None
            return value.source.bind(*map(contents, self.inner[value]))[0]

        return contents(self.step.outputs[0])


@dataclasses.dataclass(eq=False)
class OneHot(Use):
    """`index == other`, where classes run along an axis that the index lacks.

    It takes time in proportion to its result, where a run for each class would take the square.

    Attributes:
        other: What the index is compared with.
        axis: The axis of the classes.
        is_range: Whether `other` is known to be a range. If not, it holds labels.
    """

    other: Value
    axis: int
    is_range: bool

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact]) -> "OneHot | None":
        if len(operands) != 1:
            return None
        ((position, fact),) = operands.items()
        index, other = step.inputs[position], step.inputs[1 - position]
        if index.is_bool or not (terms := fact.terms_of(index)):
            return None
        for axis in range(len(step.outputs[0].shape)):
            if constants.varies(index, axis) or not constants.varies(other, axis):
                continue
            is_range = constants.is_range(other, axis)
            if is_range or all(term.is_identity for term in terms):
                flags = Fact(fact.source, is_flag=True, is_ordinal=fact.is_ordinal)
                return cls(step, [index], {step.outputs[0]: flags}, [], other, axis, is_range)
        return None

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        (index,), (output,) = self.operands, self.step.outputs
        terms = scope.facts[index].terms_of(index)
        count = output.shape[self.axis] if self.is_range else max(term.classes for term in terms)
        pairs = zip(scope.alternatives(index, count - 1), terms, strict=True)
        weights = functools.reduce(jnp.add, (scope.by_value(*pair, count) for pair in pairs))
        weights = jnp.expand_dims(weights, range(len(output.shape) + 1 - weights.ndim))
        flags = self._flags(lax.slice_in_dim(weights, 0, 1, axis=self.axis), scope)
        is_equal = constants.apply_elementwise(self.step, [0, 0])
        return {output: jnp.broadcast_to(flags if is_equal else -flags, output.shape)}

    def _flags(self, weights: Array, scope: Scope) -> Array:
        if self.is_range:
            return jnp.swapaxes(weights, self.axis, -1)[..., 0]
        other = lax.stop_gradient(jnp.asarray(scope.arrays[self.other]))[..., None]
        picked = jnp.take_along_axis(weights, labels := other.astype(int), axis=-1, mode="clip")
        is_class = (
            (labels.astype(other.dtype) == other) & (labels >= 0) & (labels < weights.shape[-1])
        )
        return jnp.where(is_class, picked, 0)[..., 0]

"""The base class of everything that a step can do with a shadow, and the steps that make one."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.discrete import Choice, Relaxation, Sorted, Threshold
from jax_relax._transforms.relax import guards
from jax_relax._transforms.relax.facts import Fact, Term
from jax_relax._transforms.relax.rows import in_sorted_order
from jax_relax._transforms.relax.shadows import Alternatives, Scope, Shadow, varied
from jax_relax._transforms.tracing.graph import Step, Value


@dataclasses.dataclass(eq=False)
class Use:
    """What a step does with the shadows of some of its operands.

    Attributes:
        operands: The values that get a gradient through it.
        facts: For the outputs that it gives a shadow.
        revived: The float outputs that it gives a gradient.
    """

    step: Step
    operands: list[Value]
    facts: dict[Value, Fact]
    revived: list[Value]

    @property
    def certain(self) -> list[Value]:
        """Those of the operands that get a gradient whatever happens at run time."""
        return self.operands

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        """For the keys of `facts`, once the step has run."""
        return {}

    def results(self, scope: Scope) -> dict[Value, Array]:
        """The `revived` outputs once more, with their gradient."""
        return {}


@dataclasses.dataclass(eq=False)
class Source(Use):
    """A discrete step that is revived."""

    def scores(self, scope: Scope) -> list[Array]:
        guard = functools.partial(guards.finite, forward_mode=scope.relaxation.forward_mode)
        return [guard(scope.as_float(value)) for value in self.operands]


@dataclasses.dataclass(eq=False)
class Chosen(Source):
    """An argmax, a sample, or the slots of a sort."""

    choice: Choice

    @classmethod
    def plan(cls, step: Step, choice: Choice) -> "Chosen":
        facts, revived = {}, []
        for position, labels in choice.labels.items():
            output = step.outputs[position]
            if output.is_inexact:
                revived.append(output)
                continue
            is_index = labels is None or constants.is_range(labels, choice.axis)
            table = tuple(range(choice.classes)) if is_index else None
            facts[output] = Fact(step, (Term.per_entry(step, output, choice.classes, table),))
        return cls(step, choice.operands, facts, revived, choice)

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        weights, shadows = self._weights(scope), {}
        for output, fact in self.facts.items():
            outcomes = None
            if self.choice.index:
                scores = lax.stop_gradient(scope.as_float(self.operands[0]))
                scope.arrays[output] = self.choice.index(scores)
            if fact.terms[0].table is None:
                outcomes = self._labels(scope, output)
                # Read in the order that the shadow has, so that XLA sorts once.
                picks = jnp.take_along_axis(outcomes, weights.order, axis=-1)
                scope.arrays[output] = jnp.swapaxes(picks, self.choice.axis, -1)[..., 0]
            shadows[output] = (Alternatives(weights, outcomes),)
        return dict(shadows)

    def results(self, scope: Scope) -> dict[Value, Array]:
        weights = self._weights(scope)
        return {
            output: in_sorted_order(
                scope.arrays[output], self._labels(scope, output), weights, scope.relaxation
            )
            for output in self.revived
        }

    def _weights(self, scope: Scope) -> Any:
        weights = self.choice.weights(scope.relaxation, *self.scores(scope))
        return weights if isinstance(weights, Sorted) else rules.variation(weights)

    def _labels(self, scope: Scope, output: Value) -> Array:
        labels = self.choice.labels[self.step.outputs.index(output)]
        assert labels is not None
        axis = self.choice.axis
        return jnp.expand_dims(jnp.moveaxis(scope.arrays[labels], axis, -1), axis)


@dataclasses.dataclass(eq=False)
class Stepped(Source):
    """A comparison or a rounding. It is revived only if one of `needed` is differentiated."""

    threshold: Threshold
    needed: list[Value] | None

    @classmethod
    def plan(cls, step: Step, threshold: Threshold, needed: list[Value] | None) -> "Stepped":
        output = step.outputs[threshold.output]
        facts = {output: Fact(step, is_flag=output.is_bool, is_ordinal=True)}
        revived = [output] if output.is_inexact else []
        return cls(step, threshold.operands, facts, revived, threshold, needed)

    @property
    def certain(self) -> list[Value]:
        return self.operands if self.needed is None else self.needed

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        return {output: self._variation(scope, output) for output in self.facts}

    def results(self, scope: Scope) -> dict[Value, Array]:
        vary = functools.partial(varied, forward_mode=scope.relaxation.forward_mode)
        return {v: vary(scope.arrays[v], self._variation(scope, v)) for v in self.revived}

    def _variation(self, scope: Scope, output: Value) -> Array:
        relaxation: Relaxation = scope.relaxation
        variation = rules.variation(self.threshold.relaxed(relaxation, *self.scores(scope)))
        if self.needed is not None:
            variation = _if_differentiated(variation, list(map(scope.as_float, self.needed)))
        return jnp.broadcast_to(variation.astype(relaxation.dtype), output.shape)


@jax.custom_jvp
def _if_differentiated(variation: Array, needed: list[Array]) -> Array:
    return rules.batched_like(variation, needed)


@functools.partial(_if_differentiated.defjvp, symbolic_zeros=True)
def _(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    zeros = rules.batched_like(*lax.stop_gradient(args))
    if guards.is_zero(tangents[0]) or all(map(guards.is_zero, tangents[1])):
        return zeros, zeros
    return _if_differentiated(*args), rules.batched_like(tangents[0], args)

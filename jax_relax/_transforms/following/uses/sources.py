"""The revived steps themselves, at which the surrogates start."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import recording, rules
from jax_relax._transforms.following.facts import Fact, Term
from jax_relax._transforms.following.surrogates import Alternatives, Scope, Surrogate, Use
from jax_relax._transforms.following.uses.rows import in_sorted_order
from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.primitives.discrete import REVIVED, Choice, Sorted, Threshold
from jax_relax._transforms.tracing import guards


@dataclasses.dataclass(eq=False)
class Source(Use):
    """A discrete step that is revived."""

    def scores(self, scope: Scope) -> list[Array]:
        guard = functools.partial(guards.finite, forward_mode=scope.relaxation.forward_mode)
        scores = [guard(scope.as_float(value)) for value in self.operands]
        if not scope.is_recorded:
            return scores
        # `expectation` is shown the user's own line, with any noise that decides it.
        place = jaxprs.located(self.step.eqn, self.step.traceback)
        with recording.switched(True), place, jax.named_scope(REVIVED):
            return recording.hard_step(scores, scope.read(self.step.outputs))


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

    def run(self, scope: Scope) -> dict[Value, Surrogate]:
        choice, surrogates = self.choice, dict[Value, Surrogate]()
        weights: Any = choice.weights(scope.relaxation, *self.scores(scope))
        weights = weights if isinstance(weights, Sorted) else rules.variation(weights)
        for output in self.revived:
            result, labels = scope.arrays[output], self._labels(scope, output)
            scope.arrays[output] = in_sorted_order(result, labels, weights, scope.relaxation)
        for output, fact in self.facts.items():
            outcomes = None
            if choice.index:
                scores = lax.stop_gradient(scope.as_float(self.operands[0]))
                scope.arrays[output] = choice.index(scores)
            if fact.terms[0].table is None:
                outcomes = self._labels(scope, output)
                # Read in the order that the surrogate has, so that XLA sorts once.
                picks = jnp.take_along_axis(outcomes, weights.order, axis=-1)
                scope.arrays[output] = jnp.swapaxes(picks, choice.axis, -1)[..., 0]
            surrogates[output] = (Alternatives(weights, outcomes),)
        return surrogates

    def _labels(self, scope: Scope, output: Value) -> Array:
        labels = self.choice.labels[self.step.outputs.index(output)]
        assert labels is not None
        axis = self.choice.axis
        return jnp.expand_dims(jnp.moveaxis(scope.arrays[labels], axis, -1), axis)


@dataclasses.dataclass(eq=False)
class Stepped(Source):
    """A comparison or a rounding."""

    threshold: Threshold

    @classmethod
    def plan(cls, step: Step, threshold: Threshold) -> "Stepped":
        output = step.outputs[threshold.output]
        facts = {output: Fact(step, is_flag=output.is_bool, is_ordinal=True)}
        return cls(step, threshold.operands, facts, [output] * output.is_inexact, threshold)

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        (output,), relaxation = self.facts, scope.relaxation
        variation = rules.variation(self.threshold.relaxed(relaxation, *self.scores(scope)))
        return {output: jnp.broadcast_to(variation.astype(relaxation.dtype), output.shape)}

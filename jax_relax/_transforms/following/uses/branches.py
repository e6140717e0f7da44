"""A `cond` or `switch` whose predicate has a surrogate: `gather` over the branches' results."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._transforms.following.facts import Fact, with_terms
from jax_relax._transforms.following.surrogates import (
    Alternatives,
    Scope,
    Surrogate,
    expected_change,
    varied,
)
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import holds


@dataclasses.dataclass(eq=False)
class Branches(Use):
    """For one output. Only the branch that is taken gets a cotangent."""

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
        results = self._results(scope)
        surrogate = (
            Alternatives(self._per_entry(scope.dense(weights)), results[..., outcomes])
            for weights, outcomes in self._alternatives(scope)
        )
        return {self.step.outputs[0]: tuple(surrogate)}

    def results(self, scope: Scope) -> dict[Value, Array]:
        (predicate,), (output,), results = self.operands, self.step.outputs, self._results(scope)
        terms = scope.facts[predicate].terms_of(predicate)
        weights = sum(
            scope.by_value(found, dataclasses.replace(term, table=None), results.shape[-1])
            for found, term in zip(self._alternatives(scope), terms, strict=True)
        )
        change = expected_change(self._per_entry(weights), results, scope.arrays[output])
        forward_mode = scope.relaxation.forward_mode
        return {output: varied(scope.arrays[output], change, forward_mode=forward_mode)}

    def _alternatives(self, scope: Scope) -> list[Alternatives]:
        last = len(self.step.inputs) - 2
        found = scope.alternatives(self.operands[0], last)
        return [a._replace(outcomes=jnp.clip(a.outcomes.astype(int), 0, last)) for a in found]

    def _per_entry(self, weights: Array | int) -> Array:
        return jnp.expand_dims(weights, range(len(self.step.outputs[0].shape)))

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

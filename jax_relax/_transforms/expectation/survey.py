"""Sorts the random steps of a program into those that get a score function and those refused."""

import itertools
from typing import NamedTuple

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.continuity import Continuity
from jax_relax._transforms.analysis.dataflow import blocked
from jax_relax._transforms.analysis.samples import Sample, is_sample, sample_at
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import holds

_SUPPORTED = "Draw it with jax.random.categorical, bernoulli or choice"
_INSIDE = {
    Trait.WHILE: "it is inside a while_loop. Use jax.lax.scan, or a fori_loop with static bounds",
    Trait.SHARD_MAP: "it is inside a shard_map or pmap. Apply rx.expectation to what is mapped",
    Trait.CUSTOM_VMAP: "it is inside a custom_vmap. Draw it outside",
}
_SHARED = "so the draws are not independent. Give each its own, with jax.random.split"


class Refusal(NamedTuple):
    """A sample whose gradient cannot be estimated, and the inputs that would need it."""

    message: str
    inputs: set[Value]


class Survey:
    """The samples that the loss depends on, and whose probabilities may be differentiated.

    Attributes:
        samples: Those whose log-probability is known.
        refusals: The others.
    """

    def __init__(self, analysis: Analysis) -> None:
        self.samples: dict[Step, Sample] = {}
        self.refusals: list[Refusal] = []
        self._analysis, self._keys = analysis, dict[Step, Value]()
        for step in analysis.program.steps:
            operands = [value for value in step.inputs if analysis.trains[value]]
            if operands and analysis.group_of(step.outputs) and (cause := self._examine(step)):
                losers = analysis.gradients.upstream(operands).intersection(analysis.inputs)
                self.refusals.append(Refusal(self._message(step, cause), losers))

    def _examine(self, step: Step) -> str | None:
        """Takes note of a sample, or says why it is refused."""
        analysis = self._analysis
        if step.has(Trait.UNKNOWN) and holds(step, Trait.NOISE) and not step.place.ours:
            return "it is inside an operation that could not be examined. Draw it outside"
        is_used = any(analysis.group_of(edge[1:]) for edge in blocked(step))
        if not is_used or not analysis.is_discrete(step) or not is_sample(step):
            return None
        if (sample := sample_at(analysis.program, step)) is None:
            is_continuous = analysis.continuity(step) is not Continuity.NONE
            return None if is_continuous else f"its probabilities are not known. {_SUPPORTED}"
        if closed := step.closed_by:
            return next(cause for trait, cause in _INSIDE.items() if closed.has(trait))
        cause = self._misuse_of_key(step, sample)
        if cause is None:
            self.samples[step] = sample
        return cause

    def _message(self, step: Step, cause: str) -> str:
        operation, place = self._analysis.describe(step).operation, step.place
        return (
            f"expectation has no unbiased gradient for the {operation} at {place}: "
            f"{cause}.{place.quote}\n"
            "If it needs no gradient, put jax.lax.stop_gradient around its operand."
        )

    def _misuse_of_key(self, step: Step, sample: Sample) -> str | None:
        def behind(value: Value) -> list[Value]:
            return value.source.inputs if value.source and not value.made_by(Trait.NOISE) else []

        sources = (value.made_by(Trait.NOISE) for value in closure([sample.noise], behind))
        bits = next(filter(None, sources))
        (key,), earlier = bits.inputs, self._analysis.influence.upstream(bits.inputs)
        if earlier.isdisjoint(self._analysis.program.main.inputs):
            return "its key does not come from the key that fn is given. Split that one"
        if bits.outputs[0].size < sample.size and not step.place.sampler:
            return f"one random number serves several of its entries. {_SUPPORTED}"
        if bits.outputs[0].size < sample.size:
            return f"one key serves a whole batch, {_SHARED}"
        links = {v.source.parent for v in earlier if v.source and v.source.has(Trait.LINK)}
        loops = (outer for outer in step.ancestors() if outer.has(Trait.SCAN))
        if any(loop not in links and loop.params["length"] != 1 for loop in loops):
            return f"one key serves every step of a loop, {_SHARED}"
        for other, its_key in self._keys.items():
            if key.equals(its_key) and not _are_in_other_branches(step, other):
                return f"its key also serves the sample at {other.place}, {_SHARED}"
        self._keys[step] = key
        return None


def _are_in_other_branches(a: Step, b: Step) -> bool:
    def branches(step: Step) -> dict[Step, int]:
        inner = [step, *step.ancestors()]
        return {
            outer: next(n for n, block in enumerate(outer.blocks) if child in block.steps)
            for child, outer in itertools.pairwise(inner)
            if outer.has(Trait.COND)
        }

    others = branches(b)
    return any(others.get(cond, n) != n for cond, n in branches(a).items())

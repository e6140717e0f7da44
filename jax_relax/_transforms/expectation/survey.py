"""Sorts the random steps of a program into those that get a score function and those refused."""

import itertools
from typing import NamedTuple

from jax_relax._transforms.expectation.samples import Sample, sample_at
from jax_relax._transforms.primitives.dataflow import Edges, closure, influences, routes
from jax_relax._transforms.primitives.discrete import Threshold
from jax_relax._transforms.primitives.table import DISCRETE_SAMPLERS, describe, rule_of
from jax_relax._transforms.relax.pieces import find_pieces
from jax_relax._transforms.relax.tracking import seal_around
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Program, Step, Value

_SUPPORTED = "Draw it with jax.random.categorical, bernoulli or choice"
_SEALS = {
    "while": "it is inside a while_loop. Use jax.lax.scan, or a fori_loop with static bounds",
    "shard_map": "it is inside a shard_map or pmap. Apply rx.expectation to what is mapped",
    "custom_vmap_call": "it is inside a custom_vmap. Draw it outside",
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
        gradients: The edges along which JAX passes a gradient.
        varied: The values that may be differentiated.
    """

    def __init__(self, program: Program, inputs: list[Value], loss: list[Value]) -> None:
        self.samples: dict[Step, Sample] = {}
        self.refusals: list[Refusal] = []
        self.gradients = Edges.of(program.steps, routes)
        self.varied = self.gradients.downstream(inputs)
        self._program, self._influence = program, Edges.of(program.steps, influences)
        self._keys: dict[Step, Value] = {}
        relevant = self._influence.upstream(loss)
        for step in program.steps:
            operands = self.varied.intersection(step.inputs)
            is_needed = operands and not relevant.isdisjoint(step.outputs)
            if is_needed and _may_be_discrete(step) and (cause := self._examine(step)):
                losers = self.gradients.upstream(operands).intersection(inputs)
                self.refusals.append(Refusal(_message(step, cause), losers))

    def _examine(self, step: Step) -> str | None:
        """Takes note of a sample, or says why it is refused."""
        if step.place.ours:
            return None
        if step.is_unknown:
            is_random = "random_bits" in jaxprs.names_within(step.eqn)
            return (
                "it is inside an operation that could not be examined. Draw it outside"
                if is_random
                else None
            )
        if (sample := sample_at(self._program, step)) is None:
            is_random = step.place.sampler in DISCRETE_SAMPLERS or self._is_made_by_hand(step)
            return f"its probabilities are not known. {_SUPPORTED}" if is_random else None
        if seal := seal_around(step):
            return _SEALS[seal.name]
        cause = self._misuse_of_key(step, sample)
        if cause is None:
            self.samples[step] = sample
        return cause

    def _is_made_by_hand(self, step: Step) -> bool:
        """Whether it is a step function of continuous noise, short of any layer in between."""
        if step.place.sampler or step.name == "stop_gradient" or rule_of(step).discrete is None:
            return False
        revival = describe(step).revival
        near = closure(revival.operands if revival else [], _close_by)
        if not any(map(self._is_noise, near)):
            return False
        if not isinstance(revival, Threshold):
            # Sorted values have a gradient of their own.
            return any(self._program.users[v] for v in step.outputs if not v.is_inexact)
        # The noise feeds the branch too in a ReLU of a noisy number, but not in a Metropolis step.
        meetings, others = find_pieces(self._program, step, revival, self.varied | near)
        return not meetings or any(v in self.varied or self._is_noise(v) for v in others)

    def _is_noise(self, value: Value) -> bool:
        return value.source is not None and jaxprs.UNIFORM in value.source.helpers

    def _misuse_of_key(self, step: Step, sample: Sample) -> str | None:
        def behind(value: Value) -> list[Value]:
            is_end = value.source is None or value.source.name == "random_bits"
            return [] if is_end else self._influence.before[value]

        sources = (value.source for value in closure([sample.noise], behind))
        bits = next(source for source in sources if source and source.name == "random_bits")
        (key,), earlier = bits.inputs, self._influence.upstream(bits.inputs)
        if earlier.isdisjoint(self._program.main.inputs):
            return "its key does not come from the key that fn is given. Split that one"
        if bits.outputs[0].size < sample.size and not step.place.sampler:
            return f"one random number serves several of its entries. {_SUPPORTED}"
        if bits.outputs[0].size < sample.size:
            return f"one key serves a whole batch, {_SHARED}"
        links = {v.source.parent for v in earlier if v.source and v.source.name in graph.LINKS}
        loops = (outer for outer in step.ancestors() if outer.name == "scan")
        if any(loop not in links and loop.params["length"] != 1 for loop in loops):
            return f"one key serves every step of a loop, {_SHARED}"
        for other, its_key in self._keys.items():
            if key.equals(its_key) and not _are_in_other_branches(step, other):
                return f"its key also serves the sample at {other.place}, {_SHARED}"
        self._keys[step] = key
        return None


def _may_be_discrete(step: Step) -> bool:
    return step.is_unknown or rule_of(step).is_flat or not all(v.is_inexact for v in step.outputs)


def _close_by(value: Value) -> list[Value]:
    step = value.source
    if step is None or rule_of(step).mixes or step.name in graph.LINKS:
        return []
    return [operand for operand in step.inputs if operand.is_inexact]


def _are_in_other_branches(a: Step, b: Step) -> bool:
    def branches(step: Step) -> dict[Step, int]:
        inner = [step, *step.ancestors()]
        return {
            outer: next(n for n, block in enumerate(outer.blocks) if child in block.steps)
            for child, outer in itertools.pairwise(inner)
            if outer.name == "cond"
        }

    others = branches(b)
    return any(others.get(cond, n) != n for cond, n in branches(a).items())


def _message(step: Step, cause: str) -> str:
    place = step.place
    return (
        f"expectation has no unbiased gradient for the {describe(step).operation} at {place}: "
        f"{cause}.{place.quote}\n"
        "If it needs no gradient, put jax.lax.stop_gradient around its operand."
    )

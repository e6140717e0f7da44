"""Sorts the jumps that depend on noise into those that get a score function and those refused."""

from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._core.derivatives import recording
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.samples import Sample, sample_at
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.expectation import by_hand
from jax_relax._transforms.expectation.jumps import Fault, Jumps
from jax_relax._transforms.expectation.keys import Keys
from jax_relax._transforms.graph.program import Program, Step, Value
from jax_relax._transforms.graph.rule import Trait

_INSIDE = {
    Trait.WHILE: "it is inside a while_loop. Use jax.lax.scan, or a fori_loop with static bounds",
    Trait.SHARD_MAP: "it is inside a shard_map or pmap. Apply rx.expectation to what is mapped",
    Trait.CUSTOM_VMAP: "it is inside a custom_vmap. Draw it outside",
}
_HAS_A_RULE = "rx.straight_through or a custom rule gives it a second gradient. Use it without that"
_REINFORCED = (
    "fn multiplies its log-probability by a reward, as REINFORCE does, and that would count twice. "
    "Return the plain reward or loss"
)
_MARKS = {
    recording.SAMPLE: "hard sample",
    recording.UNKNOWN_SAMPLE: "hard sample",
    recording.HARD_STEP: "hard step",
}


class Refusal(NamedTuple):
    """A fault, and the inputs whose gradient it would bias."""

    fault: Fault
    operation: str
    inputs: set[Value]

    def check(self, differentiated: set[Value]) -> None:
        """Raises if it matters for these inputs."""
        place = self.fault.step.place
        if self.inputs & differentiated and not self.fault.is_meant(differentiated):
            raise ValueError(
                f"expectation has no unbiased gradient for the {self.operation} at {place}: "
                f"{self.fault.cause}.{place.quote}\n"
                "If it needs no gradient, put jax.lax.stop_gradient around its operand. To accept "
                f'its ordinary gradient, pass skip="{place}".'
            )


class Survey:
    """The steps that the loss depends on, and whose operands may be differentiated.

    Attributes:
        known: Every sample whose log-probability is known, differentiated or not.
        samples: Those that get a score function.
        cancelled: The `stop_gradient` steps of their hand-written straight-throughs.
        refusals: The other samples, and all else that jumps and depends on noise.
    """

    def __init__(self, analysis: Analysis, selection: Selection) -> None:
        self.analysis, self.keys, program = analysis, Keys(analysis), analysis.program
        used = [step for step in program.steps if analysis.group_of(step.outputs)]
        self.known = {step: sample for step in used if (sample := sample_at(program, step))}
        selection.check_against(program, _nameable(program))
        skipped = {step for step in used if selection.excluded_by(step)}
        drawn = {
            step: sample
            for step, sample in self.known.items()
            if step not in skipped and any(analysis.trains[v] for v in sample.parameters)
        }
        handled = skipped.union(*(sample.inside for sample in drawn.values()))
        held = {value for each in drawn.values() for s in each.inside for value in s.outputs}
        edges = analysis.gradients.pairs
        self._gradients = analysis.gradients.without({edge for edge in edges if edge[1] in held})
        trained = self._gradients.downstream(analysis.inputs)

        self.samples: dict[Step, Sample] = {}
        refused: dict[Step, Refusal] = {}
        twice = dict.fromkeys(by_hand.reinforced(analysis, drawn, trained), _REINFORCED)
        twice |= dict.fromkeys(by_hand.given_a_rule(analysis, drawn, trained), _HAS_A_RULE)
        for step, sample in drawn.items():
            if cause := _unfit(step, sample) or twice.get(step) or self.keys.misuse(step, sample):
                refused[step] = self.refusal(Fault(step, cause), sample.parameters)
            else:
                self.samples[step] = sample

        self.cancelled = set(by_hand.straight_through_stops(analysis, self.samples))
        outcomes = (sample.outcome for sample in self.samples.values())
        jumps = Jumps(analysis, program.main.inputs, trained, outcomes)
        for step in used:
            operands = [value for value in step.inputs if value in trained]
            if operands and step not in handled:
                found = (each for each in jumps.at(step) if not selection.excluded_by(each.step))
                if fault := next(found, None):
                    refused[step] = self.refusal(fault, operands)

        self.refusals = [refused[step] for step in used if step in refused]

    def refusal(self, fault: Fault, operands: list[Value]) -> Refusal:
        """For the inputs that these operands pass their gradient to."""
        marks = [_MARKS[scope] for scope in fault.step.scopes if scope in _MARKS]
        operation = marks[0] if marks else self.analysis.describe(fault.step).operation
        losers = self._gradients.upstream(operands).intersection(self.analysis.inputs)
        return Refusal(fault, operation, losers)


def _unfit(step: Step, sample: Sample) -> str | None:
    if closed := step.closed_by:
        return next(cause for trait, cause in _INSIDE.items() if closed.has(trait))
    # It has so few values that a class of probability 0.002 is drawn four times too often.
    if any(bits.outputs[0].aval.dtype.itemsize < 4 for bits in sample.bits):
        return "half-precision noise does not follow its probabilities. Cast those to float32"
    return None


def _nameable(program: Program) -> Iterator[Step]:
    """Those that `skip` may name, though `relax` would not."""
    hidden = Trait.WRAPS, Trait.POLE, Trait.CUT, Trait.CHECK
    for step in program.steps:
        is_marked = not _MARKS.keys().isdisjoint(step.scopes)
        if is_marked or step.has(*hidden, Trait.CUSTOM_RULE, Trait.UNKNOWN, Trait.NOISE):
            yield step
        if step.has(Trait.CUSTOM_RULE):
            inside = step.body().steps
            yield from (each for each in inside if each.rule.discrete and not each.place.ours)
            yield from _nameable(step.body())

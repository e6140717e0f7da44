"""Sorts the jumps that depend on noise into those that get a score function and those refused."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._core import recording
from jax_relax._transforms.analysis import Analysis, Verdict
from jax_relax._transforms.analysis.continuity import Continuity
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.analysis.samples import SAMPLERS, Sample, is_sample, sample_at
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.expectation.by_hand import straight_through_stops
from jax_relax._transforms.expectation.keys import Keys
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.constants import known_scalar
from jax_relax._transforms.graph.places import is_framework, is_installed
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import holds, unfold

_SUPPORTED = "Draw it with jax.random.categorical, bernoulli or choice"
_INSIDE = {
    Trait.WHILE: "it is inside a while_loop. Use jax.lax.scan, or a fori_loop with static bounds",
    Trait.SHARD_MAP: "it is inside a shard_map or pmap. Apply rx.expectation to what is mapped",
    Trait.CUSTOM_VMAP: "it is inside a custom_vmap. Draw it outside",
}


class Refusal(NamedTuple):
    """A step whose gradient cannot be estimated, and the inputs that would need it."""

    message: str
    inputs: set[Value]


class Survey:
    """The steps that the loss depends on, and whose operands may be differentiated.

    Attributes:
        known: Every sample whose log-probability is known, differentiated or not.
        samples: Those that get a score function.
        cancelled: The `stop_gradient` steps of their hand-written straight-throughs.
        refusals: The other samples, and all else that jumps and depends on noise.
    """

    def __init__(self, analysis: Analysis, selection: Selection) -> None:
        self.analysis, program = analysis, analysis.program
        used = [step for step in program.steps if analysis.group_of(step.outputs)]
        self.known = {step: sample for step in used if (sample := sample_at(program, step))}
        selection.check_against(program, (step for step in used if _may_jump(step)))
        self.samples: dict[Step, Sample] = {}
        self.refusals: list[Refusal] = []
        self._gradients, keys = analysis.gradients, Keys(analysis)
        handled = {step for step in used if selection.excluded_by(step)}
        for step, sample in self.known.items():
            if step not in handled and any(analysis.trains[v] for v in sample.parameters):
                if cause := _unfit(step, sample) or keys.misuse(step, sample):
                    self._refuse(step, sample.parameters, cause)
                else:
                    self.samples[step] = sample
                handled.update(sample.inside)

        self._by_hand = straight_through_stops(analysis) if used else {}
        self.cancelled = {stop for step in self.samples for stop in self._by_hand.get(step, ())}
        held = {value for each in self.samples.values() for s in each.inside for value in s.outputs}
        edges = analysis.gradients.pairs
        self._gradients = analysis.gradients.without({edge for edge in edges if edge[1] in held})
        trained = self._gradients.downstream(analysis.inputs)
        for step in used:
            operands = [value for value in step.inputs if value in trained]
            if operands and step not in handled:
                for culprit, cause in self._faults(step, operands):
                    if not selection.excluded_by(culprit):
                        self._refuse(culprit, operands, cause)
                        break

    @functools.cached_property
    def _noisy(self) -> set[Value]:
        program = self.analysis.program
        drawn = (value for step in program.steps if step.has(Trait.NOISE) for value in step.outputs)
        return self.analysis.influence.downstream([*program.main.inputs, *drawn])

    def _faults(self, step: Step, operands: list[Value]) -> Iterator[tuple[Step, str]]:
        """The steps at or inside this one that would leave a bias, and why."""
        if recording.UNKNOWN_SAMPLE in step.scopes:
            yield step, "its probabilities are not known. Pass hard=False, or use rx.one_hot"
        elif step.has(Trait.UNKNOWN) and holds(step, Trait.NOISE) and not step.place.ours:
            yield step, "it is inside an operation that could not be examined. Draw it outside"
        elif self._noisy.isdisjoint(step.inputs):
            return
        elif step.has(Trait.CUSTOM_RULE):
            if self.analysis.unstopped.downstream(step.outputs) & set(self.analysis.groups[0]):
                for inner in _hidden_jumps(step, operands):
                    yield (
                        inner,
                        "it jumps, and the derivative rule around it cannot know by how much",
                    )
        elif _jumps(self.analysis, step) or (step in self._by_hand and not step.place.ours):
            yield step, f"it depends on noise, and its probabilities are not known. {_SUPPORTED}"

    def _refuse(self, step: Step, operands: list[Value], cause: str) -> None:
        place = step.place
        is_ours = {recording.SAMPLE, recording.UNKNOWN_SAMPLE} & set(step.scopes)
        operation = "hard sample" if is_ours else self.analysis.describe(step).operation
        message = (
            f"expectation has no unbiased gradient for the {operation} at {place}: "
            f"{cause}.{place.quote}\n"
            "If it needs no gradient, put jax.lax.stop_gradient around its operand. To accept "
            f'its ordinary gradient, pass skip="{place}".'
        )
        losers = self._gradients.upstream(operands).intersection(self.analysis.inputs)
        self.refusals.append(Refusal(message, losers))


def _unfit(step: Step, sample: Sample) -> str | None:
    if closed := step.closed_by:
        return next(cause for trait, cause in _INSIDE.items() if closed.has(trait))
    # It has so few values that a class of probability 0.002 is drawn four times too often.
    if any(bits.outputs[0].aval.dtype.itemsize < 4 for bits in sample.bits):
        return "half-precision noise does not follow its probabilities. Cast those to float32"
    return None


def _may_jump(step: Step) -> bool:
    """Whether `skip` may name it, though `relax` would not."""
    is_marked = not {recording.SAMPLE, recording.UNKNOWN_SAMPLE}.isdisjoint(step.scopes)
    return is_marked or step.has(Trait.WRAPS, Trait.CUSTOM_RULE, Trait.UNKNOWN, Trait.NOISE)


def _jumps(analysis: Analysis, step: Step) -> bool:
    """Whether the loss may jump with it. Continuity has to be shown."""
    if step.place.ours or not (step.has(Trait.WRAPS) or analysis.is_discrete(step)):
        return False
    results = step.outputs if step.has(Trait.WRAPS) else analysis.results(step)
    if not analysis.group_of(results):
        return False
    if step.place.sampler:
        return step.place.sampler in SAMPLERS
    is_equality = step.has(Trait.EQUALITY) and not analysis.describe(step).scores
    if is_equality and _is_harmless(analysis, step):
        return False
    if analysis.unstopped.downstream(results).isdisjoint(analysis.groups[0]):
        return analysis.describe(step).is_choice and is_sample(step)
    if step.has(Trait.WRAPS):
        return True
    verdict = analysis.verdict(step)
    return verdict is not Verdict.CONTINUOUS or analysis.continuity(step) is Continuity.LIKELY


def _is_harmless(analysis: Analysis, equality: Step) -> bool:
    """Two floats are equal only by accident, unless something has clipped or selected one.

    Even then `p * where(p != 0, x, 0)` does not jump.
    """
    (x, other), users = equality.inputs, analysis.program.users
    earlier = nearby([x, other], lambda step: not step.has(Trait.LINK, Trait.STOP_GRADIENT))
    if not any(v.defined.made_by(Trait.CLIP, Trait.SELECT, Trait.EXTREME) for v in earlier):
        return True

    def later(value: Value) -> list[Value]:
        steps = (u for u in users[value] if not (u.has(Trait.PRODUCT, Trait.DOT) and x in u.inputs))
        return [output for step in steps for output in step.outputs]

    changed = closure(equality.outputs, later, limit=8)
    is_local = all(v.made_by(Trait.SELECT, Trait.CAST) and users[v] for v in changed[1:])
    return x.equals(other) or (known_scalar(other) == 0 and is_local and len(changed) < 8)


def _hidden_jumps(rule: Step, operands: list[Value]) -> Iterator[Step]:
    """Those in the function behind a derivative rule, unless that rule is taken on trust.

    JAX's rules are true derivatives. So is a package's, as for a projection, if the function has a
    slope of its own in each operand; one that has none is being lent a surrogate's.
    """
    file = jaxprs.file_of(rule.params["jaxpr"])
    if is_framework(file) and not rule.place.ours:
        return
    body = unfold(rule.params["jaxpr"])
    pairs = zip(body.main.inputs, rule.inputs, strict=True)
    inputs = [inner for inner, outer in pairs if outer in operands]
    analysis = Analysis(body, inputs, [body.main.outputs])
    has_slope = analysis.gradients.upstream(body.main.outputs).issuperset(inputs)
    if has_slope and is_installed(file) and not rule.place.ours:
        return
    for step in body.steps:
        if trained := [value for value in step.inputs if analysis.trains[value]]:
            if step.has(Trait.CUSTOM_RULE):
                yield from _hidden_jumps(step, trained)
            elif rule.place.ours and not step.place.file:
                continue  # Of this library's rules, only the user's code inside them is in doubt.
            elif recording.SAMPLE in step.scopes or _jumps(analysis, step):
                yield step

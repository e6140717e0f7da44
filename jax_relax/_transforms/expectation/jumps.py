"""Finds the steps that jump with both noise and a differentiated input."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax_relax._core.derivatives import recording
from jax_relax._transforms.analysis import Analysis, Verdict
from jax_relax._transforms.analysis.continuity import Continuity
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.analysis.samples import SAMPLERS, is_sample
from jax_relax._transforms.expectation.harmless import Harmless
from jax_relax._transforms.expectation.poles import crosses_cut, jumps_at_pole
from jax_relax._transforms.expectation.stopped import steers
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.places import is_framework, is_installed
from jax_relax._transforms.graph.program import Program, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import REVIVED
from jax_relax._transforms.primitives.table import RULES
from jax_relax._transforms.straight_through import STRAIGHT_THROUGH
from jax_relax._transforms.tracing.unfold import holds, unfold

_UNKNOWN = (
    "it depends on noise, and its probabilities are not known. "
    "Draw it with jax.random.categorical, bernoulli or choice"
)
_UNKNOWN_SAMPLE = "its probabilities are not known. Pass hard=False, or use rx.one_hot or rx.gather"
_HARD = (
    "it depends on noise, and has only a surrogate's gradient. Pass hard=False, or let it draw the "
    "noise itself, with method='categorical' and a key. For sorted values, use jnp.sort"
)
_RELAXED = (
    "it depends on noise, and rx.relax has given it a biased gradient. Drop rx.relax, or give it "
    "this line as its skip"
)
_POLE = "noise can carry it across a pole, where the loss jumps. Keep its divisor away from 0"
_CUT = "noise can carry its complex operand across a branch cut, where it jumps"
_STOPPED = "it depends on noise, and the stop_gradient after it hides how its probabilities change"
_BEHIND_A_RULE = "it jumps, and the derivative rule around it cannot know by how much"
_UNEXAMINED = "it is inside an operation that could not be examined. Draw it outside"

_RULE_SCOPES = {recording.FORWARD, STRAIGHT_THROUGH}
# Rules of optax and distrax that are true derivatives, though their insides do not show it.
_TRUE_RULES = {"_projection_unit_simplex", "_von_mises_sample", "_von_mises_cdf", "power_no_nan"}
# The files of JAX that wrap someone else's function in a rule, as `jax.custom_gradient` does.
_WRAPPERS = "custom_derivatives.py", "hijax.py", "tree_util.py"


class Fault(NamedTuple):
    """A step that would leave a bias, unless it `is_meant` when some inputs are differentiated."""

    step: Step
    cause: str
    is_meant: Callable[[set[Value]], bool] = lambda differentiated: False


def see_through_stops(program: Program, *, everywhere: bool = False) -> None:
    """Reads as a copy each `stop_gradient` that is there only because a rule gives the gradient."""
    for step in program.steps:
        if step.has(Trait.STOP_GRADIENT) and (everywhere or _RULE_SCOPES.intersection(step.scopes)):
            step.rule = RULES["copy"]


def is_users_rule(step: Step) -> bool:
    """Whether it is a derivative rule that neither JAX nor this library vouches for."""
    if not step.has(Trait.CUSTOM_RULE):
        return False
    if step.place.ours:
        return jaxprs.scopes_of(step.eqn)[-1:] == [recording.FORWARD]
    file, name = jaxprs.file_of(step.params["jaxpr"]), step.params["jaxpr"].debug_info.func_name
    if is_framework(file):
        return file.endswith(_WRAPPERS)
    return not (is_installed(file) and name in _TRUE_RULES)


def _leaves_a_domain(program: Program, step: Step) -> bool:
    """`isnan(sqrt(x))`, where the root serves nothing but that test."""
    if not step.has(Trait.CHECK, Trait.EQUALITY) or len(set(step.inputs)) > 1:
        return False
    if (source := step.inputs[0].made_by(Trait.SINGULAR)) is None:
        return False
    # A division by a total, as in a softmax, has no domain to leave.
    is_share = source.has(Trait.QUOTIENT) and laid_out_from(source.inputs[1])[0].made_by(Trait.SUM)
    return not is_share and set(program.users[step.inputs[0]]) == {step}


class Jumps:
    """Those of one program.

    Args:
        analysis: The program's, with the loss as its first group.
        noisy: Its inputs that depend on noise.
        trained: The values that pass a gradient to a differentiated input.
        scored: The outcomes of the samples that get a score function.
    """

    def __init__(
        self, analysis: Analysis, noisy: list[Value], trained: set[Value], scored: Iterable[Value]
    ) -> None:
        self.analysis, self.trained, steps = analysis, trained, analysis.program.steps
        drawn = (value for step in steps if step.has(Trait.NOISE) for value in step.outputs)
        self.noisy = analysis.influence.downstream([*noisy, *drawn])
        self.harmless = Harmless(analysis)
        self.scored = analysis.influence.downstream(scored)
        self.stops = [s for s in steps if s.has(Trait.STOP_GRADIENT) and not s.place.ours]
        edges = analysis.influence.without({(s.inputs[0], s.outputs[0]) for s in self.stops})
        self.unstopped = edges.upstream(analysis.groups[0])
        # The hard part of a straight-through is stopped, yet it is not meant as a constant.
        live = (each for each in analysis.straight_throughs if each[0].outputs[0] in self.unstopped)
        parts = (part for _, hard, _ in live for part, _ in hard)
        parts_inside = nearby(parts, lambda step: step.has(Trait.STOP_GRADIENT, Trait.RELAYOUT))
        self.moving = self.unstopped | edges.upstream(parts_inside)

    def at(self, step: Step) -> Iterable[Fault]:
        """The faults at or inside a step that the loss depends on."""
        if recording.UNKNOWN_SAMPLE in step.scopes:
            return [Fault(step, _UNKNOWN_SAMPLE)]
        if step.has(Trait.UNKNOWN) and holds(step, Trait.NOISE) and not step.place.ours:
            return [Fault(step, _UNEXAMINED)]
        analysis, is_discrete = self.analysis, self.analysis.is_discrete(step)
        results = analysis.results(step) if is_discrete else step.outputs
        faults = (
            [Fault(step, cause)] if (cause := self._cause(step, results)) else self._inside(step)
        )
        # Behind a `stop_gradient` a jump may be meant as a constant. A sample never is.
        is_choice = is_discrete and analysis.describe(step).is_choice
        if not self.moving.isdisjoint(results) or (is_choice and is_sample(step)):
            return faults

        def is_meant(differentiated: set[Value]) -> bool:
            trained = self.trained & analysis.gradients.downstream(differentiated)
            return steers(analysis, step, results, trained, self.scored)

        return (Fault(fault.step, _STOPPED, is_meant) for fault in faults)

    def _cause(self, step: Step, results: list[Value]) -> str | None:
        """Why the step itself leaves a bias, if it does. Continuity has to be shown."""
        analysis, place = self.analysis, step.place
        # One of this library's marks is a copy, in a call that is given all that decides the step.
        is_mark = recording.HARD_STEP in step.scopes
        if self.noisy.isdisjoint((step.parent or step).inputs if is_mark else step.inputs):
            return None
        if is_mark:
            return _RELAXED if REVIVED in step.scopes else _HARD
        if not (place.ours or place.sampler or place.is_special):
            if _leaves_a_domain(analysis.program, step):
                return _UNKNOWN
            if step.has(Trait.CUT) and crosses_cut(analysis, step):
                return _CUT
            if step.has(Trait.POLE) and jumps_at_pole(analysis, step, self.trained):
                return _POLE
        is_stepped = step.has(Trait.WRAPS) or analysis.is_discrete(step)
        if place.ours or not (is_stepped and analysis.group_of(results)):
            return None
        if place.sampler or step.has(Trait.WRAPS):
            return _UNKNOWN if place.sampler in (None, *SAMPLERS) else None
        if self.harmless.holds(step):
            return None
        analysis = self._up_to_stops if self.unstopped.isdisjoint(results) else analysis
        is_smooth = analysis.verdict(step) is Verdict.CONTINUOUS
        return (
            None if is_smooth and analysis.continuity(step) is not Continuity.LIKELY else _UNKNOWN
        )

    @functools.cached_property
    def _up_to_stops(self) -> Analysis:
        stopped = [stop.inputs[0] for stop in self.stops if self.analysis.group_of(stop.outputs)]
        return Analysis(self.analysis.program, self.analysis.inputs, [stopped], exact=True)

    def _inside(self, rule: Step) -> Iterator[Fault]:
        """Those behind a derivative rule. In one of ours, only the user's code is in doubt."""
        is_users, is_ours = is_users_rule(rule), rule.has(Trait.CUSTOM_RULE) and rule.place.ours
        if not (is_users or is_ours) or self.noisy.isdisjoint(rule.inputs):
            return
        body = unfold(rule.params["jaxpr"])
        see_through_stops(body, everywhere=is_users)
        outer = dict(zip(body.main.inputs, rule.inputs, strict=True))
        inputs = [value for value in outer if outer[value] in self.trained]
        analysis = Analysis(body, inputs, [body.main.outputs], exact=True)
        noisy = [value for value in outer if outer[value] in self.noisy]
        jumps = Jumps(analysis, noisy, analysis.gradients.downstream(inputs), ())
        for step in body.steps:
            if jumps.trained.isdisjoint(step.inputs) or not analysis.group_of(step.outputs):
                continue
            if recording.SAMPLE in step.scopes:
                yield Fault(step, _BEHIND_A_RULE)
            elif step.place.file or not rule.place.ours:
                for fault in jumps.at(step):
                    if not fault.is_meant(set(inputs)):
                        yield Fault(fault.step, _BEHIND_A_RULE)

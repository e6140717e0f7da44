"""Gives each discrete step one verdict, which `diagnose`, `relax` and `expectation` all read.

A verdict depends on the step and on the uses of its result. Some uses cannot make a loss jump, or
have their gradient already, and each file here finds one kind of those. A step jumps if its result
has any other way to the loss.
"""

import enum
import functools

from jax_relax._transforms.analysis import samples
from jax_relax._transforms.analysis.continuity import Continuity, continuity_of
from jax_relax._transforms.analysis.dataflow import Bits, Dataflow, Edge, blocked
from jax_relax._transforms.analysis.masks import find_masks
from jax_relax._transforms.analysis.own_scores import find_own_scores
from jax_relax._transforms.analysis.policy_gradients import PolicyGradients
from jax_relax._transforms.analysis.straight_through import StraightThrough, find_straight_through
from jax_relax._transforms.graph import jaxprs, places
from jax_relax._transforms.graph.program import Program, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import OPS, Discrete

_OTHER = "rx.straight_through(forward, surrogate), with a smooth surrogate"


class Verdict(enum.StrEnum):
    """What a discrete step means for the gradient."""

    JUMPS = "jumps"
    CONTINUOUS = "continuous"
    HAS_GRADIENT = "has a gradient"
    MASKS = "masks"

    @property
    def loses_gradient(self) -> bool:
        return self in (Verdict.JUMPS, Verdict.MASKS)


class Analysis(Dataflow):
    """The discrete steps of one program. All is worked out on demand, and once.

    If it is `exact`, a straight-through or a policy gradient does not excuse a jump.
    """

    def __init__(
        self, program: Program, inputs: list[Value], groups: list[list[Value]], exact: bool = False
    ) -> None:
        super().__init__(program.steps, inputs, groups)
        self.program, self._exact = program, exact
        self.describe = functools.cache(self._describe)
        self.verdict = functools.cache(self._verdict)
        self.continuity = functools.cache(self._continuity)
        self._ways_round = functools.cache(self._find_ways_round)

    def is_discrete(self, step: Step) -> bool:
        """Whether it is one of the user's steps. This library's own have their gradient."""
        is_known = step.rule.discrete and step.rule.discrete(step)
        return bool(is_known or self._is_other(step)) and not step.place.ours

    def results(self, step: Step) -> list[Value]:
        """The outputs that change at once when the step flips."""
        floats = {output for _, output in blocked(step)}
        return [value for value in step.outputs if value in floats or not value.is_inexact]

    @functools.cached_property
    def held(self) -> set[Edge]:
        """The edges that must pass no new gradient, even from a step that is revived."""
        untrained = {edge for edge in self._straight_through if not self.trains[edge[0]]}
        return self._masks | untrained

    def ops_to_revive(self, step: Step, inputs: set[Value], ops: frozenset[str]) -> tuple[str, ...]:
        """The fewest ops, `ops` among them, that join the inputs to the loss through a step.

        It is empty if none do.
        """
        barriers = {
            edge: self.describe(each).ops if self._can_revive(each) else ()
            for each in self.program.steps
            if not self.varied.isdisjoint(each.inputs) and self.is_discrete(each)
            for edge in blocked(each)
        }

        def is_enough(ops: frozenset[str]) -> bool:
            closed = {edge for edge, needed in barriers.items() if ops.isdisjoint(needed)}
            edges = self.unstopped.without(closed | self.held)
            live = edges.upstream(value for value in self.groups[0] if value.is_inexact)
            operands = (a for a, b in edges.pairs if b in live and b in self.results(step))
            return inputs <= edges.upstream(operands)

        enough = next(filter(is_enough, (ops, frozenset(OPS))), frozenset[str]())
        for op in reversed(OPS):
            if op in enough - ops and is_enough(enough - {op}):
                enough -= {op}
        return tuple(op for op in OPS if op in enough)

    def _can_revive(self, step: Step) -> bool:
        is_open = self.describe(step).revival and not step.closed_by
        return bool(is_open) and self.verdict(step) is Verdict.JUMPS

    def _is_other(self, step: Step) -> bool:
        excused = Trait.STOP_GRADIENT, Trait.CUSTOM_RULE, Trait.INNER, Trait.CHECK, Trait.UNKNOWN
        return not step.has(*excused) and any(blocked(step))

    def _describe(self, step: Step) -> Discrete:
        discrete = step.rule.discrete and step.rule.discrete(step)
        return samples.as_sample(step, discrete or Discrete(step.name, _OTHER))

    def _verdict(self, step: Step) -> Verdict:
        results = self.results(step)
        group = self.group_of(results)

        def reaches(avoided: frozenset[Edge]) -> bool:
            return any(self._ways_round(avoided)[value] & group for value in results)

        if self.varied.isdisjoint(step.inputs) or not reaches(self._covered):
            return Verdict.HAS_GRADIENT
        if not self._exact and step in self._policy_gradients.samples:
            return Verdict.HAS_GRADIENT
        harmless = self._covered.union(self._own_scores.get(step, ()))
        if not reaches(harmless) or self.continuity(step) is Continuity.SHOWN:
            return Verdict.CONTINUOUS
        if not reaches(harmless | self._masks):
            return Verdict.MASKS
        return Verdict.CONTINUOUS if self.continuity(step) is Continuity.LIKELY else Verdict.JUMPS

    def _continuity(self, step: Step) -> Continuity:
        """That of a threshold's uses."""
        discrete, results = self.describe(step), self.results(step)
        files = (jaxprs.file_of(call.params["jaxpr"]) for call in step.ancestors() if call.helper)
        if step.place.is_special or any(map(places.is_special, files)):
            return Continuity.SHOWN
        if discrete.is_choice or discrete.scores:
            return Continuity.NONE
        is_nan_test = step.has(Trait.EQUALITY) and step.inputs[0] is step.inputs[1]
        is_known = step.place.sampler or not step.helpers.isdisjoint(jaxprs.CONTINUOUS)
        if is_nan_test or step.has(Trait.CHECK) or is_known:
            return Continuity.SHOWN
        group, changing = self.group_of(results), self._ways_round(self._covered)

        def matters(operand: Value, output: Value) -> bool:
            return bool(changing[output] & group) and (operand, output) not in self._covered

        outputs = {v for each in self.groups for v in each if self.group_of([v]) == group}
        return continuity_of(self.program, step, self.varied, outputs, matters)

    @functools.cached_property
    def _policy_gradients(self) -> PolicyGradients:
        return PolicyGradients(self.program, self, self._masks)

    @functools.cached_property
    def straight_throughs(self) -> list[StraightThrough]:
        """Those that are written by hand."""
        return list(find_straight_through(self.program, self))

    @functools.cached_property
    def _straight_through(self) -> set[Edge]:
        """The edges of their hard parts, where those stem from what the soft part trains."""
        return {
            edge
            for _, hard, origins in self.straight_throughs
            for edge in hard
            if not origins.isdisjoint(self.unstopped.upstream(edge[:1]))
        }

    @functools.cached_property
    def _masks(self) -> set[Edge]:
        return set(find_masks(self.program, self))

    @functools.cached_property
    def _covered(self) -> frozenset[Edge]:
        """The uses that have a gradient by other means."""
        if self._exact:
            return frozenset()
        return frozenset(self._straight_through | self._policy_gradients.weights)

    @functools.cached_property
    def _own_scores(self) -> dict[Step, set[Edge]]:
        return find_own_scores(self.program, self)

    def _find_ways_round(self, uses: frozenset[Edge]) -> Bits:
        """The groups of outputs that each value reaches by none of these uses."""
        return self.unstopped.without(uses).spread(self.groups, backwards=True)

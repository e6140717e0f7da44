"""Decides which discrete steps of a program are revived."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from jax_relax._transforms.primitives.dataflow import Edges, closure, influences, routes
from jax_relax._transforms.primitives.discrete import Choice, Discrete
from jax_relax._transforms.primitives.table import discrete_of, rule_of
from jax_relax._transforms.relax.pieces import Pieces, find_pieces
from jax_relax._transforms.relax.score_functions import ScoreFunctions
from jax_relax._transforms.relax.selection import Selection
from jax_relax._transforms.relax.tracking import Tracker
from jax_relax._transforms.relax.uses import Chosen, Source, Stepped, Use
from jax_relax._transforms.tracing.graph import Program, Step, Value


@dataclasses.dataclass(frozen=True)
class Plan:
    """The outcome for one selection.

    Attributes:
        tracker: All that can be followed, whether it leads to an output or not.
        uses: Those of its uses that lie between a discrete step and an output.
        gradients: The edges that are sure to pass a gradient, the revived ones included.
        cut: The loops and callbacks on a revived path, which JAX cannot differentiate.
    """

    selection: Selection
    tracker: Tracker
    uses: dict[Step, list[Use]]
    gradients: Edges
    cut: set[Step]

    @property
    def sources(self) -> list[Source]:
        return [use for uses in self.uses.values() for use in uses if isinstance(use, Source)]


class Planner:
    """Analyses one program, for any selection.

    Args:
        program: It is only read.
        inputs: The floats that may be differentiated.
        groups: The outputs. The first group is the loss, if there is a second.
        forward_mode: Whether a `while_loop` can be differentiated.
    """

    def __init__(
        self, program: Program, inputs: list[Value], groups: list[list[Value]], forward_mode: bool
    ) -> None:
        self.program, self.inputs, self.groups = program, inputs, groups
        self.outputs = [value for group in groups for value in group]
        self.forward_mode = forward_mode
        self.gradients = Edges.of(program.steps, routes)
        steps = (step for step in program.steps if step.name != "stop_gradient")
        self.influence = Edges.of(steps, influences)
        self.varied = self.influence.downstream(inputs)
        self.discrete = functools.cache(self._discrete)
        self.pieces = functools.cache(self._pieces)
        self.is_score_function = functools.cache(self._is_score_function)
        self.plan = functools.cache(self._plan)

    def _discrete(self, step: Step) -> Discrete | None:
        """None also for the steps of this library's own functions, which have their gradient."""
        if rule_of(step).discrete is None or self.varied.isdisjoint(step.inputs):
            return None
        discrete = discrete_of(step)
        return None if discrete is None or step.place.ours else discrete

    def _pieces(self, step: Step) -> Pieces | None:
        """None unless the step is part of a piecewise function."""
        discrete = self.discrete(step)
        if discrete is None or discrete.is_choice or discrete.revival is None:
            return None
        assert not isinstance(discrete.revival, Choice)
        pieces = find_pieces(self.program, step, discrete.revival, self.varied)
        return pieces if pieces.meetings else None

    def _is_score_function(self, step: Step) -> bool:
        discrete = self.discrete(step)
        return bool(discrete and discrete.revival and self._scores.includes(step, discrete.revival))

    def is_right_already(self, step: Step) -> bool:
        """Whether the loss has its true gradient, though this step passes none."""
        if step.name == "is_finite":
            return self._have_gradient(step.inputs, self._scores.live)
        discrete, pieces = self.discrete(step), self.pieces(step)
        if discrete and discrete.revival and pieces and not pieces.others:
            return self._have_gradient(discrete.revival.operands, self._scores.live)
        return self.is_score_function(step)

    @functools.cached_property
    def _scores(self) -> ScoreFunctions:
        live = self.gradients.upstream(self.groups[0])
        return ScoreFunctions(self.program, self.gradients, set(self.inputs), self.varied, live)

    def is_selected(self, step: Step, selection: Selection) -> bool:
        discrete = self.discrete(step)
        if discrete is None or discrete.revival is None or selection.ops.isdisjoint(discrete.ops):
            return False
        return not selection.excluded_by(step) and not self.is_score_function(step)

    def _plan(self, selection: Selection) -> Plan:
        """Steps that are left alone by default are taken in while they are all that there is."""
        forced: set[Step] = set()

        def follows_equality(step: Step) -> bool:
            is_wanted = "compare" in selection.ops and not selection.excluded_by(step)
            return step in forced or is_wanted

        while True:
            revive = functools.partial(self._revive, selection=selection, forced=forced)
            tracker = Tracker(self.program, revive, follows_equality)
            uses = [use for uses in tracker.uses.values() for use in uses]
            gradients = self._with_uses(uses, certain=True)
            new = (
                set(self._last_resorts(tracker, selection, gradients.upstream(outputs))) - forced
                for outputs in itertools.accumulate(self.groups)
            )
            if not (found := next(filter(None, new), None)):
                return self._finished(selection, tracker, uses, gradients)
            forced |= found

    def _revive(self, step: Step, selection: Selection, forced: set[Step]) -> Use | None:
        discrete = self.discrete(step)
        if discrete is None or discrete.revival is None or not self.is_selected(step, selection):
            return None
        if isinstance(discrete.revival, Choice):
            return Chosen.plan(step, discrete.revival)
        pieces = None if step in forced else self.pieces(step)
        if pieces and not pieces.others:
            return None
        return Stepped.plan(step, discrete.revival, pieces.others if pieces else None)

    def _last_resorts(
        self, tracker: Tracker, selection: Selection, live: set[Value]
    ) -> Iterator[Step]:
        """The equalities and case distinctions without which their scores would get no gradient."""
        for step, fact in tracker.metrics.items():
            scores = [value for use in tracker.uses[fact.source] for value in use.operands]
            is_needed = not self._have_gradient(scores, live)
            if is_needed and not selection.is_skipped(step) and self._leads_to(live, step, set()):
                yield step
        for step in self.program.steps:
            discrete = self.discrete(step) if self.is_selected(step, selection) else None
            if discrete and discrete.revival and (pieces := self.pieces(step)):
                own = [value for value in discrete.revival.operands if value not in pieces.others]
                is_needed = not self._have_gradient(own, live)
                if is_needed and self._leads_to(live, step, pieces.meetings):
                    yield step

    def _have_gradient(self, scores: list[Value], live: set[Value]) -> bool:
        """A softmax or a slice of logits that are trained counts as trained too."""

        def earlier(value: Value) -> list[Value]:
            step = value.source
            is_close = step is not None and not rule_of(step).mixes
            return [v for v in self.gradients.before[value] if is_close and v.size >= value.size]

        return not live.isdisjoint(closure(scores, earlier) & self.varied)

    def _leads_to(self, live: set[Value], step: Step, avoided: set[Step]) -> bool:
        def later(value: Value) -> list[Value]:
            outputs = [] if value.is_inexact else self.influence.after[value]
            return [output for output in outputs if output.source not in avoided]

        return any(value.is_inexact and value in live for value in closure(step.outputs, later))

    def _with_uses(self, uses: list[Use], *, certain: bool) -> Edges:
        revived = (
            (operand, output)
            for use in uses
            for operand in (use.certain if certain else use.operands)
            for output in (*use.facts, *use.revived)
        )
        return Edges([*self.gradients.pairs, *revived])

    def _finished(
        self, selection: Selection, tracker: Tracker, uses: list[Use], certain: Edges
    ) -> Plan:
        possible = self._with_uses(uses, certain=False)
        live = possible.upstream(value for value in self.outputs if value.is_inexact)
        makers: dict[Value, list[Use]] = {}
        for use in uses:
            for value in use.facts:
                makers.setdefault(value, []).append(use)

        def behind(use: Use) -> list[Use]:
            takes_floats = not isinstance(use, Source)
            shadowed = (v for v in use.operands if takes_floats or not v.is_inexact)
            return [maker for value in shadowed for maker in makers.get(value, [])]

        needed = closure((use for use in uses if not live.isdisjoint(use.revived)), behind)
        kept = {step: [use for use in uses if use in needed] for step, uses in tracker.uses.items()}
        cut = self._undifferentiable(needed, possible)
        gradients = Edges(
            (operand, output)
            for operand, output in certain.pairs
            if not (cut and output.source and cut & {output.source, *output.source.ancestors()})
        )
        return Plan(
            selection, tracker, {s: uses for s, uses in kept.items() if uses}, gradients, cut
        )

    def _undifferentiable(self, uses: set[Use], possible: Edges) -> set[Step]:
        """They would raise an error where there was a gradient, or none was asked of them."""
        after = possible.downstream(value for use in uses for value in use.revived)
        before = possible.upstream(
            v for use in uses if isinstance(use, Source) for v in use.operands
        )
        live = possible.upstream(self.outputs)
        cut = set()
        for step in self.program.steps:
            if (
                step.name.endswith("_callback")
                and not after.isdisjoint(step.inputs)
                and step.outputs
            ):
                cut.add(step)
            loop = step.parent
            if loop and loop.name == "while" and not self.forward_mode:
                floats = (
                    v for v in step.outputs if v.is_inexact and v in self.varied and v in live
                )
                if any(value in before or value in after for value in floats):
                    cut.add(loop)
        return cut

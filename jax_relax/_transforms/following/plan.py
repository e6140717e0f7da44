"""Which uses of the revived steps are needed, and where the gradient then flows."""

import collections
import dataclasses

from jax_relax._transforms.analysis import Analysis, Verdict
from jax_relax._transforms.analysis.dataflow import Edges
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.following.surrogates import Use
from jax_relax._transforms.following.tracking import Tracker
from jax_relax._transforms.following.uses.sources import Chosen, Source, Stepped
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import Choice


class Plan:
    """Revives the selected steps that jump. In `forward_mode`, a `while_loop` has derivatives.

    Attributes:
        tracker: All that can be followed, whether it leads to an output or not.
        needed: Those of its uses that lie between a discrete step and an output.
        uses: The same, by step.
        sources: Those among them that are revived steps.
        revived: The floats that they give a gradient.
        scores: The operands of the sources.
        cut: The loops and callbacks on a revived path, which JAX cannot differentiate.
        gradients: The edges that pass a gradient, the revived ones included.
    """

    def __init__(self, analysis: Analysis, selection: Selection, forward_mode: bool) -> None:
        self.analysis, self.selection, self.forward_mode = analysis, selection, forward_mode
        is_needed = any(map(self.is_selected, analysis.program.steps))
        self.held = analysis.held if is_needed else set()
        program = analysis.program if is_needed else dataclasses.replace(analysis.program, steps=[])
        self.tracker = Tracker(program, self._revive, self.held)
        uses = [use for uses in self.tracker.uses.values() for use in uses]
        revived = ((a, b) for use in uses for a in use.operands for b in (*use.facts, *use.revived))
        edges = Edges([*analysis.gradients.pairs, *revived]).without(self.held)
        live = edges.upstream(v for group in analysis.groups for v in group if v.is_inexact)
        self.needed, self.uses = _needed(uses, live), dict[Step, list[Use]]()
        for use in self.needed:
            self.uses.setdefault(use.step, []).append(use)
        self.sources = [use for use in self.needed if isinstance(use, Source)]
        self.revived = [value for use in self.needed for value in use.revived]
        self.scores = [value for use in self.sources for value in use.operands]
        self.cut = self._undifferentiable(edges, live) if self.needed else set()
        closed = {edge for edge in edges.pairs if self.cut and self.cut_at(edge[1].source)}
        self.gradients = edges.without(closed)

    def is_selected(self, step: Step) -> bool:
        """Whether the selection names it, and it jumps."""
        analysis, selection = self.analysis, self.selection
        if step.rule.discrete is None or analysis.varied.isdisjoint(step.inputs):
            return False
        discrete = analysis.describe(step) if analysis.is_discrete(step) else None
        if not discrete or not discrete.revival or selection.ops.isdisjoint(discrete.ops):
            return False
        return not selection.excluded_by(step) and analysis.verdict(step) is Verdict.JUMPS

    def cut_at(self, step: Step | None) -> Step | None:
        """The step itself, or the loop around it, if that has to be held fixed."""
        around = [step, *step.ancestors()] if step else []
        return next((each for each in around if each in self.cut), None)

    def _revive(self, step: Step) -> Use | None:
        revival = self.analysis.describe(step).revival if self.is_selected(step) else None
        if revival is None or step.closed_by:
            return None
        if isinstance(revival, Choice):
            return Chosen.plan(step, revival)
        return Stepped.plan(step, revival)

    def _undifferentiable(self, edges: Edges, live: set[Value]) -> set[Step]:
        """They would raise an error where there was a gradient, or none was asked of them."""
        after, before = edges.downstream(self.revived), edges.upstream(self.scores)
        new, cut = (before | after) & live & self.analysis.varied, set()
        for step in self.analysis.program.steps:
            if step.has(Trait.CALLBACK) and step.outputs and not after.isdisjoint(step.inputs):
                cut.add(step)
            is_looped = step.parent and step.parent.has(Trait.WHILE) and not self.forward_mode
            if step.parent and is_looped and any(v.is_inexact and v in new for v in step.outputs):
                cut.add(step.parent)
        return cut


def _needed(uses: list[Use], live: set[Value]) -> list[Use]:
    makers = collections.defaultdict(list)
    for use in uses:
        for value in use.facts:
            makers[value].append(use)

    def behind(use: Use) -> list[Use]:
        followed = (v for v in use.operands if not (isinstance(use, Source) and v.is_inexact))
        return [maker for value in followed for maker in makers[value]]

    needed = set(closure((use for use in uses if not live.isdisjoint(use.revived)), behind))
    return [use for use in uses if use in needed]

"""Finds the discrete step behind each straight-through that is written by hand."""

import collections

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import blocked, nearby
from jax_relax._transforms.graph.program import Step
from jax_relax._transforms.graph.rule import Trait


def straight_through_stops(analysis: Analysis) -> dict[Step, list[Step]]:
    """For each discrete step, the `stop_gradient` steps that lend it another value's gradient."""

    def is_last(step: Step) -> bool:
        return not step.has(Trait.STOP_GRADIENT) and any(blocked(step))

    stops = collections.defaultdict(list)
    for stop, hard, origins in analysis.straight_throughs:
        parts = [] if stop.place.ours else [part for part, _ in hard]
        earlier = nearby(parts, lambda step: not is_last(step) and not step.is_carry)
        for step in (value.source for value in earlier if value.source and is_last(value.source)):
            is_shared = not origins.isdisjoint(analysis.gradients.upstream(step.inputs))
            if is_shared and analysis.is_discrete(step):
                stops[step].append(stop)
    return stops

"""Finds the straight-throughs that are written by hand, and the discrete step behind each."""

import collections
from collections.abc import Iterator

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import blocked, nearby
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_MAX_DEPTH = 6


def straight_through_stops(analysis: Analysis) -> dict[Step, list[Step]]:
    """For each discrete step, the `stop_gradient` steps that lend it another value's gradient.

    They are those of `hard + soft - stop(soft)`, `soft + stop(hard - soft)` and
    `hard * soft / stop(soft)`, in any order. Without them, the soft value cancels.
    """
    program, stops = analysis.program, collections.defaultdict(list)

    def later(value: Value) -> list[Value]:
        traits = Trait.ADD, Trait.PRODUCT, Trait.QUOTIENT, Trait.RELAYOUT
        return [user.outputs[0] for user in program.users[value] if user.has(*traits)]

    for stop in program.steps:
        if not stop.has(Trait.STOP_GRADIENT) or stop.place.ours:
            continue
        if analysis.trains[stop.inputs[0]]:
            totals = closure(stop.outputs, later, limit=8)[1:]
            found = (_hard_steps(analysis, total, stop) for total in totals)
            for step in next(filter(None, found), ()):
                stops[step].append(stop)
    return stops


def _hard_steps(analysis: Analysis, total: Value, stop: Step) -> list[Step]:
    """The discrete steps behind what is left of a total, if some of it cancels across the stop."""
    parts = list(_parts(total, stop, is_sum=bool(total.made_by(Trait.ADD))))
    soft = [
        value
        for sign, value, is_stopped in parts
        for other_sign, other, other_is_stopped in parts
        if is_stopped and not other_is_stopped and sign == -other_sign and value.equals(other)
    ]
    if not soft:
        return []
    hard = [value for _, value, _ in parts if not any(map(value.equals, soft))]
    origins = analysis.gradients.upstream(soft) & analysis.varied

    def is_last(step: Step) -> bool:
        return not step.has(Trait.STOP_GRADIENT) and any(blocked(step))

    earlier = nearby(hard, lambda step: not is_last(step) and not step.is_carry)
    steps = (value.source for value in earlier if value.source and is_last(value.source))
    shared = (s for s in steps if not origins.isdisjoint(analysis.gradients.upstream(s.inputs)))
    return [step for step in shared if analysis.is_discrete(step)]


def _parts(
    value: Value, stop: Step, is_sum: bool, sign: int = 1, is_stopped: bool = False, depth: int = 0
) -> Iterator[tuple[int, Value, bool]]:
    """The terms of a sum or the factors of a product, with their signs or powers.

    A soft value may be a sum itself, and then shows as its own terms on both sides.
    """
    value = laid_out_from(value)[0]
    step = value.source if depth < _MAX_DEPTH else None
    if step is stop:
        yield from _parts(stop.inputs[0], stop, is_sum, sign, True, depth)
    elif step and step.has(*[Trait.ADD] if is_sum else [Trait.PRODUCT, Trait.QUOTIENT]):
        signs = step.rule.signs or (1, -1 if step.has(Trait.QUOTIENT) else 1)
        for operand, own in zip(step.inputs, signs, strict=True):
            yield from _parts(operand, stop, is_sum, sign * own, is_stopped, depth + 1)
    else:
        yield sign, value, is_stopped

"""Finds the jumps at a pole, as in `arctan(1 / z)` and `z / sqrt(z**2)`, or at a branch cut.

Most divisors keep their sign for reasons that a program does not show, as a mass or a likelihood
does. So a pole counts only if noise is sure to reach it. One that nothing makes finite again is
left alone too: the loss then has no mean.
"""

import functools
from typing import Any

import numpy as np

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.expectation.terms import is_linear
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import apply_elementwise, known_scalar, limits
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

# The samplers whose draws have no bound on either side.
_UNBOUNDED = {"normal", "multivariate_normal", "laplace", "logistic", "gumbel", "cauchy", "t"}
# At 0, and then near and nearer on each side of it.
_POINTS = np.array([0, -1e-4, -1e-7, 1e-4, 1e-7])
_ANY_NUMBER, _MAX_VALUES = 0.7, 48


@np.errstate(all="ignore")
def jumps_at_pole(analysis: Analysis, pole: Step, trained: set[Value]) -> bool:
    """Whether noise carries a root of the divisor through 0, and something after it then jumps."""
    divisor = pole.inputs[pole.has(Trait.QUOTIENT)]
    roots = nearby([divisor], _is_entrywise)[:_MAX_VALUES]
    # A complex number goes round 0, and not through it.
    if limits(divisor)[0] > 0 or any(map(_is_complex, roots)):
        return False
    later = closure(pole.outputs, analysis.program.after, _MAX_VALUES)
    earlier = nearby(pole.inputs, _is_entrywise)
    near = {*later, *(value for value in earlier if value.source and _is_entrywise(value.source))}
    for root in filter(trained.__contains__, roots):
        # Move the earliest value that it is linear in, so that its other spellings move with it.
        parts = nearby([root], lambda step: _is_entrywise(step) and _may_be_linear(step))
        drawn = [part for part in parts if part in trained and _is_unbounded(analysis, part)]
        if root not in drawn and not _is_folded(analysis, root):
            continue
        start = min(drawn if root in drawn else [root], key=lambda value: value.height)
        at_0, at_1 = np.broadcast_to(_entries([root], start, np.array([0.0, 1]), near)[0], 2)
        points = (_POINTS - at_0) / (at_1 - at_0)
        at_pole, *results = _entries([divisor, *later], start, points, near)
        if np.ndim(at_pole) and abs(at_pole[0]) < 1e-13 and any(map(_jumps, results)):
            return True
    return False


def crosses_cut(analysis: Analysis, step: Step) -> bool:
    """Whether noise moves the complex operand of a logarithm or a root without bound."""
    return _is_complex(step.outputs[0]) and _is_unbounded(analysis, step.inputs[0])


def _is_complex(value: Value) -> bool:
    return value.is_inexact and value.aval.dtype.kind == "c"


def _is_folded(analysis: Analysis, value: Value) -> bool:
    """Whoever divides by its magnitude expects both signs."""
    return bool(analysis.program.after(value, Trait.ABS, Trait.SQUARE)) and limits(value)[0] < 0


def _is_unbounded(analysis: Analysis, value: Value) -> bool:
    """Whether it is linear in an unbounded draw, which then takes it to either side of 0."""

    def parts(value: Value) -> list[Value]:
        step = value.source
        return step.inputs if step and _may_be_linear(step) else []

    earlier = closure([value], parts, _MAX_VALUES)
    for draw in (v for v in earlier if v.source and v.source.place.sampler in _UNBOUNDED):
        after = analysis.influence.downstream([draw])
        between = (v.source for v in earlier if v in after and v is not draw)
        if all(step and (step.has(Trait.PARTS) or is_linear(step, after)) for step in between):
            return True
    return False


def _may_be_linear(step: Step) -> bool:
    return (step.has(Trait.PARTS) or is_linear(step, step.inputs[:1])) and not step.place.sampler


def _entries(values: list[Value], start: Value, points: Any, near: set[Value]) -> list[Any]:
    """One entry of each, with one of `start` at these points. What is not `near` is held fixed."""

    @functools.cache
    def entry(value: Value) -> Any:
        if value.equals(start):
            return points
        step, number = value.source, known_scalar(value)
        is_followed = value in near and value.is_inexact and not value.made_by(Trait.MERGE)
        operands = list(map(entry, step.inputs)) if step and is_followed else []
        if not step or not (moving := [x for x in operands if np.ndim(x)]):
            held = _ANY_NUMBER + np.sin(laid_out_from(value)[0].height) / 10
            return np.float64(held if number is None else number.real)
        if step.rule.numpy and all(v.is_inexact for v in step.inputs):
            return apply_elementwise(step, operands, float)
        if step.has(Trait.SUM, Trait.DOT):
            return functools.reduce(np.multiply, operands) + _ANY_NUMBER * (not _is_entrywise(step))
        if step.has(Trait.EXTREME):
            return np.maximum(moving[0], _ANY_NUMBER)
        # Of any other function, such as one of this library's, assume that it may be bounded.
        return moving[0] if step.moved else np.tanh(moving[0])

    return list(map(entry, values))


def _is_entrywise(step: Step) -> bool:
    """Whether it takes one entry of each operand, as even a sum does along an axis of size 1."""
    is_single = all(value.size == step.outputs[0].size for value in step.inputs)
    is_reduction = step.has(Trait.SUM, Trait.DOT)
    return step.rule.is_elementwise or step.has(Trait.RELAYOUT) or (is_reduction and is_single)


def _jumps(entries: Any) -> bool:
    """Whether both sides settle, and on different numbers."""
    _, far_left, left, far_right, right = np.broadcast_to(entries, _POINTS.shape)
    drift = max(abs(far_left - left), abs(far_right - right))
    return bool(abs(left - right) > 4 * drift + 1e-6 * abs(left) + 1e-12)

"""Finds a chosen row's score where it is computed again, as in k-means or a codebook's losses.

`|x - y[argmin(distances)]|` does not jump, however the distances were spelt. So both are evaluated
in NumPy, for one query and a few random rows, to see whether they are one function of the row.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_relax._transforms.analysis.dataflow import Dataflow, Edge
from jax_relax._transforms.graph.constants import apply_elementwise, known_scalar, varies
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

# A small array stands in for each value, with one axis for each of these roles. The scales bring
# out any clipping. Features come in two levels, as in a mean over time of a norm over space.
_SCALES, _CLASSES, _FEATURES = np.reshape([0.03, 1, 30], (-1, 1, 1, 1)), 1, (2, 3)
_SIZES = len(_SCALES), 8, 8, 4
_MAX_USES, _MAX_VALUES = 16, 40

_Roles = dict[int, int]  # For some axes of a value. The others run over queries.


class Reading(NamedTuple):
    """A `step` reads a row of its operand at `position`, whose axis `dim` holds the classes.

    The `choice` has picked it by `scores`, which all have one order along `axis`.
    """

    step: Step
    position: int
    dim: int
    choice: Step
    scores: list[Value]
    axis: int


def find_distances(program: Program, flow: Dataflow, reading: Reading) -> Iterator[Edge]:
    """The edges by which the row enters such a score."""
    (row,), table = reading.step.outputs, reading.step.inputs[reading.position]
    later = sorted(closure([row], program.after, _MAX_USES), key=lambda value: value.height)
    evaluator = _Evaluator(_behind(reading.scores) + _behind([table, *later]))
    scores = [evaluator.of(score, {reading.axis: _CLASSES}) for score in reading.scores]
    scores += [np.square(x) for x in scores if np.all(x >= 0) or np.all(x <= 0)]
    if (found := _rows(evaluator, reading)) is None:
        return
    numbers, features = {row: found[0]}, {row: found[1]}
    changing = flow.unstopped.downstream(reading.choice.outputs)

    def count_queries(value: Value) -> int:
        return math.prod(n for a, n in enumerate(value.shape) if a not in features[value])

    for value in later[1:] if table not in changing else []:
        step = value.source
        if step is None or any(v in changing and v not in numbers for v in step.inputs):
            continue
        given = {n: operand for n, operand in enumerate(step.inputs) if operand in numbers}
        roles = [(step.rule.axes(step, n), features[operand]) for n, operand in given.items()]
        features[value] = {axes[a]: r for axes, own in roles for a, r in own.items() if a in axes}
        summed = {r for axes, own in roles for a, r in own.items() if a not in axes}
        if not given or count_queries(value) > count_queries(row):
            continue
        if _is_padding(step, list(given), features[value]):
            result = numbers[step.inputs[max(given)]]
        elif _is_arithmetic(step) and summed.isdisjoint(features[value].values()):
            if summed and not step.has(Trait.SUM, Trait.DOT):
                continue
            result = evaluator.apply(step, features[value], tuple(summed), numbers)
        else:
            continue
        if not features[value] and any(_are_proportional(result, x) for x in scores):
            yield from ((operand, value) for operand in given.values())
        elif count_queries(value) == count_queries(row):
            numbers[value] = result


class _Evaluator:
    """Evaluates the values that are `near`. What those start from is drawn at random."""

    def __init__(self, near: list[Value]) -> None:
        self._near, self._random, self.drawn_for_classes = set(near), np.random.default_rng(0), 0
        self._by_height = collections.defaultdict[int, list[Value]](list)
        self._of = functools.cache(self._evaluate)

    def of(self, value: Value, roles: _Roles) -> np.ndarray:
        """It has size 1 for a role that none of the value's axes has."""
        value = value.defined
        self._by_height[value.height].append(value)
        value = next(filter(value.equals, self._by_height[value.height]))
        return self._of(value, frozenset((a, r) for a, r in roles.items() if value.shape[a] != 1))

    def apply(
        self, step: Step, roles: _Roles, summed: tuple[int, ...], given: dict[Value, np.ndarray]
    ) -> np.ndarray:
        """The step's output, whose axes have these roles. A sum runs over the roles `summed`."""
        operands = []
        for n, value in enumerate(step.inputs):
            layout = step.rule.axes(step, n)
            own = {a: roles[b] for a, b in layout.items() if b in roles}
            own |= {a: role for role in summed for a in range(len(value.shape)) if a not in layout}
            operands.append(given[value] if value in given else self.of(value, own))
        if step.has(Trait.SUM, Trait.DOT):
            with np.errstate(all="ignore"):
                return functools.reduce(np.multiply, operands).sum(summed, keepdims=True)
        return apply_elementwise(step, operands, float) if step.rule.numpy else operands[0]

    def _evaluate(self, value: Value, pairs: frozenset[tuple[int, int]]) -> np.ndarray:
        step, roles = value.source, dict(pairs)
        if step and _is_arithmetic(step) and (value in self._near or step.moved):
            free = tuple(role for role in _FEATURES if role not in roles.values())
            is_layer = step.has(Trait.DOT) and free != _FEATURES
            kept = step.rule.axes(step, 0).values()
            is_scrambled = step.moved and not step.has(Trait.BROADCAST) and roles.keys() - kept
            if not (is_layer or is_scrambled or (step.has(Trait.SUM) and not free)):
                result = self.apply(step, roles, free[: step.has(Trait.SUM, Trait.DOT)], {})
                if np.isfinite(result).all():
                    return result
        if (number := known_scalar(value)) is not None:
            return np.full((1,) * len(_SIZES), number.real, float)
        self.drawn_for_classes += _CLASSES in roles.values()
        shape = [n if role in roles.values() else 1 for role, n in enumerate(_SIZES)]
        return _SCALES * self._random.normal(size=shape)


def _rows(evaluator: _Evaluator, reading: Reading) -> tuple[np.ndarray, _Roles] | None:
    """The row for each class, and its features' roles. None if the scores were not made of it."""
    step, table = reading.step, reading.step.inputs[reading.position]
    queries = step.rule.axes(step, 1 - reading.position).values()
    layout = step.rule.axes(step, reading.position)
    axes = [a for a, b in layout.items() if b not in queries and table.shape[a] != 1]
    for levels in itertools.product(_FEATURES, repeat=len(axes)):
        roles, drawn = dict(zip(axes, levels, strict=True)), evaluator.drawn_for_classes
        rows = evaluator.of(table, roles | {reading.dim: _CLASSES})
        if evaluator.drawn_for_classes == drawn:
            return rows, {layout[axis]: role for axis, role in roles.items()}
    return None


def _behind(values: list[Value]) -> list[Value]:
    def earlier(value: Value) -> list[Value]:
        step = value.source
        return [v.defined for v in step.inputs] if step and _is_arithmetic(step) else []

    return closure((value.defined for value in values), earlier, _MAX_VALUES)


def _is_arithmetic(step: Step) -> bool:
    values = step.inputs + step.outputs
    is_known = step.rule.numpy or step.has(Trait.SUM, Trait.DOT, Trait.RELAYOUT)
    return bool(is_known) and len(step.outputs) == 1 and all(v.is_inexact for v in values)


def _is_padding(step: Step, given: list[int], features: _Roles) -> bool:
    """Whether it is a `where` that keeps or drops whole rows."""
    is_where = step.has(Trait.SELECT) and not step.has(Trait.LINK) and len(given) == 1
    return is_where and not any(varies(step.inputs[0], axis) for axis in features)


def _are_proportional(a: np.ndarray, b: np.ndarray) -> bool:
    """Along the classes, up to a constant term. Neither may be constant itself."""
    with np.errstate(all="ignore"):
        a, b = (x - x.mean(_CLASSES, keepdims=True) for x in (a, b))
        a, b = (x / x.std(_CLASSES, keepdims=True) for x in (a, b))
        return bool(np.all(np.minimum(*(np.abs(a + x).max(_CLASSES) for x in (b, -b))) < 1e-9))

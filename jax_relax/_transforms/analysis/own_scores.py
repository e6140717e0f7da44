"""Finds the choices that read their own scores, as in `s[argmax(s)]` and `x[argsort(x)]`.

Two classes change places where their scores are equal, so such a read does not jump.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.analysis.dataflow import Edge
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import AxisMap, laid_out_from, same, then
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.graph.windows import Windows


class _Pick(NamedTuple):
    """A choice along `axis` of the `scores`, whose other axes are now at `rows`."""

    scores: Value
    axis: int
    rows: AxisMap


def find_own_scores(program: Program, varied: set[Value]) -> Iterator[Edge]:
    """The edges by which the index or its one-hot enters such a read."""
    for step in program.steps:
        if step.has(Trait.PRODUCT, Trait.SELECT, Trait.DOT):
            yield from _by_one_hot(program, step, varied)
        elif not step.rule.write and not varied.isdisjoint(step.indices):
            if _by_index(step):
                yield from ((index, step.outputs[0]) for index in step.indices)
            else:
                yield from _by_scoring_again(program, step)


def _by_index(step: Step) -> bool:
    windows, given = Windows.of(step), step.inputs[0]
    picks = {dim: _pick_of(start.value) for dim, start in windows.starts.items()}
    for table, dims in (given, same(step, 0)), laid_out_from(given):
        for dim, pick in picks.items():
            if pick and dims.get(pick.axis) == dim and windows.sizes[dim] == 1:
                rows = (a for a, size in enumerate(table.shape) if a != pick.axis and size != 1)
                is_aligned = all(pick.rows.get(a, -1) == windows.axis_along(dims[a]) for a in rows)
                if is_aligned and _ties_with(table, pick):
                    return True
    return False


def _by_scoring_again(program: Program, read: Step) -> Iterator[Edge]:
    """For the distance from `x` to `y[argmin(distances)]`, as in k-means or a Chamfer distance."""
    windows, (row,) = Windows.of(read), read.outputs
    picks = [(dim, _pick_of(start.value)) for dim, start in windows.starts.items()]
    dim, pick = next(((d, p) for d, p in picks if p and windows.sizes[d] == 1), (0, None))
    if pick is None:
        return
    (table, dims), classes = laid_out_from(read.inputs[0]), pick.scores.shape[pick.axis]
    if math.prod(pick.scores.shape[axis] for axis in pick.rows) * classes != pick.scores.size:
        return  # Each query must still have its own index.

    def repeats(value: Value, score: Value, axis: int | None, any_sign: bool = False) -> bool:
        """Whether `value` is computed from the row as `score` is from each class along `axis`."""
        value, (score, axes) = laid_out_from(value)[0], laid_out_from(score)
        value = stop.inputs[0] if (stop := value.made_by(Trait.STOP_GRADIENT)) else value
        axis = next((a for a, b in axes.items() if b == axis and score.shape[a] != 1), None)
        if axis is None:
            return value.equals(score)
        if value is row:
            return table.equals(score) and dims.get(axis) == dim
        a, b = value.source, score.source
        if a is None or b is None or value not in later:
            return False
        # Scores that are magnitudes have the order of their squares.
        if all(_is_square(each) or (each.has(Trait.ABS) and score in ordered) for each in (a, b)):
            return repeats(a.inputs[0], b.inputs[0], axis, any_sign=True)
        if a.rule is not b.rule:
            return False
        if a.has(Trait.SUM):  # It may add up the queries too, but no fewer features.
            axis = next(n for n, kept in b.rule.axes(b, 0).items() if kept == axis)
            is_whole = {n - (n > axis) for n in b.params["axes"]} <= {*a.params["axes"]}
            return is_whole and repeats(a.inputs[0], b.inputs[0], axis)
        if not a.rule.is_elementwise or a.params != b.params or value.size * classes != score.size:
            return False
        orders = [a.inputs, a.inputs[::-1]][: 1 + (any_sign and a.has(Trait.ADD))]
        pairings, is_even = (zip(each, b.inputs, strict=True) for each in orders), a.has(Trait.ABS)
        return any(all(repeats(x, y, axis, is_even) for x, y in pairs) for pairs in pairings)

    later, ordered = closure([row], program.after, limit=16), _in_order(pick)
    for value in later:
        if value.source and any(repeats(value, score, pick.axis) for score in ordered):
            yield from ((operand, value) for operand in value.source.inputs if operand in later)


def _is_square(step: Step) -> bool:
    return step.has(Trait.SQUARE) or (step.has(Trait.PRODUCT) and len({*step.inputs}) == 1)


def _by_one_hot(program: Program, step: Step, varied: set[Value]) -> Iterator[Edge]:
    is_selection, (output,) = step.has(Trait.SELECT), step.outputs
    for flags in step.inputs[:1] if is_selection else step.inputs:
        if flags not in varied or (pick := _one_hot_of(flags)) is None:
            continue
        *others, table = [value for value in step.inputs if value is not flags] or [flags]
        if step.has(Trait.DOT):
            rows = tuple(axis for axis in range(len(flags.shape)) if axis != pick.axis)
            contracted, batch = (set(map(tuple, x)) for x in step.params["dimension_numbers"])
            is_summed = contracted == {(pick.axis,)} and batch == {rows}
        else:
            sums = [
                u.has(Trait.SUM) and pick.axis in u.params["axes"] for u in program.users[output]
            ]
            is_summed = all(sums) and output not in program.main.outputs
        is_alone = not any(constants.varies(value, pick.axis) for value in others)
        if is_summed and is_alone and _ties_with(table, pick):
            yield flags, output


def _pick_of(index: Value) -> _Pick | None:
    """None unless it is a choice's own index, or some of its slots."""
    step = index.source
    if step is None or index.is_inexact or index.is_bool:
        return None
    if step.has(Trait.COMPETITION):
        if step.rule.discrete is None or not (found := step.rule.discrete(step).scores):
            return None
        return _Pick(found[0], found[1][0], step.rule.axes(step, 0))
    if step.has(Trait.SELECT):  # Indexing wraps a negative index round, and these never are.
        test = step.inputs[0].made_by(Trait.INEQUALITY)
        wraps = (
            test
            and test.inputs[0] is step.inputs[1]
            and constants.known_scalar(test.inputs[1]) == 0
        )
        return _pick_of(step.inputs[1]) if wraps else None
    is_moved = len(step.inputs) == 1 and (step.moved or step.has(Trait.CAST))
    pick = _pick_of(step.inputs[0]) if is_moved else None
    return pick and pick._replace(rows=then(pick.rows, step.rule.axes(step, 0)))


def _one_hot_of(flags: Value) -> _Pick | None:
    """None unless it is `index == arange(n)` or `x == x.max()`, laid out as the scores are."""
    step = flags.source
    if step and step.has(Trait.CAST):
        return _one_hot_of(step.inputs[0])
    if step is None or not step.has(Trait.EQUALITY) or step.rule.discrete is None:
        return None
    if found := step.rule.discrete(step).scores:
        return _Pick(found[0], found[1][0], {}) if len(found[1]) == 1 else None
    for index, classes in step.inputs, step.inputs[::-1]:
        pick = _pick_of(index)
        if pick and pick.scores.shape == flags.shape and constants.is_range(classes, pick.axis):
            rows = (a for a, size in enumerate(flags.shape) if a != pick.axis and size != 1)
            return pick if all(pick.rows.get(axis) == axis for axis in rows) else None
    return None


def _in_order(pick: _Pick) -> list[Value]:
    """The scores, and what they are a monotone function of."""

    def earlier(value: Value) -> list[Value]:
        step = value.defined.made_by(Trait.MONOTONE, Trait.SELECT, Trait.STOP_GRADIENT)
        parts = _by_class(step.moved or step.inputs, pick) if step and value.is_inexact else []
        return parts if len(parts) == 1 and parts[0].shape == value.shape else []

    return closure([pick.scores], earlier, limit=16)


def _by_class(values: list[Value], pick: _Pick) -> list[Value]:
    return [value for value in values if constants.varies(value, pick.axis)]


def _ties_with(table: Value, pick: _Pick) -> bool:
    """Whether two classes have equal entries in the table whenever their scores are equal."""
    ordered = _in_order(pick)

    def is_tied(value: Value, depth: int) -> bool:
        if any(map(value.equals, ordered)):
            return True
        step = value.defined.source
        if step is None or not depth or not step.rule.is_elementwise:
            return False
        return all(is_tied(operand, depth - 1) for operand in _by_class(step.inputs, pick))

    return table.shape == pick.scores.shape and is_tied(table, 10)

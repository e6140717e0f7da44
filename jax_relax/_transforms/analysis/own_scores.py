"""Finds the choices that read their own scores, as in `s[argmax(s)]` and `x[argsort(x)]`.

Two classes change places where their scores are equal, so such a read does not jump.
"""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax_relax._transforms.analysis.dataflow import Dataflow, Edge
from jax_relax._transforms.analysis.distances import Reading, find_distances
from jax_relax._transforms.analysis.masks import is_penalty
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import AxisMap, laid_out_from, same, then
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.graph.windows import Windows


class _Pick(NamedTuple):
    """The `choice` along `axis` of the `scores`, whose other axes are now at `rows`.

    It `is_whole` while each query has its own index, though a reshape may have merged their axes.
    """

    choice: Step
    scores: Value
    axis: int
    rows: AxisMap
    is_whole: bool = True


_Found = Iterator[tuple[Step, Edge]]


def find_own_scores(program: Program, flow: Dataflow) -> dict[Step, set[Edge]]:
    """For each choice, the edges by which its index, its one-hot or its row enters such a read.

    They are harmless for that choice alone. An earlier step may jump by the same edges.
    """
    edges = collections.defaultdict(set)
    for step in program.steps:
        found: Iterable[tuple[Step, Edge]] = ()
        if step.has(Trait.PRODUCT, Trait.SELECT, Trait.DOT):
            found = list(_by_one_hot(program, step, flow.varied))
        elif not step.rule.write and not flow.varied.isdisjoint(step.indices):
            found = list(_by_index(step)) or _by_scoring_again(program, flow, step)
        if step.has(Trait.DOT) and not found:
            found = _by_scoring_again(program, flow, step)
        for choice, edge in found:
            edges[choice].add(edge)
    return edges


def _by_index(step: Step) -> _Found:
    windows, given = Windows.of(step), step.inputs[0]
    picks = {dim: _pick_of(start.value) for dim, start in windows.starts.items()}
    for table, dims in (given, same(step, 0)), laid_out_from(given):
        for dim, pick in picks.items():
            if pick and dims.get(pick.axis) == dim and windows.sizes[dim] == 1:
                rows = (a for a, size in enumerate(table.shape) if a != pick.axis and size != 1)
                is_aligned = all(pick.rows.get(a, -1) == windows.axis_along(dims[a]) for a in rows)
                if is_aligned and _ties_with(table, pick):
                    yield from ((pick.choice, (index, step.outputs[0])) for index in step.indices)


def _by_scoring_again(program: Program, flow: Dataflow, read: Step) -> _Found:
    """For the distance from `x` to `y[index]` or to `one_hot(index) @ y`."""
    if read.has(Trait.DOT):
        summed = read.params["dimension_numbers"][0]
        picks = [(n, summed[n][0], _one_hot_of(read.inputs[1 - n])) for n in (0, 1) if summed[n]]
        picks = [(n, dim, p) for n, dim, p in picks if p and tuple(summed[1 - n]) == (p.axis,)]
    else:
        windows = Windows.of(read)
        picks = [(0, dim, _pick_of(start.value)) for dim, start in windows.starts.items()]
        picks = [(0, dim, pick) for _, dim, pick in picks if windows.sizes[dim] == 1]
    for position, dim, pick in picks:
        if pick and pick.is_whole and read.outputs[0].is_inexact:
            reading = Reading(read, position, dim, pick.choice, _in_order(pick), pick.axis)
            yield from ((pick.choice, edge) for edge in find_distances(program, flow, reading))


def _by_one_hot(program: Program, step: Step, varied: set[Value]) -> _Found:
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
            yield pick.choice, (flags, output)


def _pick_of(index: Value) -> _Pick | None:
    """None unless it is a choice's own index, or some of its slots."""
    step = index.source
    if step is None or index.is_inexact or index.is_bool:
        return None
    if step.has(Trait.COMPETITION):
        if step.rule.discrete is None or not (found := step.rule.discrete(step).scores):
            return None
        return _Pick(step, found[0], found[1][0], step.rule.axes(step, 0))
    if step.has(Trait.SELECT):  # Indexing wraps a negative index round, and these never are.
        test = step.inputs[0].made_by(Trait.INEQUALITY)
        wraps = (
            test
            and test.inputs[0] is step.inputs[1]
            and constants.known_scalar(test.inputs[1]) == 0
        )
        return _pick_of(step.inputs[1]) if wraps else None
    is_moved = len(step.inputs) == 1 and (step.moved or step.has(Trait.CAST))
    if not is_moved or (pick := _pick_of(step.inputs[0])) is None:
        return None
    rows, shape = then(pick.rows, step.rule.axes(step, 0)), pick.scores.shape
    has_all_rows = math.prod(shape[axis] for axis in (*rows, pick.axis)) == pick.scores.size
    is_reshaped = step.has(Trait.RELAYOUT) and index.size == step.inputs[0].size
    return pick._replace(rows=rows, is_whole=has_all_rows or (pick.is_whole and is_reshaped))


def _one_hot_of(flags: Value) -> _Pick | None:
    """None unless it is the one-hot of a choice, or `x == x.max()`, laid out as the scores are."""
    step = flags.source
    if step and step.has(Trait.CAST):
        return _one_hot_of(step.inputs[0])
    if step and step.rule.write:
        return _written_one_hot(step)
    if step is None or not step.has(Trait.EQUALITY) or step.rule.discrete is None:
        return None
    if found := step.rule.discrete(step).scores:
        return _Pick(step, found[0], found[1][0], {}) if len(found[1]) == 1 else None
    for index, classes in step.inputs, step.inputs[::-1]:
        pick = _pick_of(index)
        if pick and pick.scores.shape == flags.shape and constants.is_range(classes, pick.axis):
            rows = (a for a, size in enumerate(flags.shape) if a != pick.axis and size != 1)
            return pick if all(pick.rows.get(axis) == axis for axis in rows) else None
    return None


def _written_one_hot(write: Step) -> _Pick | None:
    """For `zeros.at[arange(n), index].set(1)`."""
    windows, shape = Windows.of(write), write.outputs[0].shape
    if list(map(constants.known_scalar, (write.inputs[0], windows.updates))) != [0, 1]:
        return None
    for dim, start in windows.starts.items():
        pick = _pick_of(start.value)
        if pick and (pick.scores.shape, pick.axis) == (shape, dim) and set(windows.sizes) == {1}:
            rows = [a for a, size in enumerate(shape) if a != dim and size != 1]
            is_aligned = all(pick.rows.get(a, -1) == windows.axis_along(a) for a in rows)
            is_one_each = math.prod(windows.positions) * shape[dim] == math.prod(shape)
            return pick if is_aligned and is_one_each else None
    return None


def _in_order(pick: _Pick) -> list[Value]:
    """The scores, and what they are a monotone function of, apart from any that are masked."""

    def earlier(value: Value) -> list[Value]:
        step = value.defined.made_by(Trait.MONOTONE, Trait.SELECT, Trait.STOP_GRADIENT)
        if step is None or not value.is_inexact:
            return []
        parts = _by_class(step.moved or step.inputs, pick)
        if step.has(Trait.ADD) and len(parts) > 1:
            parts = [part for part in parts if not is_penalty(part)]
        # A fill of zero is no mask, since it may well win.
        if step.has(Trait.SELECT) and any(constants.known_scalar(v) == 0 for v in step.moved):
            parts = [part for part in parts if constants.limits(part)[0] >= 0]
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

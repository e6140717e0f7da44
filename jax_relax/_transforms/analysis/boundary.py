"""Evaluates an elementwise function on both sides of the point at which a threshold flips.

The function is run in NumPy, on single numbers. The threshold's operand is moved to that point, and
all that is independent of it is drawn at random.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.axes import laid_out_from, named
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_TRIALS, _MAX_DEPTH, _MAX_CASES = 8, 24, 32
_MAGNITUDES = np.array([0, *np.logspace(-6, 39, 46)])
# A threshold this near to a singularity is there to avoid it, as in `where(d > 1e-8, n / d, 0)`.
_GUARD = 1e-4


class Sides(enum.Enum):
    """How the values on the two sides compare."""

    EQUAL = enum.auto()
    DIFFERENT = enum.auto()
    NOT_FINITE = enum.auto()
    UNKNOWN = enum.auto()  # The threshold acts on the function in more ways than entry by entry.


# For each axis of a value: the axis of the function that it runs along, or `~k` for its entry `k`.
_Layout = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class _Node:
    """One entry of a value, which is `compute(*operands)` unless it is a constant or is drawn."""

    value: Value
    layout: _Layout
    constant: Any = None
    operands: list["_Node"] = dataclasses.field(default_factory=list)
    compute: Callable[..., Any] = lambda: None


def compare_sides(thresholds: list[Step], function: Value) -> Sides:
    """For a `function` of the results of thresholds that flip together."""
    nodes: list[_Node] = []
    root = _node(function, tuple(range(len(function.shape))), nodes, _MAX_DEPTH)
    results = [threshold.outputs[0] for threshold in thresholds]
    flag = next((n for n in nodes if n.operands and any(map(n.value.equals, results))), None)
    if flag is None or (pivot := _pivot(root, flag)) is None:
        return Sides.UNKNOWN
    moving = {pivot}
    for node in nodes:
        moving |= {node} if moving.intersection(node.operands) else set()

    def is_free(node: _Node) -> bool:
        """Another flag is drawn too, since its own operands might never set it."""
        return node is pivot or not node.operands or (node.value.is_bool and node not in moving)

    used = closure([root], lambda node: [] if is_free(node) else node.operands)
    free = [node for node in used if is_free(node) and node.constant is None and node is not pivot]
    if any(_follows(node.value, pivot.value) for node in free if not node.operands):
        return Sides.UNKNOWN
    draws = np.random.default_rng(0).integers(64, 512, (len(free), _TRIALS, 1)) / 256
    given = {n: x > 1 if n.value.is_bool else x for n, x in zip(free, draws, strict=True)}
    known = [float(node.constant.real) for node in used if node.constant is not None]
    landmarks = np.abs(np.concatenate([_MAGNITUDES, known, draws.ravel()]))
    grid = np.unique(np.concatenate([-landmarks, landmarks]))
    trials, below, above = _flips(flag, pivot, grid[np.isfinite(grid)], given)
    given = {node: numbers[trials] for node, numbers in given.items()}
    if not len(trials):  # Unless the pivot is its own operand, something else may yet flip it.
        return Sides.EQUAL if pivot in flag.operands else Sides.UNKNOWN
    return _compared(root, pivot, below, above, given)


def _node(value: Value, layout: _Layout, nodes: list[_Node], depth: int) -> _Node:
    value, axes = laid_out_from(value)
    layout = tuple(layout[axes[a]] if size != 1 else ~0 for a, size in enumerate(value.shape))
    step = value.source
    if value.made_by(Trait.CUSTOM_RULE):
        return _node(value.defined, layout, nodes, depth)
    if same := next((n for n in nodes if n.layout == layout and n.value.equals(value)), None):
        return same
    node = _Node(value, layout, None if step else constants.known_scalar(value))
    if step and depth and len(step.outputs) == 1 and (found := _formula(step, layout)):
        node.compute, node.operands = found[0], [_node(*e, nodes, depth - 1) for e in found[1]]
        if all(operand.constant is not None for operand in node.operands):
            node.constant, node.operands = _evaluate(node, {}), []
    nodes.append(node)
    return node


def _formula(
    step: Step, layout: _Layout
) -> tuple[Callable[..., Any], list[tuple[Value, _Layout]]] | None:
    """An entry of the step's output as a function of a few entries of its operands, if it is one.

    Beside elementwise steps, those are the ones with which `jnp.select` and `jnp.piecewise` stack
    their conditions, and find the first or last that is set.
    """
    if step.rule.numpy and all(len(value.shape) in (0, len(layout)) for value in step.inputs):
        compute = functools.partial(step.rule.numpy, **step.params)
        return compute, [(value, layout) for value in step.inputs]
    is_argmax = step.rule.discrete and step.rule.signs and not step.inputs[0].is_inexact
    if not (is_argmax or step.has(Trait.STACK, Trait.CONCATENATION, Trait.CUMSUM)):
        return None
    (axis,), x = named(step), step.inputs[0]
    before, after = layout[:axis], layout[axis + 1 :]
    if is_argmax:
        best = np.argmax if step.rule.signs == (1,) else np.argmin
        entries = [(x, (*before, ~k, *layout[axis:])) for k in range(x.shape[axis])]
        is_short = len(entries) <= _MAX_CASES
        return (lambda *xs: best(np.broadcast_arrays(*xs), axis=0), entries) if is_short else None
    if (index := ~layout[axis]) < 0:
        return None
    if step.has(Trait.CUMSUM):
        summed = range(index, x.shape[axis]) if step.params["reverse"] else range(index + 1)
        return lambda *xs: sum(xs), [(x, (*before, ~k, *after)) for k in summed]
    if step.has(Trait.STACK):
        return np.asarray, [(step.inputs[index], before + after)]
    entries = [(v, (*before, ~k, *after)) for v in step.inputs for k in range(v.shape[axis])]
    return np.asarray, [entries[index]]


def _pivot(root: _Node, flag: _Node) -> _Node | None:
    """The latest float behind the flag that stands for all that it was made from."""
    for node in closure(flag.operands, lambda node: node.operands):
        if node.constant is None and node.value.is_inexact:
            others = closure([root], lambda each, node=node: [] if each is node else each.operands)  # type: ignore[misc]
            earlier = closure(node.operands, lambda each: each.operands)
            if not any(each in others and each.constant is None for each in earlier):
                return node
    return None


def _follows(value: Value, pivot: Value) -> bool:
    """Whether it depends on the pivot through a flag or an index, or in a way that NumPy lacks."""
    first = pivot.source.number if pivot.source else 0

    def passes(step: Step) -> bool:
        return step.number >= first and not step.has(Trait.LINK)

    if value.source and value.source.rule.is_elementwise:
        starts = [value]
    else:
        starts = [each for each in nearby([value], passes) if not each.is_inexact]
    return any(map(pivot.equals, nearby(starts, passes)))


def _evaluate(node: _Node, known: dict[_Node, Any]) -> Any:
    """In float64. It adds what it works out to `known`."""
    with np.errstate(all="ignore"):
        if node not in known and node.constant is None:
            known[node] = node.compute(*(_evaluate(operand, known) for operand in node.operands))
        known[node] = np.asarray(known.get(node, node.constant)).astype(_dtype(node.value))
    return known[node]


def _dtype(value: Value) -> Any:
    return np.result_type(value.aval.dtype, np.float64) if value.is_inexact else value.aval.dtype


def _flips(flag: _Node, pivot: _Node, grid: Any, given: dict[_Node, Any]) -> tuple[Any, Any, Any]:
    """For each point at which the flag flips: its trial, and the pivot just below and above it."""

    def changes(points: Any, trials: Any) -> Any:
        known = {node: numbers[trials] for node, numbers in given.items()} | {pivot: points}
        flags = np.broadcast_to(_evaluate(flag, known), points.shape)
        return np.abs(np.diff(flags.astype(float))) > 0

    trials, cells = np.nonzero(changes(np.tile(grid, (_TRIALS, 1)), slice(None)))
    below, above, rows = grid[cells], grid[cells + 1], np.arange(len(cells))
    for _ in range(5):
        points = np.linspace(below, above, 257, axis=-1)
        cells = changes(points, trials).argmax(axis=-1)
        below, above = points[rows, cells], points[rows, cells + 1]
    return trials, below[:, None], above[:, None]


def _is_stepped(value: Value) -> bool:
    is_flat = value.made_by(Trait.FLAT) and not value.made_by(Trait.STOP_GRADIENT)
    return bool(is_flat) or not value.is_inexact


def _compared(root: _Node, pivot: _Node, below: Any, above: Any, given: dict[_Node, Any]) -> Sides:
    at = np.where(np.abs(below) < 1e-13, 0, below).astype(np.float32).astype(float)
    step = 1e-3 * np.abs(at) + 1e-6
    points = np.concatenate([at, at - step, at + step, np.where(np.abs(at) < _GUARD, 0, at)], -1)

    def with_flags_from(side: Any) -> Any:
        _evaluate(root, known := given | {pivot: side})
        held = {node: x for node, x in known.items() if _is_stepped(node.value)}
        return np.broadcast_to(_evaluate(root, held | given | {pivot: points}), points.shape)

    margin = 1e-6 * np.abs(at)
    left, right = with_flags_from(below - margin), with_flags_from(above + margin)
    with np.errstate(all="ignore"):
        gaps = right - left
        gap, is_finite = np.abs(gaps[:, 0]), np.isfinite(gaps[:, [0, 3]]).all(axis=-1)
        slope = np.fmax.reduce(np.abs(gaps[:, 1:3] - gaps[:, :1]) / step, axis=-1, initial=0)
        # The constants were rounded, and that is all the gap that a continuous function has.
        size = np.abs(at[:, 0]) * slope + np.where(slope > 0, np.abs(left[:, 0]), 0)
        allowed = max(2 * float(jnp.finfo(root.value.aval.dtype).eps), 2e-6) * size
        # One branch may be the other's asymptote, as `exp(x)` is a sigmoid's. The gap then fades
        # fast, and is less than the function's own change over a ten-thousandth of the threshold.
        is_asymptote = np.abs(at[:, 0]) * slope > 4 * gap
        allowed += np.where(is_asymptote, np.fmax(np.abs(left[:, 2] - left[:, 1]), 0) / 20, 0)
    if not is_finite.any():
        return Sides.NOT_FINITE
    return Sides.DIFFERENT if np.any(is_finite & (gap > allowed)) else Sides.EQUAL

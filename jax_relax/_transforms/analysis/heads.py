"""Tells a sample's own log-probabilities from another head's, by the weights of the last layer.

All else may differ between sampling and scoring, even the data.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.analysis.dataflow import Dataflow
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_MAX_PARTS = 256
_Shape = tuple[int, ...]
_Entries = dict[int, range]  # Along some axes. Any entry of the others may be meant.


class _Part(NamedTuple):
    """The entries of a value that a head reads. `is_weight` holds from its last layer back."""

    value: Value
    entries: tuple[tuple[int, range], ...]
    is_weight: bool = False

    def overlaps(self, other: "_Part") -> bool:
        theirs = dict(other.entries)
        pairs = ((own, theirs.get(axis, own)) for axis, own in self.entries)
        return all(any(i in b for i in a) for a, b in pairs)


class Heads:
    """Those of one program."""

    def __init__(self, program: Program, flow: Dataflow) -> None:
        self._program, self._flow = program, flow
        self._weights = functools.cache(self._find_weights)

    def are_one(self, logits: list[Value], table: Value) -> bool:
        """Whether the table may come from the head that made the logits."""
        own, theirs = [part for x in logits for part in self._weights(x)], self._weights(table)
        trains = self._flow.trains
        if own and not any(trains[part.value] & trains[table] for part in own):
            return False
        # They train one array, but it may hold the weights of both, side by side.
        pairs = [(a, b) for a in own for b in theirs if a.value is b.value]
        return not pairs or any(a.overlaps(b) for a, b in pairs)

    def _find_weights(self, scores: Value) -> list[_Part]:
        """The inputs that enter the last layer, if it is near. Its data look no different."""
        parts = closure([_Part(scores, ())] if scores.size else [], self._earlier, _MAX_PARTS)
        is_complete = len(parts) < _MAX_PARTS
        weights = (part for part in parts if part.is_weight and part.value.source is None)
        return [part for part in weights if is_complete and self._flow.trains[part.value]]

    def _earlier(self, part: _Part) -> Iterator[_Part]:
        if (step := part.value.source) is None or not self._flow.trains[part.value]:
            return
        is_layer = step.has(Trait.MIXES)
        for position, operand in enumerate(step.inputs):
            if operand.size and not (is_layer and operand in self._hidden):
                entries = _read_from(step, position, part.value, dict(part.entries))
                yield _Part(operand, tuple(sorted(entries.items())), part.is_weight or is_layer)

    @functools.cached_property
    def _hidden(self) -> set[Value]:
        """The values that have passed through a layer."""
        layers = (step for step in self._program.steps if step.has(Trait.MIXES))
        return self._flow.gradients.downstream(v for step in layers for v in step.outputs)


def _read_from(step: Step, position: int, output: Value, entries: _Entries) -> _Entries:
    """The entries of an operand that those of an output are made from."""
    shape, axes = step.inputs[position].shape, step.rule.axes(step, position)
    if step.has(Trait.CUSTOM_RULE) and shape == output.shape:  # An activation, as in `log_sigmoid`.
        return entries
    if step.has(Trait.RESHAPE) and not step.params.get("dimensions"):
        spans = {axis: _merged(shape, axis, output.shape, entries) for axis in range(len(shape))}
        return {axis: span for axis, span in spans.items() if span}
    read = {a: entries[b] for a, b in axes.items() if b in entries and shape[a] == output.shape[b]}
    for axis, piece in enumerate(step.rule.piece(step, output.position)):
        if axis not in axes:
            taken = range(shape[axis])[piece]
            own = entries.get(axis) if len(shape) == len(output.shape) else None
            read[axis] = taken[own.start : own.stop : own.step] if own else taken
    return read


def _merged(before: _Shape, axis: int, after: _Shape, entries: _Entries) -> range | None:
    """If a reshape keeps an axis or splits it up, a range on it that covers these entries."""
    unit = math.prod(before[axis + 1 :])
    strides = [math.prod(after[a + 1 :]) for a in range(len(after))]
    parts = [a for a, n in enumerate(strides) if unit <= n < unit * before[axis] and after[a] > 1]
    is_split = math.prod(after[a] for a in parts) == before[axis] and unit in strides
    if not is_split or entries.keys().isdisjoint(parts):
        return None
    spans = [(entries.get(a, range(after[a])), strides[a] // unit) for a in parts]
    first, last = (sum(span[end] * stride for span, stride in spans) for end in (0, -1))
    gaps = (span.step * stride for span, stride in spans if len(span) > 1)
    return range(first, last + 1, math.gcd(*gaps) or 1)

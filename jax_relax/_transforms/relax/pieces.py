"""Tells the case distinction of a piecewise function from a step that needs reviving.

`where(x > 0, x, 0)` and `x - floor(x)` have the right gradient already.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.primitives.dataflow import closure
from jax_relax._transforms.primitives.discrete import Threshold
from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.tracing import graph
from jax_relax._transforms.tracing.graph import Program, Step, Value

_RESHAPES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})
_INEQUALITIES = frozenset({"gt", "ge", "lt", "le"})
_CLIPS = frozenset({"convert_element_type", "select_n", "max", "min", "clamp"})


class Pieces(NamedTuple):
    """How a threshold's result is used.

    Attributes:
        meetings: The steps at which it meets what one of its operands has fed.
        others: What its operands are made of, as far as that feeds none of those.
    """

    meetings: set[Step]
    others: list[Value]


def find_pieces(program: Program, step: Step, threshold: Threshold, varied: set[Value]) -> Pieces:
    """`varied` holds the values that may be differentiated."""
    search = _Search(program, step, varied)
    operands = [value for value in threshold.operands if value in varied]
    origins, result = closure(operands, search.parts), step.outputs[threshold.output]
    meetings, covered = set(), set()
    met = [
        *search.offsets(result, origins),
        *(search.branches(result) if threshold.may_pick_piece else ()),
    ]
    for meeting, fed in met:
        if found := {origin for origin in origins if origin in fed or any(map(origin.equals, fed))}:
            meetings.add(meeting)
            covered |= found
    uncovered = closure(set(operands) - covered, lambda value: set(search.parts(value)) - covered)
    return Pieces(meetings, [value for value in uncovered if not search.parts(value)])


@dataclasses.dataclass
class _Search:
    program: Program
    step: Step
    varied: set[Value]

    def parts(self, value: Value) -> list[Value]:
        """The operands that a value is a plain function of, as `abs(x - t)` is of `x` and `t`."""
        source = value.source
        if source is None or not self.step.sees(source) or rule_of(source).is_flat:
            return []
        is_plain = rule_of(source).is_elementwise or source.name.startswith("reduce_")
        if not is_plain and source.name not in {*graph.SLICES, *_RESHAPES, *graph.CUSTOM_RULES}:
            return []
        return [v for v in source.inputs if v in self.varied and v.is_inexact == value.is_inexact]

    def offsets(self, result: Value, origins: set[Value]) -> Iterator[tuple[Step, set[Value]]]:
        """Where something is subtracted that the result has picked, such as the start of a bin."""

        def derived(value: Value) -> Iterator[Value]:
            for user in self.program.users[value]:
                rule = rule_of(user)
                is_cheap = rule.is_linear or rule.moves or user.name in {"div", *_CLIPS}
                if is_cheap and not rule.mixes:
                    yield from (output for output in user.outputs if output not in origins)

        def unclipped(value: Value) -> list[Value]:
            is_same = value.source and value.source.name in {*_CLIPS, *_RESHAPES}
            return value.source.inputs if value.source and is_same else []

        picked = closure([result], derived)
        for user in {user for value in picked for user in self.program.users[value]}:
            if user.name == "sub":
                yield user, closure(set(user.inputs) - picked, unclipped)

    def branches(self, result: Value) -> Iterator[tuple[Step, set[Value]]]:
        """The steps at which the result selects, and all that feeds what it selects from."""
        flags = closure([result], self._as_flags)
        for user in {user for value in flags for user in self.program.users[value]}:
            if not flags.isdisjoint(_selectors(user)):
                yield user, closure(set(user.inputs) - flags, self._feeding)

    def _as_flags(self, value: Value) -> Iterator[Value]:
        """One step further, as long as nothing else with a gradient has joined in."""
        for user in self.program.users[value]:
            is_joined = any(
                v is not value and v.is_inexact and v in self.varied for v in user.inputs
            )
            if not is_joined and not rule_of(user).mixes and user.name != "stop_gradient":
                yield from user.outputs

    def _feeding(self, value: Value) -> list[Value]:
        """Not through a comparison, or a slice: a gate and its input may be halves of an array."""
        source = value.source
        if source is None or source is self.step or source.name in _INEQUALITIES:
            return []
        if value.is_bool and any(operand.is_inexact for operand in source.inputs):
            return []
        return [] if source.name in ("stop_gradient", *graph.SLICES) else source.inputs


def _selectors(step: Step) -> list[Value]:
    if step.name in ("mul", "div"):
        return step.inputs
    return step.inputs[:1] if step.name == "select_n" else step.inputs[rule_of(step).indexed]

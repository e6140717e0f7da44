"""Finds the straight-throughs that are written by hand. Their hard part has a gradient already.

They are `hard + soft - stop(soft)`, `soft + stop(hard - soft)` and `hard * soft / stop(soft)`, in
any order. Without the `stop_gradient`, the soft value would cancel.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jax_relax._transforms.analysis.dataflow import Dataflow, Edge
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_SUMS, _PRODUCTS = (Trait.ADD,), (Trait.PRODUCT, Trait.QUOTIENT)
_MAX_DEPTH = 4


class StraightThrough(NamedTuple):
    """Its `stop_gradient`, the edges of its hard parts, and what its soft part trains."""

    stop: Step
    hard: list[Edge]
    origins: set[Value]


class _Part(NamedTuple):
    """A term of a sum or a factor of a product, with its sign or power, and how it joins."""

    sign: int
    value: Value
    edge: Edge

    def cancels(self, others: list["_Part"]) -> bool:
        return any(self.sign == -other.sign and self.value.equals(other.value) for other in others)

    def operands(self, kind: tuple[Trait, ...]) -> list["_Part"]:
        if (step := self.value.made_by(*kind)) is None:
            return []
        signs = step.rule.signs or (1, -1 if step.has(Trait.QUOTIENT) else 1)
        pairs = zip(step.inputs, signs, strict=True)
        return [_Part(self.sign * n, laid_out_from(x)[0], (x, self.value)) for x, n in pairs]

    def within(self, kind: tuple[Trait, ...], depth: int = _MAX_DEPTH) -> list["_Part"]:
        """Itself, and its parts at every level."""
        operands = self.operands(kind) if depth else []
        return [self, *(part for each in operands for part in each.within(kind, depth - 1))]

    def beside(
        self, kind: tuple[Trait, ...], is_soft: Callable[["_Part"], bool], depth: int = _MAX_DEPTH
    ) -> list["_Part"]:
        """Its largest parts that hold nothing soft."""
        if not any(map(is_soft, self.within(kind, depth))):
            return [self]
        operands = [] if is_soft(self) else self.operands(kind)
        return [part for each in operands for part in each.beside(kind, is_soft, depth - 1)]


def find_straight_through(program: Program, flow: Dataflow) -> Iterator[StraightThrough]:
    """Each is the smallest such sum or product: a term that is added later is no part of it."""
    kinds = *_SUMS, *_PRODUCTS, Trait.RELAYOUT
    for stop in program.steps:
        if stop.has(Trait.STOP_GRADIENT) and flow.trains[stop.inputs[0]]:
            totals = closure(stop.outputs, lambda value: program.after(value, *kinds), limit=8)[1:]
            found = (_across(program, flow, stop, total) for total in totals)
            yield from itertools.islice(filter(None, found), 1)


def _across(program: Program, flow: Dataflow, stop: Step, total: Value) -> StraightThrough | None:
    kind = _SUMS if total.made_by(*_SUMS) else _PRODUCTS
    whole = _Part(1, total, (total, total))
    outer = whole.within(kind)
    if len(signs := [part.sign for part in outer if part.value.source is stop]) != 1:
        return None
    stopped = _Part(signs[0], laid_out_from(stop.inputs[0])[0], (stop.inputs[0], stop.outputs[0]))
    inner = stopped.within(kind)
    if not (soft := [p.value for p in inner if flow.trains[p.value] and p.cancels(outer)]):
        return None
    inside = stopped.beside(kind, lambda part: part.cancels(outer))
    outside = whole.beside(kind, lambda part: part.value.source is stop or part.cancels(inner))
    hard = [part.edge for part in inside if part.value in flow.influenced]
    hard = hard or [part.edge for part in outside if part.value in flow.influenced]
    hard = hard or list(_beside_a_constant(program, total, is_zero=kind is _SUMS and not outside))
    origins = flow.gradients.upstream(soft) & flow.varied
    return StraightThrough(stop, hard, origins) if hard else None


def _beside_a_constant(program: Program, value: Value, is_zero: bool) -> Iterator[Edge]:
    """For `hard + slope * (x - stop_gradient(x))` and `hard * (1 + p - stop_gradient(p))`."""
    for user in program.users[value]:
        if user.has(Trait.PRODUCT) or (is_zero and user.has(Trait.ADD)):
            yield from ((other, user.outputs[0]) for other in user.inputs if other is not value)
        if user.has(Trait.RELAYOUT) or (is_zero and user.has(Trait.PRODUCT, Trait.QUOTIENT)):
            yield from _beside_a_constant(program, user.outputs[0], is_zero)

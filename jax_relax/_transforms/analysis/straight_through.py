"""Finds `hard + soft - stop_gradient(soft)`, in any order. Its hard term has a gradient already."""

from collections.abc import Iterator

from jax_relax._transforms.analysis.dataflow import Dataflow, Edge
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

# A term of a sum: its sign, and the edge by which it joins.
Term = tuple[int, Edge]


def find_straight_through(program: Program, flow: Dataflow) -> Iterator[Edge]:
    """The edges by which the hard terms join their sums."""

    def sums(value: Value) -> list[Value]:
        users = program.users[value]
        return [user.outputs[0] for user in users if user.has(Trait.ADD, Trait.RELAYOUT)]

    for stop in program.steps:
        if not stop.has(Trait.STOP_GRADIENT) or not flow.trains[stop.inputs[0]]:
            continue
        # The smallest sum alone: a term of the loss that is added later is no part of it.
        for total in closure(stop.outputs, sums, limit=8)[1:]:
            if (hard := _beside_a_pair(_terms(total), stop)) is None:
                continue
            if flow.varied.isdisjoint(value for value, _ in hard):
                hard = list(_beside_a_constant(program, total, is_zero=not hard))
            if hard:
                origins = flow.gradients.upstream(stop.inputs) & flow.varied
                yield from (
                    e for e in hard if not origins.isdisjoint(flow.unstopped.upstream(e[:1]))
                )
                break


def _terms(total: Value, sign: int = 1, depth: int = 3) -> list[Term]:
    step = laid_out_from(total)[0].made_by(Trait.ADD)
    if step is None or not depth:
        return []
    terms = []
    for operand, own in zip(step.inputs, step.rule.signs, strict=True):
        terms += _terms(operand, sign * own, depth - 1) or [
            (sign * own, (operand, step.outputs[0]))
        ]
    return terms


def _beside_a_pair(terms: list[Term], stop: Step) -> list[Edge] | None:
    """The other terms, if some cancel against the stopped one."""
    signs = [sign for sign, (value, _) in terms if laid_out_from(value)[0].source is stop]
    if len(signs) != 1:
        return None
    others = [term for term in terms if laid_out_from(term[1][0])[0].source is not stop]
    # The soft value may be a sum itself, and then shows here as its own terms.
    soft = laid_out_from(stop.inputs[0])[0]
    for depth in range(4):
        parts, left = [(s, v) for s, (v, _) in _terms(soft, 1, depth)] or [(1, soft)], list(others)
        for sign, part in parts:
            same = (t for t in left if laid_out_from(t[1][0])[0].equals(laid_out_from(part)[0]))
            if match := next((term for term in same if term[0] == -sign * signs[0]), None):
                left.remove(match)
        if len(left) == len(others) - len(parts):
            return [edge for _, edge in left]
    return None


def _beside_a_constant(program: Program, value: Value, is_zero: bool) -> Iterator[Edge]:
    """For `hard + slope * (x - stop_gradient(x))` and `hard * (1 + p - stop_gradient(p))`."""
    for user in program.users[value]:
        if user.has(Trait.PRODUCT) or (is_zero and user.has(Trait.ADD)):
            yield from ((other, user.outputs[0]) for other in user.inputs if other is not value)
        if user.has(Trait.RELAYOUT) or (is_zero and user.has(Trait.PRODUCT, Trait.QUOTIENT)):
            yield from _beside_a_constant(program, user.outputs[0], is_zero)

"""Finds the operations that pass on an input's influence and not its gradient, and names them."""

import collections
import dataclasses
import enum
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import Edge, Edges, blocked, nearby
from jax_relax._transforms.diagnose.custom_rules import dependencies, gradient_routes
from jax_relax._transforms.graph.constants import varies
from jax_relax._transforms.graph.places import Place
from jax_relax._transforms.graph.program import Step
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.straight_through import STRAIGHT_THROUGH


class Kind(enum.IntEnum):
    """How suspicious a blocker is when the gradient has another way round it."""

    CHOICE = enum.auto()
    THRESHOLD = enum.auto()
    UNKNOWN = enum.auto()  # It may not block at all: it could not be examined.
    STOPPED = enum.auto()  # It is meant.
    HARMLESS = enum.auto()  # It does not jump, or has its gradient.


_STOPPED = "probably meant; if not, remove it, or use rx.straight_through(forward, surrogate)"
_IGNORED = "the surrogate ignores this argument; make it depend on all that needs a gradient"
_RULE = "probably meant; if not, return this gradient from the rule, as with rx.custom_gradient"
_UNKNOWN = "diagnose the function that it is given, or look at the values of jax.grad"
_SPAN = "rx.span(start, end), which picks the best span without the table of all of them"
_CHAIN = "rx.viterbi(emissions, transitions), or rx.dynamic_program for any other recurrence"
_LOOP = (
    "jax.grad refuses it; use jax.lax.scan or a fori_loop with static bounds, or wrap a solver in "
    "rx.through_solver"
)


@dataclasses.dataclass(frozen=True)
class Blocker:
    """An operation that passes on an input's influence, but not its gradient."""

    operation: str
    place: Place
    kind: Kind
    fix: str


class Block(NamedTuple):
    """A blocker at one edge of the program."""

    blocker: Blocker
    step: Step
    edge: Edge


def find_blocks(analysis: Analysis) -> tuple[list[Block], Edges, Edges]:
    """The blocks, and the edges that pass a gradient and influence, with custom rules examined."""
    blocks, unused = list[Block](), set[Edge]()
    for step in analysis.program.steps:
        if step.has(Trait.CUSTOM_RULE):
            blocks += _in_rule(analysis, step, unused)
        elif step.has(Trait.STOP_GRADIENT) or any(analysis.trains[v] for v in step.inputs):
            blocks += _at(analysis, step)
    closed = {block.edge for block in blocks if block.blocker.kind is not Kind.UNKNOWN}
    return blocks, analysis.gradients.without(closed | unused), analysis.influence.without(unused)


def _at(analysis: Analysis, step: Step) -> Iterator[Block]:
    edges, loop = list(blocked(step)), step.parent
    if step.has(Trait.STOP_GRADIENT):
        edges = [(step.inputs[0], step.outputs[0])]
        is_ours = STRAIGHT_THROUGH in step.scopes[-1:]
        found = ("straight_through", _IGNORED) if is_ours else ("stop_gradient", _STOPPED)
        blocker = Blocker(found[0], step.place, Kind.STOPPED, found[1])
    elif step.has(Trait.UNKNOWN):
        edges = [(a, b) for a in step.inputs for b in step.outputs]
        blocker = Blocker(step.name, step.place, Kind.UNKNOWN, _UNKNOWN)
    elif loop and loop.has(Trait.WHILE) and step.has(Trait.LINK) and not step.is_carry:
        edges = [(step.inputs[1], step.outputs[0])]
        blocker = Blocker("while_loop", step.place, Kind.CHOICE, _LOOP)
    elif edges and not step.has(Trait.INNER):
        blocker = _discrete(analysis, step, step)
    else:
        return
    yield from (Block(blocker, step, edge) for edge in edges)


def _discrete(analysis: Analysis, step: Step, judged: Step) -> Blocker:
    discrete = analysis.describe(step)
    kind = Kind.CHOICE if discrete.is_choice else Kind.THRESHOLD
    is_lost = not step.place.ours and analysis.verdict(judged).loses_gradient
    fix = _structured_fix(step) or discrete.fix
    return Blocker(discrete.operation, step.place, kind if is_lost else Kind.HARMLESS, fix)


def _in_rule(analysis: Analysis, step: Step, unused: set[Edge]) -> Iterator[Block]:
    """Gradients follow the rule. Influence follows the function, and so do its integer results."""
    active = tuple(n for n, value in enumerate(step.inputs) if analysis.trains[value])
    if not active or not step.outputs:
        return
    body, blocker = step.body(), Blocker("custom derivative rule", step.place, Kind.STOPPED, _RULE)
    dependent = dependencies(body)
    try:
        connected = gradient_routes(step, active)
    except Exception as error:
        # The rule is the user's code, and may need its surroundings. The report will say so.
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        fix = f"look at the values of jax.grad; traced alone, the rule raised {summary}"
        blocker, connected = dataclasses.replace(blocker, kind=Kind.UNKNOWN, fix=fix), set()
    positions = collections.defaultdict(list)
    for n in active:
        for o, output in enumerate(step.outputs):
            positions[step.inputs[n], output].append((n, o))
    for (operand, output), pairs in positions.items():
        if not dependent.intersection(pairs) and connected.isdisjoint(pairs):
            unused.add((operand, output))
        elif not output.is_inexact:
            behind = Edges.of(body.steps, lambda s, _: s.inputs).upstream(
                [body.main.outputs[output.position]]
            )
            for inner in (s for s in body.steps if any(b in behind for _, b in blocked(s))):
                yield Block(_discrete(analysis, inner, step), step, (operand, output))
        elif connected.isdisjoint(pairs):
            yield Block(blocker, step, (operand, output))


def _structured_fix(step: Step) -> str | None:
    """For an argmax in a hand-written search over spans or chains, what replaces the search."""
    if not step.has(Trait.COMPETITION) or "axes" not in step.params:
        return None
    passed = Trait.ADD, Trait.PRODUCT, Trait.RELAYOUT, Trait.SELECT
    earlier = nearby(step.inputs, lambda each: each.has(*passed))
    classes = step.inputs[0].shape[step.params["axes"][0]]
    for table in filter(None, (value.made_by(Trait.ADD, Trait.PRODUCT) for value in earlier)):
        shape = table.outputs[0].shape[-2:]
        if len(shape) != 2 or shape[0] != shape[1] or len(table.inputs) != 2:
            continue
        rank = len(table.outputs[0].shape)
        spread = [(varies(value, rank - 2), varies(value, rank - 1)) for value in table.inputs]
        if set(spread) == {(True, False), (False, True)} and classes == shape[0] ** 2:
            return _SPAN
        # The best totals so far, which are the maxima of the step before, meet the transitions.
        totals = (value for value, axes in zip(table.inputs, spread, strict=True) if sum(axes) == 1)
        behind = nearby(totals, lambda each: each.has(Trait.MERGE, *passed))
        maxima = filter(None, (value.made_by(Trait.EXTREME) for value in behind))
        if classes == shape[0] and any(each.inputs[0].shape[-2:] == shape for each in maxima):
            return _CHAIN
    return None

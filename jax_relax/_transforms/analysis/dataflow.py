"""Which values influence which, and along which of those edges JAX passes a gradient."""

import collections
import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Self

from jax_relax._transforms.graph.constants import known_scalar
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

Edge = tuple[Value, Value]  # From an operand to an output.
Bits = collections.defaultdict[Value, int]


def influences(step: Step, output: int) -> list[Value]:
    """The operands that an output depends on."""
    if step.has(Trait.SEPARATE):
        return [*step.inputs[: step.params.get("num_keys", 0)], step.inputs[output]]
    if step.has(Trait.SELECT) and (which := known_scalar(step.inputs[0])) is not None:
        return step.moved[int(which) :][:1] or step.inputs
    return step.inputs


def routes(step: Step, output: int) -> list[Value]:
    """The operands that an output passes its gradient to. A custom rule is taken on trust."""
    if not step.outputs[output].is_inexact or step.has(Trait.FLAT):
        return []
    operands = [step.inputs[output]] if step.has(Trait.SEPARATE) else influences(step, output)
    return [value for value in operands if value.is_inexact]


def blocked(step: Step) -> Iterator[Edge]:
    """The edges along which a step passes on a float's influence, and not its gradient."""
    for position, output in enumerate(step.outputs):
        if not output.is_inexact or step.has(Trait.FLAT, Trait.SEPARATE):
            smooth = routes(step, position)
            operands = (v for v in influences(step, position) if v.is_inexact and v not in smooth)
            yield from ((operand, output) for operand in operands)


def nearby(values: Iterable[Value], passes: Callable[[Step], object]) -> list[Value]:
    """The values, and what they were made from by steps that pass, short of any layer."""

    def earlier(value: Value) -> list[Value]:
        step = value.source
        return step.inputs if step and not step.has(Trait.MIXES) and passes(step) else []

    return closure(values, earlier, limit=128)


class Edges:
    """A directed graph on values, with its edges in the order of the program."""

    def __init__(self, pairs: Iterable[Edge]) -> None:
        self.pairs = list(pairs)

    @classmethod
    def of(cls, steps: Iterable[Step], operands: Callable[[Step, int], list[Value]]) -> Self:
        """From `influences` or `routes`."""
        return cls(
            (operand, output)
            for step in steps
            for position, output in enumerate(step.outputs)
            for operand in operands(step, position)
        )

    def without(self, edges: Container[Edge]) -> "Edges":
        return Edges(pair for pair in self.pairs if pair not in edges) if edges else self

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that lead to them."""
        return set(closure(values, self._neighbours[0].__getitem__))

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that they lead to."""
        return set(closure(values, self._neighbours[1].__getitem__))

    def spread(self, groups: Iterable[Iterable[Value]], *, backwards: bool = False) -> Bits:
        """For each value, which groups lead to it, with one bit for each; or which it leads to."""
        bits: Bits = collections.defaultdict(int)
        for number, group in enumerate(groups):
            for value in group:
                bits[value] |= 1 << number
        pairs = [(b, a) for a, b in self.pairs[::-1]] if backwards else self.pairs
        is_settled = False
        while not is_settled:
            is_settled = True
            for start, end in pairs:
                if bits[start] & ~bits[end]:
                    bits[end] |= bits[start]
                    is_settled = False
        return bits

    @functools.cached_property
    def _neighbours(self) -> tuple[dict[Value, list[Value]], ...]:
        before, after = collections.defaultdict(list), collections.defaultdict(list)
        for operand, output in self.pairs:
            before[output].append(operand)
            after[operand].append(output)
        return before, after


class Dataflow:
    """A program's edges, for some inputs and outputs.

    Args:
        steps: All of the program's.
        inputs: The floats that may be differentiated.
        groups: The outputs. The first group is the loss, if there is a second.

    Attributes:
        gradients: The edges along which JAX passes a gradient.
        influence: Those along which a value can change another.
        unstopped: The same, short of each `stop_gradient`.
        varied: The values that depend on an input, other than through a `stop_gradient`.
    """

    def __init__(self, steps: list[Step], inputs: list[Value], groups: list[list[Value]]) -> None:
        self.inputs, self.groups = inputs, groups
        self.gradients, self.influence = Edges.of(steps, routes), Edges.of(steps, influences)
        stops = (step for step in steps if step.has(Trait.STOP_GRADIENT))
        self.unstopped = self.influence.without({(s.inputs[0], s.outputs[0]) for s in stops})
        self.varied = self.unstopped.downstream(inputs)

    @functools.cached_property
    def trains(self) -> Bits:
        """For each value, the inputs to which JAX passes its gradient."""
        return self.gradients.spread([value] for value in self.inputs)

    @functools.cached_property
    def influenced(self) -> set[Value]:
        """The values that depend on an input in any way."""
        return self.influence.downstream(self.inputs)

    def group_of(self, values: Iterable[Value]) -> int:
        """The bit of the first group of outputs that the values influence, or 0."""
        bits = functools.reduce(int.__or__, map(self._reaches.__getitem__, values), 0)
        return bits & -bits

    @functools.cached_property
    def _reaches(self) -> Bits:
        return self.influence.spread(self.groups, backwards=True)

"""Which values influence which, and along which of those edges JAX passes a gradient."""

import collections
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from jax_relax._transforms.primitives.constants import known_scalar
from jax_relax._transforms.primitives.table import is_flat, rule_of
from jax_relax._transforms.tracing.graph import Step, Value

T = TypeVar("T")


def closure(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and everything that can be reached from them."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def influences(step: Step, output: int) -> list[Value]:
    """The operands that an output depends on."""
    if rule_of(step).is_separate:
        return [*step.inputs[: step.params.get("num_keys", 0)], step.inputs[output]]
    if step.name == "select_n" and (which := known_scalar(step.inputs[0])) is not None:
        return [step.inputs[1 + int(which)]]
    return step.inputs


def routes(step: Step, output: int) -> list[Value]:
    """The operands that an output passes its gradient to. A custom rule is taken on trust."""
    if not step.outputs[output].is_inexact or is_flat(step):
        return []
    operands = [step.inputs[output]] if rule_of(step).is_separate else influences(step, output)
    return [value for value in operands if value.is_inexact]


class Edges:
    """A directed graph on values."""

    def __init__(self, pairs: Iterable[tuple[Value, Value]]) -> None:
        self.pairs = list(pairs)
        self.before: dict[Value, list[Value]] = collections.defaultdict(list)
        self.after: dict[Value, list[Value]] = collections.defaultdict(list)
        for operand, output in self.pairs:
            self.before[output].append(operand)
            self.after[operand].append(output)

    @classmethod
    def of(cls, steps: Iterable[Step], operands: Callable[[Step, int], list[Value]]) -> Self:
        """From `influences` or `routes`."""
        return cls(
            (operand, output)
            for step in steps
            for position, output in enumerate(step.outputs)
            for operand in operands(step, position)
        )

    def upstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that lead to them."""
        return closure(values, self.before.__getitem__)

    def downstream(self, values: Iterable[Value]) -> set[Value]:
        """These values, and all that they lead to."""
        return closure(values, self.after.__getitem__)

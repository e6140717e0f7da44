"""Runs a graph as it stands. A transform overrides what it does differently."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Block, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.unfold import carry_span

Notes = dict[int, Array]


class Arrays(dict[Value, Any]):
    """The contents of values, with those of constants implied."""

    def __missing__(self, value: Value) -> Any:
        return value.constant


class Scope:
    """The arrays that are at hand, and the notes that steps have made, under their numbers.

    Attributes:
        notes: Those of this round of any loop. A loop that has ended has stacked its own.
        earlier: The sums of those from its earlier rounds, for `Interpreter.blank_sums` alone.
    """

    def __init__(self) -> None:
        self.arrays = Arrays()
        self.notes: Notes = {}
        self.earlier: Notes = {}

    def inner(self) -> Self:
        """For the body of a loop or branch, which closes over this one."""
        inner = copy.copy(self)
        inner.arrays, inner.notes = Arrays(self.arrays), dict(self.notes)
        return inner

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self.arrays[value] for value in values]

    def write(self, values: list[Value], arrays: list[Any], extras: Any = None) -> None:
        """The `extras` are those that `Interpreter.extras` gave for these values."""
        self.arrays.update(zip(values, arrays, strict=True))


S = TypeVar("S", bound=Scope)


class Interpreter(Generic[S]):
    """Opens the calls, loops and branches that it has work in, and runs all else unchanged.

    Args:
        steps: Those at which it has work.
        values: Those that it reads there, beside the steps' own operands.
        singular: For the steps whose slope must be kept finite, which operands are differentiated.
    """

    def __init__(
        self, steps: Iterable[Step], values: Iterable[Value], singular: dict[Step, list[bool]]
    ) -> None:
        sources = (value.source for value in values if value.source)
        self.opened = {
            outer for step in sources for outer in step.ancestors() if outer.has(Trait.CALL)
        }
        self.opened |= {outer for step in (*steps, *singular) for outer in step.ancestors()}
        self.singular = singular

    def run(self, block: Block, scope: S) -> None:
        """Computes the values of a block whose inputs are in scope."""
        for step in block.steps:
            self.step(step, scope)

    def step(self, step: Step, scope: S) -> None:
        if step not in self.opened:
            scope.write(step.outputs, self.bind(step, self.operands(step, scope)))
        elif step.has(Trait.CALL):
            self.run(step.blocks[0], scope)
        elif step.has(Trait.SCAN):
            self._scan(step, scope)
        else:
            calls = [functools.partial(self._call, step, block, scope) for block in step.blocks]
            if step.has(Trait.COND):
                *results, notes = lax.switch(scope.arrays[step.inputs[0]], calls)
            else:
                *results, notes = jaxprs.checkpointed(step.eqn, calls[0])()
            scope.write(step.outputs, *results)
            scope.notes |= notes

    def operands(self, step: Step, scope: S) -> list[Any]:
        return scope.read(step.inputs)

    def bind(self, step: Step, args: list[Any]) -> list[Any]:
        if step not in self.singular:
            return step.bind(*args)
        with jaxprs.context(step.eqn):
            return [guards.with_finite_slope(step, args, self.singular[step])]

    def extras(self, scope: S, values: list[Value], targets: list[Value]) -> Any:
        """What else must cross the edge of a block, for the `values` to become the `targets`."""
        return None

    def blank_notes(self, branching: Step) -> Notes:
        """Zeros for the notes that any of its blocks makes."""
        return {}

    def blank_sums(self, loop: Step) -> Notes:
        """Zeros for the sums that the loop must keep. Any further axes of a note come first."""
        return {}

    def _call(self, step: Step, block: Block, scope: S) -> tuple[list[Any], Any, Notes]:
        inner = scope.inner()
        self.run(block, inner)
        notes = {n: inner.notes.get(n, zero) for n, zero in self.blank_notes(step).items()}
        results = inner.read(block.outputs), self.extras(inner, block.outputs, step.outputs)
        return *results, _like_operands(notes, step, scope)

    def _scan(self, step: Step, scope: S) -> None:
        (block,), (start, stop) = step.blocks, carry_span(step)
        carry, slices = block.inputs[start:stop], block.inputs[stop:]
        final, stacked = step.outputs[: len(carry)], step.outputs[len(carry) :]

        def packed(scope: S, values: list[Value], *targets: list[Value]) -> tuple[Any, ...]:
            return scope.read(values), *(self.extras(scope, values, each) for each in targets)

        # The next step and the code after the loop may want different extras of the carry.
        def body(both: tuple[Any, Notes], xs: tuple[Any, ...]) -> tuple[Any, Any]:
            (state, sums), inner = both, scope.inner()
            inner.earlier = scope.earlier | sums
            inner.write(carry, *state[:2])
            inner.write(slices, *xs)
            self.run(block, inner)
            updated, emitted = block.outputs[: len(carry)], block.outputs[len(carry) :]
            notes = {n: note for n, note in inner.notes.items() if n not in scope.notes}
            sums = {
                n: x + notes[n].sum(tuple(range(notes[n].ndim - x.ndim))) for n, x in sums.items()
            }
            ys = packed(inner, emitted, stacked), notes
            return (packed(inner, updated, carry, final), sums), ys

        sums = {n: scope.earlier.get(n, zero) for n, zero in self.blank_sums(step).items()}
        ((last, _, extras), _), (ys, notes) = lax.scan(
            body,
            (
                packed(scope, step.inputs[start:stop], carry, final),
                _like_operands(sums, step, scope),
            ),
            (self.operands(step, scope)[stop:], self.extras(scope, step.inputs[stop:], slices)),
            **{name: step.params[name] for name in ("length", "reverse", "unroll")},
        )
        scope.write(final, last, extras)
        scope.write(stacked, *ys)
        scope.notes |= notes


def _like_operands(notes: Notes, step: Step, scope: Scope) -> Notes:
    """Under `shard_map`, all branches or rounds must vary over the same devices."""
    return {n: rules.batched_like(note, scope.read(step.inputs)) for n, note in notes.items()}

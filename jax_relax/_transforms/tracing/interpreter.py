"""Runs a graph as it stands. A transform overrides what it does differently."""

import copy
import functools
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

from jax import lax

from jax_relax._core import rules
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Block, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.unfold import carry_span


class Arrays(dict[Value, Any]):
    """The contents of values, with those of constants implied."""

    def __missing__(self, value: Value) -> Any:
        return value.constant


class Scope:
    """The arrays that are at hand, and a `total` to which the steps may add."""

    def __init__(self, total: Any = None) -> None:
        self.arrays, self.total, self._zero = Arrays(), total, total

    def inner(self) -> Self:
        """For the body of a loop or branch, which closes over this one."""
        inner = copy.copy(self)
        inner.arrays, inner.total = Arrays(self.arrays), self._zero
        return inner

    def read(self, values: Iterable[Value]) -> list[Any]:
        return [self.arrays[value] for value in values]

    def write(self, values: list[Value], arrays: list[Any], extras: Any = None) -> None:
        """The `extras` are those that `Interpreter.extras` gave for these values."""
        self.arrays.update(zip(values, arrays, strict=True))

    def add(self, totals: Any) -> None:
        if totals is not None:
            self.total += totals.sum().astype(self.total.dtype)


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
            scope.write(step.outputs, self.bind(step, scope.read(step.inputs)))
        elif step.has(Trait.CALL):
            self.run(step.blocks[0], scope)
        elif step.has(Trait.SCAN):
            self._scan(step, scope)
        else:
            calls = [functools.partial(self._call, step, block, scope) for block in step.blocks]
            if step.has(Trait.COND):
                *results, total = lax.switch(scope.arrays[step.inputs[0]], calls)
            else:
                *results, total = jaxprs.checkpointed(step.eqn, calls[0])()
            scope.write(step.outputs, *results)
            scope.add(total)

    def bind(self, step: Step, args: list[Any]) -> list[Any]:
        if step not in self.singular:
            return step.bind(*args)
        with jaxprs.context(step.eqn):
            return [guards.with_finite_slope(step, args, self.singular[step])]

    def extras(self, scope: S, values: list[Value], targets: list[Value]) -> Any:
        """What else must cross the edge of a block, for the `values` to become the `targets`."""
        return None

    def _call(self, step: Step, block: Block, scope: S) -> tuple[list[Any], Any, Any]:
        inner = scope.inner()
        self.run(block, inner)
        total = inner.total
        if total is not None:  # Under `shard_map`, all branches must vary over the same devices.
            total = rules.batched_like(total, scope.read(step.inputs))
        return inner.read(block.outputs), self.extras(inner, block.outputs, step.outputs), total

    def _scan(self, step: Step, scope: S) -> None:
        (block,), (start, stop) = step.blocks, carry_span(step)
        carry, slices = block.inputs[start:stop], block.inputs[stop:]
        final, stacked = step.outputs[: len(carry)], step.outputs[len(carry) :]

        def packed(scope: S, values: list[Value], *targets: list[Value]) -> tuple[Any, ...]:
            return scope.read(values), *(self.extras(scope, values, each) for each in targets)

        # The next step and the code after the loop may want different extras of the carry.
        def body(state: tuple[Any, ...], xs: tuple[Any, ...]) -> tuple[Any, Any]:
            inner = scope.inner()
            inner.write(carry, *state[:2])
            inner.write(slices, *xs)
            self.run(block, inner)
            updated, emitted = block.outputs[: len(carry)], block.outputs[len(carry) :]
            ys = packed(inner, emitted, stacked), inner.total
            return packed(inner, updated, carry, final), ys

        (last, _, extras), (ys, totals) = lax.scan(
            body,
            packed(scope, step.inputs[start:stop], carry, final),
            packed(scope, step.inputs[stop:], slices),
            **{name: step.params[name] for name in ("length", "reverse", "unroll")},
        )
        scope.write(final, last, extras)
        scope.write(stacked, *ys)
        scope.add(totals)

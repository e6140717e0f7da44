"""Follows the axes of each sample, to see which of its draws can reach an entry of a value."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from jax_relax._transforms.analysis.dataflow import influences
from jax_relax._transforms.analysis.samples import Sample
from jax_relax._transforms.graph import axes
from jax_relax._transforms.graph.axes import AxisMap
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait

# What is known of a value and a sample:
#   (a, b): entry `i` along axis `b` depends only on the draws at `i` along the sample's axis `a`.
#   (loop, b): it depends only on the draws of the loop's round `i`, and of those before it.
#   (loop, None): nothing has come to it through the carry, so that only one round counts.
Fact = tuple[int | Step, int | None]


class Reach(NamedTuple):
    """The samples that a value depends on, a bit for each, and those for which each fact holds."""

    samples: int
    facts: dict[Fact, int]

    def joined(self, other: "Reach") -> "Reach":
        """For a value that depends on both."""
        samples = self.samples | other.samples
        facts = {
            fact: samples
            & (self.facts.get(fact, 0) | ~self.samples)
            & (other.facts.get(fact, 0) | ~other.samples)
            for fact in self.facts | other.facts
        }
        return Reach(samples, {fact: bits for fact, bits in facts.items() if bits})

    def moved(self, layout: AxisMap) -> "Reach":
        facts = {
            (label, None if axis is None else layout[axis]): bits
            for (label, axis), bits in self.facts.items()
            if axis is None or axis in layout
        }
        return Reach(self.samples, facts)


def loops_around(step: Step) -> list[Step]:
    """From the outermost."""
    return [outer for outer in step.ancestors() if outer.has(Trait.SCAN)][::-1]


class Reaches(dict[Value, Reach]):
    """The reach of each value. Bit `n` stands for the nth of `samples`."""

    def __init__(
        self, steps: list[Step], samples: dict[Step, Sample], known: dict[Step, Sample]
    ) -> None:
        self._known, self._inside = known, dict[Step, int]()
        for n, (step, sample) in enumerate(samples.items()):
            facts: list[Fact] = [(a, a) for a, size in enumerate(sample.shape) if size != 1]
            for loop in loops_around(step):
                facts.append((loop, None))
                self._inside[loop] = self._inside.get(loop, 0) | 1 << n
            self[sample.outcome] = Reach(1 << n, dict.fromkeys(facts, 1 << n))
        while samples and self._sweep(steps):
            pass

    def __missing__(self, value: Value) -> Reach:
        return Reach(0, {})

    def _sweep(self, steps: list[Step]) -> bool:
        """Returns whether anything has changed."""
        has_changed = False
        for step in steps:
            if not any(value in self for value in step.inputs):
                continue
            if step.has(Trait.CUSTOM_RULE):
                has_changed |= self._sweep(step.body().steps)
            for position, output in enumerate(step.outputs):
                reach = functools.reduce(Reach.joined, self._ways(step, position), self[output])
                if reach != self[output]:
                    self[output], has_changed = reach, True
        return has_changed

    def _ways(self, step: Step, position: int) -> Iterable[Reach]:
        output, sample = step.outputs[position], self._known.get(step)
        if step.has(Trait.CUSTOM_RULE):
            return [self[step.body().main.outputs[position]]]
        if sample and sample.layouts:
            return map(Reach.moved, map(self.__getitem__, sample.parameters), sample.layouts)
        if step.has(Trait.LINK):
            return self._links(step, output)
        is_moot = step.has(Trait.SELECT) and len(set(step.moved)) == 1
        operands = set(step.moved if is_moot else influences(step, position))
        return (
            self[value].moved(_whole(step.rule.axes(step, n), value, output))
            for n, value in enumerate(step.inputs)
            if value in operands and value in self
        )

    def _links(self, link: Step, output: Value) -> list[Reach]:
        loop, first = link.parent, self[link.inputs[0]]
        assert loop is not None
        if link.has(Trait.MERGE):
            ways = [self[v].moved(axes.same(link, n)) for n, v in enumerate(link.inputs)]
            if link.is_carry:
                ways[1].facts.pop((loop, None), None)
            return ways
        if not loop.has(Trait.SCAN):
            return [first.moved({})]
        shift = len(output.shape) - len(link.inputs[0].shape)
        reach = first.moved({a: a + shift for a in axes.same(link, 0) if a + shift >= 0})
        if shift > 0 and (inside := reach.samples & self._inside.get(loop, 0)):
            reach.facts[loop, 0] = inside
        return [reach]


def _whole(layout: AxisMap, operand: Value, output: Value) -> AxisMap:
    return {a: b for a, b in layout.items() if output.shape[b : b + 1] == (operand.shape[a],)}

"""Checks that a sample's random numbers are its own. A score function is biased otherwise."""

import functools
import itertools
import math
from typing import Any

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.samples import Sample
from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_SHARED = "so the draws are not independent. Give each its own, with jax.random.split"

# How keys came about. Each stage is a derivation, followed by the slices that were taken of it.
Lineage = tuple[tuple[Any, ...], ...]


class Keys:
    """Compares keys by the steps that made them. A loop counts as its first round."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._lineages: dict[Value, list[Lineage]] = {}

    def misuse(self, step: Step, sample: Sample) -> str | None:
        """What is wrong with the sample's keys, if anything."""
        return next(filter(None, (self._misuse(step, sample, b) for b in sample.bits)), None)

    def _misuse(self, step: Step, sample: Sample, bits: Step) -> str | None:
        key, around = bits.inputs[0], set(bits.ancestors())
        earlier = self._analysis.influence.upstream([key])
        if earlier.isdisjoint(self._analysis.program.main.inputs):
            return "its key does not come from the key that fn is given. Split that one"
        # This library's own loops may share noise on purpose, as to draw without replacement.
        loops = [loop for loop in step.ancestors() if loop.has(Trait.SCAN) and not loop.place.ours]
        rounds = math.prod(loop.params["length"] for loop in loops if loop not in around)
        is_short = bits.outputs[0].size < sample.size * rounds
        if is_short and not (step.place.sampler or step.place.ours):
            return "one random number serves several of its entries. Use jax.random.categorical"
        if is_short or _repeats(key):
            return f"one key serves a whole batch, {_SHARED}"
        links = (value.made_by(Trait.LINK) for value in earlier)
        changing = {link.parent for link in links if link and link.outputs[0] not in link.inputs}
        if any(loop not in changing and loop.params["length"] != 1 for loop in around & set(loops)):
            return f"one key serves every step of a loop, {_SHARED}"
        for other in self._noise:
            pairs = itertools.product(self._lineage(key), self._lineage(other.inputs[0]))
            is_shared = other not in sample.bits and any(itertools.starmap(_overlap, pairs))
            if is_shared and not _are_in_other_branches(bits, other):
                return f"its key also serves the noise at {other.place}, {_SHARED}"
        return None

    @functools.cached_property
    def _noise(self) -> list[Step]:
        steps = (step for step in self._analysis.program.steps if step.has(Trait.NOISE))
        return [step for step in steps if self._analysis.group_of(step.outputs)]

    def _lineage(self, key: Value) -> list[Lineage]:
        """One for each array that it is put together from."""
        pending = [key]
        while key not in self._lineages:  # A chain of splits can be too long for a recursion.
            if unknown := [v for v in _parents(pending[-1]) if v not in self._lineages]:
                pending += unknown
            else:
                value = pending.pop()
                self._lineages[value] = self._derived(value)
        return self._lineages[key]

    def _derived(self, key: Value) -> list[Lineage]:
        step, parents = key.source, _parents(key)
        if step is None or not parents:
            return [((key,),)]
        earlier = list(dict.fromkeys(each for value in parents for each in self._lineages[value]))
        if step.has(Trait.NEW_KEY):  # Splits of different sizes start with the same keys.
            return [(*each, (tuple(map(_spelling, step.inputs[1:])),)) for each in earlier]
        if step.has(Trait.LINK, Trait.SAME_KEY) or key.size >= parents[0].size:
            return earlier
        piece = repr(jaxprs.signature(step.eqn)), key.position, *map(_spelling, step.indices)
        return [(*each[:-1], (*each[-1], piece)) for each in earlier]


def _parents(key: Value) -> list[Value]:
    """The keys that it is derived from, or made of."""
    if (step := key.source) is None:
        return []
    if step.has(Trait.NEW_KEY, Trait.SAME_KEY) or step.is_carry:
        return step.inputs[:1]
    return step.inputs[key.position :][:1] if step.has(Trait.SEPARATE) else step.moved


def _spelling(data: Value, depth: int = 6) -> Any:
    """Equal for integers that are computed alike, such as the counters of two loops."""
    step = data.source
    if step and step.has(Trait.RANGE):
        return Trait.RANGE
    if (contents := constants.known(data)) is not None:
        return tuple(contents.ravel().tolist())
    if step is None or not depth:
        return data
    if step.has(Trait.RELAYOUT, Trait.LINK) and not step.has(Trait.SELECT):
        return _spelling(step.inputs[0], depth - 1)
    operands = (_spelling(value, depth - 1) for value in step.inputs)
    return (id(step.rule), *operands) if step.rule.is_elementwise else data


def _overlap(a: Lineage, b: Lineage) -> bool:
    """Whether they are the same keys, or one is some of the other."""
    pairs = (pair for stages in zip(a, b, strict=False) for pair in zip(*stages, strict=False))
    return len(a) == len(b) and all(x == y for x, y in pairs)


def _repeats(key: Value) -> bool:
    """Whether an array of keys holds copies of one, as after a broadcast."""

    def parents(value: Value) -> list[Value]:
        fold = value.made_by(Trait.NEW_KEY)
        return (
            [] if fold and not all(map(constants.is_uniform, fold.inputs[1:])) else _parents(value)
        )

    for value in closure([key], parents):
        step = value.source
        if step and step.moved and not step.has(Trait.LINK, Trait.SELECT, Trait.SEPARATE):
            parts = step.moved
            distinct = (a for n, a in enumerate(parts) if not any(map(a.equals, parts[:n])))
            if value.size > sum(part.size for part in distinct):
                return True
    return False


def _are_in_other_branches(a: Step, b: Step) -> bool:
    def branches(step: Step) -> dict[Step, int]:
        inner = [step, *step.ancestors()]
        return {
            outer: next(n for n, block in enumerate(outer.blocks) if child in block.steps)
            for child, outer in itertools.pairwise(inner)
            if outer.has(Trait.COND)
        }

    others = branches(b)
    return any(others.get(cond, n) != n for cond, n in branches(a).items())

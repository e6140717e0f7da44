"""Checks that a sample's random numbers are its own. A score function is biased otherwise."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.samples import Sample
from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_SHARED = "so the draws are not independent. Give each its own, with jax.random.split"
EQUAL_DATA = f"its key is equal to one that serves other noise, {_SHARED}"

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

    def in_doubt(self, samples: dict[Step, Sample]) -> dict[Step, Value]:
        """The key of each call that draws noise, if any may be equal to another when it runs."""
        calls = {}
        for noise in self._noise if samples else []:
            call = _call_of(noise)
            keys = (value for value in closure(noise.inputs[:1], _parents) if value in call.inputs)
            key = next(keys, None)
            if key and not call.closed_by:
                calls[call] = key

        def takes_data(key: Value) -> bool:
            if (step := key.source) is None:
                return key not in self._analysis.program.main.inputs
            return not _parents(key) or (len(step.inputs) > 1 and not step.is_carry)

        earlier = closure(calls.values(), _parents)
        return calls if any(map(takes_data, earlier)) or _takes_twice(earlier) else {}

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
        # A chain of splits can be too long for a recursion.
        new = closure([key], lambda value: [] if value in self._lineages else _parents(value))
        for value in sorted(new, key=lambda value: value.source.number if value.source else -1):
            self._lineages[value] = self._lineages.get(value) or self._derived(value)
        return self._lineages[key]

    def _derived(self, key: Value) -> list[Lineage]:
        step, parents = key.source, _parents(key)
        if step is None or not parents:
            return [((key,),)]
        earlier = list(dict.fromkeys(each for value in parents for each in self._lineages[value]))
        if step.has(Trait.NEW_KEY):
            return [(*each, (_counters(step),)) for each in earlier]
        if step.has(Trait.LINK, Trait.SAME_KEY) or key.size >= parents[0].size:
            return earlier
        counters, cuts = earlier[0][-1][-1], step.rule.piece(step, key.position)
        shape = parents[0].shape[: -1 if key.is_numeric else None]
        is_counted = isinstance(counters, range) and (len(earlier), *shape) == (1, len(counters))
        if cuts and is_counted and not _is_reversed(parents[0]):
            return [(*earlier[0][:-1], (counters[cuts[0]],))]
        piece = repr(jaxprs.signature(step.eqn)), key.position, *map(_spelling, step.indices)
        return [(*each[:-1], (*each[-1], piece)) for each in earlier]


def key_words(keys: Array) -> Array:
    """64 bits of each key, as `[keys, 2]`."""
    return jax.random.key_data(keys)[..., :2].reshape(-1, 2)


def shared_keys(words: dict[Step, Array], samples: dict[Step, Sample]) -> dict[Step, Array]:
    """Whether a key of each sample serves twice in one run. A branch that is not taken has zeros.

    `words` has the `key_words` of each call, after the axes of the runs and of its loops.
    """
    if not words:
        return {}
    flat = [each.reshape(len(each), -1, 2) for each in words.values()]
    owners = np.repeat(np.arange(len(flat), dtype=np.int32), [each.shape[1] for each in flat])
    high, low = jnp.unstack(jnp.concatenate(flat, axis=1), axis=-1)
    high, low, owner = lax.sort((high, low, jnp.broadcast_to(owners, low.shape)), num_keys=2)
    repeats = (jnp.diff(high) == 0) & (jnp.diff(low) == 0) & ((high | low)[:, 1:] != 0)
    shared = jnp.zeros(len(flat), bool).at[owner[:, 1:]].max(repeats).at[owner[:, :-1]].max(repeats)
    numbers = {call: n for n, call in enumerate(words)}
    calls = {step: _call_of(sample.bits[0]) for step, sample in samples.items() if sample.bits}
    return {step: shared[numbers[call]] for step, call in calls.items() if call in numbers}


def _call_of(noise: Step) -> Step:
    """The call of `jax.random` or of this library that a step of noise belongs to."""
    outer = [step for step in noise.ancestors() if step.place.sampler or step.place.ours]
    return outer[-1] if outer else noise


def _counters(step: Step) -> Any:
    """What a derivation adds to its key. `fold_in(key, i)` is `split(key, n)[i]`, for any `n`."""
    (key, *data), shape = step.inputs, step.outputs[0].shape
    spelt = tuple(map(_spelling, data))
    if not data:
        return spelt if key.shape else range(math.prod(shape))
    counter = None if shape else constants.known_scalar(data[0])
    return spelt if counter is None else range(int(counter), int(counter) + 1)


def _parents(key: Value) -> list[Value]:
    """The keys that it is derived from, or made of."""
    if (step := key.source) is None:
        return []
    if step.has(Trait.NEW_KEY, Trait.SAME_KEY) or step.is_carry:
        return step.inputs[:1]
    return step.inputs[key.position :][:1] if step.has(Trait.SEPARATE) else step.moved


def _is_reversed(keys: Value) -> bool:
    """Whether they may have left the order in which they were derived."""
    moves = closure([keys], lambda value: [] if value.made_by(Trait.NEW_KEY) else _parents(value))
    return any(value.made_by(Trait.REVERSAL) for value in moves)


def _takes_twice(keys: list[Value]) -> bool:
    """Whether two of these may hold one entry of an array, as its row and its column do."""
    counts = functools.cache(lambda array: np.zeros(array.shape, int))
    for key in keys:
        if (step := key.source) is None or not step.moved:
            continue
        piece = tuple(step.rule.piece(step, key.position))
        for array in _parents(key):
            counts(array)[piece] += 1
            if np.any(counts(array)[piece] > 1):
                return True
    return False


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
    return len(a) == len(b) and all(map(_stages_overlap, a, b))


def _stages_overlap(a: tuple[Any, ...], b: tuple[Any, ...]) -> bool:
    (whole, *pieces), (part, *further) = sorted([a, b], key=len)
    if not (isinstance(whole, range) and isinstance(part, range)):
        return all(x == y for x, y in zip(a, b, strict=False))
    if not further:
        fewer, more = sorted([whole, part], key=len)
        return any(counter in more for counter in fewer)
    holds = whole == part if pieces else all(counter in whole for counter in part)
    return holds and pieces == further[: len(pieces)]


def _repeats(key: Value) -> bool:
    """Whether an array of keys holds copies of one, as after a broadcast."""

    def parents(value: Value) -> list[Value]:
        fold = value.made_by(Trait.NEW_KEY)
        is_varied = fold and not all(map(constants.is_uniform, fold.inputs[1:]))
        return [] if is_varied else _parents(value)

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

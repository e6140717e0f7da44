"""Finds the threshold at which a row's weights sum to k, without sorting.

Sparsemax, entmax and all the top-k forms have weights `density(logits - threshold)`. Newton's
method on their total, started from below, needs a few passes over the logits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import any_in_batch, row_max
from jax_relax._core.logits import Logits, pinned
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._methods.solvers.search import Tally, Threshold, find_root

T = TypeVar("T")

_GROUP_SIZE = 16
_MIN_CLASSES_TO_GROUP = 256


class Curve(NamedTuple):
    """How a weight depends on its margin over the threshold, in units of the temperature.

    Attributes:
        density: Maps a margin to a weight, which must not decrease, and to its slope.
        step: Maps a row's tally to the Newton step for its threshold.
        depth: The margin at which a weight reaches 1.
        reach: How far the threshold can rise from there before a weight is below `1 / N`.
        passes: Maps the bit length of `N - 1` to the passes that settled normal logits at any
            scale. A GPU unrolls them.
    """

    density: Callable[[Array], tuple[Array, Array]]
    step: Callable[[Tally], Array]
    depth: Array | float
    reach: Array | float
    passes: Callable[[int], int]


class Solution(NamedTuple):
    """A threshold for the logits as `pinned` to a pivot, and the share by which it overfills."""

    pivot: Array
    threshold: Threshold
    surplus: Array

    def weights(self, logits: Logits, curve: Curve) -> Array:
        """The weights, capped at 1, that sum to `k`."""
        margin = self.threshold.margin(pinned(logits.fixed, self.pivot)[0])
        return self.trimmed(curve.density(margin * (1 / logits.temperature))[0], logits.k)

    def trimmed(self, weights: Array, k: int) -> Array:
        """Caps the weights, and takes the surplus from the free ones."""
        if k == 1:
            return weights / (1 + self.surplus)
        capped = jnp.minimum(weights, 1)
        return jnp.where(weights > 1, 1, jnp.minimum(capped - capped * self.surplus, 1))


class Estimate(NamedTuple):
    """A threshold for the scores in one float, the step that led to it, and the total slope."""

    scores: Array
    threshold: Array
    step: Array
    slope: Array


def solve(logits: Logits, curve: Curve) -> Solution:
    """The threshold of each row."""
    solvers = (functools.partial(solver, curve=curve) for solver in (solve_in_place, solve_on_copy))
    return platforms.on_gpu(*solvers, logits)


def solve_on_copy(logits: Logits, curve: Curve) -> Solution:
    """Loops over one masked copy of the logits, which a CPU reads fastest."""
    if not _can_group(logits) or logits.num_classes < _MIN_CLASSES_TO_GROUP:
        pivot, start = logits.pivot(), None
    else:
        maxima = _group_maxima(logits, -(-logits.num_classes // _GROUP_SIZE))
        pivot = maxima.pivot()
        few = pinned(maxima.fixed, pivot)[0]
        start = _search(logits, curve, lambda: few, pivot).threshold
    x = pinned(logits.fixed, pivot)[0]
    return _search(logits, curve, lambda: x, pivot, start=start)


def solve_in_place(logits: Logits, curve: Curve) -> Solution:
    """For a GPU: a close guess from one kernel, then a loop that reads the caller's own arrays."""
    few = logits
    if _can_group(logits) and not logits.is_fusable:
        groups = min(-(-logits.num_classes // _GROUP_SIZE), platforms.LONGEST_FUSED_ROW)
        few = _group_maxima(logits, groups).unshared()
    pivot = few.pivot()
    if not few.is_fusable:
        return refine(logits, curve, pivot)
    guess = few.fused(estimate(few.unshared(), curve, pivot).threshold)
    return refine(logits, curve, pivot, guess + curve.depth)


def refine(logits: Logits, curve: Curve, pivot: Array, rise: Array | float = 0.0) -> Solution:
    """Loops from `rise` above the lowest possible threshold, masking anew in each pass."""
    logits = logits.unshared()
    return _search(logits, curve, lambda: pinned(logits.fixed, pivot)[0], pivot, rise=rise)


def estimate(logits: Logits, curve: Curve, pivot: Array) -> Estimate:
    """The threshold after `curve.passes` passes, unrolled for a GPU to run as one kernel.

    They are kept bare, because that kernel is bound by its arithmetic.
    """
    scores, k = logits.scores(pivot), logits.k
    if k == 1:
        # This changes nothing, and XLA then builds the kernel from both of its ends.
        scores -= scores.max(axis=-1, keepdims=True)

    def advance(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        threshold, _, _, low, high = state
        parts, target = curve.density(scores - threshold), jnp.asarray(k, scores.dtype)
        if k > 1:
            capped = parts[0] > 1
            target -= capped.sum(axis=-1, dtype=scores.dtype, keepdims=True)
            parts = jnp.where(capped, 0, parts[0]), jnp.where(capped, 0, parts[1])
        total, slope = (x.sum(axis=-1, keepdims=True) for x in parts)
        moved = threshold + curve.step(Tally(target, total - target, slope))
        if k > 1:
            # Caps make the total concave in places, where Newton's method needs a bracket.
            low = jnp.where(total >= target, threshold, low)
            high = jnp.where(total <= target, threshold, high)
            moved = jnp.where((low <= moved) & (moved <= high), moved, (low + high) / 2)
        return moved, moved - threshold, slope, low, high

    zero = jnp.zeros_like(scores[..., :1])
    low = zero - curve.depth
    start = low, zero, zero, low, low + curve.reach
    passes = curve.passes((logits.num_classes - 1).bit_length())
    with without_scan3():
        return Estimate(scores, *lax.fori_loop(0, passes, advance, start, unroll=True)[:3])


def with_fallback(unsettled: Array, fast: T, slow: Callable[[], T]) -> T:
    """`fast`, with `slow()` in the unsettled rows. That runs only if there are any."""

    def mixed() -> T:
        return jax.tree.map(functools.partial(jnp.where, unsettled), slow(), fast)

    return lax.cond(any_in_batch(unsettled), mixed, lambda: fast)


def _can_group(logits: Logits) -> bool:
    return logits.k == 1 and logits.axis == -1 and isinstance(logits.num_classes, int)


def _group_maxima(logits: Logits, groups: int) -> Logits:
    """The root for a subset of the classes is a lower bound, and these give a close one."""
    *batch, classes = logits.fixed.shape
    padding = [(0, 0)] * len(batch) + [(0, -classes % groups)]
    padded = jnp.pad(logits.fixed, padding, constant_values=-jnp.inf)
    grouped = padded.reshape(*batch, padded.shape[-1] // groups, groups)
    return logits.with_values(row_max(grouped, axis=-2).squeeze(-2))


def _search(
    logits: Logits,
    curve: Curve,
    read: Callable[[], Array],
    pivot: Array,
    *,
    start: Threshold | None = None,
    rise: Array | float = 0.0,
) -> Solution:
    temperature = logits.temperature

    def measure(threshold: Threshold) -> tuple[Tally, Array]:
        weights, slopes = curve.density(threshold.margin(read()) * (1 / temperature))
        tally = Tally.of(weights, slopes, logits.k, logits.axis)
        return tally, temperature * curve.step(tally)

    if start is None:
        start = Threshold(pinned(pivot, pivot)[1], -curve.depth * temperature)
    # Twice the reach, so that no Newton step on a convex total is cut to half the bracket.
    room = 2 * curve.reach * temperature
    return Solution(pivot, *find_root(measure, start, room, first_step=rise * temperature))

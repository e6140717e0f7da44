"""Finds the threshold at which a row's weights sum to k, without sorting.

Sparsemax, entmax and all the top-k forms have weights `density(logits - threshold)`. Newton's
method on their total, started from below, needs a few passes over the logits.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.reductions import any_in_batch, row_sums
from jax_relax._core.rows import Rows

_GROUP_SIZE = 16
_MIN_CLASSES_TO_GROUP = 256
# An accelerator waits on the host each time a loop tests its condition.
_ACCELERATOR_PASSES_PER_TEST = 4

# Maps `logits - threshold` to each row's total weight and the Newton step for its threshold.
_Measure = Callable[[Array], tuple[Array, Array]]


class _Threshold(NamedTuple):
    """A threshold held as the unevaluated sum `coarse + fine`.

    One float is not enough: its rounding error counts once for every class above it, and next
    to a large logit a cold temperature is smaller than that error.
    """

    coarse: Array
    fine: Array

    def margin(self, logits: Array) -> Array:
        return (logits - self.coarse) - self.fine

    def moved(self, step: Array) -> "_Threshold":
        fine = self.fine + step
        coarse = self.coarse + fine
        return _Threshold(coarse, fine - (coarse - self.coarse))


class _Search(NamedTuple):
    threshold: _Threshold
    total: Array
    step: Array  # To take next; zero once the row has converged.
    bracket: Array  # The signed distance to a threshold known to lie beyond the root.
    passes: Array


def solve(
    rows: Rows,
    *,
    density: Callable[[Array], Array],
    slope: Callable[[Array], Array],
    step: Callable[[Array, Array], Array],
    depth: Array | float,
    reach: Array | float,
) -> Array:
    """The weights `density(logits - threshold)`, capped at 1, that sum to `rows.k`.

    `step`, `depth` and `reach` are in units of the temperature.

    Args:
        rows: The logits and their temperature.
        density: Maps a margin over the threshold to a weight. It must not decrease.
        slope: Maps a weight to its derivative in the score.
        step: Maps a row's total weight and total slope to the Newton step for its threshold.
        depth: The margin at which a weight reaches 1.
        reach: How far the threshold can rise from there before a weight is below `1 / N`.
    """

    def measure(margin: Array) -> tuple[Array, Array]:
        weights = free = density(margin)
        if rows.k > 1:
            weights, free = jnp.minimum(weights, 1), jnp.where(weights > 1, 0, weights)
        total, total_slope = row_sums(weights, slope(free))
        return total, rows.temperature * step(total, total_slope)

    start = _Threshold(rows.pivot, -depth * rows.temperature)
    # Twice the reach, so that no Newton step on a convex total is cut to half the bracket.
    search = functools.partial(_search, measure, 2 * reach * rows.temperature, rows.k)
    if rows.k == 1 and rows.logits.shape[-1] >= _MIN_CLASSES_TO_GROUP:
        # The root for a subset of the classes is a lower bound, and the maxima of small groups
        # give a close one at a fraction of the cost.
        start = search(_group_maxima(rows.logits), start).threshold
    found = search(rows.logits, start)
    weights = density(found.threshold.margin(rows.logits))
    return weights / found.total if rows.k == 1 else jnp.minimum(weights, 1)


def _group_maxima(logits: Array) -> Array:
    *batch, classes = logits.shape
    groups = classes // _GROUP_SIZE
    grouped = logits[..., : groups * _GROUP_SIZE].reshape(*batch, _GROUP_SIZE, groups)
    return grouped.max(axis=-2)


def _search(
    measure: _Measure, room: Array, target: int, logits: Array, start: _Threshold
) -> _Search:
    """Newton's method from below, bisecting whenever a step would cross half the bracket."""
    precision = jnp.finfo(logits.dtype)
    eps = float(precision.eps)

    def advance(search: _Search) -> _Search:
        threshold = search.threshold.moved(search.step)
        total, newton = measure(threshold.margin(logits))
        crossed = (total > target) != (search.bracket > 0)
        # The padding keeps the root inside the bracket despite rounding.
        bracket = jnp.where(crossed, -search.step, search.bracket - search.step) * (1 + 2 * eps)
        step = jnp.where(jnp.abs(newton) <= jnp.abs(bracket) / 2, newton, bracket / 2)
        step = jnp.where(jnp.abs(total - target) > 8 * eps * target, step, 0)
        return _Search(threshold, total, step, bracket, search.passes + 1)

    def unfinished(search: _Search) -> Array:
        moving = any_in_batch(search.step != 0) & (search.passes < 6 * precision.nmant)
        return moving | (search.passes == 0)

    def loop(search: _Search, passes_per_test: int) -> _Search:
        def body(search: _Search) -> _Search:
            for _ in range(passes_per_test):
                search = advance(search)
            return search

        return lax.while_loop(unfinished, body, search)

    # Under shard_map a carry must vary over every device axis that the loop's body does.
    zero = jnp.zeros_like(measure(start.margin(logits))[1])
    start = _Threshold(zero + start.coarse, zero + start.fine)
    return lax.platform_dependent(
        _Search(start, zero, zero, zero + room, jnp.int32(0)),
        cpu=functools.partial(loop, passes_per_test=1),
        default=functools.partial(loop, passes_per_test=_ACCELERATOR_PASSES_PER_TEST),
    )

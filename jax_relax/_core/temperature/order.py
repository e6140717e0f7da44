"""The rule for an order, which follows the spread of the scores."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import (
    class_ids,
    row_maxima,
    row_sum,
    row_sums,
)
from jax_relax._core.derivatives import rules
from jax_relax._core.temperature import held_where, or_one
from jax_relax._core.temperature.padding import SAME, is_ordinary, padding_bound


def for_order(gaps: Array, scores: Array, count: Array, *, hold_pairs: bool) -> Array:
    """A third of the mean difference between two scores, times `count ** -0.2`.

    That is how a kernel's bandwidth falls with the size of its sample (Silverman, 1986). A few far
    scores can make up all of that mean, so it counts as no more than the range of the bulk.

    Args:
        gaps: `[..., N]`, from each score back to the one before.
        scores: `[..., N]`, in their order, with the masked ones last and not finite.
        count: `[..., 1]`, the number of unmasked scores.
        hold_pairs: Whether a row of two scores holds its temperature fixed.
    """
    scores = lax.stop_gradient(scores)
    is_usable = is_ordinary(scores)
    is_between = is_usable & jnp.roll(is_usable, 1, axis=-1)
    fixed = jnp.where(is_between, lax.stop_gradient(gaps), 0)
    widest, best = row_maxima((fixed, jnp.where(is_usable, scores, -jnp.inf)), -1)
    bound = padding_bound(fixed, widest, scores, best, -1, consecutive=True)
    kept = is_between & (fixed <= bound)
    fixed = jnp.where(kept, fixed, 0)

    n, before = jnp.maximum(count, 2).astype(gaps.dtype), class_ids(gaps).astype(gaps.dtype)
    pairs_across = 2 * (before / n) * ((n - before) / (n - 1))
    is_step = fixed > SAME * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores)
    flags = is_step.astype(gaps.dtype), is_usable.astype(gaps.dtype)
    spread, steps, usable = row_sums((pairs_across * fixed, *flags), -1)
    is_padded = (bound < widest) | (usable < count.astype(gaps.dtype))
    is_pair = rules.saved((count == 2) | (is_padded & (steps == 1)))

    # Either measure is a weighted sum of the gaps, so only the chosen one is differentiated.
    is_bulk, shares = _bulk(fixed, flags[0], steps, below=jnp.where(is_pair, jnp.inf, spread))
    shares = rules.saved(jnp.where(kept, jnp.where(is_bulk, shares, pairs_across), 0))
    factor = jnp.where(is_pair, 2**-0.2, n**-0.2) / 3
    measure = rules.saved(row_sum(shares * jnp.where(shares > 0, gaps, 0)))
    return held_where(is_pair & hold_pairs, or_one(factor * measure))


def _bulk(gaps: Array, is_step: Array, steps: Array, below: Array) -> tuple[Array, Array]:
    """Whether the range of the bulk is between 0 and `below`, and the weight of each gap in it.

    It is five times the median of the ranges that each fifth of the distinct scores covers. Two
    fifths may hold a long tail or a chasm, and two a chance tie. A fill counts only once.
    """
    before = jnp.cumsum(is_step, axis=-1) - is_step

    def shares(k: Array | int) -> Array:
        start, end = (jnp.clip(edge * (steps / 5) - before, 0, 1) for edge in (k, k + 1))
        return 5 * (end - start)

    a, b, c, d, e = ranges = row_sums(tuple(shares(k) * gaps for k in range(5)), -1)
    # Of the first four, neither the least nor the greatest can be the median.
    low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    high = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    median = jnp.clip(e, jnp.minimum(low, high), jnp.maximum(low, high))
    # As a reduction, this is found once for a row, and not again for each of its gaps.
    matches = (jnp.concatenate(ranges, axis=-1) == median) & (median > 0) & (median < below)
    middle = jnp.where(matches, class_ids(matches), -1).max(axis=-1, keepdims=True)
    return middle >= 0, shares(middle.astype(gaps.dtype))

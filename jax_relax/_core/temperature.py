"""`temperature="auto"`: a temperature in the units of each row's own scores.

Each rule is a weighted sum of gaps between scores, so it scales with them and ignores an offset.
"""

import dataclasses
import itertools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.logits import Logits
from jax_relax._core.reductions import class_ids, row_maxima, row_sum, row_sums

Temperature = ArrayLike | Literal["auto"]

# How many times the extent of the other scores a gap must be, to be taken for padding. A single
# narrow gap may be a chance tie, and so counts for less than several.
_REMOTE, _REMOTE_FROM_A_PAIR = 1e3, 1e6
# Beside equal scores no gap is wide or narrow, but a fill such as -1e9 is still known by its size.
_SMALLEST_FILL = 1e8
# In units in the last place. A narrower gap may be nothing but rounding.
_ROUNDING = 128
# Likewise. Scores this close are not counted as distinct.
_SAME = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Auto:
    """Stands for a temperature that is yet to be fitted, and will then be multiplied by `scale`."""

    scale: float = dataclasses.field(default=1.0, metadata={"static": True})


def for_choice(logits: Logits) -> Array:
    """With `m` classes beside the best, `1/4 + 1/m` times their mean gap to it.

    The second term keeps the runner-up of a short row within reach of a sparse map.
    """
    scores, axis = logits.fixed, logits.axis
    best, negated_worst = row_maxima(
        (scores, jnp.where(is_ordinary(scores), -scores, -jnp.inf)), axis
    )
    is_usable = is_ordinary(scores) & is_ordinary(best)
    best = jnp.where(is_ordinary(best), best, 0)
    gaps = -jnp.where(is_usable, logits.gaps(best), 0)
    fixed = lax.stop_gradient(gaps)
    kept = is_usable & (fixed <= padding_bound(fixed, best + negated_worst, best, best, axis))
    is_best = kept & (fixed == 0)
    flags = kept.astype(logits.dtype), is_best.astype(logits.dtype)
    count, ties = (jnp.maximum(n, 1) for n in row_sums(flags, axis))
    others = jnp.maximum(count - 1, 1)
    # The best score's own gap is zero, but carries the derivative of the end that all gaps share.
    shares = jnp.where(is_best, 1 - count / ties, flags[0]) / others
    return or_one((1 / 4 + 1 / others) * row_sum(shares * gaps, axis))


def for_order(gaps: Array, scores: Array, count: Array) -> Array:
    """A third of the mean difference between two scores, times `count ** -0.2`.

    That is how a kernel's bandwidth falls with the size of its sample (Silverman, 1986). A few far
    scores can make up all of that mean, so it counts as no more than the range of the bulk.

    Args:
        gaps: `[..., N]`, from each score back to the one before.
        scores: `[..., N]`, in their order, with the masked ones last and not finite.
        count: `[..., 1]`, the number of unmasked scores.
    """
    scores = lax.stop_gradient(scores)
    is_usable = is_ordinary(scores)
    gaps = jnp.where(is_usable & jnp.roll(is_usable, 1, axis=-1), gaps, 0)
    fixed = lax.stop_gradient(gaps)
    widest, best = row_maxima((fixed, jnp.where(is_usable, scores, -jnp.inf)), -1)
    kept = fixed <= padding_bound(fixed, widest, scores, best, -1, consecutive=True)
    n, before = jnp.maximum(count, 2).astype(gaps.dtype), class_ids(gaps).astype(gaps.dtype)
    pairs_across = 2 * (before / n) * ((n - before) / (n - 1))
    gaps = jnp.where(kept, gaps, 0)
    spread, bulk = row_sum(pairs_across * gaps), _range_of_bulk(gaps, scores)
    return or_one(jnp.where((bulk > 0) & (bulk < spread), bulk, spread) * n**-0.2 / 3)


def _range_of_bulk(gaps: Array, scores: Array) -> Array:
    """Five times the median of the ranges that each fifth of the distinct scores covers.

    Two fifths may hold a long tail or a chasm, and two a chance tie. A fill counts only once.
    """
    is_step = gaps > _SAME * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores)
    steps = is_step.astype(gaps.dtype)
    before, fifth = jnp.cumsum(steps, axis=-1) - steps, row_sum(steps) / 5
    shares = [jnp.clip(k * fifth - before, 0, 1) for k in range(6)]
    a, b, c, d, e = row_sums(tuple((y - x) * gaps for x, y in itertools.pairwise(shares)), -1)
    # Of the first four, neither the least nor the greatest can be the median.
    low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
    high = jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d))
    return 5 * jnp.clip(e, jnp.minimum(low, high), jnp.maximum(low, high))


def padding_bound(
    gaps: Array, widest: Array, scores: Array, best: Array, axis: int, *, consecutive: bool = False
) -> Array:
    """A bound on each row's gaps that only those to padding, such as a score of -1e9, exceed.

    It is infinite unless the gaps fall into two groups of very different sizes.

    Args:
        gaps: Finite, not negative, and not differentiated.
        widest: The largest gap of each row.
        scores: A score at each gap, which says how finely the gap is rounded.
        best: The highest score of each row.
        axis: Counted from the end.
        consecutive: Whether the gaps lie end to end. If not, all start at one point.
    """
    bound = widest / _REMOTE
    is_narrow = gaps <= bound
    counts = is_narrow & (gaps > _ROUNDING * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores))
    narrow = jnp.where(counts, gaps, 0)
    extent, narrowest, chasm = row_maxima(
        (narrow, jnp.where(counts, -gaps, -jnp.inf), jnp.where(is_narrow, -jnp.inf, -gaps)), axis
    )
    narrowest, chasm = -narrowest, -chasm
    extent = row_sum(narrow, axis) if consecutive else extent
    needed = jnp.where(extent <= 1.01 * narrowest, _REMOTE_FROM_A_PAIR * extent, _REMOTE * extent)
    needed = jnp.where(extent > 0, needed, jnp.maximum(_SMALLEST_FILL, _REMOTE * jnp.abs(best)))
    return jnp.where(chasm > needed, bound, jnp.inf)


def is_ordinary(scores: Array) -> Array:
    """False for NaN, the infinities and the ends of the float range, which are common fills."""
    return jnp.abs(scores) < float(jnp.finfo(scores.dtype).max) / 4


def or_one(temperature: Array) -> Array:
    """1 where the scores are equal, or so nearly that a gradient would overflow."""
    return jnp.where(temperature > float(jnp.finfo(temperature.dtype).tiny) ** 0.8, temperature, 1)

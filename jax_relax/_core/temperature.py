"""`temperature="auto"`: a temperature in the units of each row's own scores.

Each rule is a weighted mean of gaps between scores, so it scales with them and ignores an offset.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.folds import Parts
from jax_relax._core.logits import Logits
from jax_relax._core.reductions import (
    class_ids,
    folded_row_sums,
    row_maxima,
    row_sum,
    row_sums,
)

Temperature = ArrayLike | Literal["auto"]

# How many times the extent of the other scores a gap must be, to be taken for padding. A single
# narrow gap may be a chance tie, and so counts for less than several.
_REMOTE, _REMOTE_FROM_A_PAIR = 1e3, 1e6
# How many times a row's typical gap a class may trail before it counts for less.
_STRAY = 8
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

    A class whose gap is `x > 1` times the row's reach counts as only `x ** -4` of a class, so a
    stray one fades out of the fit. The term `1/m` keeps a short row's runner-up in a sparse map.

    A choice learns only if other classes have weight, so the rule follows the winner's lead. The
    spread of the scores would miss a winner far ahead of a crowd, as the nearest embedding is. The
    rule needs no sort, and so streams in `lookup`.
    """
    scores, axis = logits.fixed, logits.axis
    negated = jnp.where(is_ordinary(scores), -scores, -jnp.inf)
    best, negated_worst = map(rules.saved, row_maxima((scores, negated), axis))
    has_best, best = is_ordinary(best), jnp.where(is_ordinary(best), best, 0)
    # One array serves every pass: -1 marks a score that takes no part.
    gaps = jnp.where(is_ordinary(scores) & has_best, -lax.stop_gradient(logits).gaps(best), -1)
    bounds = _without_padding(jnp.maximum(gaps, 0), best + negated_worst, best, best, axis)
    bound, widest = map(rules.saved, bounds)
    gaps = jnp.where(gaps <= bound, gaps, -1)
    kept, gaps = gaps >= 0, rules.stand_in(gaps, _changes_of_gaps(logits, gaps))

    reach = _reach(gaps, widest, best, axis)
    relative = jnp.where(kept, gaps, 0) * (1 / reach)
    shares = jnp.where(kept, jnp.where(relative > 1, relative, 1) ** -4, 0)
    count, total = _sums((shares, shares * relative), axis)
    others = jnp.where(count > 2, count - 1, 1)
    return held_where(count == 2, or_one((1 / 4 + 1 / others) * (total / others) * reach))


def _changes_of_gaps(logits: Logits, gaps: Array) -> Array:
    """Zero, with the derivatives of each gap to the best score. Tied best scores share theirs."""
    changes = jnp.where(gaps >= 0, rules.variation(logits.masked), 0)
    is_best = (gaps == 0).astype(logits.dtype)
    ties = jnp.maximum(_sums((is_best,), logits.axis)[0], 1)
    return row_sum(is_best * changes, logits.axis) / ties - changes


def _reach(gaps: Array, widest: Array, best: Array, axis: int) -> Array:
    """A multiple of the gaps' power mean of order 1/4, which a few wide ones hardly move.

    Ties with the best are left out: beside enough of them, every other class would be a stray. The
    divisor is one short, so that a chance near-tie cannot make one either. One gap could still
    sway a short row, so the widest of three or more is left out too.

    So the fewer the classes, the further out a stray must be, and a row of three has none.
    """
    limits = jnp.finfo(gaps.dtype)
    rounding = _ROUNDING * float(limits.eps) * jnp.abs(best) + float(limits.tiny) ** 0.8
    is_apart = gaps > rounding
    roots = jnp.where(is_apart, jnp.sqrt(jnp.sqrt(jnp.where(is_apart, gaps, 1))), 0)
    is_widest = (gaps >= widest * (1 - _SAME * float(limits.eps))).astype(gaps.dtype)
    parts = is_apart.astype(gaps.dtype), roots, is_widest, is_widest * roots
    count, total, ties, of_widest = _sums(parts, axis)
    trimmed = (total - of_widest / jnp.maximum(ties, 1)) / jnp.maximum(count - 2, 1)
    reach = _STRAY * jnp.where(count > 2, trimmed, total) ** 4
    return jnp.clip(reach, rounding, float(limits.max) / 8)


def _sums(parts: Parts, axis: int) -> Parts:
    """Row sums that the backward pass need not take again."""
    return tuple(map(rules.saved, folded_row_sums(parts, axis)))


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
    is_step = fixed > _SAME * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores)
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


def held_where(is_pair: Array, temperature: Array) -> Array:
    """The temperature, with no gradient in these rows.

    Any pair of scores is a scaled and shifted copy of any other, so its fitted weights never
    change. Their true derivative is zero, where learning needs a direction.
    """
    return jnp.where(is_pair, lax.stop_gradient(temperature), temperature)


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
    return _without_padding(gaps, widest, scores, best, axis, consecutive=consecutive)[0]


def _without_padding(
    gaps: Array, widest: Array, scores: Array, best: Array, axis: int, *, consecutive: bool = False
) -> tuple[Array, Array]:
    """`padding_bound`, and the widest gap within it."""
    bound = widest / _REMOTE
    is_narrow = gaps <= bound
    counts = is_narrow & (gaps > _ROUNDING * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores))
    narrow = jnp.where(counts, gaps, 0)
    within, narrowest, chasm = row_maxima(
        (narrow, jnp.where(counts, -gaps, -jnp.inf), jnp.where(is_narrow, -jnp.inf, -gaps)), axis
    )
    narrowest, chasm = -narrowest, -chasm
    extent = row_sum(narrow, axis) if consecutive else within
    needed = jnp.where(extent <= 1.01 * narrowest, _REMOTE_FROM_A_PAIR * extent, _REMOTE * extent)
    needed = jnp.where(extent > 0, needed, jnp.maximum(_SMALLEST_FILL, _REMOTE * jnp.abs(best)))
    return jnp.where(chasm > needed, bound, jnp.inf), jnp.where(chasm > needed, within, widest)


def is_ordinary(scores: Array) -> Array:
    """False for NaN, the infinities and the ends of the float range, which are common fills."""
    return jnp.abs(scores) < float(jnp.finfo(scores.dtype).max) / 4


def or_one(temperature: Array) -> Array:
    """1 where the scores are equal, or so nearly that a gradient would overflow."""
    return jnp.where(temperature > float(jnp.finfo(temperature.dtype).tiny) ** 0.8, temperature, 1)

"""Tells fills such as -1e9, and gaps that are only rounding, from the scores to be fitted."""

import jax.numpy as jnp
from jax import Array

from jax_relax._core.arithmetic.reductions import (
    row_maxima,
    row_sum,
)

# How many times the extent of the other scores a gap must be, to be taken for padding. A single
# narrow gap may be a chance tie, and so counts for less than several.
_REMOTE, _REMOTE_FROM_A_PAIR = 1e3, 1e6
# Beside equal scores no gap is wide or narrow, but a fill such as -1e9 is still known by its size.
_SMALLEST_FILL = 1e8
# In units in the last place. A narrower gap may be nothing but rounding.
ROUNDING = 128
# Likewise. Scores this close are not counted as distinct.
SAME = 8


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
    return without_padding(gaps, widest, scores, best, axis, consecutive=consecutive)[0]


def without_padding(
    gaps: Array, widest: Array, scores: Array, best: Array, axis: int, *, consecutive: bool = False
) -> tuple[Array, Array]:
    """`padding_bound`, and the widest gap within it."""
    bound = widest / _REMOTE
    is_narrow = gaps <= bound
    counts = is_narrow & (gaps > ROUNDING * float(jnp.finfo(gaps.dtype).eps) * jnp.abs(scores))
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

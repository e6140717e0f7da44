"""Means of gaps that a few stray scores do not sway."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import class_ids, peak
from jax_relax._core.temperature.padding import ROUNDING

# How many times the typical gap a score may trail before it counts for less.
STRAY = 8


def shares(gaps: Array, kept: Array, sizes: Array) -> Array:
    """How much each gap of `[..., N, M]` counts in its matrix, as in `for_choice`.

    One that is `x > 1` times the reach counts `x ** -4`. The reach is a multiple of the power mean
    of order 1/4, without the ties and the widest gap.

    Args:
        gaps: Finite, and not negative.
        kept: False where a gap counts for nothing.
        sizes: Those of the scores at each gap, which say how finely it is rounded.
    """
    limits = jnp.finfo(gaps.dtype)
    is_apart = kept & (gaps > ROUNDING * float(limits.eps) * sizes + float(limits.tiny) ** 0.8)
    # Fourth roots throughout, whose ratios and derivatives cannot overflow.
    roots = jnp.where(is_apart, jnp.sqrt(jnp.sqrt(jnp.where(is_apart, gaps, 1))), 0)
    roots = lax.collapse(roots, gaps.ndim - 2)
    count = (roots > 0).sum(axis=-1, keepdims=True, dtype=gaps.dtype)
    is_widest = (class_ids(roots) == peak(lax.stop_gradient(roots), -1)[1]) & (count > 2)
    total = jnp.where(is_widest, 0, roots).sum(axis=-1, keepdims=True)
    reach = STRAY**0.25 * total / jnp.maximum(count - 2, 1)
    is_stray = roots > reach
    faded = jnp.where(is_stray, reach / jnp.where(is_stray, roots, 1), 1) ** 16
    return jnp.where(kept, faded.reshape(gaps.shape), 0)


def from_row_best(gaps: Array, kept: Array) -> Array:
    """Each gap less the least of its row, and 0 where it is not kept."""
    least = gaps.min(axis=-1, keepdims=True, where=kept, initial=jnp.finfo(gaps.dtype).max)
    return jnp.where(kept, gaps - least, 0)


def pooled_lead(gaps: Array, shares: Array) -> Array:
    """With `m` entries beside each row's best, `1/4 + 1/m` times their mean gap to it.

    Both arrays are `[..., N, M]`, and the result is `[...]`.
    """
    rows = (shares > 0).any(axis=-1).sum(axis=-1, dtype=gaps.dtype)
    others = jnp.maximum(shares.sum(axis=(-2, -1)) - rows, 1)
    mean = (gaps * (shares / others[..., None, None])).sum(axis=(-2, -1))
    return (1 / 4 + rows / others) * mean

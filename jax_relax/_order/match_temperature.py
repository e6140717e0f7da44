"""`temperature="auto"` for an assignment: one temperature for each matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.temperature import held_where, is_ordinary, or_one, padding_bound

# In units in the last place. A smaller lead may be nothing but rounding.
_ROUNDING = 16


def for_matching(scores: Array) -> Array:
    """The rule of a choice, pooled over the shorter side of `[..., N, M]`. Masked is `-inf`.

    A square assignment uses every row and column, so an offset of either counts for nothing.
    """
    gaps, kept = _gaps_to_best(scores)
    rows, columns = (kept.any(axis=axis).sum(axis=-1) for axis in (-1, -2))
    by_rows, by_columns = _lead(gaps, kept), _lead(gaps.mT, kept.mT)
    square = (_lead_over_others(gaps, kept) + _lead_over_others(gaps.mT, kept.mT)) / 2
    # If the offsets are all there is, as when the rows are alike, they give the only scale.
    rounding = _ROUNDING * float(jnp.finfo(gaps.dtype).eps) * gaps.max(axis=(-2, -1))
    square = jnp.where(square > rounding, square, (by_rows + by_columns) / 2)
    temperature = or_one(
        jnp.select([rows < columns, rows > columns], [by_rows, by_columns], square)
    )
    # Such a matrix has only two assignments.
    return held_where(jnp.maximum(rows, columns) == 2, temperature)


def _gaps_to_best(scores: Array) -> tuple[Array, Array]:
    """How far each score is below the matrix's best, and which are neither masked nor padding."""
    flat = lax.collapse(scores, scores.ndim - 2)
    usable = is_ordinary(flat)
    best = lax.stop_gradient(flat).max(axis=-1, keepdims=True, where=usable, initial=-jnp.inf)
    best = jnp.where(is_ordinary(best), best, 0)
    gaps = best - jnp.where(usable, flat, best)
    fixed = lax.stop_gradient(gaps)
    widest = fixed.max(axis=-1, keepdims=True)
    kept = usable & (fixed <= padding_bound(fixed, widest, best, best, -1))
    return jnp.where(kept, gaps, 0).reshape(scores.shape), kept.reshape(scores.shape)


def _lead(gaps: Array, kept: Array) -> Array:
    """With `m` columns beside a row's best, `1/4 + 1/m` times their mean gap to it."""
    least = gaps.min(axis=-1, keepdims=True, where=kept, initial=jnp.finfo(gaps.dtype).max)
    rows = kept.any(axis=-1).sum(axis=-1, dtype=gaps.dtype)
    others = jnp.maximum(kept.sum(axis=(-2, -1), dtype=gaps.dtype) - rows, 1)
    shares = jnp.where(kept, gaps - least, 0) / others[..., None, None]
    return (1 / 4 + rows / others) * shares.sum(axis=(-2, -1))


def _lead_over_others(gaps: Array, kept: Array) -> Array:
    """The same, once each score is measured from the mean of its column."""
    count = jnp.maximum(kept.sum(axis=-2, keepdims=True, dtype=gaps.dtype), 1)
    return _lead(gaps - (gaps / count).sum(axis=-2, keepdims=True), kept)

"""`temperature="auto"` for an assignment: one temperature for each matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.temperature import held_where, or_one
from jax_relax._core.temperature.padding import is_ordinary, padding_bound
from jax_relax._core.temperature.strays import from_row_best, pooled_lead, shares

# In units in the last place. A smaller lead may be nothing but rounding.
_ROUNDING = 16


def for_matching(scores: Array) -> Array:
    """The rule of a choice, pooled over the shorter side of `[..., N, M]`. Masked is `-inf`.

    A square assignment uses every row and column, so an offset of either counts for nothing.
    """
    gaps, kept = _gaps_to_best(scores)
    rows, columns = (kept.any(axis=axis).sum(axis=-1) for axis in (-1, -2))
    sizes = jnp.abs(lax.stop_gradient(scores)) + lax.stop_gradient(gaps)
    given, turned = (gaps, kept, sizes), (gaps.mT, kept.mT, sizes.mT)
    by_rows, by_columns = _lead(*given), _lead(*turned)
    square = (_lead_over_others(*given) + _lead_over_others(*turned)) / 2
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


def _lead(gaps: Array, kept: Array, sizes: Array) -> Array:
    """How far the best score of a row leads the rest of it."""
    gaps = from_row_best(gaps, kept)
    return pooled_lead(gaps, shares(gaps, kept, sizes))


def _lead_over_others(gaps: Array, kept: Array, sizes: Array) -> Array:
    """The same, once each score is measured from the mean of its column."""
    # A stray would move that mean and so hide in it. It stands out from the median.
    gaps = from_row_best(gaps, kept)
    gaps = from_row_best(gaps - _column_medians(gaps, kept), kept)
    weights = shares(gaps, kept, sizes)
    count = jnp.maximum(weights.sum(axis=-2, keepdims=True), 1)
    means = (gaps * (weights / count)).sum(axis=-2, keepdims=True)
    return pooled_lead(from_row_best(gaps - means, kept), weights)


def _column_medians(gaps: Array, kept: Array) -> Array:
    """The lower one, if there are two."""
    middle = jnp.maximum(kept.sum(axis=-2, keepdims=True) - 1, 0) // 2
    order = jnp.argsort(jnp.where(kept, lax.stop_gradient(gaps), jnp.inf), axis=-2)
    return jnp.take_along_axis(gaps, jnp.take_along_axis(order, middle, axis=-2), axis=-2)

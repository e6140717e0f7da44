"""`temperature="auto"` for a structure: one temperature for each instance."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.temperature import held_where, or_one
from jax_relax._core.temperature.padding import is_ordinary, padding_bound
from jax_relax._core.temperature.strays import from_row_best, pooled_lead, shares

# An array of two values is a mask if they are this many times the other arrays' lead apart.
_MASK = 1e3


def as_one_row_each(scores: Any) -> list[Array]:
    """Each array of a pytree as a row. Single numbers share one, since they have no gaps alone."""
    rows = [x.reshape(1, -1) for x in jax.tree.leaves(scores)]
    numbers = [x for x in rows if x.size == 1]
    return [x for x in rows if x.size > 1] + ([jnp.hstack(numbers)] if numbers else [])


def for_structure(matrices: Sequence[Array]) -> Array:
    """The rule of a choice, for the matrix whose rows it finds the most spread out.

    A total is as uncertain as its most uncertain part. One fit to all the entries would follow the
    most numerous part, such as transitions that start near zero. An offset of a row, or of a whole
    matrix, counts for nothing.
    """
    fits = jax.tree.map(lambda *x: jnp.stack(x), *(_fit(x) for x in matrices if x.size))
    graded = jnp.where(fits.is_graded, fits.lead, 0).max()
    is_mask = ~fits.is_graded & (graded > 0) & (fits.widest > _MASK * graded)
    leads = jnp.where(is_mask, 0, fits.lead)
    return held_where(fits.entries.sum() == 2, or_one(leads.max()))


class _Fit(NamedTuple):
    lead: Array
    widest: Array  # Of the gaps, without padding.
    is_graded: Array  # Whether there are narrower gaps too.
    entries: Array  # How many took part.


def _fit(scores: Array) -> _Fit:
    usable = is_ordinary(scores)
    scores = jnp.where(usable, scores, 0)
    gaps = from_row_best(-scores, usable)
    fixed, sizes = lax.stop_gradient((gaps, jnp.abs(scores)))
    smallest = sizes.min(where=usable, initial=jnp.inf)
    bound = padding_bound(fixed.ravel(), fixed.max()[None], sizes.ravel(), smallest[None], -1)
    kept = usable & (fixed <= bound[0])
    fixed = jnp.where(kept, fixed, 0)
    # A row of equal scores, such as a step that is all padding, tells nothing of the units.
    kept &= (fixed > 0).any(axis=-1, keepdims=True)
    is_graded = jnp.any((fixed > 0) & (fixed < 0.99 * fixed.max()))
    return _Fit(pooled_lead(gaps, shares(gaps, kept, sizes)), fixed.max(), is_graded, kept.sum())

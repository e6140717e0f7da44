"""The rule for a choice, which follows the winner's lead."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import (
    Parts,
    folded_row_sums,
    row_maxima,
    row_sum,
)
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits
from jax_relax._core.temperature import held_where, or_one
from jax_relax._core.temperature.padding import ROUNDING, SAME, is_ordinary, without_padding
from jax_relax._core.temperature.strays import STRAY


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
    bounds = without_padding(jnp.maximum(gaps, 0), best + negated_worst, best, best, axis)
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
    rounding = ROUNDING * float(limits.eps) * jnp.abs(best) + float(limits.tiny) ** 0.8
    is_apart = gaps > rounding
    roots = jnp.where(is_apart, jnp.sqrt(jnp.sqrt(jnp.where(is_apart, gaps, 1))), 0)
    is_widest = (gaps >= widest * (1 - SAME * float(limits.eps))).astype(gaps.dtype)
    parts = is_apart.astype(gaps.dtype), roots, is_widest, is_widest * roots
    count, total, ties, of_widest = _sums(parts, axis)
    trimmed = (total - of_widest / jnp.maximum(ties, 1)) / jnp.maximum(count - 2, 1)
    reach = STRAY * jnp.where(count > 2, trimmed, total) ** 4
    return jnp.clip(reach, rounding, float(limits.max) / 8)


def _sums(parts: Parts, axis: int) -> Parts:
    """Row sums that the backward pass need not take again."""
    return tuple(map(rules.saved, folded_row_sums(parts, axis)))

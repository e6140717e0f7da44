"""Scores of `-|query - key|^2`: from a matrix product, and directly where that is not enough."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.products import Products, pairwise
from jax_relax._core.arithmetic.reductions import top_two
from jax_relax._core.derivatives import rules

_KEYS_SAMPLED_FOR_ORIGIN = 31
# In temperatures: how far below the best a key still has weight, and the bound on a score's error
# that its weight can bear.
_REACH = 30
_BEARABLE_ERROR = 3e-3


class Distances(NamedTuple):
    """Keys `[N, D]`, prepared for `2 q.k - |k|^2`, which drops a term that a row's keys share.

    That difference cancels when a query is much further from the origin than from its keys. An
    origin among the keys makes that rare, but none suits keys that are clustered or spread out.
    """

    keys: Array
    origin: Array
    half_squares: Array  # `|k|^2 / 2` about the origin, as `[1, N]`.
    extended: Array  # `[k, -|k|^2 / 2]` likewise, with no gradient.
    extent: Array  # The largest distance of a usable key from the origin.

    @classmethod
    def of(cls, keys: Array, usable: Array) -> Self:
        """`usable` marks the keys that some query may choose."""
        origin = _median(lax.stop_gradient(keys), usable)[None]
        shifted = keys - origin
        # Not `square`, whose derivative `2 * x` overflows on padding.
        half_squares = jnp.sum(shifted * shifted, axis=-1, keepdims=True) / 2
        extended = lax.stop_gradient(jnp.concatenate([shifted, -half_squares], axis=-1))
        extent = jnp.sqrt(-2 * jnp.min(extended[:, -1], where=usable, initial=0))
        return cls(keys, origin, half_squares.T, extended, extent)

    def scores(
        self, products: Products, queries: Array, keep: Array | None, temperature: Array | None
    ) -> Array:
        """`[Q, N]` for queries `[Q, D]`. The rest broadcast to that; None is `"auto"`."""
        shifted = queries - self.origin
        # As one product, it needs no pass to add the squares before rows are checked and corrected.
        with_ones = jnp.pad(shifted, [(0, 0), (0, 1)], constant_values=1)
        halves = pairwise(products.full, with_ones, self.extended)
        # Zero, with the keys' derivatives. Through `extended` they would cost a copy of the table.
        by_keys = pairwise(products.full, shifted, rules.variation(self.keys))
        surrogate = halves + by_keys - rules.variation(self.half_squares)

        queries, shifted, halves, temperature = lax.stop_gradient(
            (queries, shifted, halves, temperature)
        )
        doubtful = _is_doubtful(halves, shifted, keep, temperature, self.extent)
        corrected = lax.stop_gradient(self)._corrected(halves, doubtful, queries, keep)
        return 2 * rules.stand_in(corrected, surrogate)

    def _corrected(
        self, scores: Array, doubtful: Array, queries: Array, keep: Array | None
    ) -> Array:
        """Computes the doubtful rows directly, a few at a time, in no more memory than `scores`."""
        count, width = queries.shape
        group = max(1, count // max(1, width))

        def correct(state: tuple[Array, Array]) -> tuple[Array, Array]:
            scores, doubtful = state
            flags, rows = lax.top_k(doubtful.astype(jnp.float32), group)
            kept = True if keep is None else keep if len(keep) == 1 else keep[rows]
            direct = _direct(queries[rows, None], self.keys[None], kept)
            # The others stay as they are, so that a row does not depend on its chunk.
            rows = jnp.where(flags > 0, rows, count)
            scores = scores.at[rows].set(direct, mode="drop")
            return scores, doubtful.at[rows].set(False, mode="drop")

        start = rules.batched_like(scores, doubtful), doubtful
        return lax.while_loop(lambda state: state[1].any(), correct, start)[0]


def _direct(queries: Array, keys: Array, keep: Array | bool) -> Array:
    """`-|query - key|^2 / 2`, up to a constant for each query."""
    squares, limits = jnp.sum(jnp.square(queries - keys), axis=-1), jnp.finfo(keys.dtype)
    nearest = _least(squares, keep)
    fits = (nearest > limits.tiny / limits.eps) & (nearest < limits.max / 4)
    squares = lax.cond(
        fits.all(), lambda: squares, lambda: jnp.where(fits, squares, _excess(queries, keys, keep))
    )
    return -squares / 2


def _excess(queries: Array, keys: Array, keep: Array | bool) -> Array:
    """Each squared distance less the smallest, where the squares overflow or vanish."""
    halves, tiny = queries / 2 - keys / 2, jnp.finfo(keys.dtype).tiny
    # Not from `halves`: XLA would store an array that two reductions read, as large as the table.
    widths = jnp.max(jnp.abs(queries - keys), axis=-1, initial=0) / 2
    unit = jnp.minimum(_least(widths, keep & (widths > 0)), 1 / (4 * tiny))
    squares = jnp.sum(jnp.square(halves / unit[..., None]), axis=-1)
    excess = squares - _least(squares, keep)
    return jnp.where(excess > 0, jnp.maximum(4 * excess * unit * unit, 4 * tiny), 0)


def _least(x: Array, keep: Array | bool) -> Array:
    return jnp.min(jnp.where(keep, x, jnp.inf), axis=-1, keepdims=True)


def _is_doubtful(
    halves: Array, queries: Array, keep: Array | None, temperature: Array | None, extent: Array
) -> Array:
    """The rows in which rounding could change the best key, or shift the weights near it."""
    best, second = top_two(halves if keep is None else jnp.where(keep, halves, -jnp.inf))
    is_finite, limits = jnp.isfinite(2 * best), jnp.finfo(best.dtype)
    best, second = 2 * jnp.where(is_finite, best, 0), 2 * second
    if temperature is None:
        temperature = (best - second) / 4  # No fitted one is lower.
    radius = jnp.sum(jnp.square(queries), axis=-1, keepdims=True)
    nearest = jnp.abs(radius - best)
    # For a key that is about as near as the best, 2 |q| |k| + |k|^2 is at most this sum.
    magnitude = 5 * radius + 3 * nearest
    error = (4 + math.sqrt(queries.shape[-1])) * limits.eps * magnitude + limits.tiny / limits.eps
    cancels = (error > _BEARABLE_ERROR * temperature) & (radius > 32 * nearest)
    has_lead = best - second > error + jnp.where(cancels, _REACH * temperature, 0)
    # Far outside the keys, it is the direct distances that would round to one number.
    is_far = jnp.sqrt(radius) > 5 * extent + math.sqrt(limits.tiny) / limits.eps
    is_clear = is_finite & (has_lead | is_far)
    return ~is_clear[:, 0] if keep is None else ~is_clear[:, 0] & keep.any(axis=-1)


def _median(keys: Array, usable: Array) -> Array:
    """Of a few usable keys. One stray key would drag a mean away."""
    ranks = jnp.arange(1, _KEYS_SAMPLED_FOR_ORIGIN + 1, dtype=jnp.int32)
    picks = jnp.sum(jnp.cumsum(usable, dtype=jnp.int32)[None] < ranks[:, None], axis=-1)
    sample = jnp.sort(keys.at[picks].get(mode="fill", fill_value=jnp.inf), axis=0)
    count = jnp.sum(picks < keys.shape[0])
    return jnp.where(count > 0, sample[count // 2], 0)

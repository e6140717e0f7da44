"""Scores of `-|query - key|^2`: from a matrix product, and directly where that is not enough."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.products import Products, pairwise
from jax_relax._core.reductions import top_two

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

    @classmethod
    def of(cls, keys: Array, usable: Array) -> Self:
        """`usable` marks the keys that some query may choose."""
        origin = _median(lax.stop_gradient(keys), usable)[None]
        shifted = keys - origin
        # Not `square`, whose derivative `2 * x` overflows on padding.
        half_squares = jnp.sum(shifted * shifted, axis=-1, keepdims=True) / 2
        extended = lax.stop_gradient(jnp.concatenate([shifted, -half_squares], axis=-1))
        return cls(keys, origin, half_squares.T, extended)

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
        doubtful = _is_doubtful(halves, shifted, keep, temperature)
        corrected = lax.stop_gradient(self)._corrected(halves, doubtful, queries)
        return 2 * rules.stand_in(corrected, surrogate)

    def _corrected(self, scores: Array, doubtful: Array, queries: Array) -> Array:
        """Computes the doubtful rows directly, a few at a time, in no more memory than `scores`."""
        count, width = queries.shape
        group = max(1, count // max(1, width))

        def correct(state: tuple[Array, Array]) -> tuple[Array, Array]:
            scores, doubtful = state
            flags, rows = lax.top_k(doubtful.astype(jnp.float32), group)
            direct = -jnp.sum(jnp.square(queries[rows, None] - self.keys[None]), axis=-1) / 2
            # The others stay as they are, so that a row does not depend on its chunk.
            rows = jnp.where(flags > 0, rows, count)
            scores = scores.at[rows].set(direct, mode="drop")
            return scores, doubtful.at[rows].set(False, mode="drop")

        start = rules.batched_like(scores, doubtful), doubtful
        return lax.while_loop(lambda state: state[1].any(), correct, start)[0]


def _is_doubtful(
    halves: Array, queries: Array, keep: Array | None, temperature: Array | None
) -> Array:
    """The rows in which rounding could change the best key, or shift the weights near it."""
    best, second = top_two(halves if keep is None else jnp.where(keep, halves, -jnp.inf))
    is_finite = jnp.isfinite(best)
    best, second = 2 * jnp.where(is_finite, best, 0), 2 * second
    if temperature is None:
        temperature = (best - second) / 4  # No fitted one is lower.
    radius = jnp.sum(jnp.square(queries), axis=-1, keepdims=True)
    nearest = jnp.abs(radius - best)
    # For a key that is about as near as the best, 2 |q| |k| + |k|^2 is at most this sum.
    magnitude = 5 * radius + 3 * nearest
    error = (4 + math.sqrt(queries.shape[-1])) * float(jnp.finfo(best.dtype).eps) * magnitude
    cancels = (error > _BEARABLE_ERROR * temperature) & (radius > 32 * nearest)
    is_clear = is_finite & (best - second > error + jnp.where(cancels, _REACH * temperature, 0))
    return ~is_clear[:, 0] if keep is None else ~is_clear[:, 0] & keep.any(axis=-1)


def _median(keys: Array, usable: Array) -> Array:
    """Of a few usable keys. One stray key would drag a mean away."""
    ranks = jnp.arange(1, _KEYS_SAMPLED_FOR_ORIGIN + 1, dtype=jnp.int32)
    picks = jnp.sum(jnp.cumsum(usable, dtype=jnp.int32)[None] < ranks[:, None], axis=-1)
    sample = jnp.sort(keys.at[picks].get(mode="fill", fill_value=jnp.inf), axis=0)
    count = jnp.sum(picks < keys.shape[0])
    return jnp.where(count > 0, sample[count // 2], 0)

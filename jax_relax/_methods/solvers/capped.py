"""Softmax over `k` classes, whose weights are `min(1, mass / unit)` for `mass = exp(scores)`.

The masses above the unit are capped, and the rest share what is left of `k`. Sharing it lowers the
unit, which may cap more of them, so this is repeated until none is added.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import any_in_batch, folded_row_sums
from jax_relax._core.logits import Logits

# Every pass but the last caps a class, so `k` of them are enough. These few need no loop.
_MAX_K_TO_UNROLL = 3


class Shares(NamedTuple):
    """The solution for each row. The scores are 0 at the pivot, so the unit is at least 1."""

    pivot: Array
    unit: Array
    capped: Array  # How many classes are.
    weighted: Array  # How many have any weight.

    def mass(self, logits: Logits) -> Array:
        return jnp.exp(lax.stop_gradient(logits).scores(self.pivot))

    def weights(self, logits: Logits) -> Array:
        return jnp.minimum(self.mass(logits) / self.unit, 1)

    def is_free(self, logits: Logits) -> Array:
        """While any lower class has weight, the k-th is below the cap, even if it rounds to 1."""
        return (self.weighted > logits.k) & (self.mass(logits) <= self.unit)


def solve(logits: Logits) -> Shares:
    """Starts from a unit of `N`, which the masses from the pivot down cannot add up to."""

    def share(old: Shares) -> Shares:
        mass = old.mass(logits)
        is_capped = mass > old.unit
        parts = jnp.where(is_capped, 0, mass), is_capped, mass > 0
        free, capped, weighted = folded_row_sums(
            tuple(part.astype(logits.dtype) for part in parts), logits.axis
        )
        unit = jnp.clip(free / jnp.maximum(logits.k - capped, 1), 1, old.unit)
        return Shares(old.pivot, unit, capped, weighted)

    pivot = logits.pivot()
    # Under shard_map a carry must vary over every device axis that the loop's body does.
    zero = jnp.zeros_like(pivot * logits.temperature)
    classes = jnp.asarray(logits.num_classes, zero.dtype)
    shares = Shares(pivot + zero, classes + zero, zero - 1, zero)
    if logits.k <= _MAX_K_TO_UNROLL:
        for _ in range(logits.k):
            shares = share(shares)
        return shares

    def advance(state: tuple[Shares, Array]) -> tuple[Shares, Array]:
        new = share(state[0])
        return new, new.capped > state[0].capped

    return lax.while_loop(lambda state: any_in_batch(state[1]), advance, (shares, zero == 0))[0]

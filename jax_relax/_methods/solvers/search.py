"""Newton's method on each row, with bisection as a safeguard."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import any_in_batch, row_sums


class Threshold(NamedTuple):
    """A threshold held as the unevaluated sum `coarse + fine`.

    One float is not enough: its rounding error counts once for every class above it, and next
    to a large logit a cold temperature is smaller than that error.
    """

    coarse: Array
    fine: Array

    def margin(self, logits: Array) -> Array:
        return (logits - self.coarse) - self.fine

    def moved(self, step: Array) -> "Threshold":
        fine = self.fine + step
        coarse = self.coarse + fine
        return Threshold(coarse, fine - (coarse - self.coarse))


class Tally(NamedTuple):
    """How far a row's weights are from summing to `k`. A free weight is one that is not capped."""

    target: Array  # What the free weights should sum to.
    excess: Array  # How much more they do sum to.
    slope: Array  # The sum of their derivatives.

    @classmethod
    def of(cls, weights: Array, slopes: Array, k: int, axis: int) -> Self:
        """Sums the weights, capped at 1, and the slopes of the free ones."""
        if k == 1:
            total, total_slope = row_sums((weights, slopes), axis)
            return cls(jnp.ones_like(total), total - 1, total_slope)
        capped, weights = weights > 1, jnp.minimum(weights, 1)
        # A sum near `k` rounds away what decides a small weight. These leading bits add exactly.
        scale = 2.0 ** (jnp.finfo(weights.dtype).nmant - k.bit_length())
        leading = jnp.floor(weights * scale) / scale
        slopes = jnp.where(capped, 0, slopes)
        parts = capped.astype(weights.dtype), leading, weights - leading, slopes
        count, leading, trailing, total_slope = row_sums(parts, axis)
        return cls(k - count, (leading - k) + trailing, total_slope)

    @property
    def total(self) -> Array:
        return self.target + self.excess


# Maps a threshold to the tally there and the Newton step. The weights fall as it rises.
Measure = Callable[[Threshold], tuple[Tally, Array]]


class _Search(NamedTuple):
    threshold: Threshold
    surplus: Array
    step: Array  # To take next; zero once the row has converged.
    bracket: Array  # The signed distance to a threshold known to lie beyond the root.
    close: Array  # Whether the excess was within the rounding of the weights.
    passes: Array


def find_root(
    measure: Measure, below: Threshold, room: Array | float, *, first_step: Array | float = 0.0
) -> tuple[Threshold, Array]:
    """The threshold that leaves no excess, and what rounding leaves, as a share of the target.

    The root lies at most `room` above `below`. Newton's method starts `first_step` above there,
    and bisects whenever a step would cross half the bracket.
    """
    # Under shard_map a carry must vary over every device axis that the loop's body does.
    zero = jnp.zeros_like(measure(below)[1])
    precision = jnp.finfo(zero.dtype)
    eps = float(precision.eps)

    def advance(search: _Search) -> _Search:
        threshold = search.threshold.moved(search.step)
        tally, newton = measure(threshold)
        crossed = (tally.excess > 0) != (search.bracket > 0)
        # The padding keeps the root inside the bracket despite rounding.
        bracket = jnp.where(crossed, -search.step, search.bracket - search.step) * (1 + 2 * eps)
        step = jnp.where(jnp.abs(newton) <= jnp.abs(bracket) / 2, newton, bracket / 2)
        # Many free weights may never sum exactly, so a row that is close gets just one more step.
        surplus = tally.excess / jnp.maximum(tally.target, 1)
        close = jnp.abs(surplus) <= 8 * eps
        moving = (jnp.abs(tally.excess) > 8 * eps) & ~(close & search.close)
        step = jnp.where(moving, step, 0)
        return _Search(threshold, surplus, step, bracket, close, search.passes + 1)

    def unfinished(search: _Search) -> Array:
        moving = any_in_batch(search.step != 0) & (search.passes < 6 * precision.nmant)
        return moving | (search.passes == 0)

    below = Threshold(zero + below.coarse, zero + below.fine)
    start = _Search(below, zero, zero + first_step, zero + room, zero > 0, jnp.int32(0))
    found = lax.while_loop(unfinished, advance, start)
    return found.threshold, found.surplus


def quotient(numerator: Array, denominator: Array) -> Array:
    """For a Newton step: infinite, and so refused, where the denominator is not positive."""
    usable = denominator > 0
    return jnp.where(usable, numerator / jnp.where(usable, denominator, 1), jnp.inf)

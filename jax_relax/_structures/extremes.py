"""Brings extreme scores into the range that a recurrence can add up, with the same choice."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules

# In temperatures: more than the entropy of one term, and enough to leave a loser no weight.
_DECISIVE = 64


class Extremes(NamedTuple):
    """Scores are multiplied by `unit`, and then clipped to `cap`, which takes `excess` off them.

    Once a fill outweighs all the other scores together, only the number of times that a structure
    uses it matters. So it can be replaced by a smaller number, whose multiples are exact.
    """

    unit: Any
    cap: Any
    excess: Any

    @classmethod
    def of(cls, scores: Any, temperature: Array, terms: int | None) -> "Extremes":
        """For sums of at most `terms` scores. With None, only `+inf` changes."""
        limits = jnp.finfo(temperature.dtype)
        if terms is None:
            return cls(1.0, float(limits.max), 0.0)
        leaves, temperature = lax.stop_gradient((jax.tree.leaves(scores), temperature))
        sizes = [jnp.where(x > -jnp.inf, jnp.minimum(jnp.abs(x), limits.max), 0) for x in leaves]
        largest = jnp.stack([x.max(initial=0) for x in sizes]).max()
        others = jnp.stack([x.max(initial=0, where=x < largest) for x in sizes]).max()
        # A sample is drawn at a temperature of 1.
        term = jnp.maximum(others, _DECISIVE * jnp.maximum(temperature, 1))
        # A power of two, which rounds nothing, and keeps `terms * cap` from overflowing.
        small = 2.0 ** -math.ceil(math.log2(64 * terms**2))
        unit = jnp.where(term > small * float(limits.max), small, jnp.ones_like(term))
        cap = lax.reduce_precision(16.0 * terms * (unit * term), limits.nexp, mantissa_bits=1)
        return cls(unit, cap, jnp.maximum(unit * largest - cap, 0))

    def tamed(self, scores: Array) -> Array:
        """`+inf` counts as the largest float, which can be added to `-inf` and subtracted again."""
        fixed = jnp.minimum(lax.stop_gradient(scores), jnp.finfo(scores.dtype).max) * self.unit
        clipped = jnp.where(fixed == -jnp.inf, fixed, jnp.clip(fixed, -self.cap, self.cap))
        return rules.stand_in(clipped, scores * self.unit)

    def restored(self, total: Array) -> Array:
        """The total of the scores as they were given."""
        fills = jnp.round(jnp.where(jnp.isfinite(total), lax.stop_gradient(total), 0) / self.cap)
        return (total + fills * self.excess) / self.unit

"""The built-in maps on two classes, as functions of `z`, the second's score less the first's."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.logits import Logits
from jax_relax._core.maps import Cotangents, Map


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Curve:
    """The second class's weight and its slope, for `|z| < reach`. Beyond that it is 0 or 1."""

    weight: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    reach: float


def _sigmoid_slope(z: Array) -> Array:
    # `p * (1 - p)` would round to 0 for a confident gate.
    odds = jnp.exp(-jnp.abs(z))
    return odds / jnp.square(1 + odds)


def _entmax15_weight(z: Array) -> Array:
    """The weights' square roots differ by `z / 2`. The smaller is found without cancelling."""
    gap = jnp.abs(z) / 2
    smaller = jnp.square((1 - gap) * (1 + gap) / (jnp.sqrt(2 - gap**2) + gap))
    return jnp.where(z > 0, 1 - smaller, smaller)


def _entmax15_slope(z: Array) -> Array:
    return (1 - z / 2) * (1 + z / 2) * lax.rsqrt(8 - z**2)


# Past its reach the sigmoid's slope underflows even in float64.
SIGMOID = Curve(jax.nn.sigmoid, _sigmoid_slope, reach=750.0)

# By the alpha of entmax.
CURVES: dict[float | None, Curve] = {
    1: SIGMOID,
    1.5: Curve(_entmax15_weight, _entmax15_slope, reach=2.0),
    2: Curve(lambda z: (1 + z) / 2, lambda z: jnp.full_like(z, 0.5), reach=1.0),
}


@dataclasses.dataclass(frozen=True)
class PairMap(Map):
    """A curve as the map of two classes. Each entry reads only its neighbour, in a single pass."""

    curve: Curve

    def prepare(self, logits: Logits, solved: None) -> Array:
        return lax.max(logits.fixed, jnp.flip(logits.fixed, logits.axis))

    def forward(self, logits: Logits, pivot: Array) -> Array:
        within, lead = self._lead(logits, pivot)
        is_best = (logits.fixed == pivot).astype(logits.dtype)
        return logits.guard(jnp.where(within, self.curve.weight(lead), is_best), pivot)

    def backward(self, logits: Logits, pivot: Array, cotangent: Array) -> Cotangents:
        within, lead = self._lead(logits, pivot)
        slope = jnp.where(within, self.curve.slope(lead), 0)
        # As in a longer row, a cotangent that is not finite reaches just the classes with weight.
        has_weight = (slope > 0) | (logits.fixed == pivot)
        cotangent = jnp.where(has_weight, cotangent, 0)
        d_scores = jnp.where(has_weight, slope * (cotangent - jnp.flip(cotangent, logits.axis)), 0)
        return Cotangents(*logits.pull_scores(d_scores, pivot))

    def _lead(self, logits: Logits, pivot: Array) -> tuple[Array, Array]:
        """Which scores are within reach of the other's, and by how much they lead there; else 0."""
        scores = logits.scores(pivot)
        lead = scores - jnp.flip(scores, logits.axis)
        within = jnp.abs(lead) < self.curve.reach
        return within, jnp.where(within, lead, 0)

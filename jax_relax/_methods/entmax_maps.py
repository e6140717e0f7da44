"""The maps of entmax: for any alpha, and in closed form for 1.5."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arithmetic.reductions import (
    class_ids,
    entry_at,
    peak,
    row_max,
    row_sum,
)
from jax_relax._core.arithmetic.tsallis import deformed_log
from jax_relax._core.logits import Logits
from jax_relax._core.maps import Cotangents
from jax_relax._methods.polynomial import Polynomial
from jax_relax._methods.projection import Projection
from jax_relax._methods.solvers import steep, threshold
from jax_relax._methods.solvers.search import Tally, quotient
from jax_relax._methods.solvers.threshold import Curve, Solution


@dataclasses.dataclass(frozen=True)
class EntmaxMap(Projection):
    """Entmax at any alpha, which may differ from row to row."""

    alpha: ArrayLike

    def solve(self, logits: Logits) -> Solution:
        gentle = super().solve(logits)
        return threshold.with_fallback(
            self._bend > 1, gentle, lambda: steep.solve(logits, gentle.pivot, self._steep_bend)
        )

    def forward(self, logits: Logits, state: Solution) -> Array:
        is_steep = self._bend > 1
        # In the other rows, `fine` is no weight, and its logarithm could be NaN.
        own = state.threshold._replace(fine=jnp.where(is_steep, state.threshold.fine, 1))
        weights = jnp.where(
            is_steep,
            steep.weights(logits, state._replace(threshold=own), self._steep_bend),
            state.weights(logits, self._curve(logits)),
        )
        return logits.guard(weights, state.pivot)

    def backward(self, logits: Logits, state: Any, cotangent: Array) -> Cotangents:
        axis, weights = logits.axis, self._free_weights(logits, state)
        d_scores = self._jacobian_product(weights, cotangent, axis)
        d_values, d_temperature = logits.pull_scores(d_scores, state.pivot)
        # Measured from the largest weight: from 1, the differences between small ones round away.
        largest = row_max(lax.stop_gradient(weights), axis)
        largest = jnp.where(largest > 0, largest, 1)
        ratios = jnp.where(weights > 0, weights / largest, 1)

        def scores(map: EntmaxMap) -> Array:
            """The scores, up to a constant per row, that give these weights."""
            return largest**map._bend * deformed_log(jnp.log(ratios), map._bend)

        (d_self,) = jax.vjp(scores, self)[1](-d_values * logits.temperature)
        return Cotangents(d_values, d_temperature, d_self)

    def _jacobian_product(self, weights: Array, vector: Array, axis: int) -> Array:
        """In logarithms: above alpha 2, a small weight's slope `p ** (2 - alpha)` overflows."""
        free = weights > 0
        log_slope = (1 - self._bend) * jnp.log(jnp.where(free, weights, 1))
        top, index = peak(lax.stop_gradient(jnp.where(free, log_slope, -jnp.inf)), axis)
        shares = jnp.exp(jnp.where(free, log_slope - jnp.where(top > -jnp.inf, top, 0), -jnp.inf))
        steepest = class_ids(weights, axis) == index
        vector = jnp.where(free, vector, 0)
        vector -= entry_at(vector, index, axis)
        mean = row_sum(shares * vector, axis) / jnp.maximum(row_sum(shares, axis), 0.5)
        limit = math.log(jnp.finfo(weights.dtype).max) - 1
        others = free & ~steepest
        slope = jnp.exp(jnp.where(others, jnp.minimum(log_slope, limit), 0))
        product = jnp.where(others, slope * (vector - mean), 0)
        # The product sums to zero, which gives the steepest entry without its slope.
        return jnp.where(steepest, -row_sum(product, axis), product)

    def _curve(self, logits: Logits) -> Curve:
        # At eps ** 2 the map is softmax to the last bit, with no case of its own.
        bend = jnp.clip(self._bend, jnp.finfo(logits.dtype).eps ** 2, 1)
        # The threshold marks where a weight reaches 0, which keeps small weights accurate. Near
        # softmax that point recedes without bound, so there it marks where a weight reaches 1.
        near_softmax = bend < 0.25

        def density(margin: Array) -> tuple[Array, Array]:
            scaled = bend * margin
            log_base = jnp.where(
                near_softmax, jnp.log1p(jnp.maximum(scaled, -1)), jnp.log(jnp.maximum(scaled, 0))
            )
            weights = jnp.exp(log_base * (1 / bend))
            base = jnp.where(near_softmax, 1 + scaled, scaled)
            return weights, weights / jnp.where(base > 0, base, 1)

        def step(tally: Tally) -> Array:
            # Newton on total ** bend, a norm of the margins and so nearly linear in them.
            total = jnp.maximum(tally.total, jnp.finfo(logits.dtype).eps)
            ratio = jnp.maximum(tally.target / total, jnp.finfo(logits.dtype).tiny)
            return quotient(-jnp.expm1(bend * jnp.log(ratio)) / bend * total, tally.slope)

        return Curve(
            density,
            step,
            depth=jnp.where(near_softmax, 0, 1 / bend),
            reach=jnp.minimum(1 / bend, jnp.log(jnp.asarray(logits.num_classes, logits.dtype))),
            passes=lambda _: 6,
        )

    @property
    def _bend(self) -> Array:
        return jnp.subtract(self.alpha, 1)

    @property
    def _steep_bend(self) -> Array:
        return jnp.maximum(self._bend, 1)


@dataclasses.dataclass(frozen=True)
class Entmax15Map(Polynomial):
    """The weights `max(margin / 2, 0) ** 2`."""

    _power: ClassVar[int] = 2

    def _density(self, margin: Array) -> tuple[Array, Array]:
        root = jnp.maximum(margin, 0) * 0.5
        return root * root, root

    def _curve(self, logits: Logits) -> Curve:
        def step(tally: Tally) -> Array:
            # Newton on sqrt(total), a norm of the margins and so nearly linear in them.
            norm = jnp.sqrt(jnp.maximum(tally.total, 0))
            goal = jnp.sqrt(jnp.maximum(tally.target, 0))
            return quotient(2 * norm * tally.excess, (norm + goal) * tally.slope)

        return Curve(self._density, step, depth=2.0, reach=2.0, passes=lambda bits: 4 + bits // 4)

    def _slope(self, weights: Array) -> Array:
        return jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights)))

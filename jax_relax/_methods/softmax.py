"""Softmax."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jax_relax._core import threshold
from jax_relax._core.reductions import row_sum
from jax_relax._core.rows import Rows, centre
from jax_relax._methods.projection import Projection


@dataclasses.dataclass(frozen=True)
class Softmax(Projection):
    """The method `"softmax"`: the argmax, with the gradient of `exp(z) / sum(exp(z))`.

    Every unmasked class receives a gradient. In `k_hot` the weights are `min(1, exp(z - tau))`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.one_hot(jnp.array([1.0, 1.0]), method=rx.Softmax(), hard=False))
        [0.5 0.5]
    """

    def _project(self, rows: Rows) -> Array:
        if rows.k == 1:
            mass = jnp.exp(centre(rows) / rows.temperature)
            return mass / row_sum(mass)
        return threshold.solve(
            rows,
            density=lambda margin: jnp.exp(margin / rows.temperature),
            slope=self._slope,
            step=lambda total, slope: -jnp.log(rows.k / total) * total / slope,
            depth=0.0,
            reach=math.log(rows.logits.shape[-1]),
        )

    def _link(self, weights: Array) -> Array:
        return jnp.log(weights)

    def _slope(self, weights: Array) -> Array:
        return weights

    def _total_slope(self, slope: Array, k: int) -> Array | float:
        return 1.0 if k == 1 else super()._total_slope(slope, k)

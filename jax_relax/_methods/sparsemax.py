"""Sparsemax."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import threshold
from jax_relax._core.rows import Rows
from jax_relax._methods.projection import Projection


@dataclasses.dataclass(frozen=True)
class Sparsemax(Projection):
    """The method `"sparsemax"`: the argmax, with the gradient of `max(z - tau, 0)`.

    Only classes with a positive weight receive a gradient, and none does once the best leads by
    a temperature or more. In `k_hot` the weights are `clip(z - tau, 0, 1)`.

    Martins and Astudillo (2016), [From Softmax to Sparsemax](https://arxiv.org/abs/1602.02068).

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.one_hot(jnp.array([1.0, 0.5, -1.0]), method=rx.Sparsemax(), hard=False))
        [0.75 0.25 0.  ]
    """

    def _project(self, rows: Rows) -> Array:
        return threshold.solve(
            rows,
            density=lambda margin: jnp.maximum(margin, 0) / rows.temperature,
            slope=self._slope,
            step=lambda total, slope: (total - rows.k) / slope,
            depth=1.0,
            reach=1.0,
        )

    def _link(self, weights: Array) -> Array:
        return weights

    def _slope(self, weights: Array) -> Array:
        # `weights > 0` in arithmetic, which XLA's CPU backend fuses into a sum; a comparison it
        # would write out to memory first.
        return jnp.minimum(lax.stop_gradient(weights) * jnp.finfo(weights.dtype).max, 1)

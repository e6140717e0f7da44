"""Sparsemax."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.logits import Logits
from jax_relax._core.maps import Map
from jax_relax._methods.polynomial import Polynomial
from jax_relax._methods.protocol import Mapped, Traits
from jax_relax._methods.solvers.search import Tally, quotient
from jax_relax._methods.solvers.threshold import Curve


@dataclasses.dataclass(frozen=True)
class Sparsemax(Mapped):
    """The method `"sparsemax"`: the argmax, with the gradient of `max(z - tau, 0)`.

    Only classes with a positive weight receive a gradient, and none does once the best leads by
    a temperature or more. In `k_hot` the weights are `clip(z - tau, 0, 1)`.

    Martins and Astudillo (2016), [From Softmax to Sparsemax](https://arxiv.org/abs/1602.02068).

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.one_hot(jnp.array([1.0, 0.5, -1.0]), method=rx.Sparsemax(), hard=False))
        [0.75 0.25 0.  ]
    """

    supports_k_hot: ClassVar[bool] = True

    def _traits(self) -> Traits:
        return Traits(alpha=2)

    def _map(self, key: Array | None, index: Array | None) -> Map:
        return _SparsemaxMap()


@dataclasses.dataclass(frozen=True)
class _SparsemaxMap(Polynomial):
    """The weights `max(margin, 0)`."""

    _power: ClassVar[int] = 1

    def _density(self, margin: Array) -> tuple[Array, Array]:
        weights = jnp.maximum(margin, 0)
        return weights, self._slope(weights)

    def _curve(self, logits: Logits) -> Curve:
        def step(tally: Tally) -> Array:
            return quotient(tally.excess, tally.slope)

        return Curve(self._density, step, depth=1.0, reach=1.0, passes=lambda bits: 6 + bits // 2)

    def _slope(self, weights: Array) -> Array:
        # `weights > 0` in arithmetic, which XLA's CPU backend fuses into a sum; a comparison it
        # would write out to memory first.
        return jnp.minimum(lax.stop_gradient(weights) * jnp.finfo(weights.dtype).max, 1)

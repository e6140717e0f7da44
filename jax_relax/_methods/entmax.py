"""Entmax, for any alpha and in closed form for 1.5."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core import threshold
from jax_relax._core.checks import concrete
from jax_relax._core.reductions import row_max
from jax_relax._core.rows import Rows
from jax_relax._core.tsallis import deformed_log, positive_power
from jax_relax._methods.projection import Projection
from jax_relax._methods.protocol import Method
from jax_relax._methods.softmax import Softmax
from jax_relax._methods.sparsemax import Sparsemax


@dataclasses.dataclass(frozen=True)
class Entmax(Projection):
    """The argmax, with the gradient of `max((alpha - 1) z - tau, 0) ** (1 / (alpha - 1))`.

    `"entmax15"` names the default. Alpha 1 is softmax and 2 is sparsemax; a larger alpha is
    sparser. In `k_hot` the weights are also capped at 1.

    Peters, Niculae and Martins (2019),
    [Sparse Sequence-to-Sequence Models](https://arxiv.org/abs/1905.05702); Correia, Niculae and
    Martins (2019), [Adaptively Sparse Transformers](https://arxiv.org/abs/1909.00015).

    Attributes:
        alpha: At least 1. It may be traced or learned, and an array that broadcasts against the
            logits with size 1 on the class axis. The Python numbers 1, 1.5 and 2 take faster
            paths.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([1.0, 1.0, -2.0])
        >>> print(rx.one_hot(logits, method=rx.Entmax(alpha=1.5), hard=False))
        [0.5 0.5 0. ]
    """

    alpha: ArrayLike = 1.5

    def checked(self) -> Method:
        alpha = concrete("alpha", self.alpha)
        if alpha is not None and not np.all((alpha >= 1) & (alpha < np.inf)):
            raise ValueError(
                f"alpha must be finite and at least 1, got {self.alpha}. "
                "Use 1 for softmax, 2 for sparsemax, or a value between."
            )
        if isinstance(self.alpha, int | float):
            return {1: Softmax(), 1.5: _Entmax15(), 2: Sparsemax()}.get(self.alpha, self)
        return self

    def is_valid(self) -> Array:
        return jnp.greater_equal(self.alpha, 1) & jnp.isfinite(self.alpha)

    def _project(self, rows: Rows) -> Array:
        # At eps ** 2 the map is softmax to the last bit, with no case of its own.
        bend = jnp.maximum(self._bend, jnp.finfo(rows.logits.dtype).eps ** 2)
        # The threshold marks where a weight reaches 0, which keeps small weights accurate. Near
        # softmax that point recedes without bound, so there it marks where a weight reaches 1.
        near_softmax = bend < 0.25

        def density(margin: Array) -> Array:
            scaled = bend * (margin / rows.temperature)
            log_base = jnp.where(
                near_softmax, jnp.log1p(jnp.maximum(scaled, -1)), jnp.log(jnp.maximum(scaled, 0))
            )
            return jnp.exp(log_base / bend)

        def step(total: Array, slope: Array) -> Array:
            # Newton on total ** bend, a norm of the margins and so nearly linear in them.
            return -deformed_log(rows.k / total, bend) * total / slope

        return threshold.solve(
            rows,
            density=density,
            slope=self._slope,
            step=step,
            depth=jnp.where(near_softmax, 0, 1 / bend),
            reach=jnp.minimum(1 / bend, math.log(rows.logits.shape[-1])),
        )

    def _link(self, weights: Array) -> Array:
        # Measured from the largest weight: from 1, the differences between small ones round away.
        largest = row_max(lax.stop_gradient(weights))
        return largest**self._bend * deformed_log(weights / largest, self._bend)

    def _slope(self, weights: Array) -> Array:
        return positive_power(weights, 1 - self._bend)

    @property
    def _bend(self) -> Array:
        return jnp.subtract(self.alpha, 1)


@dataclasses.dataclass(frozen=True)
class _Entmax15(Projection):
    """Entmax at alpha 1.5, where every power is a square or a square root."""

    def _project(self, rows: Rows) -> Array:
        return threshold.solve(
            rows,
            density=lambda margin: jnp.square(jnp.maximum(margin, 0) / (2 * rows.temperature)),
            slope=jnp.sqrt,
            step=lambda total, slope: 2 * (total - jnp.sqrt(rows.k * total)) / slope,
            depth=2.0,
            reach=2.0,
        )

    def _link(self, weights: Array) -> Array:
        return 2 * jnp.sqrt(weights)

    def _slope(self, weights: Array) -> Array:
        return jnp.where(weights == 0, 0, jnp.sqrt(jnp.where(weights == 0, 1, weights)))

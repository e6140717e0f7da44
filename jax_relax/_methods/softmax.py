"""Softmax."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jax_relax._core.arithmetic.reductions import jacobian_product, row_sum
from jax_relax._core.logits import Logits
from jax_relax._core.maps import Cotangents, Map, evaluate
from jax_relax._methods.projection import Projection
from jax_relax._methods.protocol import Mapped, Traits
from jax_relax._methods.solvers import capped


@dataclasses.dataclass(frozen=True)
class Softmax(Mapped):
    """The method `"softmax"`: the argmax, with the gradient of `exp(z) / sum(exp(z))`.

    Every unmasked class receives a gradient. In `k_hot` the weights are `min(1, exp(z - tau))`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.one_hot(jnp.array([1.0, 1.0]), method=rx.Softmax(), hard=False))
        [0.5 0.5]
    """

    supports_k_hot: ClassVar[bool] = True

    def _traits(self) -> Traits:
        return Traits(alpha=1)

    def _map(self, key: Array | None, index: Array | None) -> Map:
        return SoftmaxMap()


@dataclasses.dataclass(frozen=True)
class SoftmaxMap(Projection):
    """With one class to select, it needs no threshold: the pivot is all of its state."""

    def solve(self, logits: Logits) -> Any:
        return None if logits.k == 1 else capped.solve(logits)

    def prepare(self, logits: Logits, solved: Any) -> Any:
        return logits.pivot() if logits.k == 1 else solved

    def pivot(self, logits: Logits, state: Any) -> Array:
        return state if logits.k == 1 else state.pivot

    def forward(self, logits: Logits, state: Any) -> Array:
        if logits.k > 1:
            return logits.guard(state.weights(logits), state.pivot)
        mass = jnp.exp(logits.scores(state))
        return logits.guard(mass * (1 / row_sum(mass, logits.axis)), state)

    def backward(self, logits: Logits, state: Any, cotangent: Array) -> Cotangents:
        if logits.k > 1:
            return super().backward(logits, state, cotangent)
        mass = jnp.exp(logits.scores(state))
        d_scores = jacobian_product(mass, cotangent, logits.axis, normalise=True)
        return Cotangents(*logits.pull_scores(d_scores, state))

    def _slopes(self, logits: Logits, state: capped.Shares) -> Array:
        return jnp.where(state.is_free(logits), evaluate(self, logits, state), 0)

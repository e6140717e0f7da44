"""The map shared by softmax, sparsemax, entmax and their top-k forms."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_relax._core import maps
from jax_relax._core.arithmetic.reductions import jacobian_product, row_sum
from jax_relax._core.logits import Logits
from jax_relax._core.maps import Cotangents
from jax_relax._methods.solvers import threshold


class Projection(maps.Map):
    """A map whose weights are a rising function of `scores - threshold`, and sum to `k`.

    A weight is free when it is above 0 and, in `k_hot`, not capped at 1. With `s` the slope of
    that function at the free weights, the Jacobian is `diag(s) - s s^T / sum(s)`, so the backward
    pass never sees the solver.
    """

    def _curve(self, logits: Logits) -> threshold.Curve:
        """That function and its slope, for the solver."""
        raise NotImplementedError

    def _slope(self, weights: Array) -> Array:
        """The slope at these weights, for the backward pass: 0 at 0, and differentiable."""
        raise NotImplementedError

    def solve(self, logits: Logits) -> Any:
        return threshold.solve(logits, self._curve(logits))

    def prepare(self, logits: Logits, solved: Any) -> Any:
        return solved

    def pivot(self, logits: Logits, state: Any) -> Array:
        """The pivot that the guards go by."""
        return state.pivot

    def forward(self, logits: Logits, state: Any) -> Array:
        return logits.guard(state.weights(logits, self._curve(logits)), state.pivot)

    def backward(self, logits: Logits, state: Any, cotangent: Array) -> Cotangents:
        d_scores = jacobian_product(self._slopes(logits, state), cotangent, logits.axis)
        return Cotangents(*logits.pull_scores(d_scores, self.pivot(logits, state)))

    def _slopes(self, logits: Logits, state: Any) -> Array:
        return self._slope(self._free_weights(logits, state))

    def _free_weights(self, logits: Logits, state: Any) -> Array:
        """The weights, with zero in place of the capped ones."""
        weights = maps.evaluate(self, logits, state)
        if logits.k == 1:
            return weights
        # While any lower class has weight, the k-th is below the cap, even if it rounds to 1.
        shared = row_sum((weights > 0).astype(weights.dtype), logits.axis) > logits.k
        free = (weights < 1) | (shared & (logits.fixed <= self.pivot(logits, state)))
        return jnp.where(free, weights, 0)

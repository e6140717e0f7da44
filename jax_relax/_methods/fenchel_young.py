"""The Fenchel-Young loss of a projection, as a map with one result per row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import maps
from jax_relax._core.arguments.checks import is_float
from jax_relax._core.arithmetic.reductions import class_ids, row_sum
from jax_relax._core.arithmetic.tsallis import deformed_log
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits, nan_where, pinned
from jax_relax._methods.projection import Projection


@dataclasses.dataclass(frozen=True)
class FenchelYoung(maps.Map):
    """`(p - y) . z + H(p) - H(y)`, for the weights `p` that maximise `p . z + H(p)`.

    Attributes:
        projection: Entmax at `alpha`.
        labels: Distributions, or integers with size 1 on the class axis.
        alpha: That of the Tsallis entropy `H`.
    """

    projection: Projection
    labels: Array
    alpha: Array

    def solve(self, logits: Logits) -> Any:
        return self.projection.solve(logits)

    def prepare(self, logits: Logits, solved: Any) -> Any:
        return self.projection.prepare(logits, solved)

    def forward(self, logits: Logits, state: Any) -> Array:
        pivot = self.projection.pivot(logits, state)
        weights = self.projection.forward(logits, state)
        loss = jnp.maximum(self._gap(weights, logits, pivot), 0)
        impossible, out_of_range = self._bad_labels(logits, pivot)
        loss = jnp.where(impossible, jnp.inf, loss)
        loss += nan_where(out_of_range | logits.is_invalid(pivot), loss.dtype)
        return jnp.where(pivot == -jnp.inf, 0, loss)

    def backward(self, logits: Logits, state: Any, cotangent: Array) -> maps.Cotangents:
        pivot = self.projection.pivot(logits, state)
        weights = maps.evaluate(self.projection, logits, state)
        impossible, out_of_range = self._bad_labels(logits, pivot)
        # Selected, so that the loss of a padding label can be masked and leave a clean gradient.
        cotangent = jnp.where(impossible | out_of_range | (pivot == -jnp.inf), 0, cotangent)
        d_values = logits.guard_cotangent(cotangent * self._error(weights, logits, pivot), pivot)

        # The weights are a maximiser, so to first order their own change has no effect.
        def at_weights(labels: Array, alpha: Array) -> Array:
            return FenchelYoung(self.projection, labels, alpha)._gap(weights, logits, pivot)

        d_labels, d_alpha = jax.vjp(at_weights, self.labels, self.alpha)[1](cotangent)
        fields: tuple[Any, ...] = None, d_labels if is_float(self.labels) else None, d_alpha
        return maps.Cotangents(d_values, map=FenchelYoung(*fields))

    def _distributions(self, logits: Logits) -> Array:
        if is_float(self.labels):
            return self.labels
        ids = class_ids(logits.values, logits.axis).astype(self.labels.dtype)
        return (ids == self.labels).astype(logits.dtype)

    def _targets(self, logits: Logits, pivot: Array) -> Array:
        return rules.select(logits.excluded(pivot), 0, self._distributions(logits))

    def _bad_labels(self, logits: Logits, pivot: Array) -> tuple[Array, Array]:
        """The rows whose label is on an excluded class, and those whose label is out of range."""
        on_mask = logits.excluded(pivot) & (self._distributions(logits) > 0)
        impossible = row_sum(on_mask.astype(logits.dtype), logits.axis) > 0
        if is_float(self.labels):
            return impossible, jnp.zeros_like(impossible)
        return impossible, (self.labels < 0) | (self.labels >= logits.num_classes)

    def _error(self, weights: Array, logits: Logits, pivot: Array) -> Array:
        """`p - y`, in which a weight near 1 is 1 less the rest, so that a small error survives."""
        leader, rest = _leader(weights, logits.axis)
        targets = self._targets(logits, pivot)
        return jnp.where(leader, (1 - targets) - rest, weights - targets)

    def _gap(self, weights: Array, logits: Logits, pivot: Array) -> Array:
        def negentropy(p: Array, log_p: Array) -> Array:
            return p * deformed_log(log_p, self.alpha - 1) / self.alpha

        def log(p: Array) -> Array:
            return jnp.log(jnp.where(p > 0, p, 1))

        x, finite_pivot = pinned(logits.masked, pivot)
        # Clamped, since finite logits can lie further apart than the largest float.
        lowest = jnp.finfo(x.dtype).min
        scores = rules.stand_in(jnp.maximum(lax.stop_gradient(x - finite_pivot), lowest), x)
        scores = jnp.where(x == -jnp.inf, 0, scores)
        targets, (leader, rest) = self._targets(logits, pivot), _leader(weights, logits.axis)
        log_weights = jnp.where(leader, jnp.log1p(-rest), log(weights))
        entropies = negentropy(targets, log(targets)) - negentropy(weights, log_weights)
        return row_sum(self._error(weights, logits, pivot) * scores + entropies, logits.axis)


def _leader(weights: Array, axis: int) -> tuple[Array, Array]:
    """True at a weight above three quarters, and the sum of the others if there is one."""
    leader = weights > 0.75
    return leader, jnp.minimum(row_sum(jnp.where(leader, 0, weights), axis), 0.5)

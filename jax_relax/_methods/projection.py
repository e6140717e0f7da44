"""The derivative shared by softmax, sparsemax, entmax and their top-k forms."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.reductions import row_sum, spread
from jax_relax._core.rows import Rows
from jax_relax._core.rules import with_tangent
from jax_relax._methods.protocol import Method


class Projection(Method):
    """A method whose weights solve `link(weights) = scores - threshold` wherever they are free.

    A weight is free when it is above 0 and, in `k_hot`, below 1. Differentiating that equation
    gives the Jacobian `diag(s) - s s^T / sum(s)` with `s = 1 / link'(weights)`, so the backward
    pass needs the output alone and never sees the solver.
    """

    supports_k_hot: ClassVar[bool] = True

    @abc.abstractmethod
    def _project(self, rows: Rows) -> Array:
        """The weights. Never differentiated."""

    @abc.abstractmethod
    def _link(self, weights: Array) -> Array:
        """The scores, up to a constant per row, that give these positive weights."""

    @abc.abstractmethod
    def _slope(self, weights: Array) -> Array:
        """`1 / link'(weights)`, and 0 at a weight of 0."""

    def _total_slope(self, slope: Array, k: int) -> Array | float:
        total = row_sum(slope)
        return jnp.where(total == 0, 1, total)

    def weights(self, rows: Rows) -> Array:
        return _project(self, rows)


def jacobian_product(slope: Array, vector: Array, total: Array | float = 1.0) -> Array:
    """`(diag(s) - s s^T / total) @ vector`, ignoring whatever `vector` holds where `s` is 0."""
    free = slope != 0
    vector = jnp.where(free, vector, 0)
    mean = spread(row_sum(slope * vector) / total, slope.shape[-1])
    # The second `where` is the first again once this map is transposed.
    return jnp.where(free, slope * (vector - mean), 0)


def _tangent(
    weights: Array, args: tuple[Projection, Rows], tangents: tuple[Projection, Rows]
) -> Array:
    (method, rows), (d_method, d_rows) = args, tangents
    if rows.k > 1:
        weights = jnp.where(weights >= 1, 0, weights)
    # A weight of 0 has no link, so it borrows the row's largest.
    largest = jnp.max(weights, axis=-1, keepdims=True)
    positive = jnp.where(weights > 0, weights, jnp.where(largest > 0, largest, 1))
    scores, drift = jax.jvp(lambda method: method._link(positive), (method,), (d_method,))
    d_scores = (d_rows.logits - scores * d_rows.temperature) / rows.temperature
    slope = method._slope(weights)
    return jacobian_product(slope, d_scores - drift, method._total_slope(slope, rows.k))


_project = with_tangent(lambda method, rows: method._project(rows), _tangent)

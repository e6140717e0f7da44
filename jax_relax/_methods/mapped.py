"""The base of the built-in methods, whose relaxations run along the caller's own axis."""

import abc

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core import maps
from jax_relax._core.rows import Rows, as_logits
from jax_relax._methods.protocol import Method


class Mapped(Method):
    """A method whose relaxation is a `Map`. Its `weights` serves the methods that users write."""

    @abc.abstractmethod
    def _map(self, key: Array | None, index: Array | None) -> maps.Map:
        """The relaxation, given the call's key and the class that was chosen in each row."""

    def weights(self, rows: Rows) -> Array:
        logits = as_logits(rows)
        method = jax.tree.map(lambda field: jnp.asarray(field, logits.dtype), self)
        return maps.solve_and_evaluate(method._map(rows.key, rows.index), logits)


def map_of(method: Method, key: Array | None, index: Array | None) -> maps.Map | None:
    """The method's `Map`; None if its weights are the user's, as in a subclass that has its own."""
    if isinstance(method, Mapped) and type(method).weights is Mapped.weights:
        return method._map(key, index)
    return None

"""Calls the hooks of a `Method`, which see `Rows`, on logits in the caller's layout."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.logits import Logits
from jax_relax._core.rows import as_rows
from jax_relax._methods.protocol import Method


def noise(method: Method, logits: Logits, key: Array | None) -> Array | None:
    """The noise that the method adds to the logits, if it has any."""
    drawn = _classes_last(method, logits).logit_noise(as_rows(logits, logits.pivot(), key))
    return None if drawn is None else _classes_back(drawn, logits)


def add_noise(method: Method, logits: Logits, key: Array | None) -> Logits:
    """The logits with that noise."""
    drawn = noise(method, logits, key)
    if drawn is None:
        return logits
    # Centred first, or a large offset would swallow the noise. A masked row stays masked.
    pivot = logits.pivot()
    return logits.with_values(logits.gaps(jnp.where(pivot == -jnp.inf, 0, pivot)) + drawn)


def choose(method: Method, logits: Logits, pivot: Array, key: Array | None) -> Array:
    """The index that the method picks in each row."""
    index = _classes_last(method, logits).choose(as_rows(logits, pivot, key))
    return _classes_back(index, logits)


def weights(method: Method, logits: Logits, pivot: Array, key: Array | None, index: Array) -> Array:
    """The method's weights, unguarded. JAX differentiates them."""
    rows = as_rows(logits, pivot, key, index)
    result = _classes_last(method, logits).weights(rows)
    if result.shape != rows.logits.shape:
        raise ValueError(
            f"{type(method).__name__}.weights returned shape {result.shape}; it must return one "
            f"weight per class, in the shape of rows.scores: {rows.logits.shape}."
        )
    return _classes_back(result.astype(logits.dtype), logits)


def _classes_last(method: Method, logits: Logits) -> Method:
    return jax.tree.map(lambda field: jnp.moveaxis(field, logits.axis, -1), method)


def _classes_back(x: Array, logits: Logits) -> Array:
    return jnp.moveaxis(lax.broadcast_to_rank(x, logits.values.ndim), -1, logits.axis)

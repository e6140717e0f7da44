"""Lets the library's own hard samples tell `expectation` their log-probability.

They do so only while it traces a function. The switch is part of the key of JAX's caches, so no
other call pays for it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.checks import is_inexact

# The names of the scopes by which `_transforms/analysis/samples.py` finds the steps below.
SAMPLE, UNKNOWN_SAMPLE = "jax_relax_sample", "jax_relax_unknown_sample"

switched = jax.make_user_context(False)


def is_on() -> bool:
    """Whether `expectation` is tracing."""
    return bool(switched.value)


def record(log_probability: Array, outcome: Any, relaxed: Any) -> tuple[Any, Any]:
    """Returns `outcome` and `relaxed`, which the method's gradient goes to, unchanged.

    The outcome passes through a test that never holds, and so depends on its log-probability.
    """
    with jax.named_scope(SAMPLE):
        never, (outcome, relaxed) = log_probability > 1, jax.tree.map(jnp.copy, (outcome, relaxed))
    return jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), outcome), relaxed


def unknown_sample(operands: Any) -> Any:
    """Returns, unchanged, the operands of a hard sample whose log-probability is not known."""
    with jax.named_scope(UNKNOWN_SAMPLE):
        return jax.tree.map(lambda x: jnp.copy(x) if is_inexact(x) else x, operands)


def log_softmax_at(logits: Array, index: Array) -> Array:
    """The log-probability of `index` `[..., k]`, drawn without replacement, as `[..., 1]`.

    A row that is all masked, or holds an infinity, leaves nothing to chance.
    """
    logits, winners = logits[..., None, :], index[..., None] == jnp.arange(logits.shape[-1])
    if index.shape[-1] > 1:
        logits = jnp.where(jnp.cumsum(winners, axis=-2) == winners, logits, -jnp.inf)
    is_open = jnp.isfinite(jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True))
    logs = jax.nn.log_softmax(jnp.where(is_open, logits, 0))
    return jnp.where(winners, logs, 0).sum(axis=(-2, -1))[..., None]

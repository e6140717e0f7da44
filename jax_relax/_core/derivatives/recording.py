"""Lets the library's hard steps show themselves to `expectation`, and samples their probability.

They do so only while it traces a function. The switch is part of the key of JAX's caches, so no
other call pays for it.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.arguments.checks import is_inexact

T = TypeVar("T")

# The names of the scopes by which `expectation` finds the steps below.
SAMPLE, UNKNOWN_SAMPLE = "jax_relax_sample", "jax_relax_unknown_sample"
HARD_STEP = "jax_relax_hard_step"
# The scope of a function whose gradient the user replaces, as with `straight_through`.
FORWARD = "jax_relax_forward"

switched = jax.make_user_context(False)


def is_on() -> bool:
    """Whether `expectation` is tracing."""
    return bool(switched.value)


def record(log_probability: Array, key: Any, outcome: Any, relaxed: Any) -> tuple[Any, Any]:
    """Returns `outcome` and `relaxed`, which the method's gradient goes to, unchanged.

    The outcome passes through a test that never holds, and so depends on its log-probability.
    """
    with jax.named_scope(SAMPLE):
        # One number for each draw. There are fewer if a `vmap` shares the key among its calls.
        jax.random.bits(jax.random.clone(key), log_probability.shape, jnp.uint32)
        never, (outcome, relaxed) = log_probability > 1, jax.tree.map(jnp.copy, (outcome, relaxed))
    return jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), outcome), relaxed


def hard_step(operands: T, *others: Any, is_sample: bool = False) -> T:
    """Returns, unchanged, what decides a step that has only a surrogate's gradient.

    The `others` decide it too, and get no gradient. A sample here has no known log-probability.
    """
    if not is_on():
        return operands
    with jax.named_scope(UNKNOWN_SAMPLE if is_sample else HARD_STEP):
        return _copied(operands, [x for x in jax.tree.leaves(others) if isinstance(x, Array)])


@jax.jit
def _copied(operands: Any, _: list[Array]) -> Any:
    return jax.tree.map(lambda x: jnp.copy(x) if is_inexact(x) else x, operands)


def as_one_step(body: Callable[..., T], *args: Any, **static: Any) -> T:
    """Calls a body that marks nothing itself. If its options are hard, all of it is a hard step."""
    options = next((each for each in args if hasattr(each, "may_jump")), None)
    if options is None or not options.may_jump:
        return body(*args, **static)
    given = inspect.signature(body).bind(*args, **static)
    # A table is only read, and its gradient is the true one.
    deciding = {name: x for name, x in given.arguments.items() if name not in ("values", *static)}
    given.arguments.update(hard_step(deciding, is_sample=options.draws_hard_sample))
    with switched(False):
        return body(*given.args, **given.kwargs)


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

"""The loops of the built-in recurrences."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._structures.best import Best


def scan(best: Best, step: Callable[..., Any], state: Any, inputs: Any) -> Any:
    """`lax.scan` of `step(best, state, input)`. A gradient keeps only states and `saved` values."""

    @rules.recomputed_unless_saved
    def body(state: Any, numbered: Any) -> Any:
        return step(best.at(numbered[0]), state, numbered[1])

    # Under shard_map, the state must start out varying over the devices that it will vary over.
    state = jax.tree.map(lambda x: rules.batched_like(x, inputs), state)
    with without_scan3():
        return lax.scan(body, state, (jnp.arange(len(jax.tree.leaves(inputs)[0])), inputs))


def sweep(
    best: Best, step: Callable[..., Any], state: Any, inputs: Any, count: Array | None = None
) -> Any:
    """The state after `count` steps, or after all."""

    def advance(best: Best, state: Any, given: Any) -> Any:
        x, is_real = given
        moved = step(best, state, x)
        if is_real is None:
            return moved, None
        return jax.tree.map(functools.partial(jnp.where, is_real), moved, state), None

    steps = jnp.arange(len(jax.tree.leaves(inputs)[0]), dtype=jnp.int32)
    return scan(best, advance, state, (inputs, None if count is None else steps < count))[0]

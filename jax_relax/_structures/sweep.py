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
    """`lax.scan` of `step(best, state, input)`, which keeps only its states for a gradient."""

    @rules.recomputed
    def body(state: Any, numbered: Any) -> Any:
        return step(best.at(numbered[0]), state, numbered[1])

    # Under shard_map, the state must start out varying over the devices that it will vary over.
    state = jax.tree.map(lambda x: rules.batched_like(x, inputs), state)
    with without_scan3():
        return lax.scan(body, state, (jnp.arange(len(jax.tree.leaves(inputs)[0])), inputs))


def sweep(
    best: Best, step: Callable[..., Any], state: Any, inputs: Any, count: Array | None = None
) -> tuple[Any, Array]:
    """The state after `count` steps, or after all, as a part near zero and an offset.

    A sum that grew with the length would round away the differences between the states.
    """

    def advance(best: Best, state: Any, given: Any) -> Any:
        x, is_real = given
        moved, offset = centred(step(best, state, x))
        if is_real is None:
            return moved, offset
        keep = functools.partial(jnp.where, is_real)
        return jax.tree.map(keep, moved, state), keep(offset, 0)

    steps = jnp.arange(len(jax.tree.leaves(inputs)[0]), dtype=jnp.int32)
    state, first = centred(state)
    state, offsets = scan(best, advance, state, (inputs, None if count is None else steps < count))
    return state, first + offsets.sum()


def centred(scores: Any) -> tuple[Any, Array]:
    """A pytree less its largest entry, and that entry as a constant; 0 if all are `-inf`."""
    tops = (x.max() for x in jax.tree.leaves(lax.stop_gradient(scores)))
    top = functools.reduce(jnp.maximum, tops)
    top = jnp.where(top == -jnp.inf, 0, top)
    return jax.tree.map(lambda x: x - top, scores), top


def without_offsets(steps: Array) -> tuple[Array, Array]:
    """Each step's scores, moved towards zero until their range meets it, and the sum of the moves.

    Unlike `centred`, this never rounds the rest away beside a huge score that goes unused.
    """
    fixed, axes = lax.stop_gradient(steps), range(1, steps.ndim)
    highest = fixed.max(axes, keepdims=True)
    lowest = jnp.where(fixed == -jnp.inf, jnp.inf, fixed).min(axes, keepdims=True)
    offsets = jnp.where(highest == -jnp.inf, 0, jnp.clip(0, lowest, highest))
    return steps - offsets, offsets.sum()


def uncentred(total: Array, offset: Array) -> Array:
    """Their sum. With no structure left it stays `-inf`, though the offset has overflowed."""
    return jnp.where(total == -jnp.inf, -jnp.inf, total + offset)


def shifted(x: Array, by: int = 1) -> Array:
    """`x[..., i - by]` at each `i`, and `-inf` where that is out of range."""
    padding = [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)]
    return lax.pad(x, jnp.asarray(-jnp.inf, x.dtype), padding)

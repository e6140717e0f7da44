"""Picks among forms of one computation when it is lowered, so that exports get the right one."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")

LONGEST_FUSED_ROW = 8192


def on_cpu(tuned: Callable[..., T], plain: Callable[..., T], *args: Any) -> T:
    """`tuned(*args)` on a CPU, and `plain(*args)` elsewhere."""
    return lax.platform_dependent(*args, cpu=tuned, default=plain)


def on_gpu(tuned: Callable[..., T], plain: Callable[..., T], *args: Any) -> T:
    """`tuned(*args)` on a GPU, and `plain(*args)` elsewhere."""
    return lax.platform_dependent(*args, cuda=tuned, rocm=tuned, default=plain)


def is_whole(x: Array, axis: int) -> bool:
    """Whether rows have a known length and lie on one device, as slicing and folding them needs."""
    mesh = jax.typeof(x).sharding.mesh
    splits = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return isinstance(x.shape[axis], int) and all(size == 1 for size in splits)


def is_fusable(x: Array, axis: int) -> bool:
    """Whether a GPU can hold a row in registers, and run a chain of its reductions as one kernel.

    XLA does so only if the chain has a single result, no loop, and a step such as `x / sum(x)`.
    """
    return axis == -1 and isinstance(x.shape[-1], int) and x.shape[-1] <= LONGEST_FUSED_ROW


@jax.custom_jvp
def fused(x: Array) -> Array:
    """`x`. On a GPU, XLA makes one kernel of the chain of last-axis reductions that ends here."""

    def by_way_of_a_normalisation(x: Array) -> Array:
        nonzero = x.astype(bool).astype(jnp.float32)
        is_kept = nonzero - nonzero.max(axis=-1, keepdims=True) == 0
        return jnp.where(is_kept, x, jnp.zeros_like(x))

    return on_gpu(by_way_of_a_normalisation, lambda x: x, x)


fused.defjvp(lambda primals, tangents: (primals[0], tangents[0]))


def unshared(tree: T) -> T:
    """On a GPU, stops XLA from storing what one kernel derives from `tree` for the next to read.

    Computing it again is free there, and memory traffic is the whole cost.
    """
    # Leaf by leaf: under shard_map, jax 0.10 makes a barrier's results all vary if one does.
    return on_gpu(functools.partial(jax.tree.map, lax.optimization_barrier), lambda x: x, tree)

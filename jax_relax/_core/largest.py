"""The k largest entries of each row."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import platforms
from jax_relax._core.jax_internals import without_scan3
from jax_relax._core.reductions import class_ids, first_true, peak, row_max

# On a GPU `lax.top_k` sorts short rows, where a few more reductions in one kernel cost no traffic.
_MAX_K_TO_PEEL = 16


def kth_largest(x: Array, k: int, axis: int = -1) -> Array:
    """The k-th largest entry of each row, or NaN if the row holds one."""
    return row_max(x, axis) if k == 1 else top_k(x, k, axis)[0]


def top_k(x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
    """`kth_largest`, and True at the `k` largest entries. Ties take the lowest indices.

    The flags mean nothing in a row whose k-th largest is NaN or `-inf`.
    """
    if k == 1:
        largest, index = peak(x, axis)
        return largest, class_ids(x, axis) == index
    by_sorting = functools.partial(_by_sorting, k=k, axis=axis)
    if k <= _MAX_K_TO_PEEL and platforms.is_fusable(x, axis):
        return platforms.on_gpu(functools.partial(_by_peeling, k=k), by_sorting, x)
    return by_sorting(x)


def _by_sorting(x: Array, k: int, axis: int) -> tuple[Array, Array]:
    # `lax.top_k` would put -0.0 below 0.0.
    found = lax.top_k(jnp.moveaxis(jnp.where(x == 0, 0, x), axis, -1), k)
    best, ids = (jnp.moveaxis(part, -1, axis) for part in found)
    # Reductions, because slicing the result makes XLA fall back to a full sort.
    kth = best.min(axis, keepdims=True)
    last = jnp.where(best == kth, ids, 0).max(axis, keepdims=True)
    largest = row_max(x, axis)
    flags = (x > kth) | ((x == kth) & (class_ids(x, axis) <= last))
    return jnp.where(jnp.isnan(largest), largest, kth), flags


def _by_peeling(x: Array, k: int) -> tuple[Array, Array]:
    def peel(_: Array, flags: Array) -> Array:
        left = jnp.where(flags, -jnp.inf, x)
        best = ~flags & (left >= left.max(axis=-1, keepdims=True))
        return flags | (class_ids(x) == first_true(best))

    with without_scan3():
        flags = lax.fori_loop(0, k, peel, jnp.zeros_like(x, bool), unroll=True)
    flags = lax.optimization_barrier(platforms.fused(flags))
    counted = flags | jnp.isnan(x)
    return -row_max(jnp.where(counted, -x, -jnp.inf)), flags

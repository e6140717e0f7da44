"""Reductions along the class axis, which is the last. All keep it, with size 1."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# XLA's CPU backend reduces through a library call for each row, which dominates on short rows.
# These are the lengths up to which two ways around it were measured to win.
_MAX_CLASSES_TO_UNROLL = 4
_MAX_CLASSES_TO_SUM_JOINTLY = 16


def _reduce(x: Array, pairwise: Callable[..., Array], whole: Callable[..., Array]) -> Array:
    if x.shape[-1] > _MAX_CLASSES_TO_UNROLL:
        return whole(x, axis=-1, keepdims=True)
    return functools.reduce(pairwise, jnp.split(x, x.shape[-1], axis=-1))


def row_sum(x: Array) -> Array:
    """The sum of each row."""
    return _reduce(x, lax.add, jnp.sum)


def spread(per_row: Array, classes: int) -> Array:
    """Makes `[..., 1]` broadcast over the classes in the way whose transpose is `row_sum`."""
    if classes > _MAX_CLASSES_TO_UNROLL:
        return per_row
    return jnp.concatenate([per_row] * classes, axis=-1)


def row_sums(a: Array, b: Array) -> tuple[Array, Array]:
    """Two row sums, for code that is not differentiated."""
    if a.shape[-1] > _MAX_CLASSES_TO_SUM_JOINTLY:
        return row_sum(a), row_sum(b)
    zero = jnp.zeros((), a.dtype)
    sums = lax.reduce((a, b), (zero, zero), lambda x, y: (x[0] + y[0], x[1] + y[1]), [a.ndim - 1])
    return sums[0][..., None], sums[1][..., None]


def row_max(x: Array) -> Array:
    """The largest entry of each row, for code that is not differentiated."""
    return _reduce(x, lax.max, jnp.max)


def kth_largest(x: Array, k: int) -> Array:
    """The k-th largest entry of each row, or NaN if the row holds one."""
    largest = row_max(x)
    if k == 1:
        return largest
    # A minimum, because slicing the result makes XLA fall back to a full sort.
    kth = jnp.min(lax.top_k(x, k)[0], axis=-1, keepdims=True)
    return jnp.where(jnp.isnan(largest), largest, kth)


def class_ids(x: Array) -> Array:
    """0, 1, 2, ... along the class axis, broadcastable to `x`."""
    return lax.broadcasted_iota(jnp.int32, (1,) * (x.ndim - 1) + x.shape[-1:], x.ndim - 1)


def first_true(flags: Array) -> Array:
    """The index of the first True in each row; the last index if there is none."""
    # Unlike argmax, a plain minimum vectorises on CPU and is one all-reduce when sharded.
    return jnp.min(jnp.where(flags, class_ids(flags), flags.shape[-1] - 1), axis=-1, keepdims=True)


def top_k_flags(x: Array, cutoff: Array, k: int) -> Array:
    """True at the `k` largest entries, given the k-th largest. Ties take the lowest indices."""
    if k == 1:
        return class_ids(x) == first_true(x >= cutoff)
    above, tied = x > cutoff, x == cutoff
    places_left = k - jnp.sum(above, axis=-1, keepdims=True, dtype=jnp.int32)
    return above | (tied & (jnp.cumsum(tied, axis=-1, dtype=jnp.int32) <= places_left))


@jax.custom_batching.custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`jnp.any` that also reduces over vmapped axes, so control flow on it stays unbatched."""
    return jnp.any(flags)


@any_in_batch.def_vmap
def _(axis_size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False

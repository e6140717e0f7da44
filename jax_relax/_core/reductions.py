"""Reductions along the class axis, which is the last. All keep it, with size 1."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_SHORT_ROW = 16


def row_sum(x: Array) -> Array:
    """The sum of each row."""
    return jnp.sum(x, axis=-1, keepdims=True)


def row_sums(a: Array, b: Array) -> tuple[Array, Array]:
    """Two row sums, for code that is not differentiated."""
    if a.shape[-1] > _SHORT_ROW:
        return row_sum(a), row_sum(b)
    # A joint reduction stays out of XLA's CPU vector library, which is ten times slower on short
    # rows.
    zero = jnp.zeros((), a.dtype)
    sums = lax.reduce((a, b), (zero, zero), lambda x, y: (x[0] + y[0], x[1] + y[1]), [a.ndim - 1])
    return sums[0][..., None], sums[1][..., None]


def row_max(x: Array) -> Array:
    """The largest entry of each row."""
    return jnp.max(x, axis=-1, keepdims=True)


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

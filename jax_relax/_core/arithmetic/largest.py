"""The k largest entries of each row."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import class_ids, first_true, peak, row_max, row_min
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.jax_internals import without_scan3

# Up to this length, comparing every pair of classes is less work than a sort.
_MAX_CLASSES_TO_COMPARE = 8
# On a GPU `lax.top_k` sorts short rows, where a few more reductions in one kernel cost no traffic.
_MAX_K_TO_PEEL = 16
# A CPU's `lax.top_k` keeps a heap, which loses to bisection once it is large and busy.
_MIN_K_TO_BISECT, _MIN_SHARE_TO_BISECT = 64, 1 / 16
# Where few are chosen, most groups of classes can be ruled out by their maxima.
_GROUP_SIZE, _MIN_CLASSES_FOR_EACH_TO_PRUNE = 16, 128


def top_k(x: Array, k: int, axis: int = -1) -> tuple[Array, Array]:
    """The k-th largest entry of each row, or NaN if it holds one, and True at the `k` largest.

    Ties take the lowest indices. The flags mean nothing where the k-th largest is NaN or `-inf`.
    """
    if k == 1:
        largest, index = peak(x, axis)
        return largest, class_ids(x, axis) == index
    classes, is_whole = x.shape[axis], platforms.is_whole(x, axis)
    if is_whole and classes <= _MAX_CLASSES_TO_COMPARE:
        return _by_comparing(x, k, axis)
    by_sorting = functools.partial(_by_sorting, k=k, axis=axis)
    if k <= _MAX_K_TO_PEEL and platforms.is_fusable(x, axis):
        return platforms.on_gpu(functools.partial(_by_peeling, k=k), by_sorting, x)
    if is_whole and k >= max(_MIN_K_TO_BISECT, _MIN_SHARE_TO_BISECT * classes):
        return platforms.on_cpu(functools.partial(_by_bisecting, k=k, axis=axis), by_sorting, x)
    return by_sorting(x)


def _by_comparing(x: Array, k: int, axis: int) -> tuple[Array, Array]:
    """Counts the classes that beat each one. With no reduction, it is a single pass."""
    columns = jnp.split(x, x.shape[axis], axis)

    def is_chosen(n: int, own: Array) -> Array:
        losses = [*(c >= own for c in columns[:n]), *(c > own for c in columns[n + 1 :])]
        return jnp.less(sum(loss.astype(jnp.int32) for loss in losses), k)

    best: list[Array] = []
    for column in columns:
        for n, held in enumerate(best):
            best[n], column = lax.max(held, column), lax.min(held, column)
        best = [*best, column][:k]
    return best[-1], jnp.concatenate([is_chosen(*pair) for pair in enumerate(columns)], axis)


def _by_sorting(x: Array, k: int, axis: int) -> tuple[Array, Array]:
    rows = jnp.moveaxis(x, axis, -1)
    plain, pruned = (functools.partial(search, k=k) for search in (_sorted, _sorted_in_groups))
    can_prune = platforms.is_whole(x, axis) and x.shape[axis] % _GROUP_SIZE == 0
    is_sparse = can_prune and x.shape[axis] >= _MIN_CLASSES_FOR_EACH_TO_PRUNE * k
    found = platforms.on_cpu(pruned, plain, rows) if is_sparse else plain(rows)
    best, ids = (jnp.moveaxis(part, -1, axis) for part in found)
    # Reductions, because slicing the result makes XLA fall back to a full sort.
    kth = row_min(best, axis)
    last = jnp.where(best == kth, ids, 0).max(axis, keepdims=True)
    return kth, _up_to(x, kth, last, axis)


def _sorted(x: Array, k: int) -> tuple[Array, Array]:
    # `lax.top_k` goes by the bits, which would put some NaNs last, and tell apart numbers that
    # compare as equal: the two zeros, and subnormals where a device flushes them.
    best, ids = lax.top_k(jnp.where(x == 0, 0, jnp.where(x < 0, x, jnp.abs(x))), k)
    return best, ids


def _sorted_in_groups(x: Array, k: int) -> tuple[Array, Array]:
    """The `k` largest lie in the `k` groups of neighbours that have the largest maxima."""
    groups = x.reshape(*x.shape[:-1], x.shape[-1] // _GROUP_SIZE, _GROUP_SIZE)
    # Back in their own order, so that a tie still goes to the lowest index.
    chosen = jnp.sort(_sorted(row_max(groups)[..., 0], k)[1])
    members = jnp.take_along_axis(groups, chosen[..., None], axis=-2, mode="clip")
    best, ids = _sorted(lax.collapse(members, x.ndim - 1), k)
    group = jnp.take_along_axis(chosen, ids // _GROUP_SIZE, axis=-1, mode="clip")
    return best, group * _GROUP_SIZE + ids % _GROUP_SIZE


def _by_bisecting(x: Array, k: int, axis: int) -> tuple[Array, Array]:
    keys, largest = ordered_bits(x), row_max(x, axis)
    key = _kth_integer(keys, k, jnp.iinfo(keys.dtype).bits, axis)
    # The first of the tied classes have the largest negated ids.
    bits = x.shape[axis].bit_length() + 1
    ranks = jnp.where(keys > key, 1, jnp.where(keys == key, -class_ids(x, axis), -x.shape[axis]))
    last = -_kth_integer(ranks, k, bits, axis)
    kth = jnp.take_along_axis(x, last, axis, mode="clip")
    return jnp.where(jnp.isnan(largest), largest, kth), _up_to(x, kth, last, axis)


def _kth_integer(keys: Array, k: int, bits: int, axis: int) -> Array:
    """The k-th largest of signed integers that fit in `bits`, found a bit at a time."""

    def with_next_bit(n: Array, found: Array) -> Array:
        higher = found + (1 << (bits - 1 - n).astype(keys.dtype))
        count = (keys >= higher).sum(axis, keepdims=True, dtype=jnp.int32)
        return jnp.where(count >= k, higher, found)

    lowest = jnp.full_like(lax.slice_in_dim(keys, 0, 1, axis=axis), -(2 ** (bits - 1)))
    with without_scan3():
        return lax.fori_loop(0, bits, with_next_bit, lowest)


def _up_to(x: Array, kth: Array, last: Array, axis: int) -> Array:
    return (x > kth) | ((x == kth) & (class_ids(x, axis) <= last))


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


def ordered_bits(x: Array) -> Array:
    """Integers in the order of the floats, which XLA compares faster. Both zeros give 0."""
    integer = f"int{8 * x.dtype.itemsize}"
    magnitude = lax.bitcast_convert_type(jnp.abs(lax.stop_gradient(x)), integer)
    return jnp.where(x > 0, magnitude, jnp.where(x < 0, -magnitude, 0))

"""Reductions along the class axis, each in the form that suits the platform.

The axis is counted from the end, and stays in the result with size 1. A CPU's fast form is a fold,
which reduces several arrays in one pass. XLA hands a plain reduction to a library there, which
needs its operand written to memory first and is called once for each row.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives.rules import batched_like, protected
from jax_relax._core.runtime import platforms

# Past this length, a CPU's library call is the faster way to a plain sum.
_MAX_CLASSES_TO_FOLD_SUMS = 32
# The compiler vectorises a fold across rows only while it can unroll it, so longer rows are folded
# in groups. That also keeps the rounding error of a sum small. All three sizes were measured.
_MAX_CLASSES_TO_SLICE = 2
_MAX_CLASSES_AT_ONCE = 16
_GROUP_SIZE = 8

Parts = tuple[Array, ...]
Rule = Callable[[Parts, Parts], Parts]


def class_ids(x: Array, axis: int = -1) -> Array:
    """0, 1, 2, ... along the class axis, broadcastable to `x`."""
    shape = [1] * x.ndim
    shape[axis] = x.shape[axis]
    return lax.broadcasted_iota(jnp.int32, shape, x.ndim + axis)


def row_sum(x: Array, axis: int = -1) -> Array:
    """The sum of each row."""
    return row_sums((x,), axis)[0]


def row_sums(parts: Parts, axis: int) -> Parts:
    """The row sums of several arrays of one shape."""
    if platforms.is_whole(parts[0], axis) and parts[0].shape[axis] <= _MAX_CLASSES_TO_FOLD_SUMS:
        return _folded_sums(parts, axis)
    return _plain_sums(parts, axis)


def folded_row_sums(parts: Parts, axis: int) -> Parts:
    """The same in one pass at any length, for arrays that are cheaper to compute than to store."""
    return (_folded_sums if platforms.is_whole(parts[0], axis) else _plain_sums)(parts, axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _folded_sums(parts: Parts, axis: int) -> Parts:
    def folded(parts: Parts) -> Parts:
        if len(parts) == 1:
            return _fold_with_ids(lambda a, b: (a[0] + b[0], a[1] | b[1]), parts[0], 0, axis)[:1]
        return _fold(lambda a, b: tuple(map(lax.add, a, b)), parts, (0,) * len(parts), axis)

    return _together(platforms.on_cpu(folded, lambda parts: _plain_sums(parts, axis), parts))


@_folded_sums.defjvp
def _(axis: int, primals: tuple[Parts], tangents: tuple[Parts]) -> tuple[Parts, Parts]:
    _, changes = jax.jvp(lambda parts: _together(_plain_sums(parts, axis)), primals, tangents)
    return protected(lambda parts: _folded_sums(parts, axis))(*primals), changes


def _plain_sums(parts: Parts, axis: int) -> Parts:
    return tuple(x.sum(axis, keepdims=True) for x in parts)


def _together(results: Parts) -> Parts:
    """A fold's results are all batched if any is, and its derivative rule must agree with it."""
    return tuple(batched_like(result, results) for result in results)


def _fold_with_ids(rule: Rule, x: Array, start: Any, axis: int) -> Parts:
    """Folds `(x, class_ids)`. The first result reads the second, so that XLA keeps both.

    It would otherwise be left with a plain reduction again.
    """
    ids = jnp.broadcast_to(class_ids(x, axis), x.shape)
    result, index = _fold(rule, (x, ids), (start, x.shape[axis] - 1), axis)
    return jnp.where(index < 0, 0, result), index


@functools.partial(jax.jit, static_argnums=1, inline=True)
def peak(x: Array, axis: int = -1) -> Parts:
    """The largest entry of each row, or NaN if it holds one, and the first index that reaches it.

    Not for differentiated code.
    """

    def larger(a: Parts, b: Parts) -> Parts:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.max(a[0], b[0]), lax.select(first, a[1], b[1])

    def plain(x: Array) -> Parts:
        largest = x.max(axis, keepdims=True)
        return largest, first_true(x >= largest, axis)

    def tuned(x: Array) -> Parts:
        if platforms.is_whole(x, axis):
            return _fold_with_ids(larger, x, -jnp.inf, axis)
        # With jax 0.10 and 0.11, a CPU's plain maximum drops NaN from 4,096 elements on.
        (largest, index), magnitude = plain(x), jnp.abs(x).sum(axis, keepdims=True)
        return jnp.where(jnp.isnan(magnitude), magnitude, largest), index

    return platforms.on_cpu(tuned, plain, x)


def row_max(x: Array, axis: int = -1) -> Array:
    """The largest entry of each row, or NaN if it holds one. Not for differentiated code."""
    return peak(x, axis)[0]


def row_min(x: Array, axis: int = -1) -> Array:
    """The smallest entry of each row, or NaN if it holds one. Not for differentiated code."""
    return -row_max(-x, axis)


def top_two(x: Array, axis: int = -1) -> Parts:
    """The two largest entries of each row, in one pass. Not for differentiated code."""

    def merge(a: Parts, b: Parts) -> Parts:
        return lax.max(a[0], b[0]), lax.max(lax.min(a[0], b[0]), lax.max(a[1], b[1]))

    return _fold_maxima(merge, (x, jnp.full_like(x, -jnp.inf)), axis)


def row_maxima(parts: Parts, axis: int) -> Parts:
    """The row maxima of several arrays of one shape, in one pass. Not for differentiated code."""
    return _fold_maxima(lambda a, b: tuple(map(lax.max, a, b)), parts, axis)


def _fold_maxima(rule: Rule, parts: Parts, axis: int) -> Parts:
    def by(fold: Any) -> Parts:
        return fold(rule, parts, (-jnp.inf,) * len(parts), axis)

    if not platforms.is_whole(parts[0], axis):
        return by(_fold_at_once)
    return platforms.on_cpu(lambda: by(_fold), lambda: by(_fold_at_once))


def first_true(flags: Array, axis: int = -1) -> Array:
    """The index of the first True in each row; the last index if there is none."""
    # Unlike argmax, a plain minimum joins a GPU's chain and is one all-reduce when sharded.
    ids = jnp.where(flags, class_ids(flags, axis), flags.shape[axis] - 1)
    return ids.min(axis, keepdims=True)


def entry_at(x: Array, index: Array, axis: int) -> Array:
    """Each row's entry at `index`. A CPU indexes; as a sum, it joins a GPU's chain."""

    def summed(x: Array) -> Array:
        return jnp.where(class_ids(x, axis) == index, x, 0).sum(axis, keepdims=True)

    if not platforms.is_whole(x, axis):
        return summed(x)
    return platforms.on_cpu(lambda x: jnp.take_along_axis(x, index, axis, mode="clip"), summed, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def centred(weights: Array, vector: Array, axis: int) -> Parts:
    """`vector` less its weighted mean, and the total weight, or 1 for a row that has none.

    Where one weight dwarfs the rest, the mean rounds to that class's entry. Its small difference
    from the mean is a confident choice's whole gradient, and is kept to full relative precision.
    Whatever `vector` holds at a weight of zero affects that entry alone.
    """
    for_cpu = functools.partial(_centred_in_one_pass, _fold, axis=axis)
    for_others = twice = functools.partial(_centred_twice, axis=axis)
    if not platforms.is_whole(weights, axis):
        for_cpu = twice
    if not platforms.is_fusable(weights, axis):
        for_others = functools.partial(_centred_in_one_pass, _fold_at_once, axis=axis)
    return _together(platforms.on_cpu(for_cpu, for_others, weights, vector))


@centred.defjvp
def _(axis: int, primals: Parts, tangents: Parts) -> tuple[Parts, Parts]:
    return jax.jvp(lambda w, v: _together(_centred_twice(w, v, axis)), primals, tangents)


def jacobian_product(slope: Array, vector: Array, axis: int, *, normalise: bool = False) -> Array:
    """`(diag(s) - s s^T / sum(s)) @ vector`, ignoring whatever `vector` holds where `s` is 0.

    With `normalise`, `s` is `slope / sum(slope)`.
    """
    deviation, total = centred(slope, vector, axis)
    product = slope * jnp.where(slope == 0, 0, deviation)
    return product * (1 / total) if normalise else product


def _centred_twice(weights: Array, vector: Array, axis: int) -> Parts:
    """The second mean is the rounding error of the first."""
    total = _nonzero(weights.sum(axis, keepdims=True))
    for _ in range(2):
        vector -= (weights * jnp.where(weights == 0, 0, vector)).sum(axis, keepdims=True) / total
    return vector, total


def _centred_in_one_pass(fold: Any, weights: Array, vector: Array, axis: int) -> Parts:
    """Sums `weights * (vector - origin)`, always moving the origin to the heavier side's."""

    def merge(a: Parts, b: Parts) -> Parts:
        (mass_a, origin_a, moment_a), (mass_b, origin_b, moment_b) = a, b
        keep_a, gap = mass_a > mass_b, origin_b - origin_a
        moved = lax.select(keep_a, mass_b, -mass_a) * gap
        return mass_a + mass_b, lax.select(keep_a, origin_a, origin_b), moment_a + moment_b + moved

    parts = weights, jnp.where(weights == 0, 0, vector), jnp.zeros_like(vector)
    total, origin, moment = fold(merge, parts, (0, 0, 0), axis)
    return (vector - origin) - moment / _nonzero(total), _nonzero(total)


def _nonzero(total: Array) -> Array:
    return jnp.where(total == 0, 1, total)


@jax.custom_batching.custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`jnp.any` that also reduces over vmapped axes, so control flow on it stays unbatched."""
    return jnp.any(flags)


@any_in_batch.def_vmap
def _(axis_size: int, in_batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False


def _fold(rule: Rule, parts: Parts, start: tuple[Any, ...], axis: int) -> Parts:
    """Folds each row as a tree, in the form that a CPU vectorises."""
    classes = parts[0].shape[axis]
    if classes <= _MAX_CLASSES_TO_SLICE:
        slices = (jnp.split(x, classes, axis) for x in parts)
        return functools.reduce(rule, zip(*slices, strict=True))
    if classes <= _MAX_CLASSES_AT_ONCE:
        return _fold_at_once(rule, parts, start, axis)
    groups, rest = divmod(classes, _GROUP_SIZE)
    # Neighbours share a group, except in a last axis with a remainder, where they do not vectorise.
    strided = axis == -1 and rest > 0
    sizes, within = ((_GROUP_SIZE, groups), axis - 1) if strided else ((groups, _GROUP_SIZE), axis)

    def grouped(x: Array) -> Array:
        x = lax.slice_in_dim(x, 0, classes - rest, axis=axis)
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[x.ndim + axis + 1 :])

    each = _fold_at_once(rule, tuple(map(grouped, parts)), start, within)
    each = tuple(x.squeeze(within) for x in each)
    if rest:
        tail = tuple(lax.slice_in_dim(x, classes - rest, classes, axis=axis) for x in parts)
        tail = _fold_at_once(rule, tail, start, axis)
        each = tuple(jnp.concatenate(pair, axis) for pair in zip(each, tail, strict=True))
    # Never by slices, which XLA would merge again for every entry that reads the result.
    return (_fold if groups > _MAX_CLASSES_TO_SLICE else _fold_at_once)(rule, each, start, axis)


def _fold_at_once(rule: Rule, parts: Parts, start: tuple[Any, ...], axis: int) -> Parts:
    """Folds each row in a single reduction. `start` holds the rule's neutral numbers."""
    initial = tuple(jnp.asarray(value, x.dtype) for value, x in zip(start, parts, strict=True))
    reduced = lax.reduce(parts, initial, rule, [parts[0].ndim + axis])
    return tuple(jnp.expand_dims(x, axis) for x in reduced)

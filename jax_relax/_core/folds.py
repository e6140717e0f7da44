"""Reduces several arrays along the class axis in one pass, with any associative rule.

This is the fast form on a CPU. There XLA hands a plain reduction to a library, which needs its
operand written to memory first and is called once for each row.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

# The compiler vectorises a fold across rows only while it can unroll it, so longer rows are folded
# in groups. That also keeps the rounding error of a sum small. All three sizes were measured.
_MAX_CLASSES_TO_SLICE = 2
_MAX_CLASSES_AT_ONCE = 16
_GROUP_SIZE = 8

Parts = tuple[Array, ...]
Rule = Callable[[Parts, Parts], Parts]


def fold(rule: Rule, parts: Parts, start: tuple[Any, ...], axis: int) -> Parts:
    """Folds each row as a tree, in the form that a CPU vectorises."""
    classes = parts[0].shape[axis]
    if classes <= _MAX_CLASSES_TO_SLICE:
        slices = (jnp.split(x, classes, axis) for x in parts)
        return functools.reduce(rule, zip(*slices, strict=True))
    if classes <= _MAX_CLASSES_AT_ONCE:
        return fold_at_once(rule, parts, start, axis)
    groups, rest = divmod(classes, _GROUP_SIZE)
    # Neighbours share a group, except in a last axis with a remainder, where they do not vectorise.
    strided = axis == -1 and rest > 0
    sizes, within = ((_GROUP_SIZE, groups), axis - 1) if strided else ((groups, _GROUP_SIZE), axis)

    def grouped(x: Array) -> Array:
        x = lax.slice_in_dim(x, 0, classes - rest, axis=axis)
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[x.ndim + axis + 1 :])

    each = fold_at_once(rule, tuple(map(grouped, parts)), start, within)
    each = tuple(x.squeeze(within) for x in each)
    if rest:
        tail = tuple(lax.slice_in_dim(x, classes - rest, classes, axis=axis) for x in parts)
        tail = fold_at_once(rule, tail, start, axis)
        each = tuple(jnp.concatenate(pair, axis) for pair in zip(each, tail, strict=True))
    # Never by slices, which XLA would merge again for every entry that reads the result.
    return (fold if groups > _MAX_CLASSES_TO_SLICE else fold_at_once)(rule, each, start, axis)


def fold_at_once(rule: Rule, parts: Parts, start: tuple[Any, ...], axis: int) -> Parts:
    """Folds each row in a single reduction. `start` holds the rule's neutral numbers."""
    initial = tuple(jnp.asarray(value, x.dtype) for value, x in zip(start, parts, strict=True))
    reduced = lax.reduce(parts, initial, rule, [parts[0].ndim + axis])
    return tuple(jnp.expand_dims(x, axis) for x in reduced)

"""Sums of `exp(-|s_i - s_j| / temperature) * v_j` over sorted scores, in linear time."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._order.points import Points

# Rounding grows with the length of a running sum, so those are taken in blocks, then over blocks.
_LONGEST_SCAN = 128
# A block whose items are summed pair by pair costs each this many exponentials on each side.
_PAIRED = 8

Sides = tuple[Array, Array]


def sums_on_each_side(points: Points, values: Array) -> Sides:
    """For each item, the sum over the items before it, and that over the items after it.

    `values` is `[C, ..., N]`. The derivatives take each sign from the order, so they are right at
    a tie too.
    """
    points.known_length()
    points = jax.tree.map(lambda x: x[None].astype(values.dtype), points)
    return rules.protected(_sums)(points, values)


def _tangent(sums: Sides, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Sides:
    """Stated by position. By way of the gaps, each item's gradient would be a small difference."""
    (before, after), (points, values), (d_points, d_values) = sums, args, tangents
    points = platforms.unshared(points)
    moved, cooling = d_points.positions * points.rate, d_points.rate / points.rate
    left, right = -before * points.gaps * cooling, -after * points.next.gap_from(points) * cooling
    earlier, later = _both_ways(
        points, d_values + values * moved + left, d_values - values * moved + right
    )
    return earlier + left - before * moved, later + right + after * moved


@jax.jit  # Traced once, for the value and for its tangent.
def _both_ways(points: Points, rightward: Array, leftward: Array) -> Sides:
    """Sums `rightward` over the items before each one, and `leftward` over those after it."""
    return platforms.on_cpu(_by_scanning, _by_pairs, points, rightward, leftward)


_sums = rules.with_tangent(lambda points, values: _both_ways(points, values, values), _tangent)


def _by_scanning(points: Points, rightward: Array, leftward: Array) -> Sides:
    """The least arithmetic. One scan serves both directions, since it is slow to compile."""
    gaps = jnp.stack([points.gaps, jnp.flip(points.next.gap_from(points), -1)])
    values = jnp.stack([rightward, jnp.flip(leftward, -1)])
    before, after = jnp.exp(-gaps) * _shifted(_running(gaps, values), 1)
    return before, jnp.flip(after, -1)


def _running(gaps: Array, values: Array) -> Array:
    """The recurrence `y[i] = exp(-gaps[i]) * y[i - 1] + values[i]`."""

    def step(total: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        total = entry[0] * total + entry[1]
        return total, total

    length = values.shape[-1]
    levels = max(1, math.ceil(math.log(length, _LONGEST_SCAN)))
    width = math.ceil(length ** (1 / levels))
    gaps = _blocked(gaps, width)
    decays, values = (jnp.moveaxis(x, -1, 0) for x in (jnp.exp(-gaps), _blocked(values, width)))
    with without_scan3():
        sums = lax.scan(step, jnp.zeros_like(decays[0] * values[0]), (decays, values))[1]
    sums = jnp.moveaxis(sums, 0, -1)
    if width < length:
        running = jnp.tri(width, dtype=gaps.dtype).T
        distances = jnp.tensordot(gaps, running, axes=1, precision="highest")
        carried = _shifted(_running(distances[..., -1], sums[..., -1]), 1)
        sums += jnp.exp(-distances) * carried[..., None]
    return _unblocked(sums, length)


def _by_pairs(points: Points, rightward: Array, leftward: Array) -> Sides:
    """The least memory traffic, and no loop. Sums pass between blocks at each one's last point."""
    length = points.known_length()
    if length <= _PAIRED:
        return _within_blocks(points, rightward, leftward)
    blocks = points.map(lambda x: _blocked(x, _PAIRED, "edge"))
    ends = blocks.map(lambda x: x[..., -1])
    blocks = blocks._replace(rate=points.rate[..., None])
    to_end = jnp.exp(-_as_columns(ends).gap_from(blocks))
    has_start = class_ids(blocks.positions, -2) > 0
    from_start = jnp.exp(-blocks.gap_from(_as_columns(ends.previous), has_start))

    rightward, leftward = _blocked(rightward, _PAIRED), _blocked(leftward, _PAIRED)
    own = (to_end * rightward).sum(axis=-1)
    of_next = _shifted((from_start * leftward).sum(axis=-1), -1)
    left, right = _by_pairs(ends, own, of_next)
    before, after = _within_blocks(blocks, rightward, leftward)
    before += from_start * _shifted(left + own, 1)[..., None]
    after += to_end * (right + of_next)[..., None]
    return _unblocked(before, length), _unblocked(after, length)


def _within_blocks(points: Points, rightward: Array, leftward: Array) -> Sides:
    own = _as_columns(points)
    others = own.map(jnp.matrix_transpose)
    offsets = class_ids(others.positions) - class_ids(own.positions, -2)
    before = jnp.exp(-own.gap_from(others, offsets < 0)) * rightward[..., None, :]
    after = jnp.exp(-others.gap_from(own, offsets > 0)) * leftward[..., None, :]
    return before.sum(axis=-1), after.sum(axis=-1)


def _as_columns(points: Points) -> Points:
    return jax.tree.map(lambda x: x[..., None], points)


def _blocked(x: Array, width: int, padding: str = "constant") -> Array:
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % width)], padding)
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def _unblocked(x: Array, length: int) -> Array:
    return lax.collapse(x, x.ndim - 2)[..., :length]


def _shifted(x: Array, by: int) -> Array:
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])

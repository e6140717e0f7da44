"""Sums of `exp(-|s_i - s_j| / temperature) * v_j` over sorted scores, in linear time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import platforms, rules
from jax_relax._core.jax_internals import without_scan3

# Across a gap of this many temperatures, the kernel is 0 even in float64.
REACH = 1000.0

# Rounding grows with the length of a running sum, so those are taken in blocks, then over blocks.
_LONGEST_BLOCK = 128


class Points(NamedTuple):
    """The items' scores as points, in ascending order along the last axis.

    Attributes:
        positions: Half the scores, which leaves the ends of the float range for the infinities.
        residues: What rounding took from each position when noise was added, or None.
        rate: `[..., 1]`, twice the inverse of the temperature.
    """

    positions: Array
    residues: Array | None
    rate: Array

    @property
    def steps(self) -> Array:
        """Each item's distance from the one before."""
        steps = self.positions - _previous(self.positions)
        if self.residues is not None:
            steps += self.residues - _previous(self.residues)
            steps -= lax.stop_gradient(jnp.minimum(steps, 0))
        return steps

    @property
    def gaps(self) -> Array:
        """The `steps` in temperatures, up to `REACH`."""
        steps = self.steps
        near = steps * self.rate < REACH
        return jnp.where(near, jnp.where(near, steps, 0) * self.rate, REACH)


def known_length(points: Points) -> int:
    """The number of items, which decides how the sums are split into blocks."""
    length = points.positions.shape[-1]
    if not isinstance(length, int):
        raise ValueError(
            f"A soft order needs a known number of items, got the symbolic size {length}. Pad to a "
            "fixed length, and mask the padding with where=."
        )
    return length


def sums_on_each_side(points: Points, values: Array) -> tuple[Array, Array]:
    """For each item, the sum over the items before it, and that over the items after it.

    `values` is `[C, ..., N]`. The derivatives take each sign from the order, so they are right at
    a tie too.
    """

    def both_ways(x: Array, sign: int) -> Array:
        return jnp.stack([x, sign * jnp.flip(x, -1)])

    known_length(points)
    residues = None if points.residues is None else both_ways(points.residues[None], -1)
    points = Points(both_ways(points.positions[None], -1), residues, points.rate[None, None])
    points = jax.tree.map(lambda x: x.astype(values.dtype), points)
    before, after = rules.protected(_sums_before)(points, both_ways(values, 1))
    return before, jnp.flip(after, -1)


def _tangent(sums: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    """Stated by position. By way of the gaps, each item's gradient would be a small difference."""
    (points, values), (d_points, d_values) = args, tangents
    gaps, moved = points.gaps, d_points.positions * points.rate
    cooled = -sums * gaps * (d_points.rate / points.rate)
    return _exclusive(gaps, d_values + values * moved + cooled) + cooled - sums * moved


_sums_before = rules.with_tangent(lambda points, values: _exclusive(points.gaps, values), _tangent)


def _exclusive(gaps: Array, values: Array) -> Array:
    return jnp.exp(-gaps) * _shifted(_inclusive(gaps, values), 1)


def _inclusive(gaps: Array, values: Array) -> Array:
    """The recurrence `y[i] = exp(-gaps[i]) * y[i - 1] + values[i]`."""
    length = values.shape[-1]
    levels = max(1, math.ceil(math.log(length, _LONGEST_BLOCK)))
    width = math.ceil(length ** (1 / levels))
    count = -(-length // width)

    def blocked(x: Array) -> Array:
        return _padded(x, 0, count * width - length).reshape(*x.shape[:-1], count, width)

    gaps = blocked(gaps)
    sums = platforms.on_cpu(_one_by_one, _by_doubling, gaps, blocked(values))
    if count > 1:
        running = jnp.tri(width, dtype=gaps.dtype).T
        distances = jnp.tensordot(gaps, running, axes=1, precision="highest")
        carried = _shifted(_inclusive(distances[..., -1], sums[..., -1]), 1)
        sums += jnp.exp(-distances) * carried[..., None]
    return sums.reshape(*sums.shape[:-2], count * width)[..., :length]


def _one_by_one(gaps: Array, values: Array) -> Array:
    """The recurrence within each block."""

    def step(total: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        total = entry[0] * total + entry[1]
        return total, total

    decays, values = jnp.moveaxis(jnp.exp(-gaps), -1, 0), jnp.moveaxis(values, -1, 0)
    with without_scan3():
        sums = lax.scan(step, jnp.zeros_like(decays[0] * values[0]), (decays, values))[1]
    return jnp.moveaxis(sums, 0, -1)


def _by_doubling(gaps: Array, values: Array) -> Array:
    """The same with more arithmetic and no loop, whose every trip would launch kernels."""
    for power in range(max(1, (values.shape[-1] - 1).bit_length())):
        values = lax.add(values, lax.mul(lax.exp(lax.neg(gaps)), _shifted(values, 2**power)))
        gaps = lax.add(gaps, _shifted(gaps, 2**power))
    return values


def _shifted(x: Array, by: int) -> Array:
    return _padded(x, by, -by)


def _padded(x: Array, before: int, after: int) -> Array:
    return lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * (x.ndim - 1) + [(before, after, 0)])


def _previous(x: Array) -> Array:
    return jnp.concatenate([x[..., :1], x[..., :-1]], axis=-1)

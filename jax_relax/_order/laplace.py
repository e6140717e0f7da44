"""Sums of `exp(-|s_i - s_j| / temperature) * v_j` over sorted scores, in linear time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import platforms, rules
from jax_relax._core.jax_internals import without_scan3

# Across a gap of this many temperatures, the kernel is 0 even in float64.
REACH = 1000.0

# Rounding grows with the length of a running sum, so those are taken in blocks, then over blocks.
_BLOCK = 32


class Line(NamedTuple):
    """Items as points on a line, in ascending order along the last axis.

    Attributes:
        positions: Half the scores, which leaves the ends of the float range for the infinities.
        residues: What rounding took from each position when noise was added, or None.
        rate: `[..., 1]`, twice the inverse of the temperature.
    """

    positions: Array
    residues: Array | None
    rate: Array

    @property
    def gaps(self) -> Array:
        """Each item's distance from the one before, in temperatures, up to `REACH`."""
        steps = self.positions - _previous(self.positions)
        if self.residues is not None:
            steps += self.residues - _previous(self.residues)
            steps -= lax.stop_gradient(jnp.minimum(steps, 0))
        near = steps * self.rate < REACH
        return jnp.where(near, jnp.where(near, steps, 0) * self.rate, REACH)


def sums_on_each_side(line: Line, values: Array) -> tuple[Array, Array]:
    """For each item, the sum over the items before it, and that over the items after it.

    `values` is `[C, ..., N]`. The derivatives take each sign from the order, so they are right at
    a tie too.
    """

    def both_ways(x: Array, sign: int) -> Array:
        return jnp.stack([x, sign * jnp.flip(x, -1)])

    residues = None if line.residues is None else both_ways(line.residues[None], -1)
    line = Line(both_ways(line.positions[None], -1), residues, line.rate[None, None])
    line = jax.tree.map(lambda x: x.astype(values.dtype), line)
    before, after = rules.protected(_sums_before)(line, both_ways(values, 1))
    return before, jnp.flip(after, -1)


def _tangent(sums: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    """Stated by position. By way of the gaps, each item's gradient would be a small difference."""
    (line, values), (d_line, d_values) = args, tangents
    gaps, moved = line.gaps, d_line.positions * line.rate
    cooled = -sums * gaps * (d_line.rate / line.rate)
    return _exclusive(gaps, d_values + values * moved + cooled) + cooled - sums * moved


_sums_before = rules.with_tangent(lambda line, values: _exclusive(line.gaps, values), _tangent)


def _exclusive(gaps: Array, values: Array) -> Array:
    return jnp.exp(-gaps) * _shifted(_inclusive(gaps, values), 1)


def _inclusive(gaps: Array, values: Array) -> Array:
    """The recurrence `y[i] = exp(-gaps[i]) * y[i - 1] + values[i]`."""
    length = values.shape[-1]
    width = min(length, _BLOCK)
    count = -(-length // width)

    def blocked(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * width - length)])
        return padded.reshape(*x.shape[:-1], count, width)

    distances, sums = platforms.on_cpu(_one_by_one, _by_doubling, blocked(gaps), blocked(values))
    if count > 1:
        carried = _shifted(_inclusive(distances[..., -1], sums[..., -1]), 1)
        sums += jnp.exp(-distances) * carried[..., None]
    return sums.reshape(*sums.shape[:-2], count * width)[..., :length]


def _one_by_one(gaps: Array, values: Array) -> tuple[Array, Array]:
    """The running sum of the gaps, and the recurrence, within each block."""

    def step(carry: tuple[Array, Array], entry: tuple[Array, Array]) -> tuple[Any, Any]:
        carry = carry[0] + entry[0], jnp.exp(-entry[0]) * carry[1] + entry[1]
        return carry, carry

    entries = jnp.moveaxis(gaps, -1, 0), jnp.moveaxis(values, -1, 0)
    start = jnp.zeros_like(entries[0][0]), jnp.zeros_like(entries[0][0] * entries[1][0])
    with without_scan3():
        distances, sums = lax.scan(step, start, entries)[1]
    return jnp.moveaxis(distances, 0, -1), jnp.moveaxis(sums, 0, -1)


def _by_doubling(gaps: Array, values: Array) -> tuple[Array, Array]:
    """The same with more arithmetic and no loop, whose every trip would launch kernels."""
    for power in range(max(1, (values.shape[-1] - 1).bit_length())):
        values += jnp.exp(-gaps) * _shifted(values, 2**power)
        gaps += _shifted(gaps, 2**power)
    return gaps, values


def _shifted(x: Array, by: int) -> Array:
    return jnp.pad(x[..., :-by], [(0, 0)] * (x.ndim - 1) + [(by, 0)])


def _previous(x: Array) -> Array:
    return jnp.concatenate([x[..., :1], x[..., :-1]], axis=-1)

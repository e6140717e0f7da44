"""Scores as points on a line, and the distances between them in temperatures."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Across a gap of this many temperatures, the kernel is 0 even in float64.
REACH = 1000.0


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

    def map(self, move: Callable[[Array], Array]) -> "Points":
        """The points, rearranged."""
        residues = None if self.residues is None else move(self.residues)
        return Points(move(self.positions), residues, self.rate)

    @property
    def previous(self) -> "Points":
        """The point before each one. The first stands for itself."""
        return self.map(lambda x: jnp.concatenate([x[..., :1], x[..., :-1]], axis=-1))

    @property
    def next(self) -> "Points":
        """The point after each one. The last stands for itself."""
        return self.map(lambda x: jnp.concatenate([x[..., 1:], x[..., -1:]], axis=-1))

    def distance_from(self, earlier: "Points") -> Array:
        """How far each point lies past one that comes before it."""
        distance = self.positions - earlier.positions
        if self.residues is not None and earlier.residues is not None:
            distance += self.residues - earlier.residues
            # Clipped, since a pair that is not counted can be `-inf` apart.
            distance -= lax.stop_gradient(jnp.clip(distance, jnp.finfo(distance.dtype).min, 0))
        return distance

    def gap_from(self, earlier: "Points", counted: Array | bool = True) -> Array:
        """The same in temperatures, up to `REACH`, which it also is where not `counted`."""
        distance = self.distance_from(earlier)
        near = counted & (distance * self.rate < REACH)
        return jnp.where(near, jnp.where(near, distance, 0) * self.rate, REACH)

    @property
    def gaps(self) -> Array:
        """Each point's gap from the one before."""
        return self.gap_from(self.previous)

    def known_length(self) -> int:
        """The number of points, which decides how their sums are split into blocks."""
        length = self.positions.shape[-1]
        if not isinstance(length, int):
            raise ValueError(
                f"A soft order needs a known number of items, got the symbolic size {length}. Pad "
                "to a fixed length, and mask the padding with where=."
            )
        return length

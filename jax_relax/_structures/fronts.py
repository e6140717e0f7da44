"""A matrix as the *fronts* of an alignment: sets of cells that can be computed at once."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.derivatives import rules


@dataclasses.dataclass(frozen=True)
class Fronts:
    """Front `t` holds the cell `(i, t - slant * i)` of each row `i` in a window.

    Attributes:
        rows: How many are not padding: an int, or a traced scalar.
        columns: Likewise.
        slant: 1 for the anti-diagonals, and 0 for the columns.
        band: With one, the window follows the line between the corners, and starts a row early
            so that moving it loses nothing. With None, it holds every row.
    """

    rows: Any
    columns: Any
    slant: int
    band: int | None

    @property
    def last(self) -> Any:
        """The front of the last cell."""
        return self.columns - 1 + self.slant * (self.rows - 1)

    @property
    def has_path(self) -> Any:
        """Whether there are cells, and enough fronts to pass through every row."""
        return (self.rows > 0) & (self.columns > 0) & (self.rows - 1 <= self.last)

    @property
    def corners(self) -> tuple[Any, Any]:
        """Where the first cell and the last lie in their windows."""
        return (0, self.rows - 1) if self.band is None else (self.band + 1, self.band + 1)

    def has_moved(self, count: int) -> Array | None:
        """For each front but the first, whether its window is a row below the one before."""
        return None if self.band is None else jnp.diff(self._on_line(count)) > 0

    def read(self, matrix: Array) -> Array:
        """`[fronts, window]`, with `-inf` outside the matrix, the lengths and the band."""
        i, j = self._indices(matrix.shape)
        keep = (i >= 0) & (i < self.rows) & (j >= 0) & (j < self.columns)
        if self.band is None:
            return jnp.where(keep, (_sheared(matrix) if self.slant else matrix).T, -jnp.inf)
        distance = jnp.abs(i * (self.columns - 1) - j * (self.rows - 1))
        keep &= distance <= self.band * (jnp.maximum(self.rows, self.columns) - 1)
        return jnp.where(keep, matrix.at[i, j].get(mode="clip"), -jnp.inf)

    def write(self, fronts: Array, shape: tuple[int, ...]) -> Array:
        """The transpose of `read`: a matrix with zeros in the cells that it leaves out."""
        matrix = rules.batched_like(jnp.zeros(shape, fronts.dtype), fronts)
        return jax.vjp(self.read, matrix)[1](fronts)[0]

    def without_dead_ends(self, fronts: Array, shape: tuple[int, ...]) -> Array:
        """With `-inf` at the cells that the moves cannot join to both corners.

        They would otherwise sway a fitted temperature.
        """
        if self.slant:
            return fronts
        i, j = self._indices(shape)
        return jnp.where((i <= j) & (self.rows - i <= self.columns - j), fronts, -jnp.inf)

    def _indices(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The row and the column at each place of `[fronts, window]`."""
        height, width = shape
        count = width + self.slant * (height - 1)
        i = jnp.arange(height, dtype=jnp.int32)[None]
        if self.band is not None:
            window = jnp.arange(-self.band - 1, self.band + 1, dtype=jnp.int32)
            i = self._on_line(count)[:, None] + window[None]
        return i, jnp.arange(count, dtype=jnp.int32)[:, None] - self.slant * i

    def _on_line(self, count: int) -> Array:
        """The row at which the line crosses each front, rounded down."""
        last = jnp.maximum(self.last, 1).astype(jnp.int32)
        # Unsigned, since the product can be twice the number of cells.
        rise = jnp.clip(self.rows - 1, 0, last).astype(jnp.uint32)
        fronts = jnp.minimum(jnp.arange(count, dtype=jnp.int32), last).astype(jnp.uint32)
        return (fronts * rise // last.astype(jnp.uint32)).astype(jnp.int32)


def _sheared(matrix: Array) -> Array:
    """Moves row `i` right by `i`, by reading padded rows one entry short. A gather is slower."""
    height, width = matrix.shape
    padded = jnp.pad(matrix, ((0, 0), (0, height)))
    return padded.ravel()[:-height].reshape(height, width + height - 1)

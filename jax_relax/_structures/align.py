"""The best monotone path through a matrix."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_count
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._structures import instances
from jax_relax._structures.best import Best
from jax_relax._structures.choose import Structure, choose
from jax_relax._structures.fronts import Fronts
from jax_relax._structures.sweep import sweep
from jax_relax._structures.temperature import as_one_row_each
from jax_relax._structures.totals import Totals, best_of, either

_SLANTS = {"dtw": 1, "monotonic": 0}


def align(
    scores: ArrayLike,
    *,
    moves: Literal["dtw", "monotonic"] = "dtw",
    lengths: tuple[ArrayLike, ArrayLike] | None = None,
    band: int | None = None,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Structure:
    """The best alignment of two sequences, with a gradient.

    An alignment is a path from the first cell to the last, and scores the sum of its cells.
    Soft-DTW is `-align(-costs, hard=False).score`. It takes `N * M` operations, or with a band,
    its width times `N + M`.

    A band of 1 or more always leaves a path.

    Cuturi and Blondel (2017), [Soft-DTW](https://arxiv.org/abs/1703.01541); Kim, Kim, Kong and
    Yoon (2020), [Glow-TTS](https://arxiv.org/abs/2005.11129).

    Args:
        scores: Float scores `[..., N, M]` for each pair, where higher is better.
        moves: `"dtw"` moves right, down or diagonally. `"monotonic"` moves right or diagonally,
            so each column has one row, and there must be no more rows than columns.
        lengths: A pair of integers `[...]`, for the rows and the columns. Cells beyond them are
            padding, may hold NaN, and get zeros. Two empty sequences score 0.
        band: Allows only cells within this distance of the line between the corners, measured
            along the shorter side. In a square that is `abs(i - j) <= band`. Static.
        method: As in `viterbi`.
        temperature: As in `one_hot`. One for each matrix is `[..., 1, 1]`.
        where: Broadcasts to the scores. False forbids a cell.
        hard: If False, return the marginals and the smooth maximum of the scores.
        key: For `"categorical"`.
        forward_mode: As in `one_hot`.

    Returns:
        A `Structure` whose `choice` is `[..., N, M]`, 1 along the path, and whose `score` is
        `[...]`. If there is no path, they are zeros and `-inf`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> x, y = jnp.array([0.0, 5.0]), jnp.array([0.0, 1.0, 5.0])
        >>> path, score = rx.align(-jnp.abs(x[:, None] - y[None]))
        >>> print(path, score)
        [[1. 1. 0.]
         [0. 0. 1.]] -1.0
    """
    scores = instances.check_scores("scores", scores, "N", "M")
    instances.check_method("align", method)
    options = Options.check(
        scores.shape, (-2, -1), method, temperature, where, hard, key, forward_mode
    )
    if moves not in tuple(_SLANTS):
        raise ValueError(f"moves must be 'dtw' or 'monotonic', got {moves!r}.")
    if moves == "monotonic" and lengths is None and scores.shape[-2] > scores.shape[-1]:
        raise ValueError(
            f"moves='monotonic' gives each column one row and skips no row, so scores of shape "
            f"{scores.shape} have no path. Put the longer sequence last: scores.swapaxes(-1, -2)."
        )
    checked = None if lengths is None else _check_lengths(lengths, scores.shape)
    band = None if band is None else _check_band(band, scores.shape)
    return _align(scores, options, checked, slant=_SLANTS[moves], band=band)


def _check_lengths(lengths: Any, shape: tuple[int, ...]) -> tuple[Array, ...]:
    # An array is refused, since that of a batch of two would read either way.
    if not isinstance(lengths, Sequence) or len(lengths) != 2:
        raise TypeError(f"lengths must be a tuple (row_lengths, column_lengths), got {lengths!r}.")
    return tuple(
        instances.check_lengths(f"lengths[{n}]", lengths[n], shape[:-2], shape[n - 2])
        for n in range(2)
    )


def _check_band(band: Any, shape: tuple[int, ...]) -> int | None:
    """None for a band that holds every cell."""
    band = check_count("band", band, limit=math.inf, least=0)
    return band if band < min(shape[-2:]) - 1 else None


def _program(best: Best, cells: Array, layout: Fronts) -> Array:
    def step(best: Best, before: tuple[Totals, ...], given: Any) -> tuple[Totals, ...]:
        front, has_moved = given
        # The last front at this one's rows, and each earlier front at the rows above them.
        level, above = before[0], [x.shifted() for x in before]
        if has_moved is not None:
            level = either(has_moved, level.shifted(-1), level)
            above = [either(has_moved, *pair) for pair in zip(before, above, strict=True)]
        return (best_of(best, *above[::-1], level).plus(front), level)[: len(before)]

    nothing, (first, last) = jnp.full_like(cells[0], -jnp.inf), layout.corners
    # A diagonal move skips an anti-diagonal, but no column.
    before = (nothing.at[first].set(cells[0, first]), nothing)[: 1 + layout.slant]
    inputs = cells[1:], layout.has_moved(len(cells))
    totals, *_ = sweep(best, step, tuple(map(Totals.of, before)), inputs, layout.last)
    total = jnp.where(layout.has_path, totals.value[last], -jnp.inf)
    return jnp.where((layout.rows == 0) & (layout.columns == 0), 0, total)


@compiled(instances.structure_spec, static=("slant", "band"), records=True)
def _align(
    scores: Array, options: Options, lengths: Any, *, slant: int, band: int | None
) -> Structure:
    # An anti-diagonal is stored by row, so the rows should be the shorter side.
    is_turned = slant == 1 and scores.shape[-2] > scores.shape[-1]

    def one(options: Options, matrix: Array, lengths: Any) -> Structure:
        matrix = instances.widened(matrix, matrix.dtype, options.where)
        if is_turned:
            matrix, lengths = matrix.T, lengths and lengths[::-1]
        rows, columns = lengths or matrix.shape
        layout = Fronts(rows, columns, slant, band)
        cells = layout.read(matrix)
        invalid = instances.is_invalid(cells, options)
        for length, size in zip(lengths or (), matrix.shape, strict=False):
            invalid |= instances.is_out_of_range(length, size)
        cells = layout.without_dead_ends(cells, matrix.shape)
        program = functools.partial(_program, layout=layout)
        as_rows = as_one_row_each if slant else lambda columns: [columns]
        path, score = choose(program, cells, options, invalid, as_rows, terms=len(cells))
        path = layout.write(path, matrix.shape)
        return Structure(path.T if is_turned else path, score)

    lengths = instances.per_instance(lengths, options)
    return instances.rounded(instances.each_instance(one, options, scores, lengths), scores.dtype)

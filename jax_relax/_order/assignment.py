"""The hard assignment, by shortest augmenting paths (Jonker and Volgenant 1987).

Every number is two floats. Otherwise a score of -1e9 that some row must take, as padding is, would
round away the differences between the rest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.two_floats import TwoFloats
from jax_relax._core.derivatives.rules import batched_like
from jax_relax._core.runtime.jax_internals import without_scan3

_NONE = -1


class Assignment(NamedTuple):
    """The best assignment, and a price for each column at which every row prefers its own."""

    chosen: Array  # `[N, M]`, boolean. A row that cannot be matched has no column.
    regrets: Array  # `[N, M]`: each score less its price, less the same for the row's own column.
    prices: Array  # `[M]`, and 0 for the columns left over.


class _Search(NamedTuple):
    """Dijkstra's search, from a new row to a free column."""

    distance: TwoFloats
    previous: Array  # For each column, the one whose row would move to it.
    reached: Array
    settled: Array
    nearest: Array  # Of the columns that are reached and not settled.


def best_assignment(scores: TwoFloats, allowed: Array) -> Assignment:
    """For finite scores `[N, M]`, of which only the allowed pairs count."""
    # So that sums of the largest floats stay finite, and the low parts of the smallest normal.
    is_huge = jnp.abs(scores.high).max() > 2.0**64
    scale = jnp.where(is_huge, 2.0**-24, 2.0**24).astype(scores.high.dtype)
    costs = TwoFloats(*(-scale * part for part in scores))
    height, width = allowed.shape

    def add_row(row: Array, state: tuple[Array, TwoFloats]) -> tuple[Array, TwoFloats]:
        owners, prices = state
        search = _search(costs, allowed, row, owners, prices)
        found = search.nearest != _NONE
        rise = search.distance.pick(search.nearest).minus(search.distance)
        prices = prices.plus(rise).where(search.settled & found, prices)
        return _augmented(owners, row, search), prices

    zeros = jnp.zeros(width, scale.dtype)
    start = jnp.full(width, _NONE, jnp.int32), TwoFloats(zeros, zeros)
    start = jax.tree.map(lambda x: batched_like(x, (scores, allowed)), start)
    with without_scan3():
        owners, prices = lax.fori_loop(jnp.int32(0), jnp.int32(height), add_row, start)

    chosen = owners[None] == jnp.arange(height, dtype=jnp.int32)[:, None]
    priced = costs.plus(TwoFloats(*(part[None] for part in prices)))
    own = TwoFloats(*(part.sum(axis=1, keepdims=True, where=chosen) for part in priced))
    return Assignment(chosen, own.minus(priced).high / scale, prices.high / scale)


def _search(
    costs: TwoFloats, allowed: Array, row: Array, owners: Array, prices: TwoFloats
) -> _Search:
    is_free = owners == _NONE

    def is_taken(search: _Search) -> Array:
        return (search.nearest != _NONE) & ~is_free[search.nearest]

    def settle_nearest(search: _Search) -> _Search:
        column, owner = search.nearest, owners[search.nearest]
        settled, priced = search.settled.at[column].set(True), costs.pick(owner).plus(prices)
        onwards = priced.plus(search.distance.pick(column).minus(priced.pick(column)))
        improves = allowed[owner] & ~settled & (~search.reached | onwards.is_below(search.distance))
        distance, reached = onwards.where(improves, search.distance), search.reached | improves
        previous = jnp.where(improves, column, search.previous)
        nearest = _nearest(distance, reached & ~settled, is_free)
        return _Search(distance, previous, reached, settled, nearest)

    distance, reached = costs.pick(row).plus(prices), allowed[row]
    previous, settled = jnp.full_like(owners, _NONE), jnp.zeros_like(is_free)
    start = _Search(distance, previous, reached, settled, _nearest(distance, reached, is_free))
    start = jax.tree.map(lambda x: batched_like(x, (owners, reached)), start)
    return lax.while_loop(is_taken, settle_nearest, start)


def _nearest(distance: TwoFloats, candidates: Array, is_free: Array) -> Array:
    """At a tie, a free column, which ends the search; and then the first."""
    for part in distance:
        candidates &= part == part.min(where=candidates, initial=jnp.inf)
    merit = jnp.where(candidates, jnp.where(is_free, 2, 1), 0)
    return jnp.where(candidates.any(), merit.argmax(), _NONE).astype(jnp.int32)


def _augmented(owners: Array, row: Array, search: _Search) -> Array:
    """Moves each row on the path found to the next column, and gives the first to the new row."""

    def move(state: tuple[Array, Array]) -> tuple[Array, Array]:
        owners, column = state
        previous = search.previous[column]
        return owners.at[column].set(jnp.where(previous == _NONE, row, owners[previous])), previous

    return lax.while_loop(lambda state: state[1] != _NONE, move, (owners, search.nearest))[0]

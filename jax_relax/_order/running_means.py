"""Products with the SoftSort matrix under softmax, which never form it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import is_inexact, result_dtype, working_dtype
from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives import rules
from jax_relax._order.laplace import sums_on_each_side
from jax_relax._order.ordering import Ordering
from jax_relax._order.points import REACH, Points
from jax_relax._selection.choice import Outcome
from jax_relax._selection.tables import read_rows

# Maps the points, the sorted values `[..., N, F]` and the live slots to numbers near those values.
Centre = Callable[[Points, Array, Array], Array]


def _cluster_centres(points: Points, values: Array, live: Array) -> Array:
    """The number nearest to 0 in the range of each cluster's values. Subtracting it enlarges none.

    A cluster is a run of items within reach of each other, so no mean draws on two of them.
    """

    def greatest(x: Array, cluster: Array) -> Array:
        return jax.ops.segment_max(x, cluster, len(x), indices_are_sorted=True)[cluster]

    clusters = jnp.cumsum((points.gaps >= REACH) & (class_ids(points.positions) > 0), axis=-1)
    both = jnp.where(live, jnp.concatenate([values, -values], axis=-1), -jnp.inf)
    ends = jnp.vectorize(greatest, signature="(n,f),(n)->(n,f)")(both, clusters)
    highest, negated_lowest = jnp.split(ends, 2, axis=-1)
    return _nearest_to_zero(-negated_lowest, highest)


def _score_centres(points: Points, values: Array, live: Array) -> Array:
    """The same when the values are the scores. Without noise, a cluster's ends give its range."""
    if points.residues is not None:
        return _cluster_centres(points, values, live)
    positions, starts = points.positions, points.gaps >= REACH
    firsts = jnp.where(starts, positions, positions[..., :1])
    lasts = jnp.where(jnp.roll(starts, -1, axis=-1), positions, positions[..., -1:])
    # Both directions in one running maximum, which is slow to compile.
    first, last = lax.cummax(jnp.stack([firsts, -jnp.flip(lasts, -1)]), positions.ndim)
    last = -jnp.flip(last, -1)
    return jnp.sign(values) * jnp.abs(_nearest_to_zero(2 * first, 2 * last))[..., None]


def sorted_centres(x: Array, ordering: Ordering) -> Array:
    """What each of the scores `[..., N]`, given in their hard order, shares with its cluster."""
    live = (ordering.slots < ordering.count)[..., None]
    return _score_centres(*lax.stop_gradient((ordering.points, x[..., None])), live)[..., 0]


def soft_sorted(x: Array, ordering: Ordering) -> Array:
    """The soft sort of the scores `[..., N]` themselves, given in their hard order."""
    soft = functools.partial(_soft, _score_centres)
    rule = rules.register(soft, forward_mode=ordering.options.forward_mode)
    return rule(x[..., None], ordering.points, ordering.outcome(ordering.slots))[..., 0]


def read_sorted(table: Array, ordering: Ordering) -> Array:
    """A table `[*batch, N, F]` in the order of each query, as `[*batch, *queries, N, F]`."""
    if jnp.iscomplexobj(table):
        return lax.complex(*(read_sorted(part, ordering) for part in (table.real, table.imag)))
    hard, forward_mode = ordering.options.hard, ordering.options.forward_mode
    outcome, points = ordering.outcome(ordering.slots), ordering.points
    index = jnp.where(outcome.exhausted | outcome.invalid, table.shape[-2], outcome.chosen)
    if hard and not is_inexact(table):
        return read_rows(table, index)

    soft = functools.partial(_soft, _cluster_centres)

    def surrogate(taken: Array, points: Points, outcome: Outcome) -> Array:
        values = rules.skip_cotangent(taken, forward_mode=forward_mode)
        return taken + (
            soft(values, points, outcome) - soft(values, lax.stop_gradient(points), outcome)
        )

    if hard:
        rule = rules.register_hard(_settled, surrogate, forward_mode=forward_mode)
    else:
        rule = rules.register(soft, forward_mode=forward_mode)
    taken = read_rows(table.astype(working_dtype(table.dtype, points.rate.dtype)), index)
    return rule(taken, points, outcome).astype(result_dtype(table))


def _soft(centre: Centre, taken: Array, points: Points, outcome: Outcome) -> Array:
    return outcome.poison(_means(points, taken, ~outcome.exhausted, centre))


def _settled(taken: Array, points: Points, outcome: Outcome) -> Array:
    return outcome.settle(taken)


def _means(points: Points, values: Array, live: Array, centre: Centre) -> Array:
    # A mean's gradient is a difference of two sums, which would lose what the values share.
    origin = centre(*lax.stop_gradient((points, values)), live).astype(values.dtype)
    # A power of 2, so that the sum of the largest floats stays finite.
    scale = 2.0 ** points.known_length().bit_length()
    mass = jnp.broadcast_to(live, (*values.shape[:-1], 1)).astype(values.dtype)
    parts = mass, jnp.where(live, values - origin, 0) / scale
    terms = jnp.concatenate([jnp.moveaxis(x, -1, 0) for x in parts])
    before, after = sums_on_each_side(points, terms)
    totals = terms + (before + after)
    means = jnp.moveaxis(totals[1:], 0, -1) / jnp.where(live, totals[0, ..., None], 1)
    return jnp.where(live, origin + scale * means, 0)


def _nearest_to_zero(lowest: Array, highest: Array) -> Array:
    nearest = jnp.clip(0, lowest, highest)
    return jnp.where(jnp.isfinite(nearest), nearest, 0)

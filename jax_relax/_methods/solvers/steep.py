"""Entmax above alpha 2, where no threshold can be held closely enough.

With `bend = alpha - 1`, a weight `p` has the margin `p ** bend / bend`, which soon underflows. So
a row is described by its floor, the lowest logit in the support, and by that class's weight `q`.
At a height `d` above the floor, the weight is `(q ** bend + bend * d) ** (1 / bend)`.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import any_in_batch, row_max, row_min, row_sum
from jax_relax._core.logits import Logits, pinned
from jax_relax._methods.solvers.search import Tally, Threshold, find_root, quotient
from jax_relax._methods.solvers.threshold import Solution


def solve(logits: Logits, pivot: Array, bend: Array) -> Solution:
    """A solution whose threshold holds the floor and `q`, for `weights` to read."""
    x, finite_pivot = pinned(logits.fixed, pivot)
    floor = _floor(logits, x, finite_pivot, bend)

    def lowest_weight(negated: Threshold) -> Array:
        return jnp.maximum(-negated.coarse, jnp.finfo(x.dtype).tiny)

    def measure(negated: Threshold) -> tuple[Tally, Array]:
        q = lowest_weight(negated)
        weights = _density(x, floor, q, bend, logits.temperature)
        slopes = jnp.where(weights > 0, (q / jnp.maximum(weights, q)) ** (bend - 1), 0)
        tally = Tally.of(weights, slopes, logits.k, logits.axis)
        return tally, quotient(tally.excess, tally.slope)

    # The search wants weights that fall as its variable rises, so that variable is `-q`.
    start = Threshold(-jnp.ones_like(floor), jnp.zeros_like(floor))
    found, surplus = find_root(measure, start, 2.0)
    return Solution(pivot, Threshold(floor, lowest_weight(found)), surplus)


def weights(logits: Logits, solution: Solution, bend: Array) -> Array:
    """The weights, capped at 1, that sum to `k`."""
    x = pinned(logits.fixed, solution.pivot)[0]
    return solution.trimmed(_density(x, *solution.threshold, bend, logits.temperature), logits.k)


def _density(x: Array, floor: Array, q: Array, bend: Array, temperature: Array) -> Array:
    rise = bend * (jnp.maximum(x - floor, 0) / temperature)
    above = jnp.exp(jnp.logaddexp(bend * jnp.log(q), jnp.log(rise)) / bend)
    return jnp.where(x > floor, above, jnp.where(x == floor, q, 0))


def _floor(logits: Logits, x: Array, pivot: Array, bend: Array) -> Array:
    """Bisects the logits between one known to be outside the support and one known to be in it."""
    axis = logits.axis

    def undecided(bounds: tuple[Array, Array]) -> Array:
        return (bounds[0] < x) & (x < bounds[1])

    def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        (outside, inside), open_ = bounds, undecided(bounds)
        low = row_min(jnp.where(open_, x, inside), axis)
        high = row_max(jnp.where(open_, x, low), axis)
        probe = jnp.clip(low / 2 + high / 2, low, high)
        rise = bend * (jnp.maximum(x - probe, 0) / logits.temperature)
        supported = row_sum(jnp.minimum(rise ** (1 / bend), 1), axis) < logits.k
        return jnp.where(supported, outside, probe), jnp.where(supported, probe, inside)

    # Under shard_map a carry must vary over every device axis that the loop's body does.
    zero = jnp.zeros_like(narrow((pivot, pivot))[0])
    bounds = zero - jnp.inf, zero + pivot
    _, inside = lax.while_loop(lambda bounds: any_in_batch(undecided(bounds)), narrow, bounds)
    return row_min(jnp.where(x >= inside, x, pivot), axis)

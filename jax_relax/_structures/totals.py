"""The running totals of the built-in recurrences, each held in two floats.

In one float, a fill such as -1e9 or just a long sum would round away the differences between
structures. No shift can prevent that: which totals matter is known only at the end.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.two_floats import exact_sum
from jax_relax._core.derivatives import rules
from jax_relax._structures.best import Best


class Totals(NamedTuple):
    """`high + low`. `high` is finite and constant, so `low` has the derivatives and any `-inf`."""

    high: Array
    low: Array

    @classmethod
    def of(cls, scores: Array) -> "Totals":
        high = _as_high(scores)
        return cls(high, scores - high)

    @property
    def value(self) -> Array:
        """Rounded to one float."""
        return self.high + self.low

    def plus(self, scores: Array) -> "Totals":
        other = Totals.of(scores)
        high, lost = exact_sum(self.high, other.high)
        return Totals(high, self.low + other.low + lost)

    def gaps_from(self, high: Array) -> Array:
        """Accurate for the totals near `high`, which are those that matter."""
        return (self.high - high) + self.low

    def map(self, rearrange: Callable[[Array], Array]) -> "Totals":
        return Totals(rearrange(self.high), rearrange(self.low))

    def padded(self, before: int, after: int, axis: int = -1) -> "Totals":
        """With impossible totals at each end of an axis. A negative count removes some."""
        widths = [(0, 0, 0)] * self.low.ndim
        widths[axis] = before, after, 0
        zero = jnp.zeros((), self.low.dtype)
        return Totals(lax.pad(self.high, zero, widths), lax.pad(self.low, zero - jnp.inf, widths))

    def shifted(self, by: int = 1, axis: int = -1) -> "Totals":
        """The total from `i - by` at each `i`."""
        return self.padded(by, -by, axis)


def best_along(best: Best, totals: Totals, axis: int = -1) -> Totals:
    """`best` over one axis."""
    high = _as_high(lax.stop_gradient(totals.value).max(axis))
    return Totals(high, best(totals.gaps_from(jnp.expand_dims(high, axis)), axis))


def best_of(best: Best, *candidates: Totals) -> Totals:
    """`best` entry by entry."""
    high = _as_high(functools.reduce(jnp.maximum, (lax.stop_gradient(x.value) for x in candidates)))
    # A gradient needs only these, which are half the size of the totals.
    gaps = [rules.saved(x.gaps_from(high)) for x in candidates]
    return Totals(high, best.of(*gaps))


def either(condition: Array, a: Totals, b: Totals) -> Totals:
    """`jnp.where` for totals."""
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)


def _as_high(x: Array) -> Array:
    x = lax.stop_gradient(x)
    return jnp.where(x > -jnp.inf, x, 0)

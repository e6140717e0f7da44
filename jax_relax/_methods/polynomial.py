"""Sparsemax and entmax-1.5, whose weights have a closed form once their support is known."""

import abc
import functools
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import row_min, row_sum, row_sums
from jax_relax._core.derivatives.rules import stand_in
from jax_relax._core.logits import Logits, pinned
from jax_relax._core.runtime import platforms
from jax_relax._methods.projection import Projection
from jax_relax._methods.solvers import threshold
from jax_relax._methods.solvers.search import Threshold
from jax_relax._methods.solvers.threshold import Solution

# Up to these lengths, comparing every pair of classes is less work than a search.
_MAX_CLASSES_TO_COMPARE = 16
_MAX_CLASSES_TO_COMPARE_IN_ONE_KERNEL = 32


class Polynomial(Projection):
    """A projection with weights `max(margin / power, 0) ** power`, for a power of 1 or 2.

    One number fixes a row's weights: its floor, the lowest logit in the support. Where a GPU holds
    a row in registers only that is kept, since deriving the rest again costs no traffic.
    """

    _power: ClassVar[int]

    @abc.abstractmethod
    def _density(self, margin: Array) -> tuple[Array, Array]:
        """The weights and their slopes."""

    def solve(self, logits: Logits) -> Solution:
        if logits.k > 1:
            return super().solve(logits)
        if _can_compare(logits, _MAX_CLASSES_TO_COMPARE):
            stored = self._solve_by_comparing
        elif logits.is_fusable:
            stored = functools.partial(threshold.solve_on_copy, curve=self._curve(logits))
        else:
            stored = super().solve
        if not logits.is_fusable:
            return stored(logits)
        return platforms.on_gpu(self._solve_for_floor, stored, logits)

    def prepare(self, logits: Logits, solved: Solution) -> Solution:
        def derived() -> Solution:
            if _can_compare(logits, _MAX_CLASSES_TO_COMPARE_IN_ONE_KERNEL):
                return self._solve_by_comparing(logits)
            return self._from_floor(logits, logits.pivot(), solved.threshold.coarse)

        if logits.k > 1 or not logits.is_fusable:
            return solved
        return platforms.on_gpu(derived, lambda: solved)

    def forward(self, logits: Logits, state: Solution) -> Array:
        if logits.k > 1:
            return super().forward(logits, state)
        weights = state.trimmed(self._density(self._margin(logits, state))[0], k=1)
        return logits.guard(weights, state.pivot)

    def _slopes(self, logits: Logits, state: Solution) -> Array:
        slopes = super()._slopes(logits, state)
        if logits.k > 1:
            return slopes
        # The same values, without squaring the margin only to take its root.
        margin = self._margin(lax.stop_gradient(logits), state)
        return stand_in(self._density(margin)[1], slopes)

    def _margin(self, logits: Logits, solution: Solution) -> Array:
        x = pinned(logits.fixed, solution.pivot)[0]
        margin = solution.threshold.margin(x) * (1 / logits.temperature)
        # A crowd just below the floor would each pick up the threshold's rounding error.
        return jnp.where(x >= solution.threshold.coarse, margin, 0)

    def _solve_by_comparing(self, logits: Logits) -> Solution:
        """A class is in the support if the others would weigh less than 1 with it as threshold."""
        axis, pivot = logits.axis, logits.pivot()
        x, finite_pivot = pinned(logits.fixed, pivot)
        candidates = jnp.where(x == -jnp.inf, finite_pivot, x)
        margins = jnp.expand_dims(x, axis - 1) - jnp.expand_dims(candidates, axis)
        weights = self._density(margins * jnp.expand_dims(1 / logits.temperature, axis))[0]
        supported = row_sum(weights, axis).squeeze(axis) < 1
        floor = row_min(jnp.where(supported, candidates, finite_pivot), axis)
        return self._from_floor(logits, pivot, floor)

    def _from_floor(self, logits: Logits, pivot: Array, floor: Array) -> Solution:
        """Solves `sum((d + t) ** power) = 1` for `t`, where `d` is the height above the floor."""
        x, unit = pinned(logits.fixed, pivot)[0], self._power * logits.temperature
        supported = x >= floor
        heights = jnp.where(supported, x - floor, 0) * (1 / unit)
        parts = supported.astype(x.dtype), heights, heights**self._power
        count, total, mass = row_sums(parts, logits.axis)
        missing = 1 - mass
        if self._power == 1:
            lift, surplus = missing / count, jnp.zeros_like(count)
        else:
            lift = missing / (total + jnp.sqrt(total**2 + count * missing))
            surplus = (count * lift**2 + 2 * total * lift) - missing
        return Solution(pivot, Threshold(floor, -lift * unit), surplus)

    def _solve_for_floor(self, logits: Logits) -> Solution:
        zero = jnp.zeros_like(logits.pivot() * logits.temperature)
        floor = zero
        if not _can_compare(logits, _MAX_CLASSES_TO_COMPARE_IN_ONE_KERNEL):
            floor = self._search_for_floor(logits)
        return Solution(jnp.zeros_like(logits.pivot()), Threshold(floor, zero), zero)

    def _search_for_floor(self, logits: Logits) -> Array:
        """Estimates the floor in one kernel. Only the rows in which it is in doubt need a loop."""
        logits = logits.unshared()
        curve, pivot, eps = self._curve(logits), logits.pivot(), jnp.finfo(logits.dtype).eps
        scores, estimate, step, slope = threshold.estimate(logits, curve, pivot)
        x, finite_pivot = pinned(logits.fixed, pivot)
        doubt = 2 * jnp.abs(step) + 2 * float(eps) * jnp.abs(estimate)
        floor = row_min(platforms.fused(jnp.where(scores > estimate - doubt, x, finite_pivot)))
        clear = (floor - finite_pivot) / logits.temperature > estimate + doubt
        # What it would cost to misplace the classes that lie within `doubt` of the threshold.
        at_stake = slope * doubt if self._power == 1 else logits.num_classes * doubt**2
        failed = ~clear & (at_stake > 32 * float(eps))
        # Infinity marks those rows, because a second result would split the kernel.
        floor = lax.optimization_barrier(jnp.where(failed, jnp.inf, floor))

        def slowly() -> Array:
            solution = threshold.refine(logits, curve, logits.pivot())
            x, finite_pivot = pinned(logits.fixed, solution.pivot)
            return row_min(jnp.where(solution.threshold.margin(x) > 0, x, finite_pivot))

        return threshold.with_fallback(floor == jnp.inf, floor, slowly)


def _can_compare(logits: Logits, max_classes: int) -> bool:
    """Comparing every pair would gather a row that is spread over several devices."""
    return logits.is_whole and logits.num_classes <= max_classes

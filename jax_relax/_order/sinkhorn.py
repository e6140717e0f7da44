"""Sinkhorn's scaling in the log domain, differentiated at its fixed point.

Scores are `[N, M]`, with `-inf` where masked and no more unmasked rows than columns. The rows of
zeros that would make them square are all alike, so one extra row with their total mass serves.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.jax_internals import without_scan3

_FIRST_SWEEPS = 8
# The Newton steps allowed at one temperature: before heating further, and before giving up.
_TRIAL_STEPS, _MAX_STEPS = 5, 300
_HEATING, _COOLING = 16.0, 2.0
# In temperatures. Newton steps cover this much without heating.
EASY_REACH = 30
# The error in a row's sum at which a temperature counts as solved, on the way to the one asked for.
_ROUGH_TOLERANCE = 0.03
# An error beyond this, once the steps have run out, is more than rounding.
_FAILED = 1e-4
# Times the largest error. Its inverse bounds a Newton step, so no line search is needed.
_DAMPING = 0.1


class Start(NamedTuple):
    """The scores less a number for each row and column, which changes nothing but the work."""

    scores: Array  # Finite wherever a pair is allowed.
    spare_row: Array  # The extra row of zeros, likewise.
    reach: Array  # How much further the rows may have to be shifted.


def sinkhorn(scores: Array, temperature: Array, start: Start) -> Array:
    """The matrix whose unmasked rows sum to 1, and whose columns sum to at most 1; else NaN."""
    allowed = scores > -jnp.inf
    rows, columns = allowed.any(axis=1), allowed.any(axis=0)
    spare = (columns.sum() - rows.sum()).astype(scores.dtype)
    mass = jnp.append(rows.astype(scores.dtype), spare)[:, None]
    allowed = jnp.concatenate([allowed, (columns & (spare > 0))[None]])
    shifted = jnp.where(allowed, jnp.concatenate([start.scores, start.spare_row[None]]), -jnp.inf)
    plan, error = _solve(*lax.stop_gradient((shifted, temperature, start.reach)), mass)
    plan = rules.protected(_at_fixed_point)(plan, jnp.pad(scores, [(0, 1), (0, 0)]), temperature)
    return plan[:-1] * (1 + nan_where(~(error <= _FAILED), plan.dtype))


class _State(NamedTuple):
    """The plan's logarithm holds all that is known. Near 0, floats are fine at any temperature."""

    log_plan: Array
    heat: Array  # The temperature that the plan is for.
    steps: Array  # Taken at that temperature.
    is_cooling: Array


def _solve(scores: Array, temperature: Array, reach: Array, mass: Array) -> tuple[Array, Array]:
    """Heats the problem until a few steps nearly solve it, then cools it by halves.

    Heat rounds small differences away, so a score of -1e9 that no row needs must not cause any.
    Returns the plan, and the largest error in a row's sum.
    """
    scores = _less_largest(_less_largest(scores, axis=1), axis=0)
    tolerance = float(jnp.finfo(scores.dtype).eps) ** 0.8

    def is_unfinished(state: _State) -> Array:
        is_off = (_error(state.log_plan, mass) > tolerance) & (state.steps < _MAX_STEPS)
        return is_off | (state.heat > temperature)

    def step(state: _State) -> _State:
        log_plan, heat, steps, is_cooling = state
        is_solved = (_error(log_plan, mass) <= _ROUGH_TOLERANCE) | (steps >= _MAX_STEPS)
        is_cooling |= is_solved
        heats = ~is_cooling & (steps >= _TRIAL_STEPS) & (heat * EASY_REACH < reach)
        cools = is_solved & (heat > temperature)
        heat = jnp.select([heats, cools], [heat * _HEATING, heat / _COOLING], heat)
        log_plan = jnp.select([heats, cools], [scores / heat, log_plan * _COOLING], log_plan)
        log_plan = _sweep(_newton(_sweep(log_plan, mass), mass), mass)
        return _State(log_plan, heat, jnp.where(heats | cools, 1, steps + 1), is_cooling)

    heat = rules.batched_like(temperature, scores)
    with without_scan3():
        log_plan = lax.fori_loop(0, _FIRST_SWEEPS, lambda _, x: _sweep(x, mass), scores / heat)
    start = _State(log_plan, heat, jnp.zeros_like(heat, int), jnp.zeros_like(heat, bool))
    log_plan = lax.while_loop(is_unfinished, step, start).log_plan
    return mass * jnp.exp(_normalised(log_plan, axis=1)), _error(log_plan, mass)


def _sweep(log_plan: Array, mass: Array) -> Array:
    return _normalised(_normalised(log_plan, axis=1) + jnp.log(jnp.maximum(mass, 1)), axis=0)


def _newton(log_plan: Array, mass: Array) -> Array:
    """A damped step for the rows. Sweeps alone crawl once the plan is near a permutation."""
    plan = jnp.exp(log_plan)
    missing = mass - plan.sum(axis=1, keepdims=True)
    shifts = _row_shifts(plan, missing, damping=_DAMPING * jnp.abs(missing).max())
    return _normalised(log_plan + shifts, axis=0)


def _error(log_plan: Array, mass: Array) -> Array:
    return jnp.abs(jnp.exp(log_plan).sum(axis=1, keepdims=True) - mass)[:-1].max()


def _less_largest(x: Array, axis: int) -> Array:
    largest = x.max(axis, keepdims=True)
    return x - jnp.where(largest > -jnp.inf, largest, 0)


def _normalised(x: Array, axis: int) -> Array:
    x = _less_largest(x, axis)
    return x - jnp.log(jnp.maximum(jnp.exp(x).sum(axis, keepdims=True), 1))


def _column_shares(plan: Array) -> Array:
    totals = plan.sum(axis=0, keepdims=True)
    return plan / jnp.where(totals > 1e-6, totals, 1)


def _row_shifts(plan: Array, change: Array, damping: Any = 0) -> Array:
    """What to add to each row's logarithm to change its sum so, while the columns keep theirs.

    The matrix is the Laplacian of the graph in which rows are joined by the columns they share.
    """
    identity, limits = jnp.eye(len(plan), dtype=plan.dtype), jnp.finfo(plan.dtype)
    edges = jnp.matmul(plan, _column_shares(plan).T, precision="highest") * (1 - identity)
    # A little more than the degree, since shifting every row alike changes nothing.
    diagonal = edges.sum(axis=1, keepdims=True) * (1 + 8 * float(limits.eps)) + (damping + 1e-12)
    scale = lax.stop_gradient(1 / diagonal)
    return jnp.linalg.solve(scale * (diagonal * identity - edges), scale * change)


def _tangent(plan: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    """The change of the scores, less the shifts of rows and columns that keep every sum."""
    temperature, (_, d_scores, d_temperature) = args[2], tangents
    # The logarithm of the plan is the scaled scores, up to such shifts.
    support, shares = plan > 1e-30, _column_shares(plan)
    d_logs = (d_scores - jnp.log(jnp.where(support, plan, 1)) * d_temperature) / temperature

    def keeping_columns(d_logs: Array) -> Array:
        return plan * (d_logs - (shares * d_logs).sum(axis=0, keepdims=True))

    d_logs = jnp.where(support, d_logs, 0)
    drift = keeping_columns(d_logs).sum(axis=1, keepdims=True)
    return jnp.where(support, keeping_columns(d_logs - _row_shifts(plan, drift)), 0)


_at_fixed_point = rules.with_tangent(lambda plan, *args: rules.batched_like(plan, args), _tangent)

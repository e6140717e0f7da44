"""Sinkhorn's scaling in the log domain, differentiated at its fixed point.

Scores are `[N, M]`, with `-inf` where masked and no more unmasked rows than columns. The rows of
zeros that would make them square are all alike, so one extra row with their total mass serves.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.jax_internals import without_scan3

_MAX_STEPS = 300
_SWEEPS_PER_TRIAL = 8
_HEATING, _COOLING = 8.0, 2.0
# The error in a row's sum at which a temperature counts as solved, on the way to the one asked for.
_ROUGH_TOLERANCE = 0.03
# Times the largest error. Its inverse bounds a Newton step, so no line search is needed.
_DAMPING = 0.1


def sinkhorn(scores: Array, temperature: Array) -> Array:
    """The matrix whose unmasked rows sum to 1, and whose columns sum to at most 1."""
    rows, columns = (scores > -jnp.inf).any(axis=1), (scores > -jnp.inf).any(axis=0)
    spare = (columns.sum() - rows.sum()).astype(scores.dtype)
    mass = jnp.append(rows.astype(scores.dtype), spare)[:, None]
    padding = jnp.where(columns & (spare > 0), jnp.zeros_like(scores[0]), -jnp.inf)
    scores = jnp.concatenate([scores, padding[None]])
    plan = _solve(*lax.stop_gradient((scores, temperature)), mass)
    return rules.protected(_at_fixed_point)(plan, scores, temperature)[:-1]


def _solve(scores: Array, temperature: Array, mass: Array) -> Array:
    """Heats the problem until a few sweeps nearly solve it, then cools it by steps.

    The logarithm of the plan is the whole state. Its large entries are near 0, where floats are
    fine enough for any temperature.
    """
    scores = _less_largest(_less_largest(scores, axis=1), axis=0)
    spread = -jnp.where(scores > -jnp.inf, scores, 0).min()
    tolerance = float(jnp.finfo(scores.dtype).eps) ** 0.8

    def trial(heat: Array) -> tuple[Array, Array]:
        with without_scan3():
            return lax.fori_loop(
                0, _SWEEPS_PER_TRIAL, lambda _, x: _sweep(x, mass), scores / heat
            ), heat

    def is_too_cold(state: tuple[Array, Array]) -> Array:
        return (_error(state[0], mass) > _ROUGH_TOLERANCE) & (state[1] < spread)

    def is_unfinished(state: tuple[Array, ...]) -> Array:
        log_plan, heat, steps = state
        return (heat > temperature) | ((_error(log_plan, mass) > tolerance) & (steps < _MAX_STEPS))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        log_plan, heat, steps = state
        is_solved = (_error(log_plan, mass) <= _ROUGH_TOLERANCE) | (steps >= _MAX_STEPS)
        factor = jnp.where(is_solved & (heat > temperature), _COOLING, jnp.ones_like(heat))
        log_plan = _newton(_sweep(log_plan * factor, mass), mass)
        return _sweep(log_plan, mass), heat / factor, jnp.where(factor > 1, 0, steps + 1)

    first = trial(rules.batched_like(temperature, scores))
    log_plan, heat = lax.while_loop(is_too_cold, lambda state: trial(state[1] * _HEATING), first)
    log_plan = lax.while_loop(is_unfinished, step, (log_plan, heat, jnp.zeros_like(heat, int)))[0]
    return mass * jnp.exp(_normalised(log_plan, axis=1))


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

"""A solver's gradient from the way its solution moves as the scores shift against the cotangent."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._order.solver_calls import Solver, offset_of, solve_shifted

_GROWTH, _MAX_SHIFTS = 4.0, 24
# The search ends once longer shifts could add no more than this share to the gradient's effect.
_NEGLIGIBLE = 0.05
# In typical spreads. A wider gap between neighbouring scores sets padding apart.
_PADDING_GAP = 100.0
# A lone gap has none to be compared with, and must be this wide.
_LONE_PADDING_GAP = 1e3
# How much is dropped of the part of a move that only draws its scores together.
_SHRINKING_DROPPED = 0.95


@jax.custom_vjp
def blackbox(solver: Solver, scores: Array, noise: Array | None, step: Array) -> Array:
    """The solution at `scores + noise`. The first shift is `step` times their spread."""
    return solver(scores) if noise is None else solve_shifted(solver, scores, noise)


def _forward(*args: Any) -> tuple[Array, Any]:
    solution = blackbox(*args)
    return solution, (*args, solution)


def _backward(residuals: Any, cotangent: Array) -> tuple[None, Array, Array | None, None]:
    solver, scores, noise, step, solution = lax.stop_gradient(residuals)
    base = jnp.zeros_like(scores) if noise is None else noise
    centred = (scores - offset_of(scores)) + base
    spread, padding_gap = _spread(centred)

    cotangent = jnp.where(jnp.isfinite(scores), cotangent, 0)
    usable = jnp.where(jnp.isfinite(cotangent), cotangent, 0)
    is_padding = centred < centred.min(where=solution != 0, initial=0) - padding_gap
    pull = jnp.abs(usable).max(where=~is_padding, initial=0)
    pull = jnp.where(pull > 0, pull, jnp.abs(usable).max(initial=0))
    direction = lax.stop_gradient(jnp.clip(usable / jnp.where(pull > 0, pull, 1), -1, 1))

    moves = _weighted_moves(solver, scores, base, solution, direction, step * spread)
    gradient = moves * pull + nan_where(~jnp.isfinite(cotangent).all(), moves.dtype)
    return None, gradient, None if noise is None else gradient, None


blackbox.defvjp(_forward, _backward)


def _spread(scores: Array) -> tuple[Array, Array]:
    """The range of the finite scores without the gaps to any padding, and the least such gap.

    Equal scores have no unit of their own, and count as 1 apart.
    """
    ordered = jnp.sort(scores)
    finite = jnp.isfinite(ordered)
    gaps = jnp.where(finite[1:] & finite[:-1], jnp.diff(jnp.where(finite, ordered, 0)), 0)
    gaps, count = jnp.append(gaps, jnp.zeros(1, gaps.dtype)), jnp.sum(gaps > 0)
    median = jnp.sort(gaps, descending=True)[count // 2]
    typical = count.astype(gaps.dtype) * median
    padding_gap = jnp.where(count > 1, _PADDING_GAP * typical, _LONE_PADDING_GAP)
    spread = gaps.sum(where=gaps <= padding_gap)
    return jnp.where(spread > 0, spread, 1), padding_gap


class _Search(NamedTuple):
    length: Array  # Of the next shift.
    solution: Array  # At the last one.
    moves: Array


def _weighted_moves(
    solver: Solver, scores: Array, base: Array, solution: Array, direction: Array, first: Array
) -> Array:
    """The sum of the solution's changes under a growing shift, each over the shift that made it.

    Stopping at the first change would only ever swap the two best solutions.
    """
    size = jnp.abs(scores).max(where=jnp.isfinite(scores), initial=0)
    limit = jnp.minimum(first * _GROWTH**_MAX_SHIFTS, jnp.finfo(scores.dtype).max / 16)
    last = jnp.minimum(1024 * jnp.maximum(size, 16 * first), limit)
    best = solver(scores + (base - last * direction))

    def is_unfinished(search: _Search) -> Array:
        left_to_gain = jnp.sum(direction * (search.solution - best))
        gained = jnp.maximum(jnp.sum(direction * search.moves), 0)
        matters = left_to_gain > _NEGLIGIBLE * gained * search.length
        return matters & (search.length > 0) & (search.length < last * _GROWTH)

    def shift_further(search: _Search) -> _Search:
        shifted = solve_shifted(solver, scores, base - search.length * direction)
        move = _without_shrinking(search.solution - shifted, scores)
        return _Search(search.length * _GROWTH, shifted, search.moves + move / search.length)

    start = first, solution, jnp.zeros_like(scores)
    search = _Search(*(rules.batched_like(x, (best, solution)) for x in start))
    # Outside a transformation, `lax.while_loop` would compile at each call.
    while not isinstance(goes_on := is_unfinished(search), jax.core.Tracer):
        if not goes_on:
            return search.moves
        search = shift_further(search)
    return lax.while_loop(is_unfinished, shift_further, search).moves


def _without_shrinking(move: Array, scores: Array) -> Array:
    """A move of the same size and signs that mostly leaves the spread of its scores alone.

    Every move lowers a better-scoring solution and raises a worse one. Followed as they are, they
    draw all the scores to one value, where the solution is noise. Sahoo et al. (2023) project that
    part away. A swap of two entries has no other part, and comes back as it is.
    """
    moved = (move != 0) & jnp.isfinite(scores)
    gaps = jnp.where(moved, scores - offset_of(jnp.where(moved, scores, -jnp.inf)), 0)
    gaps = _unit(gaps)
    mean = gaps.sum() / jnp.maximum(moved.sum(), 1).astype(gaps.dtype)
    outwards = _unit(jnp.where(moved, gaps - mean, 0))
    turned = move - _SHRINKING_DROPPED * jnp.sum(move * outwards) * outwards
    return _unit(jnp.where(moved & (turned * move > 0), turned, 0)) * jnp.linalg.norm(move)


def _unit(x: Array) -> Array:
    """`x` over its norm, or zeros. It is scaled first, so that its squares stay in range."""
    x = jnp.ldexp(x, -jnp.frexp(jnp.abs(x).max(initial=0))[1][None])
    return x / jnp.maximum(jnp.linalg.norm(x), 0.25)

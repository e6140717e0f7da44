"""A user's solver as the derivative rules call it: on one vector of scores, and shifted."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_relax._core.arguments import checks
from jax_relax._core.arithmetic.reductions import any_in_batch
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.jax_internals import without_closure
from jax_relax._selection.tables import PyTree

Solver = Callable[[Array], Array]

# The share of a shift that the scores' rounding may take before their offset is reduced.
_ROUNDING_ALLOWED = 1e-3
# In shifts. This much of an offset stays, so that the scores keep their sign.
_OFFSET_KEPT = 16


def flattened(tree: PyTree, dtype: Any) -> Array:
    """Every entry of every leaf, in one vector."""
    return jnp.concatenate([leaf.astype(dtype).ravel() for leaf in jax.tree.leaves(tree)])


def unflattened(vector: Array, like: PyTree) -> PyTree:
    """The reverse of `flattened`, but for the dtypes."""
    leaves, structure = jax.tree.flatten(like)
    parts = lax.split(vector, [math.prod(leaf.shape) for leaf in leaves])
    return jax.tree.unflatten(
        structure, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    )


def on_vectors(
    solve: Callable[..., PyTree], scores: PyTree, vector: Array, args: tuple[Any, ...]
) -> Solver:
    """`solve` for these arguments, as a pytree that a derivative rule can take."""

    def solver(vector: Array) -> Array:
        solution = _check_solution(solve(unflattened(vector, scores), *args), scores)
        return rules.batched_like(flattened(solution, vector.dtype), vector)

    closed = without_closure(solver, vector)[0]
    closed = jax.tree.map(lambda x: _undifferentiated(x) if checks.is_inexact(x) else x, closed)
    return lax.stop_gradient(closed)


def _check_solution(solution: PyTree, scores: PyTree) -> PyTree:
    def check(like: Array, leaf: Any) -> Array:
        leaf = checks.check_real("The result of solve", leaf)
        if leaf.shape != like.shape:
            raise ValueError(
                f"solve must return an array of the scores' shape {like.shape}, such as 1 for "
                f"each chosen entry and 0 for the rest; got shape {leaf.shape}."
            )
        return leaf

    expected, given = jax.tree.structure(scores), jax.tree.structure(solution)
    if given != expected and not isinstance(scores, Array):  # type: ignore[operator]
        raise ValueError(f"solve must return the scores' structure, {expected}; got {given}.")
    return jax.tree.map(check, scores, solution)


@jax.custom_jvp
def _undifferentiated(x: Array) -> Array:
    return x


def _refuse_tangent(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(
            f"through_solver gives a gradient to the scores alone, but an array of shape "
            f"{jnp.shape(primals[0])} that solve takes as an extra argument, or closes over, is "
            "being differentiated. Put it among the scores, which may be a pytree; or, if it "
            "needs no gradient, apply jax.lax.stop_gradient to it outside solve."
        )
    return primals[0], tangents[0]


_undifferentiated.defjvp(_refuse_tangent, symbolic_zeros=True)


def offset_of(scores: Array) -> Array:
    """The largest finite score, or 0."""
    largest = scores.max(where=jnp.isfinite(scores), initial=-jnp.inf)
    return jnp.where(largest > -jnp.inf, largest, 0)


def solve_shifted(solver: Solver, scores: Array, shift: Array) -> Array:
    """`solver(scores + shift)`, even where the scores' offset would round the shift away.

    An offset may change the solution, as when a longer path collects it more often. So the solution
    at a smaller one is only a candidate, and the better of the two stands.
    """
    plain, offset = solver(scores + shift), offset_of(scores)
    rounding = float(jnp.finfo(scores.dtype).eps) * jnp.abs(offset)
    size = jnp.abs(shift).max(initial=0)
    is_coarse = rounding > _ROUNDING_ALLOWED * size

    def better_of_two() -> Array:
        centred = (scores - offset) + shift
        candidate = solver(centred + _OFFSET_KEPT * size * jnp.sign(offset))
        change = candidate - plain
        counted = jnp.where((change != 0) & jnp.isfinite(centred), centred, 0)
        advantage = jnp.sum(change * counted) + offset * change.sum()
        return jnp.where(is_coarse & (advantage > 0), candidate, plain)

    if not isinstance(is_coarse, jax.core.Tracer):
        return better_of_two() if is_coarse else plain  # `lax.cond` would compile at each call.
    return lax.cond(any_in_batch(is_coarse), better_of_two, lambda: plain)

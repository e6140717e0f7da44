"""The hard assignment, by optax's Hungarian algorithm."""

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jax_relax._core.jax_internals import without_scan3, without_vma_check
from jax_relax._core.reductions import any_in_batch
from jax_relax._core.rules import batched_like


def best_assignment(scores: Array) -> tuple[Array, Array]:
    """The 0/1 matrix that gives every unmasked row a column, and whether there is one.

    `scores` is `[N, M]` with `N <= M`, and `-inf` for the forbidden pairs.
    """
    allowed = scores > -jnp.inf
    rows = allowed.any(axis=1, keepdims=True)
    # More than any change among the allowed pairs can save. A masked row takes any column left.
    penalty = 2 * len(scores) * jnp.where(allowed, jnp.abs(scores), 0).max() + 1
    columns = _hungarian(jnp.where(allowed, -scores, jnp.where(rows, penalty, 0)))
    chosen = rows & (columns[:, None] == jnp.arange(scores.shape[1], dtype=columns.dtype)[None])
    return chosen.astype(scores.dtype), ~jnp.any(chosen & ~allowed)


def is_feasible(allowed: Array) -> Array:
    """Whether every unmasked row can have a column of its own. Padding alone needs no search."""
    rectangle = allowed.any(axis=1, keepdims=True) & allowed.any(axis=0, keepdims=True)
    is_rectangle = jnp.all(allowed == rectangle)
    return lax.cond(
        any_in_batch(~is_rectangle),
        lambda: best_assignment(jnp.where(allowed, 0.0, -jnp.inf))[1],
        lambda: is_rectangle,
    )


@jax.custom_batching.custom_vmap
def _hungarian(costs: Array) -> Array:
    """The column of each row of `[..., N, M]`.

    The loops of optax 0.2.9 fail the type check of `shard_map`, so they are traced without it.
    `vmap` would trace them again with it, hence the rule.
    """

    def columns_of(costs: Array) -> Array:
        rows, columns = optax.assignment.hungarian_algorithm(costs.astype(float))
        return columns[jnp.argsort(rows)]

    with without_vma_check(), without_scan3(), jax.numpy_dtype_promotion("standard"):
        columns = jnp.vectorize(columns_of, signature="(n,m)->(n)")(costs)
    return batched_like(columns, costs)


_hungarian.def_vmap(lambda size, is_batched, costs: (_hungarian(costs), True))

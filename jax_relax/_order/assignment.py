"""The hard assignment, by optax's Hungarian algorithm."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.jax_internals import without_scan3, without_vma_check
from jax_relax._core.reductions import any_in_batch
from jax_relax._core.rules import batched_like

# Up to this range of scores, in temperatures, Sinkhorn needs no better bound than the range.
_MILD_RANGE = 500


def best_assignment(scores: Array) -> Array:
    """The 0/1 matrix that gives every unmasked row a column, by a forbidden pair only if it must.

    `scores` is `[N, M]` with `N <= M`, and `-inf` for the forbidden pairs.
    """
    allowed = scores > -jnp.inf
    rows = allowed.any(axis=1, keepdims=True)
    # More than any change among the allowed pairs can save. A masked row takes any column left.
    penalty = 2 * len(scores) * jnp.where(allowed, jnp.abs(scores), 0).max() + 1
    columns = _hungarian(jnp.where(allowed, -scores, jnp.where(rows, penalty, 0)))
    chosen = rows & (columns[:, None] == jnp.arange(scores.shape[1], dtype=columns.dtype)[None])
    return chosen.astype(scores.dtype)


def shortfall(scores: Array, assignment: Array) -> Array:
    """What the rows lose against each taking its best column; infinite if a pair is forbidden."""
    chosen = assignment > 0
    best = jnp.where(chosen, scores.max(axis=1, keepdims=True), 0)
    return jnp.sum(best - jnp.where(chosen, scores, 0))


def shortfall_or_range(scores: Array, temperature: Array) -> Array:
    """The best assignment's shortfall. Mild scores with no forbidden pair skip the search."""
    allowed = scores > -jnp.inf
    rectangle = allowed.any(axis=1, keepdims=True) & allowed.any(axis=0, keepdims=True)
    extent = 2 * jnp.where(allowed, jnp.abs(scores), 0).max()
    is_mild = jnp.all(allowed == rectangle) & (extent <= _MILD_RANGE * temperature)
    return lax.cond(
        any_in_batch(~is_mild),
        lambda: jnp.where(is_mild, extent, shortfall(scores, best_assignment(scores))),
        lambda: batched_like(extent, is_mild),
    )


@jax.custom_batching.custom_vmap
def _hungarian(costs: Array) -> Array:
    """The column of each row of `[..., N, M]`.

    The loops of optax 0.2.9 fail the type check of `shard_map`, so they are traced without it.
    `vmap` would trace them again with it, hence the rule.
    """
    import optax  # Here, so that everything else runs with JAX alone.

    def columns_of(costs: Array) -> Array:
        rows, columns = optax.assignment.hungarian_algorithm(costs.astype(float))
        return columns[jnp.argsort(rows)]

    with without_vma_check(), without_scan3(), jax.numpy_dtype_promotion("standard"):
        columns = jnp.vectorize(columns_of, signature="(n,m)->(n)")(costs)
    return batched_like(columns, costs)


_hungarian.def_vmap(lambda size, is_batched, costs: (_hungarian(costs), True))

"""The best one-to-one assignment of rows to columns."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.checks import check_real, is_positive, result_dtype
from jax_relax._core.compiled import compiled
from jax_relax._core.logits import nan_where
from jax_relax._methods.names import check_softmax
from jax_relax._methods.protocol import Method
from jax_relax._order.assignment import best_assignment, shortfall, shortfall_or_range
from jax_relax._order.sinkhorn import sinkhorn
from jax_relax._selection.options import Options, logits_spec

# Applied to the scores and the temperature, so that sums of the largest floats stay finite.
_SHRINK = 2.0**-24


def match(
    scores: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The one-to-one assignment of rows to columns with the highest total score, with a gradient.

    The relaxation is Sinkhorn's scaling of `exp(scores / temperature)`: the matrix `P` whose rows
    and columns sum to 1, and whose logarithm differs from the scaled scores by a number per row
    and per column. Rectangular scores are padded to a square with zeros, so the shorter side sums
    to 1 and the longer to at most 1. It takes O(N ** 3) time.

    Mena, Belanger, Linderman and Snoek (2018),
    [Learning Latent Permutations with Gumbel-Sinkhorn Networks](https://arxiv.org/abs/1802.08665).

    Args:
        scores: `[..., N, M]`; for costs, negate them. An unmasked NaN makes its matrix NaN.
        method: `"softmax"`, or `"gumbel_softmax"` to add Gumbel noise to every score.
        temperature: As in `one_hot`, with at most one value for each matrix.
        where: A mask that broadcasts to the scores. False, like a score of `-inf`, forbids a pair.
            Fully masked rows and columns are padding. If the shorter side of the rest cannot all
            be matched, the matrix is NaN.
        hard: If False, return `P`.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `scores`, with 1 at each matched pair; float32 for integers.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> scores = jnp.array([[3.0, 2.0], [3.0, 0.0]])
        >>> print(rx.match(scores))
        [[0. 1.]
         [1. 0.]]
        >>> print(f"{rx.match(scores, hard=False)[0, 1]:.2f}")
        0.73
    """
    scores = check_real("scores", scores)
    if scores.ndim < 2:
        raise ValueError(f"scores must be [..., N, M], one per pair, got shape {scores.shape}.")
    options = Options.check(
        scores.shape, (-2, -1), method, temperature, where, hard, key, forward_mode
    )
    check_softmax("match", options.method, "through_solver, which perturbs any solver")
    return _match(scores, options)


@compiled(logits_spec)
def _match(scores: Array, options: Options) -> Array:
    logits = options.logits(scores)
    masked = options.axes.split(logits.masked)
    temperature = jnp.broadcast_to(logits.temperature[..., 0], scores.shape[:-2])
    is_tall = scores.shape[-2] > scores.shape[-1]
    masked = masked.mT if is_tall else masked
    noise = (
        None if options.key is None else jax.random.gumbel(options.key, masked.shape, masked.dtype)
    )

    one = functools.partial(_match_one, hard=options.hard, forward_mode=options.forward_mode)
    each: Callable[..., Array] = one
    for _ in range(scores.ndim - 2):
        each = jax.vmap(each)
    result = each(masked, temperature, noise)
    return (result.mT if is_tall else result).astype(result_dtype(scores))


def _match_one(
    scores: Array, temperature: Array, noise: Array | None, *, hard: bool, forward_mode: bool
) -> Array:
    """For `[N, M]` with `N <= M`, and `-inf` where masked."""
    invalid = jnp.isnan(scores).any() | ~is_positive(temperature)
    # A NaN would keep the solvers' loops from ending.
    scores, temperature = jnp.where(invalid, -jnp.inf, scores), jnp.where(invalid, 1, temperature)
    scores, turn_back = _rows_fewest(scores)
    scores, temperature = _centred(scores, noise), temperature * _SHRINK

    fixed = lax.stop_gradient(scores)
    if hard:
        assignment = best_assignment(fixed)
        loss = shortfall(fixed, assignment)
    else:
        loss = shortfall_or_range(fixed, lax.stop_gradient(temperature))
    feasible = loss < jnp.inf
    args = jnp.where(feasible, scores, -jnp.inf), temperature, loss
    if hard:
        rule = rules.register_hard(
            lambda *a: a[-1], lambda *a: sinkhorn(*a[:-1]), forward_mode=forward_mode
        )
        result = rule(*args, assignment)
    else:
        result = rules.register(sinkhorn, forward_mode=forward_mode)(*args)
    return turn_back(result) + nan_where(invalid | ~feasible, result.dtype)


def _rows_fewest(scores: Array) -> tuple[Array, Callable[[Array], Array]]:
    """Transposes the unmasked part, if it has more rows than columns. Also returns the inverse."""
    rows, columns = (scores > -jnp.inf).any(axis=1), (scores > -jnp.inf).any(axis=0)
    is_tall, (height, width) = rows.sum() > columns.sum(), scores.shape
    # There are then fewer than `height` columns to keep.
    kept = jnp.argsort(~columns)[:height]
    turned = jnp.pad(scores[:, kept].T, [(0, 0), (0, width - height)], constant_values=-jnp.inf)

    def turn_back(result: Array) -> Array:
        return jnp.where(
            is_tall, jnp.zeros_like(result).at[:, kept].set(result[:, :height].T), result
        )

    return jnp.where(is_tall, turned, scores), turn_back


def _centred(scores: Array, noise: Array | None) -> Array:
    """Each row less its largest score, so that an offset does not swallow the noise."""
    shrunk = jnp.minimum(scores, jnp.finfo(scores.dtype).max) * _SHRINK
    largest = lax.stop_gradient(shrunk).max(axis=1, keepdims=True)
    centred = shrunk - jnp.where(largest > -jnp.inf, largest, 0)
    return centred if noise is None else centred + noise * _SHRINK

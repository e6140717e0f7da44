"""The best one-to-one assignment of rows to columns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_real, is_float, is_positive, result_dtype
from jax_relax._core.arithmetic.reductions import any_in_batch
from jax_relax._core.arithmetic.two_floats import TwoFloats, exactly
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Auto, Temperature
from jax_relax._methods.names import check_softmax
from jax_relax._methods.protocol import Method
from jax_relax._order.assignment import best_assignment
from jax_relax._order.match_temperature import for_matching
from jax_relax._order.sinkhorn import EASY_REACH, Start, sinkhorn
from jax_relax._selection.options import Options, logits_spec

# Up to this range of scores, in temperatures, Sinkhorn needs no help from the best assignment.
_MILD_RANGE = 500


def match(
    scores: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The one-to-one assignment of rows to columns with the highest total score, with a gradient.

    The relaxation is Sinkhorn's scaling of `exp(scores / temperature)`: the matrix `P` whose rows
    and columns sum to 1, and whose logarithm differs from the scaled scores by a number per row
    and per column. Rectangular scores are padded to a square with zeros, so the shorter side sums
    to 1 and the longer to at most 1. It takes O(N ** 3) time. If the scaling does not converge,
    `P` and the gradient are NaN.

    The scaling runs in the log domain, with Newton steps between Sinkhorn's sweeps, until each sum
    is within 3e-6 of its target, or 3e-13 in float64. So weights and gradients are accurate
    absolutely, and not each to its own size. A cold problem is first solved at a higher
    temperature, which is then halved. The scaling has not converged if 300 steps at one temperature
    leave a sum more than 1e-4 off. The backward pass solves one linear system, and keeps no
    iterations.

    The hard assignment comes from shortest augmenting paths, a sequential search that suits a CPU
    better than a GPU. It is exact for 32-bit integers, and padding with a score such as -1e9 does
    not change the real pairs. `hard=False` runs that search only if pairs are forbidden, or scores
    lie more than 250 temperatures apart.

    `temperature="auto"` follows how far the best score of each row on the shorter side leads the
    rest. In a square matrix, offsets of whole rows or columns do not change it. The gradient of a 2
    x 2 matrix holds it fixed.

    Mena, Belanger, Linderman and Snoek (2018),
    [Learning Latent Permutations with Gumbel-Sinkhorn Networks](https://arxiv.org/abs/1802.08665).

    Args:
        scores: `[..., N, M]`; for costs, negate them. An unmasked NaN makes its matrix NaN.
        method: `"softmax"`, or `"gumbel_softmax"` to add Gumbel noise to every score.
        temperature: As in `one_hot`, with at most one value for each matrix. `"auto"` fits one to
            each.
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


class _Problem(NamedTuple):
    """One matrix `[N, M]`, or a batch of them."""

    scores: Array  # These carry the derivatives. They are `-inf` where masked.
    exact: TwoFloats  # The numbers to solve for, with any noise. They are finite.

    @property
    def allowed(self) -> Array:
        return self.scores > -jnp.inf


@compiled(logits_spec)
def _match(scores: Array, options: Options) -> Array:
    masked, temperature = _masked_with_temperature(scores, options)
    invalid = jnp.isnan(masked).any(axis=(-2, -1)) | ~is_positive(temperature)
    # A NaN would keep the solvers' loops from ending.
    masked = jnp.where(invalid[..., None, None], -jnp.inf, masked)
    masked = jnp.minimum(masked, jnp.finfo(masked.dtype).max)
    source = lax.stop_gradient(masked) if is_float(scores) else scores
    problem = _Problem(
        masked, exactly(jnp.where(masked > -jnp.inf, source, jnp.zeros_like(source)))
    )

    is_tall = scores.shape[-2] > scores.shape[-1]
    problem = jax.tree.map(jnp.matrix_transpose, problem) if is_tall else problem
    if options.key is not None:
        noise = jax.random.gumbel(options.key, problem.scores.shape, masked.dtype)
        noisy = problem.exact.plus(exactly(noise.astype(problem.exact.high.dtype)))
        problem = problem._replace(exact=noisy)

    one = functools.partial(_match_one, hard=options.hard, forward_mode=options.forward_mode)
    each: Callable[..., Array] = one
    for _ in range(scores.ndim - 2):
        each = jax.vmap(each)
    result = each(problem, jnp.where(invalid, 1, temperature))
    result += nan_where(invalid[..., None, None], result.dtype)
    return (result.mT if is_tall else result).astype(result_dtype(scores))


def _masked_with_temperature(scores: Array, options: Options) -> tuple[Array, Array]:
    """The scores with `-inf` where masked, and a temperature for each matrix, NaN if invalid."""
    is_auto = isinstance(options.temperature, Auto)
    given = dataclasses.replace(options, temperature=jnp.ones(())) if is_auto else options
    logits = given.logits(scores)
    masked = options.axes.split(logits.masked)
    temperature = jnp.broadcast_to(logits.temperature[..., 0], scores.shape[:-2])
    return masked, temperature * options.fitted(for_matching, masked) if is_auto else temperature


def _match_one(problem: _Problem, temperature: Array, *, hard: bool, forward_mode: bool) -> Array:
    """For `[N, M]` with `N <= M`."""
    problem, turn_back = _rows_fewest(problem)
    fixed = lax.stop_gradient((problem, temperature))
    if hard:
        assignment, start, feasible = _assigned(*fixed)
    else:
        start, feasible = _start_alone(*fixed)
    args = jnp.where(feasible, problem.scores, -jnp.inf), temperature, start
    if hard:
        rule = rules.register_hard(
            lambda *a: a[-1], lambda *a: sinkhorn(*a[:-1]), forward_mode=forward_mode
        )
        result = rule(*args, assignment)
    else:
        result = rules.register(sinkhorn, forward_mode=forward_mode)(*args)
    return turn_back(result) + nan_where(~feasible, result.dtype)


def _rows_fewest(problem: _Problem) -> tuple[_Problem, Callable[[Array], Array]]:
    """Transposes the unmasked part, if it has more rows than columns. Also returns the inverse."""
    rows, columns = problem.allowed.any(axis=1), problem.allowed.any(axis=0)
    is_tall, (height, width) = rows.sum() > columns.sum(), problem.scores.shape
    # There are then fewer than `height` columns to keep.
    kept = jnp.argsort(~columns)[:height]

    def turn(x: Array, fill: float = 0) -> Array:
        turned = jnp.pad(x[:, kept].T, [(0, 0), (0, width - height)], constant_values=fill)
        return jnp.where(is_tall, turned, x)

    def turn_back(result: Array) -> Array:
        return jnp.where(
            is_tall, jnp.zeros_like(result).at[:, kept].set(result[:, :height].T), result
        )

    return _Problem(turn(problem.scores, -jnp.inf), jax.tree.map(turn, problem.exact)), turn_back


def _assigned(problem: _Problem, temperature: Array) -> tuple[Array, Start, Array]:
    """The best assignment, the start that it gives Sinkhorn, and whether it serves every row."""
    allowed, limits = problem.allowed, jnp.finfo(problem.scores.dtype)
    chosen, regrets, prices = best_assignment(problem.exact, allowed)
    regrets, spare_row = (
        jnp.clip(x, float(limits.min), 0).astype(limits.dtype) for x in (regrets, -prices)
    )
    # At these prices a row is at most an easy step from its neighbour, and no shift exceeds the
    # range of the scores.
    reach = jnp.minimum(EASY_REACH * len(allowed) * temperature, _centred(problem).reach)
    feasible = jnp.all(chosen.any(axis=1) == allowed.any(axis=1))
    return chosen.astype(limits.dtype), Start(regrets, spare_row, reach), feasible


def _centred(problem: _Problem) -> Start:
    """Each row less its largest score."""
    (high, low), allowed = problem.exact, problem.allowed
    largest = high.max(axis=1, keepdims=True, where=allowed, initial=jnp.finfo(high.dtype).min)
    centred = jnp.where(allowed, (high - largest) + low, 0).astype(problem.scores.dtype)
    return Start(centred, jnp.zeros_like(centred[0]), 2 * jnp.abs(centred).max())


def _start_alone(problem: _Problem, temperature: Array) -> tuple[Start, Array]:
    """The last two of `_assigned`. Mild scores with no forbidden pair skip the search."""
    allowed, centred = problem.allowed, _centred(problem)
    rectangle = allowed.any(axis=1, keepdims=True) & allowed.any(axis=0, keepdims=True)
    is_mild = jnp.all(allowed == rectangle) & (centred.reach <= _MILD_RANGE * temperature)
    mild = jax.tree.map(lambda x: rules.batched_like(x, is_mild), (centred, jnp.bool_(True)))

    def searched() -> tuple[Start, Array]:
        found = _assigned(problem, temperature)[1:]
        return jax.tree.map(functools.partial(jnp.where, is_mild), mild, found)

    return lax.cond(any_in_batch(~is_mild), searched, lambda: mild)

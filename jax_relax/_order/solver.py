"""A gradient for any solver that maximises a linear score."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core import checks, rules
from jax_relax._core.jax_internals import without_closure
from jax_relax._core.logits import nan_where
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.perturbed import Perturbed, draw_noise

Solver = Callable[[Array], Array]


def through_solver(
    solve: Callable[..., ArrayLike],
    *,
    method: str | Perturbed = "blackbox",
    step: ArrayLike = 0.3,
    temperature: ArrayLike = 1.0,
    hard: bool = True,
) -> Callable[..., Array]:
    """Gives a gradient to a solver for paths, trees, subsets or any other discrete structure.

    For scores `s` and cotangent `g`, `"blackbox"` solves once more at scores that favour a lower
    loss. Its gradient is `(solve(s) - solve(s - l * g)) / l`, with `l = step * |s| / |g|`.
    `"imle"` does the same at `s + temperature * gumbel`, and so returns a sample. `"perturbed"`
    has the gradient of the mean of `solve(s + temperature * noise)`.

    There is no forward mode, and only first derivatives are meaningful.

    Vlastelica, Paulus, Musil, Martius and Rolínek (2020),
    [Differentiation of Blackbox Combinatorial Solvers](https://arxiv.org/abs/1912.02175); Niepert,
    Minervini and Franceschi (2021), [Implicit MLE](https://arxiv.org/abs/2106.01798).

    Args:
        solve: `solve(scores, *args)` returns the array of the scores' shape that has the largest
            inner product with them, over some set. It is traced but never differentiated, so it
            may hold a `while_loop` or a `jax.pure_callback`. Shifted scores may change sign: if
            it needs positive costs, it must clip them.
        method: `"blackbox"`, `"imle"`, `"perturbed"` or a `Perturbed`.
        step: For the first two, the size of the shift as a share of the scores' norm. Norms skip
            infinite entries, and `|s| = 0` counts as 1.
        temperature: The scale of the noise, in the units of the scores.
        hard: If False, `"perturbed"` returns that mean. The others have no soft value.

    Returns:
        `fn(scores, *args, key=None)`, for one instance; `vmap` it for a batch. Its result has the
        shape and dtype of `scores`, and is NaN if they hold one. `args` get no gradient.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> best = rx.through_solver(lambda scores: scores == scores.max(), step=0.5)
        >>> scores = jnp.array([4.0, 3.0])
        >>> print(best(scores), jax.grad(lambda s: best(s)[0])(scores))
        [1. 0.] [ 0.4 -0.4]
    """
    if not callable(solve):
        raise TypeError(f"solve must be a function of the scores, got {type(solve).__name__}.")
    method, hard = _check_method(method, hard), checks.check_flag("hard", hard)
    step, temperature = _check_scale("step", step), _check_scale("temperature", temperature)

    def fn(scores: ArrayLike, *args: Any, key: Array | None = None) -> Array:
        scores = checks.check_real("scores", scores)
        key = None if method == "blackbox" else checks.check_key(key, f"through_solver's {method}")
        wide = scores.astype(checks.working_dtype(scores.dtype))
        shift, scale = (jnp.asarray(x).astype(wide.dtype) for x in (step, temperature))
        if method == "imle":
            assert key is not None
            wide += scale * jax.random.gumbel(key, wide.shape, wide.dtype)
        # A NaN might keep the solver from ending.
        invalid = jnp.isnan(wide).any() | ~checks.is_positive(shift) | ~checks.is_positive(scale)
        wide = rules.batched_like(jnp.where(invalid, 0, wide), (shift, scale, key))
        solver = _as_pytree(solve, wide, args)
        wide = rules.batched_like(wide, solver)
        if isinstance(method, Perturbed):
            result = _perturbed(method, hard, solver, wide, rules.batched_like(scale, wide), key)
        else:
            result = _blackbox(solver, wide, shift)
        return (result + nan_where(invalid, result.dtype)).astype(checks.result_dtype(scores))

    return fn


def _check_method(method: Any, hard: bool) -> str | Perturbed:
    if method == "perturbed" or isinstance(method, Perturbed):
        return (Perturbed() if method == "perturbed" else method).checked()  # type: ignore[return-value]
    if method not in ("blackbox", "imle"):
        raise ValueError(
            f"method must be 'blackbox', 'imle', 'perturbed' or a Perturbed, got {method!r}."
        )
    if not hard:
        raise ValueError(f"{method!r} has no soft value. Pass hard=True, or method='perturbed'.")
    return method


def _check_scale(name: str, value: Any) -> Any:
    known = checks.concrete(name, value)
    if np.ndim(value) or (known is not None and not checks.is_positive(known)):
        raise ValueError(f"{name} must be one positive, finite number, got {value}.")
    return value


def _as_pytree(solve: Callable[..., ArrayLike], scores: Array, args: tuple[Any, ...]) -> Solver:
    """`solve` for these arguments, in a form that a derivative rule can take as one of its own."""

    def solver(scores: Array) -> Array:
        solution = checks.check_real("The result of solve", solve(scores, *args))
        if solution.shape != scores.shape:
            raise ValueError(
                f"solve must return an array of the scores' shape {scores.shape}, such as 1 for "
                f"each chosen entry and 0 for the rest; got shape {solution.shape}."
            )
        return rules.batched_like(solution.astype(scores.dtype), scores)

    return lax.stop_gradient(without_closure(solver, scores)[0])


@jax.custom_vjp
def _blackbox(solver: Solver, scores: Array, step: Array) -> Array:
    return solver(scores)


def _blackbox_forward(solver: Solver, scores: Array, step: Array) -> tuple[Array, Any]:
    solution = _blackbox(solver, scores, step)
    return solution, (solver, scores, step, solution)


def _blackbox_backward(residuals: Any, cotangent: Array) -> tuple[None, Array, None]:
    solver, scores, step, solution = residuals
    size, pull = _norm(scores), _norm(cotangent)
    length = step * jnp.where(size == 0, 1, size)
    moves = jnp.isfinite(scores) & ~jnp.isnan(cotangent) & (pull > 0)
    shifted = scores - length * (jnp.where(moves, cotangent, 0) / jnp.where(pull > 0, pull, 1))
    change = lax.stop_gradient(solution) - solver(lax.stop_gradient(shifted))
    return None, change * (pull / length), None


_blackbox.defvjp(_blackbox_forward, _blackbox_backward)


def _norm(x: Array) -> Array:
    """Of the entries that are not infinite, scaled so that their squares stay in range."""
    x = jnp.where(jnp.isinf(x), 0, x)
    largest = lax.stop_gradient(jnp.abs(x)).max(initial=0)
    unit = jnp.where(largest > 0, largest, 1)
    return largest * jnp.sqrt(jnp.maximum(jnp.square(x / unit).sum(), 0.5))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _perturbed(
    method: Perturbed, hard: bool, solver: Solver, scores: Array, scale: Array, key: Array | None
) -> Array:
    def sample(key: Array) -> Array:
        return solver(scores + scale * draw_noise(method.noise, key, scores)[0])

    return solver(scores) if hard else sample_mean(sample, key, method.num_samples)


def _perturbed_backward(method: Perturbed, hard: bool, args: Any, cotangent: Array) -> Any:
    solver, scores, scale, key = lax.stop_gradient(args)
    baseline = solver(scores)

    def sample(key: Array) -> Array:
        noise, log_density_slope = draw_noise(method.noise, key, scores)
        change = solver(scores + scale * noise) - baseline
        return jnp.sum(change * jnp.where(change != 0, cotangent, 0)) * log_density_slope

    finite = jnp.isfinite(scores)
    d_scores = jnp.where(finite, sample_mean(sample, key, method.num_samples) / scale, 0)
    return None, d_scores, -jnp.sum(jnp.where(finite, scores, 0) * d_scores) / scale, None


_perturbed.defvjp(lambda *args: (_perturbed(*args), args[2:]), _perturbed_backward)

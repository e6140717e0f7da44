"""A gradient for any solver that maximises a linear score."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.perturbed import Perturbed, draw_noise
from jax_relax._order.blackbox import blackbox
from jax_relax._order.solver_calls import Solver, flattened, on_vectors, solve_shifted, unflattened
from jax_relax._selection.tables import PyTree


def through_solver(
    solve: Callable[..., PyTree],
    *,
    method: str | Perturbed = "blackbox",
    step: ArrayLike = 0.3,
    temperature: ArrayLike = 1.0,
    hard: bool = True,
) -> Callable[..., PyTree]:
    """Gives a gradient to a solver for paths, trees, subsets or any other discrete structure.

    For scores `s` and cotangent `g`, `"blackbox"` solves again at `s - l * g`, which favours a
    lower loss. The shift starts at `step` times the scores' spread, and grows fourfold until the
    solution has little left to gain. Each change of the solution adds `(before - after) / l` to the
    gradient, turned so that it does not draw the scores together. `"imle"` does the same at
    `s + temperature * gumbel`, and so returns a sample. `"perturbed"` has the gradient of the mean
    of `solve(s + temperature * noise)`.

    Those shifts stop when the rest could add less than 5% to the gradient's effect. A value and
    gradient take two solves and one for each shift, or two for a shift that the scores' offset
    would round away. `Perturbed(n)` takes about `n` solves, and twice that if it is soft.

    Each call traces `solve` again, so put `jit` around the training step. Under `vmap`, give each
    instance its own key, and give a callback its `vmap_method`.

    There is no forward mode, and higher derivatives hold the solutions fixed.

    Vlastelica, Paulus, Musil, Martius and Rolínek (2020),
    [Differentiation of Blackbox Combinatorial Solvers](https://arxiv.org/abs/1912.02175); Niepert,
    Minervini and Franceschi (2021), [Implicit MLE](https://arxiv.org/abs/2106.01798); Sahoo,
    Paulus, Vlastelica, Musil, Kuleshov and Martius (2023),
    [Backpropagation through Combinatorial Algorithms](https://arxiv.org/abs/2205.15213).

    Args:
        solve: `solve(scores, *args)` returns the array, or pytree, of the scores' shape that has
            the largest inner product with them, over some set. It is traced but never
            differentiated, so it may hold a `while_loop` or a `jax.pure_callback`. Shifted scores
            may change sign: if it needs positive costs, it must clip them.
        method: `"blackbox"`, `"imle"`, `"perturbed"` or a `Perturbed`.
        step: For the first two, the largest entry of the first shift, as a share of the scores'
            range. That range leaves out infinities and padding such as -1e9.
        temperature: The scale of the noise, in the units of the scores.
        hard: If False, `"perturbed"` returns that mean. The others have no soft value.

    Returns:
        `fn(scores, *args, key=None)`, for one instance; `vmap` it for a batch. `scores` is an array
        or a pytree of them. The result has their structure, shapes and dtypes, and is NaN if they
        hold one. It is an error to differentiate `args`, or an array that `solve` closes over.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> best = rx.through_solver(lambda scores: scores == scores.max(), step=0.5)
        >>> scores = jnp.array([4.0, 3.0])
        >>> print(best(scores), jax.grad(lambda s: best(s)[0])(scores).round(2))
        [1. 0.] [ 0.5 -0.5]
    """
    if not callable(solve):
        raise TypeError(f"solve must be a function of the scores, got {type(solve).__name__}.")
    method, hard = _check_method(method, hard), checks.check_flag("hard", hard)
    step, temperature = _check_scale("step", step), _check_scale("temperature", temperature)

    def fn(scores: PyTree, *args: Any, key: Array | None = None) -> PyTree:
        scores = _check_scores(scores)
        key = None if method == "blackbox" else checks.check_key(key, f"through_solver's {method}")
        dtype = checks.working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(scores)))
        vector = recording.hard_step(flattened(scores, dtype), args, key)
        shift, scale = (jnp.asarray(x).astype(dtype) for x in (step, temperature))
        # A NaN might keep the solver from ending.
        invalid = jnp.isnan(vector).any() | ~checks.is_positive(shift) | ~checks.is_positive(scale)
        shift, scale = (jnp.where(invalid, 1, x) for x in (shift, scale))
        vector = rules.batched_like(jnp.where(invalid, 0, vector), key)
        solver = on_vectors(solve, scores, vector, args)
        vector = rules.batched_like(vector, solver)
        scale = rules.batched_like(scale, vector)
        if isinstance(method, Perturbed):
            result = _perturbed(method, hard, solver, vector, scale, key)
        else:
            noise = None if key is None else scale * jax.random.gumbel(key, vector.shape, dtype)
            result = blackbox(solver, vector, noise, shift)
        results = unflattened(result + nan_where(invalid, dtype), scores)
        return jax.tree.map(lambda x, like: x.astype(checks.result_dtype(like)), results, scores)

    return fn


def _check_scores(scores: PyTree) -> PyTree:
    if not jax.tree.leaves(scores):
        raise ValueError(f"scores must be an array or a pytree of arrays, got {scores!r}.")
    return jax.tree.map(
        lambda leaf: checks.check_real("scores", checks.unboxed(leaf)),
        scores,
        is_leaf=checks.is_boxed,
    )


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
    if isinstance(value, str):
        raise ValueError(
            f"through_solver's {name} must be a number, got {value!r}. The default method, "
            "'blackbox', has no temperature, and fits its step to the scores."
        )
    known = checks.concrete(name, value)
    if np.ndim(value) or (known is not None and not checks.is_positive(known)):
        raise ValueError(f"{name} must be one positive, finite number, got {value}.")
    return value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _perturbed(
    method: Perturbed, hard: bool, solver: Solver, scores: Array, scale: Array, key: Array | None
) -> Array:
    def sample(key: Array) -> Array:
        return solve_shifted(solver, scores, scale * draw_noise(method.noise, key, scores)[0])

    return solver(scores) if hard else sample_mean(sample, key, method.num_samples)


def _perturbed_backward(method: Perturbed, hard: bool, args: Any, cotangent: Array) -> Any:
    solver, scores, scale, key = lax.stop_gradient(args)
    baseline = solver(scores)

    def sample(key: Array) -> Array:
        noise, log_density_slope = draw_noise(method.noise, key, scores)
        change = solve_shifted(solver, scores, scale * noise) - baseline
        return jnp.sum(change * jnp.where(change != 0, cotangent, 0)) * log_density_slope

    finite = jnp.isfinite(scores)
    d_scores = jnp.where(finite, sample_mean(sample, key, method.num_samples) / scale, 0)
    return None, d_scores, -jnp.sum(jnp.where(finite, scores, 0) * d_scores) / scale, None


_perturbed.defvjp(lambda *args: (_perturbed(*args), args[2:]), _perturbed_backward)

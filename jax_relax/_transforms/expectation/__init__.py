"""Gives a stochastic program an unbiased gradient, without an edit to the program."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._core import recording
from jax_relax._core.checks import check_count, check_flag, check_key
from jax_relax._core.jax_internals import without_scan3
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.expectation.scorer import run_scored
from jax_relax._transforms.expectation.survey import Survey
from jax_relax._transforms.graph.program import Value
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.call import Trace, check_function, trace, values_in


def expectation(
    fn: Callable[..., Any],
    *,
    num_samples: int = 4,
    has_aux: bool = False,
    skip: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """The mean of `fn` over several keys, with an unbiased gradient through its discrete samples.

    The loss is split at its final sums. With `f[i]` a term of `fn(keys[i], ...)`, and `l[i]` the
    log-probability of the draws that can reach that term, its gradient is
    `mean(grad(f[i]) + (f[i] - b[i]) * grad(l[i]))`. The baseline `b[i]` is the mean of the other
    calls. So a draw answers only for its own example in a batch, and for later steps in a `scan`.
    Higher derivatives are unbiased too.

    It finds `jax.random.categorical`, `bernoulli`, `choice`, `poisson`, `binomial`, `geometric`
    and `multinomial`, and this library's hard samples, also inside `jit`, `vmap`, `scan`, `cond`
    and `checkpoint`. Anything may come after a sample.

    Kool, van Hoof and Welling (2019),
    [Buy 4 REINFORCE Samples, Get a Baseline for Free!](https://openreview.net/forum?id=r1lgTGL5DE);
    Foerster et al. (2018), [DiCE](https://arxiv.org/abs/1802.05098).

    Args:
        fn: Maps `(key, *args, **kwargs)` to a scalar, as `jax.jit` could trace it. Changes to the
            state of NNX arguments are those of the first call.
        num_samples: How many keys to split from the one given. With 1 there is no baseline.
        has_aux: Whether `fn` returns `(scalar, aux)`.
        skip: Places whose steps keep their ordinary gradient, and are not refused: each a file,
            a file and line such as `"model.py:42"`, or the name of a `jax.named_scope`.

    Returns:
        A function of the same arguments. Each array of `aux` gains a first axis of `num_samples`.
        When it is differentiated, a `ValueError` names the line of any sample, or any other jump
        that depends on noise, that would leave the gradient biased.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def prize(key, p):
        ...     return 10 * jax.random.bernoulli(key, p)
        >>> mean_prize = rx.expectation(prize, num_samples=10_000)
        >>> print(jax.grad(mean_prize, argnums=1)(jax.random.key(0), 0.5).round())
        10.0
    """
    check_function("expectation", fn)
    count, has_aux = check_count("num_samples", num_samples), check_flag("has_aux", has_aux)
    selection = Selection.check((), None, skip)

    @functools.wraps(fn, updated=())
    def mean(key: Array, *args: Any, **kwargs: Any) -> Any:
        check_key(key, "expectation")
        keys = jax.random.split(key, count)
        example = jax.eval_shape(lambda keys: keys[0], keys)
        with recording.switched(True):
            traced = trace(fn, (example, *args), kwargs, lambda leaf: leaf.argument == 0)
        loss, aux = _checked_result(traced.result, has_aux)
        survey = _surveyed(traced, values_in(loss), selection)
        with without_scan3():
            arrays = run_scored(survey, values_in((traced.result, traced.changes)), keys)

        def stacked(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return arrays[leaf]
            is_array = isinstance(leaf, Array | np.ndarray | np.generic | int | float)
            return jnp.stack([leaf] * count) if is_array else leaf

        traced.arguments.update(
            jax.tree.map(lambda x: arrays[x][0] if isinstance(x, Value) else x, traced.changes)
        )
        value = stacked(loss).mean()
        return (value, jax.tree.map(stacked, aux)) if has_aux else value

    return mean


def _checked_result(result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"With has_aux=True, fn must return (scalar, aux), got {_described(result)}."
        )
    loss, aux = result if has_aux else (result, None)
    if getattr(loss, "shape", None) != () and not isinstance(loss, int | float):
        hint = (
            "Pass has_aux=True"
            if is_pair and not has_aux
            else "For a batch, return its mean, or use jax.vmap(rx.expectation(fn))"
        )
        raise TypeError(f"fn must return a scalar, got {_described(loss)}. {hint}.")
    return loss, aux


def _described(x: Any) -> str:
    return f"shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"


def _surveyed(traced: Trace, loss: list[Value], selection: Selection) -> Survey:
    """Leaves the refusals behind, for whichever inputs come to be differentiated."""
    inputs = list(traced.traced_floats())
    survey = Survey(Analysis(traced.program, inputs, [loss]), selection)

    def refuse(differentiated: set[Value]) -> None:
        for refusal in survey.refusals:
            if refusal.inputs & differentiated:
                raise ValueError(refusal.message)

    if survey.refusals:
        guards.when_differentiated(inputs, refuse)
    return survey

"""Gives a stochastic program an unbiased gradient, without an edit to the program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.checks import check_count, check_flag, check_key, working_dtype
from jax_relax._core.jax_internals import without_scan3
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.samples import Sample
from jax_relax._transforms.expectation.survey import Survey
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.call import Trace, check_function, trace, values_in
from jax_relax._transforms.tracing.interpreter import Interpreter, Scope


def expectation(
    fn: Callable[..., Any], *, num_samples: int = 4, has_aux: bool = False
) -> Callable[..., Any]:
    """The mean of `fn` over several keys, with an unbiased gradient through its discrete samples.

    With `f[i] = fn(keys[i], ...)`, and `l[i]` the log-probability of all that this call drew, the
    gradient is `mean(grad(f[i]) + (f[i] - b[i]) * grad(l[i]))`. The baseline `b[i]` is the mean of
    the other calls. Higher derivatives are unbiased too.

    It finds `jax.random.categorical`, `bernoulli` and `choice`, also inside `jit`, `vmap`, `scan`,
    `cond` and `checkpoint`. Anything may come after a sample. This library's own sampling
    functions keep their method's gradient. Apply it to one example, under `vmap`: over a batch,
    each sample is credited with the noise of all the others.

    Kool, van Hoof and Welling (2019),
    [Buy 4 REINFORCE Samples, Get a Baseline for Free!](https://openreview.net/forum?id=r1lgTGL5DE);
    Foerster et al. (2018), [DiCE](https://arxiv.org/abs/1802.05098).

    Args:
        fn: Maps `(key, *args, **kwargs)` to a scalar, as `jax.jit` could trace it. Changes to the
            state of NNX arguments are those of the first call.
        num_samples: How many keys to split from the one given. With 1 there is no baseline.
        has_aux: Whether `fn` returns `(scalar, aux)`.

    Returns:
        A function of the same arguments. Each array of `aux` gains a first axis of `num_samples`.
        When it is differentiated, a `ValueError` names the line of any sample that would leave the
        gradient biased.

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

    @functools.wraps(fn, updated=())
    def mean(key: Array, *args: Any, **kwargs: Any) -> Any:
        check_key(key, "expectation")
        keys = jax.random.split(key, count)
        example = jax.eval_shape(lambda keys: keys[0], keys)
        traced = trace(fn, (example, *args), kwargs, lambda leaf: leaf.argument == 0)
        loss, aux = _checked_result(traced.result, has_aux)
        with without_scan3():
            arrays, log_probabilities = _run(traced, values_in(loss), keys)

        def stacked(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return arrays[leaf]
            is_array = isinstance(leaf, Array | np.ndarray | np.generic | int | float)
            return jnp.stack([leaf] * count) if is_array else leaf

        traced.arguments.update(
            jax.tree.map(lambda x: arrays[x][0] if isinstance(x, Value) else x, traced.changes)
        )
        value = _estimate(stacked(loss), log_probabilities)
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
            else "For a batch, use jax.vmap(rx.expectation(fn))"
        )
        raise TypeError(f"fn must return a scalar, got {_described(loss)}. {hint}.")
    return loss, aux


def _described(x: Any) -> str:
    return f"shape {x.shape}" if hasattr(x, "shape") else f"a {type(x).__name__}"


class _Scorer(Interpreter[Scope]):
    """Adds the log-probability of each sample to the scope's total."""

    def __init__(self, samples: dict[Step, Sample], singular: dict[Step, list[bool]]) -> None:
        super().__init__(samples, (sample.parameters for sample in samples.values()), singular)
        self.samples = samples

    def step(self, step: Step, scope: Scope) -> None:
        super().step(step, scope)
        if sample := self.samples.get(step):
            with jaxprs.context(step.eqn):
                scope.add(sample.log_probability(*scope.read([sample.parameters, sample.outcome])))

    def bind(self, step: Step, args: list[Any]) -> list[Any]:
        # So that `diagnose` and `relax` see that a sample is taken care of.
        return super().bind(step, lax.stop_gradient(args) if step in self.samples else args)


def _run(traced: Trace, loss: list[Value], keys: Array) -> tuple[dict[Value, Array], Array]:
    """The outputs, and the log-probability of the samples, for each key."""
    program, inputs = traced.program, list(traced.traced_floats())
    analysis = Analysis(program, inputs, [loss])
    survey = Survey(analysis)

    def refuse(differentiated: set[Value]) -> None:
        for refusal in survey.refusals:
            if refusal.inputs & differentiated:
                raise ValueError(refusal.message)

    if survey.refusals:
        guards.when_differentiated(inputs, refuse)
    parameters = [sample.parameters for sample in survey.samples.values()]
    new = analysis.gradients.upstream(parameters) - analysis.gradients.upstream(loss)
    dtype = working_dtype(*(value.aval.dtype for value in parameters))
    scorer = _Scorer(survey.samples, guards.find_singular(new, analysis.varied))
    outputs = values_in((traced.result, traced.changes))

    def call(key: Array) -> tuple[list[Array], Array]:
        scope = Scope(total=jnp.zeros((), dtype))
        scope.write(program.main.inputs, [key] * len(program.main.inputs))
        scorer.run(program.main, scope)
        return scope.read(outputs), scope.total

    # A callback is called once for each key, whatever its `vmap_method`.
    is_serial = any(step.has(Trait.CALLBACK) or step.eqn.effects for step in program.steps)
    results, log_probabilities = lax.map(call, keys) if is_serial else jax.vmap(call)(keys)
    return dict(zip(outputs, results, strict=True)), log_probabilities


def _estimate(values: Array, log_probabilities: Array) -> Array:
    wide = values.astype(working_dtype(values.dtype, log_probabilities.dtype))
    count, fixed = len(wide), lax.stop_gradient(wide)
    baselines = fixed.mean() + (fixed.mean() - fixed) / (count - 1) if count > 1 else 0
    # 1, with the derivatives of the samples' probability over its value.
    ratios = jnp.exp(rules.variation(log_probabilities)).astype(wide.dtype)
    mean = values.mean()
    surrogate = (ratios * (wide - baselines)).mean().astype(mean.dtype)
    return rules.protected(rules.stand_in)(lax.stop_gradient(mean), surrogate)

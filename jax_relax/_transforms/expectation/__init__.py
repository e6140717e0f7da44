"""Gives a stochastic program an unbiased gradient, without an edit to the program."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._core.arguments.checks import check_count, check_flag, check_key
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.expectation.jumps import Fault, see_through_stops
from jax_relax._transforms.expectation.keys import EQUAL_DATA
from jax_relax._transforms.expectation.scorer import run_scored
from jax_relax._transforms.expectation.survey import Refusal, Survey
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.call import check_function, is_traced, trace, values_in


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

    Where it cannot show that a term is out of a draw's reach, the draw answers for it:

    | Program | A draw answers for |
    |---|---|
    | Mixes its examples, or merges the batch axis with another before a layer | Every example |
    | Sums its rewards as integers, takes a running product of steps | Its whole episode |
    | Draws all its actions before the loop | Its whole episode |
    | Ends in a step that is not linear, such as a division by a drawn count | The whole loss |
    | Has a callback, or an effect such as `jax.debug.print` | The whole loss; calls take turns |

    These samples get the score function, also inside `jit`, `vmap`, `scan`, `cond` and
    `checkpoint`. Anything may come after one. Masked classes and probabilities of 0 give no NaN.

    - `jax.random.categorical` and `choice`, with or without replacement, `bernoulli`, `poisson`,
      `binomial`, `multinomial` and `geometric`.
    - `uniform < p` and `argmax(logits + gumbel)`, with noise that serves nothing else. The noise
      may be drawn before a `scan`, as its `xs`.
    - The hard samples of `one_hot`, `argmax`, `gather`, `k_hot`, `gather_top_k`, `switch`, `gate`,
      the comparisons, `digitize`, the structures, and a router that does not gate by `k_hot`.
      Those of `lookup`, `quantize`, the quantisers, the orders and `through_solver` are refused.

    The score replaces the gradient of a sample's method, and that of a straight-through which is
    written with `stop_gradient`. One from `straight_through` or a custom rule is refused, as
    is a step that `relax` revives, if noise reaches it.

    A log-probability that is multiplied by a reward is refused. A mask, such as an episode's flag
    that it is still running, counts as a reward only if the loss has no other use for the sample.

    A jump behind a `stop_gradient` is a constant if it is a target, a weight or a baseline for
    something that has a gradient. It is refused if it is only a term of the loss, or acts as a
    sample by thresholding noise directly. Stopping its operand always makes it a constant.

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
        that depends on noise, that would leave the gradient biased. Two keys that are equal only
        by their data, as in `fold_in(key, ids)`, are found as it runs: under `jit` or `vmap`, the
        gradient is then NaN.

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
        see_through_stops(traced.program)
        inputs = list(traced.traced_floats())
        survey = Survey(Analysis(traced.program, inputs, [values_in(loss)], exact=True), selection)
        _when_differentiated(inputs, survey.refusals)
        with without_scan3():
            arrays, is_shared = run_scored(survey, values_in((traced.result, traced.changes)), keys)

        def stacked(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return arrays[leaf]
            is_array = isinstance(leaf, Array | np.ndarray | np.generic | int | float)
            return jnp.stack([leaf] * count) if is_array else leaf

        traced.arguments.update(
            jax.tree.map(lambda x: arrays[x][0] if isinstance(x, Value) else x, traced.changes)
        )
        value = _unless_shared(stacked(loss).mean(), survey, is_shared)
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


def _when_differentiated(inputs: list[Value], refusals: list[Refusal]) -> None:
    """Leaves the refusals behind, for whichever inputs come to be differentiated."""

    def refuse(differentiated: set[Value]) -> None:
        for refusal in refusals:
            refusal.check(differentiated)

    if refusals:
        guards.when_differentiated(inputs, refuse)


def _unless_shared(value: Array, survey: Survey, is_shared: dict[Step, Array]) -> Array:
    """Refuses the samples whose key has turned out to serve twice. Under `jit`, it gives NaN."""
    flags = list(is_shared.values())
    if is_traced(flags):
        poisoned = value * (1 + nan_where(jnp.stack(flags).any(), value.dtype))
        return rules.protected(rules.stand_in)(lax.stop_gradient(value), poisoned)
    refusals = [
        survey.refusal(Fault(step, EQUAL_DATA), survey.samples[step].parameters)
        for step, flag in is_shared.items()
        if flag
    ]
    _when_differentiated(survey.analysis.inputs, refusals)
    return value

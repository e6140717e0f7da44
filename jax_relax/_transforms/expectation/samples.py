"""Finds the discrete samples of a program, and the log-probability of each."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.checks import working_dtype
from jax_relax._core.reductions import class_ids
from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.axes import laid_out_from, relaid
from jax_relax._transforms.primitives.choices import probabilities_of_choice
from jax_relax._transforms.primitives.thresholds import probability_of_bernoulli
from jax_relax._transforms.tracing import jaxprs
from jax_relax._transforms.tracing.graph import Program, Step, Value


@dataclasses.dataclass(frozen=True)
class Sample:
    """Independent draws, one for each entry or row of `noise`.

    Attributes:
        parameters: The logits or probabilities.
        outcome: What was drawn.
        noise: The random numbers that the step is given, as it is given them.
        size: How many of them it takes for the draws to be independent.
        log_probability: Maps the contents of `parameters` and `outcome` to an array to be summed.
    """

    parameters: Value
    outcome: Value
    noise: Value
    size: int
    log_probability: Callable[[Array, Array], Array]


def sample_at(program: Program, step: Step) -> Sample | None:
    """None unless the step is the last of a sampler whose probabilities are known."""
    if step.name in ("argmax", "top_k"):
        return _gumbel_max(program, step)
    if step.name == jaxprs.SEARCHSORTED and step.place.sampler == "choice":
        return _inverse_cdf(step)
    if step.name in ("lt", "le", "gt", "ge"):
        return _bernoulli(program, step)
    return None


def _gumbel_max(program: Program, step: Step) -> Sample | None:
    """`categorical`; with `top_k`, sampling without replacement."""
    (scores,), total = step.inputs, step.inputs[0].source
    if (
        total is None
        or total.name != "add"
        or not step.sees(total)
        or len(program.users[scores]) > 1
    ):
        return None
    is_top_k = step.name == "top_k"
    axis = step.params["axis"] if is_top_k else step.params["axes"][0]
    if is_top_k and program.users[step.outputs[0]]:
        return None

    def log_probability(logits: Array, outcome: Array) -> Array:
        logits = jnp.moveaxis(lax.broadcast_to_rank(logits, len(scores.shape)), axis, -1)
        logits = jnp.broadcast_to(logits, (*logits.shape[:-1], scores.shape[axis]))
        if not is_top_k:
            return _log_softmax_at(logits, outcome)
        slots = jnp.moveaxis(outcome, axis, -1)
        winners = slots[..., None] == class_ids(logits[..., None, :])
        is_left = jnp.cumsum(winners, axis=-2) == winners
        return _log_softmax_at(jnp.where(is_left, logits[..., None, :], -jnp.inf), slots)

    for noise, logits in (total.inputs, total.inputs[::-1]):
        if _drawn_by(program, noise, step, jaxprs.GUMBEL):
            return Sample(logits, step.outputs[-1], noise, scores.size, log_probability)
    return None


def _inverse_cdf(step: Step) -> Sample | None:
    if (found := probabilities_of_choice(step)) is None:
        return None
    (p, layout), (outcome,) = found, step.outputs

    def log_probability(p: Array, outcome: Array) -> Array:
        p = relaid(_widened(p), layout, outcome.ndim + 1)
        chosen = jnp.take_along_axis(p, outcome[..., None], axis=-1, mode="clip")
        return _log(chosen) - _log(p.sum(axis=-1, keepdims=True))

    assert step.inputs[1].source is not None
    return Sample(p, outcome, step.inputs[1].source.inputs[1], outcome.size, log_probability)


def _bernoulli(program: Program, step: Step) -> Sample | None:
    """`bernoulli`, or `uniform < p` in any of its spellings."""
    (outcome,), is_helper = step.outputs, jaxprs.BERNOULLI in step.helpers
    for side, (noise, p) in enumerate([step.inputs, step.inputs[::-1]]):
        call = _drawn_by(program, noise, step, jaxprs.UNIFORM)
        if is_helper or (call and _is_standard(call)):
            means_below = step.name.startswith("l") == (side == 0)

            def log_probability(p: Array, flags: Array, means_below: bool = means_below) -> Array:
                p = _widened(p)
                p = jnp.where((p >= 0) & (p <= 1), p, 0.5)
                return _log(jnp.where(flags == means_below, p, 1 - p))

            p = probability_of_bernoulli(step) if is_helper else p
            return Sample(p, outcome, noise, outcome.size, log_probability)
    return None


def _drawn_by(program: Program, noise: Value, user: Step, helper: str) -> Step | None:
    """The call of this sampler whose result `noise` is, if nothing else uses that."""
    origin = laid_out_from(noise, user)[0]
    calls = origin.source.ancestors() if origin.source else ()
    call = next((call for call in calls if call.helper == helper and origin in call.outputs), None)
    return call if len(program.users[origin]) == len(program.users[noise]) == 1 else None


def _is_standard(uniform: Step) -> bool:
    return [constants.known_scalar(bound) for bound in uniform.inputs[1:]] == [0, 1]


def _log_softmax_at(logits: Array, index: Array) -> Array:
    """A row that is all masked, or holds an infinity, leaves nothing to chance."""
    logits = _widened(logits)
    is_open = jnp.isfinite(lax.stop_gradient(logits).max(axis=-1, keepdims=True))
    logs = jax.nn.log_softmax(jnp.where(is_open, logits, 0))
    return jnp.where(index[..., None] == class_ids(logs), logs, 0)


def _log(p: Array) -> Array:
    return jnp.log(jnp.where(p > 0, p, 1))


def _widened(x: Array) -> Array:
    return jnp.asarray(x).astype(working_dtype(jnp.result_type(x)))

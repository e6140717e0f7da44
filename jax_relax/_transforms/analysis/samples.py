"""Recognises the discrete samples: what to call each, how to relax it, and its log-probability."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.checks import working_dtype
from jax_relax._core.reductions import class_ids
from jax_relax._elementwise.gate import gate
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.axes import AxisMap, laid_out_from, relaid
from jax_relax._transforms.graph.program import Program, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import Choice, Discrete, Relaxation, Threshold
from jax_relax._transforms.primitives.logits import log, logit

_CLASSES = (
    "rx.gumbel_softmax(key, logits, hard=True) for a one-hot, "
    "rx.gather(values, logits, method='gumbel_softmax', key=key) for values[sample], or "
    "rx.expectation for an unbiased gradient"
)
_FLAGS = (
    "rx.gate(logits, method='gumbel_softmax', key=key), which takes log-odds, or rx.expectation "
    "for an unbiased gradient"
)
_COUNTS = (
    "jax.random.categorical over the first few counts, under rx.expectation or rx.relax; or "
    "rx.straight_through(forward, surrogate), with the mean as the surrogate"
)
# The discrete samplers of `jax.random`, and what to write in place of each.
SAMPLERS = {"categorical": _CLASSES, "choice": _CLASSES, "bernoulli": _FLAGS}
SAMPLERS |= dict.fromkeys(["binomial", "multinomial", "geometric", "poisson"], _COUNTS)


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


def is_sample(step: Step) -> bool:
    """Whether a discrete step is a sampler's, or is given noise with no layer in between."""
    earlier = nearby(
        step.inputs, lambda s: s.has(Trait.CAST) or not (s.is_carry or s.rule.discrete)
    )
    return step.place.sampler in SAMPLERS or any(value.made_by(Trait.NOISE) for value in earlier)


def as_sample(step: Step, discrete: Discrete) -> Discrete:
    """The description of a step, or another if the step is part of a discrete sampler."""
    if (sampler := step.place.sampler) not in SAMPLERS:
        return discrete
    ops, revival = ("sample",), discrete.revival
    if SAMPLERS[sampler] is _COUNTS:
        revival = None
    elif jaxprs.BERNOULLI in step.helpers:
        revival = Threshold([_probability(step)], lambda r, p: gate(logit(p), **r.options))
    elif step.has(Trait.BINS):
        revival = _as_choice(step)
    elif isinstance(revival, Choice) and len(step.outputs) == 1:
        return Discrete(_name(step), _CLASSES, True, discrete.ops, _with_impossible(step, revival))
    return Discrete(
        _name(step), SAMPLERS[sampler], True, ops + discrete.ops * (len(step.outputs) > 1), revival
    )


def sample_at(program: Program, step: Step) -> Sample | None:
    """None unless the step is the last of a sampler whose probabilities are known."""
    if step.has(Trait.BINS):
        return _inverse_cdf(step) if step.place.sampler == "choice" else None
    if step.has(Trait.INEQUALITY):
        return _bernoulli(program, step)
    is_largest = step.rule.signs == (1,) or "axis" in step.params
    return _gumbel_max(program, step) if step.rule.discrete and is_largest else None


def _name(step: Step) -> str:
    return f"sampling (jax.random.{step.place.sampler})"


def _noisy_sum(step: Step) -> Step | None:
    total = step.inputs[0].made_by(Trait.ADD)
    return total if total and total.rule.signs == (1, 1) and step.sees(total) else None


def _gumbel_max(program: Program, step: Step) -> Sample | None:
    """`categorical`; with `top_k`, sampling without replacement."""
    (scores,), total, is_top_k = step.inputs, _noisy_sum(step), len(step.outputs) > 1
    if total is None or len(program.users[scores]) > 1:
        return None
    if is_top_k and program.users[step.outputs[0]]:
        return None
    axis = step.params["axis"] if is_top_k else step.params["axes"][0]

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


def _with_impossible(step: Step, choice: Choice) -> Choice:
    """For `categorical(log(p))`, adds the gradient of the classes with `p = 0`.

    The logarithm loses it, and a sample from a greedy policy would then have none at all.
    """
    total, axis = _noisy_sum(step), step.params["axes"][0]
    terms = (laid_out_from(value, step) for value in (total.inputs if total else []))
    logs = [(term.source, layout) for term, layout in terms if term.made_by(Trait.LOG)]
    if not logs or (logarithm := logs[0][0]) is None or not step.sees(logarithm):
        return choice

    def weights(relaxation: Relaxation, x: Array, p: Array) -> Array:
        chosen, p = jnp.asarray(choice.weights(relaxation, x)), relaid(p, logs[0][1], x.ndim)
        p, fixed = (jnp.moveaxis(each, axis, -1) for each in (p, lax.stop_gradient(p)))
        total = fixed.sum(-1, keepdims=True)
        gained = rules.variation(p) * jnp.where((fixed == 0) & (total > 0), 1 / total, 0)
        return chosen + gained - lax.stop_gradient(chosen) * gained.sum(-1, keepdims=True)

    return dataclasses.replace(choice, operands=choice.operands + logarithm.inputs, weights=weights)


def _probabilities_of_choice(step: Step) -> tuple[Value, AxisMap] | None:
    """The `p` of `jax.random.choice`, and the places of its axes among `[*samples, classes]`."""
    edges, draws = step.inputs
    total, scaled = (
        laid_out_from(edges, step)[0].made_by(Trait.CUMSUM),
        draws.made_by(Trait.PRODUCT),
    )
    if total is None or scaled is None:
        return None
    # Under vmap, the row sums that scale the draws show which axes are batch axes.
    (p,), axis = total.inputs, total.params["axis"]
    sums, layout = laid_out_from(scaled.inputs[0], step)
    batch = [a for a in range(len(p.shape)) if a != axis and p.shape[a] != 1]
    held = [a for a, size in enumerate(sums.shape) if size != 1]
    fits = [p.shape[a] for a in batch] == [sums.shape[a] for a in held]
    if not fits or draws.shape != step.outputs[0].shape:
        return None
    return p, {a: layout[b] for a, b in zip(batch, held, strict=True)} | {axis: len(draws.shape)}


def _as_choice(step: Step) -> Choice | None:
    """`jax.random.choice`, with the gradient of `one_hot(log(p))`."""
    if (found := _probabilities_of_choice(step)) is None:
        return None
    (p, layout), rank = found, len(step.outputs[0].shape) + 1
    classes = p.shape[max(layout, key=layout.__getitem__)]
    return Choice([p], classes, lambda r, p: one_hot(log(relaid(p, layout, rank)), **r.options))


def _inverse_cdf(step: Step) -> Sample | None:
    if (found := _probabilities_of_choice(step)) is None:
        return None
    (p, layout), (outcome,) = found, step.outputs

    def log_probability(p: Array, outcome: Array) -> Array:
        p = relaid(_widened(p), layout, outcome.ndim + 1)
        chosen = jnp.take_along_axis(p, outcome[..., None], axis=-1, mode="clip")
        return _log(chosen) - _log(p.sum(axis=-1, keepdims=True))

    assert step.inputs[1].source is not None
    return Sample(p, outcome, step.inputs[1].source.inputs[1], outcome.size, log_probability)


def _probability(bernoulli: Step) -> Value:
    """The `p` of `uniform < p`. With `mode="high"`, part of the noise is subtracted from it."""
    shifted = bernoulli.inputs[1].made_by(Trait.ADD)
    is_shifted = shifted and shifted.parent is bernoulli.parent
    return shifted.inputs[0] if shifted and is_shifted else bernoulli.inputs[1]


def _bernoulli(program: Program, step: Step) -> Sample | None:
    """`bernoulli`, or `uniform < p` in any of its spellings."""
    (outcome,), is_helper = step.outputs, jaxprs.BERNOULLI in step.helpers
    for side, (noise, p) in enumerate([step.inputs, step.inputs[::-1]]):
        call = _drawn_by(program, noise, step, jaxprs.UNIFORM)
        if is_helper or (call and list(map(constants.known_scalar, call.inputs[1:])) == [0, 1]):
            means_below = bool(constants.apply_elementwise(step, [side, 1 - side]))

            def log_probability(p: Array, flags: Array, means_below: bool = means_below) -> Array:
                p = _widened(p)
                p = jnp.where((p >= 0) & (p <= 1), p, 0.5)
                return _log(jnp.where(flags == means_below, p, 1 - p))

            p = _probability(step) if is_helper else p
            return Sample(p, outcome, noise, outcome.size, log_probability)
    return None


def _drawn_by(program: Program, noise: Value, user: Step, helper: str) -> Step | None:
    """The call of this sampler whose result `noise` is, if nothing else uses that."""
    origin = laid_out_from(noise, user)[0]
    calls = origin.source.ancestors() if origin.source else ()
    call = next((call for call in calls if call.helper == helper and origin in call.outputs), None)
    return call if len(program.users[origin]) == len(program.users[noise]) == 1 else None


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

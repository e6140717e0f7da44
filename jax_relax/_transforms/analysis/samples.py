"""Recognises the discrete samples: what to call each, how to relax it, and its log-probability."""

import dataclasses
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.derivatives import recording, rules
from jax_relax._elementwise.gate import gate
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.axes import AxisMap, laid_out_from, relaid, then
from jax_relax._transforms.graph.program import Program, Step, Value, closure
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
    "rx.expectation for an unbiased gradient, or rx.straight_through(forward, surrogate), with the "
    "mean as the surrogate"
)
# The discrete samplers of `jax.random`, and what to write in place of each.
SAMPLERS = {"categorical": _CLASSES, "choice": _CLASSES, "bernoulli": _FLAGS}
SAMPLERS |= dict.fromkeys(["binomial", "multinomial", "geometric", "poisson"], _COUNTS)


@dataclasses.dataclass(frozen=True)
class Sample:
    """Independent draws.

    Attributes:
        parameters: The logits, probabilities or rates, and any number of trials.
        outcome: What was drawn.
        shape: That of the outcome, with 1 along an axis whose entries are drawn together.
        log_probability: Maps the contents of `parameters` and `outcome` to an array of `shape`.
        bits: The steps that make its random numbers.
        size: How many of those it takes for the draws to be independent.
        inside: The steps that must pass on no gradient, once it has a score function.
        layouts: Where its steps hide them, the places of each parameter's axes in the outcome.
    """

    parameters: list[Value]
    outcome: Value
    shape: tuple[int, ...]
    log_probability: Callable[..., Array]
    bits: list[Step]
    size: int
    inside: list[Step]
    layouts: list[AxisMap] | None = None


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
    if step.has(Trait.INEQUALITY) and jaxprs.scopes_of(step.eqn)[-1:] == [recording.SAMPLE]:
        return _recorded(program, step)
    is_last = step.has(Trait.SELECT, Trait.NOISE, Trait.FLAT) and not step.has(Trait.LINK)
    if is_last and (counter := _COUNTERS.get(step.place.sampler or "")):
        return counter(program, step)
    if step.has(Trait.BINS):
        return _inverse_cdf(step) if step.place.sampler == "choice" else None
    if step.has(Trait.INEQUALITY):
        return _bernoulli(program, step)
    is_largest = step.has(Trait.COMPETITION) and (step.rule.signs == (1,) or "axis" in step.params)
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

    outcome = step.outputs[-1]
    shape = tuple(1 if is_top_k and a == axis else n for a, n in enumerate(outcome.shape))

    def log_probability(logits: Array, index: Array) -> Array:
        logits = jnp.moveaxis(lax.broadcast_to_rank(logits, len(scores.shape)), axis, -1)
        logits = jnp.broadcast_to(logits, (*logits.shape[:-1], scores.shape[axis]))
        index = jnp.moveaxis(index, axis, -1) if is_top_k else index[..., None]
        return recording.log_softmax_at(_widened(logits), index).reshape(shape)

    for noise, logits in (total.inputs, total.inputs[::-1]):
        if _drawn_by(program, noise, jaxprs.GUMBEL):
            bits = _bits_behind(noise)
            return Sample([logits], outcome, shape, log_probability, bits, scores.size, [step])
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
        return _log(chosen[..., 0]) - _log(p.sum(axis=-1))

    assert step.inputs[1].source is not None
    bits = _bits_behind(step.inputs[1].source.inputs[1])
    rows = {a: b for a, b in layout.items() if b < len(outcome.shape)}
    return Sample([p], outcome, outcome.shape, log_probability, bits, outcome.size, [step], [rows])


def _probability(bernoulli: Step) -> Value:
    """The `p` of `uniform < p`. With `mode="high"`, part of the noise is subtracted from it."""
    shifted = bernoulli.inputs[1].made_by(Trait.ADD)
    is_shifted = shifted and shifted.parent is bernoulli.parent
    return shifted.inputs[0] if shifted and is_shifted else bernoulli.inputs[1]


def _bernoulli(program: Program, step: Step) -> Sample | None:
    """`bernoulli`, or `uniform < p` in any of its spellings."""
    (outcome,), is_helper = step.outputs, jaxprs.BERNOULLI in step.helpers
    for side, (noise, p) in enumerate([step.inputs, step.inputs[::-1]]):
        call = _drawn_by(program, noise, jaxprs.UNIFORM)
        if is_helper or (call and list(map(constants.known_scalar, call.inputs[1:])) == [0, 1]):
            means_below = bool(constants.apply_elementwise(step, [side, 1 - side]))

            def log_probability(p: Array, flags: Array, means_below: bool = means_below) -> Array:
                p = _widened(p)
                p = jnp.where((p >= 0) & (p <= 1), p, 0.5)
                return _log(jnp.where(flags == means_below, p, 1 - p))

            p, bits = _probability(step) if is_helper else p, _bits_behind(noise)
            return Sample([p], outcome, outcome.shape, log_probability, bits, outcome.size, [step])
    return None


def _drawn_by(program: Program, noise: Value, helper: str) -> Step | None:
    """The call of this sampler whose result `noise` is, if nothing else uses that.

    On its way it may be laid out anew, or sliced by a scan.
    """
    while len(program.users[noise]) == 1 and (step := noise.source):
        for call in step.ancestors():
            if call.helper == helper and noise in call.outputs:
                return call
        is_slice = step.parent and step.parent.has(Trait.SCAN) and not step.has(Trait.MERGE)
        is_moved = step.has(Trait.RELAYOUT) or (is_slice and step.has(Trait.LINK))
        is_narrowed = step.has(Trait.CAST) and noise.aval.dtype.itemsize < 4
        if not is_moved or is_narrowed or not step.inputs[0].is_inexact:
            return None
        noise = step.inputs[0]
    return None


def _bits_behind(noise: Value) -> list[Step]:
    def behind(value: Value) -> list[Value]:
        return value.source.inputs if value.source and not value.made_by(Trait.NOISE) else []

    sources = (value.made_by(Trait.NOISE) for value in closure([noise], behind))
    return [next(filter(None, sources))]


def _recorded(program: Program, step: Step) -> Sample:
    """One of this library's hard samples: see `recording.py`."""
    (outcome,), steps = step.outputs, program.steps
    call = next(outer for outer in step.ancestors() if outer.helper)
    bits = [each for each in steps[call.number : step.number] if each.has(Trait.NOISE)]
    inside = itertools.takewhile(lambda each: recording.SAMPLE in each.scopes, steps[step.number :])
    logs = step.inputs[:1]
    return Sample(logs, outcome, outcome.shape, lambda x, _: x, bits, outcome.size, list(inside))


def _poisson(program: Program, step: Step) -> Sample | None:
    """It ends by selecting 0 where the rate is 0, unless it is a primitive."""
    call = next((outer for outer in step.ancestors() if outer.helper == jaxprs.POISSON), None)
    if call is None or step.outputs != call.outputs:
        return None
    if step.has(Trait.NOISE):
        rate = laid_out_from(step.inputs[1], step)
    elif test := _first_behind(step, Trait.EQUALITY):
        rate = test[0].inputs[0], test[1]
    else:
        return None
    steps = program.steps[call.number : step.number + 1]
    return _count(steps, [rate], lambda rate, k: k * _log(rate) - rate)


def _binomial(program: Program, step: Step) -> Sample | None:
    """It ends with `select(p < 0.5 | ..., k, n - k)`. A multinomial is a scan of these."""
    if not step.has(Trait.SELECT) or not (test := _first_behind(step, Trait.INEQUALITY)):
        return None
    others, layout = laid_out_from(step.inputs[1])
    if (difference := others.made_by(Trait.ADD)) is None or difference.rule.signs != (1, -1):
        return None
    if constants.known_scalar(test[0].inputs[1]) != 0.5 or not difference.inputs[0].source:
        return None
    return _count(
        program.steps[test[0].number : step.number + 1],
        [(test[0].inputs[0], test[1]), (difference.inputs[0], layout)],
        lambda p, n, k: k * _log(p) + (n - k) * _log(1 - p),
    )


def _geometric(program: Program, step: Step) -> Sample | None:
    """The failures are `floor(log(u) / log(1 - p))`."""
    if not step.rule.discrete or (ratio := step.inputs[0].made_by(Trait.QUOTIENT)) is None:
        return None
    (outcome,), (noise, failure) = step.outputs, ratio.inputs

    def log_probability(failure: Array, k: Array) -> Array:
        failure = jnp.where(jnp.isfinite(failure), failure, 0)
        return k * failure + _log(-jnp.expm1(failure))

    bits = _bits_behind(noise)
    return Sample([failure], outcome, outcome.shape, log_probability, bits, outcome.size, [step])


_COUNTERS = {"poisson": _poisson, "geometric": _geometric}
_COUNTERS |= dict.fromkeys(["binomial", "multinomial"], _binomial)


def _first_behind(step: Step, trait: Trait) -> tuple[Step, AxisMap] | None:
    """The comparison that a flag starts from, and the places of its axes in the step's output."""
    flags, layout = laid_out_from(step.inputs[0])
    if found := flags.made_by(trait):
        return found, layout
    earlier = (logic := flags.made_by(Trait.LOGIC)) and _first_behind(logic, trait)
    return (earlier[0], then(earlier[1], layout)) if earlier else None


def _count(
    steps: list[Step], parameters: list[tuple[Value, AxisMap]], formula: Callable[..., Array]
) -> Sample:
    """A sampler that loops until every entry is accepted. Its `formula` drops the constants."""
    (outcome,), (values, layouts) = steps[-1].outputs, zip(*parameters, strict=True)

    def log_probability(*arrays: Array) -> Array:
        pairs = zip(arrays[:-1], layouts, strict=True)
        given = (relaid(_widened(x), layout, len(outcome.shape)) for x, layout in pairs)
        return formula(*given, _widened(arrays[-1]))

    # The rounding of the number of trials is a step like any other.
    rounding = {laid_out_from(value)[0].source for value in values[1:]}
    held = {outer for each in steps for outer in (each, *each.ancestors())}
    held -= {*steps[-1].ancestors(), *rounding}
    inside = [each for each in held if not each.has(Trait.RELAYOUT)]
    bits = [each for each in steps if each.has(Trait.NOISE)]
    size = outcome.size
    return Sample(
        [*values], outcome, outcome.shape, log_probability, bits, size, inside, [*layouts]
    )


def _log(p: Array) -> Array:
    return jnp.log(jnp.where(p > 0, p, 1))


def _widened(x: Array) -> Array:
    return jnp.asarray(x).astype(working_dtype(jnp.result_type(x)))

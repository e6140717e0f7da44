"""The discrete steps that choose among classes: argmax, top-k, sorting and sampling."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.reductions import any_in_batch, class_ids
from jax_relax._methods.softmax import Softmax
from jax_relax._order.rank import rank
from jax_relax._selection.argmax import argmax as fast_argmax
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.primitives.axes import AxisMap, laid_out_from, relaid
from jax_relax._transforms.primitives.discrete import (
    Choice,
    Discrete,
    Relaxation,
    Sorted,
    Threshold,
)
from jax_relax._transforms.tracing.graph import Step, Value

_ARGMAX = "rx.gather(values, {0}) for values[index], rx.one_hot({0}) or rx.{1}(scores)"
_TOP_K = "rx.gather_top_k(values, scores, k) for values[indices], or rx.k_hot(scores, k)"
_SORT = (
    "rx.sort_by(values, scores) for values[argsort(scores)], rx.rank(scores) for ranks, or "
    "rx.gather_top_k(values, scores, k) for the first few"
)
_SAMPLE = (
    "rx.gumbel_softmax(key, logits, hard=True) for a one-hot, "
    "rx.gather(values, logits, method='gumbel_softmax', key=key) for values[sample], or "
    "rx.expectation for an unbiased gradient"
)
_COUNT = (
    "jax.random.categorical over the first few counts, under rx.expectation or rx.relax; or "
    "rx.straight_through(forward, surrogate), with the mean as the surrogate"
)
_CALLBACK = (
    "JAX cannot differentiate it; wrap a solver in rx.through_solver, and give anything else a "
    "rule with rx.custom_gradient"
)


def argmax(step: Step) -> Discrete:
    """`argmax` or `argmin`, with the gradient of `one_hot`."""
    (scores,), (axis,), is_max = step.inputs, step.params["axes"], step.name == "argmax"
    probabilities = _probabilities_of(step) if is_max else None

    def weights(relaxation: Relaxation, x: Array, p: Array | None = None) -> Array:
        if scores.is_bool:
            return _first_true(jnp.moveaxis(x if is_max else 1 - x, axis, -1))
        chosen = one_hot(x if is_max else -x, axis=axis, **relaxation.options)
        if probabilities and p is not None:
            chosen += _towards_impossible(chosen, relaid(p, probabilities[1], x.ndim), axis)
        return jnp.moveaxis(chosen, axis, -1)

    def index(x: Array) -> Array:
        found, dtype = fast_argmax(x if is_max else -x, axis), step.outputs[0].aval.dtype
        is_nan = jnp.isnan(found)

        def with_nan() -> Array:
            return jnp.where(is_nan, jnp.argmax(jnp.isnan(x), axis).astype(found.dtype), found)

        return lax.cond(any_in_batch(is_nan), with_nan, lambda: found).astype(dtype)

    operands, classes = (
        [scores, probabilities[0]] if probabilities else [scores],
        scores.shape[axis],
    )
    is_float = scores.is_inexact and classes <= 2**24
    revival = Choice(operands, classes, weights, index=index if is_float else None)
    fix = _ARGMAX.format("scores" if is_max else "-scores", step.name)
    return Discrete(step.name, fix, True, ("argmax",), revival)


def top_k(step: Step) -> Discrete:
    """The indices of `top_k`, with the gradient of `gather_top_k`."""
    (scores,), named = step.inputs, "axis" if step.name == "top_k" else "reduction_dimension"
    axis = step.params[named] % len(scores.shape)
    sign, k = 1 if step.params.get("is_max_k", True) else -1, step.outputs[1].shape[axis]

    def weights(relaxation: Relaxation, x: Array) -> Array:
        x = jnp.moveaxis(sign * x, axis, -1)
        winners = lax.top_k(lax.stop_gradient(x), k)[1][..., None] == class_ids(x[..., None, :])
        keep = lax.cummax(winners.astype(jnp.int8), x.ndim - 1) == winners
        slots = one_hot(
            jnp.broadcast_to(x[..., None, :], keep.shape), where=keep, **relaxation.options
        )
        return jnp.moveaxis(slots, -2, axis)

    revival = Choice([scores], scores.shape[axis], weights, labels={1: None})
    return Discrete("top_k indices", _TOP_K, True, ("top_k",), revival)


def sort(step: Step) -> Discrete:
    """What is sorted along with a key, with the gradient of `sort_by`; or ranks, with `rank`'s."""
    (key, *labels), axis = step.inputs, step.params["dimension"]

    def weights(relaxation: Relaxation, x: Array) -> Sorted:
        ids = lax.broadcasted_iota(jnp.int32, x.shape, axis)
        order = lax.sort((lax.stop_gradient(x), ids), axis, num_keys=1)[1]
        x, order = (jnp.expand_dims(jnp.moveaxis(a, axis, -1), axis) for a in (x, order))
        return Sorted(x, order, ids[..., None])

    revival: Choice | Threshold | None = None
    if labels and step.params["num_keys"] == 1:
        outputs: dict[int, Value | None] = dict(enumerate(labels, start=1))
        revival = _ranks(step) or Choice([key], key.shape[axis], weights, outputs, axis)
    return Discrete("sort indices", _SORT, True, ("sort",), revival)


def callback(step: Step) -> Discrete:
    """Code that runs outside JAX."""
    return Discrete(step.name, _CALLBACK, is_choice=True)


def inverse_cdf(step: Step) -> Choice | None:
    """The `searchsorted` of `jax.random.choice`, with the gradient of `one_hot(log(p))`."""
    if (found := probabilities_of_choice(step)) is None:
        return None
    p, layout = found

    def weights(relaxation: Relaxation, p: Array) -> Array:
        p = relaid(p, layout, len(step.outputs[0].shape) + 1)
        logits = jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1)), -jnp.inf)
        return one_hot(logits, **relaxation.options)

    return Choice([p], p.shape[max(layout, key=layout.__getitem__)], weights)


def probabilities_of_choice(step: Step) -> tuple[Value, AxisMap] | None:
    """The `p` of `jax.random.choice`, and the places of its axes among `[*samples, classes]`."""
    edges, draws = step.inputs
    total, scaled = laid_out_from(edges, step)[0].source, draws.source
    if total is None or total.name != "cumsum" or scaled is None or scaled.name != "mul":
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


def as_sample(discrete: Discrete, sampler: str) -> Discrete:
    """Renames a step that a discrete sampler of `jax.random` is made of."""
    renamed = dataclasses.replace(
        discrete, operation=f"sampling (jax.random.{sampler})", fix=_SAMPLE, is_choice=True
    )
    if sampler == "bernoulli":
        return dataclasses.replace(renamed, fix=discrete.fix)
    if sampler not in ("categorical", "choice"):
        return dataclasses.replace(renamed, fix=_COUNT, revival=None)
    is_top_k = discrete.ops == ("top_k",)
    return dataclasses.replace(renamed, ops=("sample", "top_k")) if is_top_k else renamed


def _probabilities_of(step: Step) -> tuple[Value, AxisMap] | None:
    """The `p` of `argmax(noise + log(p))`, and its layout."""
    total = step.inputs[0].source
    if total is None or total.name != "add" or step.place.sampler != "categorical":
        return None
    for term, layout in (laid_out_from(value, step) for value in total.inputs):
        if term.source is not None and term.source.name == "log" and step.sees(term.source):
            return term.source.inputs[0], layout
    return None


def _towards_impossible(chosen: Array, p: Array, axis: int) -> Array:
    """The gradient of the classes with `p = 0`, which the logarithm loses.

    Without it, a sample from a greedy policy would have none at all.
    """
    fixed = lax.stop_gradient(p)
    total = fixed.sum(axis, keepdims=True)
    gained = rules.variation(p) * jnp.where((fixed == 0) & (total > 0), 1 / total, 0)
    return gained - lax.stop_gradient(chosen) * gained.sum(axis, keepdims=True)


def _first_true(flags: Array) -> Array:
    """The one-hot of the first 1, as products of the flags. With none, the first class wins."""
    unset = jnp.cumprod(1 - flags, axis=-1)
    before = jnp.concatenate([jnp.ones_like(unset[..., :1]), unset[..., :-1]], axis=-1)
    return (flags * before).at[..., 0].add(unset[..., -1])


def _ranks(step: Step) -> Threshold | None:
    """For `argsort(argsort(x))`. A descending sort is an ascending one between two reversals."""
    axis = step.params["dimension"]

    def unreversed(value: Value) -> tuple[Value, bool]:
        source = value.source
        is_reversal = source is not None and source.name == "rev" and step.sees(source)
        if source and is_reversal and tuple(source.params["dimensions"]) == (axis,):
            return source.inputs[0], True
        return value, False

    def counts_up(value: Value) -> bool:
        origin, layout = laid_out_from(value, step)
        iota = origin.source
        return bool(iota and iota.name == "iota" and layout.get(iota.params["dimension"]) == axis)

    order, descending = unreversed(step.inputs[0])
    first = order.source
    if first is None or first.name != "sort" or first.params != step.params or not step.sees(first):
        return None
    if len(step.inputs) != 2 or first.outputs[1:] != [order] or not counts_up(step.inputs[1]):
        return None
    scores, (ids, is_reversed) = first.inputs[0], unreversed(first.inputs[1])
    if not counts_up(ids):
        return None

    def relaxed(relaxation: Relaxation, x: Array) -> Array:
        x = jnp.flip(x, axis) if is_reversed else x
        options = dataclasses.replace(relaxation, method=Softmax()).options
        return rank(x, axis, descending=descending, hard=True, **options)

    return Threshold([scores], relaxed, output=1)

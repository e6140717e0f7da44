"""The discrete steps that choose among classes: argmax, top-k and sorting."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arithmetic.reductions import any_in_batch, class_ids
from jax_relax._methods.softmax import Softmax
from jax_relax._order.rank import rank
from jax_relax._selection.argmax import argmax as fast_argmax
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import (
    Choice,
    Discrete,
    Relaxation,
    Sorted,
    Threshold,
)
from jax_relax._transforms.primitives.logits import logits_of

_ARGMAX = "rx.gather(values, {0}) for values[index], rx.one_hot({0}) or rx.{1}(scores)"
_TOP_K = "rx.gather_top_k(values, scores, k) for values[indices], or rx.k_hot(scores, k)"
_SORT = (
    "rx.sort_by(values, scores) for values[argsort(scores)], rx.rank(scores) for ranks, or "
    "rx.gather_top_k(values, scores, k) for the first few"
)
_CALLBACK = (
    "JAX cannot differentiate it; wrap a solver in rx.through_solver, and give anything else a "
    "rule with rx.custom_gradient"
)


def argmax(step: Step) -> Discrete:
    """`argmax` or `argmin`, with the gradient of `one_hot`."""
    (scores,), (axis,), is_max = step.inputs, step.params["axes"], step.rule.signs == (1,)
    logits, classes = logits_of(scores, step), scores.shape[axis]

    def weights(relaxation: Relaxation, x: Array) -> Array:
        if scores.is_bool:
            return _first_true(jnp.moveaxis(x if is_max else 1 - x, axis, -1))
        x = logits.compute(x)
        return jnp.moveaxis(one_hot(x if is_max else -x, axis=axis, **relaxation.options), axis, -1)

    def index(x: Array) -> Array:
        found, dtype = fast_argmax(x if is_max else -x, axis), step.outputs[0].aval.dtype
        is_nan = jnp.isnan(found)

        def with_nan() -> Array:
            return jnp.where(is_nan, jnp.argmax(jnp.isnan(x), axis).astype(found.dtype), found)

        return lax.cond(any_in_batch(is_nan), with_nan, lambda: found).astype(dtype)

    is_fast = scores.is_inexact and classes <= 2**24 and logits.operand is scores
    revival = Choice([logits.operand], classes, weights, index=index if is_fast else None)
    fix = _ARGMAX.format("scores" if is_max else "-scores", step.name)
    return Discrete(step.name, fix, True, ("argmax",), revival, (scores, (axis,)))


def top_k(step: Step) -> Discrete:
    """The indices of `top_k`, with the gradient of `gather_top_k`."""
    (scores,), logits = step.inputs, logits_of(step.inputs[0], step)
    axis = step.params[step.rule.params[0]] % len(scores.shape)
    sign, k = 1 if step.params.get("is_max_k", True) else -1, step.outputs[1].shape[axis]

    def weights(relaxation: Relaxation, x: Array, keys: Array) -> Array:
        x, keys = (jnp.moveaxis(sign * a, axis, -1) for a in (logits.compute(x), keys))
        winners = lax.top_k(lax.stop_gradient(keys), k)[1][..., None] == class_ids(x[..., None, :])
        keep = lax.cummax(winners.astype(jnp.int8), x.ndim - 1) == winners
        x = jnp.broadcast_to(x[..., None, :], keep.shape)
        return jnp.moveaxis(one_hot(x, where=keep, **relaxation.options), -2, axis)

    revival = Choice([logits.operand, scores], scores.shape[axis], weights, labels={1: None})
    return Discrete("top_k indices", _TOP_K, True, ("top_k",), revival, (scores, (axis,)))


def sort(step: Step) -> Discrete:
    """What is sorted along with a key, with the gradient of `sort_by`; or ranks, with `rank`'s."""
    (key, *labels), axis = step.inputs, step.params["dimension"]
    logits = logits_of(key, step)

    def weights(relaxation: Relaxation, x: Array, keys: Array) -> Sorted:
        ids = lax.broadcasted_iota(jnp.int32, keys.shape, axis)
        order = lax.sort((lax.stop_gradient(keys), ids), axis, num_keys=1)[1]
        x, order = (
            jnp.expand_dims(jnp.moveaxis(a, axis, -1), axis) for a in (logits.compute(x), order)
        )
        return Sorted(x, order, ids[..., None])

    if not labels or step.params["num_keys"] != 1:
        return Discrete("sort indices", _SORT, True, ("sort",))
    outputs: dict[int, Value | None] = dict(enumerate(labels, start=1))
    choice = Choice([logits.operand, key], key.shape[axis], weights, outputs, axis)
    scores = _argsorted(step)
    revival = _ranks(step) or choice
    return Discrete(
        "sort indices", _SORT, True, ("sort",), revival, (scores, (axis,)) if scores else None
    )


def callback(step: Step) -> Discrete:
    """Code that runs outside JAX."""
    return Discrete(step.name, _CALLBACK, is_choice=True)


def _first_true(flags: Array) -> Array:
    """The one-hot of the first 1, as products of the flags. With none, the first class wins."""
    unset = jnp.cumprod(1 - flags, axis=-1)
    before = jnp.concatenate([jnp.ones_like(unset[..., :1]), unset[..., :-1]], axis=-1)
    return (flags * before).at[..., 0].add(unset[..., -1])


def _unreversed(value: Value, sort: Step) -> tuple[Value, bool]:
    """A descending sort is an ascending one between two reversals."""
    step = value.made_by(Trait.REVERSAL)
    if step and sort.sees(step) and tuple(step.params["dimensions"]) == (sort.params["dimension"],):
        return step.inputs[0], True
    return value, False


def _argsorted(sort: Step) -> Value | None:
    """If the step is that of `argsort(x)`, the `x`."""
    if len(sort.inputs) != 2 or sort.params["num_keys"] != 1:
        return None
    (key, is_reversed), (ids, counts_down) = (_unreversed(value, sort) for value in sort.inputs)
    origin, layout = laid_out_from(ids)
    iota = origin.made_by(Trait.RANGE)
    if iota is None or layout.get(iota.params["dimension"]) != sort.params["dimension"]:
        return None
    return (key if is_reversed else None) if counts_down else sort.inputs[0]


def _ranks(step: Step) -> Threshold | None:
    """For `argsort(argsort(x))`."""
    order, descending = _unreversed(step.inputs[0], step)
    first = order.made_by(Trait.SORT)
    if first is None or first.params != step.params or not step.sees(first) or not order.position:
        return None
    if _argsorted(step) is not step.inputs[0] or (scores := _argsorted(first)) is None:
        return None
    logits, axis = logits_of(scores, step), step.params["dimension"]

    def relaxed(relaxation: Relaxation, x: Array) -> Array:
        options = dataclasses.replace(relaxation, method=Softmax()).options
        return rank(logits.compute(x), axis, descending=descending, hard=True, **options)

    return Threshold([logits.operand], relaxed, output=1)

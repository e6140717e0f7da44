"""The discrete steps that are step functions of a number: comparisons, rounding and binning."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._elementwise import comparisons
from jax_relax._elementwise.digitize import digitize as relaxed_digitize
from jax_relax._elementwise.gate import gate
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import Discrete, Relaxation, Threshold
from jax_relax._transforms.primitives.logits import (
    Logits,
    before_sigmoid,
    is_probability,
    logit,
    logits_of,
)

_COMPARISON = (
    "rx.{0}(a, b) for a {1} b, and rx.where(rx.{0}(a, b), x, y) for jnp.where; "
    "or rx.switch(logits, branches) for a choice of branch"
)
_EQUALITY = "rx.one_hot(scores) for scores == scores.max(), or rx.less(abs(a - b), tolerance)"
_STEP = "rx.gate(x), which is x > 0"
_BINS = "rx.digitize(x, edges), which is jnp.searchsorted(edges, x, side='right')"
_ROUND = "rx.round(x), or rx.quantize(x, step, low, high) for a grid with a learned step"
_CAST = "rx.take(values, position) for values[position.astype(int)], or rx.floor(x) or rx.round(x)"

_INEQUALITIES = {
    ">": comparisons.greater,
    ">=": comparisons.greater_equal,
    "<": comparisons.less,
    "<=": comparisons.less_equal,
}


def comparison(step: Step, symbol: str) -> Discrete:
    """An inequality, or an equality with the largest or smallest entry."""
    function, operation = _INEQUALITIES.get(symbol), f"comparison ({symbol})"
    fix = _COMPARISON.format(function.__name__, symbol) if function else _EQUALITY
    for x, other in step.inputs, step.inputs[::-1]:
        if extreme := _extreme_of(x, other):
            revival, scores = _one_hot(step, x, extreme, symbol), (x, tuple(extreme.params["axes"]))
            return Discrete(operation, fix, False, ("compare",), revival, scores)
    if function is None:
        return Discrete(operation, fix)
    found = [before_sigmoid(value, step) for value in step.inputs]
    are_probabilities = any(found) or any(map(is_probability, step.inputs))
    a, b = (
        logits or Logits(value, *[logit] * are_probabilities)
        for value, logits in zip(step.inputs, found, strict=True)
    )
    revival = Threshold(
        [a.operand, b.operand], lambda r, x, y: function(a.compute(x), b.compute(y), **r.options)
    )
    return Discrete(operation, fix, ops=("compare",), revival=revival)


def heaviside(step: Step) -> Discrete:
    """With the gradient of `gate`."""
    fits = step.inputs[0].shape in ((), step.outputs[0].shape)
    revival = Threshold(step.inputs[:1], lambda r, x: gate(x, **r.options)) if fits else None
    return Discrete("heaviside", _STEP, ops=("compare",), revival=revival)


def signbit(step: Step) -> Discrete:
    """With the gradient of `x < 0`. It is the step inside `copysign`."""
    revival = Threshold(step.inputs, lambda r, x: gate(-x, **r.options))
    return Discrete("signbit", "rx.less(x, 0), or rx.sign(x)", ops=("compare",), revival=revival)


def sign(step: Step) -> Discrete:
    """It is as much a rounding as a comparison."""
    revival = Threshold(step.inputs, lambda r, x: comparisons.sign(x, **r.options))
    return Discrete("sign", "rx.sign(x)", ops=("compare", "round"), revival=revival)


def rounding(step: Step, function: str) -> Discrete:
    """With the identity as its gradient."""
    if step.parent and step.parent.helper in jaxprs.DIVISIONS:
        # `x // y` rounds `(x - x % y) / y`, which has no gradient to pass on.
        steps = step.parent.blocks[0].steps
        remainder = next(each for each in steps if len(each.inputs) == 2)
        revival = Threshold(remainder.inputs, lambda _, x, y: lax.div(x, y))
        return Discrete("floor division", "rx.floor(x / y)", ops=("round",), revival=revival)
    fix = _ROUND if function == "round" else f"rx.{function}(x)"
    return Discrete(function, fix, ops=("round",), revival=Threshold(step.inputs, lambda _, x: x))


def cast(step: Step) -> Discrete | None:
    """A cast to integer has the identity as its gradient."""
    if step.outputs[0].is_bool:
        return Discrete("cast to bool", _STEP)
    if step.outputs[0].is_inexact or not step.inputs[0].is_inexact:
        return None
    revival = Threshold(step.inputs, lambda _, x: x)
    return Discrete("cast to integer", _CAST, ops=("round",), revival=revival)


def searchsorted(step: Step) -> Discrete:
    """With the gradient of `digitize`."""
    revival = _count(step, *step.inputs) if len(step.inputs) == 2 else None
    return Discrete("searchsorted", _BINS, ops=("compare",), revival=revival)


def digitize(step: Step) -> Discrete:
    """With the gradient of ours."""
    return Discrete("digitize", _BINS, ops=("compare",), revival=_count(step, *step.inputs[::-1]))


def _count(step: Step, edges: Value, x: Value) -> Threshold | None:
    """Batch axes must come first, as from `vmap`."""
    shape, batch = step.outputs[0].shape, len(edges.shape) - 1

    def relaxed(relaxation: Relaxation, edges: Array, x: Array) -> Array:
        count = jax.jit(lambda x, edges: relaxed_digitize(x, edges, **relaxation.options))
        for _ in range(batch):
            count = jax.vmap(count)  # type: ignore[assignment]
        return count(jnp.broadcast_to(x, shape), edges)

    fits = shape[:batch] == edges.shape[:-1] and x.shape in (shape, shape[batch:])
    return Threshold([edges, x], relaxed) if fits else None


def _extreme_of(x: Value, other: Value) -> Step | None:
    """The reduction, if `other` is `x.max(axes, keepdims=True)` or its minimum."""
    extreme, layout = laid_out_from(other)
    if (step := extreme.made_by(Trait.EXTREME)) is None or not step.params["axes"]:
        return None
    kept = [axis for axis in range(len(x.shape)) if axis not in step.params["axes"]]
    lined_up = all(x.shape[axis] == 1 or layout.get(n) == axis for n, axis in enumerate(kept))
    return step if lined_up and step.inputs[0].equals(x) else None


def _one_hot(step: Step, x: Value, extreme: Step, symbol: str) -> Threshold:
    (sign,), logits = extreme.rule.signs, logits_of(x, step)
    at_extreme, elsewhere = (">=", "<") if (sign > 0) == (x is step.inputs[0]) else ("<=", ">")
    # The two other comparisons always have the same answer.
    scale = (symbol in ("==", at_extreme)) - (symbol in ("!=", elsewhere))

    def relaxed(relaxation: Relaxation, x: Array) -> Array:
        axes = tuple(extreme.params["axes"])
        return scale * one_hot(sign * logits.compute(x), axis=axes, **relaxation.options)

    return Threshold([logits.operand], relaxed)

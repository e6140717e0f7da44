"""The discrete steps that are step functions of a number: comparisons, rounding and binning."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._elementwise import comparisons
from jax_relax._elementwise.digitize import digitize
from jax_relax._elementwise.gate import gate
from jax_relax._selection.one_hot import one_hot
from jax_relax._transforms.primitives import choices
from jax_relax._transforms.primitives.axes import laid_out_from
from jax_relax._transforms.primitives.discrete import Discrete, Relaxation, Threshold
from jax_relax._transforms.tracing import jaxprs
from jax_relax._transforms.tracing.graph import Step, Value

_COMPARISON = (
    "rx.{0}(a, b) for a {1} b, and rx.where(rx.{0}(a, b), x, y) for jnp.where; "
    "or rx.switch(logits, branches) for a choice of branch"
)
_EQUALITY = "rx.one_hot(scores) for scores == scores.max(), or rx.less(abs(a - b), tolerance)"
_BERNOULLI = (
    "rx.gate(logits, method='gumbel_softmax', key=key), which takes log-odds, or rx.expectation "
    "for an unbiased gradient"
)
_STEP = "rx.gate(x), which is x > 0"
_BINS = "rx.digitize(x, edges), which is jnp.searchsorted(edges, x, side='right')"
_ROUND = "rx.round(x), or rx.quantize(x, step, low, high) for a grid with a learned step"
_CAST = "rx.take(values, position) for values[position.astype(int)], or rx.floor(x) or rx.round(x)"

_SYMBOLS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INEQUALITIES = {
    "gt": comparisons.greater,
    "ge": comparisons.greater_equal,
    "lt": comparisons.less,
    "le": comparisons.less_equal,
}


def comparison(step: Step) -> Discrete:
    """An inequality, or an equality with the largest or smallest entry."""
    name, helpers = step.name.removesuffix("_to"), step.helpers
    if jaxprs.HEAVISIDE in helpers:
        return Discrete("heaviside", _STEP)
    if jaxprs.DIGITIZE in helpers:
        return Discrete("digitize", _BINS)
    if jaxprs.BERNOULLI in helpers:
        revival = Threshold([probability_of_bernoulli(step)], _bernoulli)
        return Discrete("bernoulli", _BERNOULLI, ops=("sample",), revival=revival)
    function, symbol = _INEQUALITIES.get(name), _SYMBOLS[name]
    fix = _COMPARISON.format(function.__name__, symbol) if function else _EQUALITY
    found = _extremum(step, name)
    if function and not found and helpers.isdisjoint(jaxprs.DIVISIONS):
        found = Threshold(
            step.inputs, lambda r, a, b: function(a, b, **r.options), may_pick_piece=True
        )
    return Discrete(f"comparison ({symbol})", fix, ops=("compare",), revival=found)


def probability_of_bernoulli(step: Step) -> Value:
    """The `p` of `uniform < p`. With `mode="high"`, part of the noise is subtracted from it."""
    p, source = step.inputs[1], step.inputs[1].source
    is_shifted = source is not None and source.name == "sub" and source.parent is step.parent
    return source.inputs[0] if source and is_shifted else p


def heaviside(step: Step) -> Discrete | None:
    """The selections of `jnp.heaviside`. The last of them has the gradient of `gate`."""
    if jaxprs.HEAVISIDE not in step.helpers:
        return None
    test = laid_out_from(step.inputs[0], step)[0].source
    revival = None
    if test and test.name == "lt" and test.inputs[0].shape in ((), step.outputs[0].shape):
        revival = Threshold(test.inputs[:1], lambda r, x: gate(x, **r.options), may_pick_piece=True)
    return Discrete("heaviside", _STEP, ops=("compare",), revival=revival)


def sign(step: Step) -> Discrete:
    """It is as much a rounding as a comparison."""
    revival = Threshold(
        step.inputs, lambda r, x: comparisons.sign(x, **r.options), may_pick_piece=True
    )
    is_inner = not step.helpers.isdisjoint(jaxprs.DIVISIONS)
    ops = "compare", "round"
    return Discrete("sign", "rx.sign(x)", ops=ops, revival=None if is_inner else revival)


def rounding(step: Step) -> Discrete:
    """`round`, `floor` or `ceil`, with the identity as its gradient."""
    revival = Threshold(step.inputs, lambda _, x: x)
    if step.parent and step.parent.helper in jaxprs.DIVISIONS:
        # `x // y` rounds `(x - x % y) / y`, which has no gradient to pass on.
        remainder = next(other for other in step.parent.blocks[0].steps if other.name == "rem")
        revival = Threshold(remainder.inputs, lambda _, x, y: lax.div(x, y))
        return Discrete("floor division", "rx.floor(x / y)", ops=("round",), revival=revival)
    fix = _ROUND if step.name == "round" else f"rx.{step.name}(x)"
    return Discrete(step.name, fix, ops=("round",), revival=revival)


def cast(step: Step) -> Discrete | None:
    """A cast to integer has the identity as its gradient."""
    if step.outputs[0].is_bool:
        return Discrete("cast to bool", _STEP)
    if step.outputs[0].is_inexact or not step.inputs[0].is_inexact:
        return None
    revival = Threshold(step.inputs, lambda _, x: x)
    return Discrete("cast to integer", _CAST, ops=("round",), revival=revival)


def binning(step: Step) -> Discrete:
    """`searchsorted`, with the gradient of `digitize`. Batch axes come first, as from `vmap`."""
    operation = "digitize" if jaxprs.DIGITIZE in step.helpers else "searchsorted"
    if step.place.sampler == "choice":
        return Discrete(operation, _BINS, ops=("sample",), revival=choices.inverse_cdf(step))
    (edges, x, *sorter), shape = step.inputs, step.outputs[0].shape
    batch = len(edges.shape) - 1

    def relaxed(relaxation: Relaxation, edges: Array, x: Array) -> Array:
        count = jax.jit(lambda x, edges: digitize(x, edges, **relaxation.options))
        for _ in range(batch):
            count = jax.vmap(count)  # type: ignore[assignment]
        return count(jnp.broadcast_to(x, shape), edges)

    fits = not sorter and shape[:batch] == edges.shape[:-1] and x.shape in (shape, shape[batch:])
    revival = Threshold([edges, x], relaxed, may_pick_piece=True) if fits else None
    return Discrete(operation, _BINS, ops=("compare",), revival=revival)


def _bernoulli(relaxation: Relaxation, p: Array) -> Array:
    is_certain = (p <= 0) | (p >= 1)
    logits = jax.scipy.special.logit(jnp.where(is_certain, 0.5, p))
    return gate(logits, **relaxation.options)


def _extremum(step: Step, name: str) -> Threshold | None:
    """`x == x.max(axis)` and its kin, with the gradient of `one_hot`."""
    for side, (x, other) in enumerate([step.inputs, step.inputs[::-1]]):
        extreme, layout = laid_out_from(other, step)
        reduction = extreme.source
        if reduction is None or reduction.name not in ("reduce_max", "reduce_min"):
            continue
        axes = tuple(reduction.params["axes"])
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        lined_up = all(x.shape[axis] == 1 or layout.get(n) == axis for n, axis in enumerate(kept))
        if reduction.inputs[0].equals(x) and axes and lined_up:
            return _one_hot_of(x, axes, reduction.name == "reduce_max", name, is_left=side == 0)
    return None


def _one_hot_of(
    x: Value, axes: tuple[int, ...], is_max: bool, name: str, *, is_left: bool
) -> Threshold:
    at_extreme, elsewhere = ("ge", "lt") if is_max == is_left else ("le", "gt")
    # The two other comparisons always have the same answer.
    scale = (name in ("eq", at_extreme)) - (name in ("ne", elsewhere))

    def relaxed(relaxation: Relaxation, x: Array) -> Array:
        return scale * one_hot(x if is_max else -x, axis=axes, **relaxation.options)

    return Threshold([x], relaxed, may_pick_piece=True)

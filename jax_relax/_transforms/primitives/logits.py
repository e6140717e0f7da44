"""Softmax and sigmoid keep order, so a step that follows one takes the logits before it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._transforms.graph import constants, jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait


class Logits(NamedTuple):
    """Scores, as `compute(operand)`."""

    operand: Value
    compute: Callable[[Array], Array] = lambda x: x


def logits_of(scores: Value, user: Step) -> Logits:
    """What a choice among `scores` is relaxed by. Unless they are probabilities, it is they."""
    negation = scores.made_by(Trait.ADD)
    if negation and negation.rule.signs == (-1,) and is_softmax(negation.inputs[0]):
        return Logits(scores, lambda x: -log(-x))
    return before_sigmoid(scores, user) or Logits(scores, *[log] * is_softmax(scores))


def before_sigmoid(value: Value, user: Step) -> Logits | None:
    """None unless the value is a sigmoid's output, or a part or rearrangement of one."""
    step = value.source
    if step is None or not user.sees(step):
        return None
    if step.has(Trait.SIGMOID):
        return Logits(step.inputs[0])
    if len(step.inputs) != 1:
        return _sigmoid_by_hand(step, user) if step.has(Trait.QUOTIENT) else None
    is_cast = step.has(Trait.CAST) and value.is_inexact
    inner = before_sigmoid(step.inputs[0], user) if is_cast or step.moved else None
    if inner is None or is_cast:
        return inner
    return Logits(inner.operand, lambda x: step.bind(inner.compute(x))[value.position])


def _sigmoid_by_hand(quotient: Step, user: Step) -> Logits | None:
    """For `1 / (1 + exp(-x))` and `exp(x) / (1 + exp(x))`."""
    top, total = quotient.inputs[0], quotient.inputs[1].made_by(Trait.ADD)
    terms = total.inputs if total and total.rule.signs == (1, 1) else []
    for one, power in zip(terms, terms[::-1], strict=True):
        step = power.made_by(Trait.EXP)
        if step and user.sees(step) and constants.known_scalar(one) == 1:
            if constants.known_scalar(top) == 1:
                return Logits(step.inputs[0], jnp.negative)
            return Logits(step.inputs[0]) if top.equals(power) else None
    return None


def log(p: Array) -> Array:
    """With no derivative at 0."""
    return jnp.where(p > 0, jnp.log(jnp.where(p > 0, p, 1)), -jnp.inf)


def logit(p: Array) -> Array:
    """With no derivative at 0 and 1, or beyond them."""
    inside, outside = (p > 0) & (p < 1), jnp.where(p > 0, jnp.inf, -jnp.inf)
    return jnp.where(inside, jax.scipy.special.logit(jnp.where(inside, p, 0.5)), outside)


def is_probability(value: Value) -> bool:
    """Whether it is a softmax, or a part or rearrangement of one."""
    step = value.defined.source
    if step is None or not value.is_inexact or step.has(Trait.LINK):
        return False
    if step.has(Trait.EXP):
        return _is_log_softmax(step.inputs[0])
    if step.has(Trait.QUOTIENT):
        powers, total = step.inputs[0], laid_out_from(step.inputs[1])[0].made_by(Trait.SUM)
        summed = _unmasked(total.inputs[0]) if total else []
        return bool(powers.made_by(Trait.EXP)) and any(map(powers.equals, summed))
    parts = step.inputs if step.has(Trait.CAST) else step.moved
    return len(parts) == 1 and is_probability(parts[0])


def _is_log_softmax(value: Value) -> bool:
    """JAX's own, or `x - logsumexp(x)`."""
    if value.source and jaxprs.LOG_SOFTMAX in value.source.helpers:
        return True
    if (step := value.made_by(Trait.ADD)) is None or step.rule.signs != (1, -1):
        return False
    x, normaliser = step.inputs

    def earlier(part: Value) -> list[Value]:
        source = part.defined.source
        return source.inputs if source and not part.equals(x) else []

    parts = closure([normaliser], earlier, limit=32)
    kinds = (any(p.made_by(trait) for p in parts) for trait in (Trait.LOG, Trait.SUM, Trait.EXP))
    return all(kinds) and any(map(x.equals, parts))


def is_softmax(value: Value, depth: int = 10) -> bool:
    """Whether each entry comes from a softmax, perhaps masked, averaged or normalised again."""
    step = value.defined.source
    if step is None or not depth or not value.is_inexact:
        return False
    if is_probability(value):
        return True
    if step.has(Trait.PRODUCT, Trait.QUOTIENT):
        parts = [part for part in step.inputs if not _is_weight(part)]
    else:
        parts = step.inputs if step.has(Trait.CAST, Trait.SUM) else step.moved
        parts = [p for p in parts if (fill := constants.known_scalar(p)) is None or fill > 0]
    return bool(parts) and all(is_softmax(part, depth - 1) for part in parts)


def _is_weight(value: Value) -> bool:
    """Whether it is made of flags, or is one positive number."""
    if step := value.made_by(Trait.RELAYOUT):
        return _is_weight(step.inputs[0])
    number = constants.known_scalar(value)
    return value.is_bool or bool(number is not None and np.real(number) > 0)


def _unmasked(value: Value) -> list[Value]:
    step = value.made_by(Trait.SELECT, Trait.CAST)
    return [value, *(v for operand in (step.inputs if step else []) for v in _unmasked(operand))]

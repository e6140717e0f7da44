"""Runs a method on one logit per entry: the step that gates and comparisons share."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._core.arguments.checks import is_positive, working_dtype
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._elementwise.fitting import fit_to_array
from jax_relax._methods.curves import CURVES, SIGMOID, Curve
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options


def decide(logits: Array, options: Options) -> Array:
    """The gate of each logit, hard or soft as asked, in the working dtype."""
    logits = logits.astype(working_dtype(logits.dtype))
    if options.where is not None:
        keep = lax.broadcast_to_rank(options.where.astype(bool), logits.ndim)
        logits = rules.select(keep, logits, -jnp.inf)
        if jnp.issubdtype(options.where.dtype, jnp.signedinteger):
            # An additive mask, which could not be refused while it was traced.
            logits += nan_where(lax.broadcast_to_rank(options.where < 0, logits.ndim), logits.dtype)
    options = fit_to_array(options, logits)
    clean, traits = logits, options.traits
    curve = SIGMOID if traits.second_order else CURVES.get(traits.fixed_alpha)
    if curve is None or (traits.draws_sample and not traits.samples_softmax):
        return _as_two_classes(logits, options)
    noisy = logits + logistic_noise(options.key, logits) if traits.draws_sample else logits
    logits, on = noisy if traits.adds_noise else logits, noisy > 0
    rule = _reinmax if traits.second_order else _along_curve
    temperature = lax.broadcast_to_rank(jnp.asarray(options.temperature, logits.dtype), logits.ndim)
    if recording.is_on() and options.draws_hard_sample:
        logs = jax.nn.log_sigmoid(jnp.where(on, 1, -1) * jnp.where(jnp.isfinite(clean), clean, 0))
        on, (logits, temperature) = recording.record(logs, options.key, on, (logits, temperature))
    elif options.hard:
        logits, temperature = recording.hard_step((logits, temperature))
    registered = rules.register(rules.protected(rule), forward_mode=options.forward_mode)
    return registered(curve, logits, temperature, on if options.hard else None)


def logistic_noise(key: Array | None, like: Array) -> Array:
    """The difference of two Gumbel numbers, from one uniform number."""
    assert key is not None
    # Half a step up, so that both tails end alike. `jax.random.logistic` can return -87.
    uniform = jax.random.uniform(key, like.shape, like.dtype) + float(jnp.finfo(like.dtype).eps) / 2
    return jnp.log(uniform / (1 - uniform))


def _as_two_classes(logits: Array, options: Options) -> Array:
    """With the classes first, the temperature and the method's fields broadcast as they are."""
    axes = ClassAxes((2, *logits.shape), (0,))
    options = dataclasses.replace(options, axes=axes, where=None)
    pair = jnp.stack([jnp.zeros_like(logits), logits])
    return Choice.make(options.logits(pair), options).weights()[1]


def _scores(curve: Curve, logits: Array, temperature: Array) -> tuple[Array, Array]:
    """Which entries are within the curve's reach, and `logits / temperature` there; else 0."""
    within = jnp.abs(logits * (1 / temperature)) < curve.reach
    return within, jnp.where(within, logits, 0) * (1 / temperature)


def _is_invalid(logits: Array, temperature: Array) -> Array:
    return jnp.isnan(logits) | ~is_positive(temperature)


def _value(curve: Curve, logits: Array, temperature: Array, on: Array | None) -> Array:
    if on is None:
        within, scores = _scores(curve, logits, temperature)
        result = jnp.where(within, curve.weight(scores), (logits > 0).astype(logits.dtype))
    else:
        result = on.astype(logits.dtype)
    result += nan_where(_is_invalid(logits, temperature), logits.dtype)
    return rules.batched_like(result, (logits, temperature))


def _guarded(slope: Array, change: Array, within: Array, invalid: Array) -> Array:
    """`slope * change`. Entries out of reach ignore their cotangent, and invalid ones give NaN."""
    return jnp.where(within | invalid, (slope + nan_where(invalid, slope.dtype)) * change, 0)


def _curve_tangent(_: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    (curve, logits, temperature, _), (_, d_logits, d_temperature, _) = args, tangents
    within, scores = _scores(curve, logits, temperature)
    slope, invalid = curve.slope(scores) * (1 / temperature), _is_invalid(logits, temperature)
    return _guarded(slope, d_logits - scores * d_temperature, within, invalid)


def _reinmax_tangent(_: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    curve, logits, temperature, on = args
    finite, sample = jnp.isfinite(logits), on.astype(logits.dtype)
    x = jnp.where(finite, logits, 0)
    up, down = jax.nn.sigmoid(x / temperature), jax.nn.sigmoid(-x / temperature)
    slope = ((sample + up) * (1 - sample + down) - curve.slope(x)) / 2
    return _guarded(slope, tangents[1], finite, _is_invalid(logits, temperature))


_along_curve = rules.with_tangent(_value, _curve_tangent)
_reinmax = rules.with_tangent(_value, _reinmax_tangent)

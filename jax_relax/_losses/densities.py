"""Gumbel-softmax in log space, where its samples and their density stay finite."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._core.arguments.checks import check_key, check_real, result_dtype, working_dtype
from jax_relax._core.arithmetic.reductions import class_ids, peak, row_sum
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits, pinned
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.gumbel import Gumbel
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options, logits_spec


def log_gumbel_softmax(
    key: Array,
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """The logarithm of `gumbel_softmax` for the same key, finite where that underflows.

    `log_softmax((logits + g) / temperature)`, with standard Gumbel noise `g`.

    Maddison, Mnih and Teh (2017), [The Concrete Distribution](https://arxiv.org/abs/1611.00712),
    where it is the ExpConcrete distribution.

    Args:
        key: A PRNG key.
        logits: Unnormalised log-probabilities of any shape.
        axis: The class axis, or a tuple of axes that share one distribution.
        temperature: As in `one_hot`.
        where: As in `one_hot`. Masked classes give `-inf`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `logits`. Values below the dtype's range stop at its minimum.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> log_sample = rx.log_gumbel_softmax(jax.random.key(0), jnp.zeros(64), temperature=0.01)
        >>> print(jnp.isfinite(log_sample).all(), jnp.exp(log_sample).min())
        True 0.0
    """
    check_key(key, "log_gumbel_softmax")
    logits = check_real("logits", logits)
    options = Options.check(
        logits.shape, axis, Gumbel(), temperature, where, False, key, forward_mode
    )
    return _log_sample(logits, options)


def gumbel_softmax_log_prob(
    log_sample: ArrayLike,
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """The log-density of a `log_gumbel_softmax` sample.

    Over the `n` unmasked classes, with `t` the temperature, it is
    `log((n - 1)!) + (n - 1) log(t) + sum(log_softmax(logits - t * log_sample))`. For the density
    of the sample itself, subtract `sum(log_sample)`; in a KL divergence that term cancels.

    Maddison, Mnih and Teh (2017), [The Concrete Distribution](https://arxiv.org/abs/1611.00712).

    Args:
        log_sample: As `log_gumbel_softmax` returns. It broadcasts against the logits, so many
            samples can be scored under one prior.
        logits: Unnormalised log-probabilities.
        axis: The class axis of the two together, or a tuple of axes.
        temperature: As in `one_hot`.
        where: As in `one_hot`. Masked classes take no part, and a fully masked row gives 0.
        forward_mode: As in `one_hot`.

    Returns:
        One value per row, in the wider dtype of the two arguments.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> log_sample = jnp.log(jnp.array([0.5, 0.5]))
        >>> print(jnp.exp(rx.gumbel_softmax_log_prob(log_sample, jnp.zeros(2))))
        0.25
    """
    log_sample, logits = check_real("log_sample", log_sample), check_real("logits", logits)
    mismatch = ValueError(
        f"log_sample of shape {log_sample.shape} does not fit logits of shape {logits.shape}. "
        "They must have the same classes, and their other axes must broadcast."
    )
    try:
        shape = jnp.broadcast_shapes(log_sample.shape, logits.shape)
    except ValueError:
        raise mismatch from None
    options = Options.check(shape, axis, "softmax", temperature, where, False, None, forward_mode)
    for x in log_sample, logits:
        padded = (1,) * (len(shape) - x.ndim) + x.shape
        if any(padded[a] != shape[a] for a in options.axes.axes):
            raise mismatch
    return _log_prob(log_sample, logits, options)


def _log_softmax(logits: Logits) -> Array:
    """Measured from the best class, so that its tiny value and gradient are not rounded away."""
    axis = logits.axis
    pivot, index = peak(logits.fixed, axis)
    scores, best = logits.scores(pivot), class_ids(logits.values, axis) == index
    scores = jnp.where(best, 0, scores - rules.variation(row_sum(jnp.where(best, scores, 0), axis)))
    return scores - jnp.log1p(row_sum(jnp.where(best, 0, jnp.exp(scores)), axis))


def _clamped(x: Array, dtype: jnp.dtype) -> Array:
    """Stops an overflow at the lowest finite value of `dtype`."""
    lowest = float(jnp.finfo(dtype).min)
    return jnp.where(x < lowest, lowest, x)


@compiled(logits_spec)
def _log_sample(logits: Array, options: Options) -> Array:
    dtype, rows = result_dtype(logits), options.logits(logits)
    choice = Choice.make(rows, options)
    log_weights = rules.register(_log_softmax, forward_mode=options.forward_mode)(choice.logits)
    log_weights = rules.select(rows.excluded(rows.pivot()), -jnp.inf, _clamped(log_weights, dtype))
    return options.axes.split(choice.outcome.poison(log_weights).astype(dtype))


def _log_prob_spec(log_sample: Array, logits: Array, options: Options) -> PartitionSpec:
    return options.row_spec(jnp.broadcast_arrays(log_sample, logits)[0])


@compiled(_log_prob_spec)
def _log_prob(log_sample: Array, logits: Array, options: Options) -> Array:
    dtypes = result_dtype(logits), result_dtype(log_sample)
    working = working_dtype(*dtypes)
    dtype = dtypes[0] if dtypes[0] == dtypes[1] else working
    log_sample, logits = jnp.broadcast_arrays(log_sample, logits)
    # As the sampler sees them, so that `"auto"` is the same temperature.
    rows, axis = dataclasses.replace(options, method=Gumbel()).logits(logits), options.axes.axis
    rows = Logits(rows.masked.astype(working), None, rows.temperature.astype(working), axis)
    outcome, excluded = Choice.make(rows, options).outcome, rows.excluded(rows.pivot())
    log_sample = rules.select(excluded, 0, options.axes.merge(log_sample).astype(working))
    rule = rules.register(_log_density, forward_mode=options.forward_mode)
    density = outcome.poison(_clamped(rule(rows, log_sample, excluded), dtype))
    # An unmasked class of weight zero lies outside the support.
    density = jnp.where(jnp.any(log_sample == -jnp.inf, axis, keepdims=True), -jnp.inf, density)
    return jnp.where(outcome.exhausted, 0, density).squeeze(axis).astype(dtype)


def _log_density(logits: Logits, log_sample: Array, excluded: Array) -> Array:
    temperature, (x, pivot) = logits.temperature, pinned(logits.masked, logits.pivot())
    count = row_sum((~excluded).astype(log_sample.dtype), logits.axis)
    # Up to a constant, this is minus the noise that would have produced the sample.
    residuals = (x - pivot) - temperature * jnp.where(log_sample == -jnp.inf, 0, log_sample)
    untempered = Logits(residuals, None, jnp.ones_like(temperature), logits.axis)
    terms = row_sum(jnp.where(excluded, 0, _log_softmax(untempered)), logits.axis)
    return lax.lgamma(jnp.maximum(count, 1)) + (count - 1) * jnp.log(temperature) + terms

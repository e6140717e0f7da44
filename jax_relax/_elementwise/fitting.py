"""`temperature="auto"` for a threshold: one temperature for the whole array."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.temperature import Auto, held_where, or_one
from jax_relax._core.temperature.padding import is_ordinary, padding_bound
from jax_relax._core.temperature.strays import shares
from jax_relax._selection.options import Options

# Times the mean distance, this is the deviation of normal numbers about the threshold. For a single
# entry it is the temperature that `one_hot` fits to two classes.
_REACH = 1.25


def fit_to_array(
    options: Options, gaps: Array, sizes: Array | float = 0.0, least: Array | float = 0.0
) -> Options:
    """The options, with a number in place of `"auto"`.

    Args:
        options: Those of a gate.
        gaps: From each entry to its threshold, in the working dtype.
        sizes: The numbers whose differences the gaps are, which say how finely those are rounded.
        least: A lower bound on the temperature.
    """
    if not isinstance(options.temperature, Auto):
        return options
    keep = True if options.where is None else options.where.astype(bool)
    keep, sizes = (jnp.broadcast_to(x, gaps.shape).ravel() for x in (keep, sizes))
    temperature = options.fitted(_for_threshold, gaps.ravel(), keep, sizes, least)
    if not options.hard:
        # A NaN entry's gradient would otherwise reach the rest through their temperature.
        temperature = jnp.where(jnp.isnan(gaps), lax.stop_gradient(temperature), temperature)
    return dataclasses.replace(options, temperature=temperature)


def _for_threshold(gaps: Array, keep: Array, sizes: Array, least: Array) -> Array:
    if gaps.size == 0:
        return jnp.ones((), gaps.dtype)
    usable = keep & is_ordinary(gaps)
    distances = jnp.sign(jnp.where(usable, lax.stop_gradient(gaps), 0)) * jnp.where(usable, gaps, 0)
    fixed, sizes = lax.stop_gradient((distances, jnp.abs(sizes.astype(gaps.dtype))))
    smallest = sizes.min(keepdims=True, where=usable, initial=jnp.inf)
    near = usable & (fixed <= padding_bound(fixed, fixed.max(keepdims=True), sizes, smallest, -1))
    # Entries are padding only beside others that are not.
    kept = jnp.where(near.any(), near, usable)
    weights = shares(distances[None], kept[None], sizes[None])[0]
    mean = jnp.sum(distances * (weights / jnp.maximum(weights.sum(), 1)))
    # A single entry and its threshold are a pair.
    return held_where(kept.sum() == 1, or_one(jnp.maximum(_REACH * mean, least)))

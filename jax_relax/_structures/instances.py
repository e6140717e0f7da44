"""The arguments that the structures share: their checks, and their split into instances."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._methods.names import METHODS
from jax_relax._methods.protocol import Method, traits_of
from jax_relax._selection.options import Options
from jax_relax._structures.choose import Structure, any_entry


def check_scores(name: str, scores: ArrayLike, *axes: str) -> Array:
    """Checks an array of floats that ends in the named axes."""
    scores = checks.check_real(name, scores)
    if not checks.is_float(scores):
        raise TypeError(
            f"{name} must be float scores, got dtype {scores.dtype}. "
            f"Cast them with {name}.astype(float)."
        )
    if scores.ndim < len(axes):
        raise ValueError(f"{name} must have shape [..., {', '.join(axes)}], got {scores.shape}.")
    return scores


def check_method(function: str, method: str | Method, *, can_sample: bool = True) -> None:
    """Refuses a method that has no smooth maximum. Anything else is left to `Options`."""
    given = METHODS.get(method) if isinstance(method, str) else method
    if not isinstance(given, Method):
        return
    traits = traits_of(given.checked())
    is_exact_sample = can_sample and traits.samples_softmax and not traits.adds_noise
    if traits.alpha is None or (traits.draws_sample and not is_exact_sample):
        name = repr(method) if isinstance(method, str) else type(method).__name__
        sample = "'categorical' for an exact sample" if can_sample else "an Entmax"
        raise ValueError(
            f"{function} has no meaning for method {name}. Pass 'softmax', 'sparsemax', "
            f"'entmax15' or {sample}; to perturb the scores with noise, use through_solver."
        )


def check_lengths(name: str, lengths: ArrayLike, batch: tuple[int, ...], size: int) -> Array:
    """Checks a length for each instance, and its range unless it is traced."""
    # Not through `jnp`, which would make a tracer of a number under jit.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(lengths))
    given: Any = lengths
    if not isinstance(given, Array):
        given = jnp.asarray(given) if is_traced else np.asarray(given)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be integers, got dtype {given.dtype}. For a mask of the real positions, "
            "pass mask.sum(-1, dtype=int)."
        )
    if not checks.broadcasts_to(given.shape, batch):
        raise ValueError(
            f"{name} of shape {given.shape} does not broadcast to the batch's shape {batch}. "
            "Pass one length for each instance."
        )
    if not is_traced and getattr(given, "is_fully_addressable", True):
        known = np.asarray(given)
        if np.any((known < 0) | (known > size)):
            raise ValueError(f"{name} must lie between 0 and the padded size {size}, got {known}.")
    return given


def is_out_of_range(length: Array, size: int) -> Array:
    """For a traced length, which could not be checked."""
    return (length < 0) | (length > size)


def each_instance(function: Callable[..., Any], options: Options, *arrays: Any) -> Any:
    """Maps `function(options, *arrays)` over the batch axes, which every array must have.

    The function's options hold its own temperature, mask and key.
    """
    axes = options.axes
    per_row = jax.tree.map(
        lambda x: jnp.broadcast_to(x, axes.keepdims_shape), (options.method, options.temperature)
    )
    where = None if options.where is None else jnp.broadcast_to(options.where, axes.shape)
    key = None if options.key is None else jax.random.split(options.key, axes.batch_shape)
    options = dataclasses.replace(
        options, method=per_row[0], temperature=per_row[1], where=where, key=key
    )
    for _ in axes.batch_shape:
        function = jax.vmap(function)
    return function(options, *arrays)


def per_instance(lengths: Any, options: Options) -> Any:
    """Lengths, or None, as int32 in the shape of the batch."""
    batch = options.axes.batch_shape
    return jax.tree.map(lambda n: jnp.broadcast_to(n.astype(jnp.int32), batch), lengths)


def widened(scores: Array, dtype: Any, keep: Array | None = None) -> Array:
    """In the working dtype for a result in `dtype`, with `-inf` where `keep` is False."""
    wide = checks.working_dtype(dtype)
    if scores.dtype != wide:
        # XLA may otherwise skip the caller's rounding to half precision in some passes only.
        scores = lax.optimization_barrier(scores).astype(wide)
    return scores if keep is None else jnp.where(keep.astype(bool), scores, -jnp.inf)


def is_invalid(scores: Any, options: Options) -> Array:
    """Whether an instance holds an unmasked NaN, or has an additive integer mask."""
    invalid = any_entry(jnp.isnan, scores)
    if options.where is not None and jnp.issubdtype(options.where.dtype, jnp.signedinteger):
        invalid |= (options.where < 0).any()
    return invalid


def common_dtype(*arrays: Array) -> Any:
    """The dtype that the arrays share, or else the widest, even under strict promotion."""
    dtypes = {x.dtype for x in arrays}
    return dtypes.pop() if len(dtypes) == 1 else checks.working_dtype(*dtypes)


def rounded(result: Any, dtype: Any) -> Any:
    """Each array of a result, in the caller's dtype."""
    return jax.tree.map(lambda x: x.astype(dtype), result)


def structure_spec(scores: Array, options: Options, *_: Any, **__: Any) -> Any:
    """The sharding of a `Structure`."""
    return Structure._make((PartitionSpec(*spec_of(scores)), options.row_spec(scores)))

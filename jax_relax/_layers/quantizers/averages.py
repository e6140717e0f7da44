"""A codebook that follows its inputs by moving averages, and restarts the codes that they leave."""

from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._layers.quantizers.codes import count_codes

# A code that is never chosen would otherwise decay to 0 / 0.
_MIN_COUNT = 2.0**-40
_UNUSED_SHARE_OF_MEAN = 0.1


class Averages(NamedTuple):
    """For each code, the moving count `[N]` and sum `[N, D]` of the inputs nearest to it."""

    counts: Array
    sums: Array

    def widened(self) -> Self:
        dtype = working_dtype(self.counts.dtype, self.sums.dtype)
        return type(self)(self.counts.astype(dtype), self.sums.astype(dtype))

    def codebook(self) -> Array:
        """The mean of each code's inputs. It has no gradient."""
        counts, sums = lax.stop_gradient(self).widened()
        return sums / jnp.maximum(counts, _MIN_COUNT)[..., None]


def _same_specs(averages: Averages, *_: Any, **__: Any) -> Averages:
    return jax.tree.map(lambda x: PartitionSpec(*spec_of(x)), averages)


@compiled(_same_specs, static=("restart_unused", "axis_name"))
def update(
    averages: Averages,
    inputs: Array,
    nearest: Array,
    decay: ArrayLike,
    *,
    restart_unused: bool,
    axis_name: Hashable,
) -> Averages:
    """One step for `inputs` `[*tokens, D]`. Those whose `nearest` code is -1 are left out."""
    old = averages.widened()
    dtype, codebook, nearest = old.sums.dtype, old.codebook(), nearest.ravel()
    inputs = inputs.reshape(-1, inputs.shape[-1]).astype(dtype)
    inputs = jnp.where(nearest[:, None] >= 0, inputs, 0)
    batch = Averages(
        count_codes(nearest, len(codebook)).astype(dtype),
        jax.ops.segment_sum(inputs, nearest, len(codebook)),
    )
    if axis_name is not None:
        batch = lax.psum(batch, axis_name)

    decay = jnp.where(batch.counts.any(), jnp.asarray(decay, dtype), 1)
    new = jax.tree.map(lambda past, now: decay * past + (1 - decay) * now, old, batch)
    new = _replaced(new, new.counts < _MIN_COUNT, codebook, _MIN_COUNT)
    if restart_unused and inputs.size != 0:
        errors = jnp.sum(jnp.square(inputs - codebook[nearest]), axis=-1)
        new = _restarted(new, inputs, jnp.where(nearest >= 0, errors, 0), axis_name)
    return jax.tree.map(lambda x, stored: x.astype(stored.dtype), new, averages)


def _restarted(averages: Averages, inputs: Array, errors: Array, axis_name: Hashable) -> Averages:
    """Moves the unused codes to the inputs with the largest errors, as far as those last."""
    mean = averages.counts.mean()
    unused = averages.counts < _UNUSED_SHARE_OF_MEAN * mean
    vectors, found = _worst_inputs(inputs, errors, len(unused), axis_name)
    turn = jnp.cumsum(unused, dtype=jnp.int32) - 1
    # At the mean count, a restarted code has time to find its inputs before it is judged again.
    return _replaced(averages, unused & found[turn], vectors[turn], mean)


def _worst_inputs(
    inputs: Array, errors: Array, count: int, axis_name: Hashable
) -> tuple[Array, Array]:
    """The `count` inputs of all devices with the largest errors, and which of them exist."""
    if axis_name is None:
        rows = largest_distinct(errors, count)
    else:
        # Devices exchange their errors, and then only the inputs that were chosen.
        rows = largest_distinct(lax.all_gather(errors, axis_name, tiled=True), count)
        rows -= lax.axis_index(axis_name) * errors.size
    is_here = (rows >= 0) & (rows < errors.size)
    vectors, found = jnp.where(is_here[:, None], inputs[rows], 0), is_here.astype(jnp.int32)
    if axis_name is not None:
        vectors, found = lax.psum((vectors, found), axis_name)
    return vectors, found > 0


def largest_distinct(errors: Array, count: int) -> Array:
    """The indices of the `count` largest positive values, then -1.

    Equal values count once, so that copies of an input do not restart several codes.
    """
    order = jnp.argsort(errors, descending=True).astype(jnp.int32)
    ordered = errors[order]
    is_new = (ordered != jnp.pad(ordered, (1, 0))[:-1]) & (ordered > 0)
    places = jnp.where(is_new, jnp.cumsum(is_new, dtype=jnp.int32) - 1, count)
    return jnp.full(count, -1, jnp.int32).at[places].set(order, mode="drop")


def _replaced(averages: Averages, where: Array, vectors: Array, count: ArrayLike) -> Averages:
    """With these codes at these vectors, as if each had this count."""
    return Averages(
        jnp.where(where, count, averages.counts),
        jnp.where(where[:, None], count * vectors, averages.sums),
    )

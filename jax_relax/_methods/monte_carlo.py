"""A Monte Carlo mean in constant memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.rules import recomputed


def sample_mean(sample: Callable[[Array], Array], key: Array | None, num_samples: int) -> Array:
    """The mean of `sample(key)` over fresh keys. The backward pass draws each sample again."""
    assert key is not None

    @recomputed
    def nth(n: Array) -> Array:
        return sample(jax.random.fold_in(key, n))

    # Built from a sample, the carry varies over the same devices as the body under shard_map.
    zero = jnp.zeros_like(nth(jnp.int32(0)))
    return lax.fori_loop(0, num_samples, lambda n, total: total + nth(n), zero) / num_samples

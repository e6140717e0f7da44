"""A Monte Carlo mean in constant memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives.rules import recomputed
from jax_relax._core.runtime.jax_internals import without_scan3


def sample_mean(sample: Callable[[Array], Any], key: Array | None, num_samples: int) -> Any:
    """The mean of the pytree `sample(key)` over fresh keys. A derivative draws each again."""
    assert key is not None

    @recomputed
    def nth(n: Array) -> Any:
        return sample(jax.random.fold_in(key, n))

    # Built from a sample, the carry varies over the same devices as the body under shard_map.
    zero = jax.tree.map(jnp.zeros_like, nth(jnp.int32(0)))
    with without_scan3():
        total = lax.fori_loop(0, num_samples, lambda n, t: jax.tree.map(jnp.add, t, nth(n)), zero)
    return jax.tree.map(lambda x: x / num_samples, total)

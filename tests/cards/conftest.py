"""These need CUDA's compiler and Triton, and no GPU: `make test-cards` sets them up."""

import jax

from benchmarks.compilation import cards  # noqa: F401 (it sets JAX's environment)

# What is compiled for an absent card cannot be loaded again.
jax.config.update("jax_enable_compilation_cache", False)

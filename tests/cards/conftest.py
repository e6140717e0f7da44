"""These need CUDA's compiler and Triton, and no GPU: `make test-cards` sets them up."""

import cards  # noqa: F401 (it sets JAX's environment)
import jax

# What is compiled for an absent card cannot be loaded again.
jax.config.update("jax_enable_compilation_cache", False)

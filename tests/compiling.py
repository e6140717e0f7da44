"""How the tests compile: quickly or with XLA's defaults, and in a CPU's forms or a GPU's."""

import jax
import pytest

from jax_relax._core.runtime import platforms

# Part of the key of JAX's caches, so neither form is taken for the other.
gpu_forms = jax.make_user_context(False)


def set_optimised(optimised):
    """Optimising doubles the time to compile, so only the tests that need it wait for it."""
    quickly = not optimised and jax.default_backend() == "cpu"
    if jax.config.read("jax_disable_most_optimizations") and not quickly:
        # The flag is in the key of the cache on disk, but not of jit's own.
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", quickly)


def allow_gpu_forms():
    """Within `gpu_forms(True)`, any device then runs the code that a GPU would be given."""
    on_cpu, on_gpu = platforms.on_cpu, platforms.on_gpu
    platforms.on_cpu = lambda tuned, plain, *args: (
        plain(*args) if gpu_forms.value else on_cpu(tuned, plain, *args)
    )
    platforms.on_gpu = lambda tuned, plain, *args: (
        tuned(*args) if gpu_forms.value else on_gpu(tuned, plain, *args)
    )


def skip_if_miscompiled():
    """For a test of long rows. Mark it `optimised` too, so that CI runs it on the newer JAX."""
    if gpu_forms.value and jax.default_backend() == "cpu" and jax.__version_info__ < (0, 12):
        pytest.skip("In a GPU's forms, this CPU back end gets long sums and maxima with NaN wrong.")

import jax
import numpy as np
import pytest
from checking import MAPPERS
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    """Optimising doubles the time to compile, so only tests marked `optimised` wait for it."""
    marked = request.node.get_closest_marker("optimised") is not None
    jax.config.update(
        "jax_disable_most_optimizations", not marked and jax.default_backend() == "cpu"
    )


@pytest.fixture(autouse=True)
def _restore_print_options():
    """Some pages and examples change them, and the doctests compare printed arrays."""
    with np.printoptions():
        yield


@pytest.fixture
def strict():
    """JAX's strict dtype and rank promotion."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=MAPPERS)
def mapper(request):
    return MAPPERS[request.param]

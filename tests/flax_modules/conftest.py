import jax
import pytest


@pytest.fixture(params=["nnx", "linen"])
def api(request):
    return request.param


@pytest.fixture(autouse=True)
def full_precision():
    """A GPU would otherwise round the references' matrix products."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests run tiny programs once, so optimising the machine code is most of their time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)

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

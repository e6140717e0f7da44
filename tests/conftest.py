import jax
import numpy as np
import pytest
from checking import MAPPERS
from compiling import gpu_forms
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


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
def full_precision():
    """A GPU would otherwise round the references' matrix products."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture
def gpu_form():
    with gpu_forms(True):
        yield


@pytest.fixture(params=["own_form", "gpu_form"])
def form(request):
    """The code for this device, and then the code for a GPU, run on this device."""
    with gpu_forms(request.param == "gpu_form"):
        yield


@pytest.fixture(params=MAPPERS)
def mapper(request):
    return MAPPERS[request.param]

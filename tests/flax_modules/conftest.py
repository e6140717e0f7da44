import pytest


@pytest.fixture(params=["nnx", "linen"])
def api(request):
    return request.param


@pytest.fixture(autouse=True)
def _always_in_full_precision(full_precision):
    """The modules are compared with plain matrix products."""

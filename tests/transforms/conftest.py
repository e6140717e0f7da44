import pytest


@pytest.fixture(autouse=True)
def _always_in_full_precision(full_precision):
    """The oracles are plain matrix products."""

import pytest


@pytest.fixture(autouse=True)
def _always_strict(strict):
    """The whole contract holds under strict dtype and rank promotion."""

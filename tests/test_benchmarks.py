"""The benchmarks are too slow to run here, but each must still find what it imports."""

import importlib
import pkgutil

import pytest

import benchmarks

# The first two set JAX up for an absent card. test_integration.py imports the third.
APART = ("cards", "plan", "published")
MODULES = [
    module.name
    for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")
    if module.name.rpartition(".")[2] not in APART
]


@pytest.mark.parametrize("name", MODULES)
def test_it_imports_and_says_what_it_is_for(name):
    assert importlib.import_module(name).__doc__

"""Tests that use the `integration` extra skip without it. So that none skips unseen, this fails."""

import importlib
import sys

import pytest

MODULES = ["distrax", "haiku", "rlax", "benchmarks.experiments.published"]
if sys.version_info < (3, 12):
    MODULES.append("gymnax")


@pytest.mark.parametrize("module", MODULES)
def test_the_extra_that_make_test_all_installs_can_be_imported(module):
    assert importlib.import_module(module).__name__ == module

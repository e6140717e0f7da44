"""Settings for every test and doctest, and the choice of the quick slice."""

import collections
import gc
import os
import re
import zlib
from pathlib import Path

import compiling
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Source lines in compiled code are for profilers, and slow to record.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).with_name(".jax_cache")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
compiling.allow_gpu_forms()
# Tracing makes millions of objects that live until the test ends.
gc.set_threshold(200_000)


def pytest_addoption(parser):
    parser.addoption("--slice", action="store_true", help="run a quick sample of the tests")
    parser.addoption("--rest", action="store_true", help="run what --slice leaves out")
    parser.addoption("--gpu-forms", action="store_true", help="run the code that a GPU is given")
    parser.addoption(
        "--kernels",
        choices=["interpreter", "h100", "gpu"],
        help="test the Triton kernels too: interpreted, compiled for an H100, or on this GPU",
    )


def pytest_configure(config):
    # Triton reads this when a kernel is defined.
    if config.getoption("--kernels") == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_ignore_collect(collection_path, config):
    """Leaves out what needs the `triton` extra, or another way of running the kernels."""
    mode = config.getoption("--kernels")
    if collection_path.name in ("_kernels", "kernels") and mode is None:
        return True
    if collection_path.match("kernels/test_*.py"):
        return (collection_path.name == "test_h100.py") != (mode == "h100") or None
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slice") or config.getoption("--rest"):
        kept = _slice(items) if config.getoption("--slice") else set(items) - _slice(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    # Together, since each switch to optimised code empties JAX's caches.
    items.sort(key=lambda item: not _is_optimised(item))


def _slice(items):
    """The doctests, the tests marked `every_case`, and one case of about a third of the others.

    A hash of a test's name decides, so that the choice is stable and differs from test to test.
    """
    kept, cases = set(), collections.defaultdict(list)
    for item in items:
        if isinstance(item, pytest.DoctestItem) or item.get_closest_marker("every_case"):
            kept.add(item)
        elif not item.get_closest_marker("slow"):
            cases[re.split(r"[\[@]", item.nodeid)[0]].append(item)
    for name, found in cases.items():
        position, left_out = divmod(zlib.crc32(name.encode()), 3)
        if not left_out:
            kept.add(found[position % len(found)])
    return kept


def _is_optimised(item):
    return item.get_closest_marker("optimised") is not None


@pytest.fixture(autouse=True)
def _compile_as_asked(request):
    compiling.set_optimised(_is_optimised(request.node))
    with compiling.gpu_forms(request.config.getoption("--gpu-forms")):
        yield


def pytest_runtest_teardown():
    # JAX's caches grow to millions of objects, which every full collection would walk again.
    gc.collect()
    gc.freeze()

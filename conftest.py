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
    parser.addoption("--half", type=int, choices=[0, 1], help="run half of each large matrix")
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
    kept = set(items)
    if config.getoption("--slice") or config.getoption("--rest"):
        kept = _slice(items) if config.getoption("--slice") else kept - _slice(items)
    if config.getoption("--half") is not None:
        kept &= _half(items, config.getoption("--half"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    # Together, since each switch to optimised code empties JAX's caches.
    items.sort(key=lambda item: not _is_optimised(item))


def _slice(items):
    """The doctests, the tests marked `every_case`, and one case of about a third of the others.

    A hash of a test's name decides, so that the choice is stable and differs from test to test.
    """
    kept = {item for item in items if _is_always_run(item)}
    others = [item for item in items if item not in kept and not item.get_closest_marker("slow")]
    for name, cases in _by_test(others).items():
        position, left_out = divmod(zlib.crc32(name.encode()), 3)
        if not left_out:
            kept.add(cases[position % len(cases)])
    return kept


def _half(items, half):
    """Each case of a test with many is in one half, so that two JAX lines can share the work.

    Both halves have the transforms, which read each version's jaxprs, and what one line runs alone.
    """
    kept = set()
    for name, cases in _by_test(items).items():
        is_shared = len(cases) >= 4 and not re.match(
            r"tests/(transforms|test_examples|test_hard_prompt)", name
        )
        for position, item in enumerate(cases):
            is_mine = zlib.crc32(f"{name}{position}".encode()) // 7 % 2 == half
            if is_mine or not is_shared or "gpu_form" in item.name or _is_always_run(item):
                kept.add(item)
    return kept


def _by_test(items):
    cases = collections.defaultdict(list)
    for item in items:
        cases[re.split(r"[\[@]", item.nodeid)[0]].append(item)
    return cases


def _is_always_run(item):
    return isinstance(item, pytest.DoctestItem) or item.get_closest_marker("every_case")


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

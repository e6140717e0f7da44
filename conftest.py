"""Settings for every test and doctest."""

import gc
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
pytest.register_assert_rewrite("checking", "contract_checks")
# Tracing makes millions of objects that live until the test ends.
gc.set_threshold(200_000)

MEMORY_MAPS = Path("/proc/self/maps")


def pytest_addoption(parser):
    parser.addoption("--gpu-forms", action="store_true", help="run the code that a GPU is given")


def pytest_itemcollected(item):
    if isinstance(item, pytest.DoctestItem):
        item.add_marker("quick")


def pytest_collection_modifyitems(items):
    # Together, since each switch to optimised code empties JAX's caches.
    items.sort(key=lambda item: not _is_optimised(item))


def _is_optimised(item):
    return item.get_closest_marker("optimised") is not None


@pytest.fixture(autouse=True)
def _compile_as_asked(request):
    compiling.set_optimised(_is_optimised(request.node))
    with compiling.gpu_forms(request.config.getoption("--gpu-forms")):
        yield


def pytest_runtest_teardown():
    # Each compiled function holds some of the 65,530 memory maps that Linux allows a process.
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.unfreeze()
    # JAX's caches grow to millions of objects, which every full collection would walk again.
    gc.collect()
    gc.freeze()

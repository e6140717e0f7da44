"""Settings for every test and doctest."""

import gc

import jax

jax.config.update("jax_num_cpu_devices", 4)
# Source lines in compiled code are for profilers, and slow to record.
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_runtest_teardown():
    # JAX's caches grow to millions of objects, which every full collection would walk again.
    gc.collect()
    gc.freeze()

"""Settings for every test and doctest."""

import jax

jax.config.update("jax_num_cpu_devices", 4)

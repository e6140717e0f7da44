"""These need the `triton` extra. They run on a GPU, or with TRITON_INTERPRET=1 on the CPU."""

import os

import jax
import jax.numpy as jnp
import pytest
from kernels import interpreter

from jax_relax._core.arguments.implementations import kernels_run_here

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def _run_the_kernels(monkeypatch, strict):
    if IS_INTERPRETED:
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr("jax_triton.triton_call", interpreter.triton_call)
    else:
        assert kernels_run_here(), "XLA would stand in for the kernels. Set TRITON_INTERPRET=1."


@pytest.fixture
def half():
    """The interpreter has no bfloat16."""
    return jnp.float16 if IS_INTERPRETED else jnp.bfloat16


@pytest.fixture
def several_devices():
    if not IS_INTERPRETED:
        pytest.skip("Only the interpreter runs the kernels on the CPU's devices.")


@pytest.fixture
def real_gpu():
    if IS_INTERPRETED:
        pytest.skip("Too slow to interpret.")

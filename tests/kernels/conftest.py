import jax
import jax.numpy as jnp
import pytest


@pytest.fixture(scope="session")
def mode(request):
    return request.config.getoption("--kernels")


@pytest.fixture(autouse=True)
def _run_the_kernels(mode, monkeypatch, strict):
    if mode == "interpreter":
        # Not above, since Triton must be imported after TRITON_INTERPRET is set.
        from kernels import interpreter

        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr("jax_triton.triton_call", interpreter.triton_call)
    elif mode == "gpu":
        assert jax.default_backend() == "gpu", "JAX has no GPU, so XLA would stand in for them."


@pytest.fixture
def half(mode):
    """The interpreter has no bfloat16."""
    return jnp.float16 if mode == "interpreter" else jnp.bfloat16


@pytest.fixture
def several_devices(mode):
    if mode != "interpreter":
        pytest.skip("Only the interpreter runs the kernels on the CPU's devices.")

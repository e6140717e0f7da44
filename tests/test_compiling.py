"""The suite's own switches really change the code that runs."""

import jax
import jax.numpy as jnp
import pytest
from compiling import gpu_forms, set_optimised

import jax_relax as rx


def test_an_optimised_test_cannot_reuse_code_that_was_compiled_quickly(caplog):
    logits = jnp.zeros((2, 3))
    rx.softmax(logits)
    set_optimised(True)
    with jax.log_compiles():
        rx.softmax(logits)
    assert ("Compiling jit(class_weights)" in caplog.text) == (jax.default_backend() == "cpu")


@pytest.mark.quick
def test_the_forms_for_a_gpu_are_those_that_are_lowered_for_one():
    def has_barrier(platform):
        traced = jax.jit(rx.sparsemax).trace(jnp.zeros((2, 100)))
        return "optimization_barrier" in traced.lower(lowering_platforms=(platform,)).as_text()

    with gpu_forms(False):
        assert has_barrier("cuda") and not has_barrier("cpu")
    with gpu_forms(True):
        assert has_barrier("cpu")

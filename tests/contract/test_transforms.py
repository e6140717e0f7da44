"""Point 9 on one device: vmap, scan, checkpoint, forward mode and export."""

import re
from pathlib import Path

import contract_checks as checks
import jax
import jax.numpy as jnp
import pytest
from checking import assert_close
from contract_cases import COVERING, LOGITS, VALUES, over
from jax.experimental import checkify

import jax_relax as rx


@over(COVERING)
def test_mapping_over_any_argument_matches_a_loop(case):
    checks.mapping_over_any_argument_matches_a_loop(case)


@over(COVERING)
def test_scan_checkpoint_and_forward_mode_agree(case):
    checks.scan_checkpoint_and_forward_mode_agree(case)


@over(COVERING)
def test_the_default_is_a_custom_vjp(case):
    checks.the_default_is_a_custom_vjp(case)


@over(COVERING)
def test_exports_for_cuda_and_tpu_without_callbacks(case):
    checks.exports_for_cuda_and_tpu_without_callbacks(case)


@pytest.mark.quick
def test_exports_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)

    def choose(logits):
        return rx.gather(VALUES[0], logits, batch_dims=0, method="sparsemax", hard=False)

    assert_close(jax.export.export(jax.jit(choose))(shape).call(LOGITS), choose(LOGITS))


@pytest.mark.parametrize("method", ["softmax", "sparsemax", rx.Entmax(1.3)], ids=str)
def test_exports_with_a_symbolic_number_of_classes(method):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n"), jnp.float32)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(rx.one_hot(x, method=method) + x).sum()))
    assert_close(jax.export.export(gradient)(shape).call(LOGITS), gradient(LOGITS))


def test_the_solver_passes_through_checkify_of_vmap():
    error, weights = checkify.checkify(jax.vmap(rx.sparsemax))(jnp.asarray(LOGITS))
    assert error.get() is None
    assert_close(weights, rx.sparsemax(LOGITS))


@pytest.mark.quick
def test_two_files_hold_all_that_is_not_public_in_jax():
    private = r"(jax|flax)\._src|jax\.(extend|interpreters)|eqn\.(params|primitive|ctx|source_info)"
    sources = Path(rx.__file__).parent.rglob("*.py")
    found = {path.name for path in sources if re.search(private, path.read_text())}
    assert found == {"jax_internals.py", "jaxprs.py"}

"""The contract suite's own checks of transforms, devices and dtypes, on the order functions."""

import contract_checks as checks
import jax
import pytest
from checking import assert_close
from contract_cases import LOGITS, ORDER, over

import jax_relax as rx


@over(ORDER)
@pytest.mark.parametrize(
    "check",
    [
        checks.mapping_over_any_argument_matches_a_loop,
        checks.scan_checkpoint_and_forward_mode_agree,
        checks.the_default_is_a_custom_vjp,
        checks.exports_for_cuda_and_tpu_without_callbacks,
        checks.pmap_and_shard_map_with_replicated_parameters,
        checks.no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check, case):
    check(case)


@over(ORDER)
def test_dtypes_and_an_empty_batch(case, float64):
    checks.result_and_gradient_dtypes(case)
    checks.an_empty_batch_gives_an_empty_result(case)


@over(ORDER)
def test_explicit_meshes(case):
    spec = jax.P("x", None) if case.name == "match" else jax.P(None, "x")
    checks.on_mesh(case, jax.sharding.AxisType.Explicit, spec)


def test_exports_with_a_symbolic_batch_and_names_a_symbolic_length():
    gradient = jax.jit(jax.grad(lambda x: (rx.rank(x) * rx.sort(x, method="sparsemax")).sum()))
    batch, length = (jax.export.symbolic_args_specs(LOGITS, shape) for shape in ("b, _", "_, n"))
    assert_close(jax.export.export(gradient)(batch).call(LOGITS), gradient(LOGITS))
    with pytest.raises(ValueError, match="known number of items"):
        jax.export.export(gradient)(length)


def test_no_key_is_used_twice():
    checks.no_key_is_used_twice(ORDER[0])

"""The contract suite's own checks of transforms, devices and dtypes, on the order functions."""

import jax
import pytest
from checking import assert_close
from contract import test_debugging, test_devices, test_inputs, test_precision, test_transforms
from contract_cases import LOGITS, ORDER, over

import jax_relax as rx


@over(ORDER)
@pytest.mark.parametrize(
    "check",
    [
        test_transforms.test_mapping_over_any_argument_matches_a_loop,
        test_transforms.test_scan_checkpoint_and_forward_mode_agree,
        test_transforms.test_the_default_is_a_custom_vjp,
        test_transforms.test_exports_for_cuda_and_tpu_without_callbacks,
        test_devices.test_pmap_and_shard_map_with_replicated_parameters,
        test_debugging.test_no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check, case):
    check(case)


@over(ORDER)
def test_dtypes_and_an_empty_batch(case, float64):
    test_precision.test_result_and_gradient_dtypes(case, float64)
    test_inputs.test_an_empty_batch_gives_an_empty_result(case)


@over(ORDER)
def test_explicit_meshes(case):
    test_devices.test_explicit_meshes(
        case, jax.P("x" if case.name == "match" else None, None if case.name == "match" else "x")
    )


def test_exports_with_a_symbolic_batch_and_names_a_symbolic_length():
    gradient = jax.jit(jax.grad(lambda x: (rx.rank(x) * rx.sort(x, method="sparsemax")).sum()))
    batch, length = (jax.export.symbolic_args_specs(LOGITS, shape) for shape in ("b, _", "_, n"))
    assert_close(jax.export.export(gradient)(batch).call(LOGITS), gradient(LOGITS))
    with pytest.raises(ValueError, match="known number of items"):
        jax.export.export(gradient)(length)


def test_no_key_is_used_twice():
    test_debugging.test_no_key_is_used_twice(ORDER[0])

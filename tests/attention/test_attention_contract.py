"""The contract suite's own checks, on attention that runs in chunks."""

import jax.numpy as jnp
import pytest
from contract import test_debugging, test_derivatives, test_devices, test_transforms, test_values
from contract_cases import Case

import jax_relax as rx

pytestmark = pytest.mark.usefixtures("strict", "tiny_chunks")


def soft_gather(logits, values, *, key, hard, where=None, **options):
    """The logits are the bias of five queries alike, which make two chunks that overlap."""
    values = jnp.asarray(values)[:, :, None]
    queries = jnp.ones((len(values), 5, 1, 3), values.dtype)
    bias = jnp.repeat(logits[:, None, None], 5, axis=2)
    mask = None if where is None else where[:, None, None]
    result = rx.dot_product_attention(
        queries, jnp.zeros_like(values), values, bias, mask, **options
    )
    return result.mean(axis=(1, 2))


CASE = Case("attention", soft_gather, "entmax15")


@pytest.mark.xdist_group("attention")
@pytest.mark.parametrize(
    "check",
    [
        test_values.test_extreme_logits_and_temperatures_stay_finite,
        test_values.test_what_a_masked_slot_holds_changes_nothing,
        test_values.test_a_fully_masked_row_gives_zeros_and_no_gradient,
        test_values.test_infinite_entries_share_the_mass,
        test_values.test_an_unmasked_nan_spoils_its_own_row_alone,
        test_values.test_a_traced_invalid_temperature_gives_nan,
        test_transforms.test_mapping_over_any_argument_matches_a_loop,
        test_transforms.test_scan_checkpoint_and_forward_mode_agree,
        test_transforms.test_the_default_is_a_custom_vjp,
        test_transforms.test_exports_for_cuda_and_tpu_without_callbacks,
        test_devices.test_pmap_and_shard_map_with_replicated_parameters,
        test_debugging.test_no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check):
    check(CASE)


def test_second_derivatives_match_finite_differences(float64):
    test_derivatives.test_soft_derivatives_match_finite_differences(CASE, float64)

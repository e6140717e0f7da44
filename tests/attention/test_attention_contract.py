"""The contract suite's own checks, on attention that runs in chunks."""

import contract_checks as checks
import jax.numpy as jnp
import pytest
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
        checks.extreme_logits_and_temperatures_stay_finite,
        checks.what_a_masked_slot_holds_changes_nothing,
        checks.a_fully_masked_row_gives_zeros_and_no_gradient,
        checks.infinite_entries_share_the_mass,
        checks.an_unmasked_nan_spoils_its_own_row_alone,
        checks.a_traced_invalid_temperature_gives_nan,
        checks.mapping_over_any_argument_matches_a_loop,
        checks.scan_checkpoint_and_forward_mode_agree,
        checks.the_default_is_a_custom_vjp,
        checks.exports_for_cuda_and_tpu_without_callbacks,
        checks.pmap_and_shard_map_with_replicated_parameters,
        checks.no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check):
    check(CASE)


def test_second_derivatives_match_finite_differences(float64):
    checks.soft_derivatives_match_finite_differences(CASE)

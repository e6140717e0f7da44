"""Points 1, 3, 4 and 5: exact, finite, masked and degenerate."""

import contract_checks as checks
import numpy as np
import pytest
from contract_cases import LOGITS, SELECTIONS, VALUES, over


def samples(case):
    return case.method.needs_key and case.method_name != "perturbed"


@over([case for case in SELECTIONS if case.hard])
def test_hard_is_the_discrete_operation_bit_for_bit(case):
    # Gaps that no noise bridges for the samplers; ties for the rest.
    logits = LOGITS * 1e5 if samples(case) else np.round(LOGITS)
    values = VALUES * np.float32([1e30, 1e-30, -0.0])
    expected = checks.discrete(case, checks.ranked(logits), values).astype("f4")
    for temperature in 1e-3, 1.0, 1e3:
        result, _ = case.probe(logits, values, temperature=temperature)
        assert result.tobytes() == expected.tobytes()


@over([c for c in SELECTIONS if not c.hard and not c.method.needs_key and "top_k" not in c.name])
def test_soft_ties_share_equally(case):
    checks.soft_ties_share_equally(case)


@over([case for case in SELECTIONS if case.name in ("one_hot", "k_hot")])
def test_any_finite_logits_give_weights_in_range(case):
    checks.any_finite_logits_give_weights_in_range(case)


@over(SELECTIONS)
@pytest.mark.parametrize(
    "check",
    [
        checks.extreme_logits_and_temperatures_stay_finite,
        checks.what_a_masked_slot_holds_changes_nothing,
        checks.a_fully_masked_row_gives_zeros_and_no_gradient,
        checks.infinite_entries_share_the_mass,
        checks.an_unmasked_nan_spoils_its_own_row_alone,
        checks.a_traced_invalid_temperature_gives_nan,
    ],
)
def test_edge_cases(check, case):
    check(case)

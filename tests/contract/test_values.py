"""Points 1, 3, 4 and 5: exact, finite, masked and degenerate."""

import jax
import numpy as np
from checking import assert_close
from contract_cases import CLASSES, KEEP_ALL, LOGITS, ROWS, SELECTIONS, SOME_MASKED, VALUES, over
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

HUGE = np.finfo(np.float32).max


def discrete(case, ranking, values=VALUES):
    """The hard result, given each row's classes from best to worst."""
    rows = np.arange(ROWS)
    if case.name in ("argmax", "argmin"):
        return ranking[:, 0]
    if case.name == "gather":
        return values[rows, ranking[:, 0]]
    if case.name == "gather_top_k":
        return values[rows[:, None], ranking[:, :2]]
    return np.eye(CLASSES)[ranking[:, : 2 if case.name == "k_hot" else 1]].sum(axis=1)


def ranked(logits):
    return np.argsort(-logits, axis=-1, kind="stable")


def samples(case):
    return case.method.needs_key and case.method_name != "perturbed"


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


@over([case for case in SELECTIONS if case.hard])
def test_hard_is_the_discrete_operation_bit_for_bit(case):
    # Gaps that no noise bridges for the samplers; ties for the rest.
    logits = LOGITS * 1e5 if samples(case) else np.round(LOGITS)
    values = VALUES * np.float32([1e30, 1e-30, -0.0])
    for temperature in 1e-3, 1.0, 1e3:
        result, _ = case.probe(logits, values, temperature=temperature)
        assert result.tobytes() == discrete(case, ranked(logits), values).astype("f4").tobytes()


@over([c for c in SELECTIONS if not c.hard and not c.method.needs_key and "top_k" not in c.name])
def test_soft_ties_share_equally(case):
    rotations = [np.roll(ranked(np.zeros((ROWS, CLASSES))), n, axis=1) for n in range(CLASSES)]
    result, _ = case.probe(np.full((ROWS, CLASSES), 7.0))
    assert_close(result, np.mean([discrete(case, ranking) for ranking in rotations], axis=0))


@over(SELECTIONS)
def test_extreme_logits_and_temperatures_stay_finite(case):
    extremes = np.resize(np.float32([HUGE, -HUGE, 0, 1]), LOGITS.shape)
    for logits in LOGITS, LOGITS * 1e30, LOGITS + 1e8, 0 * LOGITS, extremes, -np.abs(extremes):
        for temperature in 1e-8, 1e-3, 1e8:
            assert all_finite(case.probe(logits, temperature=temperature))


@over([case for case in SELECTIONS if case.name in ("one_hot", "k_hot")])
@settings(max_examples=15)
@given(
    logits=arrays(
        np.float32,
        LOGITS.shape,
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False),
    ),
    log_temperature=st.integers(-8, 8),
)
def test_any_finite_logits_give_weights_in_range(case, logits, log_temperature):
    weights, gradients = case.probe(logits, temperature=10.0**log_temperature)
    assert all_finite(gradients)
    assert weights.min() >= 0 and weights.max() <= 1
    assert_close(weights.sum(axis=-1), np.full(ROWS, 2 if case.name == "k_hot" else 1))


@over(SELECTIONS)
def test_what_a_masked_slot_holds_changes_nothing(case):
    expected = case.probe(LOGITS, where=SOME_MASKED)
    result, gradients = expected
    assert all_finite(expected)
    assert np.any(gradients["logits"] != 0)
    assert not gradients["logits"][~SOME_MASKED].any()
    assert not gradients["values"][~SOME_MASKED].any()
    if result.shape == LOGITS.shape:
        assert not result[~SOME_MASKED].any()
    for junk in np.nan, np.inf, -np.inf, HUGE:
        values = np.where(SOME_MASKED[..., None], VALUES, junk)
        by_where = case.probe(np.where(SOME_MASKED, LOGITS, junk), values, where=SOME_MASKED)
        by_infinity = case.probe(np.where(SOME_MASKED, LOGITS, -np.inf), values)
        assert_close(by_where, expected, 0)
        assert_close(by_infinity, expected, 0)


@over(SELECTIONS)
def test_a_fully_masked_row_gives_zeros_and_no_gradient(case):
    where, values = KEEP_ALL.copy(), VALUES.copy()
    where[1], values[1] = False, np.nan
    for result, gradients in (
        case.probe(np.where(where, LOGITS, np.nan), values, where=where),
        case.probe(np.where(where, LOGITS, -np.inf), values),
    ):
        assert all_finite((result, gradients))
        assert not (result[1].any() or gradients["logits"][1].any() or gradients["values"][1].any())


@over(SELECTIONS)
def test_infinite_entries_share_the_mass(case):
    winners = np.isin(np.arange(CLASSES), [2, 5, 6])
    result, gradients = case.probe(np.where(winners, np.inf, LOGITS * 1e38))
    assert all_finite(gradients)
    assert_close(result, case.probe(0 * LOGITS, where=KEEP_ALL & winners)[0])


@over(SELECTIONS)
def test_an_unmasked_nan_spoils_its_own_row_alone(case):
    logits, others = LOGITS.copy(), np.arange(ROWS) != 2
    logits[2, 3] = np.nan
    (result, gradients), (clean, clean_gradients) = case.probe(logits), case.probe(LOGITS)
    assert np.isnan(result[2]).all()
    assert_close(result[others], clean[others], 0)
    for name in "logits", "values":
        assert_close(gradients[name][others], clean_gradients[name][others], 0)


@over(SELECTIONS)
def test_a_traced_invalid_temperature_gives_nan(case):
    for temperature in 0.0, -1.0, np.nan, np.inf:
        assert np.isnan(case.probe(LOGITS, temperature=temperature)[0]).all()

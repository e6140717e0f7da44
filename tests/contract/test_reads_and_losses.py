"""Points 1 to 5 and 7 for the functions whose arguments are not a row of logits and a table."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import CLASSES, KEEP_ALL, LOGITS, METHODS, ROWS, SOME_MASKED, VALUES

import jax_relax as rx

HUGE, KEY = np.finfo(np.float32).max, jax.random.key(0)
LABELS = (np.arange(ROWS) + 1) % 4
LOG_SAMPLE = np.float32(np.log(oracles.softmax(VALUES[..., 0])))


def with_gradients(function):
    """Maps arrays to the result, and to the gradients of the floats among them."""

    @jax.jit
    def both(*floats, **fixed):
        result, pullback = jax.vjp(functools.partial(function, **fixed), *floats)
        return result, *pullback(oracles.normal(2, *result.shape).astype(result.dtype))

    return lambda *floats, **fixed: jax.device_get(both(*floats, **fixed))


# Each takes logits and a mask, and returns something for each row.
OF_ROWS = {
    "sparsemax_loss": lambda x, where: rx.sparsemax_loss(x, LABELS, where=where),
    "entmax_loss": lambda x, where: rx.entmax_loss(x, LABELS, alpha=1.3, where=where),
    "log_prob": lambda x, where: rx.gumbel_softmax_log_prob(LOG_SAMPLE, x, where=where),
    "log_gumbel": lambda x, where: jnp.exp(rx.log_gumbel_softmax(KEY, x, where=where)),
}
PROBES = {name: with_gradients(function) for name, function in OF_ROWS.items()}
of_rows = pytest.mark.parametrize("probe", PROBES.values(), ids=PROBES)


@of_rows
def test_large_logits_stay_finite(probe):
    for logits in LOGITS * 1e30, LOGITS + 1e8, 0 * LOGITS:
        chex.assert_tree_all_finite(probe(logits, where=KEEP_ALL))


@of_rows
def test_what_a_masked_logit_holds_changes_nothing(probe):
    result, gradient = expected = probe(LOGITS, where=SOME_MASKED)
    assert result.any() and gradient.any() and not gradient[~SOME_MASKED].any()
    for junk in np.nan, np.inf, -np.inf, HUGE:
        assert_close(probe(np.where(SOME_MASKED, LOGITS, junk), where=SOME_MASKED), expected, 0)


@of_rows
def test_a_fully_masked_row_is_zero_and_a_nan_spoils_its_own_row(probe):
    logits, where = LOGITS.copy(), KEEP_ALL.copy()
    logits[1], where[1], logits[2, 3] = np.nan, False, np.nan
    (result, gradient), clean = probe(logits, where=where), probe(LOGITS, where=KEEP_ALL)
    assert not result[1].any() and not gradient[1].any() and np.isnan(result[2]).all()
    assert_close((result[::3], gradient[::3]), tuple(x[::3] for x in clean), 0)


@pytest.mark.parametrize("name", OF_ROWS)
@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        (np.ones(CLASSES), TypeError, "where must be"),
        (-np.eye(ROWS, CLASSES, dtype=int), ValueError, "additive"),
        (np.ones(ROWS, bool), ValueError, r"where of shape \(4,\)"),
    ],
)
def test_bad_masks(name, where, error, message):
    with pytest.raises(error, match=message):
        OF_ROWS[name](LOGITS, where)


QUERIES, KEYS, TABLE = VALUES[:, 0], VALUES[0] + 0.5, VALUES[1]
POSITIONS = np.float32([0.25, 3, 6.5, 9])


@functools.cache
def lookup(score, method, hard):
    def read(queries, keys, values, temperature, where):
        options = {"method": METHODS[method], "hard": hard, "key": KEY, "where": where}
        return rx.lookup(
            queries, keys, values, score=score, temperature=temperature, chunk_size=3, **options
        )

    return with_gradients(read)


lookups = pytest.mark.parametrize(
    "options",
    [("dot", "softmax", True), ("l2", "entmax15", True), ("l2", "gumbel_softmax", False)],
    ids=str,
)


@pytest.mark.parametrize(("score", "method"), [("dot", "softmax"), ("l2", "entmax15")])
def test_a_hard_lookup_is_exact_and_ties_take_the_first_key(score, method):
    keys, values = np.tile(KEYS[:4], (2, 1)), TABLE * np.float32([1e30, 1e-30, -0.0])
    scores = QUERIES @ keys[:4].T - (score == "l2") * np.sum(keys[:4] ** 2, -1) / 2
    for temperature in np.float32([1e-3, 1e3]):
        result, *_ = lookup(score, method, True)(QUERIES, keys, values, temperature, where=KEEP_ALL)
        assert result.tobytes() == values[scores.argmax(-1)].tobytes()


@lookups
def test_a_lookup_is_finite_at_any_valid_temperature_and_nan_at_others(options):
    probe = functools.partial(lookup(*options), where=KEEP_ALL)
    for scale, temperature in np.float32([(1, 1e-8), (1e12, 1e-3), (1e-12, 1e8)]):
        chex.assert_tree_all_finite(probe(scale * QUERIES, scale * KEYS, TABLE, temperature))
    for temperature in np.float32([0, -1, np.nan, np.inf]):
        assert np.isnan(probe(QUERIES, KEYS, TABLE, temperature)[0]).all()


@lookups
def test_what_a_masked_key_or_query_holds_changes_nothing(options):
    keys, queries = SOME_MASKED[0][:, None], (np.arange(ROWS) > 0)[:, None]
    probe = functools.partial(lookup(*options), where=queries & keys.T)
    result, d_queries, d_keys, d_values, _ = expected = probe(QUERIES, KEYS, TABLE, np.float32(1))
    assert not (
        result[0].any() or d_queries[0].any() or (~keys * d_keys).any() or (~keys * d_values).any()
    )
    for junk in np.float32([np.nan, np.inf, HUGE]):
        padded = (
            np.where(queries, QUERIES, junk),
            np.where(keys, KEYS, junk),
            np.where(keys, TABLE, junk),
        )
        assert_close(probe(*padded, np.float32(1)), expected)


def test_a_hard_take_is_exact_and_any_position_is_finite():
    probe, values = with_gradients(rx.take), TABLE * np.float32([1e30, 1e-30, -0.0])
    assert probe(values, POSITIONS)[0].tobytes() == values[[0, 3, 6, 7]].tobytes()
    chex.assert_tree_all_finite(probe(TABLE, np.float32([HUGE, -HUGE, np.inf, -np.inf])))


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (functools.partial(rx.lookup, score="l2", hard=False), (QUERIES, KEYS, TABLE)),
        (functools.partial(rx.take, hard=False), (TABLE, POSITIONS)),
        (functools.partial(rx.log_gumbel_softmax, KEY), (LOGITS,)),
        (rx.gumbel_softmax_log_prob, (LOG_SAMPLE, LOGITS)),
    ],
    ids=["lookup", "take", "log_gumbel", "log_prob"],
)
def test_bfloat16_is_float32_rounded_once(function, inputs):
    narrow = [x.astype(jnp.bfloat16) for x in inputs]
    result = function(*narrow)
    assert_close(result, function(*map(np.float32, narrow)).astype(result.dtype), 1e-6)

"""Point 2: dtypes, and error against float64."""

import contract_checks as checks
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import COVERING, LOGITS, VALUES, over

import jax_relax as rx

MAPS = {
    "softmax": (rx.softmax, oracles.softmax),
    "sparsemax": (rx.sparsemax, oracles.sparsemax),
    **{
        f"entmax{alpha}": (
            lambda x, alpha=alpha, **options: rx.entmax(x, alpha=alpha, **options),
            lambda z, alpha=alpha: oracles.entmax(z, alpha),
        )
        for alpha in (1.0001, 1.24, 1.5, 1.9)
    },
}


@pytest.mark.optimised
@pytest.mark.parametrize("classes", [5, 300, 50_000])
@pytest.mark.parametrize("name", MAPS)
def test_float32_error_is_below_1e_5_per_row(name, classes):
    function, oracle = MAPS[name]
    logits, temperature = checks.hard_rows(classes), np.float32(0.9)
    error = np.float64(function(logits, temperature=temperature)) - oracle(
        np.float64(logits) / np.float64(temperature)
    )
    assert np.abs(error).sum(axis=-1).max() <= 1e-5


@pytest.mark.parametrize("name", MAPS)
def test_float64_is_computed_in_float64(name, float64):
    function, oracle = MAPS[name]
    logits = np.random.default_rng(0).standard_normal((3, 300))
    assert_close(function(logits), oracle(logits), 1e-13)


@over(COVERING)
def test_result_and_gradient_dtypes(case, float64):
    checks.result_and_gradient_dtypes(case)


# These cases compute in the narrow dtype themselves.
@over(
    [c for c in COVERING if c.name not in ("lookup", "take", "log_gumbel", "log_prob", "rounding")]
)
def test_bfloat16_is_float32_rounded_once(case):
    logits, values = LOGITS.astype(jnp.bfloat16), VALUES.astype(jnp.bfloat16)
    narrow, wide = case(logits, values), case(np.float32(logits), np.float32(values))
    assert_close(narrow, wide.astype(narrow.dtype), 1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, bool])
def test_integer_logits_give_float32(dtype):
    logits = np.array([0, 1, 1, 0], dtype)
    weights = rx.softmax(logits)
    assert weights.dtype == jnp.float32
    assert_close(weights, oracles.softmax(logits))
    assert (rx.argmax(logits), rx.argmin(logits)) == (1, 0)


@pytest.mark.quick
def test_large_integer_logits_keep_their_order():
    limits = np.iinfo(np.int32)
    logits = np.array([limits.max - 1, limits.max, limits.min + 1, limits.min], np.int32)
    assert (rx.argmax(logits), rx.argmin(logits)) == (1, 3)
    assert rx.argmax(logits[::-1], where=np.array([1, 1, 0, 0])) == 1

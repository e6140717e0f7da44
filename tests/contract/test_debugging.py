"""Point 9 under JAX's debugging aids, which must find nothing in a correct call."""

import contract_checks as checks
import jax
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import (
    COVERING,
    LOGITS,
    METHODS,
    SIMPLEX_MAPS,
    SOFT_LOOKUP,
    over,
)

import jax_relax as rx

CASES = [*COVERING, *SIMPLEX_MAPS, SOFT_LOOKUP]


@over([case for case in CASES if case.method.needs_key])
def test_no_key_is_used_twice(case):
    checks.no_key_is_used_twice(case)


def test_a_users_method_under_noise_uses_its_key_once():
    method = rx.Gumbel(METHODS["user"])
    step = jax.grad(lambda x, key: rx.one_hot(x, method=method, key=key)[0, 0])
    expected = step(LOGITS, jax.random.key(0))
    with jax.debug_key_reuse(True):
        assert_close(jax.jit(step)(LOGITS, jax.random.key(0)), expected)


@pytest.mark.quick
def test_a_key_that_the_caller_uses_twice_is_still_caught():
    def twice(key):
        return rx.gumbel_softmax(key, LOGITS) + rx.gumbel_softmax(key, LOGITS)

    with jax.debug_key_reuse(True), np.testing.assert_raises(jax.errors.KeyReuseError):
        jax.jit(twice)(jax.random.key(0))


@over(CASES)
def test_no_step_makes_a_nan(case):
    checks.no_step_makes_a_nan(case)


def test_no_step_of_the_solver_makes_a_nan():
    logits = np.where(np.arange(40) % 7 > 0, np.linspace(-1, 1, 40), -np.inf).astype("f4")
    maps = [rx.sparsemax, rx.entmax, lambda x: rx.entmax(x, alpha=3), lambda x: rx.k_hot(x, 3)]
    with jax.disable_jit(), jax.debug_nans(True):
        gradients = [jax.grad(lambda x, f=f: f(x)[-1])(logits) for f in maps]
    for gradient, (alpha, k) in zip(gradients, [(2, 1), (1.5, 1), (3, 1), (1, 3)], strict=True):
        slopes = oracles.entmax_slopes(oracles.entmax(logits, alpha, k), alpha)
        assert_close(gradient, oracles.pullback(slopes, np.eye(40)[-1]))

"""The threshold solver at its limits, in the forms for a CPU and for a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_relatively_close

import jax_relax as rx

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("form")]


def awkward_rows(classes):
    noise, first = oracles.normal(0, classes), np.arange(classes) == 0
    crowds = [
        np.where(first, lead, noise * scale)
        for lead in (0.7, 0.9, 0.899999, 1.8, 1.79999)
        for scale in (0, 1e-9, 1e-5)
    ]
    # Newton's method drops only a few of these classes in each pass.
    slow = [-(np.arange(classes) ** 0.25) / 20, -(1.5 ** -np.minimum(np.arange(classes), 60))]
    return np.float32([noise, noise / 20, 1e6 + noise, np.round(noise) / 2, *crowds, *slow])


@pytest.mark.parametrize("classes", [1, 2, 16, 17, 33, 1000, 8192, 8193])
@pytest.mark.parametrize("alpha", [1.5, 2])
def test_every_way_to_solve_meets_the_error_bound(alpha, classes):
    logits, temperature = awkward_rows(classes), np.float32(0.9)
    weights = np.float64(rx.entmax(logits, alpha=alpha, temperature=temperature))
    expected = oracles.entmax(np.float64(logits) / np.float64(temperature), alpha)
    assert np.abs(weights - expected).sum(axis=-1).max() <= 1e-5


@pytest.mark.parametrize(("method", "alpha"), [("softmax", 1), ("entmax15", 1.5), ("sparsemax", 2)])
@pytest.mark.parametrize(("classes", "k"), [(1000, 100), (50_000, 100), (4000, 2000), (64, 8)])
def test_the_error_of_k_hot(classes, k, method, alpha):
    logits = oracles.normal(0, 8, classes) * np.float32([1, 1, 1, 1, 0.01, 0.3, 5, 0])[:, None]
    weights = np.float64(rx.k_hot(logits, k, method=method, hard=False))
    error = np.abs(weights - oracles.entmax(logits, alpha, k)).sum(axis=-1)
    assert error.max() <= max(1e-5, 2e-7 * k)
    if classes <= 1000:
        assert error[:4].max() <= 1e-5


def test_many_capped_weights_do_not_hide_the_free_ones():
    logits = np.float32([10] * 1998 + [0, -0.9986])
    weights, pullback = jax.vjp(lambda x: rx.k_hot(x, 1999, method="sparsemax", hard=False), logits)
    assert_close(weights, [1] * 1998 + [0.9993, 0.0007], 1e-6)
    assert_close(pullback(jnp.arange(2000.0))[0], [0] * 1998 + [-0.5, 0.5])


def test_tied_winners_that_are_all_capped_have_no_gradient():
    gradient = jax.grad(lambda x: rx.k_hot(x, 2, method="sparsemax")[0])(np.float32([5, 5, 0]))
    assert not gradient.any()


@pytest.mark.parametrize("k", [2, 5, 20])
def test_hard_k_hot_breaks_ties_by_index(k):
    logits = np.round(oracles.normal(0, 6, 40) / 2)  # Zeros of both signs among them.
    expected = np.eye(40)[np.argsort(-logits, axis=-1, kind="stable")[:, :k]].sum(axis=1)
    assert_close(rx.k_hot(logits, k), expected, 0)


@pytest.mark.parametrize("alpha", [3, 12, 50, 1000])
def test_a_large_alpha_shares_a_tie_equally(alpha):
    weights, pullback = jax.vjp(lambda x: rx.entmax(x, alpha=alpha), jnp.zeros(50_000))
    assert_relatively_close(weights, np.full(50_000, 2e-5), 1e-5)
    assert not pullback(jnp.ones(50_000))[0].any()


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("alpha", [2.01, 4, 12, 50])
def test_a_large_alpha_against_many_digits(alpha, k):
    logits = oracles.normal(0, 4, 12) * np.float32([[1], [1e-2], [1e-6], [1e-20]])
    weights = rx.k_hot(logits, k, method=rx.Entmax(alpha), hard=False)
    assert_close(weights, [oracles.entmax_in_decimals(row, alpha, k) for row in logits])

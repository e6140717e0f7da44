import math

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from oracles import normal

import jax_relax as rx

KEY = jax.random.key(0)
LOGITS = normal(0, 3, 5)


def test_the_log_sample_is_the_log_of_the_sample():
    options = {"axis": 0, "temperature": 0.5, "where": LOGITS > -0.6}
    log_sample = rx.log_gumbel_softmax(KEY, LOGITS, **options)
    assert_close(jnp.exp(log_sample), rx.gumbel_softmax(KEY, LOGITS, **options))
    assert_close(np.isneginf(log_sample), ~options["where"], 0)


def test_the_log_sample_is_finite_for_any_finite_logits():
    for logits in np.float32([3e38, -3e38, 0]), np.float16([70, 0, 1]):
        assert np.isfinite(rx.log_gumbel_softmax(KEY, logits, temperature=1e-8)).all()


@pytest.mark.quick
def test_the_density_matches_the_concrete_density_after_a_change_of_variables():
    sample, p, t = oracles.softmax(normal(1, 3, 5)), oracles.softmax(LOGITS), 0.7
    terms = p * sample ** (-t - 1) / (p * sample**-t).sum(axis=-1, keepdims=True)
    expected = np.log(math.factorial(4) * t**4 * terms.prod(axis=-1)) + np.log(sample).sum(axis=-1)
    assert_close(rx.gumbel_softmax_log_prob(np.log(sample), LOGITS, temperature=t), expected)


def test_the_density_is_that_of_the_sampler():
    """Only then do the importance weights of another density average 1."""
    log_sample = rx.log_gumbel_softmax(KEY, jnp.zeros((200_000, 3)), temperature=0.5)
    own = rx.gumbel_softmax_log_prob(log_sample, jnp.zeros(3), temperature=0.5)
    other = rx.gumbel_softmax_log_prob(log_sample, np.float32([0.3, 0, -0.3]), temperature=0.6)
    assert_close(jnp.exp(other - own).mean(), 1, 0.005)


def test_masked_classes_take_no_part():
    where = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0]], bool)
    logits = np.where(where, LOGITS[:2], np.nan)
    log_sample = rx.log_gumbel_softmax(KEY, logits, where=where)

    def density(logits, temperature):
        sample = rx.log_gumbel_softmax(KEY, logits, where=where, temperature=temperature)
        return rx.gumbel_softmax_log_prob(sample, logits, where=where, temperature=temperature)

    value, pullback = jax.vjp(density, logits, 1.0)
    assert_close(
        value, [rx.gumbel_softmax_log_prob(log_sample[0, where[0]], logits[0, where[0]]), 0]
    )
    # The density of a sample's own draw is that of its noise, times `temperature ** (3 - 1)`.
    gradient, slope = pullback(jnp.ones(2))
    assert_close((gradient, slope), (np.zeros(where.shape), 2))
    assert not gradient[~where].any()


def test_a_sample_outside_the_support_has_no_density():
    assert rx.gumbel_softmax_log_prob(np.float32([0, -np.inf]), jnp.zeros(2)) == -np.inf


@pytest.mark.parametrize("shape", [(3, 4), (3, 1)])
def test_shapes_that_disagree(shape):
    with pytest.raises(ValueError, match=r"log_sample of shape \(3, \d\).*\(3, 5\)"):
        rx.gumbel_softmax_log_prob(jnp.zeros(shape), LOGITS)

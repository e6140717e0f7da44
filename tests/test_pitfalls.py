"""Small inputs that other libraries get wrong. The sampling ones are in contract/test_sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_close_in_norm
from scipy.special import gammaln, log_softmax

import jax_relax as rx

KEY = jax.random.key(0)
LOWEST = np.finfo(np.float32).min

pytestmark = pytest.mark.optimised
every_map = pytest.mark.parametrize(
    "simplex_map",
    [rx.softmax, rx.sparsemax, rx.entmax, lambda x, **o: rx.entmax(x, alpha=1.3, **o)],
    ids=["softmax", "sparsemax", "entmax15", "entmax"],
)


def test_sparsemax_beside_the_lowest_float():
    assert_close(rx.sparsemax(np.float32([1, 0.5, LOWEST, LOWEST])), [0.75, 0.25, 0, 0], 0)


def test_sparsemax_at_a_large_offset():
    logits = np.float32(1e6 + np.array([0.25, 0.5, 0.8125, -3]))
    assert_close(rx.sparsemax(logits), [0.0625, 0.3125, 0.625, 0], 1e-7)


@every_map
def test_a_cold_temperature_under_jit(simplex_map):
    cold = jax.jit(lambda x: simplex_map(x, temperature=1e-8))
    assert_close(cold(np.float32([0.3, 1.7, 0.9, -2])), [0, 1, 0, 0], 0)


def test_sparsemax_of_many_close_bfloat16_logits():
    logits = (oracles.normal(0, 50_000) / 100).astype(jnp.bfloat16)
    weights, pullback = jax.vjp(rx.sparsemax, logits)
    assert_close(np.float64(weights).sum(), 1, 1e-3)
    expected = oracles.long_pullback(oracles.sparsemax(logits) > 0, logits)
    assert_close_in_norm(pullback(logits)[0], expected, 2**-8)


@every_map
def test_infinite_rows(simplex_map):
    weights, pullback = jax.vjp(simplex_map, np.full(4, -np.inf, np.float32))
    assert_close((weights, *pullback(jnp.arange(4.0))), (np.zeros(4), np.zeros(4)), 0)
    assert_close(simplex_map(np.float32([np.inf, 0, 1, 2])), [1, 0, 0, 0], 0)


@every_map
def test_float16_divided_by_a_small_temperature(simplex_map):
    assert_close(simplex_map(np.float16([70, 69, 0, 1]), temperature=1e-3), [1, 0, 0, 0], 0)


@every_map
@pytest.mark.parametrize("shape", [(4, 100), (64, 1000)])
def test_logits_computed_inside_the_same_jit(simplex_map, shape):
    x, shift = oracles.normal(0, 2, *shape)

    @jax.jit
    def cold(x, shift):
        return [simplex_map(z, temperature=1e-8) for z in (x * 50, x * 50.3 + shift)]

    expected = [np.eye(shape[1])[z.argmax(axis=-1)] for z in (x, x * 50.3 + shift)]
    assert_close(cold(x, shift), expected, 0)


def test_the_temperature_gradient_beside_a_mask():
    slope = jax.grad(lambda t: rx.softmax(np.float32([1, 0, -np.inf]), temperature=t)[0])(1.0)
    assert_close(slope, -0.19661)


@pytest.mark.parametrize("simplex_map", [rx.sparsemax, rx.entmax])
def test_an_infinite_cotangent_off_the_support(simplex_map):
    _, pullback = jax.vjp(simplex_map, np.float32([1, 0.5, -3]))
    assert_close(pullback(np.float32([1, 2, np.inf])), pullback(np.float32([1, 2, 0])), 0)


def test_hard_gumbel_softmax_in_float16_when_cold():
    logits = oracles.normal(0, 2000, 10).astype(np.float16)
    sample = rx.gumbel_softmax(KEY, logits, hard=True, temperature=1e-4)
    assert_close(sample.sum(axis=-1), np.ones(2000), 0)


def test_hard_gather_beside_nan_and_infinity():
    assert rx.gather(np.float32([5, np.nan, np.inf]), np.float32([1, 0, 0])) == 5


def test_soft_argmax_of_bfloat16_holds_an_odd_index():
    assert rx.argmax(jnp.zeros(1000, jnp.bfloat16).at[601].set(100), hard=False) == 601


def test_channel_argmax_has_the_gradient_of_the_second_channel():
    x = oracles.normal(0, 3, 2, 4, 5)
    gradient = jax.grad(lambda x: rx.argmax(x, axis=1, keepdims=True).sum())(x)
    assert_close(gradient, jax.grad(lambda x: jax.nn.softmax(x, 1)[:, 1].sum())(x))


def test_straight_through_beside_a_huge_surrogate():
    assert rx.straight_through(jnp.ones_like, lambda x: x)(jnp.float32(1e8)) == 1


def test_straight_through_does_not_broadcast():
    mismatched = rx.straight_through(lambda x: x.argmax(1), lambda x: x.mean(1, keepdims=True))
    with pytest.raises(ValueError, match=r"\(4, 16, 16\).*\(4, 1, 16, 16\)"):
        mismatched(jnp.zeros((4, 2, 16, 16)))


def test_sparsemax_loss_beside_a_mask():
    assert_close(rx.sparsemax_loss(np.float32([1, 0.5, -np.inf]), 0), 0.0625, 1e-7)


def test_entmax_at_alpha_one_is_softmax():
    logits = oracles.normal(0, 8)
    for alpha in 1, jnp.float32(1):
        assert_close(rx.entmax(logits, alpha=alpha), oracles.softmax(logits), 1e-6)


def test_entmax_alpha_gradient_near_one():
    logits = oracles.normal(0, 8)
    slope = jax.grad(lambda alpha: rx.entmax(logits, alpha=alpha)[2])(1.0001)
    assert_close(slope, oracles.gradient(lambda a: oracles.entmax(logits, a)[2], 1.0001))


def test_entmax15_gradient_of_gradient():
    logits = np.float32([1, 0.5, -3, -np.inf])
    first = jax.grad(lambda x: rx.entmax(x)[0] ** 2)
    second = jax.grad(lambda x: (first(x) ** 2).sum())(logits)

    def first_by_oracle(x):
        p = oracles.entmax(x, 1.5)
        return oracles.pullback(np.sqrt(p), [2 * p[0], 0, 0, 0])

    assert_close(second, oracles.gradient(lambda x: (first_by_oracle(x) ** 2).sum(), logits))


@pytest.mark.parametrize("method", ["softmax", "sparsemax", "gumbel_softmax"])
def test_relaxed_top_2_stays_in_the_unit_interval(method):
    weights = rx.k_hot(oracles.normal(0, 500, 8), 2, method=method, key=KEY, hard=False)
    assert weights.min() >= 0 and weights.max() <= 1


def test_log_density_of_cold_samples():
    logits = oracles.normal(0, 1000, 64)
    log_sample = rx.log_gumbel_softmax(KEY, logits, temperature=0.1)
    z = logits - 0.1 * np.float64(log_sample)
    expected = gammaln(64) + 63 * np.log(0.1) + log_softmax(z, axis=-1).sum(axis=-1)
    assert_close(rx.gumbel_softmax_log_prob(log_sample, logits, temperature=0.1), expected)

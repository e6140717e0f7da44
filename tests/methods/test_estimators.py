"""The stochastic estimators, against exact enumeration and one another."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, temporary_bytes
from scipy import stats

import jax_relax as rx

KEY = jax.random.key(0)
LOGITS, LINEAR, QUADRATIC = oracles.normal(0, 4), oracles.normal(1, 4), oracles.normal(2, 4, 4)


def quadratic(choice):
    return ((choice[..., None] * QUADRATIC).sum(-2) * choice + choice * LINEAR).sum(-1)


def draw(method, loss, count, temperature=1.0):
    """Independent samples: their classes, and their gradients for logits and temperature."""

    def total(logits, temperature):
        choice = rx.one_hot(logits, method=method, key=KEY, temperature=temperature)
        return loss(choice).sum(), choice.argmax(axis=-1)

    inputs = jnp.broadcast_to(LOGITS, (count, 4)), jnp.full((count, 1), temperature)
    gradients, classes = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*inputs)
    return np.asarray(classes), np.float64(np.concatenate(gradients, axis=-1))


def enumerated_mean(method, loss):
    """Exact, for estimators whose gradient is a function of the sampled class."""
    classes, gradients = draw(method, loss, 200)
    return oracles.softmax(LOGITS) @ np.stack([gradients[classes == c][0, :4] for c in range(4)])


def true_gradient(loss):
    return oracles.gradient(lambda x: oracles.softmax(x) @ loss(np.eye(4)), LOGITS)


@pytest.mark.quick
def test_reinmax_is_unbiased_on_a_quadratic_loss():
    assert_close(enumerated_mean("reinmax", quadratic), true_gradient(quadratic))


def test_categorical_is_unbiased_on_a_linear_loss_only():
    def linear(choice):
        return (choice * LINEAR).sum(-1)

    assert_close(enumerated_mean("categorical", linear), true_gradient(linear))
    assert np.abs(enumerated_mean("categorical", quadratic) - true_gradient(quadratic)).max() > 0.01


def test_reinmax_follows_its_formula_at_other_temperatures():
    classes, gradients = draw("reinmax", lambda choice: (choice * LINEAR).sum(-1), 8, 1.5)

    def product(p):
        return (np.diag(p) - np.outer(p, p)) @ LINEAR

    for chosen, gradient in zip(np.eye(4)[classes], gradients, strict=True):
        midpoint = (chosen + oracles.softmax(LOGITS / 1.5)) / 2
        assert_close(gradient, [*(2 * product(midpoint) - product(oracles.softmax(LOGITS)) / 2), 0])


def test_gumbel_rao_has_the_mean_of_straight_through_gumbel_and_less_variance():
    count = 100_000
    (_, rao), (_, plain) = (
        draw(m, quadratic, count, 0.5) for m in ("gumbel_rao", "gumbel_softmax")
    )
    standard_error = np.sqrt((rao.var(axis=0) + plain.var(axis=0)) / count)
    assert np.all(np.abs(rao.mean(axis=0) - plain.mean(axis=0)) < 4 * standard_error)
    assert np.all(rao.var(axis=0) < plain.var(axis=0))


@pytest.mark.quick
def test_gumbel_softmax_is_softmax_of_the_noisy_logits():
    logits = oracles.normal(0, 5, 7)
    expected = oracles.softmax((logits + jax.random.gumbel(KEY, logits.shape)) / 0.7)
    assert_close(rx.gumbel_softmax(KEY, logits, temperature=0.7), expected)
    hard = rx.gumbel_softmax(KEY, logits, temperature=0.7, hard=True)
    assert_close(hard, np.eye(7)[expected.argmax(axis=-1)], 0)


@pytest.mark.parametrize(
    ("noise", "first_weight"),
    [
        ("gumbel", lambda z: oracles.softmax(z)[0]),
        ("normal", lambda z: stats.norm.cdf((z[0] - z[1]) / np.sqrt(2))),
    ],
)
def test_perturbed_matches_its_closed_form(noise, first_weight):
    point = np.float32([0.4, -0.1, 0.7])

    def mean_weight(point):
        logits = jnp.broadcast_to(jnp.append(point[:2], -1e30), (4000, 3))
        method = rx.Perturbed(50, noise)
        return rx.one_hot(logits, method=method, key=KEY, temperature=point[2], hard=False)[
            :, 0
        ].mean()

    def exact(point):
        return first_weight(point[:2] / point[2])

    expected = exact(np.float64(point)), oracles.gradient(exact, point)
    assert_close(jax.value_and_grad(mean_weight)(point), expected, 5e-3)


@pytest.mark.parametrize("method", [rx.GumbelRao, rx.Perturbed])
def test_memory_does_not_grow_with_the_number_of_samples(method):
    def memory(num_samples):
        def loss(x):
            return jnp.sin(rx.one_hot(x, method=method(num_samples), key=KEY)).sum()

        return temporary_bytes(jax.grad(loss), jnp.zeros((256, 256)))

    assert memory(500) < 1.1 * memory(10)


@pytest.mark.parametrize("method", ["categorical", "reinmax"])
def test_one_uniform_per_row(method):
    def loss(x):
        return jnp.sin(rx.one_hot(x, method=method, key=KEY)).sum()

    text = str(jax.make_jaxpr(jax.grad(loss))(jnp.zeros((7, 100))))
    assert "u32[7,1] = random_bits" in text and "u32[7,100]" not in text


def test_gumbel_k_hot_samples_without_replacement():
    p = np.float32([0.5, 0.3, 0.2])
    chosen = rx.k_hot(np.log(np.tile(p, (20_000, 1))), 2, method="gumbel_softmax", key=KEY)
    pairs = np.outer(p / (1 - p), p)
    left_out = [pairs[a, b] + pairs[b, a] for a, b in [(1, 2), (0, 2), (0, 1)]]
    assert_follows((1 - chosen).sum(axis=0), left_out)

"""Point 2 late in training: a confident choice's gradient is right entry by entry, relatively."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_relatively_close

import jax_relax as rx

KEY = jax.random.key(0)

pytestmark = [pytest.mark.optimised, pytest.mark.usefixtures("form")]


def confident(classes):
    """Rows whose leader is ahead by 10 to 60, with cotangents of several kinds."""
    logits = np.tile(oracles.normal(0, 4, classes), (3, 1))
    leaders = np.arange(12) * 5 % classes
    logits[np.arange(12), leaders] += np.tile(np.float32([10, 15, 20, 60]), 3)
    leading = np.eye(classes, dtype="f4")[leaders]
    return logits, np.concatenate([leading[:4], 3 * leading[4:8] + 0.7, 1 - leading[8:]])


def pulled(function, logits, cotangent):
    return jax.jit(lambda x: jax.vjp(function, x)[1](cotangent)[0])(logits)


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("classes", [2, 7, 21, 1000])
@pytest.mark.parametrize("temperature", [1.0, 0.8])
def test_softmax(temperature, classes, axis):
    logits, cotangent = confident(classes)
    expected = oracles.pullback(oracles.softmax(np.float64(logits) / temperature), cotangent)
    laid_out = (np.moveaxis(x, -1, axis) for x in (logits, cotangent))
    gradient = pulled(lambda x: rx.softmax(x, axis, temperature=temperature), *laid_out)
    assert_relatively_close(np.moveaxis(gradient, axis, -1), expected / temperature, 1e-4)


FIRST = np.float32([1, 0])
FIRST_WEIGHT = {
    "one_hot": lambda x, **o: rx.one_hot(x, **o)[0],
    "categorical": lambda x, **o: rx.one_hot(x, method="categorical", key=KEY, **o)[0],
    "entmax": lambda x, **o: rx.entmax(x, alpha=np.float32(1), **o)[0],
    "argmax": lambda x, **o: -rx.argmax(x, **o),
    "gather": lambda x, **o: rx.gather(FIRST, x, **o),
    "soft gather": lambda x, **o: rx.gather(FIRST, x, hard=False, **o),
    "gather_top_k": lambda x, **o: rx.gather_top_k(FIRST, x, 1, **o)[0],
    "lookup": lambda x, **o: rx.lookup(x, jnp.eye(2), FIRST, **o),
    "k_hot": lambda x, **o: rx.k_hot(jnp.append(x, 90.0), 2, **o)[0],
}


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("name", FIRST_WEIGHT)
def test_every_function_at_two_classes(name, forward_mode):
    def first(logits, temperature):
        return FIRST_WEIGHT[name](logits, temperature=temperature, forward_mode=forward_mode)

    gradient = jax.jit((jax.jacfwd if forward_mode else jax.grad)(first, (0, 1)))
    for lead, temperature in (20, 1.0), (15, 1.0), (1, 0.05):
        slope = oracles.softmax([lead / temperature, 0]).prod() / temperature
        for_logits, for_temperature = gradient(np.float32([lead, 0]), temperature)
        assert_relatively_close(for_logits, [slope, -slope], 1e-4)
        if name != "k_hot" or not forward_mode:
            assert_relatively_close(for_temperature, -slope * lead / temperature, 1e-4)


def test_classes_with_equal_cotangents_do_not_drown_a_third():
    logits, cotangent = np.float32([20, 15, 0]), np.float32([0.3, 0.3, 0])
    expected = oracles.pullback(oracles.softmax(logits), cotangent)
    assert_relatively_close(pulled(rx.one_hot, logits, cotangent), expected, 1e-4)


def test_the_sampling_estimators():
    logits, cotangent = confident(5)
    logits, cotangent = logits[2::4], cotangent[2::4]
    noisy = np.float64(logits) + np.float64(jax.random.gumbel(KEY, logits.shape))
    gumbel = pulled(lambda x: rx.gumbel_softmax(KEY, x, hard=True), logits, cotangent)
    assert_relatively_close(gumbel, oracles.pullback(oracles.softmax(noisy), cotangent), 1e-4)

    p = oracles.softmax(logits)
    midpoint = (np.eye(5)[logits.argmax(axis=-1)] + p) / 2
    expected = 2 * oracles.pullback(midpoint, cotangent) - oracles.pullback(p, cotangent) / 2
    reinmax = pulled(lambda x: rx.one_hot(x, method="reinmax", key=KEY), logits, cotangent)
    assert_relatively_close(reinmax, expected, 1e-4)

    rao = np.float64(
        pulled(lambda x: rx.one_hot(x, method="gumbel_rao", key=KEY), logits, cotangent)
    )
    assert np.all(np.abs(rao.sum(axis=-1)) < 1e-4 * np.abs(rao).max(axis=-1))


def test_the_log_sample():
    logits = np.float32([30, 0, 1])
    rest = oracles.softmax(np.float64(logits) + np.float64(jax.random.gumbel(KEY, (3,))))[1:]
    value, gradient = jax.value_and_grad(lambda x: rx.log_gumbel_softmax(KEY, x)[0])(logits)
    assert_relatively_close(value, -rest.sum(), 1e-4)
    assert_relatively_close(gradient, [rest.sum(), *-rest], 1e-4)


@pytest.mark.parametrize(("alpha", "lead"), [(1, 20), (1, 60), (1.1, 8), (1.5, 1.99), (2, 0.99)])
@pytest.mark.parametrize("distribution", [False, True])
def test_the_losses(distribution, alpha, lead):
    logits = np.float32([0, lead, -0.001])
    p = oracles.entmax(logits, alpha)
    label = np.float32([0, 1, 0]) if distribution else 1
    loss, gradient = jax.value_and_grad(lambda x: rx.entmax_loss(x, label, alpha=alpha))(logits)
    assert_relatively_close(gradient, [p[0], -p[0] - p[2], p[2]], 2e-4)
    if alpha == 1:
        assert_relatively_close(loss, p[0] + p[2], 1e-4)


@pytest.mark.parametrize(
    ("alpha", "lead"), [(1.1, 8), (1.5, 1.99), (3, 0.499), (5, 0.249), (16, 0.05), (50, 0.01)]
)
def test_entmax_with_one_small_weight(alpha, lead):
    logits, cotangent = np.float32([lead, 0]), np.float32([0.3, 0.7])
    p = oracles.two_class_entmax(logits[0], alpha)
    slope = 1 / np.sum(p ** (alpha - 2))
    assert_relatively_close(rx.entmax(logits, alpha=alpha), p, 2e-4)
    gradient = pulled(lambda x: rx.entmax(x, alpha=alpha), logits, cotangent)
    assert_relatively_close(gradient, [-0.4 * slope, 0.4 * slope], 1e-4)

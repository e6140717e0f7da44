import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from checking import assert_close
from oracles import normal

import jax_relax as rx

LOGITS = normal(0, 2, 3, 6)
LABELS = np.arange(6).reshape(2, 3)
DISTRIBUTIONS = np.float32(oracles.softmax(normal(1, 2, 3, 6)))


def reference(logits, targets, alpha):
    def entropy(p):
        return (p - p**alpha).sum(axis=-1) / (alpha * (alpha - 1))

    p, targets = oracles.entmax(logits, alpha), np.float64(targets)
    return ((p - targets) * logits).sum(axis=-1) + entropy(p) - entropy(targets)


@pytest.mark.parametrize("alpha", [1.001, 1.5, 2, 2.5])
def test_value_and_gradient(alpha):
    for labels, targets in (LABELS, np.eye(6)[LABELS]), (DISTRIBUTIONS, DISTRIBUTIONS):
        loss, pullback = jax.vjp(lambda x, y=labels: rx.entmax_loss(x, y, alpha=alpha), LOGITS)
        assert_close(loss, reference(LOGITS, targets, alpha))
        assert_close(pullback(jnp.ones((2, 3)))[0], oracles.entmax(LOGITS, alpha) - targets)


@pytest.mark.quick
def test_matches_optax():
    flat, labels = LOGITS.reshape(6, 6), LABELS.ravel()
    assert_close(
        rx.sparsemax_loss(flat, labels), optax.losses.multiclass_sparsemax_loss(flat, labels)
    )
    cross_entropy = optax.softmax_cross_entropy_with_integer_labels(flat, labels)
    assert_close(rx.entmax_loss(flat, labels, alpha=1), cross_entropy)


def test_gradients_for_alpha_and_for_soft_labels():
    logits, teacher = LOGITS[0, 0], LOGITS[0, 1]
    gradients = jax.grad(lambda t, a: rx.entmax_loss(logits, jax.nn.softmax(t), alpha=a), (0, 1))
    expected = (
        oracles.gradient(lambda t: reference(logits, oracles.softmax(t), 1.3), teacher),
        oracles.gradient(lambda a: reference(logits, oracles.softmax(teacher), a), 1.3),
    )
    assert_close(gradients(teacher, 1.3), expected)


def test_other_axes():
    expected = rx.sparsemax_loss(LOGITS, LABELS)
    assert_close(rx.sparsemax_loss(LOGITS.swapaxes(1, 2), LABELS, axis=1), expected)
    assert_close(rx.sparsemax_loss(LOGITS.reshape(2, 3, 2, 3), LABELS, axis=(2, 3)), expected)


def test_offsets_and_extremes():
    assert_close(rx.sparsemax_loss(np.float32([1, 0.5]) + 1e6, 0), 0.0625, 0)
    assert rx.entmax_loss(np.float32([3e38, -3e38]), 0) == 0


def test_degenerate_rows():
    logits = np.float32([[1, 0.5, np.nan]] * 5)
    where, labels = np.array([[1, 1, 0]] * 4 + [[0, 0, 0]]), np.array([0, 2, 3, -1, 0])
    loss, pullback = jax.vjp(lambda x: rx.sparsemax_loss(x, labels, where=where), logits)
    np.testing.assert_array_equal(loss, [0.0625, np.inf, np.nan, np.nan, 0])
    gradient = pullback(jnp.ones(5))[0]
    assert_close(gradient, [[-0.25, 0.25, 0]] + [[0, 0, 0]] * 4, 0)


def test_a_label_beside_an_infinite_logit_is_impossible():
    logits, labels = np.float32([[np.inf, 0, np.inf]] * 2), np.array([1, 0])
    loss, pullback = jax.vjp(lambda x: rx.sparsemax_loss(x, labels), logits)
    np.testing.assert_array_equal(loss, [np.inf, 0.25])
    assert_close(pullback(jnp.ones(2))[0], [[0, 0, 0], [-0.5, 0, 0.5]], 0)


def test_padding_labels_can_be_masked_afterwards():
    real = LABELS % 2 == 0

    def total(logits, alpha, labels):
        return rx.entmax_loss(logits, labels, alpha=alpha).sum(where=real)

    step = jax.jit(jax.value_and_grad(total, (0, 1)))
    assert_close(step(LOGITS, 1.3, np.where(real, LABELS, -100)), step(LOGITS, 1.3, LABELS), 0)


def test_bad_labels():
    with pytest.raises(ValueError, match=r"labels of shape \(6,\).*\(2, 3\).*\(2, 3, 6\)"):
        rx.sparsemax_loss(LOGITS, LABELS.ravel())
    with pytest.raises(ValueError, match=r"labels of shape \(2, 3, 1\) do not fit"):
        rx.sparsemax_loss(LOGITS, LABELS[..., None])
    with pytest.raises(TypeError, match=r"must be integers.*float32.*astype\(int\)"):
        rx.sparsemax_loss(LOGITS, np.float32(LABELS))

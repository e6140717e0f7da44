import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from checking import assert_close, compiled_ops
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jax_relax as rx

COTANGENT = oracles.normal(1, 12)


@pytest.mark.parametrize("classes", [2, 17, 300])
def test_sparsemax_matches_optax(classes):
    logits, cotangent = oracles.normal(0, 2, 20, classes) / 3
    ours, pullback = jax.vjp(rx.sparsemax, logits)
    theirs, their_pullback = jax.vjp(jax.vmap(optax.projections.projection_simplex), logits)
    assert_close((ours, pullback(cotangent)), (theirs, their_pullback(cotangent)))


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("method", ["softmax", "entmax15", "sparsemax"])
def test_two_classes_are_as_three_with_one_masked(method, axis):
    inf, nan = np.inf, np.nan
    rows = [[0, 0], [0.3, -0.2], [5, 6.5], [0, 40], [1e30, -1e30], [-inf, 1], [-inf, -inf]]
    pairs = np.float32([*rows, [inf, 1], [inf, inf], [nan, 1], [1e6, 1e6 + 0.5]])

    def derivatives(logits):
        def weights(x, temperature):
            x = jnp.moveaxis(x, -1, axis)
            p = rx.one_hot(x, axis=axis, method=method, temperature=temperature, hard=False)
            return jnp.moveaxis(p, axis, -1)[:, :2]

        def loss(x, temperature):
            return jnp.sin(weights(x, temperature) * np.float32([1, 3])).sum()

        first = jax.grad(loss)
        second = jax.grad(lambda x: first(x, 0.9)[:, 0].sum())(logits)
        cooling = jax.grad(loss, 1)(logits[:7], 0.9)
        return weights(logits, 0.9), first(logits, 0.9)[:, :2], second[:9, :2], cooling

    padded = np.pad(pairs, [(0, 0), (0, 1)], constant_values=-inf)
    for actual, expected in zip(derivatives(pairs), derivatives(padded), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("method", ["softmax", "sparsemax"])
def test_a_nan_value_reaches_the_gradient_of_a_sure_choice_of_two(method):
    values, logits = np.float32([np.nan, 1]), np.float32([[200, 0], [0, -np.inf], [-np.inf, 0]])
    gradient = jax.grad(lambda x: rx.gather(values, x, method=method).sum())(logits)
    np.testing.assert_array_equal(gradient, [[np.nan, 0], [np.nan, 0], [0, 0]])


@given(
    logits=arrays(np.float32, 40, elements=st.floats(-3, 3, width=32, allow_subnormal=False)),
    alpha=st.floats(1, 2, width=32),
    k=st.sampled_from([1, 3, 39]),
)
def test_the_solver_finds_the_threshold_of_any_row(logits, alpha, k):
    weights = rx.k_hot(logits, k, method=rx.Entmax(np.float32(alpha)), hard=False)
    assert_close(weights, oracles.entmax(logits, alpha, k), 1e-5 * np.sqrt(k))


@pytest.mark.parametrize("function", [rx.sparsemax, rx.entmax, lambda x: rx.entmax(x, alpha=1.2)])
def test_nothing_is_sorted(function):
    assert "sort" not in compiled_ops(jax.grad(lambda x: function(x)[0, 0]), jnp.zeros((4, 300)))


@pytest.mark.parametrize("alpha", [1.0, 1.000001, 1.001, 1.1, 1.25, 1.5, 1.8, 2.0, 2.5, 3.0])
def test_entmax_value_and_gradients_match_a_float64_solver(alpha):
    logits, alpha = oracles.normal(0, 12) / 4, np.float32(alpha)
    weights, pullback = jax.vjp(
        lambda x, alpha, t: rx.entmax(x, alpha=alpha, temperature=t), logits, alpha, np.float32(1)
    )

    def loss(x=logits, alpha=alpha, temperature=1):
        return oracles.entmax(np.float64(x) / temperature, alpha) @ COTANGENT

    # One-sided, since alpha cannot go below 1.
    at = [loss(alpha=np.float64(alpha) + n * 1e-5) for n in range(3)]
    expected = (
        oracles.gradient(loss, logits),
        (4 * at[1] - 3 * at[0] - at[2]) / 2e-5,
        oracles.gradient(lambda t: loss(temperature=t), 1),
    )
    assert_close(weights, oracles.entmax(logits, alpha), 1e-6)
    assert_close(pullback(COTANGENT), expected, 2e-5)


@pytest.mark.parametrize("alpha", [2.5, 3.0])
def test_entmax_error_above_alpha_two(alpha):
    logits = oracles.normal(0, 4, 50_000) * np.float32([[1], [0.05], [1e-3], [1e-5]])
    error = np.float64(rx.entmax(logits, alpha=alpha)) - oracles.entmax(logits, alpha)
    assert np.abs(error).sum(axis=-1).max() < 1e-5


@pytest.mark.quick
def test_alpha_per_head():
    logits, alphas = oracles.normal(0, 2, 4, 3, 12), np.float32([1, 1.2, 2, 2.6])

    def loss(alpha):
        weights = rx.entmax(logits, alpha=alpha[:, None, None])
        return (weights * COTANGENT).sum(), weights

    def reference(alphas):
        return np.stack([oracles.entmax(logits[:, h], a) for h, a in enumerate(alphas)], axis=1)

    gradient, weights = jax.grad(loss, has_aux=True)(alphas)
    assert_close(weights, reference(alphas))
    assert_close(
        gradient, oracles.gradient(lambda a: (reference(a) * COTANGENT).sum(), alphas), 1e-4
    )


def test_a_row_does_not_depend_on_its_neighbours_in_the_batch():
    easy, slow = oracles.normal(0, 300), -(np.arange(300, dtype=np.float32) ** 0.25) / 20
    assert_close(
        rx.sparsemax(np.stack([easy, easy]))[0], rx.sparsemax(np.stack([easy, slow]))[0], 0
    )

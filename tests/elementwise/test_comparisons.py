"""Comparisons, `sign` and `digitize`: NumPy's values, and the sigmoid's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, temporary_bytes
from contract_cases import METHODS
from scipy.special import expit

import jax_relax as rx
from jax_relax._elementwise import digitize

KEY, HUGE = jax.random.key(0), np.finfo(np.float32).max
NAMES = ["greater", "greater_equal", "less", "less_equal"]
AWKWARD = np.float32([-np.inf, -HUGE, -1, -0.0, 0, 1, 1 + 2**-23, HUGE, np.inf])


def slope(z):
    return expit(z) * expit(-z)


@pytest.mark.parametrize("method", ["softmax", "user", "perturbed"])
@pytest.mark.parametrize("name", NAMES)
def test_ties_and_infinities_are_exact_with_finite_gradients(name, method):
    def compare(a, b):
        return getattr(rx, name)(a, b, method=METHODS[method], key=KEY)

    result, pullback = jax.vjp(compare, AWKWARD[:, None], AWKWARD)
    assert np.array_equal(result, getattr(np, name)(AWKWARD[:, None], AWKWARD))
    assert all(np.isfinite(gradient).all() for gradient in pullback(jnp.ones_like(result)))


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_that_of_a_gate_at_the_difference(name, hard):
    a, b, side = np.float32([0.3, 1, 2]), np.float32(1), 1 if "greater" in name else -1
    result, pullback = jax.vjp(lambda *x: getattr(rx, name)(*x, temperature=0.5, hard=hard), a, b)
    expected = side * slope((a - b) / 0.5) / 0.5
    assert_close(pullback(jnp.ones(3)), (expected, -expected.sum()))
    assert hard or np.allclose(result, expit(side * (a - b) / 0.5))


@pytest.mark.parametrize(
    "function", [rx.greater_equal, rx.less, lambda a, b, **o: rx.sign(a + b, **o)]
)
def test_a_nan_shows_unless_it_is_masked(function):
    a, b = np.float32([np.nan, 1, np.nan, 2, 2]), np.float32([0, np.nan, 0, np.nan, 2])
    result, pullback = jax.vjp(lambda *x: function(*x, where=np.array([1, 1, 0, 0, 0])), a, b)
    np.testing.assert_array_equal(result, [np.nan, np.nan, 0, 0, 0])
    assert not np.any(np.array(pullback(jnp.ones(5)))[:, 2:])


def test_operands_are_promoted_as_jnp_promotes_them():
    tenth = jnp.bfloat16(0.1)  # Above 0.1 in float32.
    assert (rx.greater(tenth, 0.1), rx.greater(tenth, 0.1).dtype) == (0, jnp.bfloat16)
    large = rx.greater(np.int32(2**24 + 1), 2**24)
    assert (large, large.dtype) == (1, jnp.float32)
    assert rx.less(np.uint8(1), np.uint8(2), hard=False) > 0.5


@pytest.mark.parametrize("name", NAMES)
def test_large_integers_are_compared_and_subtracted_exactly(name):
    a = np.int32([-(2**31), -(2**31) + 1, 0, 2**24, 2**24 + 1, 2**31 - 2, 2**31 - 1])
    side, gaps = 1 if "greater" in name else -1, np.float64(a[:, None]) - a
    assert np.array_equal(getattr(rx, name)(a[:, None], a), getattr(np, name)(gaps, 0))
    assert_close(getattr(rx, name)(a[:, None], a, hard=False), expit(side * gaps))


def test_integers_beside_other_dtypes_are_exact():
    with jax.numpy_dtype_promotion("standard"):
        assert rx.greater(np.int32(2**24 + 1), 2.0**24) == 1
        assert rx.greater(np.int32(1001), jnp.bfloat16(1000)) == 1
        assert rx.greater(np.uint32(2**32 - 1), np.int32(-1)) == 1
        assert_close(jax.grad(rx.greater, 1)(np.int32(2**24 + 1), 2.0**24), -slope(1))
    assert rx.less(np.uint8(200), 300) == 1
    edges = np.int32([2**30, 2**30 + 2])
    assert_close(rx.digitize(edges[0] + 1, edges, hard=False), expit(1) + expit(-1))


def test_64_bit_integers_are_exact(float64):
    found = rx.greater(np.int64([2**62 + 1, 2**62]), np.int64(2**62), hard=False)
    assert_close(found, expit([1, 0]))


def test_a_sampling_method_samples():
    ones = np.sum(rx.less_equal(np.zeros(20_000), 1.0, method="reinmax", key=KEY))
    assert_follows([ones, 20_000 - ones], expit([1, -1]))
    assert set(np.asarray(rx.sign(np.zeros(99), method="gumbel_softmax", key=KEY))) == {-1, 1}


@pytest.mark.quick
def test_sign():
    result, pullback = jax.vjp(rx.sign, AWKWARD)
    assert np.asarray(result).tobytes() == np.asarray(jnp.sign(AWKWARD)).tobytes()
    assert_close(pullback(jnp.ones(9))[0], 2 * slope(AWKWARD))
    assert_close(rx.sign(AWKWARD, hard=False), np.tanh(AWKWARD / 2))


@pytest.mark.parametrize("at_once", [2**22, 24])
def test_digitize_is_numpys_with_the_gradient_of_a_sum_of_comparisons(at_once, monkeypatch):
    monkeypatch.setattr(digitize, "_COMPARISONS_AT_ONCE", at_once)
    digitize._digitize.clear_cache()
    edges = np.float32([-np.inf, -1, 0, 0, 1])
    x = np.concatenate([oracles.normal(0, 7), [-1, 0, 1, -HUGE, np.inf]], dtype="f4").reshape(3, 4)
    cotangent, temperature = oracles.normal(1, 3, 4), np.float32([0.5, 1, 2, 3])
    result, pullback = jax.vjp(lambda *a: rx.digitize(*a, temperature=temperature), x, edges)
    assert np.array_equal(result, np.digitize(x, edges))
    each = slope((np.float64(x) - edges[:, None, None]) / temperature) / temperature * cotangent
    assert_close(pullback(cotangent), (each.sum(axis=0), -each.sum(axis=(1, 2))))


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("edges", [[1, 3, 3, 5], [5, 3, 3, 1], [3, 3, 3, 3]], ids=str)
def test_digitize_in_either_direction_and_on_either_side(edges, right):
    x, edges = np.float32([0, 1, 2, 3, 5, 9]), np.float32(edges)
    expected = np.digitize(x, edges, right)
    assert np.array_equal(rx.digitize(x, edges, right, where=x < 9), expected * (x < 9))
    result, pullback = jax.vjp(jax.jit(lambda *a: rx.digitize(*a, right=right)), x, edges)
    each = slope(x - edges[:, None]) * (-1 if edges[0] > edges[-1] else 1)
    assert_close((result, *pullback(jnp.ones(6))), (expected, each.sum(axis=0), -each.sum(axis=1)))


def test_digitize_with_many_bins_in_bfloat16_no_edges_or_crossed_edges():
    assert rx.digitize(jnp.bfloat16(1), jnp.zeros(1001, jnp.bfloat16)) == 1001
    assert_close(rx.digitize(np.ones(2), np.zeros(0)), [0, 0])
    assert jax.jit(rx.digitize)(1.5, np.float32([2, 0, 1])) == 2


@pytest.mark.optimised
def test_digitize_does_not_hold_every_comparison():
    x, edges = jnp.zeros(2**20), jnp.linspace(-1, 1, 255)
    step = jax.value_and_grad(lambda *a: jnp.sin(rx.digitize(*a)).sum(), (0, 1))
    assert temporary_bytes(step, x, edges) < 32 * x.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.greater(np.zeros(2), np.zeros(3)), r"a of shape \(2,\), b of shape \(3,\)"),
        (lambda: rx.less(1j, 0), "a must be real"),
        (lambda: rx.digitize(0.0, [2.0, 1.0, 3.0]), "ascending"),
        (lambda: rx.digitize(0.0, np.zeros((2, 2))), "edges must be 1-D"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()

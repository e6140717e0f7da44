import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, temporary_bytes
from compiling import skip_if_miscompiled
from oracles import normal

import jax_relax as rx

KEY = jax.random.key(0)


@pytest.mark.parametrize(("method", "alpha"), [("softmax", 1), ("entmax15", 1.5), ("sparsemax", 2)])
@pytest.mark.parametrize(("classes", "k"), [(9, 3), (9, 9), (5000, 7)])
def test_soft_k_hot_matches_a_float64_solver(method, alpha, classes, k):
    logits = normal(0, 4, classes) * np.float32([[0.01], [1], [5], [100]])
    error = np.float64(rx.k_hot(logits, k, method=method, hard=False)) - oracles.entmax(
        logits, alpha, k
    )
    assert np.abs(error).sum(axis=-1).max() < 1e-5


@pytest.mark.quick
def test_hard_k_hot_has_the_gradient_of_the_soft_one():
    logits, weights = normal(0, 9), normal(1, 9)
    gradient = jax.grad(lambda x: (rx.k_hot(x, 3) * weights).sum())(logits)
    assert_close(gradient, oracles.gradient(lambda x: oracles.entmax(x, 1, 3) @ weights, logits))


@pytest.mark.parametrize("method", ["sparsemax", "gumbel_softmax", "reinmax"])
def test_k_of_one_is_one_hot(method):
    logits = normal(0, 3, 5)
    assert_close(
        rx.k_hot(logits, 1, method=method, key=KEY), rx.one_hot(logits, method=method, key=KEY), 0
    )


@pytest.mark.parametrize("hard", [True, False])
def test_too_few_classes_are_all_taken(hard):
    where = np.array([[0, 1, 0, 0], [1, 0, 0, 1], [1, 1, 0, 1]])
    result, pullback = jax.vjp(lambda x: rx.k_hot(x, 3, where=where, hard=hard), normal(0, 3, 4))
    assert_close((result, *pullback(normal(1, 3, 4))), (where, np.zeros((3, 4))), 1e-6)


@pytest.mark.parametrize("leader", [1e30, np.inf])
def test_a_far_leader_does_not_blur_the_rest(leader):
    weights = rx.k_hot(np.float32([leader, 0, 1]), 2, hard=False)
    assert_close(weights, [1, *oracles.softmax([0, 1])])
    assert_close(rx.gather_top_k(np.arange(3), np.float32([leader, 0, 1]), 3), [0, 2, 1], 0)


def test_k_hot_over_a_tuple_axis():
    logits = normal(0, 3, 2, 4)
    cutoff = np.sort(logits.transpose(1, 0, 2).reshape(2, 12))[:, -5]
    assert_close(rx.k_hot(logits, 5, axis=(0, 2)), logits >= cutoff[:, None], 0)


def test_k_hot_holds_no_k_by_n_matrix():
    gradient = jax.grad(lambda x: jnp.sin(rx.k_hot(x, 200)).sum())
    logits = jnp.zeros((8, 4096))
    assert temporary_bytes(gradient, logits) < 20 * logits.nbytes


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("method", ["sparsemax", "gumbel_softmax"])
def test_each_slot_is_gather_without_the_earlier_winners(method, hard):
    options = {"method": method, "key": KEY, "temperature": 2.0}
    where = np.arange(5) < np.array([2, 5])[:, None, None]

    def by_hand(values, logits):
        slots, left = [], jnp.broadcast_to(where, logits.shape)
        for _ in range(3):
            slots.append(rx.gather(values, logits, where=left, hard=hard, **options))
            left &= rx.one_hot(logits, where=left, **options) == 0
        return jnp.stack(slots, axis=2)

    def ours(values, logits):
        return rx.gather_top_k(values, logits, 3, where=where, hard=hard, **options)

    def evaluate(f):
        gradient = jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1))
        return jax.jit(lambda *args: (f(*args), gradient(*args)))(
            normal(0, 2, 5, 6), normal(1, 2, 4, 5)
        )

    actual = evaluate(ours)
    assert_close(actual, evaluate(by_hand))
    assert not actual[0][0, :, 2].any()


# One for each way to search: comparing, peeling or sorting, sorting, pruning and bisecting.
SEARCHES = [(4, 2), (8, 7), (40, 5), (300, 20), (1024, 3), (256, 64), (257, 200)]


@pytest.mark.optimised
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(("classes", "k"), SEARCHES)
def test_hard_k_hot_is_a_stable_sort_under_ties_zeros_and_infinities(classes, k, axis, form):
    skip_if_miscompiled()
    rng, noise = np.random.default_rng(0), normal(0, classes)
    pools = [[0.0, -0.0], [-1, 0.0, -0.0, 1], [-np.inf, -np.inf, 2], [np.inf, -3e38, 3e38], [-5]]
    logits = np.float32([noise, -abs(noise), *(rng.choice(pool, classes) for pool in pools)])
    places = np.argsort(np.argsort(-logits, axis=-1, kind="stable"), axis=-1)
    expected = (places < k) & (logits > -np.inf)
    # A NaN of either sign spoils its row.
    spoilt = np.where(np.arange(classes) == 1, np.float32([[np.nan], [-np.nan]]), noise)
    logits, expected = np.vstack([logits, spoilt]), np.vstack([expected, np.nan * spoilt])
    actual = rx.k_hot(np.moveaxis(logits, -1, axis), k, axis=axis)
    np.testing.assert_array_equal(np.moveaxis(actual, axis, -1), expected)


@pytest.mark.parametrize(("classes", "k"), SEARCHES)
def test_subnormals_leave_k_winners(classes, k):
    """Whether a device tells them from zero is its own affair."""
    logits = np.zeros((9, classes), np.float32)
    logits[:, -1] = np.repeat(np.float32([1e-40, -1e-40, 0]), 3)
    logits[:, min(classes, 16) - 1] = np.tile(np.float32([1e-40, -1e-40, 0]), 3)
    np.testing.assert_array_equal(np.sum(np.asarray(rx.k_hot(logits, k)), axis=-1), k)


@pytest.mark.parametrize("k", [2, 3, 4, 30])
def test_soft_k_hot_when_each_pass_caps_a_single_class(k):
    logits = np.float32([[0.3], [0.7], [1.5], [4]]) * np.arange(32, dtype=np.float32)
    result, pullback = jax.vjp(lambda x: rx.k_hot(x, k, hard=False), logits)
    cotangent = normal(1, 4, 32)
    gradient = oracles.gradient(lambda x: np.vdot(oracles.entmax(x, 1, k), cotangent), logits)
    assert_close((result, *pullback(cotangent)), (oracles.entmax(logits, 1, k), gradient))

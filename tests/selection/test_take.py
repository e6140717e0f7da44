import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close

import jax_relax as rx

VALUES = np.float32([0, 10, 40, 100])


def test_hard_reads_the_nearest_row_as_jnp_rounds(mapper):
    index = np.float32([[-7, 0.5], [0.51, 1.5], [2, 2.75], [9, np.inf]])
    assert_close(
        mapper(lambda i: rx.take(VALUES, i), index), [[0, 0], [10, 40], [40, 100], [100, 100]], 0
    )


def test_halves_round_to_even():
    halves = np.arange(8, dtype="f4") + 0.5
    assert_close(rx.take(np.arange(9), halves), np.round(halves), 0)


@pytest.mark.quick
def test_soft_interpolates_like_numpy(mapper):
    index = np.linspace(-1, 4, 20, dtype=np.float32).reshape(4, 5)
    result = mapper(lambda i: rx.take(VALUES, i, hard=False), index)
    assert_close(result, np.interp(index, np.arange(4), VALUES))


@pytest.mark.parametrize("hard", [True, False])
def test_the_index_receives_the_local_slope(mapper, hard):
    index = np.float32([[0, 1], [2, 3], [0.3, 2.5], [-1, 3.5]])
    slopes = jax.grad(lambda index: mapper(lambda i: rx.take(VALUES, i, hard=hard), index).sum())
    assert_close(slopes(index), [*np.gradient(VALUES).reshape(2, 2), [10, 60], [0, 0]])


@pytest.mark.parametrize(("hard", "expected"), [(True, [0, 1, 0, 0]), (False, [0, 0.75, 0.25, 0])])
def test_the_gradient_for_values(hard, expected):
    assert_close(jax.grad(lambda v: rx.take(v, 1.25, hard=hard))(VALUES), expected)
    mixed = jax.grad(lambda v: jax.grad(lambda i: rx.take(v, i, hard=hard))(1.25))(VALUES)
    assert_close(mixed, [0, -1, 1, 0])


@pytest.mark.parametrize("hard", [True, False])
def test_a_whole_index_is_exact_beside_nan(hard):
    assert rx.take(np.float32([np.inf, 5, np.nan]), 1.0, hard=hard) == 5


@pytest.mark.parametrize("hard", [True, False])
def test_a_nan_index_gives_nan(hard):
    value, slope = jax.value_and_grad(lambda i: rx.take(VALUES, i, hard=hard))(np.nan)
    assert np.isnan(value) and np.isnan(slope)


def test_integer_leaves_and_indices():
    big = np.int32([2**30 + 1, 2**30 + 3])
    assert_close(rx.take(big, np.float32([0.6, np.nan, -1])), [big[1], 0, big[0]], 0)
    assert_close(rx.take({"a": np.arange(300)}, np.int8([-1, 127])), {"a": np.array([0, 127])}, 0)
    assert_close(rx.take(np.int32([0, 1]), 0.25, hard=False), 0.25, 0)


def test_batch_axes():
    values, index = oracles.normal(0, 2, 5, 3), np.float32([4, 1])
    assert_close(rx.take(values, index, batch_dims=1), values[[0, 1], [4, 1]], 0)
    with pytest.raises(ValueError, match=r"index of shape \(2,\).*batch_dims=0.*batch_dims=1"):
        rx.take(values, index)


def test_bad_arguments():
    with pytest.raises(ValueError, match="N at least 1"):
        rx.take(jnp.zeros(0), 0.0)
    with pytest.raises(TypeError, match="index must hold positions, got dtype bool"):
        rx.take(VALUES, VALUES > 0)


def test_take_of_argmax_trains():
    def loss(logits):
        return (rx.take(VALUES, rx.argmax(logits)) - 100) ** 2 / 1e4

    step = jax.jit(lambda logits: logits - jax.grad(loss)(logits))
    logits = np.float32([1, 0, 0, 0])
    for _ in range(40):
        logits = step(logits)
    assert logits.argmax() == 3

"""`where` against `c * x + (1 - c) * y`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close

import jax_relax as rx


@pytest.mark.parametrize("forward_mode", [False, True])
def test_every_order_is_that_of_the_mixture_at_0_and_1_too(forward_mode):
    point = np.float32([[0, 1, 0.3], *oracles.normal(0, 2, 3)])

    def derivatives(function):
        first = jax.grad(lambda point: jnp.sin(function(*point)).sum())
        orders = first, jax.jacfwd(first), jax.jacrev(first), jax.jacrev(jax.jacrev(first))
        return jax.jit(lambda point: [function(*point), *(order(point) for order in orders)])(point)

    assert_close(
        derivatives(lambda *args: rx.where(*args, forward_mode=forward_mode)),
        derivatives(lambda c, x, y: c * x + (1 - c) * y),
    )


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
def test_the_other_branch_may_hold_anything(junk, forward_mode):
    c, x, y = np.float32([[0, 1], [junk, -0.0], [1e-30, junk]])
    result, pullback = jax.vjp(lambda *args: rx.where(*args, forward_mode=forward_mode), c, x, y)
    assert np.asarray(result).tobytes() == np.float32([1e-30, -0.0]).tobytes()
    assert_close(np.array(pullback(jnp.ones(2))), [[0, 0], [0, 1], [1, 0]], 0)


def test_the_other_branch_is_spared_an_infinite_cotangent():
    def total_root(x):
        return jax.vmap(lambda c: jnp.sqrt(rx.where(c, x, 0.0)))(jnp.array([0.0, 1.0])).sum()

    assert jax.grad(total_root)(4.0) == 0.25


def test_masking_logits_with_a_gate_gives_no_nan():
    def last_weight(c):
        return jax.nn.softmax(rx.where(c, jnp.zeros(3), -jnp.inf))[-1]

    assert_close(jax.grad(last_weight)(jnp.array([0.0, 1.0, 1.0])), np.zeros(3))


@pytest.mark.quick
def test_close_branches_keep_their_difference():
    assert_close(jax.grad(lambda c: 0.3 * rx.where(c, 1e6 + 1, 1e6))(1.0), 0.3, 1e-6)


def test_pytrees_broadcasting_and_dtypes():
    c = np.float32([[0], [1]])
    tree = {"half": jnp.ones(3, jnp.bfloat16), "count": np.int32(7), "wave": np.complex64(2j)}
    result = rx.where(c, tree, 0)
    assert [str(result[name].dtype) for name in tree] == ["bfloat16", "float32", "complex64"]
    for name, leaf in tree.items():
        np.testing.assert_array_equal(result[name], c * np.complex64(leaf))
    assert_close(rx.where(c, 2.0, (1.0, 0.0)), (1 + c, 2 * c))
    assert (rx.where(jnp.bfloat16(1), 1, -1) * jnp.bfloat16(1)).dtype == jnp.bfloat16
    assert jax.grad(rx.where)(1.0, 1, -1) == 2


@pytest.mark.parametrize("number", [1001, 1001.0, np.int32(1001)], ids=repr)
def test_a_narrow_condition_does_not_round_the_branches(number):
    value, slope = jax.value_and_grad(rx.where)(jnp.bfloat16(1), number, 0)
    assert float(value) == 1001 and float(slope) == 1000


def test_a_condition_outside_0_to_1_is_an_error_or_nan():
    for c in 2.0, np.float32([0, -1]), jnp.bfloat16(np.inf):
        with pytest.raises(ValueError, match="condition must be from 0 to 1"):
            rx.where(c, 3.0, 1.0)
    found = jax.jit(rx.where)(np.float32([2, -0.5, 0.5, 1 + 2**-23]), 3.0, 1.0)
    np.testing.assert_allclose(found, [np.nan, np.nan, 2, 3], rtol=1e-6)


def test_an_integer_that_a_float_would_round_is_an_error_or_nan():
    integers = np.int32([2**24 + 1, 2**31 - 1, -(2**31), 2**30, 2**24 + 1])
    for large in integers[0], integers[1:2], 2**24 + 1:
        with pytest.raises(ValueError, match=r"y holds the integer \d+.*condition > 0.5"):
            rx.where(0.0, 0, large)
    assert rx.where(1.0, integers[3], 0) == 2**30
    found = jax.jit(rx.where)(np.float32([1, 1, 1, 1, 0]), integers, 7)
    np.testing.assert_array_equal(found, [np.nan, np.nan, -(2**31), 2**30, 7])


def test_a_boolean_condition_selects_as_in_jnp():
    result = rx.where(np.array([True, False]), np.int32(2**24 + 1), 0)
    assert result.dtype == jnp.int32 and result.tolist() == [2**24 + 1, 0]


def test_the_cotangents_of_a_broadcast_bfloat16_branch_add_up_in_float32():
    _, pullback = jax.vjp(lambda x: rx.where(jnp.ones(4096), x, 0.0), jnp.bfloat16(1))
    assert pullback(jnp.ones(4096, jnp.bfloat16))[0] == 4096


def test_mismatched_arguments_are_named():
    with pytest.raises(ValueError, match="one structure"):
        rx.where(1.0, (1.0, 2.0), {"a": 1.0})
    with pytest.raises(ValueError, match=r"condition of shape \(2,\), x of shape \(2, 3\)"):
        rx.where(np.ones(2), np.ones((2, 3)), 0.0)

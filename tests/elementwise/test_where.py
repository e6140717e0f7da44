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
    assert rx.where(jnp.bfloat16(1), 1, -1).dtype == jnp.bfloat16
    assert jax.grad(rx.where)(1.0, 1, -1) == 2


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

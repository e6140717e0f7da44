import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, compiled_ops, temporary_bytes
from oracles import normal

import jax_relax as rx


@pytest.mark.parametrize(
    ("values_shape", "logits_shape", "contraction"),
    [
        ((5,), (5,), "n,n->"),
        ((5, 3), (2, 5), "nd,bn->bd"),
        ((2, 5, 3), (2, 5), "bnd,bn->bd"),
        ((2, 5, 3, 6), (2, 4, 7, 5), "bnde,bqrn->bqrde"),
        ((1, 2, 5, 3), (4, 1, 6, 5), "bhnd,bhqn->bhqd"),
    ],
)
def test_shapes_are_inferred(values_shape, logits_shape, contraction):
    values, logits = normal(0, *values_shape), normal(1, *logits_shape)
    for hard, weights in (
        (True, np.eye(5)[logits.argmax(axis=-1)]),
        (False, oracles.softmax(logits)),
    ):
        assert_close(rx.gather(values, logits, hard=hard), np.einsum(contraction, values, weights))


@pytest.mark.parametrize(
    ("shapes", "options", "error", "message"),
    [
        (
            [(5, 5, 3), (5, 5)],
            {},
            ValueError,
            r"batch_dims=0 .* \(5, 5, 3\); batch_dims=1 .* \(5, 3\)\. Pass batch_dims",
        ),
        ([(4, 3), (2, 5)], {}, ValueError, r"No batch_dims fits.*\(4, 3\).*\(2, 5\).*N = 5"),
        (
            [(5, 3), (2, 5)],
            {"batch_dims": 1},
            ValueError,
            "batch_dims=1 does not fit.*batch_dims=0",
        ),
        ([(5, 3), (2, 5)], {"batch_dims": 0.0}, TypeError, "batch_dims must be a Python int"),
        (
            [(2, 5, 3), (2, 2, 5)],
            {"where": np.ones((2, 5), bool)},
            ValueError,
            r"where of shape \(2, 5\) is ambiguous.*mask\[:, None, :\]",
        ),
    ],
)
def test_shapes_that_do_not_fit(shapes, options, error, message):
    with pytest.raises(error, match=message):
        rx.gather(*map(jnp.zeros, shapes), **options)


def test_values_without_arrays_are_refused():
    with pytest.raises(ValueError, match="values holds no arrays"):
        rx.gather({}, jnp.zeros(3))


@pytest.mark.quick
def test_a_pytree_keeps_each_leaf_exact():
    values = {
        "id": np.int32([2**30 + 1, 2**30 + 3]),
        "flag": np.array([False, True]),
        "half": np.float16([[1, 2], [3, 4]]),
        "complex": np.complex64([1j, 2 + 3j]),
    }
    logits = np.float32([[0, 1], [-np.inf, -np.inf], [np.nan, 0]])
    result = rx.gather(values, logits, batch_dims=0)
    for name, leaf in values.items():
        assert result[name].dtype == leaf.dtype
        last = np.nan if leaf.dtype.kind in "fc" else 0
        np.testing.assert_array_equal(result[name], [leaf[1], 0 * leaf[1], 0 * leaf[1] + last])


def test_soft_integer_leaves_are_averaged():
    assert_close(rx.gather(np.int32([1, 2]), jnp.zeros(2), hard=False), 1.5, 0)


def test_one_sample_serves_every_leaf():
    table, key = np.arange(50), jax.random.key(0)
    ids, floats = rx.gather((table, table / 1), jnp.zeros((20, 50)), method="reinmax", key=key)
    assert_close(floats, ids, 0)


def test_a_value_that_is_not_finite_reaches_only_the_queries_that_see_it():
    values = np.float32([[1, 2, 3], [3, np.inf, 5], [np.nan, -np.inf, 7]])
    causal = np.tril(np.ones((3, 3), bool))

    def attend(logits, hard):
        return rx.gather(values, logits, batch_dims=0, where=causal, hard=hard)

    expected = [[1, 2, 3], [2, np.inf, 4], [np.nan, np.nan, 5]]
    np.testing.assert_allclose(attend(jnp.zeros((3, 3)), False), expected, rtol=1e-6)
    gradient = jax.grad(lambda x: attend(x, True).sum())(jnp.zeros((3, 3)))
    assert not gradient[0].any() and np.isnan(gradient[1, :2]).all() and gradient[1, 2] == 0


def test_bfloat16_cotangents_add_up_in_float32():
    logits = jnp.zeros((1000, 2))
    gradient = jax.grad(lambda v: rx.gather(v, logits).astype(float).sum())(jnp.ones(2, "bfloat16"))
    assert_close(gradient, [1000, 0], 0)


@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_forward_call_only_indexes(forward_mode):
    text = str(
        jax.make_jaxpr(lambda v, x: rx.gather(v, x, forward_mode=forward_mode))(
            normal(0, 5, 3), normal(1, 2, 5)
        )
    )
    assert " gather[" in text and " exp " not in text and "dot_general" not in text


def test_the_gradient_for_values_alone_is_a_scatter():
    gradient = jax.grad(lambda v, x: jnp.sin(rx.gather(v, x)).sum())
    assert not {"dot", "exponential"} & compiled_ops(gradient, normal(0, 50, 30), normal(1, 20, 50))


def test_vmap_over_queries_does_not_copy_the_table_for_each():
    values, logits = jnp.zeros((256, 128)), jnp.zeros((512, 256))
    gradient = jax.grad(lambda *args: jnp.sin(jax.vmap(rx.gather, (None, 0))(*args)).sum(), (0, 1))
    assert temporary_bytes(gradient, values, logits) < len(logits) * values.nbytes / 2


@pytest.mark.parametrize("part", ["real", "imag"])
@pytest.mark.parametrize("junk", [np.inf, np.nan])
def test_a_complex_value_that_is_not_finite_reaches_a_soft_result(junk, part):
    values = np.complex64([1, 1 + 1j])
    getattr(values, part)[1] = junk
    assert not np.isfinite(rx.gather(values, np.zeros(2), hard=False))
    assert rx.gather(values, np.zeros(2), hard=False, where=[True, False]) == 1

"""Each test that takes `mapper` runs eagerly and under jit, vmap, scan and pmap."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, compiled_ops
from oracles import normal

import jax_relax as rx

X = normal(0, 4, 3) * 2
LABELS = np.int32([0, 2, 1, 2])


@pytest.mark.quick
def test_value_and_derivatives_at_every_order(mapper):
    rounded = rx.straight_through(jnp.round, jnp.sin)

    def total(f):
        return lambda x: f(x).sum()

    first = jax.grad(total(lambda x: mapper(rounded, x) ** 2 / 2))
    assert_close(mapper(rounded, X), np.round(X), 0)
    assert_close(first(X), np.round(X) * np.cos(X))
    assert_close(jax.grad(total(first))(X), np.cos(X) ** 2 - np.round(X) * np.sin(X))


def test_hessian_and_forward_mode():
    def loss(x, forward_mode=False):
        return rx.straight_through(jnp.round, jnp.sin, forward_mode=forward_mode)(x) ** 2 / 2

    expected = np.cos(1.2) ** 2 - np.sin(1.2)
    assert_close(jax.hessian(loss)(1.2), expected)
    assert_close(jax.jacfwd(jax.jacfwd(loss))(1.2, True), expected)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jacfwd(loss)(1.2)


def test_any_arguments(mapper):
    def forward(tree, label, keep, scope, *, power):
        assert (scope, power) == ("name", 2)
        return {"picked": jnp.round(tree["x"][label]) * keep, "label": label}

    def surrogate(tree, label, keep, scope, *, power):
        return {"picked": tree["x"][label] ** power * keep, "label": label}

    def run(x):
        pick = rx.straight_through(forward, surrogate)
        return mapper(lambda x, i: pick({"x": x}, i, i > 0, scope="name", power=2), x, LABELS)

    result, chosen = run(X), np.eye(3)[LABELS] * (LABELS > 0)[:, None]
    assert_close(result, {"picked": (np.round(X) * chosen).sum(axis=-1), "label": LABELS}, 0)
    assert result["label"].dtype == jnp.int32
    assert_close(jax.grad(lambda x: run(x)["picked"].sum())(X), 2 * X * chosen)


def test_closed_over_values_get_their_gradient(mapper):
    """Only the surrogate depends on the mapped slope, and only `forward` on the offset."""

    def total(slopes, offset):
        def gate(slope):
            return rx.straight_through(lambda x: x + offset, lambda x: x * slope**2)(3.0)

        return (mapper(gate, slopes) * np.arange(4)).sum()

    slopes, offset = jax.jit(jax.grad(total, (0, 1)))(X[:, 0], 1.0)
    assert_close((slopes, offset), (6 * X[:, 0] * np.arange(4), 0.0))


@pytest.mark.parametrize(("given", "expected"), [("bfloat16", "float32"), ("float32", "float32")])
def test_an_integer_output_becomes_a_float_that_holds_it(mapper, given, expected):
    index = rx.straight_through(lambda x: x.argmax() + 601, lambda x: x.mean())
    result = mapper(index, X.astype(given))
    assert result.dtype == expected
    assert_close(result, X.argmax(axis=-1) + 601, 0)


def test_dtypes(float64, strict):
    assert rx.straight_through(lambda x: x > 0, jnp.tanh)(np.float64(1)).dtype == jnp.float64
    narrow = rx.straight_through(lambda x: x.astype(jnp.float16), jnp.tanh)
    assert narrow(np.float32(1)).dtype == jnp.float16


def test_forward_need_not_be_differentiable():
    def on_host(x):
        return jax.pure_callback(np.floor, jax.ShapeDtypeStruct((), jnp.float32), x)

    assert_close(jax.value_and_grad(rx.straight_through(on_host, jnp.square))(1.5), (1.0, 3.0), 0)


def test_a_surrogate_that_is_nan_leaves_the_value_alone(mapper):
    assert_close(mapper(rx.straight_through(jnp.sign, jnp.log), X), np.sign(X), 0)


def test_a_forward_call_does_not_compute_the_surrogate():
    gate = rx.straight_through(jnp.sign, jnp.tanh)
    assert "tanh" not in compiled_ops(gate, X) | compiled_ops(jax.vmap(gate), X)
    assert "tanh" in compiled_ops(jax.grad(lambda x: gate(x).sum()), X)


@pytest.mark.parametrize(
    ("surrogate", "message"),
    [
        (
            lambda x: {"a": x[None]},
            r"shape \(3,\) but surrogate returned shape \(1, 3\) at \['a'\]",
        ),
        (lambda x: (x,), r"forward returned PyTreeDef\(\{'a': \*\}\).*PyTreeDef\(\(\*,\)\)"),
    ],
)
def test_outputs_that_differ(mapper, surrogate, message):
    with pytest.raises(ValueError, match=message):
        mapper(rx.straight_through(lambda x: {"a": x}, surrogate), X)


def test_arrays_in_place_of_functions():
    with pytest.raises(TypeError, match="forward must be a function, got ndarray"):
        rx.straight_through(np.round(X), X)


@pytest.mark.parametrize("wide", [np.int32(2**24 + 1), np.int32(2**31 - 1), np.uint32(2**32 - 1)])
def test_an_integer_is_never_rounded(wide):
    function = rx.straight_through(lambda i, x: i, lambda i, x: x)
    integers, x = np.array([3, 2**30, wide], wide.dtype), np.ones(3, np.float32)
    with pytest.raises(ValueError, match=f"integer {wide}, which float32 would round"):
        function(integers, x)
    np.testing.assert_array_equal(jax.jit(function)(integers, x), [3, 2**30, np.nan])
    with pytest.raises(ValueError, match="does not fit JAX's int32"):
        function(np.int64(2**32 + 1), 1.0)


def test_a_wider_surrogate_holds_a_wide_integer(float64):
    assert rx.straight_through(lambda x: 2**24 + 1, jnp.sin)(np.float64(1)) == 2**24 + 1


@pytest.mark.parametrize("surrogate", [lambda x: x > 0, lambda x: x.astype(jnp.int32)])
def test_a_float_output_needs_a_float_surrogate(mapper, surrogate):
    with pytest.raises(TypeError, match=r"surrogate returned (bool|int32), which has no gradient"):
        mapper(rx.straight_through(jnp.round, surrogate), X)


def test_the_identity_serves_an_integer_input_too(mapper):
    assert_close(mapper(rx.straight_through(lambda x: x / 2, lambda x: x), LABELS), LABELS / 2, 0)

"""Each test that takes `mapper` runs eagerly and under jit, vmap, scan and pmap."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles import normal

import jax_relax as rx

X, Z = normal(0, 4, 2), normal(1, 4, 2)
LABELS = np.int32([0, 1, 1, 0])


def gradients(mapper, f, *args, argnums=0):
    return jax.grad(lambda *args: mapper(f, *args).sum(), argnums)(*args)


def returning(entries):
    """`x * z`, with the gradients that `entries(upstream)` gives."""

    @rx.custom_gradient
    def product(x, z, scope="name"):
        return x * z, entries

    return product


@pytest.mark.quick
def test_several_inputs_bound_by_name(mapper):
    product = returning(lambda g: (2 * g, 3 * g))

    def call(x, z):
        return product(z=z, scope="other", x=x)

    assert_close(mapper(call, X, Z), X * Z, 0)
    assert_close(gradients(mapper, call, X, Z, argnums=(0, 1)), (0 * X + 2, 0 * X + 3), 0)


def test_integer_labels_and_none(mapper):
    @rx.custom_gradient
    def pick(x, label, weight):
        return x[label] * weight, lambda g: [g * jax.nn.one_hot(label, 2) * 5, None, None]

    actual = gradients(mapper, pick, X, LABELS, Z[:, 0], argnums=(0, 2))
    assert_close(actual, (5 * np.eye(2)[LABELS], np.zeros(4)), 0)


def test_python_numbers_count_and_stay_static(mapper):
    @rx.custom_gradient
    def total(x, axis=0):
        return x.sum(axis), lambda g: (jnp.full_like(x, 7) * g, None)

    assert_close(gradients(mapper, total, X), 0 * X + 7, 0)
    with pytest.raises(ValueError, match=r"1 gradient.*\(x, z, scope\)\. Add an entry for z"):
        gradients(mapper, lambda x: returning(lambda g: g)(x, 2.0), X)


def test_a_bare_array_is_one_gradient(mapper):
    @rx.custom_gradient
    def clip_gradient(x, scope="name"):
        return x, lambda g: jnp.clip(g, -0.5, 0.5)

    assert_close(gradients(mapper, lambda x, z: clip_gradient(x) * z, X, Z), Z.clip(-0.5, 0.5), 0)
    with pytest.raises(ValueError, match="returned 1 gradient"):
        gradients(mapper, returning(lambda g: g), X, Z)


def test_pytrees_and_starred_parameters(mapper):
    @rx.custom_gradient
    def add(tree, *rest):
        return tree["a"] + tree["b"][0] + sum(rest), lambda g: ({"a": 2 * g, "b": None}, 3 * g)

    actual = gradients(mapper, lambda x, z: add({"a": x, "b": (x, "tag")}, z), X, Z, argnums=(0, 1))
    assert_close(actual, (0 * X + 2, 0 * X + 3), 0)


def test_a_lone_tuple_parameter_needs_no_wrapping():
    swap = rx.custom_gradient(lambda pair: (pair[0] - pair[1], lambda g: (-g, g)))
    assert_close(jax.grad(swap)((1.0, 2.0)), (-1.0, 1.0), 0)


@pytest.mark.parametrize("grad_fn", [lambda g: g[0] - g[1], lambda a, b, index: a - b])
def test_several_outputs(mapper, grad_fn):
    split = rx.custom_gradient(lambda x: ((x, x, x.argmax()), grad_fn))

    def combined(x):
        a, b, index = split(x)
        return 5 * a + b + index

    assert_close(gradients(mapper, combined, X), 0 * X + 4, 0)


def test_a_broadcast_gradient_is_summed_and_cast(mapper):
    product = returning(lambda g: (g.astype(jnp.float32), g))
    scale = jnp.ones(4, jnp.bfloat16)
    actual = gradients(mapper, product, scale, X)
    assert actual.dtype == jnp.bfloat16
    assert_close(actual, np.full(4, 2), 0)


def test_a_shared_input_collects_every_gradient(mapper):
    product = returning(lambda g: (g, None))
    assert_close(jax.grad(lambda s: mapper(lambda z: product(s, z), Z).sum())(1.0), 8, 0)


def test_a_replicated_input_under_shard_map():
    product = returning(lambda g: (g, None))
    sharded = jax.shard_map(
        product, mesh=cpu_mesh(AxisType.Auto), in_specs=(P(), P("x")), out_specs=P("x")
    )
    assert_close(jax.grad(lambda s: sharded(s, Z).sum())(1.0), 8, 0)


def test_traced_constants_may_be_closed_over_or_keyword_only(mapper):
    def call(x, z, label):
        @rx.custom_gradient
        def scaled(x, *, factor):
            return x * factor, lambda g: g * factor * z * label

        return scaled(x, factor=z)

    assert_close(gradients(mapper, call, X, Z, LABELS), Z * Z * LABELS[:, None])


def test_differentiating_a_keyword_only_value_raises(mapper):
    @rx.custom_gradient
    def scaled(x, *, factor):
        return x * factor, lambda g: g

    with pytest.raises(TypeError, match=r"scaled .* keyword-only parameter factor\. Make that a"):
        gradients(mapper, lambda x, z: scaled(x, factor=z), X, Z, argnums=1)


def test_differentiating_a_closed_over_value_raises(mapper):
    def call(x, z):
        return rx.custom_gradient(lambda x: (x * z, lambda g: g))(x)

    with pytest.raises(TypeError, match=r"a value that it closes over.*stop_gradient"):
        gradients(mapper, call, X, Z, argnums=1)


@pytest.mark.quick
def test_second_derivatives_follow_the_custom_gradient():
    rounded = rx.custom_gradient(lambda x: (jnp.round(x), lambda g: g * jnp.cos(x)))

    def loss(x):
        return rounded(x) ** 2 / 2

    expected = np.cos(1.2) ** 2 - np.sin(1.2)
    assert_close((jax.hessian(loss)(1.2), jax.grad(jax.grad(loss))(1.2)), (expected, expected))


def test_the_value_need_not_be_differentiable():
    @rx.custom_gradient
    def on_host(x):
        return jax.pure_callback(
            np.floor, jax.ShapeDtypeStruct((), jnp.float32), x
        ), lambda g: 3 * g

    assert_close(jax.value_and_grad(on_host)(1.5), (1.0, 3.0), 0)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (lambda g: (g, g, None, g), r"4 gradient\(s\).*\(x, z, scope\)\. Remove the extra"),
        (lambda g: (g, g.sum()), r"shape \(\) for parameter z, which has shape \(2,\)"),
        (lambda g: (jnp.ones((7, 2)), g), r"shape \(7, 2\) for parameter x"),
        (lambda g: (g, {"a": g}), r"PyTreeDef\(\{'a': \*\}\) for parameter z"),
    ],
)
def test_wrong_entries(mapper, entries, message):
    with pytest.raises(ValueError, match=message):
        gradients(mapper, returning(entries), X, Z)


def test_a_missing_grad_fn():
    with pytest.raises(TypeError, match=r"must return \(value, grad_fn\)"):
        rx.custom_gradient(lambda x: x)(X)


@pytest.mark.parametrize("passed_as", ["keyword", "closure"])
def test_eager_calls_keep_no_array_alive(passed_as):
    def scaled(x, *, table):
        return x * table[0], lambda upstream: upstream * table[0]

    def slope(table):
        if passed_as == "keyword":
            return jax.grad(rx.custom_gradient(scaled))(1.0, table=table)
        return jax.grad(rx.custom_gradient(lambda x: scaled(x, table=table)))(1.0)

    assert [slope(jnp.full(12_345, float(step))) for step in range(3)] == [0, 1, 2]
    gc.collect()
    assert not [array for array in jax.live_arrays() if array.size == 12_345]

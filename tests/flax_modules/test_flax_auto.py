"""`temperature="auto"` in the modules, and the quantisers on data in its own units."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close
from flax_modules.layers import apply, build, initial_params, temperature_of, with_gradients
from oracles import choice_temperature, normal

import jax_relax as rx

INPUTS, COTANGENT, CODEBOOKS = normal(0, 32, 4), normal(1, 32, 4), normal(2, 2, 16, 4)
CODEBOOK = CODEBOOKS[0]
QUANTIZERS = {
    "VectorQuantizer": ({"num_codes": 16, "features": 4}, CODEBOOK),
    "ResidualQuantizer": ({"num_quantizers": 2, "num_codes": 16, "features": 4}, CODEBOOKS),
}


@jax.jit(static_argnums=0)
def gradients(layer, codebook, x):
    _, pullback = jax.vjp(lambda c, x: apply(layer, {"codebook": c}, x).quantized, codebook, x)
    return pullback(COTANGENT)


@pytest.mark.parametrize(
    ("name", "function", "values"),
    [
        ("OneHot", rx.one_hot, ()),
        ("Argmax", rx.argmax, ()),
        ("Gate", rx.gate, ()),
        ("Gather", rx.gather, (CODEBOOK[:4],)),
    ],
)
def test_a_module_fits_the_temperature_as_its_function_does(api, name, function, values):
    module = build(api, name, temperature="auto")
    assert_close(
        with_gradients(lambda x: apply(module, {}, *values, x), 100 * INPUTS),
        with_gradients(lambda x: function(*values, x, temperature="auto"), 100 * INPUTS),
    )


def test_the_quantisers_default_follows_its_formula(api):
    x, codebook = np.float64(INPUTS), np.float64(CODEBOOK)
    distances = np.square(x[:, None] - codebook).sum(axis=-1)
    gaps = distances - distances.min(axis=-1, keepdims=True)
    weights = np.exp(-gaps / (0.5 * choice_temperature(-gaps)))
    layer = build(api, "VectorQuantizer", num_codes=16, features=4, hard=False)
    output = jax.jit(lambda x: apply(layer, {"codebook": CODEBOOK}, x))(INPUTS)
    assert_close(output.quantized, weights / weights.sum(axis=-1, keepdims=True) @ codebook)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantisers_gradients_are_the_same_at_any_scale(name):
    sizes, codebook = QUANTIZERS[name]
    layer = build("linen", name, **sizes)
    expected = gradients(layer, codebook, INPUTS)
    assert np.abs(expected[1]).mean() > 0.1
    for scale in 1e-6, 0.03, 100, 1e6:
        assert_close(gradients(layer, scale * codebook, scale * INPUTS), expected, 1e-4)


def test_inputs_far_larger_than_the_codes_keep_their_gradient():
    layer = rx.linen.VectorQuantizer(16, 4)
    near, far = (gradients(layer, CODEBOOK, scale * INPUTS) for scale in (1, 100))
    # An input must move 100 times as far to change its code, so that is the slope's due.
    for found, expected in (far[0], near[0]), (100 * far[1], near[1]):
        assert 0.8 < np.abs(found).mean() / np.abs(expected).mean() < 2.5


def test_a_dead_code_far_from_the_rest_leaves_their_gradient():
    layer, codebook = rx.linen.VectorQuantizer(16, 4), np.concatenate([[[30] * 4], CODEBOOK[1:]])
    found = gradients(layer, np.float32(codebook), INPUTS)[1]
    assert_close(found, gradients(rx.linen.VectorQuantizer(15, 4), CODEBOOK[1:], INPUTS)[1], 1e-4)


def test_a_soft_quantiser_with_two_codes_follows_its_input():
    layer = rx.linen.VectorQuantizer(2, 4, hard=False)
    assert np.all((gradients(layer, CODEBOOK[:2], INPUTS)[1] * COTANGENT).sum(axis=-1) > 0)


@pytest.mark.parametrize("num_codes", [2, 16])
@pytest.mark.parametrize("method", ["sparsemax", "entmax15"])
def test_a_sparse_map_reaches_the_second_code(method, num_codes):
    layer = rx.linen.VectorQuantizer(num_codes, 4, method=method)
    assert np.all(np.abs(gradients(layer, CODEBOOK[:num_codes], INPUTS)[1]).sum(axis=-1) > 0)


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantisers_learned_temperature_starts_at_one(api, name):
    layer = build(api, name, **QUANTIZERS[name][0], learn_temperature=True)
    assert_close(temperature_of(initial_params(layer, INPUTS)), 1.0)
    with pytest.raises(ValueError, match=r"'auto' .* learn_temperature=True"):
        build(api, name, **QUANTIZERS[name][0], learn_temperature=True, temperature="auto")


@pytest.mark.parametrize("scale", [0.03, 30])
@pytest.mark.parametrize("name", QUANTIZERS)
def test_the_codebook_trains_without_the_auxiliary_loss(name, scale):
    inputs = np.float32(scale * (CODEBOOK[np.arange(128) % 4] + 0.05 * normal(3, 128, 4)))
    sizes, codebook = QUANTIZERS[name]
    start = jax.nn.initializers.constant(scale * normal(4, *codebook.shape))
    layer, optimizer = build("nnx", name, **sizes, codebook_init=start), optax.adam(0.03 * scale)

    def error(layer):
        return jnp.mean(jnp.square(layer(inputs).quantized - inputs)) / inputs.var(axis=0).mean()

    def update(carry, _):
        layer, state = carry
        value, grads = jax.value_and_grad(error)(layer)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(layer, updates), state), value

    errors = jax.lax.scan(update, (layer, optimizer.init(layer)), length=300)[1]
    assert errors[-1] < 0.1 * errors[0]

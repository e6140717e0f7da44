"""`Gate` and `HardConcrete`, in both APIs."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from flax import nnx, serialization
from flax_modules.layers import apply, build, initial_params, temperature_of, with_gradients
from oracles import normal
from scipy.special import expit

import jax_relax as rx

KEY, X, LOGITS = jax.random.key(0), normal(0, 5, 4), np.float32([-3, -1, 0.5, 3])
OPTIONS = {"temperature": 0.4, "stretch": (-0.2, 1.1)}


def test_gate_is_the_function_with_a_learned_temperature_for_each_entry(api):
    module = build(
        api, "Gate", method="gumbel_softmax", temperature=np.ones(4), learn_temperature=True
    )
    params, where = {"raw_temperature": jnp.asarray(LOGITS)}, X > -1

    def function(params, x):
        temperature = temperature_of(params)
        return rx.gate(x, method="gumbel_softmax", temperature=temperature, where=where, key=KEY)

    def layer(params, x):
        return apply(module, params, x, where=where, key=KEY, deterministic=False)

    assert_close(with_gradients(layer, params, X), with_gradients(function, params, X))
    assert_close(apply(module, params, X, deterministic=True), X > 0)


def test_hard_concrete_multiplies_by_one_draw_in_training(api):
    module, params = build(api, "HardConcrete", features=4, **OPTIONS), {"logits": LOGITS}
    assert_close(
        with_gradients(lambda p, x: apply(module, p, x, key=KEY, deterministic=False), params, X),
        with_gradients(lambda p, x: x * rx.hard_concrete(KEY, p["logits"], **OPTIONS), params, X),
    )


def test_hard_concrete_has_no_noise_in_evaluation_and_keeps_the_dtype(api):
    module, x = build(api, "HardConcrete", features=4, **OPTIONS), X.astype(jnp.bfloat16)
    result = apply(module, {"logits": jnp.asarray(LOGITS)}, x, deterministic=True)
    assert result.dtype == jnp.bfloat16
    assert_close(result, np.float32(x) * np.clip(1.3 * expit(LOGITS) - 0.2, 0, 1), 2**-8)


def test_expected_l0():
    init = {"logits_init": lambda *_: jnp.asarray(LOGITS), "features": 4, **OPTIONS}
    expected = expit(LOGITS - 0.4 * np.log(0.2 / 1.1)).sum()
    assert_close(build("nnx", "HardConcrete", rngs=nnx.Rngs(0), **init).expected_l0(), expected)
    linen = build("linen", "HardConcrete", **init)
    assert_close(linen.apply({"params": {"logits": LOGITS}}, method="expected_l0"), expected)


def test_streams_and_modes():
    layer = rx.nnx.HardConcrete(64, rngs=nnx.Rngs(0))
    run, ones = nnx.jit(lambda layer, x: layer(x)), jnp.ones(64)
    assert np.any(run(layer, ones) != run(layer, ones))
    assert_close(run(nnx.view(layer, deterministic=True), ones), ones / 2)
    linen, variables = rx.linen.HardConcrete(64, deterministic=False), {"params": {"logits": ones}}
    assert len(set(linen.apply(variables, ones, rngs={"sample": KEY}).tolist())) > 2
    with pytest.raises(ValueError, match="no 'sample' stream"):
        linen.apply(variables, ones)


@pytest.mark.quick
def test_the_stored_variables(api):
    """Names, shapes and meaning are a stored format."""
    module = build(api, "HardConcrete", features=2, deterministic=True)
    fresh = initial_params(module, jnp.ones(2))
    assert jax.tree.map(lambda x: (x.shape, x.dtype), fresh) == {"logits": ((2,), jnp.float32)}
    stored = bytes.fromhex("81a66c6f67697473c71501939102a7666c6f61743332c408000040c00000803f")
    params = jax.tree.map(jnp.asarray, serialization.from_bytes(fresh, stored))
    assert_close(apply(module, params, jnp.ones(2)), [0, 0.7772703])


@pytest.mark.parametrize("name", ["Gate", "HardConcrete"])
def test_the_two_apis_take_the_same_arguments(name):
    ours, theirs = (
        set(inspect.signature(getattr(m, name).__init__).parameters) for m in (rx.nnx, rx.linen)
    )
    assert ours - {"rngs"} == theirs - {"parent", "name"}


def test_bad_arguments_are_named(api):
    with pytest.raises(ValueError, match="features must be at least 1"):
        build(api, "HardConcrete", features=0)
    with pytest.raises(ValueError, match="stretch must"):
        build(api, "HardConcrete", features=4, stretch=(0, 1))
    with pytest.raises(ValueError, match="3 features on the last axis"):
        apply(
            build(api, "HardConcrete", features=3), {"logits": jnp.zeros(3)}, X, deterministic=True
        )

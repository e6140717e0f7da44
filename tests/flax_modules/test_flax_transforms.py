"""Every module gives the functions' values and gradients under Flax's own transforms."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from flax import nnx
from flax_modules.layers import SAMPLES, apply, build, probe, with_gradients
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_relax as rx

SIZE = 4
CPUS = jax.devices("cpu")
COMPOSITES = ["VectorQuantizer", "TopKRouter", "attention_fn"]
# The axes of pmap, vmap and scan. Nesting the three costs one compilation instead of three.
MAPPED = (SIZE, 2, 2)


def call(module, inputs):
    return module(*inputs)


def call_with_carry(module, carry, inputs):
    return carry, module(*inputs)


def total(outputs):
    return jax.vmap(jax.vmap(probe))(outputs).sum()


@functools.cache
def expected(name):
    """The reference's outputs and gradients for each slice of the inputs, stacked."""
    sample = SAMPLES[name]
    one = functools.partial(with_gradients, lambda p, xs: sample.expected(p, *xs))
    stacked = jax.jit(jax.vmap(one, (None, 0)))(sample.params, sample.inputs(math.prod(MAPPED)))
    return jax.tree.map(lambda x: np.asarray(x).reshape(*MAPPED, *x.shape[1:]), stacked)


def assert_matches(name, outputs, d_params, d_inputs):
    want, (want_params, want_inputs) = expected(name)
    per_device = jax.tree.map(lambda x: x.sum(axis=(1, 2)), want_params)
    assert_close((outputs, d_params, d_inputs), (want, per_device, want_inputs), 1e-4)


def first(tree):
    return jax.tree.map(lambda x: x[0, 0, 0], tree)


@pytest.mark.parametrize("name", SAMPLES)
def test_nnx_jit_scan_vmap_and_pmap(name):
    scanned = nnx.scan(nnx.jit(call), in_axes=(None, 0), out_axes=0)

    def loss(module, inputs):
        outputs = nnx.vmap(scanned, in_axes=(None, 0))(module, inputs)
        return total(outputs), outputs

    @nnx.pmap(in_axes=(None, 0), devices=CPUS)
    def step(module, inputs):
        (d_module, d_inputs), outputs = nnx.grad(loss, argnums=(0, 1), has_aux=True)(module, inputs)
        return outputs, nnx.to_pure_dict(d_module), d_inputs

    sample = SAMPLES[name]
    module = build("nnx", name, **sample.arguments)
    nnx.update(module, sample.params)
    assert_matches(name, *step(module, sample.inputs(*MAPPED)))


@pytest.mark.parametrize("name", SAMPLES)
def test_linen_jit_scan_vmap_and_pmap(name):
    sample = SAMPLES[name]
    module = nn.jit(getattr(rx.linen, name))(**sample.arguments)

    def scanned(module, inputs):
        return nn.scan(call_with_carry, variable_broadcast="params")(module, None, inputs)[1]

    def loss(params, inputs):
        mapped = nn.vmap(scanned, variable_axes={"params": None})
        outputs = module.apply({"params": params}, inputs, method=mapped)
        return total(outputs), outputs

    step = jax.pmap(jax.grad(loss, (0, 1), has_aux=True), in_axes=(None, 0), devices=CPUS)
    gradients, outputs = step(sample.params, sample.inputs(*MAPPED))
    assert_matches(name, outputs, *gradients)


@pytest.mark.parametrize("name", COMPOSITES)
def test_batch_sharded_on_an_explicit_mesh(name):
    sample, mesh = SAMPLES[name], cpu_mesh(AxisType.Explicit)
    module = build("linen", name, **sample.arguments)
    params, inputs = jax.device_get(sample.params), first(sample.inputs(*MAPPED))
    with jax.set_mesh(mesh):
        inputs = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec("x")))
        result = with_gradients(lambda p, xs: apply(module, p, *xs), params, inputs)
    assert_close(result, first(expected(name)), 1e-4)


@pytest.mark.parametrize("name", COMPOSITES)
def test_forward_mode_under_strict_promotion(name):
    sample = SAMPLES[name]
    module = build("linen", name, **sample.arguments, forward_mode=True)
    inputs = first(sample.inputs(*MAPPED))
    jacobian = jax.jacfwd(lambda params: probe(apply(module, params, *inputs)))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        result = jax.jit(jacobian)(sample.params)
    assert_close(result, first(expected(name))[1][0], 1e-4)


def assert_all_differ(samples):
    assert len(np.unique(np.asarray(samples), axis=0)) == SIZE


@pytest.mark.parametrize("transform", ["vmap", "scan", "pmap"])
def test_nnx_splits_the_noise(transform):
    module = rx.nnx.Argmax(method="categorical", rngs=nnx.Rngs(sample=0))
    axes = (nnx.StateAxes({"sample": 0, ...: None}), 0)
    options = {"devices": CPUS} if transform == "pmap" else {}
    mapped = getattr(nnx, transform)(call, in_axes=axes, out_axes=0, **options)
    assert_all_differ(nnx.split_rngs(splits=SIZE)(mapped)(module, [np.zeros((SIZE, 8, 8))]))


@pytest.mark.parametrize("transform", ["vmap", "scan"])
def test_linen_splits_the_noise(transform):
    def mapped(module, inputs):
        if transform == "vmap":
            return nn.vmap(call, split_rngs={"sample": True})(module, inputs)
        return nn.scan(call_with_carry, split_rngs={"sample": True})(module, None, inputs)[1]

    module = rx.linen.Argmax(method="categorical", deterministic=False)
    rngs = {"sample": jax.random.key(0)}
    assert_all_differ(module.apply({}, [np.zeros((SIZE, 8, 8))], method=mapped, rngs=rngs))


def test_nnx_ensemble_starts_from_traced_temperatures():
    starts = jnp.array([0.5, 2.0])
    ensemble = nnx.vmap(lambda t: rx.nnx.OneHot(temperature=t, learn_temperature=True))(starts)
    assert_close(ensemble.current_temperature(), starts)

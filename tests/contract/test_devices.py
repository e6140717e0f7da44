"""Point 9 on four devices, against the value and gradient on one."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, compiled_text, cpu_mesh
from contract_cases import (
    COVERING,
    INPUTS,
    LOGITS,
    SOFT_LOOKUP,
    SOME_MASKED,
    VALUES,
    over,
    plain_step,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_relax as rx


def step(case):
    return lambda inputs, where, seed: plain_step(case)(
        inputs, {"where": where, "key": jax.random.key(seed)}
    )


@over([*COVERING, SOFT_LOOKUP])
def test_pmap_and_shard_map_with_replicated_parameters(case):
    """Only the mask and the seed vary by device, so every cotangent must be summed."""
    masks, seeds = np.stack([np.roll(SOME_MASKED, n, axis=1) for n in range(4)]), np.arange(4)
    masks[..., 1] = True
    each = [step(case)(INPUTS, mask, seed) for mask, seed in zip(masks, seeds, strict=True)]
    expected = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *each)

    pmapped = jax.pmap(step(case), in_axes=(None, 0, 0), devices=jax.devices("cpu"))
    summed = jax.tree.map(lambda x: np.sum(np.asarray(x), axis=0), pmapped(INPUTS, masks, seeds))
    assert_close(summed, expected, 1e-4)

    @jax.shard_map(mesh=cpu_mesh(AxisType.Auto), in_specs=(P(), P("x"), P("x")), out_specs=P())
    def total(inputs, mask, seed):
        result = case(**inputs, where=mask[0], key=jax.random.key(seed[0]))
        return jax.lax.psum(jnp.sin(result).sum(), "x")

    assert_close(jax.jit(jax.value_and_grad(total))(INPUTS, masks, seeds), expected, 1e-4)


@over(COVERING)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["batch", "class"])
def test_explicit_meshes(case, spec):
    check_on_mesh(case, AxisType.Explicit, spec)


@over(COVERING)
def test_auto_meshes_sharded_on_the_classes(case):
    check_on_mesh(case, AxisType.Auto, P(None, "x"))


@over(COVERING[:2])
def test_auto_meshes_sharded_on_the_batch(case):
    """Two cases serve: on an Explicit mesh, every body already runs with its axes made Auto."""
    check_on_mesh(case, AxisType.Auto, P("x"))


def check_on_mesh(case, axis_type, spec):
    expected = step(case)(INPUTS, SOME_MASKED, np.int64(0))
    mesh = cpu_mesh(axis_type)
    # These cases slice or normalise their inputs themselves, which an Explicit mesh forbids.
    sliced = case.name in ("lookup", "take") and spec != P("x") and axis_type == AxisType.Explicit
    sharding = NamedSharding(mesh, spec)
    inputs = INPUTS | jax.device_put({"values": VALUES}, sharding)
    inputs["logits"] = jax.device_put(LOGITS, NamedSharding(mesh, P()) if sliced else sharding)
    with jax.set_mesh(mesh):
        actual = jax.jit(step(case))(inputs, jax.device_put(SOME_MASKED, sharding), 0)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_results_keep_the_sharding_of_their_inputs_eagerly_and_under_vmap(axis_type):
    sharding = NamedSharding(cpu_mesh(axis_type), P("x"))
    logits, values = jax.device_put((LOGITS, VALUES), sharding)
    for function in rx.gather, jax.vmap(rx.gather), lambda v, x: rx.sparsemax(x):
        result = function(values, logits)
        assert result.sharding.is_equivalent_to(sharding, result.ndim)
        assert_close(result, function(VALUES, LOGITS))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("classes", [16, 1000, 4096])
@pytest.mark.parametrize("function", [rx.sparsemax, rx.one_hot])
def test_a_sharded_class_axis_is_never_gathered(function, classes, axis_type):
    def both(x):
        result, pullback = jax.vjp(function, x)
        return result, pullback(x)

    mesh, logits = cpu_mesh(axis_type), oracles.normal(0, 6, classes)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(logits, P(None, "x"))
        text = compiled_text(both, sharded)
    moved = re.findall(r"\[([\d,]+)\]\S* (?:all-gather|all-to-all)", text)
    # At most one partial sum for each row and device.
    assert all(math.prod(map(int, shape.split(","))) <= 6 * 4 for shape in moved)
    assert "all-reduce" in text

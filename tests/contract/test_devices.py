"""Point 9 on four devices, against the value and gradient on one."""

import math
import re

import contract_checks as checks
import jax
import oracles
import pytest
from checking import assert_close, compiled_text, cpu_mesh
from contract_cases import (
    COVERING,
    LOGITS,
    SOFT_LOOKUP,
    VALUES,
    over,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_relax as rx


@over([*COVERING, SOFT_LOOKUP])
def test_pmap_and_shard_map_with_replicated_parameters(case):
    checks.pmap_and_shard_map_with_replicated_parameters(case)


@over(COVERING)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x")], ids=["batch", "class"])
def test_explicit_meshes(case, spec):
    checks.on_mesh(case, AxisType.Explicit, spec)


@over(COVERING)
def test_auto_meshes_sharded_on_the_classes(case):
    checks.on_mesh(case, AxisType.Auto, P(None, "x"))


@over(COVERING[:2])
def test_auto_meshes_sharded_on_the_batch(case):
    """Two cases serve: on an Explicit mesh, every body already runs with its axes made Auto."""
    checks.on_mesh(case, AxisType.Auto, P("x"))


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

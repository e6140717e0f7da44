"""The kernels, compiled for H100s that need not be there."""

import functools
import math
import re

import jax
import jax_triton
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_relax as rx
from benchmarks.compilation import cards
from benchmarks.timings.timing import value_and_gradient

Type = jax.ShapeDtypeStruct
entmax = functools.partial(rx.entmax, implementation="fused")
attention = functools.partial(rx.dot_product_attention, is_causal=True, implementation="fused")

pytestmark = pytest.mark.optimised


@pytest.fixture(autouse=True)
def _for_an_h100(strict):
    with cards.H100.kernels():
        yield


def compile_step(function, *inputs, **fixed):
    def step(inputs, fixed, cotangent):
        return value_and_gradient(functools.partial(function, **fixed), inputs, cotangent)

    return cards.H100.compile(step, inputs, fixed, inputs[0])


def launches(compiled):
    """The shape of each Triton kernel's first result."""
    shapes = re.findall(
        r"= \(?\w+\[([\d,]*)\].*custom_call_target=.triton_kernel_call", compiled.as_text()
    )
    return [tuple(map(int, shape.split(","))) for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "axis", "alpha"),
    [
        ((2**22, 8), -1, 2),
        ((64, 512, 1000), -1, 1.5),
        ((2048, 16_384), -1, 2),
        ((1024, 32_768), -1, 1.5),
        ((640, 50_257), -1, 2),
        ((24, 21, 256, 256), 1, 1.5),
    ],
)
def test_rows_take_two_kernels_and_move_each_array_once(shape, axis, alpha, dtype):
    logits = Type(shape, dtype)
    compiled = compile_step(functools.partial(entmax, axis=axis, alpha=alpha), logits)
    counts = cards.count(compiled)
    assert (counts.kernels, counts.waits, len(launches(compiled))) == (2, 0, 2)
    assert counts.bytes <= 5.01 * math.prod(shape) * logits.dtype.itemsize


@pytest.mark.parametrize("classes", [1000, 50_257])
def test_a_mask_and_a_learned_temperature_add_only_their_own_bytes(classes):
    logits = Type((8, 8, 16, classes), "bfloat16")
    compiled = compile_step(
        lambda x, temperature, where: entmax(x, temperature=temperature, where=where),
        logits,
        Type((8, 1, 1), "float32"),
        where=Type((8, 1, 16, classes), bool),
    )
    counts = cards.count(compiled)
    assert counts.waits == 0 and counts.bytes <= 5.1 * 2 * math.prod(logits.shape)


def test_a_scan_keeps_the_weights_and_not_the_logits():
    def layers(x):
        return jax.lax.scan(lambda x, _: (entmax(x * 2), None), x, length=16)[0]

    compiled = compile_step(layers, Type((1024, 1024), "float32"))
    assert compiled.memory_analysis().temp_size_in_bytes <= (16 + 4) * 4 * 2**20


@pytest.mark.parametrize("learned", [False, True])
def test_attention_at_8192_tokens(learned):
    def attend(query, key, value, temperature, **lengths):
        return attention(query, key, value, temperature=temperature if learned else 1, **lengths)

    inputs = *[Type((2, 8192, 8, 64), "bfloat16")] * 3, Type((8, 1, 1), "float32")
    compiled = compile_step(attend, *inputs, key_value_seq_lengths=Type((2,), "int32"))
    # With a fixed scale three kernels run again, in place, for any large scores that tie.
    in_place = len(re.findall("triton_kernel_call.*output_to_operand_aliasing", compiled.as_text()))
    assert (len(launches(compiled)), in_place) == ((4, 0) if learned else (7, 3))
    assert cards.count(compiled).waits == 0
    assert compiled.memory_analysis().temp_size_in_bytes <= 128 * 2**20


def test_the_widest_head_in_sparsemax_attention_without_a_causal_mask():
    query, key = Type((1, 1000, 8, 96), "float16"), Type((1, 3000, 2, 96), "float16")
    attend = functools.partial(attention, method="sparsemax", is_causal=False, temperature=0.5)
    assert len(launches(compile_step(attend, query, key, key))) == 4


def test_more_heads_than_the_second_axis_of_a_grid_holds(monkeypatch):
    grids, call = [], jax_triton.triton_call

    def record(*arrays, grid, **options):
        grids.append(grid)
        return call(*arrays, grid=grid, **options)

    monkeypatch.setattr(jax_triton, "triton_call", record)
    compile_step(attention, *[Type((9000, 128, 8, 16), "bfloat16")] * 3)
    assert set(grids) == {(9000 * 8 * 2,)}


def sharded(shape, spec, axis_type=AxisType.Auto):
    mesh = Mesh(cards.H100.devices(4), "x", axis_types=(axis_type,))
    return Type(shape, "bfloat16", sharding=NamedSharding(mesh, spec))


def assert_on_each_shard(compiled, shapes):
    assert set(launches(compiled)) == shapes
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_rows_run_on_each_shard(axis_type):
    logits, temperature = (
        sharded((3, 16, 128), P(None, "x"), axis_type),
        sharded((), P(), axis_type),
    )
    mapped = jax.vmap(lambda x, temperature: entmax(x, temperature=temperature), (0, None))
    assert_on_each_shard(compile_step(mapped, logits, temperature), {(3, 4, 128)})


def test_rows_run_on_each_shard_when_only_jit_knows_the_mesh():
    sharding = sharded((16, 128), P("x")).sharding
    compiled = jax.jit(entmax, in_shardings=sharding).lower(Type((16, 128), "float32")).compile()
    assert_on_each_shard(compiled, {(4, 128)})


def test_shard_map_must_cover_the_mesh():
    mesh = Mesh(cards.H100.devices(4).reshape(2, 2), ("x", "y"))
    logits = Type((8, 8, 128), "float32", sharding=NamedSharding(mesh, P("x", "y")))

    def over(*axes):
        specs = {"in_specs": P(*axes), "out_specs": P(*axes)}
        return compile_step(jax.shard_map(entmax, mesh=mesh, axis_names={*axes}, **specs), logits)

    assert_on_each_shard(over("x", "y"), {(4, 4, 128)})
    with pytest.raises(ValueError, match="shard_map over only some"):
        over("x")


@pytest.mark.parametrize(
    ("spec", "axis_type", "batch", "key_heads"),
    [(P("x"), AxisType.Auto, 1, 4), (P(None, None, "x"), AxisType.Explicit, 4, 1)],
    ids=["batch", "heads"],
)
def test_attention_runs_on_each_shard(spec, axis_type, batch, key_heads):
    query, key = (sharded((4, 64, heads, 16), spec, axis_type) for heads in (8, 4))
    shapes = {(batch, 64, key_heads, 2, 16), (batch, key_heads, 2, 3, 64)}
    assert_on_each_shard(compile_step(attention, query, key, key), shapes)


@pytest.mark.parametrize("function", [lambda x: entmax(x, 1), lambda x: attention(x, x, x)])
def test_a_sharded_class_axis_or_sequence_is_refused(function):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"whole on one device.*shard_map"):
        cards.H100.compile(function, sharded((4, 32, 2, 16), P(None, "x")))

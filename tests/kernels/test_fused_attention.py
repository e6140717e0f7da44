"""Fused attention, against float64 and against the XLA path."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import (
    assert_close,
    assert_close_in_norm,
    attention_by_oracle,
    cpu_mesh,
    with_cotangents,
)
from flax import nnx
from jax.sharding import AxisType
from oracles import normal

import jax_relax as rx
import jax_relax.linen
import jax_relax.nnx

ALPHAS = {"sparsemax": 2, "entmax15": 1.5}
each_method = pytest.mark.parametrize("method", ALPHAS)


def attention(implementation="fused", **options):
    return functools.partial(rx.dot_product_attention, implementation=implementation, **options)


@pytest.fixture
def qkv(half):
    def make(batch=(2,), queries=70, keys=100, heads=(2, 1, 1), widths=(16, 16)):
        shapes = zip((queries, keys, keys), heads, (widths[0], *widths), strict=True)
        named = zip(("query", "key", "value"), shapes, strict=True)
        return {name: normal(i, *batch, *s).astype(half) for i, (name, s) in enumerate(named)}

    return make


@pytest.fixture
def tolerance(half):
    """The threshold is found to about 1e-4, which moves a few keys across sparsemax's edge."""
    return {"entmax15": 2 * float(jnp.finfo(half).eps), "sparsemax": 0.03}


@each_method
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("sizes", "spread"),
    [
        ({"queries": 100, "keys": 200, "heads": (4, 2, 2), "widths": (24, 8)}, 1),
        ({"queries": 200, "keys": 70, "heads": (2, 1, 2), "widths": (5, 80)}, 0.05),
        ({"queries": 128, "keys": 128, "heads": (1, 1, 1), "widths": (64, 64)}, 6),
    ],
)
def test_against_float64(sizes, spread, is_causal, method, qkv, tolerance):
    inputs = qkv((3,), **sizes)
    inputs["query"] *= inputs["query"].dtype.type(spread)
    limits = {"is_causal": is_causal, "key_value_seq_lengths": np.array([1000, 67, 0])}
    seen = oracles.seen_keys(sizes["queries"], sizes["keys"], **limits)
    actual = with_cotangents(attention(method=method, **limits), inputs)
    expected = attention_by_oracle(inputs, alpha=ALPHAS[method], seen=seen)
    assert_close_in_norm(actual[0], expected[0], tolerance["entmax15"])
    assert_close_in_norm(actual[1], expected[1], tolerance[method])


@pytest.mark.parametrize(
    ("shape", "scale"), [((), 0.3), ((2, 1, 1), -0.3), ((2, 2, 70, 1), 0.3), ((70, 1), 0.0)]
)
def test_a_learned_temperature_and_scale(shape, scale, qkv, tolerance):
    inputs = qkv() | {"temperature": 0.5 + abs(normal(3, *shape)), "scale": np.float32(scale)}
    actual = with_cotangents(attention(is_causal=True), inputs)
    expected = attention_by_oracle(inputs, seen=oracles.seen_keys(70, 100, is_causal=True))
    # A gradient that is one long sum of both signs keeps its terms' rounding, and not their size.
    for name in "temperature", "scale":
        assert_close_in_norm(actual[1].pop(name), expected[1].pop(name), 8 * tolerance["entmax15"])
    assert_close_in_norm(actual, expected, tolerance["entmax15"])


@each_method
@pytest.mark.parametrize("temperature", [1e-8, 1e-3, 1e8])
def test_extreme_temperatures(temperature, method, qkv, tolerance):
    # Exact products, since NumPy's `q @ k.T` and `k @ q.T` may round apart in the interpreter.
    inputs = {
        name: (np.round(np.float32(x) * 256) / 256).astype(x.dtype) for name, x in qkv().items()
    }
    result, gradients = with_cotangents(attention(method=method, temperature=temperature), inputs)
    expected = attention_by_oracle(inputs, alpha=ALPHAS[method], temperature=temperature)
    assert_close_in_norm(result, expected[0], tolerance["entmax15"])
    assert_close_in_norm(gradients["value"], expected[1]["value"], tolerance["entmax15"])
    assert all(np.isfinite(x).all() for x in gradients.values())


def test_a_huge_scale(qkv):
    inputs = qkv((1,))
    assert_close(attention(scale=1e9)(**inputs), oracles.attention(**inputs, scale=1e9)[0], 1e-6)


@each_method
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("offset", [16, -2048])
def test_large_scores_that_tie(offset, is_causal, method, qkv, tolerance):
    """Of two heads one has them, and of its three blocks of queries only the last."""
    inputs = qkv((1,), 150, 200)
    # These products are exact, and take three values, so that many keys share the weight.
    inputs["query"][...] = np.sign(inputs["query"]) * (np.arange(16) == 1) / 2
    inputs["key"][...] = np.round(inputs["key"]).clip(-1, 1)
    inputs["query"][0, 140:, 1, 0], inputs["key"][..., 0] = offset, 512
    result, gradients = with_cotangents(attention(method=method, is_causal=is_causal), inputs)
    seen = oracles.seen_keys(150, 200, is_causal=is_causal)
    expected, wanted = attention_by_oracle(inputs, alpha=ALPHAS[method], seen=seen)
    assert_close_in_norm(result[:, 140:], expected[:, 140:], tolerance["entmax15"])
    # Along the keys' common part, a query's gradient is the rounding of a sum that is zero.
    for found in gradients, wanted:
        found["query"] = found["query"][:, 140:, :, 1:]
    assert_close_in_norm((result, gradients), (expected, wanted), tolerance["entmax15"])


def test_a_traced_invalid_temperature_gives_nan(qkv):
    temperature = np.float32([1, 0, -1, np.nan, np.inf])[:, None, None]
    result = jax.jit(attention())(**qkv((1,), 3, 3, (5, 1, 1)), temperature=temperature)
    assert np.isfinite(result[:, :, 0]).all() and np.isnan(result[:, :, 1:]).all()


def test_what_padding_holds_changes_nothing(qkv, half):
    inputs, lengths = qkv() | {"temperature": np.float32(0.8)}, np.array([0, 67])
    function, kept = attention(key_value_seq_lengths=lengths), np.arange(100) < lengths[:, None]
    expected = with_cotangents(function, inputs)
    assert not (expected[0][0].any() or expected[1]["key"][~kept].any())
    for junk in np.nan, np.inf, jnp.finfo(half).max:
        padded = {name: inputs[name].copy() for name in ("query", "key", "value")}
        padded["query"][0] = padded["key"][~kept] = padded["value"][~kept] = junk
        assert_close(with_cotangents(function, inputs | padded), expected, 0)


@pytest.mark.parametrize(
    "limits", [{"is_causal": True}, {"key_value_seq_lengths": np.array([70, 66])}], ids=str
)
def test_self_attention_whose_padding_holds_nan(limits, qkv, tolerance):
    inputs, lengths = qkv(keys=70), np.array([0, 66])
    kept = (np.arange(70) < lengths[:, None])[..., None, None]
    padded = {name: np.where(kept, x, x.dtype.type(np.nan)) for name, x in inputs.items()}
    actual = with_cotangents(attention(query_seq_lengths=lengths, **limits), padded)
    seen = oracles.seen_keys(70, 70, query_seq_lengths=lengths, **limits)
    assert_close_in_norm(actual, attention_by_oracle(inputs, seen=seen), tolerance["entmax15"])


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_an_unmasked_nan_reaches_the_results_that_it_does_in_xla(name, is_causal, qkv):
    inputs = qkv(heads=(4, 2, 2))
    inputs[name][1, 30, 1, 0], inputs[name][1, 66, 0, 3] = np.nan, np.inf
    result, gradients = with_cotangents(attention(is_causal=is_causal), inputs)
    expected = attention("xla", is_causal=is_causal)(**inputs)
    np.testing.assert_allclose(np.float64(result), np.float64(expected), atol=0.03)
    assert all(np.isfinite(x[0]).all() for x in gradients.values())
    assert np.isnan(gradients["query"][1]).any()


@pytest.mark.parametrize("mapped", ["query", "key", "key_value_seq_lengths", "temperature"])
def test_vmap_over_any_argument(mapped, qkv, tolerance):
    inputs = qkv((), 5, 9) | {"temperature": np.float32(0.8)}
    first = (inputs | {"key_value_seq_lengths": np.int32(8)})[mapped]
    stack = np.stack([first, (first / 2).astype(first.dtype)])

    def run(implementation, **inputs):
        function = attention(implementation, is_causal=False)
        return jax.vmap(lambda x: function(**inputs | {mapped: x}))(stack)

    ours, xla = (with_cotangents(functools.partial(run, i), inputs) for i in ("fused", "xla"))
    assert_close_in_norm(ours, xla, 8 * tolerance["entmax15"])


def test_first_and_second_derivatives_through_scan_and_checkpoint(qkv, tolerance):
    inputs = qkv((1,), 5, 9)

    def derivatives(implementation):
        def total(inputs):
            function = attention(implementation, key_value_seq_lengths=np.array([7]))
            layer = jax.checkpoint(lambda x, _: (function(**inputs | {"query": x}), None))
            result = jax.lax.scan(layer, inputs["query"], length=2)[0]
            return jnp.sin(result.astype(jnp.float32)).sum()

        return jax.jit(lambda x: jax.jvp(jax.grad(total), (x,), (x,)))(inputs)

    assert_close_in_norm(derivatives("fused"), derivatives("xla"), 8 * tolerance["entmax15"])


def test_pmap_and_shard_map_with_shared_keys(qkv, tolerance, several_devices):
    inputs = qkv((4,), 5, 9) | {"temperature": np.float32(0.8)}
    inputs |= {name: inputs[name][0] for name in ("key", "value")}

    def one(query, others, implementation="fused"):
        return attention(implementation, is_causal=True)(query, **others)

    def by_shard_map(query, **others):
        specs = {"in_specs": (jax.P("x"), jax.P()), "out_specs": jax.P("x")}
        mapped = jax.shard_map(jax.vmap(one, (0, None)), mesh=cpu_mesh(AxisType.Auto), **specs)
        return mapped(query, others)

    def by_xla(query, **others):
        return jax.vmap(lambda query: one(query, others, "xla"))(query)

    expected = with_cotangents(by_xla, inputs)
    assert_close_in_norm(with_cotangents(by_shard_map, inputs), expected, 8 * tolerance["entmax15"])
    result = jax.pmap(one, in_axes=(0, None))(inputs.pop("query"), inputs)
    assert_close_in_norm(result, expected[0], tolerance["entmax15"])


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_causal_and_padded_attention_reach_the_kernels_from_flax(api, half, tolerance):
    x, lengths = normal(0, 2, 9, 8).astype(half), np.array([9, 4])

    def layer(implementation):
        module = getattr(rx, api).attention_fn(method="entmax15", implementation=implementation)
        attend = functools.partial(module, key_value_seq_lengths=lengths, is_causal=True)
        options = {
            "attention_fn": attend,
            "dtype": half,
            "dropout_rate": 0.1,
            "deterministic": True,
        }
        if api == "linen":
            layer = nn.MultiHeadAttention(2, **options)
            return lambda x: layer.init_with_output(jax.random.key(0), x)[0]
        layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0), **options)
        return lambda x: layer(x, is_causal=True)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        assert "custom_partitioning" in str(jax.make_jaxpr(layer("fused"))(x))
        ours, xla = (with_cotangents(layer(name), {"x": x}) for name in ("fused", "xla"))
    assert_close_in_norm(ours, xla, 4 * tolerance["entmax15"])


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": (1,), "queries": 2048, "keys": 2048, "heads": (2, 2, 2), "widths": (64, 64)},
        {"batch": (1,), "queries": 1000, "keys": 3000, "widths": (128, 128)},
        {"batch": (33_000,), "queries": 3, "keys": 3},
    ],
    ids=["long", "wide", "66,000 heads"],
)
def test_sizes_that_need_a_gpu(sizes, qkv, tolerance, real_gpu):
    inputs, seen = qkv(**sizes), np.tri(sizes["queries"], sizes["keys"], dtype=bool)
    actual = with_cotangents(attention(is_causal=True), inputs)
    assert_close_in_norm(actual, attention_by_oracle(inputs, seen=seen), tolerance["entmax15"])

"""`dot_product_attention` in XLA, against float64 and against its namesake in `jax.nn`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import (
    assert_close,
    assert_close_in_norm,
    attention_by_oracle,
    compiled_text,
    cpu_mesh,
    temporary_bytes,
    with_cotangents,
)
from contract_cases import HeavyTailed
from jax.sharding import AxisType
from oracles import normal

import jax_relax as rx

QKV = {"query": normal(0, 2, 7, 4, 5), "key": normal(1, 2, 9, 2, 5), "value": normal(2, 2, 9, 2, 3)}
MASK = normal(3, 2, 1, 7, 9) > -0.5
MASK[1, :, 2] = False
LIMITS = {"is_causal": True, "key_value_seq_lengths": np.array([9, 4])}
SEEN = MASK & oracles.seen_keys(7, 9, **LIMITS)

pytestmark = pytest.mark.usefixtures("strict")


def attention(**options):
    return functools.partial(rx.dot_product_attention, **options)


@pytest.mark.parametrize(
    ("method", "alpha"),
    [("softmax", 1), (rx.Entmax(1.3), 1.3), ("entmax15", 1.5), ("sparsemax", 2)],
)
def test_every_option_at_once(method, alpha, either_way):
    temperature = 0.5 + abs(normal(5, 4, 7, 1))
    inputs = QKV | {
        "bias": normal(4, 4, 7, 9),
        "temperature": temperature,
        "scale": np.float32(0.7),
    }
    actual = with_cotangents(attention(method=method, mask=MASK, **LIMITS), inputs)
    assert_close(actual, attention_by_oracle(inputs, alpha=alpha, seen=SEEN), 3e-5)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)])
def test_any_number_of_batch_axes_and_as_many_keys_as_queries(batch, either_way):
    inputs = {name: normal(seed, *batch, 7, 2, 7) for seed, name in enumerate(QKV)}
    inputs["bias"] = normal(4, 7)
    limits = {"key_value_seq_lengths": 2 + np.arange(np.prod(batch, dtype=int)).reshape(batch)}
    expected = attention_by_oracle(inputs, seen=oracles.seen_keys(7, 7, **limits))
    assert_close(with_cotangents(attention(**limits), inputs), expected)


@pytest.mark.quick
@pytest.mark.parametrize("batched", [True, False])
def test_with_softmax_it_is_its_namesake(batched):
    inputs = QKV | {"value": normal(2, 2, 9, 2, 5), "bias": normal(4, 1, 4, 7, 9)}
    options = LIMITS | {"mask": MASK | (np.arange(9) == 0), "scale": 0.3}
    if not batched:
        inputs |= {name: inputs[name][1] for name in QKV}
        options |= {"mask": options["mask"][1:], "key_value_seq_lengths": np.array([4])}
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        theirs = with_cotangents(functools.partial(jax.nn.dot_product_attention, **options), inputs)
    assert_close(with_cotangents(attention(method="softmax", **options), inputs), theirs)


@pytest.mark.parametrize(
    "limits",
    [
        {"local_window_size": 2},
        {"local_window_size": (0, 3), "query_seq_lengths": np.int32([0, 5])},
        {"local_window_size": (-1, 4)},
        {"local_window_size": (3, 1), "query_seq_lengths": np.int32([7, 4]), **LIMITS},
    ],
    ids=["symmetric", "ahead", "not itself", "all"],
)
def test_windows_and_query_lengths_are_those_of_its_namesake(limits, either_way):
    inputs = QKV | {"value": normal(2, 2, 9, 2, 5)}
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        theirs = with_cotangents(functools.partial(jax.nn.dot_product_attention, **limits), inputs)
    assert_close(with_cotangents(attention(method="softmax", **limits), inputs), theirs)


def test_an_automatic_temperature_and_its_true_derivative(either_way, float64):
    inputs = jax.tree.map(np.float64, QKV)
    direction = {name: np.float64(normal(9, *x.shape)) for name, x in QKV.items()}

    def fit(query, key, value):
        scores = np.einsum("bqhd,bkhd->bhqk", query, np.repeat(key, 2, axis=2)) / np.sqrt(5)
        return oracles.choice_temperature(scores, SEEN)

    def oracle(step):
        moved = {name: x + step * direction[name] for name, x in inputs.items()}
        # A query that sees only two keys holds its temperature fixed.
        fitted = np.where(SEEN.sum(axis=-1, keepdims=True) == 2, fit(**inputs), fit(**moved))
        return oracles.attention(**moved, temperature=fitted, seen=SEEN)[0]

    function = attention(temperature="auto", mask=MASK, **LIMITS)
    result, pullback = jax.vjp(lambda inputs: function(**inputs), inputs)
    assert_close(result, oracle(0), 1e-7)
    assert_close(function(**inputs | {"query": 1e3 * inputs["query"]}), result, 1e-9)
    slope = sum(np.vdot(x, direction[name]) for name, x in pullback(result)[0].items())
    assert_close(slope, np.vdot(result, oracle(1e-6) - oracle(-1e-6)) / 2e-6, 1e-5)


def test_a_window_may_be_traced():
    def run(left):
        return rx.dot_product_attention(**QKV, local_window_size=(left, 0))

    bands = [np.tri(7, 9, dtype=bool) & ~np.tri(7, 9, -1 - left, dtype=bool) for left in (0, 2)]
    expected = np.stack([oracles.attention(**QKV, seen=band)[0] for band in bands])
    assert_close(jax.jit(jax.vmap(run))(np.array([0, 2])), expected)


@pytest.mark.parametrize(
    ("keys", "is_causal", "window"),
    [(26, True, None), (14, True, None), (30, True, 4), (26, False, (-1, 5)), (26, False, (20, 2))],
)
def test_chunks_skip_only_the_keys_that_they_cannot_see(keys, is_causal, window, tiny_chunks):
    inputs = {"query": normal(0, 26, 2, 5), "bias": normal(1, 2, 26, keys)}
    inputs |= {"key": normal(2, keys, 1, 5), "value": normal(3, keys, 1, 3)}
    mask, offsets = normal(4, 26, keys) > -1, np.arange(keys) - np.arange(26)[:, None]
    left, right = np.broadcast_to(keys + 26 if window is None else window, 2)
    seen = mask & (-left <= offsets) & (offsets <= (0 if is_causal else right))
    function = attention(mask=mask, is_causal=is_causal, local_window_size=window)
    assert_close(with_cotangents(function, inputs), attention_by_oracle(inputs, seen=seen), 3e-5)


def test_chunks_give_a_users_method_whole_rows(tiny_chunks):
    @dataclasses.dataclass(frozen=True)
    class SharperWithLength(rx.Method):
        def weights(self, rows):
            return jax.nn.softmax(rows.scores * np.log(rows.scores.shape[-1]))

    query, key, value = normal(0, 3, 12, 1, 4)
    result = rx.dot_product_attention(
        query, key, value, local_window_size=2, method=SharperWithLength()
    )
    scores = np.float64(query[:, 0] @ key[:, 0].T) / 2 * np.log(12)
    is_near = np.abs(np.arange(12) - np.arange(12)[:, None]) <= 2
    assert_close(result[:, 0], oracles.softmax(np.where(is_near, scores, -np.inf)) @ value[:, 0])


def test_keys_and_values_may_be_grouped_differently():
    inputs = QKV | {"value": QKV["value"][:, :, :1]}
    assert_close(with_cotangents(attention(), inputs), attention_by_oracle(inputs))


@pytest.mark.optimised
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), (jnp.bfloat16, 6e-3)])
def test_at_a_size_that_is_chunked_in_earnest(dtype, tolerance, form):
    shapes = (1, 1001, 2, 16), (1, 1100, 1, 16), (1, 1100, 1, 16)
    inputs = {name: normal(i, *shapes[i]).astype(dtype) for i, name in enumerate(QKV)}
    result, gradients = with_cotangents(attention(is_causal=True), inputs)
    assert {x.dtype for x in (result, *gradients.values())} == {np.dtype(dtype)}
    expected = attention_by_oracle(inputs, seen=oracles.seen_keys(1001, 1100, is_causal=True))
    assert_close_in_norm((result, gradients), expected, tolerance)


def test_the_cotangents_of_many_chunks_add_up_in_float32(tiny_chunks):
    query, key = jnp.ones((3000, 1, 1), jnp.bfloat16), jnp.ones((1, 1, 1), jnp.bfloat16)
    gradient = jax.grad(lambda value: rx.dot_product_attention(query, key, value).sum())(key)
    assert gradient.item() == jnp.bfloat16(3000)


@pytest.mark.quick
def test_an_alpha_for_each_head_is_learned(either_way, float64):
    inputs, alphas = jax.tree.map(np.float64, QKV), np.array([1.1, 1.4, 1.7, 1.95])[:, None, None]

    def ours(alpha):
        return jnp.sin(rx.dot_product_attention(**inputs, method=rx.Entmax(alpha), **LIMITS)).sum()

    def oracle(alphas):
        seen = oracles.seen_keys(7, 9, **LIMITS)
        results = [oracles.attention(**inputs, alpha=a, seen=seen)[0] for a in alphas.ravel()]
        return sum(np.sin(result[:, :, head]).sum() for head, result in enumerate(results))

    expected = oracle(alphas), oracles.gradient(oracle, alphas)
    assert_close(jax.jit(jax.value_and_grad(ours))(alphas), expected, 1e-6)


def test_a_users_method_with_a_field_for_each_query(tiny_chunks):
    def by_hand(query, key, value, method):
        key, value = (jnp.repeat(x, 2, axis=2) for x in (key, value))
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, precision="highest") / 5**0.5
        weights = rx.one_hot(scores, method=method, hard=False)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision="highest")

    inputs = QKV | {"method": HeavyTailed(0.1 + abs(normal(4, 7, 1)))}
    assert_close(with_cotangents(attention(), inputs), with_cotangents(by_hand, inputs))


@pytest.mark.parametrize("masking", ["key_value_seq_lengths", "mask", "bias"])
def test_what_padding_holds_changes_nothing(masking, either_way):
    lengths = np.array([0, 4])
    kept = np.arange(9) < lengths[:, None]
    mask = kept[:, None, None]
    given = {"key_value_seq_lengths": lengths, "mask": mask, "bias": np.where(mask, 0, -np.inf)}
    function = attention(**{masking: given[masking]})
    inputs = QKV | {"scale": np.float32(0.7), "temperature": np.float32(0.8)}
    expected = attention_by_oracle(inputs, seen=mask)
    for junk in np.nan, np.inf, np.finfo(np.float32).max:
        padded = {n: np.where(kept[..., None, None], QKV[n], junk) for n in ("key", "value")}
        result, gradients = with_cotangents(function, inputs | padded)
        assert_close((result, gradients), expected)
        assert not (result[0].any() or gradients["key"][~kept].any())


def test_self_attention_whose_padding_holds_nan(either_way):
    x, lengths = QKV["query"], np.array([0, 4])
    kept = (np.arange(7) < lengths[:, None])[..., None, None]
    limits = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}

    @jax.jit
    def run(x, cotangent):
        result, pullback = jax.vjp(lambda x: rx.dot_product_attention(x, x, x, **limits), x)
        return result, *pullback(cotangent)

    result, gradients = oracles.attention(x, x, x, seen=oracles.seen_keys(7, 7, **limits))
    expected = result, sum(map(gradients(x).get, QKV))
    for junk in np.nan, np.inf, np.finfo(np.float32).max:
        padded = np.where(kept, x, junk)
        assert_close(run(padded, padded), expected)


def test_a_traced_additive_mask_gives_nan(either_way):
    mask = np.ones((2, 1, 7, 9), np.int32)
    mask[1, :, :5] = np.where(np.arange(9) < 4, 0, -10_000)
    # The lengths hide every negative entry, and must not hide the mistake.
    result = jax.jit(attention(**LIMITS))(**QKV, mask=mask)
    expected = oracles.attention(**QKV, seen=oracles.seen_keys(7, 9, **LIMITS))[0]
    expected[1, :5] = np.nan
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("name", QKV)
def test_an_unmasked_nan_reaches_only_the_queries_that_see_it(name, either_way):
    spoiled = QKV[name].copy()
    spoiled[1, 3, 1, 0] = np.nan
    expected = oracles.attention(**QKV, seen=oracles.seen_keys(7, 9, is_causal=True))[0]
    expected[(1, 3, 1) if name == "query" else (1, slice(3, None), slice(2, None))] = np.nan
    result = rx.dot_product_attention(**QKV | {name: spoiled}, is_causal=True)
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, None, "x")], ids=["batch", "heads"])
def test_chunks_gather_nothing_on_a_mesh(spec, axis_type, tiny_chunks):
    def both(inputs):
        result, pullback = jax.vjp(lambda x: rx.dot_product_attention(**x, is_causal=True), inputs)
        return result, pullback(result)

    inputs = {name: normal(seed, 4, 7, 4, 5) for seed, name in enumerate(QKV)}
    expected = jax.jit(both)(inputs)
    with jax.set_mesh(cpu_mesh(axis_type)):
        sharded = jax.device_put(inputs, spec)
        assert "all-gather" not in compiled_text(both, sharded)
        assert_close(jax.jit(both)(sharded), expected)


@pytest.mark.parametrize("shape", ["b, 7, 4, 5", "b, t, 4, 5"])
def test_exports_with_a_symbolic_batch_or_length(shape, tiny_chunks):
    gradient = jax.jit(jax.grad(lambda x: rx.dot_product_attention(x, x, x, is_causal=True).sum()))
    exported = jax.export.export(gradient)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), "f4")
    )
    assert_close(exported.call(QKV["query"]), gradient(QKV["query"]))


@pytest.mark.parametrize("empty", [np.s_[:0], np.s_[:, :0]], ids=["batch", "queries"])
def test_nothing_to_attend_from(empty):
    inputs = {n: x[empty] if n == "query" or empty == np.s_[:0] else x for n, x in QKV.items()}
    result, gradients = with_cotangents(attention(), inputs)
    assert result.shape == (*inputs["query"].shape[:-1], 3) and not gradients["value"].any()


def memory_of_the_gradient(tokens, *, method="entmax15", **others):
    def loss(inputs, others):
        result = rx.dot_product_attention(*inputs[:3], method=inputs[3], is_causal=True, **others)
        return jnp.sin(result).sum()

    x = jax.ShapeDtypeStruct((1, tokens, 4, 64), jnp.bfloat16)
    learned = isinstance(method, rx.Method)
    step = jax.grad(lambda x, others: loss(x if learned else (*x, method), others))
    with jax.default_device(jax.devices("cpu")[0]):
        return temporary_bytes(step, (x, x, x, method) if learned else (x, x, x), others)


@pytest.mark.optimised
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "softmax"},
        {"method": rx.Entmax(np.full((4, 1, 1), 1.5, "f4"))},
        {"mask": jax.ShapeDtypeStruct((1, 4, 16_384, 16_384), bool)},
        {"bias": jax.ShapeDtypeStruct((4, 16_384, 16_384), jnp.float32)},
    ],
    ids=["entmax15", "softmax", "learned alpha", "mask", "bias"],
)
def test_memory_at_16384_tokens(options):
    assert memory_of_the_gradient(16_384, **options) <= 384 * 2**20


@pytest.mark.optimised
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["value", "gradient"])
def test_grouped_keys_are_not_copied_for_each_head(transform):
    query, key = (jax.ShapeDtypeStruct(s, "f4") for s in [(1, 1, 32, 64), (1, 20_000, 1, 64)])
    with jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("allow"):
        ours, theirs = (
            temporary_bytes(transform(lambda x, f=f: f(*x).var()), (query, key, key))
            for f in (rx.dot_product_attention, jax.nn.dot_product_attention)
        )
    # Keys and values are each copied once, to zero any NaN, and the scores may be kept once more.
    assert ours <= 1.1 * theirs + 4 * (2 * key.size + 32 * 20_000)


@pytest.mark.optimised
def test_memory_is_linear_in_the_length():
    assert memory_of_the_gradient(65_536) <= 8.5 * memory_of_the_gradient(8192)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "gumbel_softmax"}, ValueError, "deterministic method, and Gumbel draws noise"),
        ({"key": QKV["value"]}, ValueError, r"kv_heads divides heads.*\(2, 9, 2, 3\)"),
        ({"query": QKV["query"][:, :, :3]}, ValueError, "kv_heads divides heads"),
        ({"mask": np.float32(MASK)}, TypeError, "mask must be a boolean.*pass it as bias="),
        ({"mask": -10_000 * MASK}, ValueError, "mask must be.*negative.*pass it as bias="),
        ({"mask": MASK[:, 0, 0]}, ValueError, r"mask of shape \(2, 9\).*\(2, 4, 7, 9\)"),
        ({"bias": MASK}, TypeError, "dtype bool. Pass it as mask="),
        ({"key_value_seq_lengths": [9.0, 4.0]}, TypeError, "lengths must be integers"),
        ({"key_value_seq_lengths": np.ones((2, 9), int)}, ValueError, r"in shape \(2,\)"),
        ({"key_value_seq_lengths": [9, -1]}, ValueError, "must not be negative"),
        ({"query_seq_lengths": [7, 7, 7]}, ValueError, r"query_seq_lengths.*in shape \(2,\)"),
        ({"local_window_size": 2.0}, TypeError, "local_window_size must be an integer or"),
        ({"local_window_size": (2, None)}, TypeError, r"a tuple \(left, right\)"),
        ({"local_window_size": (1, 2, 3)}, TypeError, r"a tuple \(left, right\)"),
        ({"local_window_size": (-1, -1)}, ValueError, "leaves no key to see"),
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": np.ones(4)}, ValueError, r"temperature of shape \(4,\)"),
        ({"scale": "auto"}, TypeError, "scale must be a real number"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be a Python bool"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        rx.dot_product_attention(**QKV | options)

"""`attention_fn`, against Flax's own attention and inside Flax's layers."""

import functools
import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from checking import assert_close, temporary_bytes
from flax import nnx
from flax_modules.layers import with_gradients
from oracles import normal

import jax_relax as rx

KEY = jax.random.key(0)
X = normal(0, 2, 5, 8)
QKV = normal(1, 2, 3, 2, 4), normal(2, 2, 5, 2, 4), normal(3, 2, 5, 2, 3)
SCORES = np.einsum("bqhd,bkhd->bhqk", *QKV[:2]) / 2
KEPT = np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]], np.float32)
MASK = 0.5 * KEPT[:, None, None, :]


def nnx_layer(attention_fn, **options):
    options = {"num_heads": 2, "in_features": 8, "decode": False, **options}
    return nnx.MultiHeadAttention(attention_fn=attention_fn, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("broadcast", [True, False])
def test_the_default_is_flaxs_attention(api, broadcast):
    flax_attention = {"nnx": nnx, "linen": nn}[api].dot_product_attention
    dropout = {"dropout_rng": KEY, "dropout_rate": 0.4, "broadcast_dropout": broadcast}
    ours, theirs = (
        with_gradients(functools.partial(f, mask=MASK, **dropout), *QKV, normal(4, 2, 3, 5))
        for f in (getattr(rx, api).attention_fn(), flax_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.quick
def test_nnx_layer_with_grouped_heads_causal_mask_and_sown_weights():
    mask = np.broadcast_to(MASK, (2, 1, 5, 5))

    @nnx.jit
    def run(layer):
        call = nnx.capture(type(layer).__call__, nnx.Intermediate)
        result, sown = call(layer, X, mask=mask, is_causal=True, sow_weights=True)
        return result, jax.tree.leaves(sown)

    ours, theirs = (
        run(nnx_layer(f, num_heads=4, num_kv_heads=2, dropout_rate=0.3, deterministic=False))
        for f in (rx.nnx.attention_fn(), nnx.dot_product_attention)
    )
    assert ours[1][0].shape == (2, 4, 5, 5)
    assert_close(ours, theirs)


def test_nnx_decoding_matches_the_causal_pass():
    layer = nnx_layer(rx.nnx.attention_fn(method="sparsemax"))
    whole = nnx.jit(lambda layer: layer(X, is_causal=True))(layer)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(np.concatenate([step(layer, X[:, [i]]) for i in range(5)], axis=1), whole)


def test_nnx_takes_whatever_the_layer_passes():
    layer = nnx_layer(rx.nnx.attention_fn())
    extra = {"input_positions": np.arange(5)}
    extra = {k: v for k, v in extra.items() if k in inspect.signature(layer.__call__).parameters}
    assert jax.eval_shape(lambda: layer(X, **extra)).shape == X.shape


def test_linen_layer_with_custom_einsums_and_sown_weights():
    def scaled_einsum(factor):
        return lambda: lambda spec, a, b: factor * jnp.einsum(spec, a, b)

    def run(attention_fn):
        layer = nn.MultiHeadAttention(
            2,
            attention_fn=attention_fn,
            dropout_rate=0.3,
            deterministic=False,
            force_fp32_for_softmax=True,
            qk_attn_weights_einsum_cls=scaled_einsum(2.0),
            attn_weights_value_einsum_cls=scaled_einsum(3.0),
        )
        return layer.init_with_output(KEY, X, mask=MASK, sow_weights=True, mutable=True)

    ours = jax.jit(lambda: run(rx.linen.attention_fn()))()
    assert set(ours[1]) == {"params", "intermediates"}
    assert_close(ours, jax.jit(lambda: run(nn.dot_product_attention))())


def test_sparse_attention_without_batch_axes():
    result = jax.jit(rx.nnx.attention_fn(method="sparsemax", temperature=0.5).__call__)(
        *(x[0] for x in QKV)
    )
    assert_close(result, np.einsum("hqk,khd->qhd", oracles.sparsemax(2 * SCORES[0]), QKV[2][0]))


def test_hard_attention_reads_one_value_exactly():
    with jax.default_matmul_precision("default"):
        result = jax.jit(rx.nnx.attention_fn(hard=True).__call__)(*QKV, mask=MASK)
    best = np.where(MASK, SCORES, -np.inf).argmax(axis=-1).swapaxes(1, 2)
    np.testing.assert_array_equal(result, np.take_along_axis(QKV[2], best[..., None], axis=1))


@pytest.mark.parametrize("junk", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("queries", [2, 600_000], ids=["whole", "chunked"])
def test_hard_attention_reads_only_the_value_that_it_chose(queries, junk):
    query = np.resize(np.float32([1, -1]), (queries, 1, 1))
    key, value = np.float32([[[9]], [[0]]]), np.float32([[[5, 6]], [[junk, 7]]])
    attend = rx.nnx.attention_fn(hard=True)
    result, pullback = jax.vjp(lambda query: attend(query, key, value), query)
    np.testing.assert_array_equal(result[-2:], value)
    assert np.isnan(pullback(jnp.ones_like(result))[0]).all()


def test_a_dropout_rate_of_1_is_unused_in_evaluation(api):
    keywords = {"dropout_rate": 1.0, "deterministic": True}
    inputs = QKV[0], QKV[1], QKV[1]  # NNX's own takes values only as wide as the keys.
    theirs = {"nnx": nnx, "linen": nn}[api].dot_product_attention(*inputs, mask=MASK)
    assert_close(getattr(rx, api).attention_fn()(*inputs, **keywords, mask=MASK), theirs)


def test_nnx_takes_flaxs_promote_dtype():
    def doubled(arrays, *, dtype):
        return [2 * jnp.asarray(x, jnp.float16) for x in arrays]

    result = rx.nnx.attention_fn()(*QKV, promote_dtype=doubled)
    assert result.dtype == jnp.float16
    assert_close(result, oracles.attention(*doubled(QKV, dtype=None), alpha=1)[0], 1e-3)


@pytest.mark.parametrize("options", [{}, {"hard": True}, {"method": "entmax15"}], ids=str)
def test_exports_with_a_symbolic_length(options):
    attend = jax.jit(functools.partial(rx.nnx.attention_fn(**options), is_causal=True))
    types = jax.export.symbolic_args_specs(QKV, ("b, q, _, _", "b, k, _, _", "b, k, _, _"))
    assert_close(jax.export.export(attend)(*types).call(*QKV), attend(*QKV))


@pytest.mark.parametrize("masking", ["mask", "bias"])
def test_padding_may_hold_nan(masking):
    mask = np.asarray(nn.make_attention_mask(KEPT, KEPT))
    keywords = {masking: mask if masking == "mask" else np.where(mask, 0, -np.inf)}
    attend = functools.partial(rx.nnx.attention_fn(), **keywords)
    run = jax.jit(lambda x: with_gradients(attend, x, x, x))
    x, kept = X.reshape(2, 5, 2, 4), KEPT[..., None, None] == 1
    result = run(np.where(kept, x, np.nan))
    assert_close(result, run(x))
    assert not any(np.asarray(leaf)[KEPT == 0].any() for leaf in jax.tree.leaves(result))


def test_a_nan_value_reaches_only_the_queries_that_see_it():
    x = X.reshape(2, 5, 2, 4)
    value = x.copy()
    value[:, 3] = np.nan
    attend = jax.jit(functools.partial(rx.nnx.attention_fn(), x, x, is_causal=True))
    assert_close(attend(value)[:, :3], attend(x)[:, :3])
    assert np.isnan(attend(value)[:, 3:]).all()


def test_causal_and_padded_attention_need_no_mask(api):
    limits = {"is_causal": True, "key_value_seq_lengths": np.array([2, 4])}
    attend = functools.partial(getattr(rx, api).attention_fn(method="entmax15"), **limits)
    expected, _ = oracles.attention(*QKV, seen=oracles.seen_keys(3, 5, **limits))
    assert_close(jax.jit(attend)(*QKV), expected)


def test_windows_and_query_lengths_are_those_of_jax(api, full_precision):
    limits = {"local_window_size": (1, 0), "query_seq_lengths": np.int32([2, 3])}
    ours, theirs = (
        with_gradients(functools.partial(f, **limits), QKV[0], QKV[1], QKV[1])
        for f in (getattr(rx, api).attention_fn(), jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("fill", [np.int32(-10_000), np.float32(-1e9), np.float32(-np.inf)])
def test_an_additive_mask_is_refused_or_gives_nan(api, fill):
    attend, mask = getattr(rx, api).attention_fn(), np.where(MASK, 0, fill)
    with pytest.raises(ValueError, match=r"negative entries\. If the mask is additive"):
        attend(*QKV, mask=mask)
    assert np.isnan(jax.jit(lambda mask: attend(*QKV, mask=mask))(mask)).all()


@pytest.mark.parametrize("limit", [{"is_causal": True}, {"local_window_size": 2}], ids=str)
def test_decoding_refuses_what_needs_the_querys_position(limit):
    attend = functools.partial(rx.linen.attention_fn(), **limit)
    layer = nn.MultiHeadAttention(2, attention_fn=attend, decode=True)
    variables = jax.eval_shape(layer.init, KEY, X)
    with pytest.raises(ValueError, match=r"at position 0.*decode=True"):
        jax.eval_shape(functools.partial(layer.apply, mutable="cache"), variables, X[:, :1])


def test_hard_attention_reads_the_value_of_its_own_group():
    query, value = normal(5, 2, 3, 4, 4), QKV[2].copy()
    value[:, :, 1, 0] = np.inf
    key, repeated = (np.repeat(x, 2, axis=2) for x in (QKV[1], value))
    best = np.einsum("bqhd,bkhd->bqhk", query, key).argmax(axis=-1)
    result = rx.nnx.attention_fn(hard=True)(query, QKV[1], value)
    np.testing.assert_array_equal(result, np.take_along_axis(repeated, best[..., None], axis=1))


@pytest.mark.parametrize("broadcast", [True, False])
def test_long_inputs_drop_the_weights_that_flax_drops(api, broadcast):
    flax_attention = {"nnx": nnx, "linen": nn}[api].dot_product_attention
    dropout = {"dropout_rng": KEY, "dropout_rate": 0.4, "broadcast_dropout": broadcast}
    inputs = [normal(seed, 1, 801, 2, 4) for seed in range(3)]
    ours, theirs = (
        with_gradients(functools.partial(f, **dropout), *inputs)
        for f in (getattr(rx, api).attention_fn(), flax_attention)
    )
    assert_close(ours, theirs, 1e-4)


def test_long_hard_attention_is_the_same_with_its_weights_sown():
    x = normal(0, 1, 801, 8)

    layer = nn.MultiHeadAttention(2, attention_fn=rx.linen.attention_fn(hard=True))
    variables = layer.init(KEY, x[:, :1])

    def run(x, sow_weights):
        return layer.apply(variables, x, sow_weights=sow_weights, mutable="intermediates")[0]

    chunked, whole = (
        with_gradients(functools.partial(run, sow_weights=s), x) for s in (False, True)
    )
    assert_close(chunked, whole, 1e-4)


@pytest.mark.optimised
def test_a_long_input_forms_no_matrix_of_scores(api):
    attend = functools.partial(getattr(rx, api).attention_fn(method="sparsemax"), is_causal=True)
    x = jax.ShapeDtypeStruct((1, 8192, 4, 16), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        assert temporary_bytes(jax.grad(lambda x: attend(x, x, x).var()), x) < 128 * 2**20


def test_dtype_and_empty_batch(strict):
    attend = jax.jit(functools.partial(rx.nnx.attention_fn(), dtype=jnp.bfloat16))
    result = attend(*QKV, normal(4, 5), MASK)
    assert result.dtype == jnp.bfloat16
    weights = oracles.softmax(np.where(MASK, SCORES + normal(4, 5), -np.inf))
    assert_close(result, np.einsum("bhqk,bkhd->bqhd", weights, QKV[2]), 0.02)
    assert attend(*(x[:0] for x in QKV)).shape == (0, 3, 2, 3)


def test_one_learned_alpha_per_head(api):
    options = {"method": rx.Entmax(np.full((2, 1, 1), 1.5)), "learn_alpha": True}
    if api == "nnx":
        layer = nnx_layer(rx.nnx.attention_fn(**options))
        gradients = nnx.to_pure_dict(nnx.jit(nnx.grad(lambda layer: layer(X).var()))(layer))
    else:
        layer = nn.MultiHeadAttention(2, attention_fn=rx.linen.attention_fn(**options))
        slope = jax.grad(lambda variables: layer.apply(variables, X).var())
        gradients = jax.jit(lambda: slope(layer.init(KEY, X)))()["params"]
    assert gradients["attention_fn"]["raw_alpha"].shape == (2, 1, 1)
    assert np.all(np.abs(gradients["attention_fn"]["raw_alpha"]) > 0)


def test_nnx_noise_follows_the_mode():
    layer = nnx_layer(rx.nnx.attention_fn(method="gumbel_softmax", rngs=nnx.Rngs(1)))
    run = nnx.jit(lambda layer: layer(X))
    assert not np.allclose(run(layer), run(layer))
    layer.eval()
    assert_close(run(layer), run(nnx_layer(nnx.dot_product_attention)))


def test_nnx_temperature_can_be_assigned_inside_a_step():
    @nnx.jit
    def run(attend, step):
        attend.temperature = optax.linear_schedule(2.0, 0.5, 10)(step)
        return attend(*QKV)

    attend = rx.nnx.attention_fn(temperature=jnp.ones(()))
    for step, temperature in (0, 2.0), (10, 0.5):
        weights = oracles.softmax(SCORES / temperature)
        assert_close(run(attend, step), np.einsum("bhqk,bkhd->bqhd", weights, QKV[2]))


@pytest.mark.parametrize(
    ("own", "flaxs", "dropout_rate", "noisy"),
    [
        (False, True, 0.0, True),  # Without dropout, Flax passes True in either mode.
        (None, False, 0.1, True),
        (None, True, 0.1, False),
        (False, True, 0.1, False),
        (True, False, 0.1, False),
    ],
)
def test_linen_noise_follows_the_mode(own, flaxs, dropout_rate, noisy):
    module = rx.linen.attention_fn(method="gumbel_softmax", deterministic=own)
    keywords = {"deterministic": flaxs, "dropout_rate": dropout_rate, "dropout_rng": KEY}
    first, second = (
        module.apply({}, *QKV, **keywords, rngs={"sample": jax.random.key(seed)}) for seed in (0, 1)
    )
    assert np.allclose(first, second) != noisy


@pytest.mark.parametrize(
    ("options", "keywords", "message"),
    [
        ({"temperature": optax.constant_schedule(1.0)}, {}, "cannot be a schedule"),
        ({"method": "categorical"}, {}, "Build it with deterministic=False"),
        ({}, {"mask": KEPT}, r"mask\[:, None, None, :\]"),
        ({}, {"bias": KEPT}, "bias of shape"),
        ({}, {"dropout_rate": 0.1}, "Pass dropout_rng"),
        ({}, {"dropout_rate": 1.0}, "below 1"),
        ({}, {"value": QKV[0]}, "kv_heads divides heads"),
    ],
)
def test_errors(options, keywords, message):
    keywords = {**dict(zip(["query", "key", "value"], QKV, strict=True)), **keywords}
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: rx.linen.attention_fn(**options).apply({}, **keywords))

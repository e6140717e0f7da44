"""The quantiser and the router: their results, and how both treat padded batches."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import vq_autoencoder
from checking import assert_close, assert_follows
from flax_modules import layers
from flax_modules.layers import FEATURES, SAMPLES, apply, build, with_gradients
from oracles import normal

KEY = jax.random.key(0)
TOKENS = normal(0, 6, FEATURES)
CODEBOOK = SAMPLES["VectorQuantizer"].weights["codebook"]
KERNEL = SAMPLES["TopKRouter"].weights["kernel"]


def layer(name, **options):
    """A function of (weights, inputs). The mathematics is shared, so one API stands for both."""
    sample = SAMPLES[name]
    module = build("linen", name, **{**sample.options, "deterministic": False, **options})
    (weight,) = sample.weights
    return lambda w, x, **keywords: apply(module, {weight: w}, x, key=KEY, **keywords)


quantizer = functools.partial(layer, "VectorQuantizer")
router = functools.partial(layer, "TopKRouter")


def assert_same_with_gradients(f, reference, weights):
    assert_close(
        with_gradients(f, weights, TOKENS), with_gradients(reference, weights, TOKENS), 1e-4
    )


def test_soft_quantiser_still_reports_hard_codes():
    options = {"method": "sparsemax", "hard": False, "temperature": 3.0}
    reference = functools.partial(layers.quantize, **options)
    assert_same_with_gradients(quantizer(**options), reference, CODEBOOK)


def test_copied_gradient():
    run = quantizer(copy_gradient=True, commitment_weight=2.0)
    codes = np.square(TOKENS[:, None] - CODEBOOK).sum(axis=-1).argmin(axis=-1)
    cotangent, gap = normal(3, *TOKENS.shape), TOKENS - CODEBOOK[codes]

    def total(codebook, x):
        output = run(codebook, x)
        return jnp.sum(output.quantized * cotangent) + output.loss, output

    gradients, output = jax.jit(jax.grad(total, (0, 1), has_aux=True))(CODEBOOK, TOKENS)
    np.testing.assert_array_equal(output.quantized, CODEBOOK[codes])
    assert_close(output.loss, 3 * np.mean(gap**2))
    pull = 2 * gap / gap.size
    assert_close(gradients, (-np.eye(5)[codes].T @ pull, cotangent + 2 * pull))


def test_sampled_codes_follow_the_distances_and_name_the_vectors():
    codebook, x = CODEBOOK / 2, np.zeros((4000, FEATURES), np.float32)
    hard, soft = (
        jax.jit(quantizer(method="gumbel_softmax", hard=hard))(codebook, x)
        for hard in (True, False)
    )
    np.testing.assert_array_equal(hard.quantized, codebook[hard.codes])
    np.testing.assert_array_equal(soft.codes, hard.codes)
    assert_close(hard.loss, 1.25 * np.square(codebook).mean(axis=-1).min())
    assert_follows(np.bincount(hard.codes), oracles.softmax(-np.square(codebook).sum(axis=-1)))


@pytest.mark.parametrize("variant", ["softmax", "copy_gradient"])
def test_quantiser_quality_on_the_digits(variant):
    _, curve = vq_autoencoder.run(variant)
    assert curve[-1][1] <= 0.38


@pytest.mark.parametrize("options", [{}, {"method": "sparsemax", "hard": False}])
def test_k_hot_gate(options):
    reference = functools.partial(layers.route, k=2, gate="k_hot", **options)
    assert_same_with_gradients(router(gate="k_hot", **options), reference, KERNEL)


def test_a_single_gate_is_one_and_has_a_gradient():
    reference = functools.partial(layers.route, k=1, gate="k_hot")
    assert_same_with_gradients(router(k=1), reference, KERNEL)


def test_top_k_gate_uses_the_methods_map():
    output = jax.jit(router(k=3, method="sparsemax", temperature=2.0))(KERNEL, TOKENS)
    top = -np.sort(-TOKENS @ KERNEL, axis=-1)[:, :3]
    assert_close(output.gates, oracles.sparsemax(top / 2))


@pytest.mark.parametrize(
    ("gate", "method"), [("top_k", "categorical"), ("k_hot", "gumbel_softmax")]
)
def test_experts_are_sampled_without_replacement(gate, method):
    x = np.tile(TOKENS[0], (4000, 1))
    output = jax.jit(router(gate=gate, method=method))(KERNEL, x)
    logits, (first, second) = TOKENS[0] @ KERNEL, np.asarray(output.indices).T
    p = oracles.softmax(logits)
    pairs = p[:, None] * p * (1 - np.eye(5)) / (1 - p[:, None])
    assert_follows(np.bincount(5 * first + second, minlength=25), pairs.ravel())
    assert_close(output.weights != 0, np.eye(5)[first] + np.eye(5)[second])
    gates = oracles.softmax(logits[output.indices]) if gate == "top_k" else np.ones((4000, 2))
    assert_close(output.gates, gates)


def test_balancing_loss_runs_from_one_to_the_number_of_experts():
    run, kernel = jax.jit(router(num_experts=4, k=1)), 100 * np.eye(4, dtype=np.float32)
    assert_close(run(kernel, np.eye(4)).loss, 1)
    assert_close(run(kernel, np.eye(4)[[0, 0, 0, 0]]).loss, 4)


VARIANTS = {
    "relaxed": (quantizer(), CODEBOOK),
    "copied": (quantizer(copy_gradient=True), CODEBOOK),
    "top_k": (router(), KERNEL),
    "k_hot": (router(gate="k_hot"), KERNEL),
}
EACH_MODULE = ["relaxed", "top_k"]


def fill_for(x):
    return -1 if jnp.issubdtype(x.dtype, jnp.integer) else 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_changes_nothing(variant):
    run, weights = VARIANTS[variant]

    @jax.jit
    def results(x, mask):
        def total(weights, x):
            output = run(weights, x, mask=mask)
            return sum(jnp.sum(jnp.sin(1.0 + leaf)) for leaf in jax.tree.leaves(output)), output

        return jax.grad(total, (0, 1), has_aux=True)(weights, x)

    mask = np.array([[1, 1, 0, 1], [0, 1, 1, 1]])
    padded = np.full((2, 4, FEATURES), np.nan, np.float32)
    padded[mask == 1] = TOKENS
    (d_weights, d_x), output = results(padded, mask)
    (want_weights, want_x), want = results(TOKENS, None)
    assert_close((d_weights, d_x[mask == 1]), (want_weights, want_x))
    assert not d_x[mask == 0].any()
    for got, expected in zip(jax.tree.leaves(output), jax.tree.leaves(want), strict=True):
        assert_close(np.asarray(got)[mask == 1] if got.ndim else got, expected)
        assert not got.ndim or np.all(np.asarray(got)[mask == 0] == fill_for(got))

    gradients, output = results(padded, 0 * mask)
    assert all(np.all(x == fill_for(x)) for x in jax.tree.leaves((gradients, output)))

    # Unmasked, the NaN shows: in its own results and in the loss, and in no other token's.
    _, output = results(padded, 1 + 0 * mask)
    assert np.isnan(output.loss)
    for got, expected in zip(jax.tree.leaves(output), jax.tree.leaves(want), strict=True):
        if got.ndim:
            got = np.asarray(got)
            assert_close(got[mask == 1], expected)
            np.testing.assert_array_equal(got[mask == 0], fill_for(got) or np.nan)


@pytest.mark.parametrize("variant", EACH_MODULE)
def test_an_empty_batch_and_a_single_vector(variant):
    run, weights = VARIANTS[variant]
    empty, single, batch = jax.jit(
        lambda x: (run(weights, x[:0]), run(weights, x[0], mask=True), run(weights, x[:1]))
    )(TOKENS)
    assert all(x.shape[:1] == (0,) or x == 0 for x in jax.tree.leaves(empty))
    assert_close(single, jax.tree.map(lambda x: x[0] if x.ndim else x, batch))


@pytest.mark.parametrize("variant", EACH_MODULE)
def test_bfloat16_is_rounded_once(variant, strict):
    run, weights = VARIANTS[variant]
    narrow = jnp.asarray(normal(1, 1000, FEATURES), jnp.bfloat16)
    outputs = jax.jit(run)(weights, narrow), jax.jit(run)(weights, narrow.astype(jnp.float32))
    for got, wide in zip(*map(jax.tree.leaves, outputs), strict=True):
        assert got.dtype == (jnp.bfloat16 if got.ndim and wide.dtype == jnp.float32 else wide.dtype)
        assert_close(got, wide, 2**-8 if got.dtype == jnp.bfloat16 else 1e-5)


@pytest.mark.parametrize(
    ("name", "weight"), [("VectorQuantizer", "codebook"), ("TopKRouter", "kernel")]
)
def test_initialiser_dtype_and_mask_reach_the_module(api, name, weight):
    options = {f"{weight}_init": jax.nn.initializers.ones, "param_dtype": jnp.bfloat16}
    module = build(api, name, **SAMPLES[name].options, **options)
    params = jax.jit(lambda: layers.initial_params(module, TOKENS))()
    assert params[weight].dtype == jnp.bfloat16
    assert_close(params[weight], np.ones_like(SAMPLES[name].weights[weight]))
    with pytest.raises(ValueError, match="one flag per vector"):
        apply(module, params, np.ones((3, 3, FEATURES)), mask=np.ones(3, bool))
    with pytest.raises(TypeError, match=r"mask=\(mask != 0\)"):
        apply(module, params, TOKENS, mask=np.ones(6))


@pytest.mark.parametrize("name", ["VectorQuantizer", "TopKRouter"])
@pytest.mark.parametrize("shape", [(), (6, 3)])
def test_inputs_of_the_wrong_width(name, shape):
    with pytest.raises(ValueError, match="must have 4 features"):
        build("nnx", name, **SAMPLES[name].options)(np.ones(shape))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("VectorQuantizer", {"num_codes": 0}, "num_codes must be at least 1"),
        ("VectorQuantizer", {"commitment_weight": -1}, "commitment_weight must be"),
        ("VectorQuantizer", {"copy_gradient": True, "hard": False}, "bypasses the relaxation"),
        ("VectorQuantizer", {"copy_gradient": True, "learn_temperature": True}, "bypasses"),
        ("TopKRouter", {"k": 6}, "k=6 exceeds num_experts=5"),
        ("TopKRouter", {"gate": "khot"}, "gate must be"),
        ("TopKRouter", {"hard": False}, "Pass gate='k_hot'"),
    ],
)
def test_bad_arguments(api, name, options, message):
    with pytest.raises(ValueError, match=message):
        build(api, name, **{**SAMPLES[name].options, **options})


each_layer = pytest.mark.parametrize(
    ("name", "weights"),
    [("VectorQuantizer", CODEBOOK), ("TopKRouter", KERNEL)],
    ids=["vq", "router"],
)


@each_layer
def test_a_mask_with_negative_entries_is_refused(name, weights):
    with pytest.raises(ValueError, match=r"mask must be a boolean or 0/1.*negative entries"):
        layer(name)(weights, TOKENS[:3], mask=np.array([0, 0, -1]))


@each_layer
def test_exports_with_a_symbolic_batch(name, weights):
    run = jax.jit(lambda x, mask: jax.tree.leaves(layer(name)(weights, x, mask=mask)))
    inputs = TOKENS, np.arange(6) > 1
    types = jax.export.symbolic_args_specs(inputs, ("b, _", "b"))
    assert_close(jax.export.export(run)(*types).call(*inputs), run(*inputs))


@pytest.mark.parametrize("gate", ["top_k", "k_hot"])
@pytest.mark.parametrize("size", [np.inf, 3e38])
def test_a_token_that_overflows_has_nan_gates_and_not_too_few_experts(size, gate):
    kernel = np.float32([[2, -2, -2], [1, 1, 1]])
    output = layer("TopKRouter", num_experts=3, k=2, gate=gate)(
        kernel, np.float32([[size, 0], [1, 0]])
    )
    np.testing.assert_array_equal(output.indices, [[-1, -1], [0, 1]])
    assert np.isnan(output.gates[0]).all() and np.isfinite(output.gates[1]).all()

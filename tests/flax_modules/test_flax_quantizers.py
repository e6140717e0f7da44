"""The rotation trick, the residual and scalar quantisers, decoding, and `dtype`."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from flax import nnx
from flax_modules.layers import apply, build, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import normal

import jax_relax as rx
from jax_relax._layers.quantizers.codes import perplexity

TOKENS, COTANGENT = normal(0, 8, 4), normal(1, 8, 4)
CODEBOOKS = normal(2, 3, 5, 4) * np.float32([1, 0.5, 0.25])[:, None, None]
SIZES = {
    "VectorQuantizer": {"num_codes": 5, "features": 4},
    "ResidualQuantizer": {"num_quantizers": 3, "num_codes": 5, "features": 4},
    "TopKRouter": {"num_experts": 5, "k": 2},
}


def residual(**options):
    return rx.linen.ResidualQuantizer(**SIZES["ResidualQuantizer"], **options)


def output_and_pullback(layer, codebook, x, **keywords):
    def run(x):
        output = apply(layer, {"codebook": codebook}, x, **keywords)
        return output.quantized, output

    _, pullback, output = jax.vjp(run, x, has_aux=True)
    return output, pullback(COTANGENT.astype(output.quantized.dtype))[0]


def scaled_rotation(x, e):
    """Turns the plane of the two vectors by the angle between them."""
    x, e = np.float64(x), np.float64(e)
    u = x / np.linalg.norm(x)
    v = (e - (e @ u) * u) / np.linalg.norm(e - (e @ u) * u)
    angle, plane = np.arctan2(e @ v, e @ u), np.outer(u, u) + np.outer(v, v)
    turn = np.sin(angle) * (np.outer(v, u) - np.outer(u, v)) + (np.cos(angle) - 1) * plane
    return (np.eye(len(x)) + turn) * np.linalg.norm(e) / np.linalg.norm(x)


@pytest.mark.quick
def test_rotation_trick(strict):
    layer, x = rx.linen.VectorQuantizer(1, 4, rotation_trick=True), TOKENS.copy()
    code = CODEBOOKS[0, 0]
    x[0], x[1], x[2], x[3] = np.nan, 0, 2 * code, -0.3 * code
    run = jax.jit(functools.partial(output_and_pullback, layer, mask=np.arange(8) > 0))
    output, gradient = jax.device_get(run(code[None], x))
    np.testing.assert_array_equal(output.quantized[1:], np.tile(code, (7, 1)))
    reflection = np.eye(4) - 2 * np.outer(code, code) / (code @ code)
    jacobians = [0 * np.eye(4), np.eye(4), np.eye(4) / 2, reflection / 0.3]
    jacobians += [scaled_rotation(row, code) for row in x[4:]]
    assert_close(gradient, np.einsum("ti,tij->tj", COTANGENT, jacobians))
    assert not run(0 * code[None], x)[1][2:].any()


def dense_stages(codebooks, x):
    """The residual quantiser under softmax, from a table of distances for each stage."""
    fixed, total, codes, loss, used = jax.lax.stop_gradient, 0, [], 0, []
    for codebook in codebooks:
        scores = -jnp.square((x - total)[:, None] - codebook).sum(axis=-1)
        codes.append(scores.argmax(axis=-1))
        left, chosen, soft = x - fixed(total), codebook[codes[-1]], jax.nn.softmax(scores)
        loss += jnp.mean((fixed(left) - chosen) ** 2 + 0.25 * (left - fixed(chosen)) ** 2)
        total += chosen + (soft - fixed(soft)) @ codebook
        shares = jnp.bincount(codes[-1], length=5) / len(x)
        used.append(1 / jnp.prod(shares**shares))
    return rx.nnx.QuantizerOutput(
        quantized=total, codes=jnp.stack(codes, -1), loss=loss, perplexity=jnp.stack(used)
    )


def test_residual_quantiser_is_relaxed_through_every_stage():
    layer = build("nnx", "ResidualQuantizer", **SIZES["ResidualQuantizer"], temperature=1.0)
    assert_close(
        with_gradients(lambda c, x: apply(layer, {"codebook": c}, x), CODEBOOKS, TOKENS),
        with_gradients(dense_stages, CODEBOOKS, TOKENS),
        1e-4,
    )


@pytest.mark.parametrize("rule", ["copy_gradient", "rotation_trick"])
def test_residual_quantiser_applies_its_rule_once_and_decodes_exactly(rule):
    layer, x = residual(**{rule: True}), TOKENS.copy()
    x[0] = np.nan
    run = jax.jit(functools.partial(output_and_pullback, layer, mask=np.arange(8) > 0))
    output, gradient = jax.device_get(run(CODEBOOKS, x))
    assert np.all(output.codes[0] == -1) and not output.quantized[0].any() and not gradient[0].any()
    for row, code, g, got in zip(
        x[1:], output.quantized[1:], COTANGENT[1:], gradient[1:], strict=True
    ):
        assert_close(got, g if rule == "copy_gradient" else g @ scaled_rotation(row, code))
    decode = functools.partial(layer.apply, {"params": {"codebook": CODEBOOKS}}, method="decode")
    np.testing.assert_array_equal(decode(output.codes), output.quantized)
    first_stage = np.where([True, False, False], output.codes, -1)
    np.testing.assert_array_equal(decode(first_stage)[1:], CODEBOOKS[0, output.codes[1:, 0]])
    with pytest.raises(ValueError, match="num_quantizers=3 entries on the last axis"):
        decode(output.codes[:, :2])


def test_residual_stages_draw_their_own_noise():
    layer = residual(method="gumbel_softmax", deterministic=False)
    run = jax.jit(lambda x: apply(layer, {"codebook": 0 * CODEBOOKS}, x, key=jax.random.key(0)))
    codes = np.asarray(run(np.zeros((1000, 4), np.float32)).codes)
    assert 0.15 < np.mean(codes[:, 0] == codes[:, 1]) < 0.25


def test_residuals_of_bfloat16_are_not_rounded(strict):
    codebooks = np.float32([[[0.001], [9]], [[1], [0.9985]]])
    layer = rx.linen.ResidualQuantizer(2, 2, 1)
    output = jax.jit(layer.apply)({"params": {"codebook": codebooks}}, jnp.ones(1, jnp.bfloat16))
    assert output.codes.tolist() == [0, 1] and output.quantized.dtype == jnp.bfloat16


def test_each_residual_codebook_starts_with_rows_of_unit_length():
    layer = rx.nnx.ResidualQuantizer(4, 64, 16, rngs=nnx.Rngs(0))
    assert_close(np.square(layer.codebook[...]).sum(axis=-1).mean(axis=-1), np.ones(4), 0.1)


def test_unused_codes_do_not_trip_debug_nans():
    with jax.debug_nans(True):
        assert perplexity(np.int32([2, 0]), np.float32) == 1


def test_decode():
    layer = build("nnx", "VectorQuantizer", **SIZES["VectorQuantizer"])
    codebook = np.asarray(layer.codebook[...])
    np.testing.assert_array_equal(layer.decode([[4, -1]]), [[codebook[4], np.zeros(4)]])
    np.testing.assert_array_equal(layer.decode(np.uint8(3)), codebook[3])
    assert np.isnan(jax.jit(layer.decode)(np.array([5, -2]))).all()
    for codes in 5, np.array([0, -2]):
        with pytest.raises(ValueError, match="codes must be from 0 to 4, or -1"):
            layer.decode(codes)
    with pytest.raises(TypeError, match="codes must be integers"):
        layer.decode(np.zeros(2))


def scalar_reference(x, levels):
    """The digits, and the slope of the result."""
    x, levels = np.float64(x), np.array(levels)
    shift = [np.arctanh(1 / (n - 1)) if n % 2 == 0 and n > 2 else 0 for n in levels]
    bounded = np.tanh(x + shift)
    digits = np.rint((bounded + 1) / 2 * (levels - 1)).astype(int)
    return digits, (1 - bounded**2) * (levels - 1) / 2 / (levels // 2)


@pytest.mark.parametrize(("levels", "dtype"), [((2, 3, 4, 5), "float32"), ((601, 8), "bfloat16")])
def test_scalar_quantiser_has_exact_codes(levels, dtype, strict):
    layer, x = rx.nnx.ScalarQuantizer(list(levels)), normal(3, 500, len(levels)).astype(dtype)

    @jax.jit
    def run(x):
        output = layer(x)
        return output, layer.decode(output.codes), jax.grad(lambda x: layer(x).quantized.sum())(x)

    output, decoded, gradient = jax.device_get(run(x))
    (digits, slopes), middles = scalar_reference(x, levels), np.array(levels) // 2
    np.testing.assert_array_equal(output.codes, np.ravel_multi_index(digits.T, levels, order="F"))
    assert_close(decoded, (digits - middles) / middles, 1e-6)
    np.testing.assert_array_equal(output.quantized, decoded.astype(dtype))
    assert output.quantized.dtype == dtype and output.loss == 0
    assert_close(gradient, slopes, 1e-5 if dtype == "float32" else 2**-8)
    shares = np.unique(output.codes, return_counts=True)[1] / 500
    assert_close(output.perplexity, 1 / np.prod(shares**shares))


def test_scalar_quantiser_reaches_every_code_and_keeps_zero():
    levels = (2, 3, 4, 8)
    axis = [-np.inf, *np.linspace(-1.5, 1.5, 13), np.inf]
    x = np.float32([(0, 0, 0, 0), *itertools.product(axis, repeat=4)])
    output = rx.linen.ScalarQuantizer(np.array(levels)).apply({}, x)
    assert np.unique(output.codes).tolist() == list(range(math.prod(levels)))
    assert not np.asarray(output.quantized)[0].any()


def test_scalar_quantiser_on_a_padded_and_sharded_batch():
    layer, x, mask = rx.nnx.ScalarQuantizer((2, 3, 4, 5)), TOKENS.copy(), np.arange(8) < 4
    x[3, 1], x[4:], x[2] = np.nan, np.nan, x[1]

    @jax.jit
    def run(x, mask):
        gradient = jax.grad(lambda x: layer(x, mask=mask).quantized.sum())(x)
        output = layer(x, mask=mask)
        return output, layer.decode(output.codes), gradient

    with jax.set_mesh(mesh := cpu_mesh(AxisType.Explicit)):
        sharded = jax.device_put((x, mask), NamedSharding(mesh, P("x")))
        output, decoded, gradient = jax.device_get(run(*sharded))
    assert np.all(output.codes[3:] == -1) and np.isnan(output.quantized[3, 1])
    assert not (output.quantized[4:].any() or decoded[3:].any() or gradient[4:].any())
    np.testing.assert_array_equal(decoded[:3], output.quantized[:3])
    assert_close(output.perplexity, 3 / 2 ** (2 / 3))


@pytest.mark.parametrize("name", SIZES)
def test_dtype_and_precision(name):
    layer = build("nnx", name, **SIZES[name], dtype=jnp.bfloat16, precision="high")
    with jax.default_matmul_precision(None):
        output = jax.eval_shape(layer, TOKENS)
        program = jax.make_jaxpr(build("nnx", name, **SIZES[name], precision="high"))(TOKENS)
    assert "Precision.HIGH," in str(program) and "Precision.HIGHEST" not in str(program)
    assert output.loss.dtype == jnp.float32
    if name == "TopKRouter":
        assert output.gates.dtype == output.weights.dtype == jnp.bfloat16
    else:
        decoded = jax.eval_shape(layer.decode, output.codes)
        assert output.quantized.dtype == decoded.dtype == jnp.bfloat16
    with pytest.raises(TypeError, match="dtype must be None or a float"):
        build("linen", name, **SIZES[name], dtype=jnp.int32)
    with pytest.raises(ValueError, match="precision must be"):
        build("linen", name, **SIZES[name], precision="exact")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_quantizers": 0}, "num_quantizers must be at least 1"),
        ({"rotation_trick": True, "copy_gradient": True}, "Pass only one"),
        ({"rotation_trick": True, "hard": False}, "rotation_trick=True bypasses the relaxation"),
    ],
)
def test_bad_arguments(api, options, message):
    with pytest.raises(ValueError, match=message):
        build(api, "ResidualQuantizer", **{**SIZES["ResidualQuantizer"], **options})


@pytest.mark.parametrize(
    ("levels", "error", "message"),
    [
        (8, ValueError, "one integer for each feature"),
        ((), ValueError, "one integer for each feature"),
        ((3, 1), ValueError, "at least 2"),
        ((3, 2.5), TypeError, "each of levels must be a Python int"),
        ((2,) * 31, ValueError, "too many for int32"),
    ],
)
def test_bad_levels(api, levels, error, message):
    with pytest.raises(error, match=message):
        getattr(rx, api).ScalarQuantizer(levels)

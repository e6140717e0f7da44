"""Rounding and `quantize`, against NumPy and the learned-step formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows
from jax import lax

import jax_relax as rx

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ["round", "floor", "ceil"])
def test_rounding_is_exact_with_the_identity_as_its_gradient(name, dtype):
    x = np.array([-np.inf, -2.5, -0.3, 0.5, 1.5, 127.5, 255, 1e30, np.inf, np.nan], dtype)
    result, pullback = jax.vjp(getattr(rx, name), x)
    assert result.dtype == dtype
    np.testing.assert_array_equal(np.float64(result), getattr(np, name)(np.float64(x)))
    assert_close(pullback(jnp.ones_like(x))[0], np.ones(10), 0)


def test_integers_are_round_already():
    assert rx.round(np.int32(2**24 + 1)).item() == 2**24 + 1


@pytest.mark.parametrize("decimals", [-1, 2])
def test_decimals_are_those_of_jnp(decimals):
    x = np.float32([-15, 0.125, 3.14159, 25, np.inf])
    result, pullback = jax.vjp(lambda x: rx.round(x, decimals), x)
    assert_close((result, *pullback(jnp.ones(5))), (jnp.round(x, decimals), np.ones(5)), 0)


def test_bad_decimals_are_named():
    with pytest.raises(TypeError, match="decimals must be a Python int"):
        rx.round(1.5, 0.5)
    with pytest.raises(ValueError, match="decimals=-1 needs floats"):
        rx.round(15, -1)


def test_second_derivatives_of_rounding_see_the_identity():
    assert_close(jax.hessian(lambda x: rx.round(x) ** 3)(1.7), 12)


@pytest.mark.optimised
def test_quantize_has_the_learned_step_gradient_per_channel():
    step = np.float32([0.25, 0.1, 3])
    halves = np.arange(-12, 12, dtype="f4")[:, None] / 2 * step
    x = np.concatenate([oracles.normal(0, 2000, 3), halves, np.float32([[np.inf, -np.inf, 3e38]])])
    cotangent = oracles.normal(1, *x.shape)
    result, pullback = jax.vjp(lambda x, step: rx.quantize(x, step, -4, 3), x, step)
    ratio = x / step
    levels, inside = np.round(np.clip(ratio, -4, 3)), (ratio >= -4) & (ratio <= 3)
    np.testing.assert_array_equal(result, step * levels)
    by_step = np.float64(levels - np.where(inside, ratio, 0)) * cotangent
    assert_close(pullback(cotangent), (inside * cotangent, by_step.sum(axis=0)), 1e-4)


def test_an_entry_on_an_outer_level_keeps_its_gradient():
    slopes = jax.grad(lambda x: rx.quantize(x, 1, -1, 1).sum())(np.float32([-1.01, -1, 0, 1, 1.01]))
    assert_close(slopes, [0, 1, 1, 1, 0], 0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_an_absmax_step_passes_every_gradient_and_takes_a_channel_of_zeros(dtype, wrap):
    def quantized(x, fixed):
        step = jnp.abs(x).max(axis=0) / 127
        return rx.quantize(x, lax.stop_gradient(step) if fixed else step, -127, 127)

    x = oracles.normal(0, 4, 300).astype(dtype)
    x[:, 200:] /= 1000  # In float16, their steps are subnormal.
    x[:, 0], x[:, 1] = 0, 2 * jnp.finfo(dtype).tiny / 1024
    result, pullback = jax.vjp(wrap(lambda x: quantized(x, True)), x)
    assert not np.any(result[:, :2])
    assert_close(pullback(jnp.ones_like(x))[0], np.ones(x.shape), 0)
    assert np.isfinite(np.float32(jax.grad(wrap(lambda x: quantized(x, False).sum()))(x))).all()


@pytest.mark.quick
def test_quantize_has_the_idioms_hessian_for_every_argument():
    def idiom(x, step, low, high):
        clipped = jnp.clip(x / step, low, high)
        return step * (clipped + lax.stop_gradient(jnp.round(clipped) - clipped))

    def hessian(function):
        second = jax.hessian(lambda *args: jnp.sin(function(*args)).sum(), (0, 1, 2, 3))
        return jax.jit(second)(np.float32([-3, -0.4, 0.9, 5]), 0.7, -2.0, 3.0)

    assert_close(hessian(rx.quantize), hessian(idiom))


def test_bfloat16_levels_are_found_in_float32():
    x, step = oracles.normal(0, 500).astype(jnp.bfloat16), np.float32(0.013)
    expected = step * np.round(np.float32(x) / step)
    assert_close(rx.quantize(x, step, -512, 511), expected.astype(jnp.bfloat16), 0)


def test_stochastic_rounding_has_no_bias_and_keeps_exact_levels():
    x = jnp.broadcast_to(jnp.bfloat16([-0.4375, 2**-8, 1.5, 2**21, -99]), (50_000, 5))
    levels = 2 * np.float64(rx.quantize(x, 0.5, -3, 2**23, key=KEY))
    for column, lower, share in (0, -1, 0.125), (1, 0, 2**-7):
        counts = [np.sum(levels[:, column] == lower + n) for n in (0, 1)]
        assert sum(counts) == len(x)
        assert_follows(counts, [1 - share, share])
    assert np.all(levels[:, 2:] == [3, 2**22, -3])


def test_the_steps_gradient_goes_by_the_level_that_was_drawn():
    x = np.full(64, 0.3, "f4")
    result, pullback = jax.vjp(lambda step: rx.quantize(x, step, -1, 1, key=KEY), jnp.ones(64))
    assert_close(pullback(jnp.ones(64))[0], result - x)


def test_a_traced_step_or_range_that_is_invalid_gives_nan():
    step, low = np.float32([0, -1, np.inf, 1]), np.float32([0, 0, 0, 2])
    result, pullback = jax.vjp(lambda s: jax.jit(rx.quantize)(np.ones(4), s, low, 1), step)
    assert np.isnan([result, *pullback(jnp.ones(4))]).all()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((0.0, -1, 1), "step must be positive"),
        ((np.ones(2), -1, 1), r"step of shape \(2,\) does not broadcast"),
        ((1.0, 1, -1), "low must be at most high"),
        ((1.0, None, 1), "low must be a real number"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rx.quantize(np.zeros((2, 3)), *args)

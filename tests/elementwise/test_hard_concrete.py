"""`hard_concrete` against its distribution function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, assert_follows, assert_relatively_close
from scipy.special import expit, logit

import jax_relax as rx

KEY = jax.random.key(0)


@pytest.mark.quick
@pytest.mark.parametrize("options", [{}, {"temperature": 1.5, "stretch": (-0.3, 1.05)}], ids=str)
def test_samples_and_their_l0_follow_the_distribution_function(options):
    temperature, (low, high) = (
        options.get("temperature", 2 / 3),
        options.get("stretch", (-0.1, 1.1)),
    )
    below = expit(temperature * logit((np.array([0, 0.4, 1]) - low) / (high - low)) + 0.7)
    gates = np.asarray(rx.hard_concrete(KEY, np.full(50_000, -0.7), **options))
    bins = gates == 0, (gates > 0) & (gates < 0.4), (gates >= 0.4) & (gates < 1), gates == 1
    assert_follows(np.sum(bins, axis=1), np.diff([0, *below, 1]))
    assert_close(rx.hard_concrete_l0(-0.7, **options), 1 - below[0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_certain_gates_are_exact_with_finite_gradients(dtype):
    logits = jnp.broadcast_to(jnp.array([-100, 100, -np.inf, np.inf], dtype), (1000, 4))
    result, pullback = jax.vjp(lambda x, t: rx.hard_concrete(KEY, x, temperature=t), logits, 0.5)
    assert np.all(np.asarray(result) == [0, 1, 0, 1])
    assert not any(np.any(gradient) for gradient in pullback(jnp.ones_like(result)))


def test_the_penalty_still_pulls_on_a_gate_that_is_wide_open():
    z = 30 + 2 / 3 * np.log(11)
    assert_relatively_close(jax.grad(rx.hard_concrete_l0)(30.0), expit(z) * expit(-z), 1e-4)


def test_a_traced_invalid_temperature_gives_nan():
    assert np.isnan(jax.jit(lambda t: rx.hard_concrete_l0(0.0, temperature=t))(-1.0))
    assert np.isnan(jax.jit(lambda t: rx.hard_concrete(KEY, 0.0, temperature=t))(0.0))


@pytest.mark.parametrize("stretch", [(0.1, 1.1), (-0.1, 1), (1.1, -0.1), 0.1, (-1, 2, 3)], ids=str)
def test_a_bad_stretch_is_named(stretch):
    with pytest.raises((ValueError, TypeError), match="stretch must"):
        rx.hard_concrete(KEY, 0.0, stretch=stretch)


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match="must be"):
        rx.hard_concrete(np.zeros(3), KEY)

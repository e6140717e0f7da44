"""A temperature that is annealed to 0 gives the exact choice, with finite gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close
from flax_modules.layers import apply, build, with_gradients

import jax_relax as rx

# A clear winner, a narrow one, and a tie.
LOGITS = np.float32([[0, 2, 1], [0, 1e-7, -1], [3, 3, 1]])
HARD = np.float32([[0, 1, 0], [0, 1, 0], [1, 0, 0]])
SOFT = np.float32([[0, 1, 0], [0, 1, 0], [0.5, 0.5, 0]])
VALUES = np.float32([1, 5, -2])
# Zero, below the smallest float32, just above it, and a rounding error below zero.
ENDS = np.float32([0, 1e-42, 1e-37, -1e-7])


def at_each_end(f, *args):
    """The results of `f(step, *args)`, stacked, after a check of their gradients."""
    run = jax.vmap(lambda step: with_gradients(lambda *args: f(step, *args), *args))
    results, gradients = jax.device_get(jax.jit(run)(ENDS))
    assert all(np.isfinite(np.float32(leaf)).all() for leaf in jax.tree.leaves(gradients))
    return results, gradients


def assert_each(results, expected):
    np.testing.assert_array_equal(np.float32(results), np.stack([expected] * len(ENDS)))


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("name", ["OneHot", "Argmax", "Gather", "Gate"])
def test_a_choice_among_logits(api, name, hard, strict):
    module = build(api, name, temperature=lambda step: step, hard=hard)
    weights, table = HARD if hard else SOFT, (VALUES,) if name == "Gather" else ()
    expected = {
        "OneHot": weights,
        "Argmax": weights @ np.arange(3),
        "Gather": weights @ VALUES,
        "Gate": np.heaviside(LOGITS, 0 if hard else 0.5),
    }
    results, (gradients,) = at_each_end(
        lambda step, x: apply(module, {}, *table, x, step=step).astype(np.float32),
        LOGITS.astype(np.float16),
    )
    assert_each(results, expected[name])
    assert not gradients.any()


@pytest.mark.parametrize("method", ["sparsemax", "entmax15", rx.Entmax(1.3)], ids=str)
def test_the_sparse_maps(method):
    module = rx.linen.OneHot(method=method, hard=False)
    results, _ = at_each_end(lambda value, x: module.apply({}, x, temperature=value), LOGITS)
    assert_close(results, np.stack([SOFT] * len(ENDS)))


def test_a_soft_sample_becomes_the_hard_one():
    def draw(step, x, hard=False):
        module = rx.linen.OneHot(method="gumbel_softmax", hard=hard, temperature=lambda step: step)
        return module.apply({}, x, step=step, deterministic=False, rng=jax.random.key(0))

    assert_each(at_each_end(draw, LOGITS)[0], draw(1.0, LOGITS, hard=True))


@pytest.mark.parametrize("hard", [True, False])
def test_a_quantiser_still_trains_its_codebook(hard):
    module = rx.linen.VectorQuantizer(3, 1, temperature=lambda step: step, hard=hard)
    codebook, inputs = np.float16([[0], [2], [9]]), np.float16([[0.5], [1], [8]])
    results, (by_codebook, by_inputs) = at_each_end(
        lambda step, c, x: apply(module, {"codebook": c}, x, step=step).quantized, codebook, inputs
    )
    assert_each(results, [[0], [0 if hard else 1], [9]])
    assert by_codebook[:, [0, 2]].all() and not by_inputs.any()


@pytest.mark.parametrize("gate", ["top_k", "k_hot", "probability"])
def test_a_router_is_left_with_the_gradient_of_its_loss(gate):
    module = rx.linen.TopKRouter(3, 2, gate=gate, temperature=lambda step: step)

    def route(step, x):
        return apply(module, {"kernel": np.eye(3, dtype=x.dtype)}, x, step=step)

    logits = LOGITS.astype(np.float16)
    routing, (gradients,) = at_each_end(route, logits)
    assert_each(routing.weights, [[0, 1, 1], [1, 1, 0], [1, 1, 0]] if gate == "k_hot" else SOFT)
    _, (expected,) = at_each_end(lambda step, x: route(1.0, x).loss, logits)
    assert expected.any()
    assert_close(gradients, expected, 1e-4)


@pytest.mark.parametrize("hard", [True, False])
def test_attention_still_trains_its_values(hard):
    def attend(temperature, *inputs):
        return rx.linen.attention_fn(temperature=temperature, hard=hard).apply({}, *inputs)

    query, key = np.ones((3, 1, 1), np.float16), np.ones((3, 1, 1), np.float16)
    values, bias = np.float16(VALUES)[:, None, None], np.float16(LOGITS)
    bias[1, 1] = 1e-3
    results, (by_query, by_key, by_values, by_bias) = at_each_end(attend, query, key, values, bias)
    assert_each(results[..., 0, 0], (HARD if hard else SOFT) @ VALUES)
    assert by_values[:, :2].all() and not (by_query.any() or by_key.any() or by_bias.any())


def test_hard_concrete_gates_become_zero_or_one():
    def run(temperature, logits):
        module = rx.linen.HardConcrete(3, temperature=temperature, deterministic=False)
        variables = {"params": {"logits": logits}}
        gates = module.apply(variables, jnp.ones(3), rng=jax.random.key(0))
        return gates, module.apply(variables, method="expected_l0")

    (gates, open_gates), _ = at_each_end(run, LOGITS[0])
    assert np.isin(gates, [0, 1]).all()
    assert_close(open_gates, np.full(len(ENDS), np.sum(1 / (1 + np.exp(-LOGITS[0])))))


@pytest.mark.optimised
@pytest.mark.parametrize(
    "schedule",
    [
        optax.linear_schedule(5.0, 0.0, 1000),
        optax.cosine_decay_schedule(1.0, 1000),
        optax.exponential_decay(1.0, 10, 0.1),
    ],
    ids=["linear", "cosine", "exponential"],
)
def test_every_step_of_a_schedule_is_finite_in_half_precision(schedule):
    module, logits = rx.nnx.OneHot(hard=False, temperature=schedule), LOGITS.astype(np.float16)
    run = jax.vmap(lambda step: with_gradients(lambda x: module(x, step=step), logits))
    weights, (gradients,) = jax.device_get(jax.jit(run)(np.arange(1100)))
    assert np.isfinite(weights).all() and np.isfinite(gradients).all() and gradients[0].all()
    np.testing.assert_array_equal(weights[-1], SOFT)
    with jax.debug_nans(True):
        np.testing.assert_array_equal(module(logits, step=1100), SOFT)


def test_a_schedule_may_fall_to_zero_from_any_height():
    @jax.jit(static_argnums=(0, 1))
    def after_the_end(start, steps, step):
        schedule = optax.linear_schedule(start, 0, steps)
        return rx.nnx.OneHot(hard=False, temperature=schedule)(LOGITS[:1], step=step)

    for start, steps in (3e3, 1000), (1e4, 7), (1e6, 1000):
        np.testing.assert_array_equal(after_the_end(start, steps, 2000), SOFT[:1])


def test_a_temperature_that_is_wrong_stays_wrong():
    module = rx.nnx.OneHot()
    run = jax.jit(jax.vmap(lambda value: module(LOGITS, temperature=value)))
    assert np.isnan(run(np.float32([-0.1, np.nan, np.inf]))).all()
    with pytest.raises(ValueError, match="temperature must be positive"):
        module(LOGITS, temperature=0)

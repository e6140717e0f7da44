"""`relax` on ordinary losses, with their masks, bonuses and penalties."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close
from jax import lax
from jax.nn import log_softmax, one_hot, sigmoid, softmax
from oracles import normal
from transforms.models import quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

S, T, KEY = np.float32([0.3, 1, -0.5]), jnp.float32([1, 5, -2]), jax.random.key(0)
MASKED, STEERED, sg = [0.642, 0, -0.642], [-0.559, 1.2, -0.641], lax.stop_gradient


def best(s):
    return one_hot(s.argmax(), 3)


def gradient(fn, *args, ops="all"):
    return quick_jit(jax.grad(rx.relax(fn, ops=ops)))(*args)


ROWS = {
    "an additive mask": (lambda s: softmax(s - 1e4 * best(s)) @ T, MASKED),
    "a fill by where": (lambda s: softmax(jnp.where(best(s), -500, s)) @ T, MASKED),
    "a fill by set": (lambda s: softmax(s.at[s.argmax()].set(-500)) @ T, MASKED),
    "a fill by products": (
        lambda s: (lambda m: softmax(s * (1 - m) - 1e4 * m) @ T)(best(s)),
        MASKED,
    ),
    "a mask with padding": (
        lambda s: softmax(s - 1e4 * (1 - (1 - best(s)) * sg(s / s))) @ T,
        MASKED,
    ),
    "a mask, and a read by the same index": (
        lambda s: (lambda i: softmax(s - 1e4 * one_hot(i, 3)) @ T + T[i])(s.argmax()),
        np.add(MASKED, STEERED),
    ),
    "a large step": (lambda s: jnp.where(s[0] - S[0] > 0, 5000, 0.0), [1250, 0, 0]),
    "straight-through": (lambda s: (softmax(s) - sg(softmax(s)) + best(s)) @ T, STEERED),
    "in another order": (lambda s: (best(s) - sg(softmax(s)) + softmax(s)) @ T, STEERED),
    "and a read by the same index": (
        lambda s: (lambda i: (one_hot(i, 3) + softmax(s) - sg(softmax(s))) @ T + T[i])(s.argmax()),
        np.multiply(STEERED, 2),
    ),
    "of a rounding": (lambda s: (s - sg(s) + jnp.round(s)) @ T, T),
    "with a slope": (lambda s: (jnp.round(s) + (s - sg(s)) / 2) @ T, T / 2),
    "the minimum": (lambda s: s[s.argmin()], [0, 0, 1]),
    "sorted scores": (lambda s: s[s.argsort()] @ T, [5, -2, 1]),
    "the best log-probability": (lambda s: log_softmax(s)[s.argmax()], best(S) - softmax(S)),
    "after a softmax": (lambda s: T[softmax(s).argmax()], STEERED),
    "after a negated softmax": (lambda s: T[jnp.argmin(-softmax(s))], STEERED),
    "after a mean of softmaxes": (
        lambda s: T[softmax(jnp.stack([s, s])).mean(0).argmax()],
        STEERED,
    ),
    "after a masked softmax": (lambda s: T[(softmax(s) * (T < 5)).argmax()], MASKED),
    "after a filled softmax": (lambda s: T[jnp.where(T < 5, softmax(s), -1).argmax()], MASKED),
    "after a sigmoid": (lambda s: T @ (sigmoid(s) > 0.5), T * sigmoid(S) * sigmoid(-S)),
    "weight decay": (
        lambda s: jnp.where(s.argmax() == 0, 2, 0) + 1e-6 * s @ s,
        [0.411, -0.336, -0.075],
    ),
    "a scaled sign": (lambda s: (jnp.sign(s) * s.std()) @ T, [0.445, 4.396, -3.912]),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", ROWS)
def test_each_gradient(name):
    fn, expected = ROWS[name]
    assert_close(gradient(fn, S), expected, 1e-3)


def test_an_argmax_of_a_thousand_probabilities_has_the_gradient_of_its_logits():
    logits, table = normal(0, 1000), jnp.asarray(normal(1, 1000))
    expected = jax.grad(lambda s: rx.gather(table, s))(logits)
    assert_close(1e3 * gradient(lambda s: table[softmax(s).argmax()], logits), 1e3 * expected, 1e-4)


def test_an_added_log_probability_is_no_policy_gradient():
    def loss(s, bonus):
        index = jax.random.categorical(KEY, s)
        return T[index] + bonus * log_softmax(s)[index]

    expected = gradient(lambda s: T[jax.random.categorical(KEY, s)], S)
    assert np.abs(expected).max() > 0.1
    assert_close(gradient(loss, S, 1e-3), expected, 2e-3)
    assert rx.diagnose(loss, S, 1e-3).partly_blocked == ["s"]


@pytest.mark.parametrize("penalty", [0, 0.1])
def test_a_spiking_neuron_that_resets(penalty):
    def loss(currents, fire):
        def step(voltage, current):
            voltage = 0.9 * voltage + current
            spike = fire(voltage, 1.0)
            return voltage * (1 - spike), (spike, voltage)

        spikes, voltages = lax.scan(step, jnp.zeros(3), currents)[1]
        return jnp.sum(spikes * T) + (penalty and penalty * jnp.sum(voltages**2))

    currents = 0.5 + normal(0, 6, 3)
    expected = quick_jit(jax.grad(lambda x: loss(x, rx.greater)))(currents)
    assert_close(gradient(lambda x: loss(x, jnp.greater), currents), expected)


def test_a_flag_that_occurs_twice_counts_once():
    def share(p, logic):
        a, b = (jax.random.bernoulli(keys[n], q, (20_000,)) for n, q in enumerate((p, 0.5)))
        return logic(a, b).mean()

    keys = jax.random.split(KEY)
    twice = gradient(lambda p: share(p, lambda a, b: a & ~(a & b)), 0.1)
    assert_close(twice, gradient(lambda p: share(p, lambda a, b: a & ~b), 0.1), 1e-4)
    assert_close(twice, 0.5, 0.02)


def test_an_epidemic_with_boolean_state_has_the_slope_of_its_expectation():
    def infected(rate, people=20_000):
        def day(healthy, key):
            falls_ill = healthy & jax.random.bernoulli(key, rate, (people,))
            return healthy & ~falls_ill, None

        return 1 - lax.scan(day, jnp.ones(people, bool), jax.random.split(KEY, 10))[0].mean()

    assert_close(gradient(infected, 0.1), 10 * 0.9**9, 0.02)


def test_an_rnn_that_samples_trains_with_an_entropy_bonus_as_it_does_without():
    rewards, optimizer = jnp.float32([0, 2, -1, 0.5]), optax.adam(0.05)

    def episode(params, key, bonus):
        def step(hidden, key):
            logs = log_softmax(hidden @ params["out"])
            token = jax.random.categorical(key, logs)
            hidden = jnp.tanh(hidden @ params["state"] + params["embed"][token])
            return hidden, (rewards[token], bonus(logs, token))

        reward, entropy = lax.scan(step, jnp.ones(8), jax.random.split(key, 5))[1]
        return -jnp.mean(reward + 0.01 * entropy), reward.mean()

    def final_reward(bonus):
        def loss(params, key):
            keys = jax.random.split(key, 32)
            return tuple(map(jnp.mean, jax.vmap(lambda k: episode(params, k, bonus))(keys)))

        def update(carry, key):
            grads, reward = jax.grad(rx.relax(loss), has_aux=True)(carry[0], key)
            updates, state = optimizer.update(grads, carry[1])
            return (optax.apply_updates(carry[0], updates), state), reward

        shapes = {"out": (8, 4), "state": (8, 8), "embed": (4, 8)}
        params = {name: normal(n, *shapes[name]) / 8 for n, name in enumerate(shapes)}
        start = params, optimizer.init(params)
        return quick_jit(lambda: lax.scan(update, start, jax.random.split(KEY, 60))[1][-1])()

    bonuses = lambda *_: 0.0, lambda logs, i: -logs[i], lambda logs, _: -jnp.exp(logs) @ logs
    assert min(map(final_reward, bonuses)) > 1.9

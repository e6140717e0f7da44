"""`relax` on code from other packages, as it is published."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close

import jax_relax as rx

distrax = pytest.importorskip("distrax")
published = pytest.importorskip("benchmarks.experiments.published")

ALIVE = [
    "distrax.Bernoulli.sample",
    "distrax.Greedy.sample",
    "distrax.MixtureSameFamily.sample",
    "distrax.OneHotCategorical.sample",
    "distrax.Quantized.sample",
    "rlax.categorical_sample",
    "rlax.double_q_learning",
    "rlax.epsilon_greedy",
    "haiku.VectorQuantizer",
    "equinox.nn.Embedding of a top-k",
    "gymnax MetaMaze-misc",
]


@pytest.mark.parametrize("name", ALIVE)
def test_it_comes_alive_with_the_same_values(name):
    if "gymnax" in name:
        pytest.importorskip("gymnax")
    assert published.outcome(published.FUNCTIONS[name]) == ("alive", [])


@pytest.mark.parametrize("name", ["distrax.Multinomial.sample", "optax.hungarian_algorithm"])
def test_or_else_there_is_one_warning(name):
    result, (message,) = published.outcome(published.FUNCTIONS[name])
    assert result == "warned" and "while_loop" in message


@pytest.mark.parametrize(
    "kind", [distrax.Categorical, distrax.OneHotCategorical, distrax.Bernoulli]
)
def test_a_policy_gradient_in_distrax_is_left_alone(kind):
    def loss(logits):
        actions, logs = kind(logits).sample_and_log_prob(seed=published.KEY)
        return jnp.sum(logs.T * jnp.sin(1.0 + actions.reshape(8, -1)[:, 0]))

    assert_close(*(jax.jit(jax.grad(f))(published.X) for f in (rx.relax(loss, ops="all"), loss)))
    assert rx.diagnose(loss, published.X).live == ["logits"]


@pytest.mark.parametrize("name", ["DeepSea-bsuite", "SimpleBandit-bsuite", "GaussianBandit-misc"])
def test_the_reward_of_an_environment_has_the_gradient_of_gather(name):
    env, params = pytest.importorskip("gymnax").make(name)
    state, scores = env.reset(published.KEY, params)[1], oracles.normal(0, env.num_actions)

    def result(action):
        return env.step_env(published.KEY, state, action, params)[2].sum()

    gradient = jax.jit(jax.grad(rx.relax(lambda s: result(s.argmax()), ops="all")))(scores)
    results = jax.jit(jax.vmap(result))(jnp.arange(env.num_actions))
    assert np.any(gradient)
    assert_close(gradient, oracles.pullback(oracles.softmax(scores), results))

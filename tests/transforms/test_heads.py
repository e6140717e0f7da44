"""A sample has a policy gradient only from its own log-probability, and not another head's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import log_sigmoid, log_softmax, sigmoid, softmax
from oracles import normal

import jax_relax as rx

KEY, REWARDS, X, sg = jax.random.key(0), jnp.arange(4.0), normal(0, 4), lax.stop_gradient
PARAMS = {
    name: normal(n, 4, 4) / 2 for n, name in enumerate(["trunk", "head", "other", "extra"], 1)
} | {"wide": normal(5, 4, 8) / 2, "stack": normal(6, 2, 4, 4) / 2}


def head(p, x, name="head"):
    return jnp.tanh(x @ p["trunk"]) @ p[name]


def weighted(sampled, scored):
    def loss(key, p, x):
        action = jax.random.categorical(key, sampled(p, x))
        return REWARDS[action] * log_softmax(scored(p, x))[action]

    return loss


def selective(key, p, x):
    kept = jax.random.bernoulli(key, sigmoid(head(p, x)))
    return jnp.sum(kept * log_sigmoid(head(p, x * ~kept, "other"))) * (1 / (1 + kept.sum()))


def rollout(name):
    def loss(key, p, x):
        def step(state, key):
            action = jax.random.categorical(key, head(p, state))
            return state.at[action].add(1), (state, action)

        states, actions = lax.scan(step, x, jax.random.split(key, 3))[1]
        logs = log_softmax(head(p, sg(states), name))[jnp.arange(3), actions]
        return REWARDS[actions] @ logs

    return loss


def pointer(p, x):
    return (p["extra"] @ p["trunk"]) @ head(p, x)


def parts(split, sampled=0, scored=1):
    """Two heads in one layer of eight outputs."""

    def both(p, x):
        return split(jnp.tanh(x @ p["trunk"]) @ p["wide"])

    return weighted(lambda p, x: both(p, x)[sampled], lambda p, x: both(p, x)[scored])


def member(n):
    return lambda p, x: jnp.tanh(x @ p["trunk"]) @ p["stack"][n]


def channels(n):
    def convolved(p, x):
        features = jnp.tanh(x @ p["trunk"])[None, :, None]
        return lax.conv(features, p["wide"].T[..., None], (1,), "VALID")[0, :, 0]

    return lambda p, x: jnp.split(convolved(p, x), 2)[n]


def flags(sampled, scored):
    def loss(key, p, x):
        kept = jax.random.bernoulli(key, sigmoid(sampled(p, x)))
        return jnp.sum(kept * log_sigmoid(scored(p, x))) * (REWARDS @ kept)

    return loss


def with_a_stop_action(row):
    return lambda p, x: jnp.append(p["extra"][row] @ p["head"][:, :3], 0)


def with_no_earlier_heads(p, x):
    heads = (jnp.tanh(x @ p["trunk"]) @ p["wide"]).reshape(2, 4)
    return heads[0] + heads[:0].sum(0)


def next_token(key, p, x):
    """It samples at the last position, and scores at an earlier one."""
    tokens = p["extra"] * x
    action = jax.random.categorical(key, (tokens @ p["head"])[-1])
    return REWARDS[action] * log_softmax((jnp.roll(tokens, -1, 0) @ p["head"])[:-1])[-1, action]


def batch_last(key, p, x):
    batch = p["extra"] * x
    actions = jax.random.categorical(key, p["head"] @ batch.T, axis=0)
    return REWARDS[actions] @ log_softmax(sg(batch) @ p["head"].T)[jnp.arange(4), actions]


SPLITS = {
    "split": lambda y: jnp.split(y, 2),
    "sliced": lambda y: (y[:4], y[4:]),
    "sliced twice": lambda y: (y[:6][:4], y[2:][2:]),
    "interleaved": lambda y: (lax.slice(y, [0], [8], [2]), lax.slice(y, [1], [8], [2])),
    "reshaped": lambda y: y.reshape(2, 4),
    "transposed": lambda y: y.reshape(4, 2).T,
    "unstacked": lambda y: jnp.unstack(y.reshape(4, 2), axis=1),
}
ANOTHER = {
    **{f"one layer, {name}": parts(split) for name, split in SPLITS.items()},
    "stacked weights": weighted(member(0), member(1)),
    "channels": weighted(channels(0), channels(1)),
    "stacked weights, for flags": flags(member(0), member(1)),
    "a shared trunk": weighted(head, lambda p, x: head(p, x, "other")),
    "shared data": weighted(head, lambda p, x: x @ p["other"]),
    "the trunk itself": weighted(head, lambda p, x: x @ p["trunk"]),
    "no layer": weighted(head, lambda p, x: x),
    "selective prediction": selective,
    "a rollout": rollout("other"),
}
OWN = {
    **{f"one layer, {name}": parts(split, 1, 1) for name, split in SPLITS.items()},
    "all of a layer": weighted(lambda p, x: (x @ p["wide"])[:4], lambda p, x: x @ p["wide"]),
    "sliced weights": weighted(lambda p, x: x @ p["wide"][:, 4:], lambda p, x: (x @ p["wide"])[4:]),
    "stacked weights": weighted(member(1), member(1)),
    "channels": weighted(channels(1), channels(1)),
    "stacked weights, for flags": flags(member(1), member(1)),
    "stored observations": flags(lambda p, x: p["extra"] @ x, lambda p, x: p["other"] @ x),
    "another row of the data": weighted(with_a_stop_action(0), with_a_stop_action(1)),
    "an empty slice": weighted(with_no_earlier_heads, with_no_earlier_heads),
    "the next token": next_token,
    "the batch last": batch_last,
    "run twice": weighted(head, head),
    "a stopped trunk": weighted(head, lambda p, x: sg(jnp.tanh(x @ p["trunk"])) @ p["head"]),
    "a temperature": weighted(lambda p, x: head(p, x) / p["extra"][0, 0], head),
    "guidance": weighted(lambda p, x: head(p, x) + x @ p["other"], head),
    "another view": weighted(lambda p, x: head(p, p["extra"][0]), head),
    "cached features": weighted(lambda p, x: p["extra"][0] @ p["head"], head),
    "noisy weights": weighted(lambda p, x: head(p | {"head": p["head"] + p["extra"]}, x), head),
    "a pointer": weighted(pointer, pointer),
    "a rollout": rollout("head"),
}


def verdicts(loss):
    return {step.verdict for step in rx.diagnose(loss, KEY, PARAMS, X, argnums=(1, 2)).steps}


def trace_expectation(loss):
    return jax.eval_shape(jax.grad(rx.expectation(loss), 1), KEY, PARAMS, X)


@pytest.mark.parametrize("name", ANOTHER)
def test_a_sample_that_picks_from_another_head_jumps(name):
    assert verdicts(ANOTHER[name]) == {"jumps"}
    assert trace_expectation(ANOTHER[name])


@pytest.mark.parametrize("name", OWN)
def test_its_own_head_is_known_however_it_is_run(name):
    assert verdicts(OWN[name]) == {"has a gradient"}
    with pytest.raises(ValueError, match="REINFORCE"):
        trace_expectation(OWN[name])


def test_an_old_policy_leaves_the_gradient_of_the_new_one_alone():
    def ppo(new, old, x):
        action = jax.random.categorical(KEY, head(old, x))
        logs, old_logs = (log_softmax(head(p, x))[action] for p in (new, old))
        return (REWARDS[action] + 1) * jnp.exp(logs - sg(old_logs))

    found, expected = (jax.jit(jax.grad(f))(PARAMS, PARAMS, X) for f in (rx.relax(ppo), ppo))
    assert np.any(expected["trunk"])
    for name in PARAMS:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


@pytest.mark.parametrize(
    ("sampled", "scored", "weights", "own"),
    [
        (head, lambda p, x: head(p, x, "other"), "head", ...),
        (member(0), member(1), "stack", 0),
        (channels(0), channels(1), "wide", np.s_[:, :4]),
    ],
)
def test_both_heads_get_the_gradient_of_the_expectation(sampled, scored, weights, own):
    def exact(p):
        return softmax(sampled(p, X)) @ (REWARDS * log_softmax(scored(p, X)))

    def mean_gradient(loss):
        keys = jax.random.split(KEY, 50_000)
        return jax.jit(jax.grad(lambda p: jax.vmap(loss, (0, None, None))(keys, p, X).mean()))(
            PARAMS
        )

    expected, loss = jax.grad(exact)(PARAMS), weighted(sampled, scored)
    found = mean_gradient(rx.expectation(loss))
    for name in PARAMS:
        np.testing.assert_allclose(found[name], expected[name], atol=0.02)
    # A straight-through gradient is biased, but points the same way.
    revived, wanted = (g[weights][own].ravel() for g in (mean_gradient(rx.relax(loss)), expected))
    assert revived @ wanted > 0.9 * np.linalg.norm(revived) * np.linalg.norm(wanted) > 0

"""Each draw answers for the terms that it can reach: for all of those, and for no others."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from jax import lax
from transforms.models import quick_jit

import jax_relax as rx

KEY, RUNS = jax.random.key(0), 4
DISCOUNT = 0.9


def stop_advantage(returns):
    """Less the mean of the other runs, which lie along the first axis."""
    return lax.stop_gradient(returns - returns.mean(0)) * RUNS / (RUNS - 1)


def assert_same_gradient(fn, by_hand, params):
    """`by_hand` is given the same keys, and so draws the same samples."""

    @quick_jit
    def gradients(params):
        ours = jax.grad(rx.expectation(fn), 1)(KEY, params)
        return ours, jax.grad(by_hand, 1)(jax.random.split(KEY, RUNS), params)

    ours, expected = gradients(params)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


def normals(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


DECODERS = {
    "mlp": lambda z: jax.nn.gelu(jax.nn.relu(z @ normals(4, 5)) @ normals(5, 3)),
    "layer norm": lambda z: jax.nn.standardize(jnp.concatenate([z, 1 - z], -1) @ normals(8, 3))[
        :, :2
    ],
    "convolution": lambda z: lax.reduce_window(
        lax.conv(jnp.pad(z, ((0, 0), (1, 1)))[:, None], normals(2, 1, 3), (1,), "SAME"),
        *(-jnp.inf, lax.max, (1, 1, 2), (1, 1, 2), "VALID"),
    )[:, 0],
    "a loop": lambda z: lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ normals(4, 4)), z),
}
CODES = {
    "bernoulli": lambda key, logits: 1.0 * jax.random.bernoulli(key, jax.nn.sigmoid(logits)),
    "rx.gate": lambda key, logits: rx.gate(logits, method="gumbel_softmax", key=key),
    "rx.one_hot": lambda key, logits: rx.one_hot(logits, method="gumbel_softmax", key=key),
    "rx.gather": lambda key, logits: rx.gather(np.eye(4), logits, method="categorical", key=key),
    "poisson": lambda key, logits: 1.0 * jax.random.poisson(key, jnp.exp(logits)),
    "binomial": lambda key, logits: jax.random.binomial(key, 1, jax.nn.sigmoid(logits)),
}
LOG_PROBABILITIES = dict.fromkeys(CODES, lambda x, z: z * x - jax.nn.softplus(x))
LOG_PROBABILITIES |= dict.fromkeys(
    ["rx.one_hot", "rx.gather"], lambda x, z: z * jax.nn.log_softmax(x)
)
LOG_PROBABILITIES["poisson"] = lambda x, z: z * x - jnp.exp(x)


@pytest.mark.parametrize(
    ("code", "decoder"),
    [*itertools.product(CODES, ["mlp"]), *itertools.product(["bernoulli"], list(DECODERS)[1:])],
)
def test_a_draw_answers_for_its_own_example(code, decoder):
    def errors(key, logits):
        z = CODES[code](key, logits)
        return jnp.square(DECODERS[decoder](z) - 1).sum(-1), z

    def by_hand(keys, logits):
        losses, z = lax.stop_gradient(jax.vmap(errors, (0, None))(keys, lax.stop_gradient(logits)))
        return jnp.mean(stop_advantage(losses) * LOG_PROBABILITIES[code](logits, z).sum(-1))

    assert_same_gradient(lambda *args: errors(*args)[0].mean(), by_hand, normals(6, 4))


def act(policy, position, key):
    logits = jnp.tanh(position[..., None] * policy[0] + policy[1])
    action = jax.random.categorical(key, logits)
    log_probability = (jax.nn.one_hot(action, 3) * jax.nn.log_softmax(logits)).sum(-1)
    position = position + 0.3 * (action - 1)
    return position, (-jnp.abs(position - 1), log_probability)


def rollout(policy, start, keys):
    return lax.scan(functools.partial(act, policy), start, keys)[1]


def stacked(policy, start, keys):
    return rollout(policy, start, keys)[0].sum(0)


def discounted(policy, start, keys):
    return DISCOUNT ** jnp.arange(len(keys)) @ rollout(policy, start, keys)[0]


def backwards(policy, start, keys):
    rewards = rollout(policy, start, keys)[0]
    return lax.scan(lambda g, r: (r + DISCOUNT * g, None), 0 * start, rewards, reverse=True)[0]


def carried(policy, start, keys):
    @jax.checkpoint
    def step(state, key):
        position, total, weight = state
        position, (reward, _) = act(policy, position, key)
        return (position, total + weight * reward, weight * DISCOUNT), None

    return lax.scan(step, (start, 0 * start, 1.0), keys)[0][1]


def unrolled(policy, position, keys):
    total = 0
    for t, key in enumerate(keys):
        position, (reward, _) = act(policy, position, key)
        total += DISCOUNT**t * reward
    return total


@pytest.mark.parametrize("is_mapped", [False, True], ids=["batched", "vmap"])
@pytest.mark.parametrize("returns", [stacked, discounted, backwards, carried, unrolled])
def test_a_draw_answers_for_its_reward_to_go(returns, is_mapped):
    starts, steps = normals(5), 5 if returns is unrolled else 40
    weights = (1.0 if returns is stacked else DISCOUNT) ** np.arange(steps)[:, None]

    def batched(function, key, policy):
        if not is_mapped:
            return function(policy, starts, jax.random.split(key, steps))
        keys = jax.random.split(key, (len(starts), steps))
        return jax.vmap(function, (None, 0, 0), -1)(policy, starts, keys)

    def by_hand(keys, policy):
        rewards, logs = jax.vmap(functools.partial(batched, rollout), (0, None))(keys, policy)
        to_go = lax.cumsum(weights * rewards, 1, reverse=True)
        return (stop_advantage(to_go) * logs).sum(1).mean()

    assert_same_gradient(lambda *args: batched(returns, *args).mean(), by_hand, normals(2, 3))


def test_each_device_may_take_its_own_expectation():
    def gradient(key):
        def fn(key, policy):
            return carried(policy, 0 * policy[0], jax.random.split(key, 3)).mean()

        return jax.grad(rx.expectation(fn), 1)(key, normals(2, 3) + 0 * jax.random.uniform(key))

    mesh = cpu_mesh(jax.sharding.AxisType.Auto)
    keys = jax.random.split(KEY, mesh.shape["x"])
    mapped = jax.shard_map(
        lambda keys: gradient(keys[0])[None], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    assert_close(quick_jit(mapped)(keys), quick_jit(jax.vmap(gradient))(keys))


def test_memory_is_linear_in_batch_and_steps():
    def temporary(returns, batch, steps):
        def fn(key, policy):
            return returns(policy, jnp.zeros(batch), jax.random.split(key, steps)).mean()

        compiled = quick_jit(jax.grad(rx.expectation(fn), 1)).lower(KEY, normals(2, 3)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    for returns in discounted, carried:
        assert temporary(returns, 256, 256) < 1.2 * 64 * temporary(returns, 32, 32)


def test_a_term_that_is_masked_may_be_infinite():
    def fn(key, logits):
        terms = jnp.where(np.array([True, False]), CODES["bernoulli"](key, logits), jnp.inf)
        return jnp.exp(terms)[:1].sum()

    value, gradient = jax.value_and_grad(rx.expectation(fn, num_samples=16), 1)(KEY, jnp.zeros(2))
    assert np.isfinite(value) and gradient[0] > 0
    assert_close(gradient[1], 0)


# The random programs have a square state, so that a confusion of axes does not show in a shape.
SIDE, STEPS = 2, 2
MIXINGS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.T,
    lambda x: x[::-1],
    lambda x: jnp.roll(x, 1, 1),
    lambda x: jax.nn.standardize(x, 0, epsilon=0.5),
    lambda x: normals(2, 2) @ x,
    lambda x: x @ x / 2,
    lambda x: jnp.cumsum(x, 0),
    lambda x: jnp.sort(x, 0),
    lambda x: jnp.pad(x, ((1, 0), (0, 0)))[:2],
    lambda x: x.at[0].add(x[1]),
    lambda x: x[np.array([1, 1])],
    lambda x: lax.cond(x[0, 0] > 0.6, jnp.sin, jnp.cos, x),
    lambda x: jax.nn.softmax(x, 0),
]
ENDINGS = [
    lambda rewards, total: rewards.mean(),
    lambda rewards, total: total.sum() - 2 * rewards[0, 1].sum(),
    lambda rewards, total: jnp.einsum("tij,t,j->", rewards, normals(STEPS), normals(SIDE)),
    lambda rewards, total: (rewards * rewards[::-1]).sum(),
    lambda rewards, total: (rewards * total).sum() + total.mean(),
    lambda rewards, total: jnp.tanh(rewards).sum() / (1 + jnp.square(total).sum()),
    lambda rewards, total: jnp.square(jnp.cumsum(rewards, 0)).mean(),
    lambda rewards, total: rewards.max(1).sum() + jnp.abs(rewards.swapaxes(0, 1) + rewards).sum(),
]


def looped(kind, step, state, xs):
    if kind == "nested":
        inner = functools.partial(lax.scan, step)
        state, ys = lax.scan(inner, state, xs.reshape(STEPS, 1, *xs.shape[1:]))
        return state, jax.tree.map(lambda y: y[:, 0], ys)
    if kind != "python":
        return lax.scan(step, state, xs, reverse=kind == "reverse")
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, jax.tree.map(lambda *each: jnp.stack(each), *ys)


def random_program(seed):
    """Maps `(draw, xs, params)` to the loss and the log-probability. `draw(x, p)` gives flags."""
    rng = np.random.default_rng(seed)
    before, after, scoring = (MIXINGS[n] for n in rng.integers(len(MIXINGS), size=3))
    kind, wrap = ["scan", "reverse", "python", "nested"][seed % 4], rng.choice(3)
    remembers, reads_total, pays_late = rng.random(3) < [0.8, 0.25, 0.3]

    def program(draw, xs, params):
        def step(state, x):
            old, total = state
            seen = (before(old) if remembers else 0) + (total if reads_total else 0)
            p = jax.nn.sigmoid(params[0] + params[1] * seen)
            flags = [lambda f: f, jax.jit, jax.checkpoint][wrap](draw)(x, p)
            new = after(flags * normals(2, 2) + (old if remembers else 0))
            reward = jnp.sin(2 * scoring(old if pays_late and remembers else new) + params[2])
            return (new, DISCOUNT * total + reward), (reward, jnp.log(jnp.where(flags, p, 1 - p)))

        (_, total), (rewards, logs) = looped(kind, step, (jnp.zeros((SIDE, SIDE)),) * 2, xs)
        return ENDINGS[seed // 4 % len(ENDINGS)](rewards, total), logs.sum()

    return program


def by_row(keys, p):
    return jax.vmap(jax.random.bernoulli)(keys, p)


@pytest.mark.parametrize("seed", range(32))
def test_random_programs_agree_with_enumeration(seed):
    program, params, count = random_program(seed), normals(3, 2, 2) / 2, 20_000
    outcomes = np.array(list(itertools.product([False, True], repeat=STEPS * SIDE**2)))

    def exact(params):
        given = outcomes.reshape(-1, STEPS, SIDE, SIDE)
        losses, logs = jax.vmap(lambda xs: program(lambda x, _: x, xs, params))(given)
        return losses @ jnp.exp(logs)

    def fn(key, params, keys=lambda key: jax.random.split(key, (STEPS, SIDE))):
        return program(by_row, keys(key), params)[0]

    @quick_jit
    def run(params):
        estimate = jax.vmap(jax.grad(rx.expectation(fn), 1), (0, None))
        return estimate(jax.random.split(KEY, count), params), jax.grad(exact)(params)

    estimates, expected = map(np.float64, run(params))
    error = estimates.std(axis=0) / np.sqrt(count)
    assert error.max() < 0.1 * np.abs(expected).max()
    np.testing.assert_array_less(np.abs(estimates.mean(axis=0) - expected), 4.5 * error + 1e-5)

    def shared(key):
        return jnp.stack([jax.random.split(key)] * 2, axis=seed % 2)

    with pytest.raises(ValueError, match="not independent"):
        jax.eval_shape(jax.grad(rx.expectation(functools.partial(fn, keys=shared)), 1), KEY, params)

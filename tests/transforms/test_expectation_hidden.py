"""Jumps with no discrete step, ties from far away, and REINFORCE in its other spellings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax import lax, nn
from jax.numpy import tanh
from jax.numpy.linalg import norm
from jax.scipy import stats
from oracles import normal

import jax_relax as rx

S, KEY = np.float32([0.3, 1, -0.5]), jax.random.key(0)


def trace(fn, **options):
    """`fn` is given noisy numbers, and a matrix and a scalar whose signs cannot be seen."""

    def loss(key, s, w, c):
        return jnp.sum(1.0 * fn(s + jax.random.normal(key, (3,)), w, c))

    gradient = jax.grad(rx.expectation(loss, **options), (1, 2, 3))
    return jax.eval_shape(gradient, KEY, S, normal(0, 3, 3), 1.0)


def chain(x):
    for _ in range(70):
        x = lax.mul(x, np.float32(1.01))
    return x


POLES = {
    "arctan": lambda z, w, c: jnp.arctan(1 / z),
    "a slope": lambda z, w, c: jnp.arctan(z[1] / z[0]),
    "sigmoid": lambda z, w, c: nn.sigmoid(c / z),
    "clip": lambda z, w, c: jnp.clip(z**-1, -1, 1),
    "our gate": lambda z, w, c: rx.gate(1 / z, hard=False),
    "softmax": lambda z, w, c: nn.softmax(1 / z)[0],
    "sqrt": lambda z, w, c: z / jnp.sqrt(z**2),
    "rsqrt": lambda z, w, c: z * lax.rsqrt(z * z),
    "a power": lambda z, w, c: z * (z * z) ** -0.5,
    "the norm of a scalar": lambda z, w, c: z[0] / norm(z[0]),
    "the norms of short rows": lambda z, w, c: z / norm(z[:, None], axis=1),
    "spelt in two ways": lambda z, w, c: 2 * (z - c) / abs(c - z),
    "a bias of either sign": lambda z, w, c: (y := jnp.exp(z) + c) / abs(y),
    "between layers": lambda z, w, c: tanh((1 / (z @ w + c)) @ w),
    "in a loop": lambda z, w, c: lax.scan(lambda x, y: (tanh(x / y), 0), c, z)[0],
}
CUTS = {
    "log": lambda z, w, c: jnp.log(z[0] + 1j * z[1]).imag,
    "complex sqrt": lambda z, w, c: jnp.sqrt(z[0] + 1j * z[1]).imag,
}
TIES = {
    "after a layer": lambda z, w, c: nn.relu(z) @ w == 0,
    "at a bias": lambda z, w, c: nn.relu(z) @ w + c == c,
    "a bias that may be 0": lambda z, w, c: jnp.where(nn.relu(z) @ w + c == 0, 1, 0),
    "after a long chain": lambda z, w, c: chain(nn.relu(z)) == 0,
    "a guard that is met": lambda z, w, c: jnp.where((y := nn.relu(z) @ w) == 0, 5, y),
    "a positive norm": lambda z, w, c: norm((z * (z > 0)) @ w) > 0,
    "folded": lambda z, w, c: z + abs(z) == 0,
}


@pytest.mark.parametrize("name", POLES | CUTS | TIES)
def test_a_hidden_jump_is_refused_by_line(name):
    fn = (POLES | CUTS | TIES)[name]
    cause = "pole" if name in POLES else "branch cut" if name in CUTS else "not known"
    with pytest.raises(ValueError, match=f"hidden.py:{fn.__code__.co_firstlineno}: .*{cause}"):
        trace(fn)


def test_a_pole_may_be_skipped():
    fn = POLES["arctan"]
    assert trace(fn, skip=f"test_expectation_hidden.py:{fn.__code__.co_firstlineno}")


CONTINUOUS = {
    "a unit vector": lambda z, w, c: z / norm(z),
    "hypot": lambda z, w, c: jnp.hypot(z, z @ w),
    "an Adam step": lambda z, w, c: z / (jnp.sqrt(z**2 / 1e-3) + 1e-8),
    "a filter": lambda z, w, c: (a := nn.softmax(z) @ w * c) / a.sum(),
    "Sinkhorn": lambda z, w, c: c / (jnp.exp(z) @ w),
    "a pendulum's mass": lambda z, w, c: jnp.sin(z) / (4 / 3 - c * jnp.cos(z) ** 2),
    "a quadratic form": lambda z, w, c: z / (1 + z @ (w @ w.T) @ z),
    "a gap to the least": lambda z, w, c: 1 / (z - z.min() + c),
    "a complex norm": lambda z, w, c: abs(jnp.sqrt((z + 1j * c) * (z - 1j * c))),
    "a rate of Hodgkin and Huxley": lambda z, w, c: (z + 40) / (1 - jnp.exp(-0.125 * z - 5)),
    "a guarded softplus": lambda z, w, c: 1 / jnp.where((s := nn.softplus(z).sum()) == 0, 1, s),
    "a phase": lambda z, w, c: ((y := z + 1j * z[::-1]) / abs(y)).real,
    "layer norm": lambda z, w, c: (z - z.mean()) / z.std(),
    "min-max": lambda z, w, c: (z - z.min()) / (z.max() - z.min()),
    "odds": lambda z, w, c: (p := nn.softmax(z)) / (1 - p),
    "an importance ratio": lambda z, w, c: nn.softmax(z)[0] / nn.softmax(z @ w)[0],
    "softplus and an epsilon": lambda z, w, c: z / (nn.softplus(z) + c),
    "a square and an epsilon": lambda z, w, c: z / (z**2 + c),
    "linear attention": lambda z, w, c: z / ((nn.elu(z) + 1) @ (nn.elu(z @ w) + 1)),
    "the inverse Mills ratio": lambda z, w, c: stats.norm.pdf(z) / stats.norm.cdf(z),
    "a removable pole": lambda z, w, c: z / (1 - jnp.exp(-z)),
    "an even pole": lambda z, w, c: 1 / z**2,
    "a divisor without noise": lambda z, w, c: z / c,
    "a guarded softmax": lambda z, w, c: jnp.where((p := nn.softmax(nn.relu(z) @ w)) == 0, 1, p),
    "a guard after a bias": lambda z, w, c: jnp.where((y := nn.relu(z) @ w + c) == 0, 5, y),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_an_ordinary_division_or_guard_passes_even_before_a_layer(name):
    assert trace(lambda z, w, c: tanh(CONTINUOUS[name](z, w, c) * S @ w))


def test_a_pole_that_stays_infinite_passes():
    assert trace(lambda z, w, c: norm(z / z.sum() - 1))


def count(key, s):
    k = jax.random.poisson(key, jnp.exp(s))
    return k, stats.poisson.logpmf(k, jnp.exp(s))


def ours(key, s):
    hard = rx.one_hot(s, method="categorical", key=key)
    return hard @ np.arange(3), hard @ nn.log_softmax(s)


@pytest.mark.parametrize("draw", [count, ours])
@pytest.mark.parametrize("reward", [lambda k: k - 1, lambda k: lax.stop_gradient(1.0 * (k == 1))])
def test_reinforce_needs_neither_a_stop_nor_a_baseline_to_be_refused(draw, reward):
    def fn(key, s):
        k, logs = draw(key, s)
        return jnp.sum(reward(k) * logs)

    with pytest.raises(ValueError, match="REINFORCE"):
        jax.eval_shape(jax.grad(rx.expectation(fn), 1), KEY, S)


def test_a_count_may_multiply_a_logarithm_of_itself():
    def fn(key, s):
        k, logs = count(key, s)
        return jnp.sum(k * jnp.log((k + 1) / jnp.exp(s)) + logs)

    assert jax.eval_shape(jax.grad(rx.expectation(fn), 1), KEY, S).shape == (3,)


def test_a_mask_that_passes_gets_the_gradient_of_the_function_as_written():
    def fn(key, s):
        k, logs = count(key, s)
        return (k == 1) * logs + k

    def exact(s):
        k = np.arange(40)
        logs = scipy.stats.poisson.logpmf(k, np.exp(s))
        return np.exp(logs) @ ((k == 1) * logs + k)

    gradient = jax.jit(jax.grad(rx.expectation(fn, num_samples=50_000), 1))(KEY, -1.0)
    np.testing.assert_allclose(gradient, (exact(-1 + 1e-5) - exact(-1 - 1e-5)) / 2e-5, atol=0.015)

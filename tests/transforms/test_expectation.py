"""The mean of many estimates agrees with exact enumeration."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close
from flax import nnx
from jax import lax
from jax.scipy import stats
from transforms.models import place_of, quick_jit

import jax_relax as rx
import jax_relax.nnx as rxn

S, T, KEY = np.float32([0.3, 1, -0.5]), np.float32([1, 5, -2]), jax.random.key(0)
MASK = np.array([True, False, True])


def distrax():
    return pytest.importorskip("distrax")


def table(index):
    return jnp.asarray(T)[index]


def assert_unbiased(fn, exact, *, derivative=jax.grad, count=60_000, **options):
    """Within four standard errors, which are small beside the gradient."""

    def estimate(key):
        return derivative(lambda s: rx.expectation(fn, **options)(key, s))(S)

    @quick_jit
    def run():
        return jax.vmap(estimate)(jax.random.split(KEY, count)), derivative(exact)(jnp.asarray(S))

    estimates, expected = map(np.float64, run())
    error = estimates.std(axis=0) / np.sqrt(count)
    assert error.max() < 0.05 * np.abs(expected).max()
    np.testing.assert_array_less(np.abs(estimates.mean(axis=0) - expected), 4 * error + 1e-6)


def enumerated(probability, loss, outcomes):
    outcomes = jnp.array(list(outcomes))
    return lambda s: jax.vmap(lambda x: probability(s, x) * loss(s, x))(outcomes).sum()


def of_class(s, i):
    return table(i) * (1 + s[0] ** 2)


def of_flags(s, flags):
    return (T @ flags - s[1]) ** 2


def of_pair(s, pair):
    return table(pair[0]) * table(pair[1] - 1) + s[0] * pair[1]


def softmax(s):
    return jax.nn.softmax(s)


CLASS = enumerated(lambda s, i: softmax(s)[i], of_class, range(3))
MASKED = enumerated(lambda s, i: softmax(s - 1e9 * ~MASK)[i], of_class, range(3))
FLAGS = enumerated(
    lambda s, flags: jax.nn.sigmoid(s * (2 * flags - 1)).prod(),
    of_flags,
    itertools.product([0, 1], repeat=3),
)
PAIRS = list(itertools.product(range(3), repeat=2))
TWICE = enumerated(lambda s, pair: softmax(s)[pair].prod(), of_pair, PAIRS)
TWO_ROWS = enumerated(lambda s, pair: softmax(s)[pair[0]] * softmax(-s)[pair[1]], of_pair, PAIRS)
DISTINCT = enumerated(
    lambda s, pair: softmax(s)[pair].prod() / (1 - softmax(s)[pair[0]]),
    of_pair,
    itertools.permutations(range(3), 2),
)

categorical, bernoulli, choice = jax.random.categorical, jax.random.bernoulli, jax.random.choice

SAMPLERS = {
    "categorical": (lambda k, s: of_class(s, categorical(k, s)), CLASS),
    "with a shape": (lambda k, s: of_pair(s, categorical(k, s, shape=(2,))), TWICE),
    "along axis 0": (lambda k, s: of_pair(s, categorical(k, jnp.stack([s, -s], 1), 0)), TWO_ROWS),
    "masked": (lambda k, s: of_class(s, categorical(k, jnp.where(MASK, s, -jnp.inf))), MASKED),
    "log(0)": (lambda k, s: of_class(s, categorical(k, jnp.log(softmax(s) * MASK))), MASKED),
    "without replacement": (
        lambda k, s: of_pair(s, categorical(k, s, shape=(2,), replace=False)),
        DISTINCT,
    ),
    "Gumbel noise by hand": (
        lambda k, s: of_class(s, jnp.argmax(s + jax.random.gumbel(k, (3,)))),
        CLASS,
    ),
    "bernoulli": (lambda k, s: of_flags(s, bernoulli(k, jax.nn.sigmoid(s))), FLAGS),
    "in high precision": (
        lambda k, s: of_flags(s, bernoulli(k, jax.nn.sigmoid(s), mode="high")),
        FLAGS,
    ),
    "certain flags": (
        lambda k, s: of_flags(s, bernoulli(k, jax.nn.sigmoid(s * np.float32([1, 1e3, 1e3])))),
        enumerated(
            lambda s, f: jax.nn.sigmoid(s[0] * (2 * f[0] - 1)), of_flags, [(0, 1, 0), (1, 1, 0)]
        ),
    ),
    "a uniform by hand": (
        lambda k, s: of_flags(s, jax.random.uniform(k, (3,)) >= jax.nn.sigmoid(-s)),
        FLAGS,
    ),
    "choice": (lambda k, s: of_pair(s, choice(k, 3, (2,), p=jnp.exp(s))), TWICE),
    "choice with a 0": (lambda k, s: of_class(s, choice(k, 3, p=softmax(s) * MASK)), MASKED),
    "choice without replacement": (
        lambda k, s: of_pair(s, choice(k, 3, (2,), False, softmax(s))),
        DISTINCT,
    ),
    "distrax.Categorical": (
        lambda k, s: of_class(s, distrax().Categorical(probs=softmax(s) * MASK).sample(seed=k)),
        MASKED,
    ),
    "distrax.Bernoulli": (lambda k, s: of_flags(s, distrax().Bernoulli(s).sample(seed=k)), FLAGS),
}


def noise_first(sampler, decide):
    def fn(key, s):
        rows = jnp.stack([s, -s])
        return lax.scan(lambda _, xs: (None, decide(*xs)), None, (sampler(key, (2, 3)), rows))[1]

    return fn


def with_straight_through(join):
    def fn(key, s):
        hard = jax.nn.one_hot(categorical(key, s), 3)
        return (join(hard, softmax(s), lax.stop_gradient) @ T) * (1 + s[0] ** 2)

    return fn


def squared(mean, variance):
    return lambda s: T @ (variance(s) + mean(s) ** 2)


def rates(s):
    return jnp.exp(s * np.float32([1, 2.5, 1]))  # Above 10, JAX takes another algorithm.


def chances(s):
    return jax.nn.sigmoid(s)


def binomial_of_count(key, s):
    key, other = jax.random.split(key)
    return T @ jax.random.binomial(other, jax.random.poisson(key, rates(s)), chances(s))


def counts_in_vmap(sampler):
    def fn(key, s):
        columns = jnp.stack([s, -s, 2 * s], 1)
        draws = jax.vmap(sampler, (0, 1))(jax.random.split(key, 3), chances(columns))
        return T @ draws[1]

    return fn


TRIALS, GUMBEL = np.float32([3, 40, 7]), {"method": "gumbel_softmax"}
DRAWN = {"method": "categorical"}
SAMPLERS |= {
    "uniform noise before a scan": (
        lambda k, s: of_flags(
            s, noise_first(jax.random.uniform, lambda u, s: u < chances(s))(k, s)[0]
        ),
        FLAGS,
    ),
    "Gumbel noise before a scan": (
        lambda k, s: of_pair(
            s, noise_first(jax.random.gumbel, lambda g, s: jnp.argmax(g + s))(k, s)
        ),
        TWO_ROWS,
    ),
    "hard + soft - stop": (with_straight_through(lambda h, p, stop: h + p - stop(p)), CLASS),
    "soft + stop": (with_straight_through(lambda h, p, stop: p + stop(h - p)), CLASS),
    "hard * soft / stop": (with_straight_through(lambda h, p, stop: h * p / stop(p)), CLASS),
    "poisson": (lambda k, s: T @ jax.random.poisson(k, rates(s)) ** 2, squared(rates, rates)),
    "binomial": (
        lambda k, s: T @ jax.random.binomial(k, TRIALS, chances(s)) ** 2,
        squared(lambda s: TRIALS * chances(s), lambda s: TRIALS * chances(s) * chances(-s)),
    ),
    "geometric": (
        lambda k, s: T @ jax.random.geometric(k, chances(s)),
        lambda s: T @ (1 / chances(s)),
    ),
    "multinomial": (
        lambda k, s: T @ jax.random.multinomial(k, 6, softmax(s)) ** 2,
        squared(lambda s: 6 * softmax(s), lambda s: 6 * softmax(s) * (1 - softmax(s))),
    ),
    "a binomial of a count": (binomial_of_count, lambda s: T @ (rates(s) * chances(s))),
    "poisson in vmap": (counts_in_vmap(jax.random.poisson), lambda s: T @ chances(-s)),
    "binomial in vmap": (
        counts_in_vmap(lambda key, p: jax.random.binomial(key, TRIALS, p)),
        lambda s: T @ (TRIALS * chances(-s)),
    ),
    "rx.gather": (
        lambda k, s: rx.gather(T, s, key=k, **GUMBEL) ** 2,
        lambda s: softmax(s) @ T**2,
    ),
    "rx.one_hot": (
        lambda k, s: of_class(s, rx.one_hot(s, method="reinmax", where=MASK, key=k).argmax()),
        MASKED,
    ),
    "rx.gate": (lambda k, s: of_flags(s, rx.gate(s, key=k, **GUMBEL)), FLAGS),
    "rx.greater": (lambda k, s: of_flags(s, rx.greater(s, 0, method="categorical", key=k)), FLAGS),
    "rx.k_hot": (
        lambda k, s: (T @ rx.k_hot(s, 2, key=k, **GUMBEL)) ** 2,
        enumerated(
            lambda s, pair: softmax(s)[pair].prod() / (1 - softmax(s)[pair[0]]),
            lambda s, pair: table(pair).sum() ** 2,
            itertools.permutations(range(3), 2),
        ),
    ),
    "rx.gather_top_k": (
        lambda k, s: of_pair(s, rx.gather_top_k(np.arange(3), s, 2, key=k, **GUMBEL)),
        DISTINCT,
    ),
    "ours + soft - stop": (
        lambda k, s: (
            (T @ (rx.one_hot(s, key=k, **DRAWN) + softmax(s) - lax.stop_gradient(softmax(s)))) ** 2
        ),
        lambda s: softmax(s) @ T**2,
    ),
    "a count + mean - stop": (
        lambda k, s: T @ (rates(s) + lax.stop_gradient(jax.random.poisson(k, rates(s)) - rates(s))),
        lambda s: T @ rates(s),
    ),
    "rx.subset": (
        lambda k, s: (lambda z, score: (T @ z) ** 2 + score)(*rx.subset(s, 2, key=k, **DRAWN)),
        lambda s: softmax((1 - np.eye(3)) @ s) @ ((T.sum() - T) ** 2 + s.sum() - s),
    ),
    "rx.viterbi": (
        lambda k, s: of_pair(
            s, rx.viterbi(jnp.stack([s, -s]), np.eye(3) * s[0], key=k, **DRAWN).choice.argmax(-1)
        ),
        enumerated(
            lambda s, x: softmax((s[:, None] - s + np.eye(3) * s[0]).ravel())[3 * x[0] + x[1]],
            of_pair,
            PAIRS,
        ),
    ),
    "rx.digitize": (
        lambda k, s: T @ rx.digitize(s, np.float32([0, 1]), key=k, **DRAWN) ** 2,
        lambda s: T @ (chances(s) + chances(s - 1) + 2 * chances(s) * chances(s - 1)),
    ),
    "rx.switch": (
        lambda k, s: rx.switch(
            s, [lambda x, t=t: t * x for t in T], 1 + s[0] ** 2, key=k, **GUMBEL
        ),
        CLASS,
    ),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_sampler(name):
    assert_unbiased(*SAMPLERS[name])


DRAWS = {
    "categorical": (categorical, softmax),
    "choice": (lambda k, s: choice(k, 3, p=softmax(s)), softmax),
    "bernoulli": (
        lambda k, s: bernoulli(k, jax.nn.sigmoid(s[0] - s[2])).astype(int),
        lambda s: softmax(s[::-1][::2]) @ jnp.eye(2, 3),
    ),
}


def in_scan(draw, key, s):
    def step(previous, key):
        return (draw(key, s * (1 - previous)),) * 2

    return lax.scan(step, 0, jax.random.split(key))[1]


def in_cond(draw, key, s):
    key, other = jax.random.split(key)
    first = draw(key, s)
    branches = [lambda: draw(other, s), lambda: draw(other, 0 * s), lambda: draw(other, -s)]
    return jnp.stack([first, lax.switch(first, branches)])


def in_calls(draw, key, s):
    key, other = jax.random.split(key)
    first = jax.jit(draw)(key, s)
    return jnp.stack([first, jax.checkpoint(draw)(other, s * (1 - first))])


def in_vmap(draw, key, s):
    keys, rows = (
        jax.random.split(key, (3, 2)),
        jnp.stack([s * (1 - np.arange(3))[:, None], jnp.tile(s, (3, 1))], 2),
    )
    draws = jax.vmap(jax.vmap(draw, (0, 1)))(keys, rows)
    return jnp.stack([draws[0, 1], draws[draws[0, 1], 0]])


@pytest.mark.parametrize("sampler", DRAWS)
@pytest.mark.parametrize("flow", [in_scan, in_cond, in_calls, in_vmap])
def test_each_kind_of_control_flow(flow, sampler):
    """The second draw depends on the first."""
    draw, p = DRAWS[sampler]
    exact = enumerated(lambda s, x: p(s)[x[0]] * p(s * (1 - x[0]))[x[1]], of_pair, PAIRS)
    assert_unbiased(lambda key, s: of_pair(s, flow(draw, key, s)), exact)


@pytest.mark.quick
def test_anything_may_follow_a_sample():
    def played(key, s):
        count = lax.while_loop(lambda n: n < 5, lambda n: 2 * n + 1, categorical(key, s))
        return lax.stop_gradient(count**2)

    assert_unbiased(played, lambda s: softmax(s) @ np.float32([49, 49, 25]))


def test_a_callback_is_called_for_each_sample():
    def reward(call):
        return lambda key, s: call(categorical(key, s))

    outside = reward(lambda i: jax.pure_callback(lambda i: T[int(i)], S[0], i))
    actual, expected = (
        jax.grad(rx.expectation(f, num_samples=8), 1)(KEY, S) for f in (outside, reward(table))
    )
    assert expected.any()
    assert_close(actual, expected)


@pytest.mark.quick
def test_one_sample_has_no_baseline():
    assert_unbiased(*SAMPLERS["categorical"], num_samples=1)


@pytest.mark.parametrize("derivative", [jax.hessian, jax.jacfwd])
def test_other_derivatives_are_unbiased(derivative):
    def fn(key, s):
        return of_pair(s, lax.map(lambda key: categorical(key, s), jax.random.split(key)))

    assert_unbiased(fn, TWICE, derivative=derivative)


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(1)], ids=["typed", "raw"])
@pytest.mark.parametrize("wrap", [lambda f: f, quick_jit], ids=["eager", "jit"])
def test_it_is_the_leave_one_out_estimator(wrap, key):
    def fn(key, s, *, scale):
        index = categorical(key, s)
        return scale * table(index), {"index": index, "one": 1}

    mean = rx.expectation(fn, num_samples=6, has_aux=True)
    (value, aux), gradient = wrap(
        jax.value_and_grad(lambda s: mean(key, s, scale=2), has_aux=True)
    )(S)
    indices = np.array([categorical(each, S) for each in jax.random.split(key, 6)])
    values = 2 * T[indices]
    baselines = (values.sum() - values) / 5
    np.testing.assert_array_equal(aux["index"], indices)
    assert aux["one"].shape == (6,)
    assert_close(value, values.mean())
    assert_close(gradient, (values - baselines) @ (np.eye(3)[indices] - softmax(S)) / 6)


def test_our_soft_samples_and_skipped_ones_keep_their_gradient():
    def fn(key, s):
        first, second, third = jax.random.split(key, 3)
        with jax.named_scope("as it is"):
            hard = rx.gather(T, s, method="reinmax", key=first) ** 2
            hard += T @ (s + jax.random.normal(third, (3,)) > 0)
        return hard + rx.gate(s, method="gumbel_softmax", hard=False, key=second) @ T

    def by_hand(key, s):
        return jax.vmap(fn, (0, None))(jax.random.split(key, 4), s).mean()

    functions = rx.expectation(fn, skip="as it is"), by_hand
    assert_close(*quick_jit(lambda: [jax.grad(f, 1)(KEY, S) for f in functions])())


@pytest.mark.parametrize("method", ["gumbel_softmax", "categorical"])
def test_our_hard_samples_keep_their_value(method):
    def fn(key, s):
        first, second = jax.random.split(key)
        draws = rx.one_hot(s, method=method, key=first), rx.gate(s, method=method, key=second)
        return draws[0] @ draws[1], draws

    expected = jax.vmap(fn, (0, None))(jax.random.split(KEY, 16), S)[1]
    np.testing.assert_array_equal(
        rx.expectation(fn, num_samples=16, has_aux=True)(KEY, S)[1], expected
    )


def test_a_row_that_is_all_masked_and_half_precision():
    def fn(key, s):
        logits = jnp.where(np.array([[True], [False]]), s, -jnp.inf).astype(jnp.float32)
        return table(categorical(key, logits)).astype(s.dtype).sum()

    gradient = quick_jit(jax.grad(rx.expectation(fn, num_samples=16), 1))(
        KEY, S.astype(jnp.bfloat16)
    )
    assert gradient.dtype == jnp.bfloat16 and gradient.any() and jnp.isfinite(gradient).all()


class Policy(nnx.Module):
    def __init__(self):
        self.logits, self.calls = nnx.Param(jnp.asarray(S)), nnx.Variable(jnp.zeros((), int))

    def __call__(self, key):
        self.calls[...] += 1
        return table(categorical(key, self.logits[...]))


def test_an_nnx_model_trains_and_its_state_advances_once():
    model, options = Policy(), {"num_samples": 8}
    loss = rx.expectation(lambda key, model: model(key), **options)
    gradients = nnx.jit(nnx.grad(loss, argnums=1))(KEY, model)
    expected = jax.grad(rx.expectation(lambda k, s: table(categorical(k, s)), **options), 1)(KEY, S)
    assert_close(gradients["logits"][...], expected)
    assert model.calls[...] == 1


def test_diagnose_and_relax_see_that_a_sample_is_taken_care_of():
    mean = rx.expectation(SAMPLERS["categorical"][0])
    assert rx.diagnose(mean, KEY, S, argnums=1).live == ["s"]
    assert_close(*quick_jit(lambda: [jax.grad(f, 1)(KEY, S) for f in (mean, rx.relax(mean))])())


def noisy(key, s):
    return s + jax.random.normal(key, (3,))


def piecewise(key, s):
    return jnp.where((z := noisy(key, s)) > 0, z + 1, 0).sum()


def clipped_to_zero(key, s):
    return T @ (jax.nn.relu(noisy(key, s)) == 0)


def empty_queue(key, s):
    def step(queue, key):
        return (jnp.maximum(noisy(key, queue), 0),) * 2

    return jnp.mean(lax.scan(step, s, jax.random.split(key))[1] == 0)


def out_of_stock(key, s):
    return T @ (jax.nn.relu(noisy(key, s)) <= 0)


def beyond_a_pole(key, s):
    return T @ (1 / jnp.tanh(noisy(key, s)) >= 0)


def outside_the_support(key, s):
    return jax.nn.logsumexp(jnp.where(noisy(key, s) < 0, -jnp.inf, s))


def gated_step(key, s):
    gate = lax.erfc(jax.random.normal(jax.random.fold_in(key, 1)))
    return jnp.where(gate * noisy(key, s) > 0, s + 1, 0).sum()


def first_passage(key, s):
    def is_below(state):
        return state[0].sum() < 3

    def step(state):
        return noisy(jax.random.fold_in(key, state[1]), state[0]), state[1] + 1

    return lax.while_loop(is_below, step, (s, 0))[1]


def wrapped(key, s):
    return (noisy(key, s) % 1).sum()


def fraction(key, s):
    return ((z := noisy(key, s)) - jnp.floor(z)).sum()


def after_layers(key, s):
    return table(jnp.argmax(jnp.tanh(noisy(key, s) @ np.eye(3)) @ np.eye(3)))


def after_scan(key, s):
    end = lax.scan(lambda x, key: (noisy(key, x), None), s, jax.random.split(key, 5))[0]
    return 1.0 * (end.sum() > 0)


def rounded_through(key, s):
    return ((z := noisy(key, s)) + lax.stop_gradient(jnp.round(z) - z)).sum()


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvps(lambda tangent, *_: tangent)


def in_our_switch(key, s):
    return rx.switch(s[:2], [lambda s: 1.0 * bernoulli(key, chances(s)), jnp.sin], s).prod()


def beside_other_noise(key, s):
    return bernoulli(key, chances(s[0])) * (jax.random.uniform(key) < 0.25)


def in_two_scans(key, s):
    def draws(s):
        return lax.map(lambda key: categorical(key, s), jax.random.split(key)).sum()

    return draws(s) * draws(-s)


def in_two_counted_loops(key, s):
    def draws(s):
        return lax.fori_loop(0, 2, lambda n, x: x + categorical(jax.random.fold_in(key, n), s), 0)

    return draws(s) * draws(-s)


def stacked_key(key, s):
    return jax.vmap(lambda key: categorical(key, s))(jnp.stack([key, key])).prod()


def carried_unchanged(key, s):
    return lax.scan(lambda key, _: (key, categorical(key, s)), key, length=2)[1].prod()


def shared_by_counts(key, s):
    return jax.vmap(lambda s: jax.random.poisson(key, jnp.exp(s)))(s).prod()


def half_precision(key, s):
    return bernoulli(key, chances(s).astype(jnp.bfloat16)).sum()


def half_precision_logits(key, s):
    return table(categorical(key, s.astype(jnp.bfloat16)))


def summed_noise(key, s):
    return 1.0 * (jnp.sum(s[0] + jax.random.normal(key, (4,))) > 0)


def over_its_size(key, s):
    return T @ ((z := noisy(key, s)) / abs(z))


def out_of_domain(key, s):
    return T @ jnp.isfinite(jnp.log(noisy(key, s)))


def ours_rounded_through(key, s):
    return T @ ((z := noisy(key, s)) + lax.stop_gradient(rx.round(z) - z)) ** 2


def stopped_hard_part(key, s):
    soft = chances(z := noisy(key, s) @ np.eye(3))
    return T @ (lax.stop_gradient(1.0 * (z > 0)) + soft - lax.stop_gradient(soft)) ** 2


def in_a_forward(key, s):
    def step(z):
        return 1.0 * (z > 0)

    return T @ rx.straight_through(step, jax.nn.sigmoid)(noisy(key, s))


def drawn_in_a_forward(key, s):
    return T @ rx.straight_through(lambda p: bernoulli(key, p), lambda p: p)(chances(s))


def beside_a_surrogate(key, s):
    hard = jax.nn.one_hot(categorical(key, s), 3)
    return T @ rx.straight_through(lambda hard, p: hard, lambda hard, p: p)(hard, softmax(s))


def beside_a_rule(key, s):
    join = jax.custom_jvp(lambda hard, p: hard)
    join.defjvp(lambda args, tangents: (args[0], tangents[1]))
    return T @ join(1.0 * bernoulli(key, chances(s)), chances(s))


def in_our_custom_gradient(key, s):
    @rx.custom_gradient
    def step(z):
        return 1.0 * (lax.stop_gradient(z) > 0), lambda g: g

    return T @ step(noisy(key, s))


def in_jax_custom_gradient(key, s):
    @jax.custom_gradient
    def step(z):
        return z * (z > 1), lambda g: (g,)

    return T @ step(noisy(key, s))


def in_a_rule_of_flax(key, s):
    @nnx.custom_vjp
    def step(z):
        return z * (z > 1)

    step.defvjp(lambda z: (step(z), None), lambda _, g: g[1:])
    return T @ step(noisy(key, s))


def stopped_reward(key, s):
    return s @ s - T @ lax.stop_gradient(1.0 * (jnp.tanh(noisy(key, s) @ np.eye(3)) > 0))


def stopped_probit(key, s):
    return (noisy(key, s) + 1) @ lax.stop_gradient(1.0 * (noisy(key, s) > 0))


def reinforce(key, s):
    action = categorical(key, s)
    return -table(action) * jax.nn.log_softmax(s)[action]


def reinforce_on_ours(key, s):
    action = rx.one_hot(s, method="categorical", key=key)
    return -lax.stop_gradient(action @ T) * (action @ jax.nn.log_softmax(s))


def reinforce_on_counts(key, s):
    counts = jax.random.poisson(key, rates(s))
    logs = jax.scipy.stats.poisson.logpmf(counts, rates(s))
    return -jnp.sum(lax.stop_gradient(T * counts - 1) * logs)


def folded_like_a_split(key, s):
    first, _ = jax.random.split(key)
    return categorical(first, s) * categorical(jax.random.fold_in(key, 0), s)


def folded_twice(key, s):
    return math.prod(categorical(jax.random.fold_in(key, 7), x) for x in (s, -s))


def split_twice(key, s):
    _, second = jax.random.split(key)
    return categorical(second, s) * categorical(jax.random.split(key, 3)[1], s)


def ours_shared_by_batch(key, s):
    return jax.vmap(lambda s: rx.argmax(s, key=key, **GUMBEL))(jnp.stack([s, -s])).prod()


def structures_share(key, s):
    return math.prod(rx.subset(x, 2, method="categorical", key=key).choice @ T for x in (s, -s))


def looked_up(key, s):
    return rx.lookup(s, np.eye(3), T, method="gumbel_softmax", key=key) ** 2


def probit(key, s):
    return T @ (s + jax.random.normal(key, (3,)) > 0)


def inverse_cdf(key, s):
    return table(jnp.sum(jax.random.uniform(key) > jnp.cumsum(softmax(s))))


def metropolis(key, s):
    return jnp.where(jnp.log(jax.random.uniform(key)) < -s @ s, s[0] + 3, s @ s)


def hardened(key, s):
    return table(jnp.argmax(softmax(s + jax.random.gumbel(key, (3,)))))


def in_while(key, s):
    def step(n):
        return n + categorical(jax.random.fold_in(key, n), s) + 1

    return lax.while_loop(lambda n: n < 4, step, 0)


def shared_by_batch(key, s):
    return table(jax.vmap(lambda s: categorical(key, s))(jnp.stack([s, -s]))).sum()


def shared_by_loop(key, s):
    return table(lax.map(lambda s: categorical(key, s), jnp.stack([s, -s]))).sum()


def used_twice(key, s):
    return table(categorical(key, s)) * table(categorical(key, -s))


def another_key(key, s):
    return table(categorical(KEY, s))


@pytest.mark.parametrize(
    ("fn", "line", "cause"),
    [
        (piecewise, "where", "not known"),
        (clipped_to_zero, "==", "not known"),
        (empty_queue, "==", "not known"),
        (out_of_stock, "<=", "not known"),
        (beyond_a_pole, ">=", "not known"),
        (outside_the_support, "< 0", "not known"),
        (gated_step, "> 0", "not known"),
        (first_passage, "< 3", "not known"),
        (wrapped, "%", "not known"),
        (fraction, "floor", "not known"),
        (after_layers, "argmax", "not known"),
        (after_scan, "> 0", "not known"),
        (rounded_through, "jnp.round", "not known"),
        (beside_other_noise, "bernoulli", "also serves"),
        (in_two_scans, "categorical", "also serves"),
        (in_two_counted_loops, "categorical", "also serves"),
        (stacked_key, "categorical", "whole batch"),
        (carried_unchanged, "categorical", "every step"),
        (shared_by_counts, "random.", "whole batch"),
        (half_precision, "bernoulli", "float32"),
        (half_precision_logits, "categorical", "float32"),
        (summed_noise, "> 0", "not known"),
        (over_its_size, "abs", "pole"),
        (out_of_domain, "isfinite", "not known"),
        (ours_rounded_through, "rx.", "surrogate"),
        (stopped_hard_part, "> 0", "not known"),
        (in_a_forward, "> 0", "not known"),
        (drawn_in_a_forward, "bernoulli", "second gradient"),
        (beside_a_surrogate, "categorical", "second gradient"),
        (beside_a_rule, "bernoulli", "second gradient"),
        (in_our_custom_gradient, "> 0", "derivative rule"),
        (in_jax_custom_gradient, "> 1", "derivative rule"),
        (in_a_rule_of_flax, "> 1", "derivative rule"),
        (stopped_reward, "> 0", "stop_gradient after it"),
        (stopped_probit, "> 0", "stop_gradient after it"),
        (reinforce, "categorical", "REINFORCE"),
        (reinforce_on_ours, "categorical", "REINFORCE"),
        (reinforce_on_counts, "random.poisson", "REINFORCE"),
        (folded_like_a_split, "categorical", "also serves"),
        (folded_twice, "categorical", "also serves"),
        (split_twice, "categorical", "also serves"),
        (ours_shared_by_batch, "rx.", "whole batch"),
        (structures_share, "rx.", "also serves"),
        (looked_up, "rx.", "not known"),
        (probit, "random.", "not known"),
        (inverse_cdf, "random.", "several of its entries.*categorical"),
        (metropolis, "random.", "not known"),
        (hardened, "random.", "not known"),
        (in_while, "categorical", "while_loop"),
        (shared_by_batch, "categorical", "whole batch"),
        (shared_by_loop, "categorical", "every step"),
        (used_twice, "categorical", "also serves"),
        (another_key, "categorical", "does not come from"),
    ],
)
def test_what_would_be_biased_is_refused_by_line_and_only_if_differentiated(fn, line, cause):
    mean = jax.jit(rx.expectation(lambda key, w, s: w * fn(key, s)))
    assert jax.eval_shape(jax.grad(mean, 1), KEY, 1.0, S).shape == ()
    with pytest.raises(ValueError, match=f"at {place_of(fn, line)}: .*{cause}"):
        jax.eval_shape(jax.grad(mean, 2), KEY, 1.0, S)
    if fn is not in_while:  # JAX has no gradient for that.
        skipped = rx.expectation(fn, skip=place_of(fn, line))
        assert jax.eval_shape(jax.grad(skipped, 1), KEY, S).shape == (3,)


def layer(kind, **options):
    """With weights that are given, since those that are drawn would be noise too."""
    graph, state = nnx.split(nnx.eval_shape(lambda: kind(rngs=nnx.Rngs(0), **options)))
    return nnx.merge(graph, jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), state))


OUR_HARD_STEPS = {
    "greater": lambda x: rx.greater(x, 0),
    "sign": lambda x: rx.sign(x),
    "digitize": lambda x: rx.digitize(x, np.sort(T)),
    "one_hot": lambda x: rx.one_hot(x),
    "k_hot": lambda x: rx.k_hot(x, 2),
    "gather": lambda x: rx.gather(T, x),
    "soft slots": lambda x: rx.gather_top_k(T, x, 2, hard=False),
    "switch": lambda x: rx.switch(x[:2], [jnp.sin, jnp.cos], 1.0),
    "lookup": lambda x: rx.lookup(x, np.eye(3), T),
    "take": lambda x: rx.take(T, x),
    "round": lambda x: rx.round(x),
    "quantize": lambda x: rx.quantize(x, 0.5, -2, 2),
    "sort": lambda x: rx.sort(x, hard=True),
    "rank": lambda x: rx.rank(x, hard=True),
    "match": lambda x: rx.match(jnp.outer(x, T)),
    "subset": lambda x: rx.subset(x, 2).choice,
    "solver": lambda x: rx.through_solver(lambda x: x == x.max())(x),
    "router": lambda x: layer(rxn.TopKRouter, in_features=3, num_experts=4, k=2)(x).gates,
    "vector quantiser": lambda x: layer(rxn.VectorQuantizer, num_codes=4, features=3)(x).quantized,
}


@pytest.mark.parametrize("name", OUR_HARD_STEPS)
def test_our_hard_steps_are_refused_on_noise_alone(name):
    step = OUR_HARD_STEPS[name]

    def traced(fn, **options):
        return jax.eval_shape(jax.grad(rx.expectation(fn, **options), 1), KEY, S)

    def on_noise(key, s):
        with jax.named_scope("meant"):
            return step(noisy(key, s)).sum()

    with pytest.raises(ValueError, match=r"hard step at test_expectation.py:\d+: .*surrogate"):
        traced(on_noise)
    assert traced(on_noise, skip="meant").shape == (3,)
    assert traced(lambda key, s: step(s).sum() * jax.random.normal(key)).shape == (3,)


def test_our_router_draws_a_sample():
    def routed(gate):
        router = rxn.TopKRouter(
            in_features=3, num_experts=3, k=2, gate=gate, rngs=nnx.Rngs(0), **GUMBEL
        )
        router.kernel[...] = jnp.eye(3)
        return lambda key, s: of_pair(s, router(s, rngs=key).indices)

    assert_unbiased(routed("top_k"), DISTINCT)
    with pytest.raises(ValueError, match=r"hard sample at .* not known"):
        jax.eval_shape(jax.grad(rx.expectation(routed("k_hot")), 1), KEY, S)


def td_error(key, s):
    state = noisy(key, s)
    return jnp.sum((s - lax.stop_gradient(jnp.where(state > 1, 0, state))) ** 2)


def greedy_baseline(key, s):
    key, other = jax.random.split(key)
    baseline = lax.stop_gradient(table(jnp.argmax(noisy(other, s) @ np.eye(3))))
    return table(categorical(key, s)) - baseline


def gaussian_policy(key, s):
    action = noisy(key, s)
    reward = lax.stop_gradient(T * (action > 0))
    return reward @ jax.scipy.stats.norm.logpdf(lax.stop_gradient(action), s)


def stopped_operand(key, s):
    return s @ (noisy(key, lax.stop_gradient(s)) > 0)


def cdf(x):
    return jax.scipy.stats.norm.cdf(x)


def mean_target(s):
    return s * cdf(1 - s) - jax.scipy.stats.norm.pdf(1 - s)


@pytest.mark.parametrize(
    ("fn", "exact"),
    [
        (td_error, lambda s: jnp.sum((s - mean_target(S)) ** 2)),
        (greedy_baseline, lambda s: softmax(s) @ T),
        (gaussian_policy, lambda s: T @ cdf(s)),
        (stopped_operand, lambda s: s @ cdf(S)),
    ],
)
def test_a_stopped_target_baseline_or_weight_is_a_constant(fn, exact):
    assert_unbiased(fn, exact)


def test_an_added_log_probability_is_no_policy_gradient():
    def loss(s, pair):
        first, second = jax.nn.log_softmax(s), jax.nn.log_softmax(s * (1 - pair[0]))
        return table(pair[0]) * s[pair[1]] + first[pair[0]] + second[pair[1]]

    exact = enumerated(lambda s, x: softmax(s)[x[0]] * softmax(s * (1 - x[0]))[x[1]], loss, PAIRS)
    assert_unbiased(lambda key, s: loss(s, in_calls(categorical, key, s)), exact)


def episode(key, s, draw=categorical):
    """It ends at the first action 0. Returns the end's position, and each step's records."""

    def step(state, key):
        position, running = state
        action = draw(key, logits := s * (1 + position))
        records = running, action == 0, jax.nn.log_softmax(logits)[action]
        return (position + running * action, running & (action != 0)), records

    (position, _), records = lax.scan(step, (0, True), jax.random.split(key, 2))
    return position, *records


def drawn_by_us(key, logits):
    return rx.argmax(logits, key=key, **DRAWN).astype(int)


BONUSES = {
    "where": lambda running, ends, logs: jnp.where(running, logs, 0).sum(),
    "a mean": lambda running, ends, logs: jnp.sum(running / running.sum() * logs),
    "stopped": lambda running, ends, logs: lax.stop_gradient(1.0 * running) @ logs,
    "a discount": lambda running, ends, logs: jnp.cumprod(0.9 * (1 - ends)) @ logs,
    "with data": lambda running, ends, logs: jnp.sum(T[:2] * running * logs),
}


@pytest.mark.parametrize("draw", [categorical, drawn_by_us])
@pytest.mark.parametrize("name", BONUSES)
def test_a_mask_on_an_added_log_probability_is_no_reward(name, draw):
    def fn(key, s):
        position, *records = episode(key, s, draw)
        return BONUSES[name](*records) - position

    assert jax.eval_shape(jax.grad(rx.expectation(fn), 1), KEY, S).shape == (3,)


def test_a_masked_bonus_on_an_episode_in_distrax():
    def fn(key, s):
        position, running, _, logs = episode(
            key, s, lambda key, logits: distrax().Categorical(logits).sample(seed=key)
        )
        return running @ logs - position

    def loss(s, pair):
        second = jax.nn.log_softmax(s * (1 + pair[0]))[pair[1]] - pair[1]
        return jax.nn.log_softmax(s)[pair[0]] - pair[0] + (pair[0] != 0) * second

    exact = enumerated(lambda s, x: softmax(s)[x[0]] * softmax(s * (1 + x[0]))[x[1]], loss, PAIRS)
    assert_unbiased(fn, exact)


@pytest.mark.parametrize(
    ("draw", "loss"),
    [
        (categorical, lambda end, running, logs: (end == 2) * (running @ logs)),
        (categorical, lambda end, running, logs: ((end == 2) - 0.5) * logs.sum() + end),
        (categorical, lambda end, running, logs: lax.cumsum(1.0 * running) @ logs + end),
        (drawn_by_us, lambda end, running, logs: (lax.stop_gradient(1.0 * end) * running) @ logs),
    ],
    ids=["success", "less a baseline", "steps survived", "with a mask"],
)
def test_flags_may_yet_be_a_reward(draw, loss):
    def fn(key, s):
        position, running, _, logs = episode(key, s, draw)
        return loss(position, running, logs)

    with pytest.raises(ValueError, match="REINFORCE"):
        jax.eval_shape(jax.grad(rx.expectation(fn), 1), KEY, S)


def flipped(key, s):
    return T @ bernoulli(key, chances(s))


def chosen(key, s):
    return table(choice(key, 3, p=softmax(s)))


@pytest.mark.parametrize(
    ("fn", "line"),
    [(another_key, "categorical"), (flipped, "bernoulli"), (chosen, "choice"), (probit, "> 0")],
)
def test_a_step_that_relax_revives_is_refused_on_noise(fn, line):
    relaxed, place = rx.relax(fn, ops="all"), place_of(fn, line)
    with pytest.raises(ValueError, match=f"at {place}: .*Drop rx.relax"):
        jax.eval_shape(jax.grad(rx.expectation(relaxed), 1), KEY, S)
    assert jax.eval_shape(jax.grad(rx.expectation(relaxed, skip=place), 1), KEY, S).shape == (3,)


@pytest.mark.filterwarnings("ignore:relax")
def test_relax_may_revive_the_steps_that_no_noise_reaches():
    def fn(key, s):
        return table(s.argmax()) * flipped(key, s)

    assert_unbiased(rx.relax(fn), lambda s: rx.gather(T, s) * (T @ chances(s)))


def test_reinforce_by_hand_counts_once_if_it_is_skipped():
    assert_unbiased(reinforce, lambda s: -softmax(s) @ T, skip=place_of(reinforce, "categorical"))


@pytest.mark.parametrize(
    ("first", "apart", "overlapping"),
    [
        (lambda k: jnp.split(k, 2)[0], lambda k: k[2:], lambda k: k[1:3]),
        (lambda k: jnp.flip(k)[:2], lambda k: k[:2], lambda k: k[2:]),
        (lambda k: k.reshape(2, 2)[0], lambda k: k[2:], lambda k: k[:2]),
        (
            lambda k: k.reshape(2, 2)[0],
            lambda k: k.reshape(2, 2)[1],
            lambda k: k.reshape(2, 2).T[0],
        ),
    ],
)
def test_keys_that_are_cut_from_one_array_in_two_ways(first, apart, overlapping):
    def gradient(second):
        def fn(key, s):
            keys, draw = jax.random.split(key, 4), jax.vmap(categorical, (0, None))
            return table(draw(first(keys), s)) @ table(draw(second(keys), s))

        return jax.grad(rx.expectation(fn), 1)(KEY, S)

    assert np.isfinite(gradient(apart)).all()
    with pytest.raises(ValueError, match="not independent"):
        gradient(overlapping)


def test_keys_that_are_equal_by_their_data():
    def fn(key, s, names):
        def draw(name):
            return lax.cond(name < 5, categorical, lambda *_: 1, jax.random.fold_in(key, name), s)

        return table(lax.map(draw, names)).prod()

    gradient = jax.grad(rx.expectation(fn), 1)
    distinct, equal = jnp.array([0, 1, 7, 7]), jnp.array([1, 0, 1, 7])
    jitted = quick_jit(gradient)
    assert np.isfinite(jitted(KEY, S, distinct)).all() and np.isnan(jitted(KEY, S, equal)).all()
    with pytest.raises(ValueError, match=r"at test_expectation.py:\d+: its key is equal"):
        gradient(KEY, S, equal)


def test_a_jump_behind_a_custom_rule_is_refused():
    with pytest.raises(ValueError, match=f"at {place_of(in_our_switch, 'bernoulli')}: "):
        jax.eval_shape(jax.grad(rx.expectation(in_our_switch), 1), KEY, S)
    mean = rx.expectation(lambda key, s: spike(noisy(key, s)).sum())
    with pytest.raises(ValueError, match=f"at {place_of(spike.fun, '> 0')}: .*derivative rule"):
        jax.eval_shape(jax.grad(mean, 1), KEY, S)


LABELS, SOFT_LABELS = np.array([0, 2]), np.float32([[0, 0.5, 0.5], [1, 0, 0]])
ACTIVATIONS = """relu relu6 leaky_relu elu selu celu gelu silu mish softplus hard_tanh hard_silu
hard_sigmoid sparse_plus squareplus log_sigmoid softmax log_softmax standardize logsumexp"""
ORDINARY = {name: getattr(jax.nn, name) for name in ACTIVATIONS.split()} | {
    "max-pooling": lambda x: nnx.max_pool(x[..., None], (2,)),
    "clip and sort": lambda x: jnp.sort(jnp.clip(x, -1, 1)) + lax.top_k(x, 1)[0],
    "norm": lambda x: jnp.linalg.norm(x, axis=-1),
    "a stopped target": lambda x: x * lax.stop_gradient(jnp.argmax(x @ np.eye(3))),
    "huber": lambda x: optax.huber_loss(x, SOFT_LABELS),
    "huber by hand": lambda x: jnp.where(abs(x) < 1, x**2 / 2, abs(x) - 0.5),
    "log_cosh": optax.log_cosh,
    "cosine": lambda x: optax.cosine_distance(x, x[::-1], epsilon=1e-6),
    "hinge": lambda x: optax.hinge_loss(x, 2 * SOFT_LABELS - 1),
    "binary": lambda x: optax.sigmoid_binary_cross_entropy(x, SOFT_LABELS),
    "focal": lambda x: optax.sigmoid_focal_loss(x, SOFT_LABELS, alpha=0.25),
    "cross-entropy": lambda x: optax.softmax_cross_entropy(x, SOFT_LABELS),
    "safe cross-entropy": lambda x: optax.losses.safe_softmax_cross_entropy(x, SOFT_LABELS),
    "integer labels": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, LABELS),
    "kl": lambda x: optax.kl_divergence(jax.nn.log_softmax(x), softmax(-x)),
    "kl of logs": lambda x: optax.losses.kl_divergence_with_log_targets(x, -x),
    "multiclass hinge": lambda x: optax.losses.multiclass_hinge_loss(x, LABELS),
    "sparsemax loss": lambda x: optax.losses.sparsemax_loss(x, SOFT_LABELS > 0),
    "multiclass sparsemax": lambda x: optax.losses.multiclass_sparsemax_loss(x, LABELS),
    "ntxent": lambda x: optax.ntxent(jnp.tile(x, (2, 1)), np.tile(LABELS, 2)),
    "triplet": lambda x: optax.losses.triplet_margin_loss(x, -x, x**2),
    "ctc": lambda x: optax.ctc_loss(x[None], np.zeros((1, 2)), LABELS[None, 1:], np.zeros((1, 1))),
    "safe norm": lambda x: optax.safe_norm(x, 0.5, axis=-1) + optax.safe_norm(x, 0.0),
    "safe rms": lambda x: optax.safe_root_mean_squares(x, 0.5),
    "logaddexp": lambda x: jnp.logaddexp(x, x**2),
    "simplex": lambda x: optax.projections.projection_simplex(x[0]),
    "distrax": lambda x: distrax().Categorical(x).entropy() + distrax().Bernoulli(x).entropy().T,
    "a check of probabilities": lambda x: 1.0 * (jnp.stack([p := chances(x), 1 - p]) >= 0),
    "a guard against 0": lambda x: x / jnp.where((n := jnp.linalg.norm(x)) > 0, n, 1),
    "densities with a support": lambda x: (
        stats.gamma.logpdf(jax.nn.softplus(x), 2.0) + stats.beta.logpdf(chances(x), 2.0, 2.0)
    ),
    "the likelihood of counts": lambda x: (
        stats.binom.logpmf(2, 5, chances(x)) + stats.nbinom.logpmf(2, jnp.exp(x), 0.5)
    ),
    "sinc": jnp.sinc,
    "the log of an activation": lambda x: (scale := jax.nn.elu(x) + 1) * jnp.log(scale),
    "von Mises": lambda x: distrax().VonMises(0.0, x**2).cdf(0.5),
    "a clipped gradient": jax.custom_gradient(lambda x: (x, lambda g: (g.clip(-1, 1),))),
    "a scaled gradient": rx.straight_through(jax.nn.leaky_relu, lambda x: x / 2),
    "a stopped activation": lambda x: x.sum() + lax.stop_gradient(jnp.where(x > 0, x, 0)),
    "a pseudo-label": lambda x: optax.softmax_cross_entropy_with_integer_labels(
        x, lax.stop_gradient(x.argmax(-1))
    ),
    "our pseudo-label": lambda x: optax.softmax_cross_entropy(x, lax.stop_gradient(rx.one_hot(x))),
    "our soft order": lambda x: rx.rank(x) + rx.sort(x),
    "our attention": lambda x: rx.dot_product_attention(*[x[:, None]] * 3, method="sparsemax"),
    "our soft choice": lambda x: rx.k_hot(x, 2, hard=False) + rx.greater(x, 0, hard=False),
    "the score of our structure": lambda x: rx.subset(x, 2).score,
    "our read of noisy values": lambda x: rx.gather(x.T, S) + rx.sort_by(x.T, S, hard=True).sum(),
    "ours": lambda x: rx.one_hot(x, method="sparsemax", hard=False) * x,
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_network_is_not_refused(name):
    def fn(key, s):
        key, other = jax.random.split(key)
        dropped = jnp.where(bernoulli(other, 0.9, (2, 3)), noisy(key, s) / 0.9, 0)
        return ORDINARY[name](dropped @ np.eye(3)).sum()

    assert jax.eval_shape(jax.grad(rx.expectation(fn), 1), KEY, S).shape == (3,)


def test_continuous_noise_keeps_its_ordinary_gradient():
    def fn(key, s):
        x = s + jax.random.normal(key, (3,))
        return jnp.sum(jax.nn.leaky_relu(x) + jnp.sort(x) + jax.random.gamma(key, jnp.exp(s)))

    def by_hand(key, s):
        return jax.vmap(fn, (0, None))(jax.random.split(key, 4), s).mean()

    functions = rx.expectation(fn), by_hand
    assert_close(*quick_jit(lambda: [jax.grad(f, 1)(KEY, S) for f in functions])())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rx.expectation(1.0), TypeError, "fn must be a function"),
        (lambda: rx.expectation(probit, num_samples=0), ValueError, "num_samples"),
        (lambda: rx.expectation(probit, skip="none.py")(KEY, S), ValueError, "matches no"),
        (lambda: rx.expectation(probit)(S, KEY), TypeError, "PRNG key"),
        (
            lambda: rx.expectation(lambda key, s: s)(KEY, S),
            TypeError,
            r"scalar, got shape \(3,\).*vmap",
        ),
        (lambda: rx.expectation(lambda key, s: (s[0], s))(KEY, S), TypeError, "has_aux=True"),
        (lambda: rx.expectation(probit, has_aux=True)(KEY, S), TypeError, r"\(scalar, aux\)"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()

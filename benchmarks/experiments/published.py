"""Runs `relax(ops="all")` on functions from other packages, none of which has a gradient as it is.

It needs the `integration` extra on Python 3.11. For each function it prints whether the gradient
came alive, a warning said what is left, or the package stops the gradient itself. Anything else is
a fault. Each row of `X` counts as an input, and a function is alive only if every row that can
change its result gets a gradient.
"""

import collections
import functools
import importlib
import sys
import warnings

import distrax
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rlax

import jax_relax as rx

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
TABLE = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
LABELS = np.arange(8) % 4


def rows(index):
    return jnp.asarray(TABLE)[index]


def quantize(x):
    def layer(x):
        return hk.nets.VectorQuantizer(4, 4, commitment_cost=0.25)(x, True)["encodings"]

    model = hk.transform(layer)
    return model.apply(model.init(KEY, X), KEY, x)


def haiku_embedding(x):
    model = hk.transform(lambda x: hk.Embed(4, 3, lookup_style="ONE_HOT")(x.argmax(-1)))
    return model.apply(model.init(KEY, X), KEY, x)


def environment(name, actions):
    """The next state and the reward after one step from a fresh state, for each row of logits."""

    def step(logits, key):
        gymnax = importlib.import_module("gymnax")  # It does not install beside jax 0.12.
        with jax.ensure_compile_time_eval():
            env, params = gymnax.make(name)
        env = env.with_transition_gradients() if env.supports_transition_gradients else env
        action = jax.random.categorical(key, jnp.resize(logits, actions))
        return env.step_env(key, env.reset(key, params)[1], action, params)[1:3]

    return lambda x: jax.vmap(step)(x, jax.random.split(KEY, len(x)))


def double_q(x):
    learn = functools.partial(rlax.double_q_learning, stop_target_gradients=False)
    return jax.vmap(lambda q: learn(TABLE[:, 0], 1, 0.5, 0.9, jnp.asarray(TABLE[:, 1]), q))(x)


def mixture(x):
    components = distrax.Normal(jnp.broadcast_to(TABLE[:, 0], x.shape), 1.0)
    return distrax.MixtureSameFamily(distrax.Categorical(x), components).sample(seed=KEY)


def markov_model(x):
    return distrax.HMM(
        init_dist=distrax.Categorical(x[4]),
        trans_dist=distrax.Categorical(x[:4]),
        obs_dist=distrax.Normal(jnp.asarray(TABLE[:, 0]), jnp.ones(4)),
    )


# Each takes `X`.
FUNCTIONS = {
    "distrax.Categorical.sample": lambda x: rows(distrax.Categorical(x).sample(seed=KEY)),
    "distrax.Categorical.mode": lambda x: rows(distrax.Categorical(x).mode()),
    "distrax.OneHotCategorical.sample": lambda x: distrax.OneHotCategorical(x).sample(seed=KEY),
    "distrax.OneHotCategorical.mode": lambda x: distrax.OneHotCategorical(x).mode(),
    "distrax.Bernoulli.sample": lambda x: distrax.Bernoulli(x).sample(seed=KEY),
    "distrax.Bernoulli.mode": lambda x: distrax.Bernoulli(x).mode(),
    "distrax.Softmax.sample": lambda x: rows(distrax.Softmax(x, 0.5).sample(seed=KEY)),
    "distrax.Greedy.sample": lambda x: rows(distrax.Greedy(x).sample(seed=KEY)),
    "distrax.EpsilonGreedy.sample": lambda x: rows(distrax.EpsilonGreedy(x, 0.2).sample(seed=KEY)),
    "distrax.EpsilonGreedy.probs": lambda x: distrax.EpsilonGreedy(x, 0.2).probs,
    "distrax.Multinomial.sample": lambda x: distrax.Multinomial(3, x).sample(seed=KEY),
    "distrax.Quantized.sample": lambda x: distrax.Quantized(distrax.Normal(x, 1)).sample(seed=KEY),
    "distrax.Deterministic.cdf": lambda x: distrax.Deterministic(x).cdf(0.1),
    "distrax.MixtureSameFamily.sample": mixture,
    "distrax.MixtureOfTwo.sample": lambda x: distrax.MixtureOfTwo(
        jax.nn.sigmoid(x[0, 0]), distrax.Normal(X, 1), distrax.Normal(-X, 1)
    ).sample(seed=KEY),
    "distrax.HMM.sample": lambda x: markov_model(x).sample(seed=KEY, seq_len=4)[1],
    "distrax.HMM.viterbi": lambda x: rows(markov_model(x).viterbi(X[:, 0])),
    "rlax.greedy": lambda x: rlax.greedy().probs(x),
    "rlax.epsilon_greedy": lambda x: rows(rlax.epsilon_greedy(0.2).sample(KEY, x)),
    "rlax.softmax": lambda x: rows(rlax.softmax().sample(KEY, x)),
    "rlax.categorical_sample": lambda x: rows(rlax.categorical_sample(KEY, jax.nn.softmax(x))),
    "rlax.one_hot": lambda x: rlax.one_hot(x.argmax(-1), 4),
    "rlax.batched_index": lambda x: rlax.batched_index(X, x.argmax(-1)),
    "rlax.double_q_learning": double_q,
    "rlax.tree_select": lambda x: rlax.tree_select(x[0, 0] > 0, {"a": X}, {"a": -X}),
    "haiku.VectorQuantizer": quantize,
    "haiku.Embed": haiku_embedding,
    "haiku.one_hot": lambda x: hk.one_hot(x.argmax(-1), 4),
    "haiku.multinomial": lambda x: rows(hk.multinomial(KEY, x, 2)),
    "equinox.nn.Embedding": lambda x: jax.vmap(eqx.nn.Embedding(4, 3, key=KEY))(x.argmax(-1)),
    "equinox.nn.Embedding of a top-k": lambda x: jax.vmap(eqx.nn.Embedding(4, 3, key=KEY))(
        jax.lax.top_k(x[0], 2)[1]
    ),
    "optax.hungarian_algorithm": lambda x: rows(optax.assignment.hungarian_algorithm(x[:4])[0]),
    "jax.numpy.histogram": lambda x: jnp.histogram(x, jnp.linspace(-2, 2, 5))[0],
    "jax.numpy.argpartition": lambda x: rows(jnp.argpartition(x, 1)),
    "jax.numpy.piecewise": lambda x: jnp.piecewise(x, [x < 0], [-1.0, 1.0]),
    "jax.scipy.stats.rankdata": lambda x: jax.scipy.stats.rankdata(x, "ordinal", axis=1),
    "jax.scipy.cluster.vq": lambda x: rows(jax.scipy.cluster.vq.vq(x, X[:4] + 0.1)[0]),
    "jax.scipy.ndimage.map_coordinates": lambda x: jax.scipy.ndimage.map_coordinates(
        X, [3 + x, 1 + x], order=0
    ),
    "jax.random.poisson": lambda x: jax.random.poisson(KEY, jnp.exp(x)),
    **{
        f"gymnax {name}": environment(name, actions)
        for name, actions in [
            ("CartPole-v1", 2),
            ("MountainCar-v0", 3),
            ("Acrobot-v1", 3),
            ("DeepSea-bsuite", 2),
            ("SimpleBandit-bsuite", 11),
            ("BernoulliBandit-misc", 2),
            ("GaussianBandit-misc", 2),
            ("MetaMaze-misc", 4),
            ("Breakout-MinAtar", 3),
        ]
    },
}


def is_stopped(function):
    report = rx.diagnose(function, X)
    operations = {blocker.operation for found in report.blockers.values() for blocker in found}
    return operations == {"stop_gradient"}


def rows_that_matter(function):
    """For each row of `X`, whether other numbers there change a result that is not stopped."""
    count, rng = len(jax.eval_shape(function, X)), np.random.default_rng(3)
    kept = [n for n in range(count) if not is_stopped(lambda x, n=n: function(x)[n])]
    results = jax.jit(lambda x: [function(x)[n] for n in kept])
    usual = results(X)

    def changes(row):
        other = X.copy()
        other[row] = 3 * rng.normal(size=X.shape[1])
        return not all(map(np.array_equal, results(other), usual))

    return np.array([any(changes(row) for _ in range(8)) for row in range(len(X))])


def outcome(function):
    """What `relax` makes of a function of `X`."""

    def floats(x):
        return [leaf.astype(float) for leaf in jax.tree.leaves(function(x))]

    def pulled_back(fn):
        values, pullback = jax.vjp(fn, jnp.asarray(X))
        rng = np.random.default_rng(2)
        return values, pullback([rng.normal(size=v.shape).astype(v.dtype) for v in values])[0]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (values, before), (relaxed, after) = jax.jit(
            lambda: (pulled_back(floats), pulled_back(rx.relax(floats, ops="all")))
        )()
    told = [str(warning.message) for warning in caught if str(warning.message).startswith("relax")]
    if not all(map(np.array_equal, values, relaxed)) or not np.isfinite(after).all():
        return "wrong", told
    if np.nan_to_num(before).any():
        return "alive already", told
    if after.any() and after.any(axis=1)[rows_that_matter(floats)].all():
        return "alive", told
    if after.any() or told:
        return "warned" if told else "alive in part", told
    return "behind its own stop_gradient" if is_stopped(floats) else "silent", told


if __name__ == "__main__":
    counts = collections.Counter()
    for name, function in FUNCTIONS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            result, told = outcome(function)
            counts[result] += 1
            print(f"{name:40} {result}", *told, sep="\n    ", flush=True)
    print(f"jax {jax.__version__}: {dict(counts)}")

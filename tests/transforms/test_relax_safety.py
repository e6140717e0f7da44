"""`relax` never spoils a gradient that worked, and never leaves a dead one in silence."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from checking import assert_close
from jax import lax
from jax.scipy import stats
from jax.scipy.special import xlogy
from transforms.models import place_of, quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

S, T, KEY = np.float32([0.3, 1, -0.5]), np.float32([1, 5, -2]), jax.random.key(0)
STEERED = oracles.pullback(oracles.softmax(S), T)


def table(index):
    return jnp.asarray(T)[index]


def sample(logits):
    return jax.random.categorical(KEY, logits, shape=(8,))


def policy_gradient(log_probability, draw=sample):
    def loss(s):
        action = draw(s)
        return jnp.mean(log_probability(s, action) * (table(action.astype(int)) - 10))

    return loss


def rollout(s):
    """The log-probabilities come from a second pass, after the loop."""

    def logits(state):
        return jnp.ones((*state.shape, 3)) @ (jnp.eye(3) * s) + state[..., None] * T

    def step(state, key):
        action = jax.random.categorical(key, logits(state))
        return state + 0.1 * action, (state, action)

    states, actions = lax.scan(step, 0.0, jax.random.split(KEY, 4))[1]
    log_probabilities = jnp.take_along_axis(jax.nn.log_softmax(logits(states)), actions[:, None], 1)
    return log_probabilities.sum() * table(actions).sum()


def coin(s):
    return jax.random.bernoulli(KEY, jax.nn.sigmoid(s))


SCORE_FUNCTIONS = {
    "log_softmax": policy_gradient(lambda s, a: jax.nn.log_softmax(s)[a]),
    "a one-hot": policy_gradient(lambda s, a: jax.nn.one_hot(a, 3) @ jax.nn.log_softmax(s)),
    "the log of a probability": policy_gradient(lambda s, a: jnp.log(jax.nn.softmax(s)[a] + 1e-9)),
    "a cross-entropy": policy_gradient(
        lambda s, a: -optax.softmax_cross_entropy_with_integer_labels(jnp.tile(s, (8, 1)), a)
    ),
    "an importance weight": policy_gradient(
        lambda s, a: jax.nn.softmax(s)[a] / lax.stop_gradient(jax.nn.softmax(s)[a])
    ),
    "Gumbel noise by hand": policy_gradient(
        lambda s, a: jax.nn.log_softmax(s / 2)[a],
        lambda s: jnp.argmax(s / 2 + jax.random.gumbel(KEY, (3,))),
    ),
    "choice": policy_gradient(
        lambda s, a: jax.nn.log_softmax(s)[a],
        lambda s: jax.random.choice(KEY, 3, (8,), p=jax.nn.softmax(s)),
    ),
    "bernoulli": policy_gradient(lambda s, b: optax.sigmoid_binary_cross_entropy(s, b), coin),
    "a uniform by hand": policy_gradient(
        lambda s, b: jnp.log(jnp.where(b, jax.nn.sigmoid(s), 1 - jax.nn.sigmoid(s))),
        lambda s: jax.random.uniform(KEY, (3,)) < jax.nn.sigmoid(s),
    ),
    "xlogy": policy_gradient(lambda s, a: xlogy(jax.nn.one_hot(a, 3), jax.nn.softmax(s)).sum(-1)),
    "epsilon-greedy": policy_gradient(lambda s, a: jnp.log(0.9 * jax.nn.softmax(s)[a] + 0.03)),
    "normalised already": policy_gradient(lambda s, a: s[a]),
    "a row of the logits": lambda s: policy_gradient(
        lambda x, a: x[1, a] - jax.nn.logsumexp(x[1]), lambda x: sample(x[1])
    )(jnp.outer(T, s)),
    "logpmf": policy_gradient(lambda s, b: stats.bernoulli.logpmf(b, jax.nn.sigmoid(s)), coin),
    "a stable cross-entropy": policy_gradient(
        lambda s, b: jnp.maximum(s, 0) - s * b + jnp.log1p(jnp.exp(-abs(s))), coin
    ),
    "powers": policy_gradient(
        lambda s, b: jnp.log(jax.nn.sigmoid(s) ** (1.0 * b) * jax.nn.sigmoid(-s) ** (1.0 - b)), coin
    ),
    "a weighted one-hot": lambda s: (
        lambda a: jnp.sum(table(a)[:, None] * jax.nn.one_hot(a, 3) * jax.nn.log_softmax(s))
    )(sample(s)),
    "a clipped ratio": lambda s: (
        lambda a, logs: jnp.mean(
            table(a) * jnp.exp(logs[a] - lax.stop_gradient(logs[a])).clip(0, 2)
        )
    )(sample(s), jax.nn.log_softmax(s)),
    "a stopped reward, and an entropy bonus": lambda s: (
        lambda a, logs: jnp.mean(lax.stop_gradient(table(a)) * logs[a] - 0.01 * logs[a])
    )(sample(s), jax.nn.log_softmax(s)),
    "a greedy baseline": lambda s: (
        lambda a: jnp.mean((table(a) - table(s.argmax())) * jax.nn.log_softmax(s)[a])
    )(sample(s)),
    "a rollout": rollout,
}


@pytest.mark.parametrize("name", SCORE_FUNCTIONS)
def test_a_score_function_is_left_alone(name):
    loss = SCORE_FUNCTIONS[name]
    texts = (jax.jit(jax.grad(f)).lower(S).as_text() for f in (loss, rx.relax(loss, ops="all")))
    assert len(set(texts)) == 1
    assert rx.diagnose(loss, S).live == ["s"]


def mixture(s):
    logits, means = jnp.split(jnp.concatenate([s, s * T]), 2)
    return jnp.sum(means[sample(logits)] * np.arange(8)) + jax.nn.log_softmax(logits).sum(), ()


def markov_chain(s):
    transitions = jax.nn.log_softmax(jnp.outer(s, T))
    return table(jax.random.categorical(KEY, transitions[sample(transitions[0])])).sum(), ()


@pytest.mark.parametrize(
    "loss",
    [
        lambda s: ((jax.nn.softmax(s)[sample(s)] * table(sample(s))).sum(), ()),
        lambda s: ((s * T)[sample(s)].sum(), ()),
        lambda s: (
            lambda a: (table(a).sum() + jax.nn.log_softmax(s).sum(), jax.nn.log_softmax(s)[a])
        )(sample(s)),
        lambda s: (jax.nn.log_softmax(s)[s.argmax()] * table(s.argmax()), ()),
        lambda s: (lambda a: (jnp.sum((a > 0) * (table(a) - 0.01 * jax.nn.log_softmax(s)[a])), ()))(
            sample(s)
        ),
        markov_chain,
        mixture,
        lambda s: (lambda a: ((table(a) + 1e-3 * s[a] ** 2).sum(), ()))(sample(s)),
    ],
    ids=[
        "a gate",
        "a table",
        "only reported",
        "no sample",
        "a masked reward with a bonus",
        "a Markov chain",
        "a mixture",
        "a penalty",
    ],
)
def test_other_uses_of_the_logits_are_no_score_function(loss):
    plain, relaxed = quick_jit(
        lambda s: [jax.grad(f, has_aux=True)(s)[0] for f in (loss, rx.relax(loss))]
    )(S)
    assert np.abs(relaxed - plain).max() > 1e-2


def distances(s):
    return jnp.linalg.norm(s - jnp.stack([S, -S, 2 * S]), axis=-1)


POLES = {
    "a probability of 0": lambda s: table(
        jnp.log(jax.nn.softmax(s) * np.array([1, 1, 0])).argmax()
    ),
    "a distance of 0": lambda s: table(distances(s).argmin()),
    "an infinite row": lambda s: jnp.array([1, 5, jnp.inf])[s.argmax()],
    "a read out of range": lambda s: jnp.take(T, s.argmax() + 1),
    "a NaN branch": lambda s: lax.switch(s.argmax(), [jnp.sin, jnp.cos, jnp.sqrt], -1.0),
}


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("name", POLES)
def test_a_pole_on_a_revived_path_spoils_nothing(name, forward_mode):
    relaxed = rx.relax(lambda s: s.sum() + POLES[name](s), forward_mode=forward_mode)
    gradient = quick_jit((jax.jacfwd if forward_mode else jax.grad)(relaxed))(S)
    assert np.isfinite(gradient).all() and np.abs(gradient - 1).max() > 1e-2
    if name == "a probability of 0":
        assert_close(gradient - 1, [*oracles.pullback(oracles.softmax(S[:2]), T[:2]), 0])


@pytest.mark.parametrize(
    "term",
    [
        lambda s: table(jnp.where(S > 0, s @ jnp.eye(3).at[:, 2].set(jnp.nan), -jnp.inf).argmax()),
        lambda s: table((s * np.array([1, np.nan, 1])).argmax()),
        lambda s: jnp.sqrt(table(s.argmax()) - 5),
    ],
    ids=["NaN padding", "NaN scores", "a pole afterwards"],
)
def test_a_nan_that_cannot_be_avoided_is_dropped(term):
    assert_close(quick_jit(jax.grad(rx.relax(lambda s: s.sum() + term(s))))(S), np.ones(3))


def test_a_sample_of_a_greedy_policy_has_the_gradient_of_its_argmax():
    relaxed = rx.relax(lambda s: table(sample(jnp.log(jax.nn.one_hot(s.argmax(), 3)))).mean())
    assert_close(quick_jit(jax.grad(relaxed))(S), STEERED)


def cast(s):
    position = jax.nn.one_hot(s.argmax(), 3) @ np.float32([2, 0, 1])
    return table(position.astype(int))


def threshold(s):
    return jnp.sum(T * (s > 0))


def after_a_loop(s):
    scores = lax.while_loop(lambda x: x.sum() < 5, lambda x: 2 * x, s)
    return s.sum() + table(scores.argmax())


def before_a_loop(s):
    return s.sum() + lax.while_loop(lambda x: x < 9, lambda x: 2 * x, table(s.argmax()))


def in_a_loop(s):
    def step(count):
        return count + 1 + jnp.argmax(s * count)

    return s.sum() + table(lax.while_loop(lambda count: count < 2, step, 0))


def walk(s):
    def step(position, scale):
        return (position + jnp.argmax(s * scale)) % 3, None

    return table(lax.scan(step, 0, T)[0])


def mask(s):
    visited = s.argmax() == jnp.arange(3)
    return jax.nn.softmax(jnp.where(visited, -1e9, T))[0]


def into_a_rule(s):
    read = jax.custom_jvp(table)
    read.defjvp(lambda args, _: (read(*args), 0.0))
    return read(s.argmax())


def into_a_callback(s):
    row = table(s.argmax())
    return row + jax.pure_callback(np.sin, row, row)


def on_devices(s):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    specs = {"mesh": mesh, "in_specs": jax.P(), "out_specs": jax.P()}
    return jax.shard_map(lambda s: 1.0 * jnp.argmax(s), **specs)(s)


def truth_value(s):
    return jnp.sum(T * s.astype(bool))


def both(s):
    return table(lax.top_k(jnp.round(s), 1)[1]).sum()


@pytest.mark.parametrize(
    ("fn", "line", "next_step"),
    [
        (cast, "astype", "ops=('argmax', 'round')"),
        (threshold, "> 0", "ops=('argmax', 'compare')"),
        (both, "round", "ops=('argmax', 'top_k', 'round')"),
        (truth_value, "astype", "rx.gate"),
        (after_a_loop, "while_loop", "jax.lax.scan"),
        (before_a_loop, "while_loop", "jax.lax.scan"),
        (in_a_loop, "argmax", "jax.lax.scan"),
        (walk, "% 3", "rx.expectation"),
        (mask, "argmax", "rx.one_hot"),
        (into_a_rule, "return read", "rx.one_hot"),
        (into_a_callback, "pure_callback", "rx.through_solver"),
        (on_devices, "argmax", "function that is mapped"),
    ],
)
def test_what_is_left_gives_one_warning_with_the_line_and_the_next_step(fn, line, next_step):
    with pytest.warns(UserWarning) as caught:
        gradient = quick_jit(jax.grad(rx.relax(fn)))(S)
    (message,) = (str(warning.message) for warning in caught)
    assert "gradient of s " in message and f"{place_of(fn, line)}:" in message
    assert next_step in message
    assert np.isfinite(gradient).all()
    if fn is not into_a_callback:
        assert ("rx.relax" in str(rx.diagnose(fn, S))) == next_step.startswith("ops")


def test_an_index_that_is_used_outside_gives_a_warning():
    with pytest.warns(UserWarning, match="returned as an integer"):
        jax.grad(lambda s: table(rx.relax(jnp.argmax)(s)))(S)


@pytest.mark.parametrize(
    "differentiate",
    [
        jax.grad,
        lambda f, argnums: jax.grad(jax.jit(f), argnums),
        lambda f, argnums: jax.jit(jax.grad(jax.checkpoint(f), argnums)),
        lambda f, argnums: jax.grad(
            lambda w, x: lax.map(lambda x: f(w, x), x[None]).sum(), argnums
        ),
        lambda f, argnums: jax.grad(lambda w, x: jax.vmap(f)(w[None], x[None]).sum(), argnums),
    ],
    ids=["eager", "of jit", "of checkpoint", "of scan", "of vmap"],
)
def test_only_an_input_that_is_differentiated_gives_a_warning(differentiate):
    relaxed = rx.relax(lambda w, x: jnp.sum(w * (x > 0)))
    assert_close(differentiate(relaxed, 0)(T, S), 1.0 * (S > 0))
    with pytest.warns(UserWarning, match="gradient of x ") as caught:
        differentiate(relaxed, 1)(T, S)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda s: (table(jnp.round(lax.stop_gradient(s)).astype(int)).sum(), ()),
        lambda s: (lax.stop_gradient(threshold(s)), ()),
        lambda s: (jnp.float32(1), jnp.mean(s > 0)),
        lambda s: (s.sum(), walk(s)),
        lambda s: (s.sum() + threshold(s), ()),
    ],
    ids=["stopped before", "stopped after", "a metric", "a lost metric", "another path"],
)
def test_no_warning_without_cause(loss):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(jax.grad(rx.relax(loss), has_aux=True), S)
    assert not caught


def test_a_loop_over_data_stays_out_of_the_way():
    def loss(s, data):
        return table(jnp.argmax(s * lax.while_loop(lambda x: x < 1, lambda x: 2 * x, data)))

    assert_close(quick_jit(jax.grad(rx.relax(loss)))(S, 0.25), STEERED)


@pytest.mark.parametrize("transform", [lambda f, x: rx.relax(f)(x), rx.diagnose])
def test_inside_a_haiku_transform_is_refused(transform):
    hk = pytest.importorskip("haiku")
    with pytest.raises(ValueError, match=r"inside hk\.transform.*apply"):
        hk.transform(lambda x: transform(lambda x: table(hk.Linear(3)(x).argmax()), x)).init(KEY, S)


def test_a_pure_function_inside_a_haiku_transform_is_relaxed():
    hk = pytest.importorskip("haiku")
    model = hk.transform(
        lambda: rx.relax(lambda s: table(s.argmax()))(hk.get_parameter("s", (3,), init=jnp.zeros))
    )
    assert_close(jax.grad(model.apply)({"~": {"s": S}}, None)["~"]["s"], STEERED)

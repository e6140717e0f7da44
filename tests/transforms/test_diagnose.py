"""`diagnose` names the inputs that get no gradient, and the line that is to blame."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close
from flax import nnx
from jax import lax
from oracles import normal
from transforms.models import STORIES, place_of, quick_jit

import jax_relax as rx

PARAMS = {"s": normal(0, 5), "u": normal(1, 5)}
KEY, ONES = jax.random.key(0), jax.nn.initializers.ones


def diagnose(fn):
    return rx.diagnose(lambda p: fn(p["s"], p["u"]), PARAMS)


def starved(loss, params, *data):
    """The oracle: the paths whose gradient JAX finds to be zero."""
    gradients = jax.tree.leaves_with_path(quick_jit(jax.grad(loss))(params, *data))
    return [jax.tree_util.keystr(path) for path, gradient in gradients if not np.any(gradient)]


@pytest.mark.quick
@pytest.mark.parametrize("name", STORIES)
def test_the_stories(name):
    loss, params, data, cut_off = STORIES[name]
    report = rx.diagnose(loss, params, *data)
    assert report.cut_off == cut_off == starved(loss, params, *data)
    assert f"argmax at {place_of(loss, 'jnp.argmax')}\n" in str(report)
    for fixed in rx.relax(loss), functools.partial(loss, by_hand=True):
        assert len(rx.diagnose(fixed, params, *data).live) == len(params)


def no_gradient_for_first(rule):
    product = jax.custom_vjp(jnp.multiply)
    product.defvjp(lambda s, u: (s * u, s), lambda s, g: (rule(s), g * s))
    return product


@jax.custom_jvp
def with_index(x):
    return x, jnp.argmax(x)


with_index.defjvp(lambda x, t: (with_index(*x), (t[0], np.zeros((), jax.dtypes.float0))))

BLOCKERS = [
    ("argmax", "rx.gather", lambda s, u: u[jnp.argmax(s)]),
    ("argmin", "rx.argmin", lambda s, u: u * s.argmin()),
    ("top_k indices", "rx.gather_top_k", lambda s, u: u[lax.top_k(s, 2)[1]]),
    ("sort indices", "rx.sort_by", lambda s, u: u[jnp.argsort(s)[:2]]),
    ("sort indices", "rx.rank", lambda s, u: lax.sort_key_val(s, u)[1][:2]),
    ("sampling (jax.random.categorical)", "gumbel", lambda s, u: u[jax.random.categorical(KEY, s)]),
    (
        "sampling (jax.random.bernoulli)",
        "rx.gate",
        lambda s, u: u * jax.random.bernoulli(KEY, s**2),
    ),
    ("sampling (jax.random.choice)", "gumbel", lambda s, u: jax.random.choice(KEY, u, p=s**2)),
    ("comparison (>)", "rx.where(rx.greater(", lambda s, u: jnp.where(s > 0, u, -u)),
    ("comparison (==)", "rx.one_hot", lambda s, u: u * (s == s.max())),
    ("comparison (<)", "rx.switch", lambda s, u: lax.cond(s[0] < 0, jnp.sin, abs, u)),
    ("round", "rx.round", lambda s, u: u * jnp.round(9 * s)),
    ("floor", "rx.floor", lambda s, u: u * jnp.floor(9 * s)),
    ("ceil", "rx.ceil", lambda s, u: u * jnp.ceil(9 * s)),
    ("sign", "rx.sign", lambda s, u: u * jnp.sign(s)),
    ("heaviside", "rx.gate", lambda s, u: u * jnp.heaviside(s, 0.0)),
    ("digitize", "rx.digitize", lambda s, u: u * jnp.digitize(s, jnp.array([-1.0, 0.0]))),
    ("searchsorted", "rx.digitize", lambda s, u: u * jnp.searchsorted(jnp.arange(3.0) - 1, s)),
    ("cast to bool", "rx.gate", lambda s, u: u * s.astype(bool)),
    ("cast to integer", "rx.take", lambda s, u: u[s.astype(int)]),
    ("stop_gradient", "probably meant", lambda s, u: u * lax.stop_gradient(s)),
    ("stop_gradient", "probably meant", lambda s, u: u * lax.stop_gradient(jnp.round(9 * s))),
    ("stop_gradient", "probably meant", lambda s, u: u * lax.stop_gradient(s.argmax())),
    ("stop_gradient", "meant", lambda s, u: u * lax.select(True, lax.stop_gradient(s), s)),
    ("argmax", "rx.gather", lambda s, u: u[jnp.argmax(jax.nn.softmax(jax.nn.leaky_relu(s)))]),
    ("custom derivative rule", "meant", lambda s, u: no_gradient_for_first(lambda _: None)(s, u)),
    ("custom derivative rule", "meant", lambda s, u: no_gradient_for_first(jnp.zeros_like)(s, u)),
]


@pytest.mark.quick
@pytest.mark.parametrize(("operation", "fix", "fn"), BLOCKERS, ids=[b[0] for b in BLOCKERS])
def test_each_blocker_is_named_with_its_line_and_fix(operation, fix, fn):
    report = diagnose(fn)
    assert report.cut_off == ["['s']"] == starved(lambda p: fn(p["s"], p["u"]).sum(), PARAMS)
    assert report.live == ["['u']"]
    (blocker,) = report.blockers["['s']"]
    assert f"{operation} at test_diagnose.py:{fn.__code__.co_firstlineno}\n" in str(report)
    assert fix in blocker.fix


@pytest.mark.parametrize(
    ("fn", "advice"),
    [
        (lambda s, u: u[s.argmax() - 1], "rx.relax\n"),
        (lambda s, u: jnp.cumprod((s.argmax() != 0) * u).sum(), "rx.relax\n"),
        (lambda s, u: u[jnp.argsort(s)], "rx.relax with ops=('argmax', 'sort')\n"),
        (
            lambda s, u: u[jnp.round(u[s.argmax()]).astype(int)],
            "rx.relax with ops=('argmax', 'round')\n",
        ),
        (
            lambda s, u: s.sum() + (s.argmax() == 1) * u.sum(),
            "rx.relax\n",
        ),
        (lambda s, u: s.argmax(), None),
        (lambda s, u: u * s.astype(bool), None),
    ],
)
def test_relax_is_advised_only_as_it_would_help(fn, advice):
    fix = diagnose(fn).blockers["['s']"][0].fix + "\n"
    assert fix.endswith(advice) if advice else "rx.relax" not in fix


def test_a_choice_is_named_and_the_checks_around_it_are_not():
    def checked(s, u):
        is_valid = jnp.all(jnp.isfinite(s)) & jnp.all(jnp.exp(s) >= 0)
        return u[jnp.where(is_valid, jax.random.categorical(KEY, s), -1)]

    (first,) = diagnose(checked).blockers["['s']"]
    assert first.operation.startswith("sampling") and "rx.relax" in first.fix


def best_span(s, u):
    table = jnp.where(np.tri(5).T, s[:, None] + u[None], -jnp.inf)
    return 1.0 * jnp.unravel_index(table.argmax(), (5, 5))[1]


def best_path(s, u):
    def forward(totals, emitted):
        table = totals[:, None] + jnp.outer(u, u)
        return table.max(0) + emitted, table.argmax(0)

    totals, pointers = lax.scan(forward, s, jnp.outer(s, s))
    return 1.0 * lax.scan(lambda i, row: (row[i], i), totals.argmax(), pointers, reverse=True)[1]


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (best_span, ["span"]),
        (best_path, ["viterbi"]),
        (lambda s, u: jax.vmap(best_path)(s[None], u[None]), ["viterbi"]),
        (lambda s, u: 1.0 * (s[:, None] + u[None]).argmax(0), []),
        (lambda s, u: 1.0 * (jnp.diag(s) - u.max()).argmax(), []),
    ],
)
def test_a_search_over_structures_is_told_its_function(fn, names):
    report = str(diagnose(fn))
    assert "argmax" in report
    assert [name for name in ("span", "viterbi") if f"rx.{name}(" in report] == names


def test_a_surrogate_that_ignores_an_argument_is_named():
    report = diagnose(rx.straight_through(jnp.multiply, lambda s, u: u))
    assert report.cut_off == ["['s']"] and "surrogate ignores" in str(report)
    assert "stop_gradient" not in str(report)


def test_a_callback_cannot_be_differentiated():
    def solved(s):
        return jax.pure_callback(np.sign, s, s)

    report = diagnose(lambda s, u: u * solved(s))
    assert report.cut_off == ["['s']"] and "rx.through_solver" in str(report)
    assert not diagnose(lambda s, u: u * rx.through_solver(solved)(s)).cut_off


STEPS = {
    "gate": lambda s, u: u * rx.gate(s),
    "sampled gate": lambda s, u: u * rx.gate(s, method="reinmax", key=KEY),
    "two classes": lambda s, u: u * rx.gate(s, method="gumbel_rao", key=KEY),
    "comparison": lambda s, u: rx.where(rx.greater_equal(s, u), 1.0, 2.0),
    "sign": lambda s, u: u * rx.sign(s),
    "digitize": lambda s, u: rx.digitize(s, jnp.sort(u)),
    "switch": lambda s, u: rx.switch(s[:2], [lambda: u, lambda: 2 * u]),
    "rounding": lambda s, u: rx.round(s) * rx.floor(u) + rx.ceil(s),
    "quantize": lambda s, u: rx.quantize(s, jnp.exp(u), -1, 1, key=KEY),
    "sort_by": lambda s, u: rx.sort_by(u, s, hard=True),
    "rank and median": lambda s, u: rx.rank(s, hard=True) * rx.median(u, method="sparsemax"),
    "match": lambda s, u: rx.match(jnp.outer(s, u))[0, :2],
    "solver": lambda s, u: u * rx.through_solver(lambda s: s == s.max(), step=3)(s),
    "hard_concrete": lambda s, u: rx.hard_concrete(KEY, s) + rx.hard_concrete_l0(u),
}


@pytest.mark.parametrize("name", STEPS)
def test_our_own_steps_raise_no_alarm_and_pass_through_relax(name):
    assert diagnose(STEPS[name]).live == ["['s']", "['u']"]

    def gradients(fn):
        return quick_jit(jax.grad(lambda p: fn(p["s"], p["u"]).sum()))(PARAMS)

    assert_close(gradients(rx.relax(STEPS[name], ops="all")), gradients(STEPS[name]))


def pick(s, u):
    return u[jnp.argmax(s)]


def two_steps_late(s, u):
    def step(carry, _):
        return (jnp.argmax(s), carry[0]), u[carry[1]]

    return lax.scan(step, (0, 0), length=4)[1]


def in_shard_map(s, u):
    mesh = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(pick, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(s, u)


def through_a_ref(s, u):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = pick(s, u)
    return ref[...]


NESTINGS = {
    "jit": (jax.jit(pick), pick),
    "checkpoint": (jax.checkpoint(pick), pick),
    "vmap": (lambda s, u: jax.vmap(pick)(s[None], u[None]), pick),
    "scan": (lambda s, u: lax.scan(lambda c, _: (c + pick(s, u), c), 0.0, length=2)[1], pick),
    "scan carry": (two_steps_late, two_steps_late),
    "while_loop": (
        lambda s, u: u[lax.while_loop(lambda i: i < 1, lambda i: pick(s, jnp.arange(5)), 0)],
        pick,
    ),
    "cond": (lambda s, u: lax.cond(True, pick, lambda s, u: u[0], s, u), pick),
    "shard_map": (in_shard_map, pick),
    "ref": (through_a_ref, pick),
    "before a custom rule": (lambda s, u: jax.nn.relu(pick(s, u)), pick),
    "inside a custom rule": (lambda s, u: u[with_index(s)[1]], with_index.fun),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_it_sees_through(name):
    fn, culprit = NESTINGS[name]
    report = diagnose(fn)
    assert (report.cut_off, report.live) == (["['s']"], ["['u']"])
    assert f"argmax at {place_of(culprit, 'argmax')}\n" in str(report)


def test_a_while_loop_blocks_by_its_condition_and_where_jax_grad_refuses_it():
    def fn(s, u):
        return lax.while_loop(lambda c: c < s[0], lambda c: c + u[0] ** 2, 0.0)

    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(fn, 1)(PARAMS["s"], PARAMS["u"])
    blockers = diagnose(fn).blockers
    assert [[b.operation for b in found] for found in blockers.values()] == [
        ["comparison (<)"],
        ["while_loop"],
    ]
    report = diagnose(lambda s, u: u * fn(lax.stop_gradient(s), lax.stop_gradient(u)) * s)
    assert report.live == ["['s']", "['u']"]


@pytest.mark.parametrize(
    ("fn", "operation"),
    [
        (lambda x: jnp.round(x / x.max()) * x.max(), "round"),
        (lambda x: jnp.where(x[:2] > 0, x[2:], 0), "comparison (>)"),
    ],
)
def test_a_step_is_named_though_its_input_has_another_path(fn, operation):
    report = rx.diagnose(fn, normal(0, 4))
    assert report.partly_blocked == ["x"]
    assert [blocker.operation for blocker in report.blockers["x"]] == [operation]


def test_measure_shows_a_saturated_or_starved_input():
    def loss(p, rows):
        return jnp.sum(jnp.tanh(100 + p["s"]) + p["u"][rows] ** 2), p["s"]

    rows = np.array([0, 1, 1, 0, 0])
    report = rx.diagnose(loss, PARAMS, rows)
    assert report.live == ["['s']", "['u']"]
    saturated, starved = report.measure().values()
    assert saturated == (0, 1)
    assert_close(starved.norm, np.hypot(6 * PARAMS["u"][0], 4 * PARAMS["u"][1]))
    assert starved.zeros == 0.6
    assert rx.diagnose(jax.nn.softmax, PARAMS["s"]).measure()["x"].norm > 0.01
    with pytest.raises(TypeError, match="arrays, not shapes"):
        rx.diagnose(jnp.sum, jax.ShapeDtypeStruct((3,), "f4")).measure()


def test_a_cached_library_function_is_blamed_on_each_caller():
    def twice(s, u):
        first = jnp.argsort(s)
        second = jnp.argsort(u)
        return 1.0 * (first + second)

    places = [str(blocker.place) for (blocker,) in diagnose(twice).blockers.values()]
    assert places == [place_of(twice, "first ="), place_of(twice, "second =")]


@pytest.mark.parametrize(
    "fn",
    [
        lambda s, u: u,
        lambda s, u: u + jnp.zeros_like(s),
        lambda s, u: jax.jit(lambda s, u: (jnp.argmax(s), u))(s, u)[1],
        lambda s, u: lax.scan(lambda c, _: (u, None), s, length=2)[0],
        lambda s, u: lax.optimization_barrier((s, u))[1],
    ],
)
def test_unused_inputs_are_listed_apart(fn):
    report = diagnose(fn)
    assert (report.cut_off, report.unused, report.live) == ([], ["['s']"], ["['u']"])
    assert str(report) == "Unused: 1 of 2 float inputs do not influence the output.\n  ['s']"


@pytest.mark.parametrize(
    "blocked",
    [
        pick,
        lambda s, u: (u + s + jnp.round(s)).mean(),
        lambda s, u: jnp.sum(u * (s > 0)),
        lambda s, u: jnp.sum(u * jnp.round(s)),
    ],
)
def test_weight_decay_does_not_hide_a_blocker(blocked):
    report = diagnose(lambda s, u: blocked(s, u) + 1e-4 * jnp.sum(s**2))
    assert (report.cut_off, report.partly_blocked, report.live) == ([], ["['s']"], ["['u']"])
    assert str(report).startswith("Partly blocked: 1 of 2")


def test_what_is_returned_beside_the_loss_trains_nothing():
    assert diagnose(lambda s, u: (pick(s, u), {"scores": s})).cut_off == ["['s']"]
    assert diagnose(lambda s, u: (u.sum(), s.sum())).live == ["['s']", "['u']"]


def test_an_integer_output_has_no_gradient():
    assert diagnose(lambda s, u: jnp.argmax(s)).cut_off == ["['s']"]


@rx.custom_gradient
def rounded(x):
    return jnp.round(x), lambda upstream: upstream


HEALTHY = {
    "accuracy as aux": lambda s, u: (s @ u, jnp.mean(jnp.argmax(s) == 1)),
    "accuracy in a dict": lambda s, u: {"loss": s @ u, "right": 1.0 * (jnp.argmax(s) == 1)},
    "predictions": lambda s, u: (s * u, jnp.argmax(s)),
    "activations": lambda s, u: jax.nn.elu(s) + jax.nn.leaky_relu(u) + jax.nn.hard_tanh(s * u),
    "a ReLU by hand": lambda s, u: s * (s > 0) + jnp.sign(u) * jnp.log1p(abs(u)),
    "a ReLU from a step": lambda s, u: u * s * jnp.heaviside(s, 0.0),
    "losses": lambda s, u: optax.huber_loss(s, u) + jax.nn.logsumexp(s) + jax.nn.softplus(u),
    "sorted values": lambda s, u: jnp.sort(s)[:2] + lax.top_k(u, 2)[0] + jnp.median(s),
    "interpolation": lambda s, u: jnp.interp(s, jnp.arange(5.0), u),
    "reparameterised samples": lambda s, u: jax.random.triangular(KEY, -9, s, 9 + u),
    "straight-through by hand": lambda s, u: u * (s + lax.stop_gradient(jnp.round(s) - s)),
    "argmax": lambda s, u: rx.argmax(s) + rx.argmin(u, hard=False),
    "one_hot": lambda s, u: rx.one_hot(s, temperature=u[0] ** 2),
    "gather": lambda s, u: rx.gather(u, s, method="reinmax", key=KEY),
    "soft gather": lambda s, u: rx.gather(u, s, hard=False, where=np.arange(5) > 0),
    "forward mode": lambda s, u: rx.gather(u, s, forward_mode=True),
    "k_hot": lambda s, u: u * rx.k_hot(s, 2, method="sparsemax"),
    "gather_top_k": lambda s, u: rx.gather_top_k(u, s, 2),
    "lookup": lambda s, u: rx.lookup(s[None], jnp.outer(u, u)),
    "take": lambda s, u: rx.take(u, s),
    "entmax": lambda s, u: rx.entmax(s, alpha=1 + u[0] ** 2),
    "gumbel_softmax": lambda s, u: u * rx.gumbel_softmax(KEY, s, hard=True),
    "sparsemax_loss": lambda s, u: rx.sparsemax_loss(s * u, 1),
    "straight_through": lambda s, u: u * rx.straight_through(jnp.sign, jnp.tanh)(s),
    "custom_gradient": lambda s, u: u * rounded(s),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    assert str(diagnose(HEALTHY[name])) == "Every float input can receive a gradient (2 of 2)."


def test_our_own_functions_hide_no_earlier_blocker():
    def fn(s, u):
        return rx.gather(u, u * jnp.sign(s))

    (blocker,) = diagnose(fn).blockers["['s']"]
    assert (blocker.operation, str(blocker.place)) == ("sign", place_of(fn, "sign"))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(11, 8)
        x = embed(tokens)
        for _ in range(2):
            attention = nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(8)(nn.gelu(nn.Dense(16)(nn.RMSNorm()(x))))
        return optax.softmax_cross_entropy_with_integer_labels(embed.attend(x), tokens).mean()


def test_a_linen_transformer_given_as_shapes_is_healthy():
    tokens = jax.ShapeDtypeStruct((2, 6), jnp.int32)
    params = jax.eval_shape(Transformer().init, KEY, tokens)
    report = rx.diagnose(Transformer().apply, params, tokens, rngs={"dropout": KEY})
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
    assert report.live == paths


class Router(nnx.Module):
    def __init__(self, rngs):
        self.gates = nnx.List([nnx.Linear(5, 4, kernel_init=ONES, rngs=rngs)])
        self.experts, self.norm = (
            nnx.Embed(4, 3, embedding_init=ONES, rngs=rngs),
            nnx.BatchNorm(3, rngs=rngs),
        )
        self.dropout, self.spare = nnx.Dropout(0.5, rngs=rngs), nnx.Param(jnp.zeros(1))
        self.tied = self.experts

    def __call__(self, x):
        expert = self.gates[0](self.dropout(x)).argmax(-1)
        return self.norm(self.tied(expert)).sum()


def test_an_nnx_model_is_read_and_not_changed():
    model = Router(nnx.Rngs(0))
    report = rx.diagnose(lambda model, x: model(x), model, normal(0, 2, 5))
    assert report.cut_off == ["gates[0].bias", "gates[0].kernel"]
    assert report.unused == ["spare"]
    assert report.live == ["experts.embedding", "norm.bias", "norm.scale"]
    assert place_of(Router.__call__, "argmax") in str(report)
    assert model.dropout.rngs.count[...] == 0


def test_an_nnx_state_and_a_model_as_the_function():
    model, x = Router(nnx.Rngs(0)), normal(0, 2, 5)
    report = rx.diagnose(lambda state, graph: nnx.merge(graph, state)(x), *nnx.split(model)[::-1])
    assert report.cut_off == ["['gates'][0]['bias']", "['gates'][0]['kernel']"]
    assert rx.diagnose(model, x).cut_off == ["x"]


def test_argnums_and_arguments_that_are_not_arrays():
    def loss(params, scores, mode, scale=1.0, *, rows, fn=None):
        return params["u"][:rows][jnp.argmax(scores * scale)] if mode == "hard" else fn(scores)

    args = {"u": PARAMS["u"], "steps": 3}, PARAMS["s"], "hard", 2.0
    assert rx.diagnose(loss, *args, rows=5).live == ["['u']"]
    assert rx.diagnose(loss, *args, argnums=-3, rows=5).cut_off == ["scores"]
    report = rx.diagnose(loss, *args, argnums=(0, 1, 3), rows=5, fn=abs)
    assert (report.cut_off, report.live) == (["scores", "scale"], ["params['u']"])


def test_the_function_is_not_run():
    calls = []

    def loss(s):
        jax.debug.callback(calls.append, s)
        return s.sum()

    assert rx.diagnose(loss, PARAMS["s"]).live == ["s"]
    jax.effects_barrier()
    assert not calls


@pytest.mark.parametrize(
    ("args", "argnums", "error", "message"),
    [
        ((abs, 1.0), 1, ValueError, "argnums=1 is out of range for 1 positional"),
        ((abs,), 0, ValueError, "Pass the arguments after the function"),
        ((abs, 1.0), "x", TypeError, "argnums must be an int"),
        ((abs, np.arange(3)), 0, ValueError, "selects no float arrays"),
        ((1.0, 1.0), 0, TypeError, "fn must be a function"),
    ],
)
def test_bad_arguments(args, argnums, error, message):
    with pytest.raises(error, match=message):
        rx.diagnose(*args, argnums=argnums)

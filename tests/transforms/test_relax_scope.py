"""What `relax` leaves alone, and the arguments that it accepts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from flax import nnx
from jax import lax
from oracles import normal
from transforms.models import best, quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

N = 5
SCORES, TABLE, LABELS = normal(0, N, N), jnp.asarray(normal(1, N, 3)), np.array([1, 0, 4, 2, 2])


def gradient_of_rows():
    """The straight-through gradient of `TABLE[best(SCORES)].sum()`, in NumPy."""
    soft, totals = np.exp(SCORES) / np.exp(SCORES).sum(-1, keepdims=True), np.asarray(TABLE).sum(-1)
    return soft * (totals - (soft @ totals)[:, None])


@jax.custom_vjp
def own_rule(scores):
    return TABLE[best(scores)]


own_rule.defvjp(lambda s: (own_rule(s), s), lambda s, g: (7 * s,))


def greedy_tokens(s):
    def step(state):
        return state[0] + 1, best(s[state[1]] + TABLE[state[1]].sum())

    return lax.while_loop(lambda state: state[0] < 3, step, (0, 0))[1]


LEFT_ALONE = {
    "stopped scores": lambda s: TABLE[best(lax.stop_gradient(s)) - 1].sum(),
    "a stopped result": lambda s: lax.stop_gradient(TABLE[best(s) - 1]).sum(),
    "integer scores": lambda s: TABLE[best(s > 0) - 1].sum(),
    "a stopped while_loop": lambda s: lax.stop_gradient(1.0 * greedy_tokens(s)),
    "its own scores": lambda s: jnp.take_along_axis(s, best(s)[:, None], 1).sum(),
    "a custom rule": lambda s: own_rule(s).sum(),
    "gather": lambda s: rx.gather(TABLE, s, batch_dims=0).sum(),
    "gather_top_k": lambda s: rx.gather_top_k(TABLE, s, 2, batch_dims=0).sum(),
    "straight_through": lambda s: rx.straight_through(best, lambda s: s.sum(-1))(s).sum(),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_left_alone(name):
    def loss(s):
        return LEFT_ALONE[name](s) + s[0, 0], best(s) + 1

    def program(fn):
        return jax.jit(jax.value_and_grad(fn, has_aux=True)).lower(SCORES).as_text()

    assert program(rx.relax(loss)) == program(loss)


EQUALITIES = {
    "accuracy": (lambda s: best(s) == LABELS, lambda w: w[np.arange(N), LABELS]),
    "error rate": (lambda s: best(s) != LABELS, lambda w: 1 - w[np.arange(N), LABELS]),
    "after arithmetic": (lambda s: best(s) // 2 == 1, lambda w: w[:, 2:4].sum(-1)),
    "a shorter range": (lambda s: best(s)[:, None] == jnp.arange(2), lambda w: w[:, :2]),
    "several labels": (lambda s: best(s)[:, None] == LABELS, lambda w: w[:, LABELS]),
}


@pytest.mark.parametrize("name", EQUALITIES)
def test_an_equality_is_revived_with_its_index_whatever_else_trains_the_scores(name):
    plain, explicit = EQUALITIES[name]
    functions = (
        rx.relax(lambda s: jnp.sin(1.0 * plain(s)).sum() + s[0, 0]),
        lambda s: jnp.sin(explicit(rx.one_hot(s))).sum() + s[0, 0],
    )
    assert_close(*quick_jit(lambda s: [jax.grad(f)(s) for f in functions])(SCORES))


@pytest.mark.parametrize("revives", [True, False])
def test_outside_jit_the_function_is_called_once(revives):
    batches = iter([1.0, 10.0, 100.0])

    def loss(s):
        return next(batches) * (TABLE[best(s)] if revives else s).sum()

    value, gradient = jax.value_and_grad(rx.relax(loss))(SCORES)
    assert_close(value, (TABLE[SCORES.argmax(-1)] if revives else SCORES).sum())
    assert_close(gradient, gradient_of_rows() if revives else np.ones((N, N)))
    assert next(batches) == 10


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "gumbel_softmax"}, ValueError, "deterministic.*'sparsemax'"),
        ({"method": rx.Perturbed()}, ValueError, "Perturbed draws noise"),
        ({"method": "softmin"}, ValueError, "Unknown method"),
        ({"method": rx.Entmax(0.5)}, ValueError, "alpha"),
        ({"temperature": 0.0}, ValueError, "temperature must be positive"),
        ({"forward_mode": "yes"}, TypeError, "forward_mode"),
        ({"ops": ("argmax", "max")}, ValueError, "Unknown op 'max'.*'top_k'"),
        ({"skip": [12]}, TypeError, "skip must be a string"),
        ({"fn": SCORES}, TypeError, "fn must be a function"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        rx.relax(**{"fn": best, **options})


@pytest.mark.parametrize("wrap", [lambda f: f, quick_jit], ids=["eager", "jit"])
def test_arguments_and_results_need_not_be_arrays(wrap):
    def loss(scores, reduce, keep, *, rows, name="loss"):
        """A docstring."""
        value = reduce(TABLE[best(scores)][:rows][keep]) if name == "loss" else 0.0
        return value, {"name": name, "index": best(scores), "none": None}

    def run(scores):
        relaxed = jax.grad(rx.relax(loss), has_aux=True)
        gradient, aux = relaxed(scores, jnp.sum, np.array([True, False, True]), rows=3)
        assert (aux["name"], aux["none"]) == ("loss", None)
        return gradient, aux["index"]

    gradient, index = wrap(run)(SCORES)
    assert_close(gradient, gradient_of_rows() * np.array([1, 0, 1, 0, 0])[:, None])
    np.testing.assert_array_equal(index, SCORES.argmax(-1))
    assert rx.relax(loss).__doc__ == "A docstring."


def test_a_closed_over_value_gets_its_gradient():
    actual = quick_jit(jax.grad(lambda s: rx.relax(lambda: TABLE[best(s)].sum())()))(SCORES)
    assert_close(actual, gradient_of_rows())


def test_side_effects_happen_once(capsys):
    def loss(s):
        jax.debug.print("chose {}", best(s[0]))
        return TABLE[best(s)].sum()

    gradient = jax.grad(rx.relax(loss))(SCORES)
    jax.effects_barrier()
    assert capsys.readouterr().out == f"chose {SCORES[0].argmax()}\n"
    assert_close(gradient, gradient_of_rows())


def test_a_linen_embedding():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, by_hand=False):
            scores, embed = nn.Dense(N)(x), nn.Embed(N, 3)
            rows = rx.one_hot(scores) @ embed.embedding if by_hand else embed(best(scores))
            return jnp.sum(jnp.sin(rows))

    shapes = jax.eval_shape(Model().init, jax.random.key(0), SCORES)
    params = jax.tree.map(lambda x: normal(2, *x.shape), shapes)
    actual = quick_jit(jax.grad(rx.relax(Model().apply)))(params, SCORES)
    expected = quick_jit(jax.grad(lambda p: Model().apply(p, SCORES, by_hand=True)))(params)
    jax.tree.map(assert_close, actual, expected)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.scorer = nnx.Linear(N, N, kernel_init=lambda *_: jnp.asarray(SCORES / 2), rngs=rngs)
        self.embed = nnx.Embed(N, 3, embedding_init=lambda *_: TABLE, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(N, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.tied = self.scorer

    def __call__(self, x, by_hand=False):
        scores = self.tied(self.dropout(self.norm(self.scorer(x))))
        rows = (
            rx.one_hot(scores) @ self.embed.embedding[...] if by_hand else self.embed(best(scores))
        )
        return jnp.sum(jnp.sin(rows))


def state_of(model):
    return jax.tree.leaves(nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount)))


def test_an_nnx_model_trains_and_its_state_advances():
    @nnx.jit
    def step(model, twin):
        relaxed = rx.relax(lambda model, x: model(x))
        return nnx.grad(relaxed)(model, SCORES), nnx.grad(Stateful.__call__)(twin, SCORES, True)

    model, twin = Stateful(), Stateful()
    for _ in range(2):
        jax.tree.map(assert_close, *step(model, twin))
        jax.tree.map(assert_close, state_of(model), state_of(twin))
    assert model.dropout.rngs.count[...] == 2


class Counter(nnx.Module):
    def __init__(self):
        self.scores, self.calls = nnx.Param(jnp.asarray(SCORES)), nnx.Variable(jnp.zeros((), int))

    def __call__(self):
        self.calls[...] += 1
        return TABLE[best(self.scores[...])].sum()


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "relaxed",
    [lambda model: rx.relax(model)(), lambda model: rx.relax(model.__call__)()],
    ids=["module", "bound method"],
)
def test_an_nnx_model_may_be_the_function(wrap, relaxed):
    model = Counter()
    assert_close(wrap(nnx.grad(relaxed))(model)["scores"][...], gradient_of_rows())
    assert model.calls[...] == 1


def test_numpy_arguments_may_be_indexed():
    gradient = jax.grad(rx.relax(lambda s, table: table[best(s)].sum()))(SCORES, np.asarray(TABLE))
    assert_close(gradient, gradient_of_rows())


class Decorated(nn.Module):
    @nn.compact
    @rx.relax
    def __call__(self, x):
        return TABLE[best(nn.Dense(N)(x))]


class Wrapping(nn.Module):
    @nn.compact
    def __call__(self, x):
        return rx.relax(nn.Dense(N))(x)


@pytest.mark.parametrize("module", [Decorated, Wrapping])
def test_inside_a_linen_module_is_refused(module):
    with pytest.raises(ValueError, match=r"inside the Linen module.*model\.apply"):
        module().init(jax.random.key(0), SCORES)

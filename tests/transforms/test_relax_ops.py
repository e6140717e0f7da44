"""Each kind of step in `ops` takes the gradient of the explicit function, or is rightly left."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checking import assert_close, cpu_mesh
from jax import lax
from jax.scipy.ndimage import map_coordinates
from jax.sharding import AxisType
from oracles import normal
from transforms.models import place_of, quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

B, N = 3, 5
X, U, KEY = normal(0, B, N), normal(1, B, N), jax.random.key(0)
EDGES = np.float32([-0.5, 0.1, 0.8])


def rows(u, indices):
    return jnp.take_along_axis(u, indices, axis=-1)


def with_gradient(value, surrogate):
    return value + (surrogate - lax.stop_gradient(surrogate))


def spikes(x, u, fire, choose):
    def step(voltage, current):
        voltage = 0.9 * voltage + current
        spike = fire(voltage, 0.5)
        return choose(spike, 0.0, voltage), 1.0 * spike

    return u * lax.scan(step, jnp.zeros(N), x)[1]


def choice(p, shape=()):
    return jax.random.choice(KEY, N, shape, p=p)


def sampled(x, u, indices):
    return with_gradient(jax.nn.one_hot(indices, N), jax.nn.softmax(x)) @ u[0]


def either(a, b):
    return a + b - a * b


KINDS = {
    "top_k": {
        "rows": (lambda x, u: rows(u, lax.top_k(x, 3)[1]), lambda x, u: rx.gather_top_k(u, x, 3)),
        "values too": (
            lambda x, u: (lambda v, i: v * rows(u, i))(*lax.top_k(x, 2)),
            lambda x, u: lax.top_k(x, 2)[0] * rx.gather_top_k(u, x, 2),
        ),
        "of probabilities": (
            lambda x, u: rows(u, lax.top_k(jax.nn.softmax(x), 2)[1]),
            lambda x, u: rx.gather_top_k(u, x, 2),
        ),
        "a mask": (
            lambda x, u: u[0] * jnp.zeros(N).at[lax.top_k(x[0], 2)[1]].set(1.0),
            lambda x, u: u[0] * rx.gather_top_k(jnp.eye(N), x[0], 2).sum(0),
        ),
        "one-hots under vmap": (
            lambda x, u: jax.vmap(lambda x: jax.nn.one_hot(lax.top_k(x, 2)[1], N), 1)(x.T),
            lambda x, u: rx.gather_top_k(jnp.eye(N), x, 2, batch_dims=0),
        ),
        "approximate": (
            lambda x, u: rows(u, lax.approx_min_k(x, 2)[1]),
            lambda x, u: rx.gather_top_k(u, -x, 2),
        ),
    },
    "sort": {
        "rows": (lambda x, u: rows(u, jnp.argsort(x)), lambda x, u: rx.sort_by(u, x, hard=True)),
        "the best two": (
            lambda x, u: u.T[jnp.argsort(x[0])[::-1][:2]],
            lambda x, u: rx.sort_by(u.T, x[0], hard=True, descending=True)[:2],
        ),
        "descending along axis 0": (
            lambda x, u: jnp.take_along_axis(u, jnp.argsort(x, 0, descending=True), 0),
            lambda x, u: rx.sort_by(u.T, x.T, hard=True, descending=True).T,
        ),
        "of sigmoids": (
            lambda x, u: rows(u, jnp.argsort(jax.nn.sigmoid(x))),
            lambda x, u: rx.sort_by(u, x, hard=True),
        ),
        "keys and values": (
            lambda x, u: sum(lax.sort_key_val(x, u)),
            lambda x, u: jnp.sort(x) + rx.sort_by(u, x, hard=True),
        ),
        "the matrix": (
            lambda x, u: jax.nn.one_hot(jnp.argsort(x), N),
            lambda x, u: rx.permutation_matrix(x, hard=True),
        ),
        "ranks": (
            lambda x, u: u / (1 + x.argsort().argsort()),
            lambda x, u: u / (1 + rx.rank(x, hard=True)),
        ),
        "descending ranks": (
            lambda x, u: 1.0 * x.argsort(descending=True).argsort(),
            lambda x, u: rx.rank(x, hard=True, descending=True),
        ),
    },
    "compare": {
        "a cast": (lambda x, u: (x > u).astype(float), rx.greater),
        "where": (
            lambda x, u: jnp.where(x <= 0.2, u, u**2),
            lambda x, u: rx.where(rx.less_equal(x, 0.2), u, u**2),
        ),
        "logic": (
            lambda x, u: u * ((x > 0) & (x < 1) | ~(x >= -1)),
            lambda x, u: u * either(rx.greater(x, 0) * rx.less(x, 1), rx.less(x, -1)),
        ),
        "a gate from the same array": (
            lambda x, u: x[0] * (x[1] > 0),
            lambda x, u: x[0] * rx.gate(x[1]),
        ),
        "a count": (lambda x, u: 1.0 * (x > u).sum(-1), lambda x, u: rx.greater(x, u).sum(-1)),
        "a majority": (
            lambda x, u: 1.0 * ((x > u).sum(-1) >= 2),
            lambda x, u: rx.greater_equal(rx.greater(x, u).sum(-1), 2),
        ),
        "any": (
            lambda x, u: 1.0 * (x > 0.3).any(0),
            lambda x, u: 1 - (1 - rx.greater(x, 0.3)).prod(0),
        ),
        "a staircase": (
            lambda x, u: jnp.where(x > 1, 2.0, jnp.where(x > 0, 1.0, 0.0)),
            lambda x, u: rx.where(rx.greater(x, 1), 2.0, rx.greater(x, 0)),
        ),
        "a flag as an index": (
            lambda x, u: u[0][2 * (x > 0).astype(int) + 1],
            lambda x, u: rx.where(rx.greater(x, 0), u[0, 3], u[0, 1]),
        ),
        "cond": (
            lambda x, u: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, u),
            lambda x, u: rx.where(rx.greater(x.sum(), 0), jnp.sin(u), jnp.cos(u)),
        ),
        "a learned threshold": (
            lambda x, u: jnp.where(u > x, u, 0),
            lambda x, u: rx.where(rx.greater(u, x), u, 0.0),
        ),
        "a fixed threshold": (
            lambda x, u: jnp.where(x > 0.1, x, 0),
            lambda x, u: rx.where(rx.greater(x, 0.1), x, 0.0),
        ),
        "a masked mean": (
            lambda x, u: jnp.where(x > 0, x, 0).sum() / (x > 0).sum(),
            lambda x, u: jax.nn.relu(x).sum() / rx.gate(x).sum(),
        ),
        "a part of a sigmoid": (
            lambda x, u: u[0] * (jax.nn.sigmoid(x)[0] > 0.8),
            lambda x, u: u[0] * rx.greater(x[0], np.log(4)),
        ),
        "two sigmoids": (lambda x, u: 1.0 * (jax.nn.sigmoid(x) > jax.nn.sigmoid(u)), rx.greater),
        "a flag that occurs twice": (
            lambda x, u: (lambda a, b: u * (a & ~(a & b) | b & (x > 0)))(x > 0, u > 0),
            lambda x, u: u * rx.gate(x),
        ),
        "spikes with a reset": (
            lambda x, u: spikes(x, u, jnp.greater, jnp.where),
            lambda x, u: spikes(x, u, rx.greater, rx.where),
        ),
        "x == max(x)": (
            lambda x, u: u * (x == x.max(-1, keepdims=True)),
            lambda x, u: u * rx.one_hot(x),
        ),
        "min(x) >= x": (
            lambda x, u: u * (x.min() >= x),
            lambda x, u: u * rx.one_hot(-x, axis=(0, 1)),
        ),
        "sign": (lambda x, u: u * jnp.sign(x), lambda x, u: u * rx.sign(x)),
        "heaviside": (lambda x, u: u * jnp.heaviside(x, 0.0), lambda x, u: u * rx.gate(x)),
        "digitize": (
            lambda x, u: 1.0 * jnp.digitize(x, EDGES + u[0, 0]),
            lambda x, u: rx.digitize(x, EDGES + u[0, 0]),
        ),
        "searchsorted under vmap": (
            lambda x, u: 1.0 * jax.vmap(jnp.searchsorted)(jnp.sort(u), x),
            lambda x, u: jax.vmap(rx.digitize)(x, jnp.sort(u)),
        ),
        "a table of bins": (
            lambda x, u: u[0, :4][jnp.searchsorted(EDGES, x)],
            lambda x, u: rx.take(u[0, :4], rx.digitize(x, EDGES)),
        ),
        "a count of tokens": (
            lambda x, u: x.sum() + (x.argmax(-1) == 2).sum(),
            lambda x, u: x.sum() + rx.one_hot(x)[:, 2].sum(),
        ),
    },
    "round": {
        "round": (lambda x, u: x + u * jnp.round(x, 1), lambda x, u: x + u * rx.round(10 * x) / 10),
        "floor and ceil": (
            lambda x, u: jnp.floor(x) * jnp.ceil(u),
            lambda x, u: rx.floor(x) * rx.ceil(u),
        ),
        "trunc": (lambda x, u: u * jnp.trunc(x), lambda x, u: u * with_gradient(jnp.trunc(x), x)),
        "floor division": (lambda x, u: x // (1 + u**2), lambda x, u: rx.floor(x / (1 + u**2))),
        "a learned step": (lambda x, u: jnp.round(x / u) * u, lambda x, u: rx.round(x / u) * u),
        "codes": (
            lambda x, u: u * ((4 * x).astype(jnp.int8) - 1),
            lambda x, u: u * (with_gradient(jnp.trunc(4 * x), 4 * x) - 1),
        ),
        "a position": (
            lambda x, u: u[0][jnp.round(abs(x)).astype(int)],
            lambda x, u: rx.take(u[0], rx.round(abs(x))),
        ),
        "a histogram": (
            lambda x, u: jax.nn.one_hot(jnp.floor(2 * abs(x)).astype(int), N),
            lambda x, u: rx.take(jnp.eye(N), rx.floor(2 * abs(x)), batch_dims=0),
        ),
    },
    "sample": {
        "bernoulli": (
            lambda x, u: u * jax.random.bernoulli(KEY, jax.nn.sigmoid(x)),
            lambda x, u: (
                u * with_gradient(jax.random.bernoulli(KEY, jax.nn.sigmoid(x)), rx.gate(x))
            ),
        ),
        "bernoulli in high precision": (
            lambda x, u: x * jax.random.bernoulli(KEY, jax.nn.sigmoid(x), mode="high"),
            lambda x, u: (
                x
                * with_gradient(
                    jax.random.bernoulli(KEY, jax.nn.sigmoid(x), mode="high"), rx.gate(x)
                )
            ),
        ),
        "choice": (
            lambda x, u: jax.random.choice(KEY, u[0], (4,), p=jnp.exp(x[0])),
            lambda x, u: sampled(x[0], u, choice(jnp.exp(x[0]), (4,))),
        ),
        "choice under vmap": (
            lambda x, u: u[0][jax.vmap(lambda p: choice(p, (B,)), 1)(jnp.exp(x).T)],
            lambda x, u: sampled(x[:, None], u, jax.vmap(lambda p: choice(p, (B,)))(jnp.exp(x))),
        ),
        "choice without replacement": (
            lambda x, u: jax.random.choice(KEY, u[0], (2,), False, jnp.exp(x[0])),
            lambda x, u: rx.gather_top_k(u[0], x[0] + jax.random.gumbel(KEY, (N,)), 2),
        ),
    },
}


def value_and_gradients(fn):
    value, pullback = jax.vjp(fn, jnp.asarray(X), jnp.asarray(U))
    return value, pullback(normal(9, value.size).reshape(value.shape))


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in KINDS for name in KINDS[op]])
def test_each_kind_has_the_gradient_of_the_explicit_function(op, name):
    plain, explicit = KINDS[op][name]

    @quick_jit
    def run(x, u):
        relaxed = rx.relax(plain, ops=("argmax", op))
        gradients = [value_and_gradients(fn)[1] for fn in (relaxed, explicit)]
        return relaxed(x, u), plain(x, u), *gradients

    value, original, actual, expected = run(X, U)
    np.testing.assert_array_equal(value, original, strict=True)
    assert np.abs(expected[0]).max() > 1e-3
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("op", "name"), [("top_k", "rows"), ("sort", "rows"), ("compare", "logic")]
)
def test_second_derivatives_and_forward_mode(op, name):
    plain, explicit = KINDS[op][name]

    def loss(fn):
        return lambda x: jnp.sin(fn(x, U * x)).sum()

    @quick_jit
    def run(x):
        relaxed = loss(rx.relax(plain, ops=op, forward_mode=True))
        products = (jax.jvp(jax.grad(f), (x,), (U,)) for f in (relaxed, loss(explicit)))
        return jax.jvp(relaxed, (x,), (U,))[1], *products

    slope, actual, expected = run(X)
    assert_close(actual, expected)
    assert_close(slope, np.vdot(expected[0], U))


@pytest.mark.quick
def test_the_method_and_the_temperature_apply_to_every_kind():
    options = {"method": "sparsemax", "temperature": 2.0}

    def plain(x, u):
        return rows(u, x.argsort()) + (x > u) + rows(u, lax.top_k(x, 1)[1])

    def explicit(x, u):
        others = rx.greater(x, u, **options) + rx.gather_top_k(u, x, 1, **options)
        return rx.sort_by(u, x, hard=True, **options) + others

    functions = rx.relax(plain, ops="all", **options), explicit
    assert_close(*quick_jit(lambda: [value_and_gradients(f) for f in functions])())


def spline(x, u):
    knots = jnp.linspace(-3, 3, N)
    piece = (x[..., None] >= knots[:-1]) & (x[..., None] < knots[1:])
    start, slope = (jnp.sum(piece * table[:-1], -1) for table in (knots, jnp.arange(N)))
    return u * slope * (x - start)


def checked_sample(x, u):
    is_valid = jnp.all(jax.nn.softmax(x) >= 0, -1)
    return u[0][jnp.where(is_valid, jax.random.categorical(KEY, x), -1)]


PIECEWISE = {
    "a ReLU": lambda x, u: jnp.where(x > 0, x, 0) + (x - u) * (x > u) + x * jnp.heaviside(x, 0.0),
    "spelt out twice": lambda x, u: (
        jnp.where(x[0] @ u.T > 0, x[0] @ u.T, 0) + x[1, 0] * (x[1, 0] > 0)
    ),
    "activations": lambda x, u: jax.nn.elu(x) + jax.nn.leaky_relu(u) + jax.nn.hard_tanh(x * u),
    "a loss": lambda x, u: optax.huber_loss(x, u) + jnp.where(abs(x - u) < 1, (x - u) ** 2, 1),
    "a signed logarithm": lambda x, u: jnp.sign(x) * jnp.log1p(abs(x)),
    "guards": lambda x, u: (
        jnp.where(jnp.isnan(x), 0, u)
        + jnp.nan_to_num(x)
        + jnp.where(x > 0, jnp.log(jnp.where(x > 0, x, 1)), 0)
    ),
    "a clipped norm": lambda x, u: jnp.where(jnp.linalg.norm(x) > 1, x / jnp.linalg.norm(x), x),
    "a branch": lambda x, u: lax.cond(x.sum() > 0, jnp.sin, jnp.tanh, x.sum()),
    "fractions": lambda x, u: x - jnp.floor(x) + u % 1 + (u - 2 * jnp.round(u / 2)),
    "interp": lambda x, u: jnp.interp(x, jnp.sort(u[0]), u[1]),
    "interp of a number": lambda x, u: jnp.interp(x[0, 0], jnp.arange(5.0) - 2, u[1]),
    "map_coordinates": lambda x, u: map_coordinates(u, [abs(x), 2 * abs(x)], order=1),
    "a spline": spline,
    "sorted values": lambda x, u: jnp.sort(x) + lax.top_k(u, 1)[0] + jnp.median(x),
    "straight-through by hand": lambda x, u: x + lax.stop_gradient(jnp.round(x) - x),
    "our own functions": lambda x, u: rx.where(rx.gate(x), rx.round(u), rx.sort(x)),
    "a validity check": checked_sample,
}


@pytest.mark.parametrize("name", PIECEWISE)
def test_a_gradient_that_is_right_does_not_change(name):
    functions = rx.relax(PIECEWISE[name], ops="all"), rx.relax(PIECEWISE[name])
    assert_close(*quick_jit(lambda: [value_and_gradients(f) for f in functions])())


def test_a_relu_before_a_revived_step_keeps_its_own_gradient():
    def model(fire):
        return lambda x, u: u * fire(jax.nn.leaky_relu(x), 0.1)

    functions = rx.relax(model(jnp.greater), ops="all"), model(rx.greater)
    assert_close(*quick_jit(lambda: [value_and_gradients(f) for f in functions])())


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_steps_are_revived_on_a_mesh_and_under_strict_promotion(axis_type):
    def loss(x, u):
        flags = jnp.where((x > 0) & (x < 1), u, jnp.round(x))
        return jnp.sin(flags + jax.nn.one_hot((x.argmax(-1) + 1) % N, N)).sum()

    gradient, args = quick_jit(jax.grad(rx.relax(loss, ops="all"))), normal(2, 2, 4, N)
    expected = gradient(*args)
    with jax.set_mesh(cpu_mesh(axis_type)), jax.numpy_dtype_promotion("strict"):
        assert_close(gradient(*jax.device_put(list(args), jax.P("x"))), expected)


def two_steps(x, u):
    with jax.named_scope("router"):
        first = u[0][x[0].argmax()]
    second = jax.jit(lambda x: jnp.round(x[1]).sum())(x)
    return first + second + 0 * x.sum()


@pytest.mark.parametrize(
    ("options", "alive"),
    [
        ({}, [True, True]),
        ({"only": [place_of(two_steps, "argmax")]}, [True, False]),
        ({"skip": place_of(two_steps, "argmax")}, [False, True]),
        ({"only": "router"}, [True, False]),
        ({"skip": ["router"]}, [False, True]),
        (
            {"only": ["transforms/test_relax_ops.py"], "skip": [place_of(two_steps, "round")]},
            [True, False],
        ),
        ({"skip": "test_relax_ops.py"}, [False, False]),
    ],
)
def test_only_and_skip(options, alive):
    gradient = quick_jit(jax.grad(rx.relax(two_steps, ops="all", **options)))(X, U)
    assert gradient[:2].any(-1).tolist() == alive


@pytest.mark.parametrize("options", [{"only": "test_relax_ops.py:1"}, {"skip": ["route"]}])
def test_a_place_that_matches_nothing_is_an_error(options):
    with pytest.raises(
        ValueError, match=f"matches no discrete step.*{place_of(two_steps, 'round')}"
    ):
        rx.relax(two_steps, **options)(X, U)

"""`relax` keeps every value, and gives the gradients of the straight-through weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pointer_decoder
import pytest
from checking import assert_close, temporary_bytes
from jax import lax
from oracles import normal
from transforms.models import STORIES, best, quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

B, N, D = 4, 5, 3
SCORES, ROWS = normal(0, B, N), normal(1, B, N, D)
LABELS, EVEN = np.array([1, 0, 4, 2]), np.arange(B) % 2 == 0


def weights(scores, axis=-1):
    """The oracle, in plain JAX."""
    soft = jax.nn.softmax(scores, axis)
    hard = jax.nn.one_hot(jnp.argmax(scores, axis), scores.shape[axis], axis=axis)
    return hard + (soft - lax.stop_gradient(soft))


def pointer(scores, rows):
    return jnp.einsum("bn,bnd->bd", weights(scores), rows)


def shared(scores, rows):
    return weights(scores) @ rows[0]


def position(scores, _=None):
    return weights(scores) @ jnp.arange(scores.shape[-1])


def pick(scores, rows):
    return rows[jnp.arange(len(rows)), best(scores)]


def nonlinear(fn):
    def loss(*args):
        out = fn(*args).astype(jnp.float32).ravel()
        return jnp.sum(jnp.sin(out + jnp.arange(out.size)))

    return loss


def gradients(fn, *args):
    return jax.grad(nonlinear(fn), tuple(range(len(args))))(*args)


def pulled_back(fn, *args):
    """The value, and the gradients for a fixed random cotangent."""
    value, pullback = jax.vjp(fn, *args)
    return value, pullback(normal(9, value.size).reshape(value.shape))


def assert_relaxes_to(plain, oracle):
    @quick_jit
    def run(*args):
        return pulled_back(rx.relax(plain), *args), plain(*args), pulled_back(oracle, *args)[1]

    (value, actual), original, expected = run(SCORES, ROWS)
    np.testing.assert_array_equal(value, original, strict=True)
    assert np.abs(expected[0]).max() > 1e-3
    assert_close(actual, expected)


USES = {
    "table[i]": (lambda s, u: u[0][best(s)], shared),
    "rows[arange, i]": (pick, pointer),
    "rows[numpy arange, i]": (lambda s, u: u[np.arange(B), best(s)], pointer),
    "rows[labels, i]": (
        lambda s, u: u[LABELS % B, best(s)],
        lambda s, u: pointer(s, u[LABELS % B]),
    ),
    "rows[:, i]": (lambda s, u: u[:, best(s)], lambda s, u: weights(s) @ u),
    "rows[2, i, 1:]": (lambda s, u: u[2, best(s), 1:], lambda s, u: weights(s) @ u[2, :, 1:]),
    "several queries": (
        lambda s, u: u[jnp.arange(2)[:, None], best(s.reshape(2, 2, N))],
        lambda s, u: weights(s.reshape(2, 2, N)) @ u[:2],
    ),
    "two indices": (
        lambda s, u: u[0][best(s), best(s[:, :D] ** 2)],
        lambda s, u: jnp.sum(shared(s, u) * weights(s[:, :D] ** 2), -1),
    ),
    "a longer table": (
        lambda s, u: u.reshape(-1, D)[best(s)],
        shared,
    ),
    "a scalar index": (lambda s, u: u[0][jnp.argmax(s[1])], lambda s, u: shared(s[1], u)),
    "a flat argmax": (
        lambda s, u: u.reshape(-1, D)[s.argmax()],
        lambda s, u: weights(s.ravel()) @ u.reshape(-1, D),
    ),
    "a function of other scores": (
        lambda s, u: pick(s, s[::-1]),
        lambda s, u: jnp.sum(weights(s) * s[::-1], -1),
    ),
    "take": (lambda s, u: jnp.take(u, best(s), axis=1), lambda s, u: weights(s) @ u),
    "take, clipped": (lambda s, u: jnp.take(u[0], best(s), axis=0, mode="clip"), shared),
    "take, wrapped": (lambda s, u: jnp.take(u[0], best(s), axis=0, mode="wrap"), shared),
    "take_along_axis": (
        lambda s, u: jnp.take_along_axis(u, best(s)[:, None, None], axis=1),
        pointer,
    ),
    "take_along_axis, broadcast": (
        lambda s, u: jnp.take_along_axis(u, jnp.broadcast_to(best(s)[:, None, None], (B, 1, D)), 1),
        pointer,
    ),
    "dynamic_index_in_dim": (
        lambda s, u: lax.dynamic_index_in_dim(u, best(s[0]), axis=1),
        lambda s, u: weights(s[0]) @ u,
    ),
    "one_hot": (lambda s, u: jax.nn.one_hot(best(s), N), lambda s, u: weights(s)),
    "one_hot, first axis": (
        lambda s, u: jax.nn.one_hot(best(s), N, axis=0),
        lambda s, u: weights(s).T,
    ),
    "one_hot with spare classes": (
        lambda s, u: jax.nn.one_hot(best(s), N + 2),
        lambda s, u: jnp.pad(weights(s), [(0, 0), (0, 2)]),
    ),
    "one_hot of integers": (
        lambda s, u: jax.nn.one_hot(best(s), N, dtype=int).T.astype(float),
        lambda s, u: weights(s).T,
    ),
    "== arange": (
        lambda s, u: (best(s)[:, None] == jnp.arange(N)) * s,
        lambda s, u: weights(s) * s,
    ),
    "numpy arange ==": (
        lambda s, u: (np.arange(N) == best(s[0])[None]) @ u,
        lambda s, u: weights(s[0]) @ u,
    ),
    "== float arange": (
        lambda s, u: 1.0 * (best(s)[:, None] == jnp.arange(float(N))),
        lambda s, u: weights(s),
    ),
    "!= arange": (
        lambda s, u: 1.0 * (best(s)[:, None] != jnp.arange(N)),
        lambda s, u: 1 - weights(s),
    ),
    "where(== arange)": (
        lambda s, u: jnp.where((best(s)[:, None] == jnp.arange(N))[..., None], u, 0).sum(1),
        pointer,
    ),
    "cast": (lambda s, u: best(s).astype(float), position),
    "implicit cast": (lambda s, u: best(s) / 2, lambda s, u: position(s) / 2),
    "argmin": (lambda s, u: u[0][jnp.argmin(s, -1)], lambda s, u: shared(-s, u)),
    "axis 0": (lambda s, u: 1.0 * jnp.argmax(s, 0), lambda s, u: position(s.T)),
    "nanargmax": (lambda s, u: u[0][jnp.nanargmax(s, -1)], shared),
    "log-probabilities": (lambda s, u: pick(jax.nn.log_softmax(s), u), pointer),
    "probabilities": (lambda s, u: pick(jax.nn.softmax(s), u), pointer),
    "sigmoids": (lambda s, u: pick(jax.nn.sigmoid(s.T).T, u), pointer),
    "categorical": (
        lambda s, u: u[0][jax.random.categorical(jax.random.key(0), s)],
        lambda s, u: shared(s + jax.random.gumbel(jax.random.key(0), s.shape), u),
    ),
}


@pytest.mark.parametrize("name", USES)
def test_each_use_has_the_gradient_of_the_weights(name):
    assert_relaxes_to(*USES[name])


def carried(s, u):
    def step(previous, scores):
        row = u[0][previous]
        return best(scores + row.sum() * jnp.arange(N)), row

    last, rows = lax.scan(step, 1, s, reverse=True)
    return jnp.concatenate([rows, u[1][last][None]])


def carried_oracle(s, u):
    def step(previous, scores):
        row = previous @ u[0]
        return weights(scores + row.sum() * jnp.arange(N)), row

    last, rows = lax.scan(step, jax.nn.one_hot(1, N), s, reverse=True)
    return jnp.concatenate([rows, (last @ u[1])[None]])


def delayed(s, u):
    """The index takes two steps to reach the place in the carry from which it is used."""

    def step(carry, scores):
        return (best(scores), carry[0]), u[0][carry[1]]

    return lax.scan(step, (0, 0), s)[1][2:]


def buffered(s, u):
    tokens = lax.fori_loop(0, B, lambda t, x: x.at[t].set(best(s[t])), jnp.zeros(B, int))
    return u[0][tokens]


ROUTES = {
    "reshape and transpose": (lambda s, u: u[0][best(s).reshape(2, 2).T.T.ravel()], shared),
    "keepdims": (lambda s, u: u[0][jnp.argmax(s, 1, keepdims=True)[:, 0]], shared),
    "integer casts": (lambda s, u: u[0][best(s).astype(jnp.uint8).astype(jnp.int32)], shared),
    "a float and back": (lambda s, u: u[0][best(s).astype(float).astype(int)], shared),
    "clip": (lambda s, u: u[0][jnp.clip(best(s), 0, N - 1)], shared),
    "a bounds check": (lambda s, u: jnp.where(best(s)[:, None] >= 0, pick(s, u), 0), pointer),
    "stack": (lambda s, u: u[0][jnp.stack([best(row) for row in s])], shared),
    "a start token": (
        lambda s, u: u[0][jnp.concatenate([jnp.array([-1]), best(s)[:-1]])],
        lambda s, u: jnp.concatenate([u[0, -1:], shared(s, u)[:-1]]),
    ),
    "reordering": (lambda s, u: u[0][best(s)[LABELS % B]], lambda s, u: shared(s[LABELS % B], u)),
    "teacher forcing": (
        lambda s, u: u[0][jnp.where(EVEN, LABELS, best(s))],
        lambda s, u: jnp.where(EVEN[:, None], u[0][LABELS], shared(s, u)),
    ),
    "jit": (lambda s, u: jax.jit(lambda i: u[0][i])(jax.jit(best)(s)), shared),
    "one jit called twice": (
        lambda s, u: (read := jax.jit(lambda i: u[0][i]))(best(s)) + read(LABELS),
        lambda s, u: shared(s, u) + u[0][LABELS],
    ),
    "vmap": (jax.vmap(lambda s, u: u[jnp.argmax(s)]), pointer),
    "vmap of a pointer": (
        lambda s, u: jax.vmap(pick)(s.reshape(2, 2, N), u.reshape(2, 2, N, D)),
        pointer,
    ),
    "vmap over the table": (
        lambda s, u: jax.vmap(lambda table: table[best(s)])(u),
        lambda s, u: weights(s) @ u,
    ),
    "vmap of one_hot": (
        lambda s, u: jax.vmap(lambda s: jax.nn.one_hot(jnp.argmax(s), N))(s),
        lambda s, u: weights(s),
    ),
    "checkpoint": (
        lambda s, u: jax.checkpoint(lambda i: u[0][i])(jax.checkpoint(best)(s)),
        shared,
    ),
    "into a cond": (
        lambda s, u: lax.cond(u.sum() < 99, lambda i: u[0][i], lambda i: u[1][i], best(s)),
        shared,
    ),
    "out of a cond": (
        lambda s, u: u[0][lax.switch(1, [lambda: LABELS, lambda: best(s[:, :3]), lambda: best(s)])],
        lambda s, u: shared(s[:, :3], u[:, :3]),
    ),
    "a batched cond": (
        lambda s, u: jax.vmap(lambda p, i: lax.cond(p, lambda: u[0][i], lambda: -u[0][i]))(
            EVEN, best(s)
        ),
        lambda s, u: jnp.where(EVEN, 1, -1)[:, None] * shared(s, u),
    ),
    "into a scan": (lambda s, u: lax.map(lambda i: u[0][i], best(s)), shared),
    "out of a scan": (lambda s, u: u[0][lax.map(best, s)], shared),
    "closed over by a scan": (
        lambda s, u: (lambda i: lax.map(lambda table: table[i], u))(best(s)),
        lambda s, u: weights(s) @ u,
    ),
    "a carry": (carried, carried_oracle),
    "a carry of a carry": (delayed, lambda s, u: shared(s[:2], u)),
    "a buffer": (buffered, shared),
    "relax twice": (rx.relax(pick), pointer),
}


@pytest.mark.parametrize("name", ROUTES)
def test_the_index_is_followed(name):
    assert_relaxes_to(*ROUTES[name])


@pytest.mark.quick
@pytest.mark.parametrize("name", STORIES)
def test_the_stories_match_their_hand_relaxed_forms(name):
    loss, params, data, cut_off = STORIES[name]
    value, actual = quick_jit(jax.value_and_grad(rx.relax(loss)))(params, *data)
    expected = quick_jit(jax.grad(functools.partial(loss, by_hand=True)))(params, *data)
    assert_close(actual, expected)
    assert_close(value, quick_jit(loss)(params, *data))
    assert all(np.abs(actual[path[2:-2]]).max() > 1e-3 for path in cut_off)


def test_the_unmodified_pointer_model_learns():
    _, accuracy = pointer_decoder.fit(rx.relax(pointer_decoder.loss), "relax")[-1]
    assert accuracy >= 0.94


@pytest.mark.parametrize(
    "transform",
    [lambda f: f, jax.jit, jax.vmap, lambda f: lambda *args: jax.vjp(f, *args)[0]],
    ids=["eager", "jit", "vmap", "vjp"],
)
def test_values_are_the_same_bit_for_bit(transform):
    def means(scores, rows):
        return jnp.mean(rows[best(scores)] * 1e3 + rows, axis=-1)

    args = normal(2, 64, 64), normal(3, 64, 64, 7)
    np.testing.assert_array_equal(transform(rx.relax(means))(*args), transform(means)(*args))


@pytest.mark.parametrize("method", ["sparsemax", rx.Entmax(1.3)], ids=str)
def test_the_method_and_a_learned_temperature_are_those_of_gather(method):
    def relaxed(s, u, temperature):
        return rx.relax(pick, method=method, temperature=temperature)(s, u)

    def by_hand(s, u, temperature):
        return rx.gather(u, s, method=method, temperature=temperature)

    actual, expected = (
        quick_jit(gradients, static_argnums=0)(f, SCORES, ROWS, 2.0) for f in (relaxed, by_hand)
    )
    assert abs(expected[2]) > 1e-3
    assert_close(actual, expected)


def test_an_eager_gradient_reaches_the_temperature_alone():
    actual = jax.grad(lambda t: rx.relax(pick, temperature=t)(SCORES, ROWS).sum())(2.0)
    assert_close(actual, quick_jit(jax.grad(lambda t: pointer(SCORES / t, ROWS).sum()))(2.0))


@pytest.mark.parametrize("name", ["two indices", "== arange"])
def test_second_derivatives(name):
    plain, oracle = USES[name]

    def hessian(fn):
        return quick_jit(jax.hessian(nonlinear(fn), (0, 1)))(SCORES, ROWS)

    assert_close(hessian(rx.relax(plain)), hessian(oracle))


@pytest.mark.quick
def test_forward_mode():
    actual = quick_jit(jax.jacfwd(rx.relax(carried, forward_mode=True)))(SCORES, ROWS)
    assert_close(actual, quick_jit(jax.jacfwd(carried_oracle))(SCORES, ROWS))


@pytest.mark.parametrize(
    "compose",
    [
        lambda f: jax.vmap(f, (0, None)),
        lambda f: jax.vmap(jax.jit(f)),
        lambda f: lambda s, u: lax.map(lambda args: jax.checkpoint(f)(*args), (s, u)),
    ],
    ids=["vmap", "vmap of jit", "scan of checkpoint"],
)
def test_it_composes(compose):
    def run(fn):
        return quick_jit(functools.partial(gradients, compose(fn)))(SCORES, ROWS)

    actual = run(rx.relax(lambda s, u: u[..., jnp.argmax(s), :]))
    assert_close(actual, run(lambda s, u: weights(s) @ u))


def test_it_runs_inside_shard_map():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    args = normal(2, mesh.size * B, N), normal(3, mesh.size * B, N, D)

    def start_from_data(s, u):
        return lax.scan(lambda i, s: (best(s), u[0][i]), jnp.zeros_like(s[0, 0], int), s)[1][1:]

    def run(fn):
        mapped = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
        return quick_jit(functools.partial(gradients, mapped))(*args)

    assert_close(run(rx.relax(start_from_data)), run(lambda s, u: shared(s, u)[:-1]))


def test_it_runs_on_an_explicit_mesh():
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (jax.sharding.AxisType.Explicit,))
    scores = normal(2, mesh.size * B, N)

    def gradient(fn, *args):
        return quick_jit(jax.grad(lambda s, table: jnp.sum(fn(s, table) ** 2)))(*args)

    with jax.set_mesh(mesh):
        relaxed = rx.relax(lambda s, table: table.at[best(s)].get(out_sharding=jax.P("x")))
        actual = gradient(relaxed, jax.device_put(scores, jax.P("x")), ROWS[0])
    assert_close(actual, gradient(lambda s, table: weights(s) @ table, scores, ROWS[0]))


def test_masked_rows_may_hold_nan():
    mask = np.arange(N) < np.array([[5], [1], [3], [2]])
    padded = np.where(mask[..., None], ROWS, np.nan)
    relaxed = rx.relax(lambda s, u: pick(jnp.where(mask, s, -jnp.inf), u))
    actual = quick_jit(functools.partial(gradients, relaxed))(SCORES, padded)
    oracle = functools.partial(gradients, lambda s, u: pointer(s - 1e9 * ~mask, u))
    assert_close(actual, quick_jit(oracle)(SCORES, ROWS))


def test_degenerate_rows_keep_their_value_and_spoil_no_other():
    scores = SCORES.copy()
    scores[0], scores[1, 2], scores[2, 3] = -np.inf, np.nan, np.inf

    def everything(s, u):
        return jnp.concatenate([pick(s, u), jax.nn.one_hot(best(s), N), 1.0 * best(s)[:, None]], 1)

    @quick_jit
    def run(s):
        value, pullback = jax.vjp(rx.relax(everything), s, ROWS)
        return value, pullback(jnp.cos(value))[0]

    value, gradient = run(scores)
    np.testing.assert_array_equal(value, quick_jit(everything)(scores, ROWS))
    np.testing.assert_array_equal(gradient[0], 0)
    assert np.isfinite(gradient[2]).all()
    assert_close(gradient[3], run(SCORES)[1][3])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
def test_dtypes_under_strict_promotion(dtype):
    with jax.enable_x64(dtype == jnp.float64):
        args = jnp.asarray(SCORES, dtype), jnp.asarray(ROWS, dtype)

        def run(fn):
            return quick_jit(jax.grad(lambda s, u: jnp.sum(fn(s, u) ** 2)))(*args)

        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            actual = run(rx.relax(pick))
        expected = run(lambda s, u: rx.gather(u, s))
    assert actual.dtype == dtype
    tolerance = 1e-12 if dtype == jnp.float64 else 1e-2
    assert_close(np.asarray(actual, float), np.asarray(expected, float), tolerance)


def test_an_empty_batch():
    actual = quick_jit(functools.partial(gradients, rx.relax(pick)))(SCORES[:0], ROWS[:0])
    assert [g.shape for g in actual] == [(0, N), (0, N, D)]


def test_classes_that_are_data_pick_their_weights():
    def gradient(fn, *args):
        return quick_jit(jax.grad(nonlinear(fn)))(SCORES, *args)

    relaxed = rx.relax(lambda s, classes: 1.0 * (best(s)[:, None] == classes))
    assert_close(gradient(relaxed, np.arange(N)), gradient(weights))
    expected = gradient(lambda s: weights(s)[:, [4, 0, 0]] * np.array([1, 1, 0]))
    assert_close(gradient(relaxed, np.array([4, 0, N])), expected)


def test_the_coordinates_of_a_flat_argmax_are_read_without_a_row_for_each_class():
    def loss(scores, states):
        start, end = jnp.unravel_index(scores.argmax(), scores.shape)
        return jnp.sin(states[start] * states[end]).sum()

    def explicit(scores, states):
        span = rx.one_hot(scores, axis=(0, 1))
        return jnp.sin((span.sum(1) @ states) * (span.sum(0) @ states)).sum()

    steps = [jax.grad(f, (0, 1)) for f in (rx.relax(loss), explicit)]
    assert_close(*(quick_jit(step)(SCORES[:, :B], ROWS[:, 0]) for step in steps))
    large = [jax.ShapeDtypeStruct((384, 384), jnp.float32)] * 2
    ours, theirs = (temporary_bytes(step, *large) for step in steps)
    assert ours <= 10 * min(theirs, 2**20)


def test_a_shared_table_is_not_copied_for_each_query():
    scores, table = jnp.zeros((64, 512)), jnp.zeros((512, 256))
    step = quick_jit(jax.grad(nonlinear(rx.relax(lambda s, u: u[best(s)])), (0, 1)))
    assert "64x512x256" not in step.lower(scores, table).as_text()


def test_a_call_that_is_not_differentiated_computes_no_relaxation():
    program = jax.jit(rx.relax(pick)).lower(SCORES, ROWS).compile().as_text()
    assert "exponential" not in program
    assert " dot(" not in program

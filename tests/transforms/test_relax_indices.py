"""Whatever is done with an index, the gradient is that of `gather` over each class's result."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from jax import lax
from oracles import normal
from transforms.models import quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

B, N = 3, 6
SCORES, TABLE, GRID = normal(0, B, N), normal(1, N, 2), normal(2, 4, 5)
IDS, MOVES = (
    np.array([4, 0, 0, 5, 2, 1]),
    np.array([[0, 1], [1, 0], [0, -1], [-1, 0], [0, 0], [1, 1]]),
)


def grid_world(i, table, grid):
    start = jnp.array([1, 1])
    target = jnp.clip(start + jnp.asarray(MOVES)[i], 0, 3)
    is_wall = jnp.eye(4, dtype=bool)[target[0], target[1]]
    position = jax.tree.map(lambda a, b: lax.select(is_wall, a, b), start, target)
    return grid[position[0], position[1]] + jnp.all(position >= jnp.array([1, 2]))


def board(i, table, grid):
    stones = jnp.array([1, 0, 0, 1, 1, 0]).at[i].set(1)
    return table[stones.reshape(2, 3).sum(1).max()]


# Each takes one index, a table of N rows, and a grid.
FUNCTIONS = {
    "i - 1": lambda i, t, g: t[i - 1],
    "past the end": lambda i, t, g: t[2 * i + 1],
    "a short table": lambda i, t, g: t[:3][i],
    "modulo": lambda i, t, g: t[(i + 4) % N],
    "a row": lambda i, t, g: (i // 3).astype(float),
    "a parity": lambda i, t, g: jax.nn.one_hot(i % 2, 2),
    "bits": lambda i, t, g: 1.0 * ((i >> jnp.arange(3)) & 1),
    "unravel_index": lambda i, t, g: g[jnp.unravel_index(i, (2, 3))],
    "coordinates": lambda i, t, g: jnp.stack(jnp.unravel_index(i, (2, 3))) * t[0],
    "a crop": lambda i, t, g: lax.dynamic_slice(g, jnp.unravel_index(i, (2, 3)), (2, 2)),
    "a window": lambda i, t, g: lax.dynamic_slice_in_dim(t, i, 2),
    "neighbours": lambda i, t, g: t[(i + jnp.arange(2)) % N],
    "roll": lambda i, t, g: jnp.roll(t, i, axis=0),
    "a threshold": lambda i, t, g: jnp.where(i > 2, t[0], t[1]),
    "a prefix": lambda i, t, g: t[:, 0] * (jnp.arange(N) <= i),
    "a condition": lambda i, t, g: jnp.where(i, t[0], t[1]),
    "i + 1 == c": lambda i, t, g: jnp.where(i + 1 == 2, 1.0, -1.0),
    "either of two": lambda i, t, g: t[0] * ((i == 1) | (i == 4)),
    "a table of integers": lambda i, t, g: t[jnp.asarray(IDS)[i]],
    "its one-hot": lambda i, t, g: jax.nn.one_hot(jnp.asarray(IDS)[i], N),
    "a table of flags": lambda i, t, g: jnp.where(jnp.asarray(IDS > 1)[i], t[0], t[1]),
    "set": lambda i, t, g: t.at[i].set(g[0, :2]),
    "set in a column": lambda i, t, g: t.at[i, 1].set(2.0),
    "add": lambda i, t, g: t.at[i - 1].add(g[0, :2]),
    "multiply": lambda i, t, g: t.at[i].multiply(g[0, 0], unique_indices=True),
    "complex": lambda i, t, g: (1j * t).at[i].set(2j).imag,
    "max": lambda i, t, g: t.at[i].max(0.1),
    "flags": lambda i, t, g: t[:, 0] * jnp.zeros(N, bool).at[i].set(True),
    "a patch": lambda i, t, g: lax.dynamic_update_slice(g, t[:2], (i // 3, i % 3)),
    "switch": lambda i, t, g: lax.switch(i, [jnp.sin, jnp.cos, jnp.tanh], t),
    "cond": lambda i, t, g: lax.cond(i > 3, jnp.sin, jnp.cos, t),
    "a switch of integers": lambda i, t, g: t[lax.switch(i, [lambda: 4, lambda: 0, lambda: 2])],
    "a loop": lambda i, t, g: t[lax.fori_loop(0, 2, lambda _, j: (2 * j + 1) % 5, i)],
    "a grid world": grid_world,
    "a board": board,
}


def check(choose, per_class, cotangent_seed=9):
    """`per_class` gives `[..., N, *features]`, with one axis before N for each of the scores'."""

    @quick_jit
    def run(*args):
        value, pullback = jax.vjp(rx.relax(choose), *args)
        cotangent = normal(cotangent_seed, value.size).reshape(value.shape)
        plain, usual = jax.vjp(choose, *args)
        return value, plain, pullback(cotangent), usual(cotangent), per_class(*args[1:]), cotangent

    value, plain, (actual, *others), (_, *usual), results, cotangent = run(SCORES, TABLE, GRID)
    np.testing.assert_array_equal(value, plain, strict=True)
    gains = np.einsum("bf,nf->bn", cotangent.reshape(B, -1), np.float64(results).reshape(N, -1))
    assert np.abs(actual).max() > 1e-3
    assert_close(actual, oracles.pullback(oracles.softmax(SCORES), gains))
    assert_close(others, usual)


def every_class(function):
    return lambda *args: jax.vmap(lambda i: function(i, *args))(jnp.arange(N))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_batch_of_choices(name):
    function = FUNCTIONS[name]
    check(
        lambda s, *args: jax.vmap(lambda s: function(s.argmax(), *args))(s), every_class(function)
    )


@pytest.mark.parametrize(
    "name", ["a crop", "set", "a patch", "switch", "cond", "a switch of integers", "a grid world"]
)
def test_one_choice_at_a_time(name):
    function = FUNCTIONS[name]
    check(lambda s, *args: lax.map(lambda s: function(s.argmax(), *args), s), every_class(function))


def weights(scores):
    return rx.one_hot(scores)


def decoded(s, t):
    def step(token, scores):
        return jnp.asarray(IDS)[scores.argmax(-1)], jnp.take(t, token, axis=0)

    return lax.scan(step, jnp.zeros(B, int), jnp.stack([s, s]))[1][1]


SEVERAL = {
    "a histogram": (
        lambda s, t: jnp.zeros(N).at[s.argmax(-1)].add(t[:B, 0]),
        lambda s, t: t[:B, 0] @ weights(s),
    ),
    "bincount": (
        lambda s, t: 1.0 * jnp.bincount(s.argmax(-1), length=N),
        lambda s, t: weights(s).sum(0),
    ),
    "a write in each row": (
        lambda s, t: s.at[jnp.arange(B), s.argmax(-1)].set(t[:B, 0]),
        lambda s, t: s + weights(s) * (t[:B, :1] - s),
    ),
    "a sum of indices": (
        lambda s, t: s.argmax(-1).cumsum().astype(float),
        lambda s, t: rx.argmax(s).cumsum(),
    ),
    "a flat index of two choices": (
        lambda s, t: t[s[:, :2].argmax(-1) * 3 + s[:, 3:].argmax(-1)],
        lambda s, t: jnp.einsum(
            "bi,bj,ijd->bd", weights(s[:, :2]), weights(s[:, 3:]), t.reshape(2, 3, 2)
        ),
    ),
    "the length before an end token": (
        lambda s, t: jnp.cumprod((s.argmax(-1) != 0) * 1.0).sum(),
        lambda s, t: jnp.cumprod(1 - weights(s)[:, 0]).sum(),
    ),
    "agreement with labels": (
        lambda s, t: jnp.mean(s.argmax(-1) == IDS[:B]),
        lambda s, t: weights(s)[np.arange(B), IDS[:B]].mean(),
    ),
    "token ids in a carry": (decoded, lambda s, t: weights(s) @ t[IDS]),
    "a position that adds up moves": (
        lambda s, t: (
            1.0 * lax.scan(lambda x, s: (x + jnp.asarray(MOVES)[s.argmax()], None), MOVES[0], s)[0]
        ),
        lambda s, t: weights(s).sum(0) @ MOVES + MOVES[0],
    ),
    "a branch for each expert": (
        lambda s, t: sum(jnp.where((s.argmax(-1) == e)[:, None], t[e], 0) for e in range(N)),
        lambda s, t: weights(s) @ t,
    ),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_choices_at_once(name):
    def gradients(fn):
        return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))(SCORES, TABLE)

    plain, explicit = SEVERAL[name]
    actual, expected = quick_jit(lambda: (gradients(rx.relax(plain)), gradients(explicit)))()
    assert np.abs(expected[0]).max() > 1e-3
    assert_close(actual, expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda i, t: t[i - 1],
        lambda i, t: t[jnp.arange(512)[::-1][i]],
        lambda i, t: jax.nn.one_hot(i // 2, 512),
    ],
)
def test_no_array_has_a_row_for_each_query_and_class(read):
    loss = rx.relax(lambda s, t: jnp.sin(read(s.argmax(-1), t)).sum())
    text = jax.jit(jax.grad(loss)).lower(jnp.zeros((64, 512)), jnp.zeros((512, 256))).as_text()
    assert "64x512x256" not in text and "64x512x512" not in text

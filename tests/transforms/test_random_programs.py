"""The rule itself, on seeded random programs built from the steps and wrappers that are supported.

Each block maps `[B, N]` scores to a result of that shape. It is written with `jnp`, and again with
the explicit functions wherever its step jumps.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from jax import lax
from jax.nn import log_softmax, one_hot, sigmoid, softmax
from oracles import normal
from transforms.models import quick_jit

import jax_relax as rx

pytestmark = pytest.mark.filterwarnings("error:relax")

B, N, KEY, sg = 2, 4, jax.random.key(0), lax.stop_gradient
X, TABLE = normal(0, B, N), jnp.asarray(normal(1, N, N))


class Block(NamedTuple):
    verdict: str
    plain: Callable
    explicit: Callable | None = None


def best(x):
    return x.argmax(-1)


def rows(x, indices):
    return jnp.take_along_axis(x, indices, -1)


def noise(x):
    return jax.random.gumbel(KEY, x.shape)


def sampled(x):
    index = jax.random.categorical(KEY, x)
    return TABLE[index] + 0.1 * rows(log_softmax(x), index[..., None])


def sampled_explicitly(x):
    choice = rx.one_hot(x + noise(x))
    return choice @ TABLE + 0.1 * jnp.sum(choice * log_softmax(x), -1, keepdims=True)


def reinforce(x):
    index = jax.random.categorical(KEY, x)
    return TABLE[index] * rows(log_softmax(x), index[..., None])


BLOCKS = [
    Block("jumps", lambda x: TABLE[best(x)], lambda x: rx.one_hot(x) @ TABLE),
    Block(
        "jumps",
        lambda x: TABLE[best(softmax(x)) - 1],
        lambda x: rx.one_hot(x) @ TABLE[[3, 0, 1, 2],],
    ),
    Block("jumps", lambda x: x * one_hot(x.argmin(-1), N), lambda x: x * rx.one_hot(-x)),
    Block("jumps", lambda x: x * (best(x) == 1)[..., None], lambda x: x * rx.one_hot(x)[..., 1:2]),
    Block(
        "jumps",
        lambda x: TABLE[lax.top_k(x, 2)[1]].prod(-2),
        lambda x: rx.gather_top_k(TABLE, x, 2, batch_dims=0).prod(-2),
    ),
    Block(
        "jumps",
        lambda x: TABLE[0][jnp.argsort(x)],
        lambda x: rx.sort_by(TABLE[0], x, hard=True, batch_dims=0),
    ),
    Block(
        "jumps",
        lambda x: jnp.where(x > 0.2, x, 3.0),
        lambda x: rx.where(rx.greater(x, 0.2), x, 3.0),
    ),
    Block("jumps", lambda x: TABLE[0] * (sigmoid(x) > 0.5), lambda x: TABLE[0] * rx.gate(x)),
    Block("jumps", lambda x: jnp.sign(x) * jnp.cos(x), lambda x: rx.sign(x) * jnp.cos(x)),
    Block("jumps", lambda x: jnp.round(3 * x) * x, lambda x: rx.round(3 * x) * x),
    Block("jumps", sampled, sampled_explicitly),
    Block("continuous", jax.nn.leaky_relu),
    Block("continuous", jax.nn.hard_tanh),
    Block("continuous", lambda x: rows(x, jnp.argsort(x))),
    Block("continuous", lambda x: x * rows(log_softmax(x), best(x)[..., None])),
    Block("continuous", lambda x: jnp.interp(x, jnp.arange(N) - 2.0, TABLE[1])),
    Block("has a gradient", lambda x: x + sg(jnp.round(x) - x)),
    Block("has a gradient", lambda x: one_hot(best(x), N) + softmax(x) - sg(softmax(x))),
    Block("has a gradient", reinforce),
    Block("masks", lambda x: softmax(x - 300 * one_hot(best(x), N))),
    Block("masks", lambda x: softmax(jnp.where(x > 1, -1e9, x) + TABLE[0])),
]

WRAPPERS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda x: jax.vmap(f)(x[None])[0],
    lambda f: lambda x: lax.map(f, x[None])[0],
    lambda f: lambda x: lax.scan(lambda y, _: (f(y) / 2 + x, None), x, length=2)[0],
    lambda f: lambda x: lax.switch(KEY.size - 1, [f, jnp.sin], x),
]


def program(rng, count):
    """The blocks of a loss, and a function that makes the loss of some of their forms."""
    blocks = [BLOCKS[n] for n in rng.choice(len(BLOCKS), count, replace=False)]
    wrappers = [WRAPPERS[n] for n in rng.integers(len(WRAPPERS), size=count)]
    layers = rng.normal(size=(count + 1, N, N)).astype(np.float32) / 2

    def loss_of(form):
        def loss(x):
            for number, (block, wrap) in enumerate(zip(blocks, wrappers, strict=True)):
                with jax.named_scope(f"block{number}"):
                    x = wrap(form(block))(x @ layers[number]) + x / 4
            return jnp.sin(x @ layers[-1]).sum()

        return loss

    return blocks, loss_of


def plain(block):
    return block.plain


def explicit(block):
    return block.explicit or block.plain


@pytest.mark.parametrize("seed", range(24))
def test_relax_keeps_values_adds_up_and_matches_the_explicit_program(seed):
    rng = np.random.default_rng(seed)
    (_, first), (_, second) = program(rng, 2), program(rng, 1)
    f, g = first(plain), second(plain)

    def both(x):
        return f(x) + 1e-2 * g(x) + 1e-3 * jnp.sum(x**2)

    @quick_jit
    def run(x):
        value, total = jax.value_and_grad(rx.relax(both, ops="all"))(x)
        parts = [jax.grad(rx.relax(each, ops="all"))(x) for each in (f, g)]
        return value, both(x), total, parts, jax.grad(first(explicit))(x)

    value, original, total, parts, expected = run(X)
    assert_close(value, original, 1e-6)
    assert_close(total, parts[0] + 1e-2 * parts[1] + 2e-3 * X, 1e-4)
    assert_close(parts[0], expected, 1e-4)


@pytest.mark.parametrize("seed", range(60))
def test_diagnose_and_relax_agree_about_every_step(seed):
    blocks, loss_of = program(np.random.default_rng(seed), 3)
    loss = loss_of(plain)
    report = rx.diagnose(loss, X)
    verdicts = {block.verdict for block in blocks}
    assert {step.verdict for step in report.steps} == verdicts
    assert bool(report.partly_blocked) == bool(verdicts & {"jumps", "masks"})
    for number, block in enumerate(blocks):
        # A revived step is one whose scores the relaxed program takes to one of our own rules.
        relaxed = rx.relax(loss, ops="all", only=f"block{number}")
        rules = [str(jax.make_jaxpr(f)(X)).count("custom_vjp") for f in (relaxed, loss)]
        assert (rules[0] > rules[1]) == (block.verdict == "jumps")
    after = rx.diagnose(rx.relax(loss, ops="all"), X).steps
    assert "jumps" not in {step.verdict for step in after}

"""Derivatives at every order, against finite differences and the stop-gradient idiom."""

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import COVERING, FUNCTIONS, LOGITS, SOFT_LOOKUP, SOME_MASKED, VALUES, Case, over
from jax import lax
from jax.flatten_util import ravel_pytree

import jax_relax as rx

SMOOTH = [case for case in COVERING if not case.hard and case.name != "take"] + [
    Case("one_hot", FUNCTIONS["one_hot"], "sparsemax"),
    Case("one_hot", FUNCTIONS["one_hot"], "entmax15"),
    Case("argmax", FUNCTIONS["argmax"], "gumbel_sparsemax"),
    Case("k_hot", FUNCTIONS["k_hot"], "gumbel_softmax"),
    Case("gather_top_k", FUNCTIONS["gather_top_k"]),
    SOFT_LOOKUP,
]


@over(SMOOTH)
def test_soft_derivatives_match_finite_differences(case, float64):
    checks.soft_derivatives_match_finite_differences(case)


def idiom(logits, temperature):
    p = jax.nn.softmax(jnp.where(SOME_MASKED, logits / temperature, -jnp.inf))
    hard = jax.nn.one_hot(jnp.argmax(p, axis=-1), p.shape[-1])
    return hard + (p - lax.stop_gradient(p))


IDIOMS = {
    "one_hot": lambda w, values: w,
    "argmax": lambda w, values: (w * jnp.arange(8.0)[None]).sum(axis=-1),
    "gather": lambda w, values: (w[..., None] * values).sum(axis=1),
}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "forward_mode"),
    [("one_hot", False), ("argmax", True), ("gather", False), ("gather", True)],
)
def test_hard_derivatives_match_the_idiom_at_every_order(name, forward_mode):
    point, unravel = ravel_pytree((LOGITS, VALUES, 0.8))
    direction = oracles.normal(3, point.size) / 4

    def ours(logits, values, temperature):
        padded = jnp.where(SOME_MASKED[..., None], values, jnp.nan)
        options = {"temperature": temperature, "where": SOME_MASKED, "forward_mode": forward_mode}
        return FUNCTIONS[name](logits, padded, **options)

    def theirs(logits, values, temperature):
        return IDIOMS[name](idiom(logits, temperature), values)

    def derivatives(function):
        first = jax.grad(lambda point: jnp.sin(function(*unravel(point))).sum())
        second = jax.grad(lambda point: (first(point) * direction).sum())
        third = jax.grad(lambda point: (second(point) * direction).sum())
        return jax.jit(lambda x: (first(x), jax.jacfwd(first)(x), second(x), third(x)))(point)

    assert_close(derivatives(ours), derivatives(theirs), 1e-4)


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("hard", [True, False])
def test_second_derivatives_survive_a_scan(hard, forward_mode):
    def pick(row):
        return rx.gather(*row, method="entmax15", hard=hard, forward_mode=forward_mode)

    def curvature(mapped):
        gradient, point = jax.grad(lambda rows: jnp.sin(mapped(rows)).sum()), (VALUES, LOGITS)
        return jax.jit(lambda: jax.jvp(gradient, (point,), (point,)))()

    assert_close(curvature(lambda rows: lax.map(pick, rows)), curvature(jax.vmap(pick)))


@pytest.mark.parametrize("method", ["softmax", "sparsemax", "entmax15", rx.Entmax(1.3)], ids=str)
def test_the_backward_pass_keeps_one_array_of_weights(method):
    logits = oracles.normal(0, 16, 100)
    _, pullback = jax.vjp(lambda x: rx.one_hot(x, method=method), logits)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < 1.1 * logits.nbytes


@pytest.mark.parametrize("method", ["softmax", "entmax15", rx.Entmax(1.3), rx.Entmax(2.5)], ids=str)
def test_third_derivatives_inside_a_scan_match_finite_differences(method, float64, form):
    logits, direction = np.float64(oracles.normal(0, 2, 2, 40)) / 4

    def loss(step):
        rows = logits + step * direction
        weights = lax.map(lambda row: rx.one_hot(row, method=method, hard=False), rows)
        return jnp.sin(3 * weights + rows).sum()

    derivatives = jax.jit(jax.value_and_grad(jax.grad(jax.grad(loss))))
    (_, third), (ahead, _), (behind, _) = map(derivatives, [0.0, 1e-7, -1e-7])
    assert_close(third, (ahead - behind) / 2e-7, 1e-5)

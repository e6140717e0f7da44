"""Under each of JAX's coming defaults, the library gives what it gives without them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from contract_cases import LOGITS, VALUES
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jax_relax as rx
from jax_relax._core.runtime import jax_internals

KEY, SCORES, TABLE = jax.random.key(0), np.float32([0.3, 1, -0.5]), np.float32([1, 5, -2])
FLAGS = ["jax_remat3", "jax_scan3", "jax_custom_vjp3", "jax_custom_jvp3"]


@pytest.fixture(params=FLAGS)
def with_and_without(request):
    """Runs a function twice: with the flag on, and with it off."""
    if request.param not in jax.config.values:
        pytest.skip("This JAX has no such flag.")
    before = jax.config.values[request.param]

    def run(function):
        results = []
        for value in True, False:
            jax.config.update(request.param, value)
            results.append(function())
        return results

    run.flag = request.param
    yield run
    jax.config.update(request.param, before)


FUNCTIONS = {
    "gather": lambda x: rx.gather(VALUES, x, batch_dims=1),
    "sparsemax": rx.sparsemax,
    "log_gumbel_softmax": lambda x: rx.log_gumbel_softmax(KEY, x),
    "perturbed": lambda x: rx.one_hot(x, method=rx.Perturbed(3), key=KEY),
    "gather_top_k": lambda x: rx.gather_top_k(VALUES, x, 2, batch_dims=1),
    "lookup": lambda x: rx.lookup(x, x, score="l2", chunk_size=3),
    "steps": lambda x: rx.where(rx.greater(x, 0), rx.quantize(x, 0.1, -3, 3), rx.round(x)),
    "switch": lambda x: rx.switch(x[0, :2], [jnp.sin, jnp.cos], x),
    "sort": lambda x: rx.sort(x, hard=True),
    "match": rx.match,
    "solver": rx.through_solver(lambda x: x > 0, step=1),
    "attention": lambda x: rx.dot_product_attention(*[jnp.resize(x, (1100, 1, 3))] * 3),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name, with_and_without):
    has_loop = name in ("gather_top_k", "lookup", "attention")
    if has_loop and with_and_without.flag == "jax_custom_vjp3" and jax.__version_info__ < (0, 12):
        pytest.skip("Under this flag, JAX itself fails on a custom rule in a checkpointed scan.")
    step = jax.value_and_grad(lambda x: jnp.sin(FUNCTIONS[name](x)).mean())
    assert_close(*with_and_without(lambda: jax.jit(lambda x: step(x))(LOGITS)))


def pick(scores):
    return jnp.asarray(TABLE)[checkpoint_name(jnp.argmax(scores), "best")]


def by_rule(kind):
    rule = kind(lambda x: x)
    if kind is jax.custom_vjp:
        rule.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    else:
        rule.defjvp(lambda primals, tangents: (primals[0], tangents[0]))
    return rule


def in_a_scan(scores):
    return lax.scan(lambda total, _: (total + pick(scores) / 2, None), 0.0, length=2)[0]


PICKS = {
    "checkpoint": lambda scores: jax.checkpoint(lambda x: pick(x))(scores),
    "scan": in_a_scan,
    "custom_vjp": lambda scores: pick(by_rule(jax.custom_vjp)(scores)),
    "custom_jvp": lambda scores: pick(by_rule(jax.custom_jvp)(scores)),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", PICKS)
def test_relax(name, with_and_without):
    expected = jax.grad(functools.partial(rx.gather, TABLE))(SCORES)
    for gradient in with_and_without(lambda: jax.grad(rx.relax(PICKS[name]))(SCORES)):
        assert_close(gradient, expected)


def test_diagnose(with_and_without):
    stopped = jax.custom_vjp(lambda x: x)
    stopped.defvjp(lambda x: (x, None), lambda _, cotangent: (None,))

    def loss(p):
        picked = sum(function(p[name]) for name, function in PICKS.items())
        return picked + rx.gather(TABLE, p["ours"]) + stopped(p["stopped"]).sum()

    params = dict.fromkeys([*PICKS, "ours", "stopped"], SCORES)
    flagged, plain = with_and_without(lambda: rx.diagnose(loss, params))
    assert flagged.live == ["['ours']"] and len(flagged.cut_off) == 5
    assert str(flagged) == str(plain)


@pytest.mark.quick
def test_the_flags_that_the_functions_read_are_still_there(with_and_without):
    def read():
        with jax_internals.without_scan3():
            jaxpr = jax.make_jaxpr(lambda x: lax.map(lambda x: -x, x))(SCORES)
        is_plain = jax_internals.can_transpose_checkpoints() != jax.config.jax_remat3
        return [eqn.primitive.name for eqn in jaxpr.eqns], is_plain

    assert with_and_without(read) == [(["scan"], True)] * 2


def test_a_vmap_is_noticed_only_when_it_is_innermost_and_maps_the_array():
    def is_noticed(transform):
        found = []

        def note(x, y):
            found.append(jax_internals.is_mapped_directly(x))
            return jnp.sum(x * y)

        transform(note)(LOGITS, LOGITS)
        return found[0]

    assert is_noticed(jax.vmap) and is_noticed(lambda f: jax.jit(jax.vmap(f)))
    assert not is_noticed(lambda f: jax.vmap(jax.grad(f, 1)))
    assert not is_noticed(lambda f: jax.vmap(jax.vmap(f, (None, 0))))

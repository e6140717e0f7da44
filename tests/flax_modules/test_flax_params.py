"""An `nnx.Param` can be passed wherever its array can."""

import jax
import jax.numpy as jnp
import pytest
from checking import assert_close
from flax import nnx
from oracles import normal

import jax_relax as rx

TABLE, SCORES = jnp.asarray(normal(0, 5, 3)), normal(1, 5)

USES = {
    "gather": lambda table: rx.gather(table, SCORES),
    "gather_top_k": lambda table: rx.gather_top_k(table, SCORES, 2),
    "take": lambda table: rx.take(table, 1.25),
    "lookup": lambda table: rx.lookup(SCORES[:3], table, table),
    "straight_through": rx.straight_through(jnp.round, lambda w: w),
    "straight_through of the identity": rx.straight_through(lambda w: w, jnp.tanh),
    "custom_gradient": rx.custom_gradient(lambda w: (jnp.sign(w), lambda g: g)),
    "custom_gradient of the identity": rx.custom_gradient(lambda w: (w, lambda g: -g)),
}


@pytest.mark.parametrize("name", USES)
def test_the_result_is_an_array_and_the_gradient_reaches_the_param(name):
    def loss(table):
        result = USES[name](table)
        assert isinstance(result, jax.Array)
        return jnp.sin(result).sum()

    step = jax.jit(jax.value_and_grad(loss))
    value, gradient = step(nnx.Param(TABLE))
    assert_close((value, gradient[...]), step(TABLE), 0)


def test_rngs_in_place_of_a_key_are_named():
    with pytest.raises(TypeError, match=r"(?s)key must be a PRNG key.*Rngs"):
        rx.gumbel_softmax(nnx.Rngs(0), SCORES)

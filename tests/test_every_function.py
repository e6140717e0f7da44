"""With the doctests, these make the quick tests reach every function and method."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import COVERING, INPUTS, SIMPLEX_MAPS, SOME_MASKED, over, plain_step

import jax_relax as rx

pytestmark = pytest.mark.quick


@over([*COVERING, *SIMPLEX_MAPS])
def test_every_function_and_method_has_a_finite_gradient_that_spares_masked_classes(case):
    value, gradients = plain_step(case)(INPUTS, {"where": SOME_MASKED, "key": jax.random.key(0)})
    assert jnp.isfinite(value) and all(np.isfinite(g).all() for g in gradients.values())
    assert gradients["logits"].any()
    if case.name not in ("lookup", "take"):
        assert not gradients["logits"][~SOME_MASKED].any()


KEY, LOGITS, TABLE = jax.random.key(0), oracles.normal(0, 64, 512), np.eye(512, dtype="f4")
SOFTMAX = oracles.softmax(LOGITS)
# Each function, and the slopes that give its Jacobian.
HOT_PATHS = {
    "one_hot": (rx.one_hot, lambda: SOFTMAX),
    "channels": (lambda x: rx.one_hot(x.T, axis=0).T, lambda: SOFTMAX),
    "sparsemax": (rx.sparsemax, lambda: oracles.sparsemax(LOGITS) > 0),
    "entmax15": (rx.entmax, lambda: np.sqrt(oracles.entmax(LOGITS, 1.5))),
    "gumbel": (
        lambda x: rx.gumbel_softmax(KEY, x, hard=True),
        lambda: oracles.softmax(LOGITS + jax.random.gumbel(KEY, LOGITS.shape)),
    ),
    "k_hot": (lambda x: rx.k_hot(x, 8), lambda: oracles.entmax(LOGITS, 1, 8) % 1),
    "gather": (lambda x: rx.gather(TABLE, x, batch_dims=0, precision="highest"), lambda: SOFTMAX),
    "lookup": (lambda x: rx.lookup(x, TABLE, chunk_size=24, precision="highest"), lambda: SOFTMAX),
}


@pytest.mark.optimised
@pytest.mark.parametrize("name", HOT_PATHS)
def test_each_hot_path_under_the_default_flags_of_xla(name):
    function, slopes = HOT_PATHS[name]
    cotangent = oracles.normal(1, *LOGITS.shape)
    gradient = jax.jit(jax.grad(lambda x: (function(x) * cotangent).sum()))(LOGITS)
    assert_close(gradient, oracles.pullback(slopes(), cotangent))

"""Points 1 to 5 again, on arrays large enough for the code paths that XLA takes in training."""

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from compiling import skip_if_miscompiled

import jax_relax as rx

KEY = jax.random.key(0)
SHAPES = {
    "square": ((64, 64), -1),
    "short": ((4096, 8), -1),
    "odd": ((37, 1003), -1),
    "long": ((11, 20_000), -1),
    "channels": ((21, 4096), 0),
}
# Each function, and the entmax that it is.
WEIGHTS = {
    "one_hot": (rx.one_hot, {"alpha": 1, "hard": True}),
    "softmax": (rx.softmax, {"alpha": 1}),
    "sparsemax": (rx.sparsemax, {"alpha": 2}),
    "entmax15": (rx.entmax, {"alpha": 1.5}),
    "entmax": (lambda x, **o: rx.entmax(x, alpha=1.3, **o), {"alpha": 1.3}),
    "k_hot": (lambda x, **o: rx.k_hot(x, 2, hard=False, **o), {"alpha": 1, "k": 2}),
}
OTHERS = {
    "argmax": lambda x: rx.argmax(x)[:, None],
    "hard k_hot": lambda x: rx.k_hot(x, 3),
    "gumbel": lambda x: rx.gumbel_softmax(KEY, x, hard=True),
    "reinmax": lambda x: rx.one_hot(x, method="reinmax", key=KEY),
    "log sample": lambda x: rx.log_gumbel_softmax(KEY, x),
    "log density": lambda x: rx.gumbel_softmax_log_prob(jnp.zeros_like(x), x)[:, None],
    "loss": lambda x: rx.sparsemax_loss(x, jnp.zeros(len(x), int))[:, None],
    "gather": lambda x: rx.gather(jnp.ones((x.shape[1], 2)), x, batch_dims=0),
    "gather_top_k": lambda x: rx.gather_top_k(jnp.ones(x.shape[1]), x, 2, batch_dims=0),
    "lookup": lambda x: rx.lookup(x.sum(axis=1, keepdims=True), jnp.ones((x.shape[1], 1))),
}

pytestmark = pytest.mark.optimised


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", WEIGHTS)
def test_edge_rows(name, shape):
    function, options = WEIGHTS[name]
    checks.edge_rows(function, *SHAPES[shape], **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", WEIGHTS)
def test_edge_rows_in_the_forms_for_a_gpu(name, shape, gpu_form):
    skip_if_miscompiled()
    function, options = WEIGHTS[name]
    # A CPU adds these forms' sums term by term, which puts 20,000 equal terms off by 1e-4.
    checks.edge_rows(function, *SHAPES[shape], **options, gradient_tolerance=3e-4)


@pytest.mark.parametrize("shape", [(64, 64), (11, 20_000)])
@pytest.mark.parametrize("name", OTHERS)
def test_a_nan_spoils_its_own_row_alone(name, shape):
    logits = oracles.normal(0, *shape)
    logits[0, 0] = logits[1, 33] = logits[2, -1] = np.nan
    result = np.asarray(OTHERS[name](logits))
    assert np.isnan(result[:3]).all() and np.isfinite(result[3:]).all()


@pytest.mark.parametrize("name", ["one_hot", "sparsemax", "entmax15"])
def test_the_passes_agree_across_a_scan_on_logits_rounded_in_the_same_jit(name):
    logits, cotangent = oracles.normal(0, 2, 2, 64, 200)
    cotangent = np.float32(cotangent.astype(jnp.bfloat16))
    function = WEIGHTS[name][0]

    def layer(x):
        return function((x * 1.7).astype(jnp.bfloat16), temperature=0.93).astype(jnp.float32)

    def loss(x):
        return jnp.sum(jax.lax.map(layer, x) * cotangent)

    rounded = np.float64((logits * np.float32(1.7)).astype(jnp.bfloat16)) / 0.93
    slopes = {
        "one_hot": oracles.softmax(rounded),
        "sparsemax": oracles.sparsemax(rounded) > 0,
        "entmax15": np.sqrt(oracles.entmax(rounded, 1.5)),
    }
    expected = 1.7 / 0.93 * oracles.pullback(slopes[name], cotangent)
    # The gradient is rounded to bfloat16 once, by at most half a unit in its last place.
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(logits), expected, rtol=2**-8, atol=1e-6)

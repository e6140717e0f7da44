"""The router's capacity, statistics, probability gate and mask of experts."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, cpu_mesh, temporary_bytes
from flax import nnx
from flax_modules.layers import FEATURES, apply, build, with_gradients
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import normal

import jax_relax as rx

TOKENS, KERNEL, EXPERTS = normal(0, 12, FEATURES), normal(1, FEATURES, 4), normal(2, 4, FEATURES, 3)
MASK = np.arange(12) % 4 != 1


def router(api="linen", **options):
    module = build(api, "TopKRouter", **{"num_experts": 4, "k": 2, **options})
    return lambda kernel, x, **keywords: apply(module, {"kernel": kernel}, x, **keywords)


def queue(capacity):
    """The experts and places of the two best choices, handed out one at a time."""
    choices, taken = np.argsort(-TOKENS @ KERNEL)[:, :2], [0] * 4
    indices, positions = np.full((2, 12, 2), -1)
    for slot in range(2):
        for token in np.flatnonzero(MASK):
            expert = choices[token, slot]
            if taken[expert] < capacity:
                indices[token, slot], positions[token, slot] = expert, taken[expert]
                taken[expert] += 1
    return indices, positions


def mixture(kernel, experts, x, mask):
    routing = router(capacity_factor=0.6)(kernel, x, mask=mask)
    return routing.combine(jnp.tanh(routing.dispatch(x) @ experts + 1))


@functools.cache
def dense_mixture():
    """The values and gradients of `mixture`, by running every expert on every token."""
    chosen = np.eye(4, dtype=bool)[np.argsort(-TOKENS @ KERNEL)[:, :2]].any(axis=1)
    kept = (queue(4)[0][..., None] == np.arange(4)).any(axis=1)

    def run(kernel, experts, x):
        weights = kept * jax.nn.softmax(x @ kernel, where=chosen)
        return jnp.einsum("te,etf->tf", weights, jnp.tanh(x @ experts + 1))

    return jax.device_get(with_gradients(run, KERNEL, EXPERTS, TOKENS))


@pytest.mark.quick
def test_first_choices_go_first_and_padding_takes_no_place(strict):
    x = np.where(MASK[:, None], TOKENS, np.nan).reshape(3, 4, FEATURES)

    @jax.jit
    def run(x, mask):
        routing = router(capacity_factor=0.6, return_stats=True)(KERNEL, x, mask=mask)
        buffers = routing.dispatch(x)
        # What an expert makes of a free place is never read.
        return routing, buffers, routing.combine(jnp.where(buffers == 0, jnp.nan, buffers))

    routing, buffers, combined = jax.device_get(run(x, MASK.reshape(3, 4)))
    (indices, positions), logits = queue(4), np.float64(TOKENS) @ KERNEL
    kept = indices >= 0
    assert routing.capacity == 4 and 0 < kept.sum() < 16
    np.testing.assert_array_equal(routing.indices.reshape(12, 2), indices)
    np.testing.assert_array_equal(routing.positions.reshape(12, 2), positions)
    gates = kept * oracles.softmax(-np.sort(-logits)[:, :2])
    assert_close(routing.gates.reshape(12, 2), gates)
    assert_close(routing.weights.reshape(12, 4), (np.eye(4)[indices] * gates[..., None]).sum(1))
    assert_close(routing.dropped, 1 - kept.sum() / 18)
    load = np.bincount(np.argsort(-logits[MASK])[:, :2].ravel(), minlength=4) / 18
    assert_close(routing.loss, 4 * load @ oracles.softmax(logits[MASK]).mean(axis=0))
    assert_close(routing.logits.reshape(12, 4), MASK[:, None] * logits)
    assert_close(routing.z_loss, np.mean(np.log(np.exp(logits[MASK]).sum(axis=-1)) ** 2))

    expected = np.zeros((4, 4, FEATURES), np.float32)
    expected[indices[kept], positions[kept]] = TOKENS[np.nonzero(kept)[0]]
    np.testing.assert_array_equal(buffers, expected)
    assert_close(combined.reshape(12, -1), gates.sum(axis=-1, keepdims=True) * TOKENS)

    # Unmasked, a NaN token takes no place either, and shows in its own result.
    routing, _, combined = jax.device_get(run(x, np.ones((3, 4), bool)))
    np.testing.assert_array_equal(routing.positions.reshape(12, 2), positions)
    np.testing.assert_array_equal(np.isnan(combined).all(axis=-1).ravel(), ~MASK)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_dispatched_mixture_on_a_mesh_has_the_gradients_of_a_dense_one(axis_type):
    expected = dense_mixture()
    with jax.set_mesh(mesh := cpu_mesh(axis_type)):
        x = jax.device_put(TOKENS, NamedSharding(mesh, P("x")))
        found = with_gradients(functools.partial(mixture, mask=MASK), KERNEL, EXPERTS, x)
    assert_close(found, expected, 1e-4)


def test_memory_is_linear_in_the_tokens():
    x, mask = np.zeros((8192, FEATURES), np.float32), np.ones(8192, bool)
    # A mask of tokens x experts x capacity would take 9,832 bytes for each token.
    assert temporary_bytes(mixture, KERNEL, EXPERTS, x, mask) < 500 * 8192


@pytest.mark.parametrize(
    ("factor", "tokens", "capacity"), [(1.1, 100, 55), (5 / 3, 6, 5), (2, 0, 0)]
)
def test_capacity_is_exact(factor, tokens, capacity):
    def run(x):
        routing = router(capacity_factor=factor, dtype=jnp.bfloat16)(KERNEL, x)
        return routing.dispatch(x), routing.combine(routing.dispatch(x))

    buffers, combined = jax.eval_shape(run, np.zeros((tokens, FEATURES), jnp.bfloat16))
    assert buffers.shape == (4, capacity, FEATURES) and combined.shape == (tokens, FEATURES)
    assert buffers.dtype == combined.dtype == jnp.bfloat16


@pytest.mark.parametrize("gate", ["top_k", "k_hot", "probability"])
def test_evaluation_drops_no_token(api, gate):
    alike = np.tile(TOKENS[0], (2, 8, 1))

    @functools.partial(jax.jit, static_argnums=0)
    def run(deterministic):
        route = router(api, gate=gate, capacity_factor=1.25)
        routing = route(KERNEL, alike, deterministic=deterministic)
        return routing, routing.combine(routing.dispatch(alike) @ EXPERTS)

    assert run(False)[0].dropped == 6 / 16
    routing, combined = run(True)
    assert routing.dropped == 0 and routing.capacity == 16
    unlimited = router(api, gate=gate)(KERNEL, alike)
    assert_close(combined, np.einsum("bte,btf,efg->btg", unlimited.weights, alike, EXPERTS))


@pytest.mark.parametrize(
    ("factors", "capacities"),
    [((1, None), (6, 12)), ((1, 1.5), (6, 9)), ((None, 1.5), (None, 9)), ((None,) * 2,) * 2],
)
def test_the_mode_picks_the_capacity(factors, capacities):
    options = {"capacity_factor": factors[0], "eval_capacity_factor": factors[1]}

    def capacity(run, **keywords):
        return jax.eval_shape(lambda: run(TOKENS, **keywords)).capacity

    layer = build("nnx", "TopKRouter", num_experts=4, k=2, **options)
    training = capacity(layer)
    layer.eval()
    assert (training, capacity(layer)) == capacities
    assert capacity(layer, deterministic=False) == training
    linen = (router(**options), router(**options, deterministic=True))
    assert tuple(capacity(functools.partial(run, KERNEL)) for run in linen) == capacities


def test_a_router_pickled_without_an_eval_capacity_factor_evaluates():
    layer = build("nnx", "TopKRouter", num_experts=4, k=2, capacity_factor=1)
    del vars(layer)["eval_capacity_factor"]
    layer = pickle.loads(pickle.dumps(layer))
    layer.eval()
    assert nnx.eval_shape(lambda layer: layer(TOKENS), layer).capacity == 12


@pytest.mark.parametrize(
    ("gate", "k"), [("top_k", 1), ("top_k", 2), ("k_hot", 2), ("probability", 2)]
)
def test_an_automatic_temperature_trains_alike_at_any_scale(gate, k, strict):
    route = router(gate=gate, k=k, temperature="auto")

    @jax.jit
    def run(tokens):
        weights, pullback = jax.vjp(lambda kernel: route(kernel, tokens).weights, KERNEL)
        return weights, *pullback(normal(7, *weights.shape))

    weights, gradient = run(TOKENS)
    assert np.linalg.norm(gradient) > 0.1
    for scale in 1e-3, 1e3:
        assert_close(run(np.float32(scale) * TOKENS), (weights, gradient), 1e-4)


def test_an_automatic_temperature_is_fitted_to_every_available_expert(api):
    available, logits = np.array([True, True, False, True]), np.float64(TOKENS) @ KERNEL
    routing = router(api, temperature="auto")(KERNEL, TOKENS, expert_mask=available)
    best = -np.sort(np.where(available, -logits, np.inf))[:, :2]
    odds = np.exp(best / oracles.choice_temperature(logits, available))
    assert_close(routing.gates, odds / odds.sum(axis=-1, keepdims=True))


def test_options_that_are_off_add_no_leaf():
    axes = rx.nnx.RouterOutput(indices=0, gates=0, weights=0, loss=0)
    mapped = jax.vmap(functools.partial(router(), KERNEL), out_axes=axes)
    output = jax.eval_shape(mapped, TOKENS[None])
    assert jax.tree.structure(output) == jax.tree.structure(axes)
    assert len(jax.tree.leaves(output)) == 4
    with pytest.raises(ValueError, match="dispatch needs a capacity"):
        output.dispatch(TOKENS)


def test_dispatch_and_combine_refuse_what_they_would_misread():
    run = functools.partial(router(capacity_factor=1), KERNEL)
    routing, stacked = jax.eval_shape(run, TOKENS), jax.eval_shape(jax.vmap(run), TOKENS[None])
    with pytest.raises(ValueError, match=r"axes of the routed tokens, \(12,\)"):
        routing.dispatch(TOKENS[:1])
    with pytest.raises(ValueError, match=r"\(num_experts, capacity\) = \(4, 6\)"):
        routing.combine(np.zeros((6, 4, 3)))
    with pytest.raises(ValueError, match=r"jax.vmap\(RouterOutput.dispatch\)"):
        stacked.dispatch(TOKENS[None])
    buffers = jax.eval_shape(jax.vmap(rx.nnx.RouterOutput.dispatch), stacked, TOKENS[None])
    assert buffers.shape == (1, 4, 6, FEATURES)


def test_probability_gate_and_z_loss_have_plain_gradients():
    def found(kernel, x):
        routing = router(k=1, gate="probability", temperature=2.0, return_stats=True)(kernel, x)
        return routing.gates, routing.z_loss

    def expected(kernel, x):
        z_loss = jnp.mean(jnp.log(jnp.exp(x @ kernel).sum(axis=-1)) ** 2)
        return jax.nn.softmax(x @ kernel / 2).max(axis=-1, keepdims=True), z_loss

    assert_close(*(with_gradients(f, KERNEL, TOKENS) for f in (found, expected)), 1e-4)


def test_masked_experts_are_as_if_absent():
    def results(kernel, x, **keywords):
        run = router(num_experts=kernel.shape[1], return_stats=True)
        routing = run(kernel, x, **keywords)
        return routing.indices, routing.gates, routing.loss, routing.z_loss

    masked = functools.partial(results, expert_mask=np.array([1, 1, 1, 0]))
    assert_close(
        with_gradients(masked, KERNEL, TOKENS),
        with_gradients(lambda kernel, x: results(kernel[:, :3], x), KERNEL, TOKENS),
    )


@pytest.mark.parametrize("gate", ["top_k", "k_hot", "probability"])
def test_a_token_may_be_left_too_few_experts(gate):
    allowed = np.array([[0, 0, 0, 0], [0, 0, 1, 0], [1, 0, 0, 1]], bool)
    x = np.float32([[np.nan] * 4, [9, 9, 0, -3e38], [0, 9, 9, 0]])
    run = router("nnx", gate=gate, capacity_factor=1, return_stats=True)
    routing = jax.device_get(jax.jit(run)(2 * np.eye(4, dtype="f4"), x, expert_mask=allowed))
    np.testing.assert_array_equal(routing.indices, [[-1, -1], [2, -1], [0, 3]])
    each = 1 if gate == "k_hot" else 0.5
    assert_close(routing.gates, [[0, 0], [1, 0], [each, each]])
    np.testing.assert_array_equal(
        routing.logits[:2], [[0, 0, 0, 0], [-np.inf, -np.inf, 0, -np.inf]]
    )
    assert_close((routing.loss, routing.dropped, routing.z_loss), (1, 0, np.log(2) ** 2 / 2))


def test_a_traced_additive_expert_mask_gives_nan(strict):
    mask = np.int32([[0, 0, -10_000, -10_000], [1, 1, 0, 0], [0, 0, -10_000, 0]])
    run = jax.jit(router(capacity_factor=1))
    routing = run(KERNEL, TOKENS[:3], mask=np.array([1, 1, 0]), expert_mask=mask)
    assert np.isnan(routing.gates[0]).all() and (routing.indices[0] == -1).all()
    assert_close(routing.gates[1:].sum(axis=-1), [1, 0])


def test_a_traced_additive_mask_of_tokens_gives_nan(strict):
    routing = jax.jit(router())(KERNEL, TOKENS[:3], mask=np.int32([0, 0, -10_000]))
    assert np.isnan(routing.gates[2]).all() and np.isnan(routing.loss)
    assert (routing.indices == -1).all()


def test_bad_expert_masks():
    with pytest.raises(ValueError, match=r"expert_mask\[:, None, :\]"):
        router()(KERNEL, np.zeros((3, 3, FEATURES)), expert_mask=np.ones((3, 4), bool))
    with pytest.raises(TypeError, match="expert_mask must be a boolean"):
        router()(KERNEL, TOKENS, expert_mask=np.ones(4))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity_factor": 0}, ValueError, "positive and finite"),
        ({"capacity_factor": np.inf}, ValueError, "For no limit, pass None"),
        ({"capacity_factor": np.ones(1)}, TypeError, "a Python number"),
        ({"eval_capacity_factor": -1}, ValueError, "eval_capacity_factor must be positive"),
        ({"gate": "k_hot", "hard": False, "capacity_factor": 2}, ValueError, "only k of them"),
        ({"gate": "k_hot", "hard": False, "eval_capacity_factor": 2}, ValueError, "only k of them"),
        ({"gate": "probability", "hard": False}, ValueError, "always picks exactly k"),
    ],
)
def test_bad_arguments(api, options, error, message):
    with pytest.raises(error, match=message):
        router(api, **options)


def test_nnx_kernel_metadata():
    layer = rx.nnx.TopKRouter(4, 4, 2, kernel_metadata={"role": "router"}, rngs=nnx.Rngs(0))
    assert layer.kernel.role == "router"

"""Moving-average codebooks and restarts, against NumPy, in each mode and on several devices."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from flax import nnx
from flax_modules.layers import build
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import normal

import jax_relax as rx

OPTIONS = {"num_codes": 8, "features": 3, "decay": 0.75, "restart_unused": True}
# Three codes are far from every input, and two of those are about to count as unused.
CODEBOOK = normal(0, 8, 3) + np.float32([0, 50, 0, 50, 0, 0, 50, 0])[:, None]
COUNTS = np.float32([2, 0.2, 1, 3, 4, 2, 0.1, 1])
STATE = {"code_counts": COUNTS, "code_sums": COUNTS[:, None] * CODEBOOK}
TOKENS, MASK = normal(1, 16, 3), np.arange(16) % 5 != 0
# The furthest token twice, on two devices; padding that is further still; and faulty tokens.
TOKENS[[2, 13]], TOKENS[5], TOKENS[10], TOKENS[7, 0], TOKENS[8, 1] = -6, -9, np.nan, np.nan, np.inf
USABLE = TOKENS[MASK & np.isfinite(TOKENS).all(axis=-1)]


def updated(state, x, restart_unused=True, decay=0.75):
    counts, sums = np.float64(state["code_counts"]), np.float64(state["code_sums"])
    distances = np.square(x[:, None] - sums / counts[:, None]).sum(axis=-1)
    members = np.eye(len(counts))[distances.argmin(axis=-1)]
    counts = decay * counts + (1 - decay) * members.sum(axis=0)
    sums = decay * sums + (1 - decay) * members.T @ x
    if restart_unused:
        mean, (_, rows) = counts.mean(), np.unique(-distances.min(axis=-1), return_index=True)
        for code, row in zip(np.flatnonzero(counts < mean / 10), rows, strict=False):
            counts[code], sums[code] = mean, mean * x[row]
    return {"code_counts": counts, "code_sums": sums}


def linen_step(state, x, mask=None, name="VectorQuantizer", **options):
    layer = build("linen", name, **{**OPTIONS, **options}, deterministic=False)
    rngs = {"sample": jax.random.key(0)}
    _, new = layer.apply({"batch_stats": state}, x, mask=mask, mutable="batch_stats", rngs=rngs)
    return new["batch_stats"]


def nnx_layer(**options):
    layer = build("nnx", "VectorQuantizer", **{**OPTIONS, **options})
    nnx.update(layer, jax.tree.map(jnp.asarray, STATE))
    return layer


def state_of(layer):
    return nnx.to_pure_dict(nnx.state(layer))


def test_updates_and_restarts_ignore_padding_and_faulty_tokens(strict):
    step = jax.jit(linen_step)
    new = step(STATE, TOKENS, MASK)
    assert_close(new, updated(STATE, USABLE))
    codebook = np.asarray(new["code_sums"]) / np.asarray(new["code_counts"])[:, None]
    assert_close(codebook[1], TOKENS[2])
    assert np.abs(codebook[6]).max() < 5 < np.abs(codebook[3]).min()

    one = np.arange(16) == 1
    assert_close(step(STATE, TOKENS, one), updated(STATE, TOKENS[one]))
    assert_close(step(STATE, TOKENS, np.zeros(16, bool)), STATE, 0)


def test_an_empty_batch_changes_nothing():
    assert_close(jax.jit(linen_step)(STATE, TOKENS[:0]), STATE, 0)


def test_a_sampling_quantiser_averages_the_nearest_inputs_in_float32():
    narrow = jnp.asarray(normal(2, 2000, 3), jnp.bfloat16)
    options = {"method": "categorical", "restart_unused": False}
    new = jax.jit(functools.partial(linen_step, **options))(STATE, narrow)
    assert_close(new, updated(STATE, np.float64(narrow), restart_unused=False))


def test_a_code_that_is_never_chosen_stays_where_it_is():
    layer = nnx_layer(restart_unused=False, decay=0.25)
    nnx.jit(nnx.scan(lambda layer, x: (layer, layer(x).loss)))(layer, np.tile(USABLE, (200, 1, 1)))
    assert layer.code_counts[1] < 1e-9
    assert_close(np.asarray(layer.current_codebook())[[1, 3, 6]], CODEBOOK[[1, 3, 6]])


def test_restarts_bring_a_distant_codebook_into_use():
    layer = rx.nnx.VectorQuantizer(64, 3, decay=0.9, restart_unused=True, rngs=nnx.Rngs(0))
    train = nnx.jit(nnx.scan(lambda layer, x: (layer, layer(x).codes)))
    codes = np.asarray(train(layer, 10 + normal(2, 100, 256, 3))[1])
    assert len(np.unique(codes[:5])) < 10 and len(np.unique(codes[-5:])) >= 0.95 * 64


def test_nnx_updates_under_grad_in_training_only():
    @nnx.jit
    def step(layer):
        def loss(layer, x):
            return layer(x).loss

        return nnx.value_and_grad(loss, argnums=1)(layer, USABLE)

    layer = nnx_layer(copy_gradient=True)
    assert not nnx.state(layer, nnx.Not(nnx.BatchStat))
    gap = USABLE - CODEBOOK[np.square(USABLE[:, None] - CODEBOOK).sum(axis=-1).argmin(axis=-1)]
    layer.eval()
    assert_close(step(layer), (0.25 * np.mean(gap**2), 0.5 * gap / gap.size))
    assert_close(state_of(layer), STATE, 0)
    layer.train()
    assert_close(step(layer)[0], 0.25 * np.mean(gap**2))
    assert_close(state_of(layer), updated(STATE, USABLE))


def test_linen_updates_neither_in_init_nor_in_evaluation():
    layer = rx.linen.VectorQuantizer(**OPTIONS, codebook_init=nn.initializers.constant(CODEBOOK))
    variables = jax.jit(lambda: layer.init(jax.random.key(0), USABLE, deterministic=False))()
    start = {"batch_stats": {"code_counts": np.ones(8), "code_sums": CODEBOOK}}
    assert_close(variables, start, 0)
    evaluate = functools.partial(layer.apply, deterministic=True, mutable=True)
    assert_close(jax.jit(lambda v: evaluate(v, USABLE)[1])(variables), start, 0)
    with pytest.raises(ValueError, match=r"mutable=\['batch_stats'\]"):
        layer.apply(variables, USABLE, deterministic=False)
    with pytest.raises(ValueError, match="deterministic"):
        layer.apply(variables, USABLE, mutable=True)


def test_nnx_replicas_take_the_update_of_the_whole_batch():
    def step(layer, x, mask):
        replica = nnx.clone(layer)
        replica(x, mask=mask)
        return state_of(replica)

    mapped = nnx.pmap(step, in_axes=(None, 0, 0), axis_name="x", devices=jax.devices("cpu"))
    replicas = mapped(nnx_layer(axis_name="x"), TOKENS.reshape(4, 4, 3), MASK.reshape(4, 4))
    for name, expected in updated(STATE, USABLE).items():
        found = np.asarray(replicas[name])
        assert_close(found[0], expected)
        assert np.all(found == found[0])


@pytest.mark.parametrize("how", ["shard_map", "Auto", "Explicit"])
def test_each_residual_stage_takes_the_update_of_a_sharded_batch(how):
    mesh = cpu_mesh(AxisType.Auto if how == "Auto" else AxisType.Explicit)
    step = functools.partial(linen_step, name="ResidualQuantizer", num_quantizers=2)
    if how == "shard_map":
        step = functools.partial(step, axis_name="x")
        step = jax.shard_map(step, in_specs=(P(), P("x"), P("x")), out_specs=P())
    state = jax.tree.map(lambda x: np.stack([x, x]), STATE)
    with jax.set_mesh(mesh):
        new = jax.jit(step)(state, *jax.device_put((TOKENS, MASK), NamedSharding(mesh, P("x"))))
    nearest = np.square(USABLE[:, None] - CODEBOOK).sum(axis=-1).argmin(axis=-1)
    stages = updated(STATE, USABLE), updated(STATE, USABLE - CODEBOOK[nearest])
    assert_close(new, jax.tree.map(lambda *xs: np.stack(xs), *stages))


def test_sharding_metadata_outlives_an_update():
    names, init = (None, "x"), nn.initializers.constant(CODEBOOK)
    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        options = {**OPTIONS, "features": 4, "codebook_metadata": {"out_sharding": names}}
        layer = build("nnx", "VectorQuantizer", **options, copy_gradient=True)
        gradient = nnx.grad(lambda layer, x: layer(x).quantized.sum(), argnums=1)
        assert_close(nnx.jit(gradient)(layer, normal(2, 6, 4)), np.ones((6, 4)))
        assert layer.code_sums[...].sharding.spec == P(*names)

    boxed = rx.linen.VectorQuantizer(**OPTIONS, codebook_init=nn.with_partitioning(init, names))

    def trained():
        variables = boxed.init(jax.random.key(0), USABLE)
        return boxed.apply(variables, USABLE, deterministic=False, mutable=True)[1]

    assert nn.get_partition_spec(jax.eval_shape(trained))["batch_stats"]["code_sums"] == P(*names)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decay": 1}, "decay must be"),
        ({"decay": -0.1}, "decay must be"),
        ({"decay": np.nan}, "decay must be"),
        ({"decay": False}, "decay must be"),
        ({"restart_unused": True}, "restart_unused applies to the moving averages"),
        ({"axis_name": "x"}, "axis_name applies to the moving averages"),
    ],
)
def test_bad_arguments(api, options, message):
    with pytest.raises(ValueError, match=message):
        build(api, "VectorQuantizer", num_codes=2, features=2, **options)

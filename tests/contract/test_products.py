"""Point 2 for matrix products: the dtype and precision that each asks for."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, compiled_text
from compiling import gpu_forms

import jax_relax as rx

CALLS = {
    "gather": lambda q, k, v, **o: rx.gather(v, q, batch_dims=0, **o),
    "gather_top_k": lambda q, k, v, **o: rx.gather_top_k(v, q, 2, batch_dims=0, **o),
    "lookup": rx.lookup,
}
INPUTS = oracles.normal(0, 5, 8), oracles.normal(1, 8, 8), oracles.normal(2, 8, 3)


def step(name, **options):
    def both(*inputs):
        result, pullback = jax.vjp(lambda *a: CALLS[name](*a, **options), *inputs)
        return result, pullback(jnp.cos(result))

    return jax.jit(both)


def products(name, dtype="float32", **options):
    """How many products of each kind are left after compilation."""
    with jax.default_device(jax.devices("cpu")[0]), gpu_forms(False):
        text = compiled_text(step(name, **options), *(x.astype(jnp.dtype(dtype)) for x in INPUTS))
    kinds = (
        re.search(r"precision={(\w+)|algorithm=dot_(\w+)", d) for d in re.findall(r" dot\(.*", text)
    )
    return collections.Counter(kind[1] or kind[2] if kind else "default" for kind in kinds)


def lowered_products(platform, name, dtype, **options):
    traced = step(name, **options).trace(*(x.astype(jnp.dtype(dtype)) for x in INPUTS))
    return re.findall(r"dot_general %.*", traced.lower(lowering_platforms=(platform,)).as_text())


@pytest.mark.parametrize("name", CALLS)
def test_only_the_product_that_steers_a_hard_choice_has_the_default_precision(name):
    hard = products(name)
    assert hard.pop("default") == 1
    assert set(hard) == ({"highest"} if name == "lookup" else set())
    assert set(products(name, hard=False)) == {"highest"}


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_a_given_precision_serves_every_product(name, hard, dtype, platform):
    def asked(**options):
        dots = lowered_products(platform, name, dtype, hard=hard, **options)
        assert not any("algorithm" in dot for dot in dots)
        return {re.search(r"precision = \[(\w+)", dot)[1] for dot in dots}

    assert asked(precision="high") == {"HIGH"}
    assert asked(precision=jax.lax.Precision.DEFAULT) == {"DEFAULT"}
    with jax.default_matmul_precision("high"):
        assert asked() == {"HIGH"}
        assert asked(precision="highest") == {"HIGHEST"}


def test_products_of_bfloat16_operands_accumulate_in_float32():
    assert products("gather", "bfloat16") == {"bf16_bf16_f32": 1}
    assert products("gather", "bfloat16", hard=False)["bf16_bf16_f32"] >= 1
    # The scores' own cotangent is float32, and meets the queries and the keys.
    lookup = products("lookup", "bfloat16")
    assert lookup.pop("highest") == 2 and set(lookup) == {"bf16_bf16_f32"}


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "half"), [(jnp.bfloat16, "bf16"), (jnp.float16, "f16")])
@pytest.mark.parametrize("precision", [None, "default"])
def test_a_gpu_is_given_half_precision_operands_as_they_are(dtype, half, precision):
    text = "\n".join(lowered_products("cuda", "gather", dtype, precision=precision))
    assert "algorithm" not in text
    types = re.findall(r"dot_general.*x(\w+)>, .*x(\w+)>\) -> .*x(\w+)>", text)
    assert set(types) == {(half, half, "f32")}


@pytest.mark.optimised
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("name", ["gather", "lookup"])
def test_half_precision_gradients_are_float32_ones_rounded_once(name, hard, dtype, form):
    def pulled(*inputs):
        result, pullback = jax.vjp(lambda *a: CALLS[name](*a, hard=hard), *inputs)
        return result, pullback(oracles.normal(3, 5, 3).astype(dtype).astype(result.dtype))

    narrow = [x.astype(dtype) for x in INPUTS]
    with jax.default_matmul_precision("highest"):
        wide = pulled(*map(np.float32, narrow))
    assert_close(pulled(*narrow), jax.tree.map(lambda x: x.astype(dtype), wide), 1e-6)


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("name", ["gather", "lookup"])
def test_a_gpus_half_precision_products_have_every_order_and_mode(name, hard, gpu_form, strict):
    def derivatives(*inputs):
        def loss(inputs, **options):
            return jnp.sin(CALLS[name](*inputs, hard=hard, **options).astype("float32")).sum()

        along = tuple(jnp.ones_like(x).at[0].set(-1) for x in inputs)
        return (
            jax.jvp(jax.grad(loss), (inputs,), (along,))[1],
            jax.vjp(jax.grad(loss), inputs)[1](along),
            jax.jvp(lambda x: loss(x, forward_mode=True), (inputs,), (along,))[1],
        )

    narrow = [x.astype(jnp.float16) for x in INPUTS]
    with jax.default_matmul_precision("highest"):
        wide = jax.jit(derivatives)(*map(np.float32, narrow))
    assert_close(jax.tree.map(np.float32, jax.jit(derivatives)(*narrow)), wide, 2e-3)


@pytest.mark.quick
def test_a_gpus_half_precision_products_share_a_table_among_devices(gpu_form):
    def loss(logits, table):
        return rx.gather(table, logits, batch_dims=0, hard=False).astype("float32").sum()[None]

    logits, table = (x.astype(jnp.float16) for x in INPUTS[1:])
    mesh = jax.sharding.Mesh(jax.devices()[:2], "x")
    split = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    found, expected = (
        jax.jit(jax.grad(lambda *a, f=f: f(*a).sum(), (0, 1)))(logits, table) for f in (split, loss)
    )
    assert_close(found, expected, 2e-3)


@pytest.mark.parametrize("name", CALLS)
def test_a_bad_precision_is_refused_even_where_no_product_runs(name):
    with pytest.raises(ValueError, match=r"precision must be None.*'highest'.*got 'exact'"):
        CALLS[name](*INPUTS, precision="exact")


def test_lookup_takes_larger_chunks_on_an_accelerator():
    table = jax.ShapeDtypeStruct((16_384, 64), jnp.float32)
    with gpu_forms(False):
        traced = jax.jit(rx.lookup).trace(table, table)
    for platform, chunk in ("cpu", 128), ("cuda", 2048), ("tpu", 2048):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert set(re.findall(r"tensor<(\d{3,})x16384xf32>", text)) == {str(chunk)}

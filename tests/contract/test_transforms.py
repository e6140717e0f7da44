"""Point 9 on one device: vmap, scan, checkpoint, forward mode and export."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close
from contract_cases import COVERING, INPUTS, LOGITS, SOME_MASKED, VALUES, loss, over, plain_step
from jax.experimental import checkify

import jax_relax as rx

KEY = jax.random.key(0)
FIXED = {"where": SOME_MASKED, "key": KEY}
OTHER = {
    "logits": LOGITS[::-1],
    "values": VALUES[::-1],
    "temperature": np.float32(1.7),
    "where": ~np.eye(4, 8, 5, bool),
    "key": jax.random.key(1),
}


@over(COVERING)
def test_mapping_over_any_argument_matches_a_loop(case):
    """The gradient is taken outside, where a rule that mishandles batching goes wrong."""
    plain = plain_step(case)
    first = plain(INPUTS, FIXED)

    def vmapped(names):
        def one(varying, inputs):
            return loss(case, inputs | varying, {})

        def total(inputs):
            given = inputs | FIXED
            pairs = {name: jnp.stack([given[name], OTHER[name]]) for name in names}
            return jax.vmap(one, (0, None))(pairs, given).sum()

        return jax.jit(jax.value_and_grad(total))(INPUTS)

    # The temperature alone is the trap, as a hard value ignores it. The last groups take turns.
    others = [["values", "logits"], ["where"], ["values"], ["key"], ["logits", "key", "where"]]
    turn = others[[*COVERING, case].index(case) % len(others)]
    for names in ["temperature"], ["key", "values"], ["logits", "where"], turn:
        swapped = {name: OTHER[name] for name in names}
        value, gradients = plain(
            *({k: swapped.get(k, v) for k, v in d.items()} for d in (INPUTS, FIXED))
        )
        gradients = {k: 0 * g if k in names else g for k, g in gradients.items()}
        assert_close(vmapped(names), jax.tree.map(jnp.add, first, (value, gradients)), 1e-4)


@over(COVERING)
def test_scan_checkpoint_and_forward_mode_agree(case):
    def scanned(inputs):
        step = jax.checkpoint(lambda total, _: (total + loss(case, inputs, FIXED) / 2, None))
        return jax.lax.scan(step, jnp.float32(0), length=2)[0]

    def forward(inputs):
        return loss(case, inputs, FIXED | {"forward_mode": True})

    @jax.jit
    def both_ways(inputs):
        direction = {name: OTHER[name] for name in inputs}
        return jax.value_and_grad(forward)(inputs), jax.jvp(forward, (inputs,), (direction,))[1]

    value, gradients = jax.jit(jax.value_and_grad(scanned))(INPUTS)
    slope = sum(np.vdot(gradients[name], OTHER[name]) for name in INPUTS)
    assert_close(both_ways(INPUTS), ((value, gradients), slope), 1e-4)


@over(COVERING)
def test_the_default_is_a_custom_vjp(case):
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(jax.jacfwd(lambda x: case(x, VALUES))).lower(LOGITS)


@over(COVERING)
def test_exports_for_cuda_and_tpu_without_callbacks(case):
    step = jax.jit(jax.value_and_grad(lambda inputs: loss(case, inputs, FIXED)))
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(INPUTS)
    assert exported.platforms == ("cuda", "tpu")
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())


def test_exports_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), jnp.float32)

    def choose(logits):
        return rx.gather(VALUES[0], logits, batch_dims=0, method="sparsemax", hard=False)

    assert_close(jax.export.export(jax.jit(choose))(shape).call(LOGITS), choose(LOGITS))


@pytest.mark.parametrize("method", ["softmax", "sparsemax", rx.Entmax(1.3)], ids=str)
def test_exports_with_a_symbolic_number_of_classes(method):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, n"), jnp.float32)
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(rx.one_hot(x, method=method) + x).sum()))
    assert_close(jax.export.export(gradient)(shape).call(LOGITS), gradient(LOGITS))


def test_the_solver_passes_through_checkify_of_vmap():
    error, weights = checkify.checkify(jax.vmap(rx.sparsemax))(jnp.asarray(LOGITS))
    assert error.get() is None
    assert_close(weights, rx.sparsemax(LOGITS))


def test_two_files_hold_all_that_is_not_public_in_jax():
    private = r"(jax|flax)\._src|jax\.(extend|interpreters)|eqn\.(params|primitive|ctx|source_info)"
    sources = Path(rx.__file__).parent.rglob("*.py")
    found = {path.name for path in sources if re.search(private, path.read_text())}
    assert found == {"jax_internals.py", "jaxprs.py"}

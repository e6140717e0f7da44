"""`switch` is `gather` over the results of its branches."""

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, cpu_mesh
from contract_cases import SWITCH
from flax import nnx

import jax_relax as rx

KEY, LOGITS, X = jax.random.key(3), np.float32([0.2, 0.5, -1]), oracles.normal(0, 4)


def by_gather(logits, branches, *operands, **options):
    results = [branch(*operands) for branch in branches]
    return rx.gather(jax.tree.map(lambda *xs: jnp.stack(xs), *results), logits, **options)


@pytest.mark.parametrize(
    "options",
    [{}, {"hard": False}, {"method": "reinmax", "key": KEY}, {"forward_mode": True}],
    ids=str,
)
def test_values_and_derivatives_with_closures_over_traced_values(options):
    def derivatives(switch):
        @jax.jit
        def loss(logits, x, weight, power, key):
            branches = [
                lambda x, name: {name: jnp.sin(x), "n": 0},
                lambda x, name: {name: weight * x + jax.random.normal(key, x.shape), "n": power},
                lambda x, name: {name: jnp.abs(x) ** power, "n": 2},
            ]
            result = switch(logits, branches, x, "y", **options)
            return jnp.sin(result["y"]).sum() + result["n"]

        point = LOGITS, X, np.float32(1.5)
        step = jax.value_and_grad(lambda *args: loss(*args, 3, KEY), (0, 1, 2))
        return loss(*point, 3, KEY), jax.jvp(step, point, point)

    assert_close(derivatives(rx.switch), derivatives(by_gather))


@pytest.mark.quick
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_only_the_chosen_branch_runs(wrap):
    ran = []

    def branch(n):
        return lambda x: (jax.debug.callback(lambda: ran.append(n)), x + n)[1]

    result = wrap(lambda logits: rx.switch(logits, [branch(n) for n in range(3)], X))(LOGITS)
    jax.effects_barrier()
    assert ran == [1]
    assert_close(result, X + 1)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_masks_and_nan_without_a_gradient(wrap):
    branches = [lambda: (1.0, 1), lambda: (jnp.nan, 2)]
    run = wrap(lambda logits, where: rx.switch(jnp.array(logits), branches, where=jnp.array(where)))
    np.testing.assert_array_equal(run([0.0, 9.0], [True, False]), (1, 1))
    np.testing.assert_array_equal(run([0.0, 9.0], [False, False]), (0, 0))
    np.testing.assert_array_equal(run([np.nan, 9.0], [True, True]), (np.nan, 0))


@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_branch_that_is_not_chosen_may_have_no_finite_slope(forward_mode):
    def by_operand(x, logits):
        return rx.switch(logits, [jnp.sqrt, jnp.sin], x, forward_mode=forward_mode)

    def by_closure(x, logits):
        branches = [lambda: jnp.sqrt(x), lambda: jnp.sin(x)]
        return rx.switch(logits, branches, forward_mode=forward_mode)

    slope, logits = jax.jacfwd if forward_mode else jax.grad, np.float32([[0, 1], [1, 0]])
    assert slope(by_operand)(0.0, logits[0]) == 1
    slopes = jax.jit(jax.vmap(slope(by_closure), (None, 0)))(0.0, logits)
    assert slopes[0] == 1 and not np.isfinite(slopes[1])


@pytest.mark.parametrize("forward_mode", [False, True])
@pytest.mark.parametrize("hard", [False, True])
def test_a_masked_branch_may_be_nan(hard, forward_mode):
    def run(x, logits):
        branches, where = [jnp.sqrt, jnp.sin, jnp.log], np.array([0, 1, 1])
        return rx.switch(logits, branches, x, where=where, hard=hard, forward_mode=forward_mode)

    slopes = jax.jit((jax.jacfwd if forward_mode else jax.grad)(run, (0, 1)))
    for x in 0.0, -1.0:
        assert_close(slopes(x, np.float32([9, 1, -np.inf])), (np.cos(x), np.zeros(3)))


@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_soft_branch_that_is_known_to_be_masked_may_close_over_anything(forward_mode):
    def run(x, logits, where=None):
        branches = [lambda: jnp.sqrt(x), lambda: jnp.sin(x)]
        return rx.switch(logits, branches, where=where, hard=False, forward_mode=forward_mode)

    slope = (jax.jacfwd if forward_mode else jax.grad)(run, (0, 1))
    assert_close(jax.jit(lambda *x: slope(*x, [False, True]))(0.0, LOGITS[:2]), (1, np.zeros(2)))
    assert_close(slope(0.0, np.float32([-np.inf, 0])), (1, np.zeros(2)))


@pytest.mark.parametrize("hard", [False, True])
def test_an_auto_temperature_ignores_the_units_of_the_logits(hard):
    def run(logits, scale):
        branches = [jnp.sin, jnp.cos, jnp.exp]
        return rx.switch(scale * logits, branches, 1.0, temperature="auto", hard=hard)

    probe = jax.jit(jax.value_and_grad(run))
    assert np.abs(probe(LOGITS, 1e6)[1]).max() > 0.01
    assert_close(probe(LOGITS, 1e6), probe(LOGITS, 1e-6))


def test_soft_branches_may_change_state():
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    rx.switch(LOGITS[:2], [lambda norm: norm(X[None]), lambda _: X[None]], norm, hard=False)
    assert_close(norm.mean[...], 0.01 * X)


def test_modules_as_branches_are_read_anew_and_trained():
    layers = nnx.List([nnx.Linear(4, 2, rngs=nnx.Rngs(seed)) for seed in range(3)])
    before = rx.switch(LOGITS, layers, X)
    layers[1].bias[...] += 1
    assert_close(rx.switch(LOGITS, layers, X), before + 1)
    gradients = nnx.jit(nnx.grad(lambda layers: rx.switch(LOGITS, layers, X).sum()))(layers)
    assert [float(gradients[n].bias[0]) for n in range(3)] == [0, 1, 0]


@pytest.mark.xdist_group("switch")
@pytest.mark.parametrize(
    "check",
    [
        checks.what_a_masked_slot_holds_changes_nothing,
        checks.an_unmasked_nan_spoils_its_own_row_alone,
        checks.mapping_over_any_argument_matches_a_loop,
        checks.scan_checkpoint_and_forward_mode_agree,
        checks.the_default_is_a_custom_vjp,
        checks.pmap_and_shard_map_with_replicated_parameters,
        checks.no_key_is_used_twice,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check, strict):
    check(SWITCH)


def test_branches_may_share_a_key():
    def draw(logits, key):
        return rx.switch(logits, [jax.random.normal, jax.random.uniform], key)

    with jax.debug_key_reuse(True):
        value, _ = jax.jit(jax.value_and_grad(draw))(LOGITS[:2], jax.random.key(0))
    assert value == jax.random.uniform(jax.random.key(0))


@pytest.mark.parametrize("forward_mode", [False, True])
def test_a_batch_sharded_on_an_explicit_mesh(forward_mode):
    @jax.jit
    def row(x):
        return rx.switch(x[:2], [jnp.sin, jnp.square], x, forward_mode=forward_mode)

    step, batch = (
        jax.jit(jax.grad(lambda batch: jax.vmap(row)(batch).sum())),
        oracles.normal(0, 4, 6),
    )
    expected = step(batch)
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Explicit)):
        assert_close(step(jax.device_put(batch, jax.P("x"))), expected)


def test_a_constant_branch_beside_one_that_varies_by_device():
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    choose = jax.shard_map(
        lambda x: rx.switch(LOGITS[:2], [lambda: jnp.zeros(1), lambda: 2 * x]),
        mesh=mesh,
        out_specs=jax.P("x"),
    )
    assert_close(jax.jit(choose)(jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))), 2 * X)


@pytest.mark.parametrize(
    ("logits", "branches", "message"),
    [
        (np.zeros((5, 2)), [jnp.sin, jnp.cos], "use vmap"),
        (np.zeros(3), [jnp.sin, jnp.cos], "each of the 2 branches"),
        (1, [jnp.sin, jnp.cos], "jax.lax.switch"),
        (np.zeros(2), [1.0, 2.0], "sequence of functions"),
        (np.zeros(2), [jnp.sin, jnp.sum], r"branch 1 returns float32\[\]"),
    ],
)
def test_bad_arguments_are_named(logits, branches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rx.switch(logits, branches, X)

"""The contract's checks of one `Case`, which the tests of several areas run on their own cases."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, cpu_mesh
from contract_cases import (
    CLASSES,
    COVERING,
    INPUTS,
    KEEP_ALL,
    LOGITS,
    ROWS,
    SOME_MASKED,
    VALUES,
    loss,
    plain_step,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

HUGE = np.finfo(np.float32).max
KEY = jax.random.key(0)
FIXED = {"where": SOME_MASKED, "key": KEY}
OTHER = {
    "logits": LOGITS[::-1],
    "values": VALUES[::-1],
    "temperature": np.float32(1.7),
    "where": ~np.eye(4, 8, 5, bool),
    "key": jax.random.key(1),
}


def discrete(case, ranking, values=VALUES):
    """The hard result, given each row's classes from best to worst."""
    rows = np.arange(ROWS)
    if case.name in ("argmax", "argmin"):
        return ranking[:, 0]
    if case.name == "gather":
        return values[rows, ranking[:, 0]]
    if case.name == "gather_top_k":
        return values[rows[:, None], ranking[:, :2]]
    return np.eye(CLASSES)[ranking[:, : 2 if case.name == "k_hot" else 1]].sum(axis=1)


def ranked(logits):
    return np.argsort(-logits, axis=-1, kind="stable")


def all_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def soft_ties_share_equally(case):
    rotations = [np.roll(ranked(np.zeros((ROWS, CLASSES))), n, axis=1) for n in range(CLASSES)]
    result, _ = case.probe(np.full((ROWS, CLASSES), 7.0))
    assert_close(result, np.mean([discrete(case, ranking) for ranking in rotations], axis=0))


def extreme_logits_and_temperatures_stay_finite(case):
    extremes = np.resize(np.float32([HUGE, -HUGE, 0, 1]), LOGITS.shape)
    for logits in LOGITS, LOGITS * 1e30, LOGITS + 1e8, 0 * LOGITS, extremes, -np.abs(extremes):
        for temperature in 1e-8, 1e-3, 1e8:
            assert all_finite(case.probe(logits, temperature=temperature))


@settings(max_examples=15)
@given(
    logits=arrays(
        np.float32,
        LOGITS.shape,
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False),
    ),
    log_temperature=st.integers(-8, 8),
)
def any_finite_logits_give_weights_in_range(case, logits, log_temperature):
    weights, gradients = case.probe(logits, temperature=10.0**log_temperature)
    assert all_finite(gradients)
    assert weights.min() >= 0 and weights.max() <= 1
    assert_close(weights.sum(axis=-1), np.full(ROWS, 2 if case.name == "k_hot" else 1))


def what_a_masked_slot_holds_changes_nothing(case):
    expected = case.probe(LOGITS, where=SOME_MASKED)
    result, gradients = expected
    assert all_finite(expected)
    assert np.any(gradients["logits"] != 0)
    assert not gradients["logits"][~SOME_MASKED].any()
    assert not gradients["values"][~SOME_MASKED].any()
    if result.shape == LOGITS.shape:
        assert not result[~SOME_MASKED].any()
    for junk in np.nan, np.inf, -np.inf, HUGE:
        values = np.where(SOME_MASKED[..., None], VALUES, junk)
        by_where = case.probe(np.where(SOME_MASKED, LOGITS, junk), values, where=SOME_MASKED)
        by_infinity = case.probe(np.where(SOME_MASKED, LOGITS, -np.inf), values)
        assert_close(by_where, expected, 0)
        assert_close(by_infinity, expected, 0)


def a_fully_masked_row_gives_zeros_and_no_gradient(case):
    where, values = KEEP_ALL.copy(), VALUES.copy()
    where[1], values[1] = False, np.nan
    for result, gradients in (
        case.probe(np.where(where, LOGITS, np.nan), values, where=where),
        case.probe(np.where(where, LOGITS, -np.inf), values),
    ):
        assert all_finite((result, gradients))
        assert not (result[1].any() or gradients["logits"][1].any() or gradients["values"][1].any())


def infinite_entries_share_the_mass(case):
    winners = np.isin(np.arange(CLASSES), [2, 5, 6])
    result, gradients = case.probe(np.where(winners, np.inf, LOGITS * 1e38))
    assert all_finite(gradients)
    assert_close(result, case.probe(0 * LOGITS, where=KEEP_ALL & winners)[0])


def an_unmasked_nan_spoils_its_own_row_alone(case):
    logits, others = LOGITS.copy(), np.arange(ROWS) != 2
    logits[2, 3] = np.nan
    (result, gradients), (clean, clean_gradients) = case.probe(logits), case.probe(LOGITS)
    assert np.isnan(result[2]).all()
    assert_close(result[others], clean[others], 0)
    for name in "logits", "values":
        assert_close(gradients[name][others], clean_gradients[name][others], 0)


def a_traced_invalid_temperature_gives_nan(case):
    for temperature in 0.0, -1.0, np.nan, np.inf:
        assert np.isnan(case.probe(LOGITS, temperature=temperature)[0]).all()


def edge_rows(function, shape, axis, *, alpha, k=1, hard=False, gradient_tolerance=1e-5):
    """`function` is entmax with these options. If it is `hard`, only its gradient is."""
    logits = np.moveaxis(oracles.normal(0, *shape), axis, -1).copy()
    cotangent, where = oracles.normal(1, *logits.shape), np.ones(logits.shape, bool)
    clean = np.float64(logits)
    logits[0, -1] = logits[1, 0] = logits[2, 5] = np.nan
    where[3] = False
    logits[4, ::2], where[4, ::2], clean[4, ::2] = np.nan, False, -np.inf
    logits[5, 1::2] = clean[5, 1::2] = -np.inf
    logits[6, [1, 4, -1]], clean[6], clean[6, [1, 4, -1]] = np.inf, -np.inf, 0
    logits[7] = clean[7] = 1e6 + logits[7]
    logits[8] = clean[8] = 0
    logits[9, :3] = clean[9, :3] = np.finfo(np.float32).min

    @jax.jit
    def both(logits, where, cotangent):
        weights, pullback = jax.vjp(lambda x: function(x, axis=axis, where=where), logits)
        return weights, pullback(cotangent)[0]

    results = both(*(np.moveaxis(x, -1, axis) for x in (logits, where, cotangent)))
    weights, gradient = (np.moveaxis(np.float64(x), axis, -1) for x in results)
    assert np.isnan(weights[:3]).all() and np.isnan(gradient[:3]).all()
    assert not (weights[3].any() or gradient[3].any())
    assert not gradient[clean == -np.inf].any()
    clean, weights, gradient, cotangent = (x[4:] for x in (clean, weights, gradient, cotangent))
    soft = oracles.sparsemax(clean) if alpha == 2 else oracles.entmax(clean, alpha, k)
    winner = np.arange(clean.shape[-1]) == clean.argmax(axis=-1, keepdims=True)
    assert np.abs(weights - (winner if hard else soft)).sum(axis=-1).max() <= 1e-5
    expected = oracles.long_pullback(oracles.entmax_slopes(soft, alpha), cotangent)
    sizes = 1 + np.abs(expected).sum(axis=-1)
    assert np.all(np.abs(gradient - expected).sum(axis=-1) <= gradient_tolerance * sizes)


def an_empty_batch_gives_an_empty_result(case):
    def run(logits):
        return case(logits, VALUES if case.name == "lookup" else VALUES[:1])

    result, pullback = jax.vjp(run, LOGITS[:0])
    assert result.shape == (0, *jax.eval_shape(case, LOGITS, VALUES).shape[1:])
    assert pullback(result)[0].shape == (0, 8)


def a_single_class_always_wins(case):
    result, pullback = jax.vjp(lambda x: case(x, VALUES[:, :1]), LOGITS[:, :1])
    assert_close(result, VALUES[:, 0] if case.name == "gather" else np.ones((4, 1)))
    assert_close(pullback(result)[0], np.zeros((4, 1)))


def hard_rows(classes):
    noise = oracles.normal(0, classes)
    # A lone leader above a crowd, where a threshold's rounding counts once for each member.
    crowd = np.where(np.arange(classes) == 0, 0.7, noise * 1e-5)
    heavy_tail = -(np.arange(classes) ** 0.25) / 20
    return np.float32([noise, noise / 20, noise * 1e-4, 1e6 + noise, crowd, heavy_tail, 0 * noise])


def result_and_gradient_dtypes(case):
    """Needs the `float64` fixture."""
    for dtype in jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64:

        def both(*args):
            result, pullback = jax.vjp(case, *args)
            return result, pullback(result)

        result, gradients = jax.eval_shape(both, LOGITS.astype(dtype), VALUES.astype(dtype))
        index = case.name in ("argmax", "argmin") and dtype != jnp.float64
        assert result.dtype == (jnp.float32 if index else dtype)
        assert [gradient.dtype for gradient in gradients] == [dtype, dtype]


def soft_derivatives_match_finite_differences(case):
    """Needs the `float64` fixture."""
    inputs = {"logits": LOGITS, "values": VALUES, "temperature": 0.8}
    if case.method_name in ("entmax1.3", "user"):
        inputs["method"] = case.method
    point, unravel = ravel_pytree(jax.tree.map(np.float64, inputs))
    direction = np.float64(oracles.normal(3, point.size))

    def loss(point):
        return jnp.sin(case(**unravel(point), where=SOME_MASKED)).sum()

    @jax.jit
    def along(step):
        gradient = jax.value_and_grad(loss)
        (value, slope), (_, curvature) = jax.jvp(
            gradient, (point + step * direction,), (direction,)
        )
        return value, slope, curvature

    (_, slope, curvature), ahead, behind = along(0.0), along(1e-6), along(-1e-6)
    assert_close(slope @ direction, (ahead[0] - behind[0]) / 2e-6, 1e-6)
    assert_close(curvature, (ahead[1] - behind[1]) / 2e-6, 1e-6)


def mapping_over_any_argument_matches_a_loop(case):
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


def scan_checkpoint_and_forward_mode_agree(case):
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


def the_default_is_a_custom_vjp(case):
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jit(jax.jacfwd(lambda x: case(x, VALUES))).lower(LOGITS)


def exports_for_cuda_and_tpu_without_callbacks(case):
    step = jax.jit(jax.value_and_grad(lambda inputs: loss(case, inputs, FIXED)))
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(INPUTS)
    assert exported.platforms == ("cuda", "tpu")
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())


def _step(case):
    return lambda inputs, where, seed: plain_step(case)(
        inputs, {"where": where, "key": jax.random.key(seed)}
    )


def pmap_and_shard_map_with_replicated_parameters(case):
    """Only the mask and the seed vary by device, so every cotangent must be summed."""
    masks, seeds = np.stack([np.roll(SOME_MASKED, n, axis=1) for n in range(4)]), np.arange(4)
    masks[..., 1] = True
    each = [_step(case)(INPUTS, mask, seed) for mask, seed in zip(masks, seeds, strict=True)]
    expected = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *each)

    pmapped = jax.pmap(_step(case), in_axes=(None, 0, 0), devices=jax.devices("cpu"))
    summed = jax.tree.map(lambda x: np.sum(np.asarray(x), axis=0), pmapped(INPUTS, masks, seeds))
    assert_close(summed, expected, 1e-4)

    @jax.shard_map(mesh=cpu_mesh(AxisType.Auto), in_specs=(P(), P("x"), P("x")), out_specs=P())
    def total(inputs, mask, seed):
        result = case(**inputs, where=mask[0], key=jax.random.key(seed[0]))
        return jax.lax.psum(jnp.sin(result).sum(), "x")

    assert_close(jax.jit(jax.value_and_grad(total))(INPUTS, masks, seeds), expected, 1e-4)


def on_mesh(case, axis_type, spec):
    expected = _step(case)(INPUTS, SOME_MASKED, np.int64(0))
    mesh = cpu_mesh(axis_type)
    # These cases slice or normalise their inputs themselves, which an Explicit mesh forbids.
    sliced = case.name in ("lookup", "take") and spec != P("x") and axis_type == AxisType.Explicit
    sharding = NamedSharding(mesh, spec)
    inputs = INPUTS | jax.device_put({"values": VALUES}, sharding)
    inputs["logits"] = jax.device_put(LOGITS, NamedSharding(mesh, P()) if sliced else sharding)
    with jax.set_mesh(mesh):
        actual = jax.jit(_step(case))(inputs, jax.device_put(SOME_MASKED, sharding), 0)
    assert_close(actual, expected, 1e-4)


def with_gradient(case, logits=LOGITS, **options):
    return jax.value_and_grad(lambda x: jnp.sin(case(x, VALUES, **options)).sum())(logits)


def no_key_is_used_twice(case):
    expected = with_gradient(case, key=jax.random.key(0))
    with jax.debug_key_reuse(True):
        assert_close(with_gradient(case, key=jax.random.key(0)), expected)
        assert_close(jax.jit(lambda k: with_gradient(case, key=k))(jax.random.key(0)), expected)


def no_step_makes_a_nan(case):
    where = SOME_MASKED & (np.arange(4) > 0)[:, None]
    with jax.disable_jit(), jax.debug_nans(True):
        value, gradient = with_gradient(case, where=where)
    assert np.isfinite(value) and np.isfinite(gradient).all()

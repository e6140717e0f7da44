"""Fused sparsemax and entmax-1.5: the contract suite's own checks, then what is theirs alone."""

import functools

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_close_in_norm, cotangent_for, with_cotangents
from contract_cases import LOGITS, SOME_MASKED, Case, over
from hypothesis import given
from hypothesis import strategies as st
from oracles import normal

import jax_relax as rx
from jax_relax._kernels.rows import layout

ALPHAS = {"sparsemax": 2, "entmax15": 1.5}


def fused(alpha, **options):
    return functools.partial(rx.entmax, alpha=alpha, implementation="fused", **options)


def as_case(name):
    def call(logits, values, *, method, hard, key, **options):
        return fused(ALPHAS[name])(logits, **options)

    return Case("one_hot", call, name)


CASES = [as_case(name) for name in ALPHAS]
each_alpha = pytest.mark.parametrize("alpha", ALPHAS.values())


@over(CASES)
@pytest.mark.parametrize(
    "check",
    [
        checks.soft_ties_share_equally,
        checks.extreme_logits_and_temperatures_stay_finite,
        checks.any_finite_logits_give_weights_in_range,
        checks.what_a_masked_slot_holds_changes_nothing,
        checks.a_fully_masked_row_gives_zeros_and_no_gradient,
        checks.infinite_entries_share_the_mass,
        checks.an_unmasked_nan_spoils_its_own_row_alone,
        checks.a_traced_invalid_temperature_gives_nan,
        checks.an_empty_batch_gives_an_empty_result,
        checks.a_single_class_always_wins,
        checks.mapping_over_any_argument_matches_a_loop,
        checks.the_default_is_a_custom_vjp,
        checks.no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check, case):
    check(case)


@over(CASES)
def test_pmap_and_shard_map(case, several_devices):
    checks.pmap_and_shard_map_with_replicated_parameters(case)


@pytest.mark.parametrize("shape", [(64, 64), (37, 1003), (11, 20_000), (11, 33_000), (21, 300)])
@pytest.mark.parametrize("name", ALPHAS)
def test_edge_rows(name, shape):
    axis = 0 if shape == (21, 300) else -1
    checks.edge_rows(fused(ALPHAS[name]), shape, axis, alpha=ALPHAS[name])


@each_alpha
@pytest.mark.parametrize("classes", [5, 300, 16_384, 50_000])
def test_float32_error_is_below_1e_5_per_row(alpha, classes):
    logits = checks.hard_rows(classes)
    expected = oracles.entmax(np.float64(logits) / np.float64(np.float32(0.9)), alpha)
    error = np.float64(fused(alpha)(logits, temperature=0.9)) - expected
    assert np.abs(error).sum(axis=-1).max() <= 1e-5


@each_alpha
@pytest.mark.parametrize(("shape", "axis"), [((5, 300), -1), ((3, 7, 40), 1)])
def test_an_automatic_temperature_and_its_gradient(alpha, shape, axis):
    inputs = {"logits": 100 * normal(0, *shape)}
    options = {"axis": axis, "temperature": "auto", "where": normal(1, *shape) > -1}
    expected = with_cotangents(functools.partial(rx.entmax, alpha=alpha, **options), inputs)
    assert_close_in_norm(with_cotangents(fused(alpha, **options), inputs), expected, 1e-5)


def by_oracle(alpha, axis, where, logits, temperature):
    """What `with_cotangents` should give."""
    axes = tuple(np.atleast_1d(axis))
    scores = np.float64(logits) / temperature
    masked = np.moveaxis(np.where(where, scores, -1e9), axes, range(-len(axes), 0))
    rows = oracles.entmax(masked.reshape(*masked.shape[: -len(axes)], -1), alpha)
    p = np.moveaxis(rows.reshape(masked.shape), range(-len(axes), 0), axes) * where
    slopes, g = np.where(p > 0, p ** (2 - alpha), 0), np.float64(cotangent_for(logits))
    total = np.maximum(slopes.sum(axes, keepdims=True), 1e-300)
    d_logits = slopes * (g - (slopes * g).sum(axes, keepdims=True) / total) / temperature
    d_temperature = oracles.summed_to(-d_logits * scores, np.shape(temperature))
    return p, {"logits": d_logits, "temperature": d_temperature}


@each_alpha
@pytest.mark.parametrize(
    ("shape", "axis", "where", "temperature"),
    [
        ((7,), -1, (7,), ()),
        ((2, 3, 5, 70), -1, (2, 1, 5, 70), (3, 1, 1)),
        ((2, 3, 5, 70), -1, (2, 1, 5, 1), (2, 3, 5, 1)),
        ((3, 5, 4, 16), 1, (5, 1, 16), (3, 1, 4, 1)),
        ((40, 3, 2), 0, (40, 3, 2), (2,)),
        ((2, 3, 4, 5), (3, 1), (4, 5), (4, 1)),
        ((3, 40_000), -1, (40_000,), (3, 1)),
    ],
)
def test_any_axis_with_a_broadcast_mask_and_a_learned_temperature(
    alpha, shape, axis, where, temperature
):
    where = normal(1, *where) > -1
    inputs = {"logits": normal(0, *shape) / 2, "temperature": 0.5 + abs(normal(2, *temperature))}
    actual = with_cotangents(fused(alpha, axis=axis, where=where), inputs)
    assert_close(actual, by_oracle(alpha, axis, where, **inputs))


@each_alpha
@pytest.mark.parametrize("classes", [8, 1000, 40_000])
def test_half_precision(alpha, classes, half):
    inputs = {"logits": normal(0, 9, classes).astype(half), "temperature": np.float32(0.7)}
    weights, gradients = with_cotangents(fused(alpha), inputs)
    assert weights.dtype == gradients["logits"].dtype == half
    expected = by_oracle(alpha, -1, True, **inputs)
    assert_close(weights, expected[0], jnp.finfo(half).eps / 2)
    assert_close_in_norm(gradients, expected[1], 4 * float(jnp.finfo(half).eps))


@each_alpha
@pytest.mark.parametrize("classes", [10, 33_000])
def test_nan_lies_where_xla_puts_it(alpha, classes, half):
    where, temperature = np.arange(classes) % 3 > 0, np.float32([[1], [1], [-1], [1]])
    for dtype in np.float32, half:
        logits = normal(0, 4, classes).astype(dtype)
        logits[:2, 1], logits[:, 2], logits[1, 4] = np.nan, -np.inf, np.inf
        ours, xla = (
            with_cotangents(
                functools.partial(rx.entmax, alpha=alpha, where=where, implementation=name),
                {"logits": logits, "temperature": temperature},
            )
            for name in ("fused", "xla")
        )
        assert_close(*jax.tree.map(jnp.isnan, (ours, xla)), 0)
        assert not ours[1]["logits"][:, ~where].any()


def test_integer_logits_and_nested_vmaps():
    logits, temperatures = np.arange(24).reshape(4, 6) % 5, np.float32([1, 2, 3])
    one = lambda row, temperature: fused(2)(row, temperature=temperature)  # noqa: E731
    weights = jax.vmap(jax.vmap(one, (1, None)), (None, 0))(logits, temperatures)
    assert_close(weights, oracles.sparsemax(logits.T / temperatures[:, None, None]))


@each_alpha
@pytest.mark.parametrize("wrap", [jax.checkpoint, jax.jit])
def test_first_and_second_derivatives_through_a_scan(alpha, wrap):
    def derivatives(implementation):
        def total(inputs):
            options = {"alpha": alpha, "where": SOME_MASKED, "implementation": implementation}
            layer = wrap(lambda x: rx.entmax(x, temperature=inputs[1], **options))
            result, _ = jax.lax.scan(
                lambda x, _: (jnp.sin(x + layer(x)), None), inputs[0], length=2
            )
            return jnp.sum(result**3)

        def penalty(inputs):
            return jnp.sum(jax.grad(total)(inputs)[0] ** 2)

        return jax.jit(lambda x: (jax.grad(total)(x), jax.hessian(total)(x), jax.grad(penalty)(x)))

    inputs = LOGITS, np.float32(0.8)
    assert_close(derivatives("fused")(inputs), derivatives("xla")(inputs), 1e-4)


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=5), st.data())
def test_a_layout_finds_each_entry_of_a_broadcast_array(sizes, data):
    full, own = tuple(n for n, _ in sizes), tuple(n if has else 1 for n, has in sizes)
    axis = data.draw(st.integers(-len(full), -1))
    positions = np.broadcast_to(np.arange(np.prod(own)).reshape(own), full)
    expected = np.moveaxis(positions, axis, -1).reshape(-1, full[axis])
    rows, classes = np.indices(expected.shape)
    stride, *terms = layout(own, full, axis)
    starts = sum((rows // step % size if size else rows // step) * by for step, size, by in terms)
    np.testing.assert_array_equal(starts + classes * stride, expected)

"""`match`, against SciPy's assignment solver and plain Sinkhorn sweeps in float64."""

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import ORDER, SOFT_MATCH, over
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp

import jax_relax as rx
from jax_relax._order import match, sinkhorn

KEY = jax.random.key(0)


def on_unpadded(solve, scores, where):
    result = np.zeros(scores.shape)
    live = np.ix_(where.any(axis=1), where.any(axis=0))
    if where.any():
        result[live] = solve(np.where(where, np.float64(scores), -np.inf)[live])
    return result


def by_scipy(scores):
    try:
        rows, columns = linear_sum_assignment(scores, maximize=True)
    except ValueError:
        return np.nan
    result = np.zeros(scores.shape)
    result[rows, columns] = 1
    return result


def by_sweeps(scores):
    (height, width), size = scores.shape, max(scores.shape)
    plan = np.exp(np.pad(scores, [(0, size - height), (0, size - width)]))
    for _ in range(3000):
        plan /= plan.sum(axis=0)
        plan /= plan.sum(axis=1, keepdims=True)
    return plan[:height, :width]


def padded_masks(count, shape, density):
    rng = np.random.default_rng(0)
    live = (rng.random((count, shape[0], 1)) < 0.8) & (rng.random((count, 1, shape[1])) < 0.7)
    return live & (rng.random((count, *shape)) < density)


@pytest.mark.parametrize("shape", [(5, 5), (4, 6), (6, 4)], ids=str)
def test_hard_is_scipys_assignment_and_nan_when_there_is_none(shape):
    where = np.concatenate([padded_masks(150, shape, density) for density in (1, 0.25)])
    scores = 100 + oracles.normal(0, *where.shape)
    expected = np.stack([on_unpadded(by_scipy, *pair) for pair in zip(scores, where, strict=True)])
    infeasible = np.isnan(expected).any(axis=(1, 2))
    expected[infeasible] = np.nan
    assert 0 < infeasible.sum() < 100
    np.testing.assert_array_equal(rx.match(np.where(where, scores, np.nan), where=where), expected)
    soft = rx.match(scores, where=where, hard=False)
    assert np.array_equal(np.isnan(soft), np.isnan(expected))


@pytest.mark.parametrize("shape", [(5, 5), (4, 6), (6, 3)], ids=str)
def test_soft_is_sinkhorn_of_the_scores_padded_with_zeros(shape):
    where, temperature = padded_masks(8, shape, 1), np.linspace(0.5, 3, 8)[:, None, None]
    where[0] = np.arange(where[0].size).reshape(shape) % 7 > 0
    scores = oracles.normal(0, *where.shape)
    expected = [
        on_unpadded(by_sweeps, *pair) for pair in zip(scores / temperature, where, strict=True)
    ]
    actual = rx.match(scores, where=where, temperature=temperature, hard=False)
    assert np.abs(np.asarray(actual) - expected).sum(axis=-1).max() <= 1e-5


@pytest.mark.quick
def test_the_float32_gradient_matches_finite_differences_and_hard_shares_it():
    scores, cotangent, direction = oracles.normal(0, 3, 4, 6)

    def along(step):
        return np.vdot(by_sweeps((np.float64(scores) + step * direction) / (0.5 + step)), cotangent)

    for hard in False, True:
        _, pullback = jax.vjp(lambda s, t, h=hard: rx.match(s, temperature=t, hard=h), scores, 0.5)
        by_score, by_temperature = pullback(cotangent)
        slope = np.vdot(by_score, direction) + float(by_temperature)
        assert_close(slope, (along(np.float64(1e-6)) - along(np.float64(-1e-6))) / 2e-6, 1e-4)


def test_second_derivatives_match_finite_differences(float64):
    checks.soft_derivatives_match_finite_differences(SOFT_MATCH)


@pytest.mark.optimised
@pytest.mark.parametrize("shape", [(40, 40), (30, 50)], ids=str)
def test_cold_and_awkward_problems_converge(shape):
    z, (a, b) = oracles.normal(0, *shape), (oracles.normal(n, n) for n in shape)
    unlikely = (oracles.normal(1, *shape) > 0) & ~np.eye(*shape, dtype=bool)
    problems = [1e4 * z, 1e30 * z, 1e3 * np.outer(a, b), 100 * np.round(z), z + 12 * np.eye(*shape)]
    problems += [np.where(np.tri(*shape), z, -np.inf), np.where(unlikely, -1e9, z)]
    blocks = np.kron(np.tri(20), np.ones((2, 2)))[: shape[0], np.arange(shape[1]) % 40] > 0
    blocks[:, 40:] = False
    problems += [np.where(blocks, 3 * z, fill) for fill in (-1e9, -np.inf)]
    plans, pullback = jax.vjp(lambda s: rx.match(s, hard=False), np.float32(problems))
    assert np.isfinite(pullback(plans * np.float32(z)[None])).all()
    plans = np.float64(plans)
    assert_close(plans.sum(axis=2), np.ones((9, shape[0])), 1e-6)
    assert plans.sum(axis=1).max() <= 1 + 1e-5
    assert_close(plans[1], by_scipy(z))
    assert_close(plans[6], by_sweeps(np.float64(problems[6])))
    assert_close(plans[7], plans[8], 1e-4)


@over([ORDER[-1], SOFT_MATCH])
def test_the_contracts_edge_cases(case):
    checks.extreme_logits_and_temperatures_stay_finite(case)
    checks.what_a_masked_slot_holds_changes_nothing(case)
    checks.a_fully_masked_row_gives_zeros_and_no_gradient(case)
    checks.an_unmasked_nan_spoils_its_own_row_alone(case)
    checks.a_traced_invalid_temperature_gives_nan(case)


def test_ties_infinities_and_integers():
    assert_close(rx.match(np.zeros((3, 4), int)), np.eye(3, 4), 0)
    scores = np.float32([[9, np.inf, 0], [0, 9, 0], [0, 0, 1]])
    assert_close(rx.match(scores), np.eye(3)[[1, 0, 2]], 0)
    share = np.exp(0.5 - logsumexp([0, 0.5]))
    assert_close(
        rx.match(scores, hard=False), [[0, 1, 0], [share, 0, 1 - share], [1 - share, 0, share]]
    )


@pytest.mark.parametrize("fill", [-1e9, -1e30, np.finfo(np.float32).min])
def test_padding_that_must_be_matched_is_as_good_as_a_mask(fill):
    scores = np.float32([[1, 2, fill], [3, 1, fill], [2, 5, fill]])
    assert_close(rx.match(scores), np.eye(3)[[2, 0, 1]], 0)
    assert_close(rx.match(scores, hard=False), by_sweeps(np.float64(scores) * [1, 1, 0]))

    where = padded_masks(150, (4, 6), 1)
    scores = oracles.normal(0, *where.shape)

    def on_real_pairs(scores, hard, **options):
        result, pullback = jax.vjp(lambda s: rx.match(s, hard=hard, **options), scores)
        (gradient,) = pullback(oracles.normal(1, *where.shape) * where)
        return np.where(where, result, 0), np.where(where, gradient, 0)

    for hard in False, True:
        padded = on_real_pairs(np.where(where, scores, np.float32(fill)), hard)
        assert_close(padded, on_real_pairs(scores, hard, where=where), 1e-4)


def test_the_assignment_is_exact_at_any_scale_and_for_large_integers():
    scores = oracles.normal(0, 20, 3, 3)
    expected = np.stack([by_scipy(matrix) for matrix in scores])
    for scale in 1e-33, 1e37:
        assert_close(rx.match(scale * scores), expected, 0)
    assert_close(rx.match(1e-33 * np.float32([[1, 2], [3, 1]])), [[0, 1], [1, 0]], 0)

    rng = np.random.default_rng(0)
    small = rng.permuted(np.tile(2 ** np.arange(9), (20, 1)), axis=1).reshape(20, 3, 3)
    large = np.int32(small + 2**29 * rng.integers(-3, 4, small.shape))
    assert_close(rx.match(large), np.stack([by_scipy(np.float64(x)) for x in large]), 0)
    offsets = np.int32([2**30, -(2**30), 0])
    assert_close(rx.match(small % 7 + offsets, hard=False), rx.match(small % 7, hard=False))


@pytest.mark.parametrize("shape", [(4, 4), (3, 5)])
def test_auto_ignores_units_and_padding_and_treats_both_sides_alike(shape):
    @jax.jit
    def probe(scores, cotangent):
        def of(hard):
            value, pullback = jax.vjp(lambda s: rx.match(s, temperature="auto", hard=hard), scores)
            return value, *pullback(cotangent)

        return jnp.stack([*of(False), *of(True)])

    def padded(x, fill):
        return np.pad(x, [(0, 6 - size) for size in shape], constant_values=fill)

    scores, cotangent = oracles.normal(0, *shape), padded(oracles.normal(1, *shape), 0)
    real = np.s_[:, : shape[0], : shape[1]]
    expected = probe(padded(scores, -np.inf), cotangent)[real]
    assert 0.3 < expected[0].max() < 0.97 and np.abs(expected[3]).max() > 0.05
    assert_close(probe(padded(scores, -1e9), cotangent)[real], expected, 1e-4)
    assert_close(probe(padded(scores, -np.inf).T, cotangent.T).mT[real], expected, 1e-4)
    for scale in 1e-10, 1e10:
        found = probe(padded(scale * (scores + 5), -np.inf), cotangent)[real]
        assert_close(found * np.float32([1, scale, 1, scale])[:, None, None], expected, 1e-4)
    if shape[0] == shape[1]:
        offsets = 20 * (oracles.normal(2, 4, 1) + oracles.normal(3, 1, 4))
        assert_close(probe(padded(scores + offsets, -np.inf), cotangent)[real], expected, 1e-4)
    for degenerate in 0 * scores, 0 * scores + scores[0], scores[:, :1] + scores[0]:
        found = probe(padded(degenerate, -np.inf), cotangent)[real]
        assert np.abs(found).max() < 10 and np.abs(found[3]).max() > 0.01
    assert not probe(np.full((6, 6), -np.inf, "f4"), cotangent).any()


def test_auto_is_not_swayed_by_strays():
    # Both a square matrix and a wide one, each with every set of strays.
    scores = np.tile(oracles.normal(4, 6, 6), (2, 5, 1, 1))
    scores[1, :, 4:] = -np.inf
    scores[..., 0, 0] = -np.inf, -100, -1e3, -1e9, -1e3
    scores[..., 1, 2] = -np.inf, -np.inf, -np.inf, -1e4, -300
    found = rx.match(scores, temperature="auto", hard=False)
    assert_close(found, np.broadcast_to(found[:, :1], found.shape), 0.01)


def test_auto_is_the_rule_of_a_choice_for_one_row_and_has_the_true_derivative(float64):
    soft = jax.jit(lambda scores: rx.match(scores, temperature="auto", hard=False))
    scores = np.float64(oracles.normal(0, 3, 3, 3))
    scores[0, 1:], scores[1, :, 2] = -np.inf, -np.inf
    row = scores[0, :1]
    fitted = (1 / 4 + 1 / 2) * np.sum(row.max() - row) / 2
    assert_close(soft(scores)[0, :1], by_sweeps(row / fitted))
    along, cotangent = np.float64(oracles.normal(1, 2, 3, 3, 3))
    change = (soft(scores + 1e-5 * along) - soft(scores - 1e-5 * along)) / 2e-5
    gradient = jax.vjp(soft, scores)[1](cotangent)[0]
    assert_close((gradient * along).sum(axis=(1, 2)), (change * cotangent).sum(axis=(1, 2)), 1e-6)


def test_a_scaling_that_does_not_converge_is_nan(monkeypatch):
    monkeypatch.setattr(sinkhorn, "_MAX_STEPS", 0)
    match._match.clear_cache()
    scores = 5 * oracles.normal(0, 7, 7)
    result, pullback = jax.vjp(rx.match, scores)
    soft = rx.match(scores, hard=False)
    match._match.clear_cache()
    assert_close(result, by_scipy(scores), 0)
    assert np.isnan([soft, *pullback(scores)]).all()


def test_gumbel_sinkhorn_perturbs_every_score():
    scores = oracles.normal(0, 5, 3, 3)
    for hard in False, True:
        expected = rx.match(scores + jax.random.gumbel(KEY, scores.shape), hard=hard)
        assert_close(rx.match(scores, method="gumbel_softmax", key=KEY, hard=hard), expected)


def test_the_backward_pass_keeps_no_iterations():
    scores = oracles.normal(0, 30, 30)
    _, pullback = jax.vjp(lambda s: rx.match(s, temperature=1e-3), scores)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < 10 * scores.nbytes


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"match has no meaning for Sparsemax.*through_solver"):
        rx.match(jnp.zeros((2, 2)), method="sparsemax")
    with pytest.raises(ValueError, match=r"scores must be \[..., N, M\]"):
        rx.match(jnp.zeros(2))

"""One template: each structured choice against a list of all its structures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from checking import assert_close, assert_follows
from contract_checks import HUGE, all_finite
from structure_cases import MAIN, SMALLEST, VARIANTS

PROBLEMS = MAIN + VARIANTS
BUILT_IN = [problem for problem in PROBLEMS if problem.can_sample]


def over(problems):
    params = [pytest.param(p, id=str(p), marks=pytest.mark.xdist_group(str(p))) for p in problems]
    return pytest.mark.parametrize("problem", params)


def check_soft(problem, scores, temperature, given=None):
    """`given` stands for the scores in the call."""
    found = problem.probe(scores if given is None else given, temperature, hard=False)
    p, totals = problem.probabilities(scores, temperature), problem.totals(scores)
    assert_close(found.choice, p @ problem.shows)
    assert_close(found.score, temperature * scipy.special.logsumexp(totals / temperature, axis=-1))
    assert_close(found.d_choice, problem.pullback(scores, temperature, problem.cotangent()))
    assert_close(found.d_score, p @ problem.uses)
    assert_close(found.d_temperature[1], scipy.special.entr(p).sum(), 1e-4)
    return found


def check_hard(problem, scores, temperature, given=None):
    found = problem.probe(scores if given is None else given, temperature, hard=True)
    totals = problem.totals(scores)
    assert_close(found.choice, problem.shows[totals.argmax(-1)], 0)
    assert_close(found.score, totals.max(-1))
    assert_close(found.d_choice, problem.pullback(scores, temperature, problem.cotangent()))
    assert_close(found.d_score, problem.uses[totals.argmax(-1)], 0)
    return found


@over(PROBLEMS + SMALLEST)
def test_marginals_scores_and_gradients(problem):
    for temperature in 1.0, 0.3, 4.0:
        check_soft(problem, problem.scores(0), temperature)


@over(PROBLEMS)
def test_the_best_structure_has_the_gradient_of_the_marginals(problem):
    for temperature in 1.0, 0.3:
        check_hard(problem, problem.scores(1), temperature)


@over(PROBLEMS)
def test_a_tie_gives_one_best_structure_or_equal_shares(problem):
    scores = problem.scores(2).round() * np.float32([0, 1, 1, 1, 1, 1])[:, None]
    found, totals = problem.probe(scores, hard=True), problem.totals(scores)
    is_chosen = (found.choice[:, None] == problem.shows).all(-1)
    assert_close(totals[is_chosen], totals.max(-1), 0)
    assert_close(found.d_score, np.float64(is_chosen) @ problem.uses, 0)
    check_soft(problem, scores, 1.0)


@over(PROBLEMS)
def test_forbidden_entries_get_exact_zeros(problem):
    rng, scores = np.random.default_rng(3), problem.scores(3)
    spared = problem.uses[rng.integers(len(problem.uses), size=len(scores))] > 0
    forbidden = ~spared & (rng.random(scores.shape) < 0.4)
    scores = np.where(forbidden, -np.inf, scores)
    is_never_used = (problem.totals(scores) > -np.inf) @ problem.uses == 0
    for check in check_soft, check_hard:
        found = check(problem, scores, 0.7)
        assert not (found.d_choice[is_never_used].any() or found.d_score[is_never_used].any())
        assert found.choice.min() >= 0
        for fill in -1e9, -HUGE:
            check(problem, scores, 0.7, np.maximum(scores, fill))


@over(BUILT_IN)
@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30, -HUGE])
def test_a_fill_that_every_structure_uses_hides_no_other_score(problem, fill):
    scores = problem.scores(15)
    is_fill = np.random.default_rng(15).random(scores.shape) < np.linspace(0.5, 1, 6)[:, None]
    # Counted apart, since float64 cannot add the other scores to every fill either.
    counts, rest = problem.totals(is_fill), problem.totals(np.where(is_fill, 0, scores))
    fewest = counts.min(-1)
    assert fewest.max() >= 2
    rest[counts > fewest[:, None]] = -np.inf
    p, given = scipy.special.softmax(rest, axis=-1), np.where(is_fill, fill, scores)
    soft, hard = (problem.probe(given, hard=hard) for hard in (False, True))
    assert_close((soft.choice, soft.d_score), (p @ problem.shows, p @ problem.uses))
    assert_close(rest[(hard.choice[:, None] == problem.shows).all(-1)], rest.max(-1))
    gains = np.float64(problem.cotangent()) @ problem.shows.T
    assert_close(hard.d_choice, (p * (gains - (p * gains).sum(-1, keepdims=True))) @ problem.uses)
    expected = fewest * np.float64(fill) + rest.max(-1)
    assert_close(hard.score, np.where(expected < -HUGE, -np.inf, expected))


@over(BUILT_IN)
def test_two_kinds_of_fill_hide_no_other_score(problem):
    scores = problem.scores(16)
    fills = np.random.default_rng(16).choice([0, -1e4, -1e9], scores.shape)
    check_soft(problem, np.where(fills, np.float32(fills), scores), 1.0)


@over([problem for problem in BUILT_IN if "subset" not in problem.name])
def test_huge_scores_that_no_structure_can_use_change_nothing(problem):
    rng, scores = np.random.default_rng(17), problem.scores(17)
    spared = problem.uses[rng.integers(len(problem.uses), size=len(scores))] > 0
    scores[~spared & (rng.random(scores.shape) < 0.6)] = -np.inf
    is_stranded = ((problem.totals(scores) > -np.inf) @ problem.uses == 0) & (scores > -np.inf)
    assert is_stranded.any()
    for huge in 1e9, np.inf, HUGE * rng.random(scores.shape):
        for check in check_soft, check_hard:
            check(problem, scores, 1.0, np.where(is_stranded, huge, scores))


@over(VARIANTS[1:3])
def test_what_padding_holds_changes_nothing(problem):
    scores, is_padding = problem.scores(4), problem.uses.sum(0) == 0
    assert is_padding.any()
    for junk in np.nan, np.inf, HUGE:
        for check in check_soft, check_hard:
            check(problem, scores, 1.0, np.where(is_padding, junk, scores))


@over(BUILT_IN)
@pytest.mark.parametrize("hard", [True, False])
def test_a_row_with_no_structure_or_a_nan_spoils_no_other(problem, hard):
    scores = problem.scores(5)
    clean = problem.probe(scores, hard=hard)
    scores[0], scores[1, 0] = -np.inf, np.nan
    found = problem.probe(scores, hard=hard)
    assert found.score[0] == -np.inf
    assert not (found.choice[0].any() or found.d_choice[0].any() or found.d_score[0].any())
    assert np.isnan(found.score[1]) and np.isnan(found.choice[1, problem.shows.any(0)]).all()
    for name in "choice", "score", "d_choice", "d_score":
        assert_close(getattr(found, name)[2:], getattr(clean, name)[2:], 0)
    assert np.isnan(problem.probe(problem.scores(5), -1.0, hard=hard).score).all()


@over(BUILT_IN)
def test_an_infinite_entry_is_used_and_the_rest_are_chosen_as_usual(problem):
    scores, entry = problem.scores(6), np.flatnonzero(problem.uses.any(0))[1]
    found = problem.probe(np.where(np.arange(scores.shape[1]) == entry, np.inf, scores), hard=False)
    forced = np.where(np.arange(scores.shape[1]) == entry, 1e3, scores)
    assert_close(found.choice, problem.probabilities(forced, 1.0) @ problem.shows)
    assert_close(found.d_choice, problem.pullback(forced, 1.0, problem.cotangent()))
    assert (found.score == np.inf).all()


@over(MAIN[:4])
def test_infinite_entries_make_no_structure_where_there_is_none(problem):
    scores = np.full_like(problem.scores(6), -np.inf)
    scores[:, np.flatnonzero(problem.uses[0])[:-1]] = np.inf
    found = problem.probe(scores, hard=False)
    assert (found.score == -np.inf).all() and not found.choice.any()


@over(PROBLEMS)
@pytest.mark.parametrize("hard", [True, False])
def test_extreme_scores_and_temperatures_stay_finite(problem, hard):
    normal = problem.scores(7)
    for scores in normal, normal * 1e30, normal * 1e-30, normal + 1e8, 0 * normal:
        for temperature in 1e-8, 1e-3, 1e8:
            found = problem.probe(scores, temperature, hard=hard)
            assert all_finite(vars(found))
            assert found.choice.min() >= 0 and found.choice.max() <= 1 + 1e-6
    # The score itself no longer fits a float.
    found = problem.probe(np.resize(np.float32([HUGE, -HUGE, 0, 1, 2]), normal.shape), hard=hard)
    assert all_finite((found.choice, found.d_choice)) or not problem.can_sample


@over([MAIN[0], MAIN[3], VARIANTS[0], VARIANTS[1], VARIANTS[3]])
def test_an_offset_costs_no_precision(problem):
    check_soft(problem, problem.scores(8) + np.float32(1e6), 1.0)


@over(MAIN[1:4])
def test_a_confident_choice_keeps_its_gradient(problem):
    scores = problem.scores(9)
    scores[:, : problem.shows.shape[1]] += 40 * problem.shows[1] - 20
    p, gains = problem.probabilities(scores, 1.0), np.float64(problem.cotangent()) @ problem.shows.T
    # From the winner, so that float64 does not cancel either.
    gains, uses = gains - gains[:, 1:2], problem.uses - problem.uses[1]
    expected = (p * gains) @ uses - (p * gains).sum(-1, keepdims=True) * (p @ uses)
    found, size = problem.probe(scores, hard=True).d_choice, np.abs(expected).max(-1, keepdims=True)
    assert size.max() < 1e-3
    assert_close(found / size, expected / size, 1e-4)


@over(BUILT_IN)
def test_samples_follow_the_scores_at_any_temperature(problem):
    scores, count = problem.scores(10, rows=1) / 2, 20_000
    scores[0, np.flatnonzero(problem.uses.any(0))[1]] = -np.inf

    @jax.jit
    def draw(scores):
        options = {"method": "categorical", "key": jax.random.key(0), "temperature": 0.4}
        return problem.function(jnp.tile(scores, (count, 1)), **options)

    choice, score = jax.device_get(draw(scores))
    is_drawn = (choice[:, None] == problem.shows).all(-1)
    assert (is_drawn.sum(-1) == 1).all()
    p, is_rare = (p := problem.probabilities(scores, 1.0)[0]), (p > 0) & (p < 10 / count)
    pooled = [np.append(x[~is_rare], x[is_rare].sum()) for x in (is_drawn.sum(0), p)]
    assert_follows(*pooled)
    assert_close(score, problem.totals(scores)[0, is_drawn.argmax(-1)])
    # Beside fills whose sums would overflow, the same key gives the same samples.
    entries = np.flatnonzero(problem.uses.any(0))[1:3]
    forbidden, filled = scores.copy(), scores.copy()
    forbidden[0, entries], filled[0, entries] = -np.inf, (-HUGE, -HUGE / 2)
    assert (draw(filled)[0] != draw(forbidden)[0]).mean() < 1e-4


@over([MAIN[1], MAIN[3]])
def test_a_sample_has_the_gradient_of_the_marginals_and_its_score_its_own(problem):
    scores = problem.scores(11)

    @jax.jit
    def both(scores):
        options = {"method": "categorical", "key": jax.random.key(1), "temperature": 0.6}
        (choice, _), pullback = jax.vjp(lambda x: problem.function(x, **options), scores)
        return choice, pullback((problem.cotangent(), jnp.ones(6)))[0]

    choice, gradient = jax.device_get(both(scores))
    own = np.float64((choice[:, None] == problem.shows).all(-1)) @ problem.uses
    assert_close(gradient, own + problem.pullback(scores, 0.6, problem.cotangent()))


@over(MAIN[:4:3] + MAIN[4:])
@pytest.mark.parametrize("hard", [True, False])
def test_the_hessian_of_a_nonlinear_loss(problem, hard):
    scores, direction = problem.scores(12), problem.scores(13)

    def loss(scores):
        choice, score = problem.function(scores, hard=hard)
        return jnp.sin(choice).sum() + jnp.sin(score).sum()

    def by_enumeration(scores):
        totals = jnp.matmul(scores, np.float32(problem.uses.T), precision="highest")
        weights = jax.nn.softmax(totals)
        if hard:
            best = jax.nn.one_hot(totals.argmax(-1), totals.shape[-1])
            weights += jax.lax.stop_gradient(best - weights)
        choice = jnp.matmul(weights, np.float32(problem.shows), precision="highest")
        score = totals.max(-1) if hard else jax.nn.logsumexp(totals, axis=-1)
        return jnp.sin(choice).sum() + jnp.sin(score).sum()

    found, expected = (
        jax.jit(lambda x, f=f: jax.jvp(jax.grad(f), (x,), (direction,)))(scores)
        for f in (loss, by_enumeration)
    )
    assert_close(found, expected, 1e-4)


@over(MAIN[:4])
def test_a_fitted_temperature_ignores_units_and_fills(problem):
    scores = problem.scores(14)
    scores[:, 1] = -np.inf
    fitted = jax.jit(lambda x: problem.function(x, temperature="auto", hard=False)[0])
    expected = fitted(scores)
    assert np.abs(expected - np.round(expected)).mean() > 0.02
    # An offset favours the longer alignments.
    offset = 0 if "align" in problem.name else 3
    for changed in 1e-4 * (scores + offset), 1e5 * (scores - offset), np.maximum(scores, -1e9):
        assert_close(fitted(changed), expected, 1e-4)
    assert np.isfinite(fitted(np.zeros_like(scores))).all()

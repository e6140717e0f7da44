"""What a list of structures cannot show: sparse maxima, long inputs, costs and bad arguments."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import scipy.special
from checking import assert_close, temporary_bytes
from structure_cases import MAIN, knapsack, paths

import jax_relax as rx


def smooth_max(x, alpha, temperature):
    """Along the last axis, in float64."""
    if alpha == 1:
        return temperature * scipy.special.logsumexp(x / temperature, axis=-1)
    p = oracles.entmax(x / temperature, alpha)
    entropy = (1 - (p**alpha).sum(-1)) / (alpha * (alpha - 1))
    return (p * np.where(p > 0, x, 0)).sum(-1) + temperature * entropy


def chain_total(best, emissions):
    totals = emissions[0]
    for emitted in emissions[1:]:
        totals = emitted + best(totals + TRANSITIONS.T)
    return best(totals)


def warping_total(best, scores):
    table = np.full(np.add(scores.shape, 1), -np.inf)
    table[0, 0] = 0
    for i, j in np.ndindex(scores.shape):
        before = np.array([table[i, j], table[i, j + 1], table[i + 1, j]])
        table[i + 1, j + 1] = scores[i, j] + best(before)
    return table[-1, -1]


TRANSITIONS = np.where(np.eye(3, k=2), -np.inf, oracles.normal(0, 3, 3))


@pytest.mark.parametrize(
    ("function", "total", "method", "alpha"),
    [
        (functools.partial(rx.viterbi, transitions=TRANSITIONS), chain_total, "sparsemax", 2),
        (rx.align, warping_total, "entmax15", 1.5),
    ],
    ids=["viterbi", "align"],
)
def test_a_sparse_method_smooths_each_maximum(function, total, method, alpha):
    scores, direction = (np.float64(oracles.normal(seed, 5, 3)) for seed in (1, 2))
    total = functools.partial(total, functools.partial(smooth_max, alpha=alpha, temperature=0.8))

    def slopes(x, step=1e-5):
        nudges = step * np.eye(x.size).reshape(-1, *x.shape)
        return np.reshape([total(x + d) - total(x - d) for d in nudges], x.shape) / (2 * step)

    @jax.jit
    def both(scores):
        call = functools.partial(function, method=method, temperature=0.8)
        pullback = jax.vjp(lambda x: call(x).choice, scores)[1]
        return call(scores, hard=False), pullback(np.float32(direction))[0]

    (choice, score), gradient = both(np.float32(scores))
    assert_close(score, total(scores))
    assert_close(choice, slopes(scores))
    assert (choice == 0).any()
    ahead, behind = (slopes(scores + step * direction) for step in (1e-4, -1e-4))
    assert_close(gradient, (ahead - behind) / 2e-4, 1e-3)


@pytest.mark.parametrize(
    ("moves", "band"), [("dtw", None), ("dtw", 0), ("dtw", 1), ("dtw", 2), ("monotonic", 1)]
)
def test_every_pair_of_lengths_in_one_batch(moves, band):
    pairs = list(itertools.product(range(6), range(8)))
    scores = oracles.normal(3, len(pairs), 5, 7)
    for matrix, (rows, columns) in zip(scores, pairs, strict=True):
        matrix[rows:] = matrix[:, columns:] = np.nan
    lengths = tuple(np.int32(pairs).T)
    found = jax.device_get(rx.align(scores, moves=moves, band=band, lengths=lengths, hard=False))
    for matrix, pair, choice, score in zip(scores, pairs, *found, strict=True):
        every = [tuple(np.transpose(path)) for path in paths(*pair, moves, band)]
        totals = [matrix[cells].sum(dtype=np.float64) for cells in every]
        expected = np.zeros(matrix.shape)
        total = scipy.special.logsumexp(totals) if every else -np.inf if any(pair) else 0.0
        for cells, own in zip(every, totals, strict=True):
            expected[cells] += np.exp(own - total)
        assert_close((choice, score), (expected, total))


@pytest.mark.quick
def test_a_padded_batch_of_chains_is_each_chain_alone():
    emissions, lengths = oracles.normal(4, 2, 2, 5, 3), np.int32([[5, 2], [0, 1]])
    is_real = np.arange(5) < lengths[..., None]
    padded = np.where(is_real[..., None], emissions, np.nan)
    choice, score = rx.viterbi(padded, TRANSITIONS, lengths=lengths)
    assert_close(choice.sum(-1), is_real, 0)
    best = functools.partial(np.max, axis=-1)
    for at in np.ndindex(2, 2):
        assert_close(score[at], lengths[at] and chain_total(best, emissions[at][: lengths[at]]))


def test_a_traced_length_out_of_range_or_an_additive_mask_gives_nan():
    scores, lengths = oracles.normal(5, 4, 3, 3), np.int32([3, 4, -1, 2])
    where = np.int32([1, 1, 1, -10_000]).reshape(4, 1, 1)

    @jax.jit
    def both(lengths, where):
        chain = rx.viterbi(scores, TRANSITIONS, lengths=lengths, where=where)
        return chain.score, rx.align(scores, lengths=(3, lengths), where=where).score

    assert np.isnan(both(lengths, where)).tolist() == [[False, True, True, True]] * 2


@pytest.mark.optimised
def test_a_chain_of_20_000_steps_has_the_marginals_of_float64():
    emissions, transitions = 2 * oracles.normal(6, 20_000, 8), oracles.normal(7, 8, 8)
    found = rx.viterbi(emissions, transitions, hard=False)
    emitted, moves = np.exp(np.float64(emissions)), np.exp(np.float64(transitions))
    forward, backward, masses = emitted.copy(), np.ones_like(emitted), np.ones(len(emitted))
    for t in range(len(emitted)):
        forward[t] *= forward[t - 1] @ moves if t else 1
        masses[t] = forward[t].sum()
        forward[t] /= masses[t]
    for t in range(len(emitted) - 1, 0, -1):
        backward[t - 1] = moves @ (emitted[t] * backward[t]) / masses[t]
    error = np.abs(found.choice - forward * backward).max()
    assert error <= 3e-5, error
    assert_close(found.score, np.log(masses).sum(), 1e-6)


@pytest.mark.optimised
@pytest.mark.parametrize("max_length", [None, 30])
def test_a_span_over_131_072_positions_is_accurate_and_takes_under_100_mib(max_length):
    # Equal scores are the worst case for a running sum.
    start, end = np.zeros(2**17, np.float32), oracles.normal(8, 2**17)

    def both(start, end):
        found, pullback = jax.vjp(
            lambda *x: rx.span(*x, max_length=max_length, hard=False), start, end
        )
        return found, pullback(found)

    compiled = jax.jit(both).lower(start, end).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100 * 2**20
    found = compiled(start, end)[0]
    mass = np.minimum(np.arange(1, 2**17 + 1), max_length or np.inf) * np.exp(np.float64(end))
    assert np.abs(found.end - mass / mass.sum()).sum() <= 1e-5
    assert_close(found.score, np.log(mass.sum()))


def test_a_large_subset_is_the_top_k_and_its_marginals_sum_to_k():
    logits = oracles.normal(9, 3000) * np.float32([[1], [1e-6], [1e6]])
    expected = logits >= np.sort(logits)[:, -100:-99]
    assert_close(rx.subset(logits, 100).choice, expected, 0)
    assert_close(rx.subset(logits, 100, hard=False).choice.sum(-1), np.full(3, 100))


SIZED = {
    "span": lambda n: (lambda x: rx.span(x, x, max_length=n // 4).inside, (n,)),
    "viterbi": lambda n: (lambda x: rx.viterbi(x, TRANSITIONS).choice, (n, 3)),
    "align": lambda n: (lambda x: rx.align(x).choice, (n, 5)),
    "subset": lambda n: (lambda x: rx.subset(x, 4).choice, (n,)),
}


@pytest.mark.parametrize("name", SIZED)
def test_the_program_does_not_grow_with_the_length(name):
    def lines(size):
        function, shape = SIZED[name](size)
        return jax.jit(function).lower(jnp.zeros(shape)).as_text().count("\n")

    assert lines(400_000) <= 1.1 * lines(4_000)


@pytest.mark.optimised
def test_a_band_takes_memory_for_its_own_cells():
    scores = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)
    taken = temporary_bytes(jax.grad(lambda x: rx.align(x, band=8, hard=False).score), scores)
    assert taken < 4096 * 4096 * 4 / 8


def test_half_precision_is_summed_in_float32():
    emissions = oracles.normal(10, 300, 3).astype(jnp.bfloat16)
    transitions = TRANSITIONS.astype(jnp.bfloat16)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def both(*scores):
        return rx.viterbi(*scores, hard=False).score

    wide = both(np.float32(emissions), np.float32(transitions))
    assert_close(both(emissions, transitions), jax.tree.map(jnp.bfloat16, wide), 0)


def test_a_program_takes_a_pytree_and_differentiates_its_arguments_and_closure():
    def loss(scores, fee, bonus, hard):
        @rx.dynamic_program
        def route(best, scores, fee, mode):
            assert mode == "direct"
            by_way = best(scores["first"][:, None] + scores["second"], axis=(0, 1)) - fee
            return best(jnp.stack([by_way, scores[mode] + bonus]))

        found = route(scores, fee, "direct", hard=hard, temperature=2.0)
        return found.score + 3 * found.choice["direct"]

    def by_enumeration(scores, fee, bonus, hard):
        by_way = (scores["first"][:, None] + scores["second"]).ravel() - fee
        totals = jnp.append(by_way, scores["direct"] + bonus)
        score = totals.max() if hard else 2 * jax.nn.logsumexp(totals / 2)
        return score + 3 * jax.nn.softmax(totals / 2)[-1]

    scores = {"first": oracles.normal(11, 2), "second": oracles.normal(12, 2, 3), "direct": 0.5}
    for hard in True, False:
        found, expected = (
            jax.jit(jax.grad(f, (0, 1, 2)), static_argnums=3)(scores, 0.3, 0.1, hard)
            for f in (loss, by_enumeration)
        )
        assert_close(found, expected)


def test_a_program_with_no_structure_left_has_no_gradient_and_is_traced_once():
    traces = []

    @rx.dynamic_program
    def pair(best, scores):
        traces.append(None)
        return best(scores[:2]) + scores[2]

    scores = np.float32([-np.inf, -np.inf, 1])
    choice, score = pair(scores)
    before = len(traces)
    assert score == -np.inf and not choice.any()
    assert not jax.grad(lambda x: pair(x).score + pair(x).choice[2])(scores).any()
    assert np.isnan(pair(np.float32([np.nan, 0, 1])).choice).all()
    assert len(traces) == before


def test_a_chain_fits_its_temperature_to_the_scores_that_decide_it():
    emissions, noise = oracles.normal(13, 6, 8), oracles.normal(14, 8, 8)
    gaps = np.float64(emissions.max(-1, keepdims=True) - emissions)
    fitted = (1 / 4 + 1 / 7) * gaps.sum() / (6 * 7)
    offsets = 30 * oracles.normal(15, 6, 1)
    masks = [np.where(noise > 0.5, fill, 0) for fill in (-1e4, -1e9)]
    transitions = np.float32([0 * noise, 0.01 * noise, *masks])[:, None]
    for given in transitions, np.repeat(transitions, 5, axis=1):
        batch = np.broadcast_to(emissions + offsets, (4, 6, 8))
        found = rx.viterbi(batch, given, temperature="auto", hard=False)
        expected = rx.viterbi(batch, given, temperature=fitted, hard=False)
        assert_close(found.choice, expected.choice, 1e-4)


def test_a_temperature_fitted_to_single_numbers_ignores_their_units():
    pick = rx.dynamic_program(lambda best, scores: best(scores))
    scores = np.float32([1, 2, 0])
    found = pick(list(1e3 * scores), temperature="auto", hard=False).choice
    assert_close(np.stack(found), scipy.special.softmax(scores / (0.75 * 1.5)))


def test_a_monotonic_alignment_ignores_dead_ends_and_offsets_of_columns():
    scores = np.tile((8 * oracles.normal(16, 3, 6)).round() / 8, (3, 1, 1))
    scores[1] += np.float32([1e6, -1e6, 0, -1e6, 1e6, 0])
    scores[2, 0, 4] = scores[2, 2, 1] = 1e9
    for temperature in 1.0, "auto":
        found = rx.align(scores, moves="monotonic", temperature=temperature, hard=False).choice
        assert_close(found, np.broadcast_to(found[0], found.shape))


@pytest.mark.optimised
def test_an_alignment_through_300_fills_is_that_of_the_real_cells():
    problem = MAIN[2]
    scores = problem.scores(17, rows=1)
    expected = (problem.probabilities(scores, 1.0) @ problem.shows).reshape(3, 4)
    for fill in -1e9, -1e30, np.finfo(np.float32).min:
        padded = np.pad(scores.reshape(3, 4), (0, 300), constant_values=fill)
        choice = np.asarray(rx.align(padded, hard=False).choice)
        assert_close((choice[:3, :4], choice[3:, 4:]), (expected, np.eye(300)))


@pytest.mark.optimised
def test_the_gradient_of_a_tiny_temperature_is_that_of_any_other_units():
    # With no batch and no loop, since XLA merges only divisions that it sees side by side.
    pick, scores = rx.dynamic_program(lambda best, x: best(x)), np.float32([1, 2, 0.5])
    slope = jax.jit(jax.grad(lambda t, x: pick(x, temperature=t, hard=False).choice[0]))
    p = scipy.special.softmax(np.float64(scores))
    for unit in np.float32([1e-28, 1e-20, 1, 1e25]):
        assert_close(unit * slope(unit, unit * scores), p[0] * (p @ scores - scores[0]))


X, ITEMS = np.zeros((2, 3, 4), np.float32), (np.zeros(2, np.float32), np.int32([1, 2]), 2)
MOVES = np.zeros((4, 4), np.float32)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rx.span(X, X[..., :3]), "do not broadcast"),
        (lambda: rx.span(X, X, max_length=0), "max_length must be at least 1"),
        (lambda: rx.span(np.int32([1]), X), "start must be float"),
        (lambda: rx.span(X, X, method="reinmax"), "span has no meaning for method 'reinmax'"),
        (lambda: rx.subset(X, 5), "k must be at most 4"),
        (lambda: rx.subset(X, 2, method=rx.Gumbel()), "no meaning for method Gumbel"),
        (lambda: rx.subset(X, 2, method="categorical"), "needs a key"),
        (lambda: rx.subset(X, 2, method="categorical", hard=False), "no soft value"),
        (lambda: rx.viterbi(X[0, 0], MOVES), r"shape \[..., T, K\]"),
        (lambda: rx.viterbi(X, MOVES[:1]), r"transitions must have shape \(4, 4\)"),
        (lambda: rx.viterbi(X, np.stack([MOVES] * 3)), "one matrix per sequence"),
        (lambda: rx.viterbi(X, MOVES, lengths=[3, 4]), "between 0 and the padded size 3"),
        (lambda: rx.viterbi(X, MOVES, lengths=X[..., 0] == 0), "lengths must be integers"),
        (lambda: rx.viterbi(X, MOVES, lengths=[1, 1, 1]), "one length for each instance"),
        (lambda: rx.viterbi(X, MOVES, temperature=X[0, 0] + 1), "temperature of shape"),
        (lambda: rx.align(X, moves="ctc"), "moves must be"),
        (lambda: rx.align(X.mT, moves="monotonic"), "longer sequence last"),
        (lambda: rx.align(X, lengths=np.int32([2, 3])), "row_lengths, column_lengths"),
        (lambda: rx.align(X, lengths=(4, 3)), r"lengths\[0\] must lie between"),
        (lambda: rx.align(X, band=0.1), "band must be a Python int"),
        (lambda: rx.align(X, band=-1), "band must be at least 0"),
        (lambda: knapsack(*ITEMS, method="categorical"), "no meaning for method 'categorical'"),
        (lambda: knapsack({}, *ITEMS[1:]), "at least one array"),
        (lambda: rx.dynamic_program(lambda best, x: best(x))(X), "a float scalar"),
        (lambda: rx.dynamic_program(X), "program must be a function"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

"""`temperature="auto"`, against its rules written out in float64."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, compiled_ops

import jax_relax as rx

KEY, LOWEST = jax.random.key(0), np.finfo(np.float32).min
SCORES, TABLE = oracles.normal(0, 4, 7), oracles.normal(1, 7, 3)
ALL = np.ones(SCORES.shape, bool)
for_choice = oracles.choice_temperature


def for_order(x):
    n = x.shape[-1]
    differences = np.abs(x[..., None] - x[..., None, :]).sum((-2, -1))[..., None]
    return np.minimum(differences / (n * (n - 1)), range_of_bulk(x)) * n**-0.2 / 3


def range_of_bulk(x):
    fifths = [np.diff(np.quantile(np.unique(row), np.linspace(0, 1, 6))) for row in x]
    return 5 * np.median(fifths, axis=-1, keepdims=True)


FUNCTIONS = {
    "softmax": (rx.softmax, for_choice),
    "entmax": (rx.entmax, for_choice),
    "k_hot": (lambda x, **o: rx.k_hot(x, 2, hard=False, **o), for_choice),
    "argmax": (lambda x, **o: rx.argmax(x, keepdims=True, hard=False, **o), for_choice),
    "gather_top_k": (lambda x, **o: rx.gather_top_k(TABLE, x, 2, hard=False, **o), for_choice),
    "rank": (rx.rank, for_order),
    "descending": (lambda x, **o: rx.rank(x, descending=True, **o), for_order),
    "sort_by": (lambda x, **o: rx.sort_by(TABLE.astype(x.dtype), x, **o), for_order),
    "matrix": (lambda x, **o: rx.permutation_matrix(x, method="entmax15", **o), for_order),
}
MAIN = {"softmax": FUNCTIONS["softmax"][0], "rank": rx.rank, "hard": rx.one_hot}


@jax.jit(static_argnums=0)
def probe(function, x, where):
    result, pullback = jax.vjp(lambda x: function(x, temperature="auto", where=where), x)
    return result, pullback(oracles.normal(2, *result.shape))[0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_row_gets_its_rules_temperature_in_any_units(name, strict):
    function, rule = FUNCTIONS[name]
    expected = function(SCORES, temperature=np.float32(rule(np.float64(SCORES))))
    scales = np.float32([1e-20, 1e-3, 30, 1e20])[:, None]
    for x in SCORES, scales * (SCORES + 5):
        assert_close(function(x, temperature="auto"), expected, 1e-4)


@pytest.mark.parametrize("name", ["entmax", "k_hot", "rank", "sort_by", "sort", "median"])
def test_soft_derivatives_pass_through_the_temperature(name, float64):
    others = {"sort": rx.sort, "median": lambda x, **o: rx.median(x, -1, hard=False, **o)}
    function = others.get(name) or FUNCTIONS[name][0]
    x, direction, step = np.float64(SCORES), np.float64(oracles.normal(3, 4, 7)), 1e-6
    both = jax.value_and_grad(lambda x: jnp.sin(function(x, temperature="auto") + 1).sum())
    run = jax.jit(lambda x: jax.jvp(both, (x,), (direction,)))
    (_, gradient), (_, curvature) = run(x)[0], run(x)[1]
    up, down = run(x + step * direction)[0], run(x - step * direction)[0]
    assert_close(np.vdot(gradient, direction), (up[0] - down[0]) / (2 * step), 1e-6)
    assert_close(curvature, (up[1] - down[1]) / (2 * step), 1e-5)


def test_a_hard_choice_holds_its_temperature_fixed_so_that_two_classes_have_a_gradient():
    x = SCORES[:, :2]
    temperature = for_choice(np.float64(x))
    weights = oracles.softmax(x / temperature)
    expected = oracles.pullback(weights, oracles.normal(2, 4, 2)) / temperature
    assert_close(probe(rx.one_hot, x, None)[1], expected, 1e-4)
    assert np.all(
        jax.grad(lambda x: rx.one_hot(x, method="sparsemax", temperature="auto")[:, 0].sum())(x)
    )


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("live", [2, 3, 6])
def test_padding_by_a_large_number_is_as_good_as_a_mask(name, live):
    where = ALL & (np.arange(7) < live)
    result, gradient = probe(MAIN[name], SCORES, where)
    for fill in -1e9, -1e30, LOWEST, -np.inf:
        found, d_found = probe(MAIN[name], np.where(where, SCORES, np.float32(fill)), ALL)
        if name == "rank":
            assert_close(found[:, :live], result[:, :live] + 7 - live, 0.04)
            assert np.isfinite(d_found).all() and np.abs(d_found).max() > 0.01
        else:
            assert_close((found, d_found), (result, gradient), 1e-4)


@pytest.mark.parametrize("name", MAIN)
def test_masked_scores_take_no_part(name):
    where = ALL & (np.arange(7) < 4)
    result, gradient = probe(MAIN[name], np.where(where, SCORES, np.nan), where)
    short, pullback = jax.vjp(lambda x: MAIN[name](x, temperature="auto"), SCORES[:, :4])
    assert_close(result[:, :4], short)
    assert_close(gradient[:, :4], *pullback(oracles.normal(2, *result.shape)[:, :4]))
    assert not gradient[:, 4:].any()


@pytest.mark.parametrize("name", MAIN)
def test_equal_scores_and_single_classes_get_a_temperature_of_one(name):
    x = np.float32([[5] * 7, [0] * 4 + [-1e9] * 3, [3] * 7, [1] * 7])
    where = np.arange(7) < np.array([7, 7, 1, 0])[:, None]

    def at_one(x, where, temperature):
        return (
            MAIN[name](x, where=where) if name != "rank" else rx.rank(x, where=where, temperature=1)
        )

    assert_close(probe(MAIN[name], x, where), probe(at_one, x, where))


@pytest.mark.parametrize("name", MAIN)
def test_extreme_rows_stay_finite_and_nan_stays_in_its_row(name):
    rows = [
        [LOWEST, -LOWEST, 0, 1],
        [1e-38, 2e-38, 0, 0],
        [np.inf, np.inf, 0, 1],
        [1, np.nan, 0, 2],
    ]
    result, gradient = probe(MAIN[name], np.pad(np.float32(rows), [(0, 0), (0, 3)]), ALL)
    assert np.isfinite(result[:3]).all() and np.isfinite(gradient[:3]).all()
    assert np.isnan(result[3]).all()


@pytest.mark.parametrize("name", MAIN)
def test_a_chance_tie_does_not_shrink_the_temperature(name):
    gaps = np.float32([1e-2, 1e-4, 1e-6, 1e-7])[:, None]
    x = np.float32([1, 1, 0, 0, 0, 0, 0]) + gaps * np.float32([1, 0, 0, 0, 0, 0, 0])
    # A rank spans all seven places, and a weight only 0 to 1.
    assert np.abs(probe(MAIN[name], x, ALL)[1]).max() < (100 if name == "rank" else 1)


@pytest.mark.parametrize("method", ["gumbel_softmax", "reinmax"])
def test_samples_still_follow_the_softmax_of_the_logits(method):
    logits = np.tile(np.log(np.float32([0.5, 0.3, 0.2])), (20_000, 1))
    samples = rx.one_hot(logits, method=method, temperature="auto", key=KEY)
    assert_follows(samples.sum(axis=0), [0.5, 0.3, 0.2])


def test_a_sample_and_its_density_share_a_temperature_of_at_least_one():
    logits = np.float32([0.01, 0.1, 10, 100])[:, None] * SCORES
    temperature = np.float32(np.maximum(for_choice(logits), 1))
    sample = rx.log_gumbel_softmax(KEY, logits, temperature="auto")
    assert_close(sample, rx.log_gumbel_softmax(KEY, logits, temperature=temperature))
    density = rx.gumbel_softmax_log_prob(sample, logits, temperature="auto")
    assert_close(density, rx.gumbel_softmax_log_prob(sample, logits, temperature=temperature), 1e-4)


def test_other_axes_integers_and_half_precision():
    x = np.int32(10 * SCORES)
    expected = oracles.softmax(x / for_choice(np.float64(x)))
    assert_close(rx.softmax(x.T + 2**30, 0, temperature="auto").T, expected)
    assert_close(rx.softmax(x.astype(jnp.bfloat16), temperature="auto"), expected, 2**-8)


@pytest.mark.parametrize("hard", [False, True])
def test_lookup_fits_each_query_by_default_at_any_scale(hard):
    where = np.arange(7) != 2

    def dense(queries, keys):
        scores = -jnp.square(queries[:, None] - keys).sum(axis=-1)
        return rx.gather(keys, scores, batch_dims=0, temperature="auto", hard=hard, where=where)

    def streamed(queries, keys):
        return rx.lookup(queries, keys, score="l2", hard=hard, where=where, chunk_size=3)

    @jax.jit(static_argnums=0)
    def run(function, scale):
        result, pullback = jax.vjp(function, scale * SCORES[:, :3], scale * TABLE)
        return result / scale, pullback(SCORES[:, 3:6])

    for scale in 0.01, 1.0, 100.0:
        assert_close(run(streamed, scale), run(dense, 1.0), 1e-4)


def test_a_choice_is_fitted_without_a_sort():
    gradient = jax.grad(lambda x: rx.softmax(x, temperature="auto")[0, 0])
    assert "sort" not in compiled_ops(gradient, SCORES)


def test_default_orders_of_a_thousand_items_keep_their_ends():
    for seed, scale in itertools.product(range(5), [1e-3, 1, 1e3]):
        x = oracles.normal(seed, 1000)
        ends = np.asarray(rx.sort(scale * x))[[0, -1]] / scale
        assert np.abs(ends - [x.min(), x.max()]).max() < 0.6
        vectors = oracles.normal(seed, 1001, 32)
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        assert rx.rank(vectors[1:] @ vectors[0], descending=True).min() < 3


def test_heavy_tails_outliers_and_mild_padding_do_not_blur_the_rest_of_an_order():
    x, slots = oracles.normal(0, 1000), np.arange(1000)
    rows = np.float32(
        [
            x / oracles.normal(1, 1000),
            np.where(slots < 10, 1e5 * x, x),
            np.where(slots < 600, -1e4, 5 * x),
            np.where(slots < 600, 5 * x - 1e4, 5 * x),
            np.select([slots < 150, slots < 300], [-1e4, -1e9], x),
        ]
    )
    ranks, exact = rx.rank(rows), rows.argsort().argsort()
    assert np.abs(ranks - exact)[:, 600:].max() < 50
    temperature = np.float32(for_order(np.float64(rows[:3])))
    assert_close(ranks[:3], rx.rank(rows[:3], temperature=temperature))


def test_a_soft_order_with_an_outlier_has_its_true_derivative(float64):
    x, direction = np.float64(SCORES), np.float64(oracles.normal(3, 4, 7))
    x[:, 0] = 300
    run = jax.jit(jax.value_and_grad(lambda x: jnp.sin(rx.rank(x)).sum()))
    slope = (run(x + 1e-6 * direction)[0] - run(x - 1e-6 * direction)[0]) / 2e-6
    assert_close(np.vdot(run(x)[1], direction), slope, 1e-6)


@pytest.mark.parametrize("distance", [200, 1e4, 1e9])
def test_a_remote_key_is_as_good_as_a_masked_one(distance):
    queries, keys = oracles.normal(0, 50, 8), oracles.normal(1, 16, 8)
    scores = -np.square(np.float64(queries)[:, None] - keys[1:]).sum(axis=-1)
    keys[0] = distance
    expected = oracles.softmax(scores / for_choice(scores)) @ keys[1:]
    assert_close(rx.lookup(queries, keys, score="l2", hard=False), expected, 1e-4)


@pytest.mark.parametrize("hard", [False, True])
def test_stray_keys_leave_the_gradient_of_the_rest(hard):
    queries, cotangent = oracles.normal(0, 2, 200, 8)

    @jax.jit
    def run(keys, where):
        read = functools.partial(rx.lookup, keys=keys, score="l2", hard=hard, where=where)
        result, pullback = jax.vjp(read, queries)
        return result, pullback(cotangent)[0]

    for count, *factors in (16, 10), (16, 30), (16, 10, 30), (6, 20):
        keys = oracles.normal(1, count, 8)
        keys[: len(factors)] *= np.float32(factors)[:, None]
        masked = run(keys, np.arange(count) >= len(factors))
        for found, expected in zip(run(keys, np.ones(count, bool)), masked, strict=True):
            errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
            assert np.quantile(errors, 0.9) < 0.25


def test_a_stray_score_fades_out_with_no_jump_and_with_its_true_derivative(float64):
    x = np.tile(np.float64(oracles.normal(0, 16)), (2000, 1))
    x[:, 0] = -np.geomspace(3, 1e5, 2000)
    direction = np.float64(oracles.normal(3, *x.shape))

    @jax.jit
    def run(x):
        weights, pullback = jax.vjp(lambda x: rx.softmax(x, temperature="auto"), x)
        return weights, pullback(direction)[0]

    weights, gradient = run(x)
    is_not_padding = x[:, 0] > -1e3
    assert_close(weights[is_not_padding], oracles.softmax(x / for_choice(x))[is_not_padding], 1e-9)
    assert np.abs(np.diff(weights, axis=0)).max() < 0.005
    up, down = run(x + 1e-6 * direction), run(x - 1e-6 * direction)
    slopes = ((up[0] - down[0]) * direction).sum(axis=-1) / 2e-6
    assert_close((gradient * direction).sum(axis=-1), slopes, 1e-5)
    curvature = jax.jit(lambda x: jax.jvp(run, (x,), (direction,))[1][1])(x)
    assert_close(curvature, (up[1] - down[1]) / 2e-6, 1e-4)


def test_ties_with_the_best_do_not_make_a_stray_of_the_rest():
    x = np.float32([[1] * 6 + [0], [1] * 3 + [1 - 1e-7] * 3 + [0]])
    expected = oracles.softmax(np.float64(x) / ((1 / 4 + 1 / 6) / 6))
    assert_close(rx.softmax(x, temperature="auto"), expected, 1e-4)


@pytest.mark.parametrize("name", ["softmax", "argmax", "rank", "sort_by", "matrix"])
def test_a_soft_pair_holds_its_temperature_fixed_and_a_longer_row_does_not(name):
    function, rule = FUNCTIONS[name]
    if name == "matrix":
        function = rx.permutation_matrix
    where = np.arange(7) < np.array([2, 2, 2, 3])[:, None]
    fitted = [rule(np.float64(row[keep])[None])[0] for row, keep in zip(SCORES, where, strict=True)]

    def held(x, where, temperature):
        return function(x, where=where, temperature=np.float32(fitted))

    found, expected = probe(function, SCORES, where), probe(held, SCORES, where)
    assert_close((found[0], found[1][:3]), (expected[0], expected[1][:3]), 1e-4)
    assert np.all(found[1][:3, :2])
    # The true derivative ignores a change of scale.
    assert abs(found[1][3] @ SCORES[3]) < 1e-4 < abs(expected[1][3] @ SCORES[3])


def test_the_sorted_values_of_a_pair_never_fall_when_an_entry_rises():
    for function in rx.sort, lambda x: rx.quantile(x, 0.0, hard=False):
        assert np.all(jax.jit(jax.jacrev(function))(np.float32([1, 3])) > 0)


@pytest.mark.parametrize(
    "first",
    [
        lambda x: rx.gate(x, temperature="auto", hard=False),
        lambda x: rx.match(x * jnp.eye(2), temperature="auto", hard=False)[0, 0],
        lambda x: rx.lookup(x[None], jnp.array([[2.0], [-1.0]]), score="l2", hard=False)[0],
    ],
    ids=["gate", "match", "lookup"],
)
def test_any_soft_choice_between_two_has_a_direction(first):
    assert jax.jit(jax.grad(first))(jnp.float32(1)) > 0.01


def test_relax_gives_each_step_the_default_of_its_function():
    def plain(x):
        table = jnp.asarray(TABLE)
        return table[jnp.argsort(x), 0] @ table[:, 1] + table[jnp.argmax(x), 2]

    def explicit(x, **o):
        ordered = rx.sort_by(TABLE[:, 0], x, hard=True, **o)
        return ordered @ TABLE[:, 1] + rx.gather(TABLE[:, 2], x, **o)

    for options in {}, {"temperature": "auto"}:
        gradient = jax.grad(rx.relax(plain, ops="all", **options))(SCORES[0])
        assert_close(gradient, jax.grad(explicit)(SCORES[0], **options))


def test_any_other_string_is_refused():
    with pytest.raises(ValueError, match="positive number or 'auto', got 'fit'"):
        rx.one_hot(SCORES, temperature="fit")


@pytest.mark.parametrize("loss", [rx.sparsemax_loss, rx.entmax_loss])
def test_the_losses_have_no_temperature(loss):
    with pytest.raises(TypeError, match="'temperature'"):
        loss(SCORES[0], 0, temperature="auto")


def test_compare_methods_refuses_it_by_name():
    with pytest.raises(TypeError, match=r"temperatures must be a real number.*'auto'"):
        rx.compare_methods(jnp.sum, SCORES[0], key=KEY, temperatures=(1, "auto"))
    with pytest.raises(TypeError, match=r"temperatures must be a real number.*'auto'"):
        rx.compare_methods(jnp.sum, SCORES[0], key=KEY, temperatures="auto")

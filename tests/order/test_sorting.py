"""`rank`, `sort`, `sort_by`, `permutation_matrix` and `quantile`, against dense formulas."""

import functools
import itertools

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, temporary_bytes
from compiling import skip_if_miscompiled
from contract_cases import LOGITS, METHODS, SOME_MASKED, SORTS, VALUES, over
from jax import lax

import jax_relax as rx
from jax_relax._order import matrix_rows

KEY, HUGE = jax.random.key(0), np.finfo(np.float32).max
WEIGHTS = {"softmax": jax.nn.softmax, "sparsemax": lambda z: rx.sparsemax(z, forward_mode=True)}


def dense(scores, temperature, *, descending=False, hard=False, method="softmax"):
    """The matrix and the ranks of one row, with each sign taken from the stable order."""
    scores = -scores if descending else scores
    order, slots = jnp.argsort(scores), jnp.arange(len(scores))
    ranks = jnp.argsort(order)
    signs = jnp.sign(ranks[None] - slots[:, None]).astype(scores.dtype)
    logits = signs * (scores[order][:, None] - scores[None]) / temperature
    matrix = WEIGHTS[method](logits)
    soft_ranks = (slots.astype(scores.dtype) + (signs * jnp.exp(logits)).sum(axis=1) / 2)[ranks]
    if not hard:
        return matrix, soft_ranks
    exact = jax.nn.one_hot(order, len(scores), dtype=scores.dtype), ranks.astype(scores.dtype)
    return [
        h + (p - lax.stop_gradient(p)) for h, p in zip(exact, (matrix, soft_ranks), strict=True)
    ]


def rank_and_sort_by_formula(x, temperature, slots):
    """Some entries of one long row, in float64: the slots' items, their ranks, and the sort."""
    x, items = np.float64(x), np.argsort(x, kind="stable")[slots]
    z = (x[items, None] - x) / temperature
    kernel = np.exp(-np.abs(z))
    ranks = np.where(z > 0, 1 - kernel / 2, kernel / 2).sum(axis=1) - 0.5
    return items, ranks, kernel @ x / kernel.sum(axis=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rank", {}),
        ("rank", {"hard": True, "descending": True}),
        ("sort", {"descending": True}),
        ("sort", {"hard": True}),
        ("sort_by", {"hard": True, "descending": True}),
        ("sort_by", {"method": "sparsemax"}),
        ("permutation_matrix", {"hard": True}),
        ("quantile", {"hard": False}),
    ],
    ids=str,
)
def test_value_gradient_and_hessian_with_ties(name, options, float64):
    scores, values = (
        np.round(np.float64(oracles.normal(0, 37)), 1),
        np.float64(oracles.normal(1, 37, 2)),
    )

    def ours(scores, values, temperature):
        args = {"sort_by": (values, scores), "quantile": (scores, 0.3)}.get(name, (scores,))
        return getattr(rx, name)(*args, temperature=temperature, **options)

    def theirs(scores, values, temperature):
        matrix, ranks = dense(scores, temperature, **options)
        ordered = matrix @ scores
        if options.get("hard"):
            soft = lax.stop_gradient(dense(scores, temperature)[0]) @ scores
            ordered = lax.stop_gradient(ordered - soft) + soft
        return {
            "rank": ranks,
            "sort": ordered,
            "sort_by": matrix @ values,
            "permutation_matrix": matrix,
            "quantile": 0.2 * ordered[10] + 0.8 * ordered[11],
        }[name]

    def derivatives(function):
        def loss(*args):
            result = function(*args)
            return jnp.sin(
                result + np.float64(oracles.normal(2, result.size)).reshape(result.shape)
            ).sum()

        point, direction = (scores, values, 0.37), (values[:, 0], values[::-1], 0.5)
        return jax.jit(lambda p: jax.jvp(jax.value_and_grad(loss, (0, 1, 2)), p, direction))(point)

    assert_close(derivatives(ours), derivatives(theirs), 1e-9)


@pytest.mark.optimised
def test_long_rows_are_accurate(form):
    skip_if_miscompiled()
    length = 40_000
    noise, slots = oracles.normal(0, length), np.linspace(0, length - 1, 60).astype(int)
    rows = np.float32([noise, 1e4 * noise, 1e3 + noise, np.arange(length) / 1e4, np.exp(3 * noise)])
    both = jax.jit(lambda x, t: (rx.rank(x, temperature=t), rx.sort(x, temperature=t)))
    for temperature in 1e-3, 1.0, 30.0:
        for x, ranks, ordered in zip(rows, *jax.device_get(both(rows, temperature)), strict=True):
            items, *expected = rank_and_sort_by_formula(x, temperature, slots)
            assert_close([ranks[items], ordered[slots]], expected, 2e-5)


@pytest.mark.optimised
@pytest.mark.parametrize("function", [rx.rank, rx.sort])
def test_float32_gradients_of_long_offset_and_tied_rows(function):
    noise, cotangent = oracles.normal(0, 2, 20_000)
    rows = np.float32([noise, 1e4 + noise, 1e3 * np.round(noise)])

    @jax.jit
    def gradient(x):
        return jax.grad(lambda x: (function(x, temperature=0.1) @ cotangent.astype(x.dtype)).sum())(
            x
        )

    narrow = np.asarray(gradient(rows))
    with jax.enable_x64():
        wide = np.asarray(gradient(np.float64(rows)))
    assert np.all(np.abs(narrow - wide).max(axis=1) <= 1e-4 * np.abs(wide).max(axis=1))


@pytest.mark.parametrize(
    ("name", "method"),
    [("sort", "gumbel_softmax"), ("sort", "sparsemax"), ("sort_by", "softmax")],
)
def test_float32_gradients_in_clusters_far_from_each_other(name, method):
    x, cotangent = oracles.normal(0, 2, 10)
    x = np.float32(x + np.array([0, 1e9, -1e9, 1e5, 0, 1e9, 1e5, -1e9, 1e9, 1e5]))
    noise = np.float64(jax.random.gumbel(KEY, x.shape)) if method == "gumbel_softmax" else 0

    def ours(x):
        args = (x, x) if name == "sort_by" else (x,)
        options = {"method": method, "temperature": 1.0, "key": KEY, "descending": True}
        return getattr(rx, name)(*args, **options) @ cotangent

    def theirs(x):
        matrix, _ = dense(x + noise, 1.0, descending=True, method=method.removeprefix("gumbel_"))
        return matrix @ x @ np.float64(cotangent)

    with jax.enable_x64():
        expected = np.asarray(jax.jit(jax.grad(theirs))(np.float64(x)))
    assert_close(jax.jit(jax.grad(ours))(x), expected)


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("method", ["softmax", "entmax15"])
def test_hard_is_a_stable_sort_with_masked_items_last(method, descending):
    x = np.float32([np.inf, 0, -HUGE, np.nan, -0.0, 1, np.inf, -np.inf, 1, -9, HUGE])
    where = ~np.isin(np.arange(11), [3, 9])
    order = np.flatnonzero(where)[np.argsort((-x if descending else x)[where], kind="stable")]
    options = {"where": where, "hard": True, "descending": descending}
    ordered = rx.sort(x, method=method, **options)
    assert np.asarray(ordered).tobytes() == np.float32([*x[order], 0, 0]).tobytes()
    assert rx.sort_by(np.arange(1, 12), x, method=method, **options).tolist() == [*order + 1, 0, 0]
    matrix = rx.permutation_matrix(x, method=method, **options)
    assert_close(matrix, np.pad(np.eye(11)[order], [(0, 2), (0, 0)]), 0)
    assert np.asarray(rx.rank(x, **options))[[*order, 3, 9]].tolist() == [*range(9), 9, 9]


@pytest.mark.parametrize("method", ["softmax", "gumbel_softmax", "sparsemax"])
def test_soft_infinities_are_values_and_extremes_stay_finite(method):
    @jax.jit
    def run(x, temperature):
        result, pullback = jax.vjp(
            lambda x, t: rx.sort(x, temperature=t, method=method, key=KEY), x, temperature
        )
        return result, pullback(jnp.linspace(1, 2, 6))

    result, gradients = run(np.float32([np.inf, 2, -np.inf, 2, np.inf, 2]), 1.0)
    assert_close(result, [-np.inf, 2, 2, 2, np.inf, np.inf])
    assert checks.all_finite(gradients)
    rows = [HUGE, -HUGE, 0, HUGE, HUGE, 1], 1e6 + np.arange(6) / 4, np.zeros(6)
    for x, temperature in itertools.product(rows, [1e-8, 1.0, 1e8]):
        assert checks.all_finite(run(np.float32(x), temperature))


def test_soft_ranks_of_infinities_offsets_and_extreme_temperatures():
    assert_close(rx.rank(np.float32([np.inf, HUGE, np.inf, -np.inf])), [2.5, 1, 2.5, 0])
    x = np.float32([0.5, 0, 0.25])
    for temperature, expected in (
        (1e-8, [2, 0, 1]),
        (1e8, [1, 1, 1]),
        (1, rx.rank(x, temperature=1)),
    ):
        assert_close(rx.rank(1e6 + x, temperature=temperature), np.float32(expected))


@over(SORTS)
def test_the_contracts_edge_cases(case):
    checks.extreme_logits_and_temperatures_stay_finite(case)
    checks.an_unmasked_nan_spoils_its_own_row_alone(case)
    checks.a_traced_invalid_temperature_gives_nan(case)
    where = SOME_MASKED & (np.arange(4) > 0)[:, None]
    result, gradients = expected = case.probe(LOGITS, where=where)
    assert not (result[0].any() or result[:, 6:].any() or gradients["logits"][~where].any())
    for junk in np.nan, np.inf, -HUGE:
        values = np.where(where[..., None], VALUES, junk)
        assert_close(case.probe(np.where(where, LOGITS, junk), values, where=where), expected, 0)
    if not case.method.needs_key:
        options = {"method": case.method, "hard": case.hard, "temperature": 1}
        short = case.function(LOGITS[1:2, where[1]], VALUES[1:2, where[1]], **options)
        assert_close(short[0], result[1, :6])


@pytest.mark.parametrize("hard", [False, True])
def test_an_unmasked_nan_makes_the_whole_row_nan(hard):
    x, where = np.float32([[1, np.nan, 0], [1, 2, np.nan]]), np.array([1, 1, 0])
    for function in rx.rank, rx.sort, rx.permutation_matrix, functools.partial(rx.median, axis=-1):
        spoiled, clean = np.asarray(function(x, where=where, hard=hard))
        assert np.isnan(spoiled).all() and np.isfinite(clean).all()


def test_a_tie_can_be_broken_the_right_way_and_crossed_smoothly():
    def error(scores):
        ordered = rx.sort_by(jnp.array([10.0, 0.0]), scores, temperature=1)
        return jnp.square(ordered - jnp.array([0.0, 10.0])).sum()

    gradient = jax.grad(error)(jnp.zeros(2))
    assert gradient[0] < 0 < gradient[1]
    assert_close(error(jnp.array([1e-7, 0])), error(jnp.array([-1e-7, 0])))


def test_half_precision_and_integer_ranks_are_exact():
    for scores in (
        oracles.normal(0, 5000).astype(jnp.bfloat16),
        np.int32([2**31 - 1, 1, 0, -(2**31)]),
    ):
        for sign in 1, -1:
            ranks = rx.rank(scores, hard=True, descending=sign < 0)
            expected = np.argsort(np.argsort(sign * np.float64(scores), kind="stable"))
            assert ranks.dtype == jnp.float32 and np.array_equal(ranks, expected)


@pytest.mark.parametrize("offset", [0, 1e8])
def test_gumbel_orders_are_plackett_luce_samples(offset):
    """An outlier and an offset must not swallow the noise."""
    logits = np.float32(offset + np.log([0.5, 0.3, 0.2]))
    scores, p = np.tile(np.float32([*logits, 1e30]), (20_000, 1)), oracles.softmax(logits)
    options = {"method": "gumbel_softmax", "key": KEY, "hard": True, "descending": True}
    orders = np.asarray(rx.sort_by(np.arange(4), scores, **options))
    assert np.all(orders[:, 0] == 3) and np.array_equal(
        np.argsort(rx.rank(scores, **options)), orders
    )
    expected = np.outer(p / (1 - p), p) * (1 - np.eye(3))
    assert_follows(np.bincount(orders[:, 1:3] @ [3, 1], minlength=9), expected.ravel())


@pytest.mark.parametrize("name", ["gumbel_softmax", "gumbel_sparsemax"])
def test_with_noise_the_matrix_is_that_of_the_noisy_scores_and_sort_is_its_product(name):
    method, noise = METHODS[name], jax.random.gumbel(KEY, LOGITS.shape)
    matrix = rx.permutation_matrix(LOGITS, method=method, key=KEY)
    assert_close(matrix, rx.permutation_matrix(LOGITS + noise, method=method.base, temperature=1))
    assert_close(
        rx.sort(LOGITS, method=method, key=KEY), (np.asarray(matrix) @ LOGITS[..., None])[..., 0]
    )


@pytest.mark.parametrize("method", ["softmax", "entmax15"])
def test_pytrees_shared_tables_and_batches_that_broadcast(method):
    values = {"half": VALUES.astype(jnp.bfloat16), "count": np.arange(8)[None], "wave": 1j * VALUES}
    scores = LOGITS[None, :3]
    result = rx.sort_by(values, scores, batch_dims=1, method=method)
    matrix = np.asarray(rx.permutation_matrix(scores[0], method=method))
    assert [str(result[name].dtype) for name in values] == ["bfloat16", "float32", "complex64"]
    assert_close(result["wave"].imag, matrix @ VALUES[:, None])
    assert_close(result["half"], matrix @ VALUES[:, None], 2**-7)
    assert_close(result["count"], (matrix @ np.arange(8))[None])


@pytest.mark.quick
def test_any_axis_with_masks_and_temperatures_that_broadcast():
    x, where, temperature = (
        oracles.normal(0, 5, 3),
        np.array([[1], [0], [1], [1], [1]]),
        [0.5, 1, 2],
    )
    for function in rx.rank, rx.sort:
        transposed = function(x.T, where=where.T, temperature=np.float32(temperature)[:, None])
        assert_close(function(x, 0, where=where, temperature=temperature), transposed.T)


@pytest.mark.parametrize("hard", [False, True])
def test_chunks_change_nothing(hard, monkeypatch):
    def both():
        def run(values, scores):
            return rx.sort_by(values, scores, method="sparsemax", hard=hard, where=SOME_MASKED)

        rx._order.sort._sort_by.clear_cache()
        result, pullback = jax.vjp(run, VALUES, LOGITS)
        return result, pullback(result)

    whole = both()
    monkeypatch.setattr(matrix_rows, "_WEIGHTS_AT_ONCE", 3 * LOGITS.size)
    assert_close(both(), whole)


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x: rx.rank(x, method="gumbel_softmax", key=KEY), 2**20),
        (lambda x: rx.quantile(x, np.linspace(0, 1, 999)), 2**20),
        (lambda x: rx.sort(x, method="sparsemax"), 2**15),
    ],
    ids=["rank", "quantile", "sparse sort"],
)
def test_memory_is_linear(function, length):
    step = jax.value_and_grad(lambda x: jnp.sin(function(x)).sum())
    assert temporary_bytes(step, jnp.zeros(length)) < 300 * 2**20


@pytest.mark.parametrize("method", ["softmax", "sparsemax"])
@pytest.mark.parametrize("axis", [0, (2, 0), None], ids=str)
def test_quantile_is_numpys_over_the_unmasked_entries(axis, method):
    x, where, q = oracles.normal(0, 6, 2, 3), oracles.normal(1, 6, 2, 3) > -0.7, [0, 0.31, 0.5, 1]
    padded = np.where(where, x, np.nan)
    result = rx.quantile(padded, q, axis, keepdims=axis == 0, where=where, method=method)
    assert_close(result, np.nanquantile(padded, q, axis, keepdims=axis == 0))


def test_quantile_edge_cases():
    x = np.float32([1, 2, np.inf])
    assert_close(rx.quantile(x, [0.25, 0.5, 0.75, 1]), [1.5, 2, np.inf, np.inf])
    assert rx.median(x, where=np.zeros(3, bool)) == 0 and rx.median(np.int8([3])) == 3
    assert np.isnan(jax.jit(rx.quantile)(x, 1.5))
    by_level = jax.vmap(jax.grad(rx.quantile, argnums=1), (None, 0))
    assert_close(by_level(np.float32([0, 1, 4]), np.float32([0, 0.7, 1])), [2, 6, 6])


def test_quantiles_take_the_whole_array_by_default():
    x = np.float32([[1, 2], [3, 8]])
    assert rx.median(x) == 2.5
    assert_close(
        rx.quantile(x, [0.1, 0.9], keepdims=True), np.quantile(x, [0.1, 0.9], keepdims=True)
    )


@pytest.mark.optimised
def test_a_quantile_never_falls_as_q_grows_and_equal_entries_give_that_number():
    rows = np.float32([np.full(10, 1.9), 1e3 + oracles.normal(0, 10) / 1e3, oracles.normal(1, 10)])
    found = np.asarray(rx.quantile(rows, np.linspace(0, 1, 20_001), axis=-1))
    assert np.all(found[:, 0] == rows[0, 0]) and np.all(np.diff(found, axis=0) >= 0)
    assert_close(found[[0, -1]], np.sort(rows)[:, [0, -1]].T, 0)


@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"method": "entmax15"}], ids=str)
def test_a_hard_sorted_value_has_its_row_of_the_soft_matrix_as_its_gradient(options):
    x = np.float32([3, 1, 2, 2.1, 100])
    matrix = np.asarray(rx.permutation_matrix(x, **options))
    assert matrix.min() >= 0 and np.count_nonzero(matrix) > 5
    assert_close(jax.jacrev(lambda x: rx.sort(x, hard=True, **options))(x), matrix)
    assert_close(jax.grad(lambda x: rx.median(x, **options))(x), matrix[2])
    assert_close(jax.grad(lambda x: rx.quantile(x, 0.3, **options))(x), [0.8, 0.2] @ matrix[1:3])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_wide_integers_keep_their_order_and_their_gaps(dtype):
    top = np.iinfo(dtype).max
    x = np.array([5, top, 3, top - 1, top // 4, top - 256], dtype)
    z = np.float64([[int(a) - int(b) for b in x] for a in x])
    kernel = np.exp(-np.abs(z))
    with jax.enable_x64(dtype == "int64"):
        ordered = rx.sort(x, hard=True, descending=True)
        assert ordered.dtype == dtype and ordered.tolist() == sorted(x.tolist(), reverse=True)
        ranks = rx.rank(x, temperature=1)
        assert ranks.dtype == jnp.float32
        assert_close(ranks, np.where(z > 0, 1 - kernel / 2, kernel / 2).sum(axis=1) - 0.5)
        assert_close(rx.rank(np.array([5, 2**29, 3], dtype)), np.float32([1, 2, 0]), 0.1)


def test_numpy_integers_that_jax_would_wrap_are_refused():
    assert rx.rank(np.int64([2**31 - 1, -(2**31)]), hard=True).tolist() == [1, 0]
    for call in rx.rank, rx.match, lambda x: rx.greater(0, x[0, 1]):
        with pytest.raises(ValueError, match="4294967296, which does not fit JAX's int32"):
            call(np.int64([[5, 2**32]]))


def test_the_soft_median_has_a_symmetric_gradient():
    gradient = np.asarray(jax.grad(lambda x: rx.median(x, hard=False))(jnp.arange(1.0, 6)))
    assert_close(gradient, gradient[::-1])
    assert_close(gradient.sum(), 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: rx.rank(x, method="entmax15"), "rank has no meaning for .*entmax15"),
        (lambda x: rx.rank(x, method=rx.Entmax(1.3)), r"rank has no meaning for Entmax\."),
        (lambda x: rx.sort(x, method="reinmax", hard=True, key=KEY), "ReinMax draws a single"),
        (lambda x: rx.quantile(x, 50), "q must be from 0 to 1"),
        (lambda x: rx.sort_by(np.zeros(4), x), "No batch_dims fits"),
        (lambda x: jax.eval_shape(rx.rank, jax.ShapeDtypeStruct((2**24 + 1,), "f4")), "at most 2"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros(3))


@pytest.mark.parametrize("keepdims", [False, True])
def test_the_quantiles_of_a_scalar_are_that_scalar(keepdims):
    x, q = np.float32(3), np.float32([0, 0.3])
    found = rx.quantile(x, q, keepdims=keepdims)
    np.testing.assert_array_equal(found, np.float32([3, 3]), strict=True)
    assert jax.grad(rx.median)(x) == 1


def test_no_step_makes_a_nan_between_noisy_infinities(gpu_form):
    scores = np.float32([np.inf, 0, -np.inf])
    with jax.disable_jit(), jax.debug_nans(True):
        ranks = rx.rank(scores, method="gumbel_softmax", temperature=1.0, key=KEY)
    assert_close(ranks, [2, 1, 0])

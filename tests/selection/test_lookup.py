import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, temporary_bytes
from oracles import normal

import jax_relax as rx

KEY = jax.random.key(0)
QUERIES, KEYS, VALUES = normal(0, 2, 5, 4), normal(1, 9, 4), normal(2, 9, 3)


def scores(queries, keys, score):
    queries = queries[..., None, :]
    return (queries * keys if score == "dot" else -((queries - keys) ** 2)).sum(axis=-1)


def with_gradients(f, *args):
    gradient = jax.grad(lambda args: jnp.sin(f(*args)).sum())
    return jax.jit(lambda args: (f(*args), gradient(args)))(args)


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize(("score", "method"), [("dot", "sparsemax"), ("l2", "softmax")])
def test_equals_gather_on_the_dense_scores(score, method, hard):
    where, temperature = normal(3, 2, 1, 9) > -0.5, np.linspace(1, 3, 5, dtype="f4")[:, None]
    options = {"method": method, "hard": hard, "where": where}

    def streamed(q, k, v, t):
        return rx.lookup(q, k, v, score=score, chunk_size=4, temperature=t, **options)

    def dense(q, k, v, t):
        return rx.gather(v, scores(q, k, score), temperature=t, **options)

    args = QUERIES, KEYS, VALUES, temperature
    assert_close(with_gradients(streamed, *args), with_gradients(dense, *args), 1e-4)


@pytest.mark.parametrize("hard", [True, False])
def test_the_keys_are_the_default_values_at_second_order_too(hard, full_precision):
    def curvature(f):
        first = jax.grad(lambda k: jnp.sin(f(k)).sum())
        return with_gradients(first, KEYS)

    assert_close(
        curvature(lambda k: rx.lookup(QUERIES, k, score="l2", hard=hard)),
        curvature(lambda k: rx.gather(k, scores(QUERIES, k, "l2"), temperature="auto", hard=hard)),
    )


def test_alpha_per_query():
    method = rx.Entmax(np.float32([1.2, 1.8])[:, None, None])
    dense = rx.gather(KEYS, scores(QUERIES, KEYS, "dot"), method=method, hard=False)
    assert_close(rx.lookup(QUERIES, KEYS, method=method, hard=False), dense)


@pytest.mark.parametrize("hard", [True, False])
def test_masked_keys_and_queries_may_hold_nan(hard):
    live_keys, live_queries = np.arange(9) % 3 > 0, np.arange(5) > 0
    where = live_queries[:, None] & live_keys

    @jax.jit
    def run(junk):
        padded = (
            jnp.where(keep[:, None], x, junk)
            for keep, x in [(live_queries, QUERIES[0]), (live_keys, KEYS), (live_keys, VALUES)]
        )
        return with_gradients(lambda *a: rx.lookup(*a, score="l2", where=where, hard=hard), *padded)

    for junk in np.nan, np.inf, 1e30:
        assert_close(run(junk), run(0.0))


def test_a_nan_query_spoils_its_own_row_alone():
    queries = QUERIES[0].copy()
    queries[2, 0] = np.nan
    floats, ids = rx.lookup(queries, KEYS, (VALUES, np.arange(1, 10)))
    assert_close(np.isnan(floats).all(axis=-1), np.arange(5) == 2, 0)
    assert_close(ids == 0, np.arange(5) == 2, 0)


@pytest.mark.quick
def test_l2_is_accurate_at_a_shared_offset_and_beside_a_stray_key():
    queries, keys = QUERIES + 1e4, np.vstack([KEYS + 1e4, np.full((1, 4), -1e7, "f4")])
    expected = oracles.softmax(scores(np.float64(queries), np.float64(keys), "l2"))
    weights = rx.lookup(queries, keys, np.eye(10), score="l2", temperature=1, hard=False)
    assert_close(weights, expected)


@pytest.mark.parametrize("method", ["gumbel_softmax", "reinmax"])
def test_samples_follow_the_scores_whatever_the_chunk_size(method):
    queries = np.tile(QUERIES[0, 0], (5000, 1))
    default, chunked = (
        rx.lookup(queries, KEYS, np.arange(9), method=method, key=KEY, chunk_size=size)
        for size in (None, 77)
    )
    assert_close(default, chunked, 0)
    assert_follows(np.bincount(default, minlength=9), oracles.softmax(KEYS @ QUERIES[0, 0]))


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("score", ["dot", "l2"])
def test_the_gradient_of_an_8_gib_score_matrix_needs_256_mib(score, hard):
    table = jax.ShapeDtypeStruct((262_144, 64), jnp.float32)
    inputs = jax.ShapeDtypeStruct((8192, 64), jnp.float32), table, table
    gradient = jax.grad(lambda args: jnp.sin(rx.lookup(*args, score=score, hard=hard)).sum())
    assert temporary_bytes(gradient, inputs) <= 256 * 2**20


@pytest.mark.parametrize("hard", [True, False])
@pytest.mark.parametrize("score", ["dot", "l2"])
def test_padding_may_be_the_largest_float(score, hard):
    asks, answers = np.arange(5) < 3, np.arange(9) % 4 > 0

    def run(queries, keys):
        return rx.lookup(queries, keys, score=score, hard=hard, where=asks[:, None] & answers)

    expected = with_gradients(run, QUERIES[0], KEYS)
    assert not (expected[1][0][~asks].any() or expected[1][1][~answers].any())
    for junk in np.finfo("f4").max, np.finfo("f4").min:
        padded = np.where(asks[:, None], QUERIES[0], junk), np.where(answers[:, None], KEYS, junk)
        assert_close(with_gradients(run, *padded), expected)


@pytest.mark.parametrize("in_axes", [(0, None, None, None), (0, 0, 0, 0)])
def test_a_vmap_in_chunks_matches_a_loop(in_axes):
    def one(query, keys, where, key):
        options = {"score": "l2", "method": "gumbel_softmax", "chunk_size": 2}
        return rx.lookup(query, keys, where=where, key=key, **options)

    stacks = normal(4, 5, 9, 4), normal(3, 5, 9) > -1, jax.random.split(KEY, 5)
    keys, *others = (x if a == 0 else x[0] for x, a in zip(stacks, in_axes[1:], strict=True))

    def looped(queries, keys):
        args = list(zip((queries, keys, *others), in_axes, strict=True))
        return jnp.stack([one(*(x[n] if a == 0 else x for x, a in args)) for n in range(5)])

    def mapped(queries, keys):
        return jax.vmap(one, in_axes)(queries, keys, *others)

    assert_close(*(with_gradients(f, QUERIES[0], keys) for f in (mapped, looped)))


def test_a_gradient_for_each_mapped_query():
    gradient = jax.grad(lambda keys, query: jnp.sin(rx.lookup(query, keys)).sum())
    each = jax.vmap(gradient, (None, 0))(KEYS, QUERIES[0])
    assert_close(each.sum(axis=0), gradient(KEYS, QUERIES[0]))


def test_a_vmap_over_the_queries_needs_the_memory_of_the_plain_call():
    def memory(function):
        inputs = [jax.ShapeDtypeStruct((count, 64), jnp.float32) for count in (8192, 32_768)]
        return temporary_bytes(jax.grad(lambda args: jnp.sin(function(*args)).sum()), inputs)

    assert memory(jax.vmap(rx.lookup, (0, None))) <= 1.25 * memory(rx.lookup)


def test_a_vmap_of_the_gradient_needs_the_memory_of_the_plain_gradient():
    gradient = jax.grad(lambda queries, keys: jnp.sin(rx.lookup(2 * queries, keys)).sum())
    inputs = [jax.ShapeDtypeStruct((20_000, 64), jnp.float32)] * 2
    mapped = temporary_bytes(jax.vmap(gradient, (0, None)), *inputs)
    assert mapped <= 1.5 * temporary_bytes(gradient, *inputs) < 2**26


@pytest.mark.parametrize("order", ["vmap vmap grad", "vmap grad vmap", "grad vmap vmap"])
def test_nested_vmaps_are_taken_in_chunks_too(order):
    def nested(function):
        def summed(f):
            return lambda *args: jnp.sin(f(*args)).sum()

        for name in reversed(order.split()):
            function = (
                jax.vmap(function, (0, None)) if name == "vmap" else jax.grad(summed(function))
            )
        return jax.jit(function)

    inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(100, 200, 4), (20_000, 4)]]
    assert temporary_bytes(nested(rx.lookup), *inputs) < 2**27
    streamed = nested(lambda query, keys: rx.lookup(query, keys, hard=False, chunk_size=2))
    dense = nested(lambda query, keys: jax.nn.softmax(keys @ query) @ keys)
    assert_close(streamed(QUERIES, KEYS), dense(QUERIES, KEYS), 1e-4)


@pytest.mark.parametrize("hard", [True, False])
def test_a_vmap_of_the_gradient_matches_the_dense_one_and_has_derivatives_in_both_modes(hard):
    def streamed(query, keys):
        values = (VALUES, np.arange(9), VALUES) if hard else (VALUES, VALUES)
        return rx.lookup(query, keys, values, hard=hard, chunk_size=2)[0]

    def dense(query, keys):
        return rx.gather(VALUES, keys @ query, hard=hard)

    @jax.jit(static_argnums=0)
    def derivatives(function):
        gradient = jax.value_and_grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1))
        each = jax.vmap(gradient, (0, None))
        penalty = jax.grad(lambda keys: jnp.square(each(QUERIES[0], keys)[1][0]).sum())
        return jax.jvp(each, (QUERIES[0], KEYS), (QUERIES[1], KEYS)), penalty(KEYS)

    assert_close(derivatives(streamed), derivatives(dense), 1e-4)


@pytest.mark.parametrize("generator", ["rbg", "unsafe_rbg"])
def test_samples_do_not_depend_on_the_chunks_with_any_generator(generator):
    options = {"method": "gumbel_softmax", "key": jax.random.key(0, impl=generator)}
    first, second = (
        rx.lookup(np.zeros((40, 4)), KEYS, np.arange(9), chunk_size=n, **options) for n in (3, 16)
    )
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) > 5


@pytest.mark.parametrize(("score", "keys"), [("dot", "9, 4"), ("l2", "9, 4"), ("l2", "n, 4")])
def test_exports_with_a_symbolic_batch_or_table(score, keys):
    step = jax.jit(lambda *args: with_gradients(lambda q, k: rx.lookup(q, k, score=score), *args))
    types = jax.export.symbolic_args_specs((QUERIES, KEYS), ("b, t, 4", keys))
    assert_close(jax.export.export(step)(*types).call(QUERIES, KEYS), step(QUERIES, KEYS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"keys": KEYS[:, :3]}, r"keys \[N, D\], got shapes \(2, 5, 4\) and \(9, 3\)"),
        ({"keys": KEYS[None]}, "For a batch of tables, vmap"),
        ({"values": VALUES[:8]}, r"one row per key.*\(8, 3\).*\(9, 4\)"),
        ({"score": "cosine"}, "score must be 'dot' or 'l2', got 'cosine'"),
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"where": np.ones((5, 9), bool)}, r"where of shape \(5, 9\) is ambiguous"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        rx.lookup(**{"queries": QUERIES, "keys": KEYS} | changes)

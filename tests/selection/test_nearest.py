"""`lookup(score="l2")` against float64, on keys that no single origin suits."""

import fractions

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jax_relax as rx
import jax_relax.nnx

COUNT = 96
LAYOUTS = {
    "normal": lambda rng, noise: noise,
    "clustered": lambda rng, noise: noise + 1e4 * rng.integers(-2, 3, (COUNT, 1)),
    "geometric": lambda rng, noise: noise * 1.3 ** np.arange(COUNT)[:, None] / 1e5,
    "sorted": lambda rng, noise: np.cumsum(noise**4, axis=0),
    "duplicated": lambda rng, noise: (noise + 50 * (noise > 1))[rng.integers(0, 20, COUNT)],
    "outlier": lambda rng, noise: np.where(np.arange(COUNT)[:, None] % 50 == 0, 1e25, noise),
}

pytestmark = pytest.mark.optimised


def distances(queries, keys, dtype=np.float64):
    with np.errstate(over="ignore"):
        return ((dtype(queries)[:, None] - dtype(keys)) ** 2).sum(axis=-1)


@pytest.mark.parametrize("width", [1, 3, 40])
@pytest.mark.parametrize("masked", [False, True])
@given(
    layout=st.sampled_from(sorted(LAYOUTS)),
    seed=st.integers(0, 2**16),
    shuffle=st.booleans(),
    jitter=st.sampled_from([0, 1e-6, 1e-3, 1]),
)
def test_it_finds_the_nearest_key_wherever_direct_distances_do(
    width, masked, layout, seed, shuffle, jitter
):
    rng = np.random.default_rng(seed)
    keys = np.float32(LAYOUTS[layout](rng, rng.normal(size=(COUNT, width))))
    keys = rng.permutation(keys) if shuffle else keys
    pairs = keys.clip(max=1e15)[rng.integers(0, COUNT, (2, 50))]
    # On a key, near one, and near the midpoint of two.
    queries = np.concatenate([pairs[0], pairs.mean(axis=0)])
    queries = np.float32(queries * (1 + jitter * rng.normal(size=queries.shape)))
    where = rng.random((100, COUNT)) < 0.7 if masked else None
    exact, direct = (
        np.where(True if where is None else where, distances(queries, keys, dtype), np.inf)
        for dtype in (np.float64, np.float32)
    )
    # Float32 cannot tell distances a few roundings apart, and is right about them only by luck.
    is_same_key = (keys[exact.argmin(axis=-1), None] == keys).all(axis=-1)
    is_clear = np.where(is_same_key, np.inf, exact).min(axis=-1) > exact.min(axis=-1) * (1 + 1e-6)
    judged = is_clear & (exact.argmin(axis=-1) == direct.argmin(axis=-1))
    chosen = rx.lookup(queries, keys, np.arange(COUNT), score="l2", where=where, chunk_size=64)
    assert judged.sum() >= 10
    np.testing.assert_array_equal(chosen[judged], exact.argmin(axis=-1)[judged])


FAR = np.float32([[0], [1], [2], [10_000], [10_001]])


def test_a_second_cluster_far_from_the_first(form):
    assert rx.lookup([10_001.0], FAR, score="l2") == 10_001
    quantizer = rx.nnx.VectorQuantizer(5, 1, rngs=nnx.Rngs(0))
    quantizer.codebook[...] = FAR
    np.testing.assert_array_equal(quantizer(FAR).codes, np.arange(5))


def test_each_point_of_a_fine_grid_finds_itself():
    grid = jnp.linspace(0, 1, 8192)[:, None]
    np.testing.assert_array_equal(rx.lookup(grid, grid, score="l2"), grid)


def test_weights_gradients_and_samples_in_the_far_cluster():
    query = np.float32([[10_000.25]])
    weights = oracles.softmax(-distances(query, FAR))

    def soft(query):
        return rx.lookup(query, FAR, np.eye(5, dtype="f4"), score="l2", temperature=1, hard=False)

    assert_close(soft(query), weights)
    assert_close(jax.grad(lambda q: soft(q)[0, 4])(query), [[2 * weights[0, 3:].prod()]], 1e-3)
    options = {"score": "l2", "method": "gumbel_softmax", "key": jax.random.key(0)}
    samples = rx.lookup(np.repeat(query, 20_000, axis=0), FAR, np.arange(5), **options)
    assert_follows(np.bincount(samples, minlength=5), weights[0])


@pytest.mark.parametrize("temperature", [None, 1.0])
def test_the_nearest_row_is_found_where_squared_distances_overflow_or_vanish(temperature):
    queries, keys = oracles.normal(0, 20, 3), oracles.normal(1, 12, 3)
    mixed = np.float32([1, 1e30, 1e-25, 1e-25])[:, None]
    inputs = [(scale * queries, scale * keys) for scale in (1e-30, 1e-20, 1e19, 1e25, 1e38)]
    inputs += [(far * queries, keys) for far in (1e9, 1e30)]
    inputs += [(np.tile(mixed, (5, 1)) * queries, np.tile(mixed, (3, 1)) * keys)]
    where = np.arange(12) != 4

    @jax.jit
    def run(queries, keys):
        def total(*args):
            options = {"score": "l2", "where": where, "temperature": temperature}
            vectors, rows = rx.lookup(*args, (np.arange(12.0), np.arange(12)), **options)
            return vectors.sum(), rows

        return jax.grad(total, (0, 1), has_aux=True)(queries, keys)

    for pair in inputs:
        # In fractions, since float64 too would round a far query's distances to one number.
        asked, table = (np.vectorize(fractions.Fraction)(np.float64(x)) for x in pair)
        distances = np.square(asked[:, None] - table).sum(axis=-1)
        gradients, rows = run(*pair)
        found, least = distances[np.arange(20), rows], distances[:, where].min(axis=-1)
        if pair is inputs[-1]:
            assert np.all(found <= least * fractions.Fraction(1 + 1e-6))
        else:
            assert np.all(found == least)
        assert all(np.isfinite(gradient).all() for gradient in gradients)

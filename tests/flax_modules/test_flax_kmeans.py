"""`kmeans_init`, alone and in the quantisers."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checking import assert_close, cpu_mesh
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import normal
from sklearn.cluster import KMeans

import jax_relax as rx
from jax_relax._layers.quantizers import kmeans

KEY, SHAPE = jax.random.key(0), (8, 4)
# Eight clusters of 16 vectors. Most tests keep these shapes, and share one compilation.
LABELS = np.arange(128) % 8
INPUTS = 10 * normal(0, *SHAPE)[LABELS] + 0.1 * normal(1, 128, 4)


def fit(inputs, shape=SHAPE, key=KEY, **options):
    return np.asarray(rx.kmeans_init(inputs, **options)(key, shape))


def squared_distances(inputs, codebook):
    return np.square(np.float64(inputs)[:, None] - np.float64(codebook)).sum(axis=-1)


def error(inputs, codebook):
    return squared_distances(inputs, codebook).min(axis=-1).mean()


def cluster_means(inputs, labels=LABELS):
    return np.stack([np.float64(inputs)[labels == label].mean(axis=0) for label in range(8)])


def in_order(codebook):
    return np.float64(codebook)[np.argsort(np.float64(codebook)[:, 0])]


@pytest.mark.parametrize(
    ("scale", "offset"), [(1, 0), (1e-30, 0), (1e30, 0), (1e-3, 10), (100, -1e6)]
)
def test_it_finds_the_clusters_at_any_scale_and_offset(scale, offset):
    inputs = np.float32(scale * INPUTS + offset)
    found, expected = in_order(fit(inputs)), in_order(cluster_means(inputs))
    np.testing.assert_allclose(found, expected, rtol=2e-7, atol=1e-5 * scale)


def test_it_is_as_good_as_scikit_learn_on_data_without_clusters():
    inputs = normal(2, 128, 4)
    ours = [error(inputs, fit(inputs, key=jax.random.key(seed))) for seed in range(10)]
    theirs = [KMeans(8, random_state=seed).fit(inputs).inertia_ / 128 for seed in range(10)]
    assert np.mean(ours) < 1.03 * np.mean(theirs) and len(set(ours)) > 1


def test_without_iterations_the_codes_are_inputs():
    assert not squared_distances(fit(INPUTS, iterations=0), INPUTS).min(axis=-1).any()


@pytest.mark.parametrize("size", [1e4, 1e9, 3e38])
def test_an_outlier_takes_one_code_and_spares_the_rest(size):
    inputs, mask = INPUTS.copy(), (np.arange(128) < 16) & (np.arange(128) != 8)
    inputs[0] = size
    expected = in_order(cluster_means(inputs[mask], LABELS[mask]))
    # Among so many keys, some draw the outlier first.
    for key in jax.random.split(KEY, 40):
        np.testing.assert_allclose(in_order(fit(inputs, key=key, mask=mask)), expected, 1e-5, 1e-5)


def test_padding_and_vectors_that_are_not_finite_are_left_out():
    mask, inputs = np.arange(128) >= 40, INPUTS.copy()
    inputs[:20], inputs[20:40] = np.nan, 1e9
    expected = in_order(cluster_means(INPUTS[40:], LABELS[40:]))
    padded = jnp.array(inputs)
    with jax.debug_nans(True):
        assert_close(in_order(fit(padded, mask=mask)), expected)
    inputs[20:40, 1] = np.inf
    assert_close(in_order(fit(inputs)), expected)


@pytest.mark.parametrize("distinct", [1, 3, 8])
def test_few_distinct_inputs_each_get_a_code_and_no_two_codes_are_equal(distinct):
    inputs = INPUTS[LABELS % distinct]
    codebook = fit(inputs)
    assert error(inputs, codebook) == 0 and len(np.unique(codebook, axis=0)) == 8
    assert error(codebook, inputs) < 1


def test_an_empty_cluster_moves_to_the_worst_input():
    vectors, keep = np.float32([[0], [1], [5], [9]]), np.arange(4) < 3
    moved = jax.jit(kmeans._moved)(np.float32([[1], [100]]), vectors, keep, 1.0)
    assert_close(moved, np.float32([[2], [5]]))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_rounded_once(dtype, strict):
    inputs = (1000 * INPUTS).astype(dtype)
    codebook = rx.kmeans_init(inputs.reshape(2, 64, 4))(KEY, SHAPE, dtype)
    assert codebook.dtype == dtype
    np.testing.assert_array_equal(in_order(codebook), in_order(cluster_means(inputs).astype(dtype)))


def test_each_residual_stage_fits_what_the_earlier_ones_leave():
    fine = 0.2 * normal(3, *SHAPE)
    fine -= fine.mean(axis=0)
    coarse = 10 * normal(0, *SHAPE)
    inputs = coarse[LABELS] + fine[np.arange(128) // 16]
    layer = rx.nnx.ResidualQuantizer(
        2, *SHAPE, codebook_init=rx.kmeans_init(inputs), rngs=nnx.Rngs(0)
    )
    first, second = layer.current_codebook()
    assert_close((in_order(first), in_order(second)), (in_order(coarse), in_order(fine)), 1e-4)


@pytest.mark.parametrize("decay", [None, 0.9])
def test_a_quantiser_starts_from_it_and_pickles(api, decay):
    options = {"codebook_init": rx.kmeans_init(INPUTS), "decay": decay, "deterministic": True}
    if api == "nnx":
        layer = pickle.loads(
            pickle.dumps(rx.nnx.VectorQuantizer(*SHAPE, **options, rngs=nnx.Rngs(0)))
        )
        assert all(leaf.size <= 32 for leaf in jax.tree.leaves(layer))
        output = layer(INPUTS)
    else:
        layer = rx.linen.VectorQuantizer(*SHAPE, **options)
        assert_close(pickle.loads(pickle.dumps(layer.codebook_init))(KEY, SHAPE), fit(INPUTS))
        output = layer.apply(layer.init(KEY, INPUTS), INPUTS)
    assert_close(output.quantized, cluster_means(INPUTS)[LABELS])


def test_linen_can_start_from_the_batch_that_init_is_given():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            start = rx.kmeans_init(x, mask=mask)
            return rx.linen.VectorQuantizer(*SHAPE, codebook_init=start)(x, mask=mask).quantized

    keep = np.ones(128, bool)
    variables = jax.jit(Model().init)(KEY, INPUTS, keep)
    assert_close(Model().apply(variables, INPUTS, keep), cluster_means(INPUTS)[LABELS])
    # Linen traces the initialiser again in every call, on batches that could not start a codebook.
    assert not Model().apply(variables, INPUTS, ~keep).any()
    gradient = jax.grad(lambda x: Model().apply(variables, x, keep[: len(x)]).sum())
    assert jax.eval_shape(gradient, INPUTS[:0]).shape == (0, 4)


def test_a_sharded_batch():
    with jax.set_mesh(mesh := cpu_mesh(AxisType.Explicit)):
        codebook = fit(jax.device_put(INPUTS, NamedSharding(mesh, P("x"))))
    assert_close(in_order(codebook), in_order(cluster_means(INPUTS)))


@pytest.mark.optimised
def test_it_never_holds_all_the_distances():
    inputs = jax.ShapeDtypeStruct((1_000_000, 32), np.float32)
    program = jax.jit(lambda x: rx.kmeans_init(x)(KEY, (4096, 32))).lower(inputs).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8 * 4 * inputs.size


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        (INPUTS, {"mask": np.zeros(128, bool)}, ValueError, "at least one unmasked vector"),
        (INPUTS + np.nan, {}, ValueError, "at least one unmasked vector"),
        (INPUTS[:0], {}, ValueError, "at least one unmasked vector"),
        (INPUTS[:, :3], {}, ValueError, r"3 features, and cannot start .* \(8, 4\)"),
        (INPUTS, {"mask": np.ones(4, bool)}, ValueError, "one flag per vector"),
        (INPUTS, {"iterations": -1}, ValueError, "iterations must be at least 0"),
        (INPUTS, {"iterations": 2.5}, TypeError, "iterations must be a Python int"),
        (1.0, {}, ValueError, "inputs must be vectors"),
    ],
)
def test_bad_arguments(inputs, options, error, message):
    with pytest.raises(error, match=message):
        fit(inputs, **options)

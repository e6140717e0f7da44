"""Every example runs, and those with a promised result reach it."""

import runpy
import sys
from pathlib import Path

import average_sequences
import binary_vae
import categorical_vae
import epidemic
import jax
import jax.numpy as jnp
import keypoints
import large_codebook
import match_halves
import mixture_of_experts
import multi_device
import numpy as np
import pointer_decoder
import policy_gradient
import pruning
import pytest
import shortest_path
import sort_numbers
import span_sum
import sparse_attention
import ternary_network
from checking import assert_close

import jax_relax as rx

EXAMPLES = sorted(Path(pointer_decoder.__file__).parent.glob("*.py"))
# Two are not scripts. The third downloads a model, so test_hard_prompt.py gives it a tiny one.
NOT_RUN = ("common", "gpt2", "hard_prompt")


@pytest.mark.parametrize(
    "path", [p for p in EXAMPLES if p.stem not in NOT_RUN], ids=lambda p: p.stem
)
def test_runs_for_a_few_steps(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(path), "--steps", "2", "--plots", str(tmp_path)])
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and " nan" not in printed
    assert ("Saved" in printed) == any(tmp_path.glob("*.png"))


@pytest.mark.optimised
@pytest.mark.parametrize("seed", range(3))
def test_the_pointer_learns_only_through_a_relaxation(seed):
    accuracy = {m: pointer_decoder.run(m, seed)[-1][1] for m in pointer_decoder.METHODS}
    assert accuracy.pop("argmax") <= 0.65
    assert min(accuracy.values()) >= 0.94


@pytest.mark.optimised
@pytest.mark.parametrize(("method", "bound"), [("gumbel_softmax", 20.7), ("reinmax", 20.1)])
def test_the_vae(method, bound):
    assert categorical_vae.run(method)[-1][1] <= bound


@pytest.mark.optimised
def test_gates_and_rounding_train():
    assert binary_vae.run("reinmax")[-1][1] <= 19.9
    accuracy, units = pruning.run("hard concrete")[1:]
    assert accuracy >= 0.97 and units <= 32
    assert ternary_network.run("rx.quantize")[-1][1] >= 0.96


@pytest.mark.optimised
def test_plain_samples_train_under_expectation():
    assert binary_vae.run("expectation")[-1][1] <= 19.9
    assert policy_gradient.run("expectation")[-1][1] >= 0.95


def test_a_simulator_with_counts_recovers_its_rates():
    np.testing.assert_allclose(epidemic.run()[0], epidemic.TRUE_RATES, rtol=0.1)


@pytest.mark.optimised
def test_orders_matchings_and_paths_train():
    assert sort_numbers.run(rx.permutation_matrix)[-1][1] >= 0.45
    assert match_halves.run("rx.match")[-1][1] >= 0.9
    for method, least in ("imle", 0.4), ("blackbox", 0.5):
        (_, untrained), *_, (_, trained) = shortest_path.run(method, steps=200)
        assert untrained < 0.1 and trained > least


@pytest.mark.optimised
def test_spans_and_alignments_train_only_through_a_relaxation():
    assert span_sum.run("argmax", steps=200)[-1][1] <= 0.1
    assert span_sum.run("softmax", steps=200)[-1][1] >= 0.85
    assert average_sequences.run("best alignment")[1][-1][1] >= 0.5
    assert average_sequences.run("soft-DTW")[1][-1][1] <= 0.2


@pytest.mark.optimised
def test_restarts_use_the_codes_and_a_capacity_keeps_the_accuracy():
    error, counts = large_codebook.run("restart_unused")
    assert error <= 0.21 and len(counts) >= 0.95 * 256
    assert mixture_of_experts.run("capacity")[0][-1][1] >= 0.95


@pytest.mark.optimised
def test_convolutions_train_through_a_hard_argmax():
    (_, untrained), *_, (_, trained) = keypoints.run("hard")
    assert untrained > 4 and trained < 2.5


@pytest.mark.optimised
def test_the_transformer_learns_with_sparse_weights():
    curve, weights = sparse_attention.run("entmax15")
    assert curve[-1][1] > 0.99 and sparse_attention.share_of_zeros(weights) > 0.5


@pytest.mark.parametrize("name", ["gradient_with_pmap", "gradient_with_mesh"])
def test_data_parallel_gradients_average_shards_with_their_own_noise(name, full_precision):
    key, params = jax.random.key(0), pointer_decoder.init(jax.random.key(1))
    shard = [np.asarray(x[:8]) for x in pointer_decoder.load_sets(0)[0]]
    one_shard = jax.jit(jax.grad(lambda *args: pointer_decoder.loss(*args, "gumbel_softmax")))
    each = [one_shard(params, shard, jax.random.fold_in(key, device)) for device in range(4)]
    gradient = getattr(multi_device, name)(jax.devices("cpu"))
    actual = gradient(jax.device_get(params), [np.concatenate([x] * 4) for x in shard], key)
    assert_close(actual, jax.tree.map(lambda *parts: jnp.stack(parts).mean(axis=0), *each), 1e-6)

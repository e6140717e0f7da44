"""Point 6: hard samples follow softmax(logits)."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_follows
from contract_cases import METHODS

import jax_relax as rx

KEY = jax.random.key(0)
SAMPLERS = [name for name, m in METHODS.items() if m.needs_key and name != "perturbed"]

pytestmark = [pytest.mark.parametrize("name", SAMPLERS), pytest.mark.optimised]


def counts(name, logits, draws=20_000, **options):
    repeated = jnp.broadcast_to(logits, (draws, len(logits)))
    index = rx.argmax(repeated, method=METHODS[name], key=KEY, **options)
    return np.bincount(np.asarray(index, int), minlength=len(logits))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_samples_ignore_offset_and_temperature(name, dtype):
    logits = np.array([0, 1, -2, 2, -np.inf, 1])
    for offset, temperature in (0, 1.0), (-100, 1e-4), (100, 1e4):
        drawn = counts(name, (logits + offset).astype(dtype), temperature=temperature)
        assert_follows(drawn, oracles.softmax(logits))


def test_many_classes_with_a_mask(name):
    logits, where = oracles.normal(0, 77) / 2, np.arange(77) % 3 == 1
    assert_follows(
        counts(name, logits, where=where), oracles.softmax(np.where(where, logits, -np.inf))
    )


def test_a_huge_offset_does_not_swallow_the_noise(name):
    assert_follows(counts(name, np.float32([1e8, 1e8])), [0.5, 0.5])


def test_bfloat16_reaches_a_rare_class(name):
    assert abs(counts(name, jnp.bfloat16([0, -7]), draws=200_000)[1] - 182) < 3 * 14


def test_bfloat16_is_uniform_over_many_equal_logits(name):
    drawn = counts(name, jnp.zeros(1000, jnp.bfloat16), draws=4000)
    assert abs(drawn @ np.arange(1000) / 4000 - 499.5) < 4 * 289 / np.sqrt(4000)


def test_top_k_samples_without_replacement(name):
    p = np.float32([0.5, 0.3, 0.2])
    logits = jnp.broadcast_to(np.log(p), (20_000, 3))
    pairs = np.asarray(rx.gather_top_k(np.arange(3), logits, 2, method=METHODS[name], key=KEY))
    plackett_luce = np.outer(p / (1 - p), p) * (1 - np.eye(3))
    assert_follows(np.bincount(pairs @ [3, 1], minlength=9), plackett_luce.ravel())

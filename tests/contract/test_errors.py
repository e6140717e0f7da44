"""Point 7: bad input is refused at trace time, with its cause and its fix."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract_cases import COVERING, LOGITS, METHODS, SELECTIONS, VALUES, over

import jax_relax as rx

KEY = jax.random.key(0)
ONE_PER_FUNCTION = list({case.name: case for case in SELECTIONS}.values())


@over(ONE_PER_FUNCTION)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive and finite, got 0.*hard="),
        ({"temperature": np.float32([[1], [1], [-1], [1]])}, ValueError, "must be positive"),
        ({"temperature": np.nan}, ValueError, "temperature must be positive"),
        ({"temperature": None}, TypeError, "temperature must be a real number.*None"),
        ({"temperature": np.ones(8)}, ValueError, r"temperature of shape \(8,\).*\(4, 1\)"),
        ({"where": np.ones(8)}, TypeError, r"where must be.*float32.*mask != 0"),
        ({"where": -10_000 * np.eye(4, 8, dtype=int)}, ValueError, "where.*negative.*additive"),
        ({"where": np.ones(4, bool)}, ValueError, r"where of shape \(4,\).*\(4, 8\).*right"),
        ({"where": np.ones((2, 4, 8), bool)}, ValueError, "does not broadcast to logits"),
        ({"forward_mode": "yes"}, TypeError, "forward_mode must be a Python bool"),
    ],
)
def test_bad_options(case, options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda x: case(x, VALUES, **options), LOGITS)


@over(ONE_PER_FUNCTION)
def test_an_empty_class_axis(case):
    with pytest.raises(ValueError, match=r"shape \(4, 0\) have an empty class axis"):
        case(LOGITS[:, :0], VALUES[:, :0])


@pytest.mark.quick
@over([case for case in COVERING if case.method.needs_key and case.name != "rounding"])
def test_a_missing_key(case):
    with pytest.raises(ValueError, match=r"needs a key: pass key=jax.random.key"):
        case(LOGITS, VALUES, key=None)


@pytest.mark.quick
@pytest.mark.parametrize("name", [n for n, method in METHODS.items() if not method.has_soft_value])
def test_pairings_without_a_meaning_are_refused_by_name(name):
    method = METHODS[name]
    with pytest.raises(ValueError, match=f"{type(method).__name__} has no soft value"):
        rx.one_hot(LOGITS, method=method, key=KEY, hard=False)
    with pytest.raises(ValueError, match=f"{type(method).__name__} relaxes the choice of one"):
        rx.k_hot(LOGITS, 2, method=method, key=KEY)
    with pytest.raises(ValueError, match=f"Gumbel cannot wrap {type(method).__name__}"):
        rx.one_hot(LOGITS, method=rx.Gumbel(method), key=KEY)


class Undecorated(rx.Method):
    def weights(self, rows):
        return rows.scores


@dataclasses.dataclass(frozen=True)
class WrongShape(rx.Method):
    def weights(self, rows):
        return rows.scores.sum(axis=-1)


def sample(method, key=KEY):
    return rx.one_hot(LOGITS, method=method, key=key)


TOO_LONG = jax.ShapeDtypeStruct((2**24 + 1,), jnp.float32)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sample("gumbel"), ValueError, "Unknown method 'gumbel'.*'softmax'.*'perturbed'"),
        (lambda: sample(rx.Softmax), TypeError, r"Write Softmax\(\)"),
        (lambda: sample(jax.nn.softmax), TypeError, "method must be a Method or one of"),
        (lambda: sample(Undecorated()), TypeError, "Undecorated must be a dataclass.*frozen=True"),
        (lambda: sample(rx.Gumbel("softmax")), TypeError, "Gumbel wraps a method object"),
        (lambda: sample(rx.GumbelRao(0)), ValueError, "num_samples must be at least 1"),
        (lambda: sample(rx.Perturbed(2**31)), ValueError, "num_samples must be at most"),
        (lambda: sample(rx.GumbelRao(2**31)), ValueError, "num_samples must be at most"),
        (lambda: sample(rx.Perturbed(2.5)), TypeError, "num_samples must be a Python int"),
        (lambda: sample(rx.Perturbed(noise="cauchy")), ValueError, "'normal' or 'gumbel'"),
        (lambda: sample("reinmax", 0), TypeError, "key must be a PRNG key.*got 0"),
        (lambda: sample("reinmax", jax.random.split(KEY)), ValueError, "single PRNG key.*vmap"),
        (lambda: rx.gumbel_softmax(LOGITS, KEY), TypeError, "key must be a PRNG key.*float32"),
        (
            lambda: rx.one_hot(LOGITS, method=WrongShape(), hard=False),
            ValueError,
            r"WrongShape.weights returned shape \(4,\)",
        ),
        (lambda: rx.entmax(LOGITS, alpha=0.5), ValueError, "alpha must be.*at least 1, got 0.5"),
        (lambda: rx.entmax(LOGITS, alpha=np.full(8, 2)), ValueError, r"alpha of shape \(8,\)"),
        (lambda: rx.softmax(LOGITS, axis=2), ValueError, r"axis=2 is out of range.*\(4, 8\)"),
        (lambda: rx.softmax(1.0), ValueError, r"out of range for logits of shape \(\)"),
        (lambda: rx.softmax(LOGITS, axis=(1, -1)), ValueError, "each only once"),
        (lambda: rx.argmax(LOGITS, axis=None), TypeError, "axis must be a Python int.*whole array"),
        (lambda: rx.entmax(LOGITS, 1.5), TypeError, "axis must be.*got 1.5.*by keyword"),
        (lambda: rx.softmax(LOGITS * 1j), TypeError, "logits must be real.*complex64"),
        (lambda: jax.eval_shape(rx.argmax, TOO_LONG), ValueError, "longer than 16777216"),
        (lambda: jax.jit(rx.one_hot)(LOGITS, hard=True), TypeError, "hard must be.*static"),
        (lambda: rx.one_hot(np.arange(3)), TypeError, "not indices.*int32.*jax.nn.one_hot"),
        (lambda: rx.k_hot(LOGITS > 0, 2), TypeError, "not indices.*bool.*astype"),
        (lambda: rx.gather(VALUES, np.arange(3)), TypeError, "not indices.*jax_relax.take"),
        (lambda: rx.gather_top_k(VALUES, np.arange(3), 1), TypeError, "jax_relax.take"),
        (lambda: rx.k_hot(LOGITS, 0), ValueError, "k must be at least 1, got k=0"),
        (lambda: rx.k_hot(LOGITS, 9), ValueError, "k=9 exceeds the 8 classes"),
        (lambda: rx.k_hot(LOGITS, 2.0), TypeError, "k must be a Python int, got 2.0"),
        (lambda: jax.jit(rx.gather_top_k)(VALUES, LOGITS, 2), TypeError, "k must be.*static"),
    ],
)
def test_other_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("hard", [True, False])
def test_a_traced_invalid_alpha_gives_nan_in_its_own_rows(hard):
    @jax.jit
    def weights(alpha):
        return rx.one_hot(LOGITS, method=rx.Gumbel(rx.Entmax(alpha)), key=KEY, hard=hard)

    result = weights(np.float32([[1.5], [0.99], [np.nan], [1]]))
    assert np.isnan(result[1:3]).all() and np.isfinite(result[::3]).all()

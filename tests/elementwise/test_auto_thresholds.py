"""`temperature="auto"` in gates and comparisons, against its formula in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows
from jax.test_util import check_grads
from scipy.special import expit

import jax_relax as rx

KEY = jax.random.key(0)
X, EDGES = oracles.normal(0, 3, 4), np.float32([-0.5, 0.25, 0.5, 2])
# `units` puts a threshold in the units of `x`.
STEPS = {
    "gate": lambda x, units, **o: rx.gate(x - units(0), **o),
    "sign": lambda x, units, **o: rx.sign(x - units(0), **o),
    "less": lambda x, units, **o: rx.less(x, units(0.5), **o),
    "digitize": lambda x, units, **o: rx.digitize(x, units(EDGES), **o),
}


def probe(name, x, units=np.float32, **options):
    result, pullback = jax.vjp(lambda x: STEPS[name](x, units, temperature="auto", **options), x)
    return result, pullback(oracles.normal(1, *np.shape(x)))[0]


@pytest.mark.parametrize("method", ["softmax", "sparsemax", rx.Entmax(1.25)], ids=str)
def test_a_hard_gate_is_that_at_the_mean_distance(method):
    def slopes(temperature):
        return jax.grad(lambda x: rx.gate(x, method=method, temperature=temperature).sum())(X)

    assert_close(slopes("auto"), slopes(1.25 * np.abs(X).mean()))


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("name", STEPS)
def test_units_masks_padding_and_nan_change_nothing_else(name, hard):
    value, gradient = probe(name, X, hard=hard)
    for scale in np.float32([1e-12, 1e12]):
        moved = probe(name, scale * (X + 3), lambda x, s=scale: s * np.float32(x + 3), hard=hard)
        assert_close((moved[0], scale * moved[1]), (value, gradient), 1e-4)

    keep = X < 0.6
    expected = [x[keep] for x in probe(name, np.where(keep, X, np.nan), where=keep, hard=hard)]
    for fill in np.float32([np.nan, -np.inf, -1e9, 1e9, np.finfo("f4").min]):
        assert_close([x[keep] for x in probe(name, np.where(keep, X, fill), hard=hard)], expected)


@pytest.mark.parametrize("name", STEPS)
def test_a_soft_gradient_is_the_true_derivative(name, float64):
    def soft(x, shift):
        options = {"temperature": "auto", "hard": False, "forward_mode": True}
        return STEPS[name](x, lambda a: shift * (1 + np.float64(a)), **options)

    check_grads(jax.jit(soft), (np.float64(X), 0.9), order=1, eps=1e-6)


@pytest.mark.parametrize("x", [0.0, 3e-5, -2e9, [7e3, 7e3], [0, 0, -1e9]], ids=str)
def test_single_and_equal_entries_have_a_gradient(x):
    x = np.float32(x)
    unit = 1.25 * abs(x.flat[0]) or 1
    slopes = jax.grad(lambda x: rx.gate(x, temperature="auto").sum())(x)
    assert_close(unit * slopes, expit(x / unit) * expit(-x / unit))
    assert np.isfinite(probe("gate", x, hard=False)).all()


@pytest.mark.parametrize("strays", [[-100], [1e3], [-1e3, 300, 1e3], [-1e9, -1e4]], ids=str)
def test_strays_fade_out_of_the_fit(strays):
    x = oracles.normal(2, 36)
    x[: len(strays)] = strays
    rest = x[len(strays) :]
    found = rx.gate(x, temperature="auto", hard=False)[len(strays) :]
    assert_close(found, expit(rest / (1.25 * np.abs(rest).mean())), 1e-3)


def test_a_stray_that_is_half_faded_has_the_true_derivative(float64):
    soft = jax.jit(lambda x: rx.gate(x, temperature="auto", hard=False))
    check_grads(soft, (np.append(np.float64(X), 9),), order=1, modes=["rev"], eps=1e-6)


def test_no_entries_or_no_edges():
    assert rx.gate(np.zeros((0, 2)), temperature="auto").shape == (0, 2)
    assert not rx.gate(X, temperature="auto", where=False, hard=False).any()
    assert not rx.digitize(X, np.zeros(0), temperature="auto").any()


def test_an_entry_that_ties_up_to_rounding_does_not_make_the_rest_padding():
    x = np.float32([1 + 2**-23, 3, -1])
    soft = rx.greater(x, 1.0, temperature="auto", hard=False)
    assert_close(soft, expit((x - 1) / (1.25 * 4 / 3)))


def test_digitize_follows_the_nearest_edge_or_the_narrowest_bin(monkeypatch):
    def soft(x, edges, temperature="auto"):
        return rx.digitize(x, np.float32(edges), temperature=temperature, hard=False)

    monkeypatch.setattr("jax_relax._elementwise.digitize._COMPARISONS_AT_ONCE", 5)
    x = np.float32([-3, 0.2, 1, 7, 40])
    for edges, fitted in [
        ([-100, 0, 1, 100], 1.25 * (3 + 0.2 + 0 + 6 + 39) / 5),
        ([np.inf, 0, -1e9], 1.25 * np.abs(x).mean()),
        (x, 0.4),
    ]:
        assert_close(soft(x, edges), soft(x, edges, fitted))
    assert_close(soft(1e12 * x, 1e12 * x), soft(x, x))
    large = np.int32([2**30, 2**30 + 4])
    assert_close(
        rx.digitize(large[0] + 1, large, temperature="auto", hard=False), expit([0.5, -1.5]).sum()
    )


def test_samples_keep_their_distribution():
    ones = rx.gate(np.full(20_000, 2.0), method="gumbel_softmax", temperature="auto", key=KEY).sum()
    assert_follows([ones, 20_000 - ones], expit([2, -2]))


def test_hard_concrete_refuses():
    with pytest.raises(ValueError, match="cannot be 'auto'"):
        rx.hard_concrete(KEY, X, temperature="auto")
    with pytest.raises(ValueError, match="cannot be 'auto'"):
        rx.hard_concrete_l0(X, temperature="auto")


@pytest.mark.parametrize("name", STEPS)
def test_a_traced_additive_mask_gives_nan(name):
    found = jax.jit(lambda mask: STEPS[name](X[0], np.float32, where=mask))
    assert np.isnan(found(jnp.array([0, 0, -10_000, -10_000]))[2:]).all()
    assert np.isfinite(found(jnp.array([0, 0, 1, 1]))).all()

"""`gate` against a two-class `one_hot`, float64 formulas and the contract's edge cases."""

import dataclasses

import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close, assert_follows, assert_relatively_close, compiled_text
from contract_cases import GATES, KEEP_ALL, LOGITS, METHODS, SOME_MASKED, over
from scipy.special import expit

import jax_relax as rx

KEY = jax.random.key(0)
SAMPLERS = [name for name, m in METHODS.items() if m.needs_key and name != "perturbed"]


def by_one_hot(logits, *, temperature=1.0, **options):
    pair = jnp.stack([jnp.zeros_like(logits), logits], axis=-1)
    return rx.one_hot(pair, temperature=jnp.asarray(temperature)[..., None], **options)[..., 1]


@over([case for case in GATES if not case.method.needs_key])
def test_is_one_hot_of_two_classes_to_second_order(case):
    logits = np.float32([-np.inf, -9, -1.9, -0.7, 0, 0.2, 0.9, 1.5, 30, np.inf])
    temperature = np.linspace(0.8, 1.3, 10, dtype="f4")

    @jax.jit
    def derivatives(*point):
        def of(function):
            def loss(x, t):
                return jnp.sin(function(x, method=case.method, temperature=t, hard=case.hard)).sum()

            return jax.jvp(jax.value_and_grad(loss, (0, 1)), point, (temperature, temperature))

        return of(rx.gate), of(by_one_hot)

    assert_close(*derivatives(logits, temperature), 1e-4)


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["gumbel_softmax", "gumbel_sparsemax", "categorical", "reinmax"])
def test_sampled_gradients_have_the_moments_of_one_hots(name):
    draws = 40_000
    logits = np.repeat(np.float32([[-1.5], [0.4]]), draws, axis=1)

    def moments(function):
        def loss(x, t):
            return jnp.square(function(x, method=METHODS[name], temperature=t, key=KEY) - 0.3).sum()

        found = np.float64(jax.jit(jax.grad(loss, (0, 1)))(logits, np.full_like(logits, 0.7)))
        found = np.stack([found, found**2])
        return found.mean(axis=-1), found.var(axis=-1) / draws

    (ours, our_variance), (theirs, variance) = moments(rx.gate), moments(by_one_hot)
    assert np.all(np.abs(ours - theirs) <= 4 * np.sqrt(our_variance + variance))


@pytest.mark.optimised
@pytest.mark.parametrize("name", SAMPLERS)
def test_samples_follow_the_sigmoid_in_bfloat16_at_any_temperature(name):
    logits = jnp.broadcast_to(jnp.bfloat16([-3, 0, 1.5]), (20_000, 3))
    samples = np.float64(rx.gate(logits, method=METHODS[name], temperature=1e-3, key=KEY))
    for ones, p in zip(samples.sum(axis=0), expit([-3, 0, 1.5]), strict=True):
        assert_follows([ones, len(samples) - ones], [p, 1 - p])


@pytest.mark.optimised
@pytest.mark.parametrize("name", ["gumbel_softmax", "reinmax"])
def test_rare_outcomes_have_their_frequency_and_impossible_ones_never_happen(name):
    @jax.jit
    def surprises(logit):
        samples = rx.gate(jnp.full(2**24, logit), method=name, key=KEY)
        return jnp.sum(samples != (logit > 0).astype(logit.dtype))

    expected = 2**24 * expit(-12)
    for side in -1, 1:
        assert abs(int(surprises(jnp.bfloat16(12 * side))) - expected) < 4 * np.sqrt(expected)
        assert surprises(jnp.bfloat16(20 * side)) == 0


@pytest.mark.parametrize("name", ["softmax", "entmax15", "gumbel_softmax"])
def test_cold_float16_is_float32_rounded_once(name):
    def soft(x):
        return rx.gate(x, method=name, temperature=1e-3, hard=False, key=KEY)

    def both(x):
        result, pullback = jax.vjp(soft, x)
        return result, *pullback(jnp.ones_like(result))

    x = jnp.float16([-6e4, -12, -1e-3, 0, 12, 6e4])
    assert [found.dtype for found in both(x)] == [jnp.float16] * 2
    assert_close(both(x), both(jnp.float32(x)), 2**-11)


@pytest.mark.quick
def test_a_confident_gate_keeps_its_weight_and_gradient():
    z = np.float32([-80, -20, 15, 20, 80])
    slope = expit(np.float64(z)) * expit(-np.float64(z))
    assert_relatively_close(jax.vmap(jax.grad(rx.gate))(z), slope, 1e-5)
    assert_relatively_close(rx.gate(z, hard=False), expit(np.float64(z)), 1e-5)
    near_the_edge = np.float32([[0, -1.999], [0, -1.5]])
    assert_relatively_close(
        rx.gate(near_the_edge[:, 1], method="entmax15", hard=False),
        oracles.entmax(np.float64(near_the_edge), 1.5)[:, 1],
        1e-4,
    )


@over(GATES)
def test_the_contracts_edge_cases(case):
    checks.extreme_logits_and_temperatures_stay_finite(case)
    checks.what_a_masked_slot_holds_changes_nothing(case)
    checks.a_fully_masked_row_gives_zeros_and_no_gradient(case)
    checks.a_traced_invalid_temperature_gives_nan(case)

    result, gradients = case.probe(np.where(SOME_MASKED, LOGITS, np.inf))
    assert np.all(result[~SOME_MASKED] == 1) and checks.all_finite(gradients)
    (result, gradients), clean = (
        case.probe(np.where(SOME_MASKED, LOGITS, np.nan)),
        case.probe(LOGITS),
    )
    assert np.isnan(result[~SOME_MASKED]).all()
    assert_close(result[SOME_MASKED], clean[0][SOME_MASKED], 0)
    assert_close(gradients["logits"][SOME_MASKED], clean[1]["logits"][SOME_MASKED], 0)
    if case.hard:
        assert np.array_equal(case.probe(1e5 * LOGITS, where=KEEP_ALL)[0], LOGITS > 0)


def test_a_masked_entry_ignores_an_infinite_cotangent():
    def total_log(x):
        return jnp.log(rx.gate(x, where=np.array([True, False]), hard=False)).sum()

    assert_close(jax.grad(total_log)(jnp.zeros(2)), [0.5, 0])


@pytest.mark.parametrize("name", ["entmax15", "gumbel_sparsemax", "categorical", "reinmax"])
def test_a_closed_form_has_no_class_axis(name):
    gradient = jax.grad(lambda x: jnp.sin(rx.gate(x, method=METHODS[name], key=KEY)).sum())
    text = compiled_text(gradient, jnp.zeros(77))
    assert "[77]" in text and not any(pair in text for pair in ("2,77]", "[77,2", "[154]"))


def test_a_subclass_keeps_its_own_hooks():
    @dataclasses.dataclass(frozen=True)
    class Contrary(rx.Softmax):
        def choose(self, rows):
            return jnp.argmin(rows.logits, axis=-1, keepdims=True)

    assert_close(rx.gate(np.float32([-1, 1]), method=Contrary()), [1, 0])


def test_a_methods_fields_may_differ_from_entry_to_entry():
    weights = rx.gate(np.float32([0.5, 0.5]), method=rx.Entmax(np.float32([1, 2])), hard=False)
    assert_close(weights, [expit(0.5), 0.75])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": np.ones(2)}, r"temperature of shape \(2,\) does not broadcast"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"where": np.ones(2, bool)}, r"where of shape \(2,\)"),
        ({"method": "reinmax"}, "needs a key"),
        ({"method": "reinmax", "key": KEY, "hard": False}, "no soft value"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        rx.gate(np.zeros((2, 3)), **options)

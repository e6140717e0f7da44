"""Point 8: ordinary inputs work."""

import chex
import contract_checks as checks
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from checking import assert_close
from contract_cases import COVERING, LOGITS, METHODS, NAMED_METHODS, SOME_MASKED, VALUES, over

import jax_relax as rx


@over([case for case in COVERING if case.method.needs_key and case.name != "lookup"])
def test_integer_masks_and_old_style_keys(case):
    old = case(LOGITS, VALUES, where=SOME_MASKED.astype(np.int8), key=jax.random.PRNGKey(3))
    assert_close(old, case(LOGITS, VALUES, where=SOME_MASKED, key=jax.random.key(3)), 0)


@pytest.mark.parametrize("function", [rx.one_hot, rx.sparsemax, rx.rank, rx.sort])
def test_a_traced_additive_mask_makes_its_rows_nan(function):
    where = np.int32([[1] * 8, [1] * 6 + [0] * 2, [0] * 6 + [-10_000] * 2, [-1] + [0] * 7])
    result = jax.jit(function)(LOGITS, where=where)
    assert_close(result[:2], function(LOGITS[:2], where=where[:2] > 0))
    assert np.isnan(result[2:]).all()


@over(COVERING)
def test_an_empty_batch_gives_an_empty_result(case):
    checks.an_empty_batch_gives_an_empty_result(case)


@over([case for case in COVERING if case.name in ("one_hot", "gather")])
def test_a_single_class_always_wins(case):
    checks.a_single_class_always_wins(case)


@pytest.mark.parametrize("axis", [0, -2, 3, (1, 2), (3, -4), [2]])
def test_any_class_axes_with_broadcast_masks_and_temperatures(axis):
    logits, axes = oracles.normal(0, 2, 3, 4, 5), tuple(np.atleast_1d(axis))
    where = np.arange(20).reshape(4, 5) % 3 > 0
    temperature = 0.5 + np.abs(logits).mean(axis=axes, keepdims=True)
    mass = np.exp(np.float64(logits) / temperature) * where
    expected = mass / np.maximum(mass.sum(axis=axes, keepdims=True), 1e-30)
    assert_close(rx.softmax(logits, axis, temperature=temperature, where=where), expected)


@pytest.mark.quick
def test_lists_and_float64_numpy_arrays():
    assert_close(rx.sparsemax([1.0, 0.5, 9.0], where=[True, True, False]), [0.75, 0.25, 0])
    assert_close(rx.sparsemax(np.array([2.0, 1.0]), temperature=np.int64(2)), [0.75, 0.25])


def test_a_deterministic_method_ignores_the_key():
    assert_close(rx.one_hot(LOGITS, key=jax.random.key(1)), rx.one_hot(LOGITS), 0)


def test_a_new_temperature_or_alpha_does_not_compile_again(caplog):
    logits = jnp.asarray(LOGITS)
    rx.entmax(logits, alpha=1.2, temperature=1.0)
    with jax.log_compiles():
        for alpha, temperature in (1.7, 2), (3, np.float32(0.3)), (np.float32(1.1), 1e-3):
            rx.entmax(logits, alpha=alpha, temperature=temperature)
    assert not caplog.records


def test_a_jitted_caller_traces_once_for_every_temperature_and_learned_method():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def weights(temperature, method):
        return rx.one_hot(LOGITS, method=method, temperature=temperature, hard=False)

    chex.clear_trace_counter()
    for temperature, alpha in (1.0, 1.2), (0.3, 1.7):
        assert_close(
            weights(temperature, rx.Entmax(alpha)), oracles.entmax(LOGITS / temperature, alpha)
        )


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_pytrees_of_any_kind_of_array_keep_their_structure_and_dtypes(self):
        table = {"rows": VALUES[0], "ids": (np.arange(8, dtype=np.int32),)}
        gather = self.variant(lambda table, logits: rx.gather(table, logits, batch_dims=0))
        expected = jax.tree.map(lambda leaf: leaf[LOGITS.argmax(-1)], table)
        chex.assert_trees_all_equal(gather(table, LOGITS), expected, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, v, **o: rx.sparsemax(x, 0, **o),
        lambda x, v, **o: rx.argmin(x, keepdims=True, **o),
        lambda x, v, **o: rx.gather({"a": v, "b": v}, x, **o),
        lambda x, v, **o: rx.k_hot(x, 2, method=rx.Entmax(1.2), **o),
        lambda x, v, **o: rx.gather_top_k(v, x, 2, **o),
        lambda x, v, where, **o: rx.lookup(x, x, **o),
        lambda x, v, where, temperature: rx.take(v, x, batch_dims=1),
        lambda x, v, where, temperature: rx.entmax_loss(x, x, where=where),
        lambda x, v, **o: rx.gumbel_softmax_log_prob(x, x, **o),
    ],
)
def test_a_call_is_one_compiled_computation(call):
    traced = jax.make_jaxpr(lambda x, v, where: call(x, v, where=where, temperature=0.5))
    assert [eqn.primitive.name for eqn in traced(LOGITS, VALUES, SOME_MASKED).eqns] == ["jit"]


@pytest.mark.parametrize("name", NAMED_METHODS)
def test_a_built_in_relaxation_runs_along_the_callers_own_axis(name):
    def loss(logits):
        return jnp.sin(rx.one_hot(logits, axis=1, method=name, key=jax.random.key(0))).sum()

    jaxpr = str(jax.make_jaxpr(jax.grad(loss))(jnp.zeros((2, 5, 3, 7))))
    # The hooks that draw a sample see the classes last, and they alone.
    samples = NAMED_METHODS[name].needs_key and name != "perturbed"
    assert ("[2,3,7,5]" in jaxpr) == samples


@pytest.mark.parametrize("name", ["softmax", "sparsemax", "entmax1.3", "reinmax", "user"])
def test_gradients_do_not_depend_on_the_layout(name):
    logits, cotangent = oracles.normal(0, 2, 3, 21, 5)
    where, temperature = oracles.normal(1, 21, 5) > -1, np.float32([0.5, 1, 2])[:, None, None]

    def both(axis, logits, cotangent, where, temperature):
        def run(logits, temperature):
            options = {"method": METHODS[name], "where": where, "key": jax.random.key(0)}
            return rx.one_hot(logits, axis=axis, temperature=temperature, **options)

        result, pullback = jax.vjp(run, logits, temperature)
        return result, *pullback(cotangent)

    inputs = logits, cotangent, where, temperature
    expected = both(-1, *(x.swapaxes(-1, -2) for x in inputs))
    assert_close(both(1, *inputs), tuple(x.swapaxes(-1, -2) for x in expected))

"""Temperature, alpha, modes and randomness."""

import dataclasses
import inspect
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from checking import assert_close
from flax import nnx
from flax_modules.layers import SAMPLES, apply, build, initial_params, with_gradients
from oracles import normal

import jax_relax as rx

LOGITS = normal(0, 3, 5)
KEY = jax.random.key(1)
SCHEDULE = optax.linear_schedule(2.0, 0.5, 10)
CALLED_BY_THE_USER = [name for name in SAMPLES if name != "attention_fn"]


@dataclasses.dataclass(frozen=True)
class Jittered(rx.Method):
    needs_key = True

    def logit_noise(self, rows):
        return jax.random.normal(rows.key, rows.logits.shape)

    def weights(self, rows):
        return jax.nn.softmax(rows.scores)


def test_the_functions_do_not_import_flax():
    code = "import sys, jax_relax, jax_relax._layers.router; sys.exit('flax' in sys.modules)"
    root = Path(rx.__file__).parent.parent
    assert subprocess.run([sys.executable, "-c", code], cwd=root, check=False).returncode == 0


@pytest.mark.quick
@pytest.mark.parametrize("name", SAMPLES)
def test_the_two_apis_take_the_same_arguments(name):
    def defaults(api):
        parameters = inspect.signature(getattr(api, name).__init__).parameters.values()
        own = ("rngs", "in_features", "parent", "name", "deterministic")
        own += ("codebook_metadata", "kernel_metadata")
        return {p.name: (p.kind, p.default) for p in parameters if p.name not in own}

    assert rx.nnx.__all__ == rx.linen.__all__
    assert "learn_temperature" in defaults(rx.nnx)
    assert defaults(rx.nnx) == defaults(rx.linen)
    assert build("nnx", name, **SAMPLES[name].options).deterministic is False
    assert build("linen", name, **SAMPLES[name].options).deterministic is None


@pytest.mark.parametrize("name", CALLED_BY_THE_USER)
def test_every_keyword_of_a_call_is_read(api, name):
    sample = SAMPLES[name]
    module = build(api, name, **sample.options, method=Jittered(), temperature=lambda step: step)
    usable = {"step": 1, "deterministic": False, "key": KEY}
    for keyword, value, message in [
        ("temperature", -2, "temperature must be positive and finite, got -2"),
        ("step", -3, "temperature must be positive and finite, got -3"),
        ("deterministic", True, "no noise-free form"),
        ("key", jax.random.split(KEY), "single PRNG key"),
    ]:
        with pytest.raises(ValueError, match=message):
            apply(module, sample.weights, *sample.inputs(), **{**usable, keyword: value})


@pytest.mark.parametrize("name", ["OneHot", "Argmax", "Gather"])
def test_where_and_key_reach_the_function(api, name):
    function = {"OneHot": rx.one_hot, "Argmax": rx.argmax, "Gather": rx.gather}[name]
    inputs = (normal(1, 5, 2), LOGITS) if name == "Gather" else (LOGITS,)
    options = {"method": "gumbel_softmax", "hard": False, "temperature": 0.7}
    module, where = build(api, name, **options, deterministic=False), LOGITS < 0.3
    assert_close(
        apply(module, {}, *inputs, where=where, key=KEY),
        function(*inputs, where=where, key=KEY, **options),
    )


def test_a_schedule_does_not_recompile(api):
    module, traces = build(api, "OneHot", hard=False, temperature=SCHEDULE), []

    @jax.jit
    def run(step):
        traces.append(step)
        return apply(module, {}, LOGITS, step=step)

    for step, temperature in (0, 2.0), (5, 1.25), (50, 0.5):
        assert_close(run(step), oracles.softmax(LOGITS / temperature))
    assert len(traces) == 1


def test_an_override_beats_a_learned_temperature(api):
    module = build(api, "OneHot", hard=False, learn_temperature=True)
    result = apply(module, {"raw_temperature": jnp.ones(())}, LOGITS, temperature=SCHEDULE, step=0)
    assert_close(result, oracles.softmax(LOGITS / 2))


def current(module, params, what):
    if isinstance(module, nnx.Module):
        nnx.update(module, params)
        return getattr(module, what)()
    return module.apply({"params": params}, method=what)


@pytest.mark.parametrize("start", [0.1001, 1.0, 1e4, np.array([[0.5], [1.0], [2.0]])])
def test_a_learned_temperature_starts_where_asked(api, start):
    module = build(api, "OneHot", temperature=start, learn_temperature=True, min_temperature=0.1)
    assert_close(current(module, initial_params(module, LOGITS), "current_temperature"), start)


@pytest.mark.parametrize("raw", [-1e30, 1e30])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_learned_options_stay_in_range(api, raw, dtype):
    module = build(api, "OneHot", method="entmax15", learn_alpha=True, learn_temperature=True)
    params = dict.fromkeys(["raw_temperature", "raw_alpha"], jnp.asarray(raw, dtype))
    assert np.float32(0.01) <= np.float32(current(module, params, "current_temperature")) < np.inf
    assert current(module, params, "current_method").alpha == (1 if raw < 0 else 2)


def test_alpha_is_learned_inside_gumbel(api):
    start = np.array([[1.1], [1.5], [1.9]], np.float32)
    method = rx.Gumbel(rx.Entmax(start))
    module = build(api, "OneHot", method=method, learn_alpha=True, deterministic=False)
    params = initial_params(module, LOGITS)
    assert_close(params, {"raw_alpha": np.log((start - 1) / (2 - start))})

    def reference(params):
        alpha = 1 + jax.nn.sigmoid(params["raw_alpha"])
        return rx.one_hot(LOGITS, method=rx.Gumbel(rx.Entmax(alpha)), key=KEY)

    result = with_gradients(lambda params: apply(module, params, LOGITS, key=KEY), params)
    assert_close(result, with_gradients(reference, params))
    assert np.any(result[1][0]["raw_alpha"] != 0)


def test_nnx_carries_array_options_through_jit():
    temperature, alpha = jnp.array([[0.5], [1.0], [2.0]]), np.full((3, 1), 1.25)
    module = rx.nnx.OneHot(method=rx.Entmax(alpha), temperature=temperature, hard=False)
    result = nnx.jit(lambda module: module(LOGITS))(module)
    assert_close(result, oracles.entmax(LOGITS / temperature, 1.25))
    assert not nnx.state(module, nnx.Param)


def test_nnx_keeps_no_copy_of_a_starting_value():
    start = jnp.full((3, 1), 1.5)
    module = rx.nnx.OneHot(
        method=rx.Entmax(start), temperature=start, learn_temperature=True, learn_alpha=True
    )
    assert set(nnx.state(module)) == {"raw_alpha", "raw_temperature"}


@pytest.mark.parametrize(
    ("method", "oracle"),
    [(name, oracles.softmax) for name in ("gumbel_softmax", "categorical", "reinmax", "perturbed")]
    + [("gumbel_rao", oracles.softmax), (rx.Gumbel(rx.Sparsemax()), oracles.sparsemax)],
)
def test_deterministic_needs_no_key_and_keeps_hard(api, method, oracle):
    soft = build(api, "OneHot", method=method, hard=False, deterministic=True)
    assert_close(apply(soft, {}, LOGITS), oracle(LOGITS))
    hard = build(api, "OneHot", method=method)
    assert_close(apply(hard, {}, LOGITS, deterministic=True), np.eye(5)[LOGITS.argmax(axis=-1)])


def is_noisy(module):
    return not np.array_equal(module(np.zeros((20, 5))), module(np.zeros((20, 5))))


def test_nnx_modes():
    model = nnx.Sequential(rx.nnx.Argmax(method="categorical", rngs=nnx.Rngs(0)))
    assert is_noisy(model)
    assert not is_noisy(nnx.view(model, deterministic=True))
    assert is_noisy(model)
    model.eval()
    assert not is_noisy(model)
    assert is_noisy(nnx.view(model, deterministic=False))
    assert is_noisy(lambda x: model.layers[0](x, deterministic=False))
    model.train()
    assert is_noisy(lambda x: nnx.jit(lambda model: model(x))(model))
    assert "noise-free" in nnx.view_info(model)


@pytest.mark.parametrize("stream", ["sample", "choice"])
def test_noise_comes_from_the_named_stream(api, stream):
    options = {"method": "categorical", "deterministic": False}
    if stream != "sample":
        options["rng_collection"] = stream

    def draw(own, others):
        keys = {"params": jax.random.key(others), stream: jax.random.key(own)}
        if api == "nnx":
            return rx.nnx.Argmax(**options, rngs=nnx.Rngs(others, **keys))(np.zeros((20, 5)))
        return rx.linen.Argmax(**options).apply({}, np.zeros((20, 5)), rngs=keys)

    assert np.array_equal(draw(0, 1), draw(0, 2))
    assert not np.array_equal(draw(0, 1), draw(3, 1))


def test_nnx_takes_any_source_of_keys_at_the_call():
    module = rx.nnx.OneHot(method="gumbel_softmax", hard=False, rngs=nnx.Rngs(5).default)
    expected = rx.gumbel_softmax(nnx.Rngs(sample=0).sample(), LOGITS)
    assert_close(module(LOGITS, rngs=nnx.Rngs(sample=0)), expected)
    assert_close(module(LOGITS, rngs=nnx.Rngs(sample=0).sample), expected)
    assert module.rngs.count[...] == 0


def test_nnx_keeps_no_stream_for_a_method_without_noise():
    assert not nnx.state(rx.nnx.OneHot(rngs=nnx.Rngs(0)))


def test_a_method_of_the_users_own(api):
    module = build(api, "OneHot", method=Jittered(), hard=False)
    result = apply(module, {}, LOGITS, key=KEY, deterministic=False)
    assert_close(result, oracles.softmax(LOGITS + jax.random.normal(KEY, LOGITS.shape)))
    with pytest.raises(ValueError, match=r"Jittered has no noise-free form.*without_noise"):
        apply(module, {}, LOGITS, deterministic=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sotfmax"}, "Unknown method"),
        ({"method": rx.Gumbel(rx.ReinMax())}, "cannot wrap"),
        ({"learn_temperature": True, "temperature": SCHEDULE}, "both scheduled and learned"),
        ({"learn_temperature": True, "temperature": "auto"}, "'auto' .* learn_temperature=True"),
        ({"temperature": "automatic"}, "a schedule or 'auto'"),
        ({"learn_temperature": True, "temperature": 0.01}, "above min_temperature"),
        ({"learn_temperature": True, "min_temperature": 0}, "min_temperature must be"),
        ({"learn_alpha": True}, "exactly one Entmax"),
        ({"learn_alpha": True, "method": rx.Entmax(2)}, "between 1 and 2"),
    ],
)
def test_bad_options_are_refused_at_construction(api, options, message):
    with pytest.raises(ValueError, match=message):
        build(api, "OneHot", **options)


def test_missing_arguments_are_named(api):
    with pytest.raises(ValueError, match="Pass step="):
        apply(build(api, "OneHot", temperature=SCHEDULE), {}, LOGITS)
    noisy = build(api, "OneHot", method="categorical")
    with pytest.raises(ValueError, match="no 'sample' stream"):
        apply(noisy, {}, LOGITS, deterministic=False)
    with pytest.raises(TypeError, match="deterministic must be a Python bool"):
        jax.jit(lambda flag: apply(noisy, {}, LOGITS, deterministic=flag))(True)


def test_linen_needs_a_mode_for_noise():
    with pytest.raises(ValueError, match="deterministic"):
        rx.linen.OneHot(method="categorical").apply({}, LOGITS, rngs={"sample": KEY})


@pytest.mark.parametrize("name", ["OneHot", "VectorQuantizer"])
def test_nnx_refuses_a_key_at_construction(name):
    with pytest.raises(TypeError, match=r"Pass rngs=nnx.Rngs\(seed\)"):
        build("nnx", name, **SAMPLES[name].options, rngs=KEY)


def test_a_temperature_that_cannot_learn_gives_a_warning(api):
    with pytest.warns(UserWarning, match="cannot learn with ReinMax"):
        getattr(rx, api).OneHot(method="reinmax", learn_temperature=True)

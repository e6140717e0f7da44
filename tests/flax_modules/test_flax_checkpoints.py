"""Variable names, shapes and meanings are a stored format.

`checkpoints/` holds what `save` and `save_quantizers` wrote, less Orbax's `commit_success.txt`.
Never write it again: if it stops restoring, so do the users' checkpoints.
"""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checking import assert_close
from flax import nnx
from flax_modules.layers import SAMPLES, apply, build, initial_params
from oracles import normal

import jax_relax as rx

COMMITTED = Path(__file__).parent / "checkpoints"
# With these, a module has every variable that it can have.
EVERYTHING = {"method": rx.Gumbel(rx.Entmax()), "learn_alpha": True, "deterministic": True}


def trained_params(name):
    return {**SAMPLES[name].params, "raw_alpha": jnp.float32(-1.0)}


def build_all(api, seed):
    options = {**EVERYTHING, **({"rngs": nnx.Rngs(seed)} if api == "nnx" else {})}
    return {name: build(api, name, **s.arguments, **options) for name, s in SAMPLES.items()}


def save(api, path):
    if api == "nnx":
        model = nnx.Dict(build_all(api, seed=0))
        nnx.update(model, {name: trained_params(name) for name in SAMPLES})
        state = nnx.state(model)
    else:
        state = {name: {"params": trained_params(name)} for name in SAMPLES}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


def restore(path, fresh):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, fresh)


@pytest.fixture(params=["committed", "new"])
def path(request, api, tmp_path):
    if request.param == "committed":
        return COMMITTED / api
    save(api, tmp_path / api)
    return tmp_path / api


@functools.cache
def fresh_linen_variables():
    def zeros(name, module):
        shapes = jax.eval_shape(lambda: initial_params(module, *SAMPLES[name].inputs()))
        return {"params": jax.tree.map(jnp.zeros_like, shapes)}

    return {name: zeros(name, module) for name, module in build_all("linen", seed=1).items()}


@pytest.mark.quick
def test_every_variable_is_restored(api, path):
    if api == "linen":
        variables = restore(path, fresh_linen_variables())
        params = {name: variables[name]["params"] for name in SAMPLES}
    else:
        model = nnx.Dict(build_all(api, seed=1))
        nnx.update(model, restore(path, nnx.state(model)))
        params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
        for name, original in build_all(api, seed=0).items():
            assert model[name].rngs() == original.rngs()
    jax.tree.map(np.testing.assert_array_equal, params, {n: trained_params(n) for n in SAMPLES})


def test_stored_numbers_keep_their_meaning():
    variables = restore(COMMITTED / "linen", fresh_linen_variables())
    module = rx.linen.OneHot(**EVERYTHING, learn_temperature=True, hard=False)
    logits = normal(0, 3, 5)
    assert_close(
        apply(module, variables["OneHot"]["params"], logits),
        rx.entmax(logits, alpha=1.2689414, temperature=0.4840770),
    )


AVERAGED = {"num_codes": 2, "features": 1, "decay": 0.5, "restart_unused": True}
# Each module, its arguments and variables, and some codes with the vectors that they stand for.
QUANTIZERS = {
    "averaged": (
        "VectorQuantizer",
        AVERAGED,
        {"code_counts": [2.0, 4.0], "code_sums": [[1.0], [12.0]]},
        ([0, 1], [[0.5], [3.0]]),
    ),
    "residual": (
        "ResidualQuantizer",
        {"num_quantizers": 2, "num_codes": 2, "features": 1},
        {"codebook": [[[1.0], [2.0]], [[10.0], [20.0]]]},
        ([0, 1], [21.0]),
    ),
    "averaged_residual": (
        "ResidualQuantizer",
        {"num_quantizers": 2, **AVERAGED},
        {"code_counts": [[1.0, 2.0], [4.0, 8.0]], "code_sums": [[[3.0], [5.0]], [[7.0], [2.0]]]},
        ([0, 1], [3.25]),
    ),
}


def fresh_quantizers(api):
    modules = {key: build(api, name, **options) for key, (name, options, *_) in QUANTIZERS.items()}
    if api == "nnx":
        return modules, nnx.state(nnx.Dict(modules))
    key, x = jax.random.key(0), np.zeros(1, np.float32)
    shapes = {name: jax.eval_shape(module.init, key, x) for name, module in modules.items()}
    return modules, jax.tree.map(jnp.zeros_like, shapes)


def save_quantizers(api, path):
    _, state = fresh_quantizers(api)
    for key, (_, _, variables, _) in QUANTIZERS.items():
        for name, value in variables.items():
            if api == "nnx":
                state[key][name][...] = jnp.array(value)
            else:
                state[key]["params" if name == "codebook" else "batch_stats"][name] = jnp.array(
                    value
                )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)


@pytest.mark.quick
def test_moving_averages_and_residual_codebooks_keep_their_meaning(api):
    modules, fresh = fresh_quantizers(api)
    state = restore(COMMITTED / f"{api}_quantizers", fresh)
    for key, (_, _, variables, (codes, vectors)) in QUANTIZERS.items():
        if api == "nnx":
            nnx.update(modules[key], state[key])
            stored, decoded = nnx.to_pure_dict(nnx.state(modules[key])), modules[key].decode(codes)
        else:
            (stored,) = state[key].values()
            decoded = modules[key].apply(state[key], codes, method="decode")
        assert {name: value.tolist() for name, value in stored.items()} == variables
        assert decoded.tolist() == vectors

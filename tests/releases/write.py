"""Stores every method and module of a release, as pickles and a checkpoint, with their results.

Run it once for each release, with that release on the path, and never write its folder again:

    PYTHONPATH=path/to/release python tests/releases/write.py 0.2.0
"""

import gzip
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import jax_relax as rx
import jax_relax.linen
import jax_relax.nnx

X = np.sin(np.arange(24, dtype=np.float32) ** 2).reshape(2, 3, 4)
METHODS = {
    "Categorical": rx.Categorical(),
    "Entmax": rx.Entmax(1.3),
    "Gumbel": rx.Gumbel(rx.Sparsemax()),
    "GumbelRao": rx.GumbelRao(3),
    "Perturbed": rx.Perturbed(5, "gumbel"),
    "ReinMax": rx.ReinMax(),
    "Softmax": rx.Softmax(),
    "Sparsemax": rx.Sparsemax(),
}
LEARNED = {"temperature": 0.7, "learn_temperature": True}
CODES = {"num_codes": 5, "features": 4, "temperature": 1.0}
# The options of each module that a release has. A name's first word is its class.
MODULES = {}
MODULES["0.1.0"] = {
    "Argmax": {"method": "gumbel_softmax"},
    "Gather": {"batch_dims": 1, **LEARNED},
    "OneHot": {"method": rx.Entmax(1.3), "hard": False, "learn_alpha": True, **LEARNED},
    "TopKRouter": {"num_experts": 5, "k": 2},
    "VectorQuantizer": CODES,
    "attention_fn": {"method": "entmax15", **LEARNED},
}
MODULES["0.2.0"] = MODULES["0.1.0"] | {
    "Gate": {"method": "gumbel_softmax", **LEARNED},
    "HardConcrete": {"features": 4},
    "ResidualQuantizer": {"num_quantizers": 2, "decay": 0.9, **CODES},
    "ScalarQuantizer": {"levels": (3, 4, 5, 2)},
    "TopKRouter with a capacity": {"num_experts": 5, "k": 2, "capacity_factor": 1.0},
}


def inputs(name, x):
    return {"Gather": (x, x[..., 0]), "attention_fn": (x, x, x)}.get(name, (x,))


def nnx_module(version, name):
    kind, options = name.split()[0], dict(MODULES[version][name])
    if kind == "TopKRouter":
        options["in_features"] = 4
    if kind != "ScalarQuantizer":
        options["rngs"] = nnx.Rngs(0)
    return getattr(rx.nnx, kind)(**options)


def linen_module(version, name):
    options = MODULES[version][name]
    if name != "ScalarQuantizer" and "capacity_factor" not in options:
        options = options | {"deterministic": True}
    return getattr(rx.linen, name.split()[0])(**options)


def initial_state(version):
    """What a checkpoint of every module holds."""
    names, key = MODULES[version], jax.random.key(0)
    return {
        "nnx": nnx.state(nnx.Dict({name: nnx_module(version, name) for name in names})),
        "linen": {name: linen_module(version, name).init(key, *inputs(name, X)) for name in names},
    }


def score(result):
    result = getattr(result, "quantized", getattr(result, "weights", result))
    return jnp.sin(result + np.arange(result.size).reshape(result.shape)).sum()


def run(thing, *, noise=False):
    """A value and its gradient, for a method or an NNX module."""

    def call_method(x):
        method = thing if noise else thing.without_noise()
        return score(rx.one_hot(x, method=method, key=jax.random.key(0)))

    def call_module(x, module):
        return score(module(*inputs(type(module).__name__, x), **quiet))

    if isinstance(thing, rx.Method):
        return jax.device_get(jax.jit(jax.value_and_grad(call_method))(X))
    has_stream = getattr(thing, "rngs", None) is not None
    quiet = {"deterministic": True} if has_stream and not noise else {}
    return jax.device_get(nnx.jit(nnx.value_and_grad(call_module))(X, thing))


def run_linen(module, variables):
    def call(x):
        return score(module.apply(variables, *inputs(type(module).__name__, x)))

    return jax.device_get(jax.jit(jax.value_and_grad(call))(X))


def write(version):
    """Which sample a key gives may change, so the results are without noise."""
    folder, state = Path(__file__).resolve().with_name(version), initial_state(version)
    things = METHODS | {name: nnx_module(version, name) for name in MODULES[version]}
    # Pickled before they run, since a call may update a module.
    record = {"pickles": {name: pickle.dumps(thing) for name, thing in things.items()}}
    results = {
        "results": {name: run(thing) for name, thing in things.items()},
        "linen results": {
            name: run_linen(linen_module(version, name), variables)
            for name, variables in state["linen"].items()
        },
    }
    record |= jax.tree.map(lambda x: x.tolist(), results)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", state)
    (folder / "checkpoint" / "commit_success.txt").unlink()  # It holds only this machine's path.
    (folder / "record.pickle.gz").write_bytes(gzip.compress(pickle.dumps(record)))


if __name__ == "__main__":
    write(sys.argv[1])

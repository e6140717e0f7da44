"""The pickles and checkpoints of each release still open, and compute what they did then."""

import functools
import gzip
import pickle
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from checking import assert_close
from flax import nnx
from releases import write

import jax_relax as rx

FOLDER = Path(write.__file__).parent
RECORDS = {
    version: pickle.loads(gzip.decompress((FOLDER / version / "record.pickle.gz").read_bytes()))
    for version in write.MODULES
}
PICKLES = [(version, name) for version, record in RECORDS.items() for name in record["pickles"]]
MODULES = [(version, name) for version, names in write.MODULES.items() for name in names]

pytestmark = pytest.mark.usefixtures("full_precision")


def assert_as_recorded(found, recorded):
    assert_close(found, tuple(map(np.float32, recorded)), 1e-4)


@pytest.mark.parametrize(("version", "name"), PICKLES)
def test_a_pickle_computes_what_it_did(version, name):
    thing = pickle.loads(RECORDS[version]["pickles"][name])
    assert_as_recorded(write.run(thing), RECORDS[version]["results"][name])
    value, gradient = write.run(thing, noise=True)
    assert np.isfinite(value) and np.isfinite(gradient).all() and gradient.any()


@pytest.mark.parametrize(("version", "name"), MODULES)
def test_a_pickled_module_prints_and_runs_in_evaluation(version, name):
    module = pickle.loads(RECORDS[version]["pickles"][name])
    module.eval()
    assert type(module).__name__ in repr(module)
    value = nnx.eval_shape(lambda m: write.score(m(*write.inputs(name, write.X))), module)
    assert value.shape == ()


@functools.cache
def restored(version):
    """Into today's shapes, which hold no numbers."""
    on_one = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = jax.eval_shape(lambda: write.initial_state(version))
    with ocp.StandardCheckpointer() as checkpointer:
        target = jax.tree.map(lambda x: x.update(sharding=on_one), shapes)
        return checkpointer.restore(FOLDER / version / "checkpoint", target)


@pytest.mark.parametrize(("version", "name"), MODULES)
def test_an_nnx_checkpoint_computes_what_it_did(version, name):
    module = nnx.eval_shape(lambda: write.nnx_module(version, name))
    nnx.update(module, restored(version)["nnx"].get(name, {}))
    assert_as_recorded(write.run(module), RECORDS[version]["results"][name])


@pytest.mark.parametrize(("version", "name"), MODULES)
def test_a_linen_checkpoint_computes_what_it_did(version, name):
    found = write.run_linen(write.linen_module(version, name), restored(version)["linen"][name])
    assert_as_recorded(found, RECORDS[version]["linen results"][name])


@pytest.mark.quick
def test_every_pickle_opens():
    for version, name in PICKLES:
        assert type(pickle.loads(RECORDS[version]["pickles"][name])).__name__ == name.split()[0]


@pytest.mark.quick
def test_every_method_and_module_is_stored():
    public = [getattr(module, name) for module in (rx, rx.nnx) for name in module.__all__]
    kinds = [c for c in public if isinstance(c, type) and issubclass(c, rx.Method | nnx.Module)]
    assert {name.split()[0] for _, name in PICKLES} == {c.__name__ for c in kinds} - {"Method"}


def test_a_report_holds_no_program():
    report = rx.diagnose(lambda s: 1.0 * s.argmax(), np.ones(3))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)

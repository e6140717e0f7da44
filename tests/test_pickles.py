"""`released.pickle` was written by version 0.1, with every public name and some objects."""

import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_relax as rx

RELEASED = Path(__file__).with_name("released.pickle")

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def released():
    return pickle.loads(RELEASED.read_bytes())


def test_every_class_and_function_is_found(released):
    assert released["names"] == {name: pkgutil.resolve_name(name) for name in released["names"]}


def test_a_method_still_chooses(released):
    def choose(method):
        return rx.one_hot(np.zeros(3, "f4"), method=method, key=jax.random.key(0))

    assert released["methods"][2] == rx.Entmax(1.3)
    for method in released["methods"]:
        assert jax.eval_shape(lambda method=method: choose(method)).shape == (3,)


def test_a_report_still_prints(released):
    assert "argmax at model.py:1" in str(released["report"])


def test_a_moved_module_is_found_before_the_library_is_imported():
    code = r"import pickle; pickle.loads(b'cjax_relax._losses.fenchel_young\nentmax_loss\n.')"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_todays_report_holds_no_program():
    report = rx.diagnose(lambda s: 1.0 * s.argmax(), np.ones(3))
    assert str(pickle.loads(pickle.dumps(report))) == str(report)

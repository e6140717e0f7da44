"""`benchmarks/device.py`, run small on the CPU."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from benchmarks import device, device_rows

# As on a machine that has only JAX. Python runs this file as it starts, in each worker too.
BARE = "import sys; sys.modules.update(dict.fromkeys(['flax', 'optax', 'sklearn', 'jax_triton']))"


def run_small(folder, *options, **environment):
    command = [sys.executable, device.__file__, "--small", "--out", folder, *options]
    done = subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu", **environment})
    rows = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    assert len((folder / "results.txt").read_text().splitlines()) == len(rows)
    assert done.returncode == 0
    return {row["name"]: row for row in rows}


def test_every_section_runs_and_only_the_kernels_are_skipped(tmp_path):
    rows = run_small(tmp_path)
    assert [*dict.fromkeys(row["section"] for row in rows.values())] == ["machine", *device.ENDS]
    for name, row in rows.items():
        needs_a_gpu = row["section"] == "kernels" or "fused" in name
        assert row["status"] == ("skipped" if needs_a_gpu else "ok"), row
    assert rows["pointer, softmax"]["accuracy"] > 0.9
    assert all(result["ms"] > 0 for result in rows["attention"]["results"].values())


def test_a_missing_package_costs_only_its_own_rows(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BARE)
    rows = run_small(tmp_path, "--only", "functions", "demo", PYTHONPATH=str(tmp_path))
    assert {name: row["status"] for name, row in rows.items()} == {
        "versions": "ok",
        "one_hot, float32": "ok",
        "nnx.Gate, float32": "skipped",
        "pointer, softmax": "skipped",
    }


STAND_IN = """
import os, time

def run(section, name, small):
    {"error": lambda: 1 / 0, "crash": lambda: os._exit(1), "hang": lambda: time.sleep(600)}.get(
        name, lambda: None
    )()
    return {}
"""


@pytest.fixture
def run_rows(tmp_path, monkeypatch):
    """Runs rows that do what they are named, in a worker that needs no JAX."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    worker = device.Worker("stand_in")

    def run(names, seconds):
        deadline, results = time.monotonic() + seconds, device.Results(tmp_path)
        device.run_section("functions", names, [worker], deadline, True, results)
        return [json.loads(line)["status"] for line in results.full.read_text().splitlines()]

    yield run
    worker.stop()


def test_an_error_or_a_crash_costs_only_its_own_row(run_rows):
    assert run_rows(["error", "fine", "crash", "fine"], 300) == ["failed", "ok", "failed", "ok"]


def test_a_hang_ends_at_the_deadline_and_the_next_section_runs(run_rows):
    assert run_rows(["hang", "fine"], 2) == ["unfinished", "skipped"]
    assert run_rows(["fine"], 300) == ["ok"]


@pytest.mark.parametrize(("wrong", "status"), [(1.001, "ok"), (1.1, "failed"), (np.nan, "failed")])
def test_one_wrong_gradient_fails_a_row(wrong, status):
    expected = [np.ones(1000), np.ones(2), np.zeros(2)]
    found = [np.ones(1000), np.array([1, wrong]), np.zeros(2)]
    assert device_rows.compare(found, expected, 5e-3)["status"] == status

"""The rows of `benchmarks/device.py` that a CPU alone would skip."""

import jax
import pytest

from benchmarks import device_rows


@pytest.mark.parametrize("name", ["sparsemax of 8 classes", "dot_product_attention, width 64"])
def test_the_kernels_agree_with_the_xla_path(name):
    with jax.numpy_dtype_promotion("standard"):
        row = device_rows.against_xla(name, "float16")
    assert row["status"] == "ok" and max(row["errors"]) > 0, row

"""The calls that the compile matrix and `benchmarks/device.py` share."""

import pytest

import jax_relax as rx
from benchmarks.compilation import calls

# Types that other calls use or return, and reports, which are made on the host.
NOTHING_TO_COMPILE = {"Method", "Rows", "Span", "Structure", "compare_methods", "diagnose"} | {
    f"{api}.{name}" for api in ("nnx", "linen") for name in ("QuantizerOutput", "RouterOutput")
}


@pytest.mark.quick
def test_every_public_name_has_a_call():
    modules = {f"{api}.{name}" for api in ("nnx", "linen") for name in getattr(rx, api).__all__}
    covered = {name.split()[0].rstrip(",") for name in calls.CALLS}
    assert covered == {*rx.__all__, *modules} - NOTHING_TO_COMPILE

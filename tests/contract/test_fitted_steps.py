"""The checks of transforms and devices, on the steps that fit a temperature in their own way."""

import contract_checks as checks
import jax
import pytest
from contract_cases import COVERING, SOFT_MATCH, Case, over


def with_auto(case, method, hard):
    def function(x, v, **options):
        return case.function(x, v, **options | {"temperature": "auto"})

    return Case(f"auto_{case.name}", function, method, hard)


(COMPARISONS,) = (case for case in COVERING if case.name == "comparisons")
THRESHOLDS, MATCH = (
    with_auto(COMPARISONS, "softmax", False),
    with_auto(SOFT_MATCH, "softmax", False),
)


@over([THRESHOLDS, MATCH])
@pytest.mark.parametrize(
    "check",
    [
        checks.scan_checkpoint_and_forward_mode_agree,
        checks.exports_for_cuda_and_tpu_without_callbacks,
        checks.no_step_makes_a_nan,
    ],
    ids=lambda check: check.__name__,
)
def test_contract(check, case):
    check(case)


@over([THRESHOLDS, MATCH])
def test_dtypes_and_explicit_meshes(case):
    checks.on_mesh(case, jax.sharding.AxisType.Explicit, jax.P("x", None))
    with jax.enable_x64():
        checks.result_and_gradient_dtypes(case)

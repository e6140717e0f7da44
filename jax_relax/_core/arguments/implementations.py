"""The `implementation` argument: whether a call asks for the kernels, and whether they can run."""

from collections.abc import Mapping

import jax

_INSTALL = (
    'With Python 3.12 or later, run pip install ".[triton]" "jax[cuda13]" in a clone of '
    "jax_relax; that brings jax 0.11 and jax-triton 0.4.1. Or pass implementation='xla'."
)


def is_fused(implementation: str | None) -> bool:
    """Checks the argument."""
    if implementation not in (None, "xla", "fused"):
        raise ValueError(f"implementation must be 'xla', 'fused' or None, got {implementation!r}.")
    return implementation == "fused"


def refuse(lacking: Mapping[str, bool]) -> None:
    """Raises for the options that a call has and the kernels lack, on any platform."""
    if found := [option for option, is_used in lacking.items() if is_used]:
        raise ValueError(
            f"implementation='fused' does not support {'; nor '.join(found)}. "
            "Change that, or pass implementation='xla'."
        )


def kernels_run_here() -> bool:
    """Ask outside any `jit` of ours, whose cache would keep the answer."""
    if jax.default_backend() != "gpu" or _is_amd_or_before_ampere(jax.devices()[0]):
        return False
    try:
        import jax_triton
    except ImportError as error:
        raise ImportError(
            f"implementation='fused' needs the triton extra on a GPU ({error}). {_INSTALL}"
        ) from error
    # On jax 0.12, jax-triton 0.4 imports and then fails to lower.
    if jax_triton.__version_info__ < ((0, 5) if jax.__version_info__ >= (0, 12) else (0, 4, 1)):
        raise ImportError(
            f"implementation='fused' cannot run on jax-triton {jax_triton.__version__} with jax "
            f"{jax.__version__}, so the triton extra must be installed anew. {_INSTALL}"
        )
    return True


def _is_amd_or_before_ampere(device: jax.Device) -> bool:
    """The kernels are for NVIDIA's compute capability 8.0 and up. AMD's reads like "gfx942"."""
    capability = getattr(device, "compute_capability", "8.0")
    return capability.startswith("gfx") or float(capability) < 8

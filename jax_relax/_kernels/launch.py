"""Calls a Triton kernel from JAX."""

from typing import Any

import jax
import jax_triton
import triton
from jax import Array


def launch(
    kernel: triton.JITFunction,
    programs: int,
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    *arrays: Array,
    num_warps: int,
    **constants: Any,
) -> tuple[Array, ...]:
    """Runs `kernel(*arrays, *outputs, **constants)` on a grid of one axis.

    The other two axes of a grid end at 65,535.
    """
    return jax_triton.triton_call(
        *arrays,
        kernel=kernel,
        out_type=out_types,
        grid=(programs,),
        num_warps=num_warps,
        num_stages=3,
        **constants,
    )

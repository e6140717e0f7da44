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
    *arrays: Array | jax.Ref,
    num_warps: int,
    num_stages: int = 3,
    **constants: Any,
) -> tuple[Array, ...]:
    """Runs `kernel(*arrays, *outputs, **constants)` on a grid of one axis.

    A `Ref` is written in place. The other two axes of a grid end at 65,535.
    """
    return jax_triton.triton_call(
        *arrays,
        kernel=kernel,
        out_type=out_types,
        grid=(programs,),
        num_warps=num_warps,
        num_stages=num_stages,
        **constants,
    )


def shared_memory() -> int:
    """The bytes of shared memory that the card gives a block. 0 in Triton's interpreter."""
    return getattr(jax.devices()[0], "shared_memory_per_block_optin", 0)

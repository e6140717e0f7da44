"""Launches the kernels for sparsemax and entmax-1.5, along any axis."""

import functools
import math
import string
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax import Array

from jax_relax._core.derivatives.rules import summed_to
from jax_relax._kernels import row_kernels
from jax_relax._kernels.batching import batched
from jax_relax._kernels.launch import launch

_LONGEST_ROW_IN_REGISTERS = 16_384
_LONGEST_PULLBACK_IN_REGISTERS = 32_768
# Rows in a tile, classes in a tile, and warps.
_STREAMING = 1, 4096, 16
# A tile of longer rows holds too few to read whole cache lines across them.
_LONGEST_STRIDED_ROW = 32


def weights(
    inputs: tuple[Array, Array], keep: Array | None, *, axis: int, square: bool, learnable: bool
) -> Array:
    """Entmax-1.5 if `square`, else sparsemax, of the arrays of a `Logits`.

    `inputs` are its values and temperature. The latter gets no gradient unless it is `learnable`.
    """
    logits, temperature = inputs
    if axis == -1 or logits.shape[axis] <= _LONGEST_STRIDED_ROW:
        return _weights(logits, keep, temperature, axis, square, learnable)
    moved = jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1), (logits, keep, temperature))
    return jnp.moveaxis(_weights(*moved, -1, square, learnable), -1, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _weights(
    logits: Array, keep: Array | None, temperature: Array, axis: int, square: bool, learnable: bool
) -> Array:
    arrays = (logits, temperature) if keep is None else (logits, temperature, keep)
    run, axes = functools.partial(_launch_forward, axis, square), _axis_names(axis)
    return batched(run, [axes] * len(arrays), [axes])(*arrays)[0]


def _forward(
    logits: Array, keep: Array | None, temperature: Array, *static: Any
) -> tuple[Array, tuple[Array, Array]]:
    result = _weights(logits, keep, temperature, *static)
    return result, (result, temperature)


def _backward(
    axis: int, square: bool, learnable: bool, residuals: tuple[Array, Array], cotangent: Array
) -> tuple[Array, None, Array | None]:
    result, temperature = residuals
    run, axes = functools.partial(_launch_backward, axis, square, learnable), _axis_names(axis)
    outputs = [axes, axes[1:]] if learnable else [axes]
    found = batched(run, [axes] * 3, outputs)(result, cotangent, temperature)
    d_temperature = summed_to(jnp.expand_dims(found[1], axis), temperature) if learnable else None
    return found[0], None, d_temperature


_weights.defvjp(_forward, _backward)


def _axis_names(axis: int) -> str:
    return "N" + string.ascii_lowercase[: -axis - 1]


def _launch_forward(
    axis: int, square: bool, logits: Array, temperature: Array, keep: Array | None = None
) -> tuple[Array, ...]:
    shape = jnp.broadcast_shapes(*(x.shape for x in (logits, temperature, keep) if x is not None))
    if shape[axis] <= _LONGEST_ROW_IN_REGISTERS:
        kernel, tiling = row_kernels.short_rows, _tiling(shape[axis], per_thread=32)
    else:
        kernel, tiling = row_kernels.long_rows, _STREAMING
    return _run(
        kernel,
        tiling,
        axis,
        (jax.ShapeDtypeStruct(shape, logits.dtype),),
        jnp.broadcast_to(logits, shape),
        temperature if keep is None else keep,  # Without a mask, any array holds its place.
        temperature,
        SQUARE=int(square),
        KEEP_AT=None if keep is None else layout(keep.shape, shape, axis),
    )


def _launch_backward(
    axis: int, square: bool, learnable: bool, result: Array, cotangent: Array, temperature: Array
) -> tuple[Array, ...]:
    result, cotangent = jnp.broadcast_arrays(result, cotangent)
    if result.shape[axis] <= _LONGEST_PULLBACK_IN_REGISTERS:
        kernel, tiling = row_kernels.short_pullback, _tiling(result.shape[axis], per_thread=16)
    else:
        kernel, tiling = row_kernels.long_pullback, _STREAMING
    rows = result.shape[:axis] + result.shape[axis:][1:]
    out_types = (
        jax.ShapeDtypeStruct(result.shape, result.dtype),
        jax.ShapeDtypeStruct(rows if learnable else (1,), jnp.float32),
    )
    arrays = result, cotangent, temperature
    found = _run(kernel, tiling, axis, out_types, *arrays, SQUARE=int(square), LEARNABLE=learnable)
    return found if learnable else found[:1]


def _tiling(classes: int, per_thread: int) -> tuple[int, int, int]:
    block_n = triton.next_power_of_2(classes)
    block_rows = max(1, 32 * per_thread // block_n)
    return block_rows, block_n, max(1, min(32, block_rows * block_n // (32 * per_thread)))


def _run(
    kernel: triton.JITFunction,
    tiling: tuple[int, int, int],
    axis: int,
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    *arrays: Array,
    **constants: Any,
) -> tuple[Array, ...]:
    """The first array has the full shape, and the last is the temperature."""
    shape, (block_rows, block_n, warps) = arrays[0].shape, tiling
    rows = math.prod(shape) // shape[axis]
    return launch(
        kernel,
        triton.cdiv(rows, block_rows),
        out_types,
        *arrays,
        num_warps=warps,
        ROWS=rows,
        N=shape[axis],
        BLOCK_ROWS=block_rows,
        BLOCK_N=block_n,
        AT=layout(shape, shape, axis),
        TEMPERATURE_AT=layout(arrays[-1].shape, shape, axis),
        **constants,
    )


def layout(own: tuple[int, ...], full: tuple[int, ...], axis: int) -> tuple[Any, ...]:
    """Where an array of shape `own` has each entry of `full`, so that it is never broadcast.

    First comes the stride of the classes. A row starts at the sum of `row // step % size * stride`
    over the `(step, size, stride)` that follow, in which a size of 0 stands for no remainder.
    """
    strides = [0 if size == 1 else math.prod(own[i + 1 :]) for i, size in enumerate(own)]
    sizes = list(full)
    class_stride, _ = strides.pop(axis), sizes.pop(axis)
    terms: list[tuple[int, int, int]] = []
    for i, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        step = math.prod(sizes[i + 1 :])
        if stride == 0:
            continue
        if terms and (terms[-1][0], terms[-1][2]) == (step * size, stride * size):
            size *= terms.pop()[1]  # It continues the axis before.
        terms.append((step, size, stride))
    rows = math.prod(sizes)
    return class_stride, *((a, 0 if a * size == rows else size, b) for a, size, b in terms)

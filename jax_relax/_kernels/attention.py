"""Cleans and pads the inputs of attention, and launches its kernels."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
from jax import Array, lax
from jax.experimental.pallas import run_state

from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._kernels import attention_kernels as kernels
from jax_relax._kernels.batching import batched
from jax_relax._kernels.launch import launch, shared_memory

_BLOCK = kernels.BLOCK.value
_NARROWEST_HEAD = 16
# The shared memory of the backward kernels at three stages, for a head of 128. An L4 has 99 KiB.
_WIDE_BACKWARD_BYTES = 106 * 1024

# For `batched`: queries, keys, key heads, the query heads of each, and the head's width.
_QUERY, _KEY, _PER_QUERY, _STATE, _KEY_PER_HEAD = "QhgD", "KhD", "hgQ", "hgSQ", "KhgD"


class _Static(NamedTuple):
    square: bool
    causal: bool
    fixed_scale: float | None


def attend(
    inputs: tuple[Array, ...],
    lengths: Array | None,
    *,
    square: bool,
    causal: bool,
    fixed_scale: float | None,
) -> Array:
    """Entmax-1.5 attention if `square`, else sparsemax, of the arrays of a `Call`.

    `inputs` are its query, key, value, scale and temperature. `fixed_scale` is the quotient of the
    last two, if that is to be compiled in.
    """
    query, key, value, scale, temperature = inputs
    (*batch, queries, heads, _), keys = query.shape, key.shape[-3]
    if lengths is None:
        lengths = jnp.full(batch, keys, jnp.int32)
    else:
        lengths = jnp.broadcast_to(lengths[..., 0, 0, 0].clip(0, keys), batch)
    if key.shape[-2] != value.shape[-2]:
        key, value = (jnp.repeat(x, heads // x.shape[-2], axis=-2) for x in (key, value))
    if fixed_scale is None:
        # The kernels need a positive factor, and a sign is exact in any dtype.
        sign = jnp.where(scale == 0, scale, jnp.sign(scale))
        query = (query.astype(sign.dtype) * sign.swapaxes(-2, -3)).astype(query.dtype)
        scale = jnp.where(scale == 0, 1, jnp.abs(scale))
    query, key, value, spoiled = _cleaned(query, key, value, lengths, causal)
    factor = (scale / temperature)[..., 0] / (1 + square) + nan_where(spoiled, jnp.float32)

    width = max(_NARROWEST_HEAD, *(triton.next_power_of_2(x.shape[-1]) for x in (key, value)))
    q, k, v = (_padded(_padded(x, -1, width), -3, _BLOCK) for x in (query, key, value))
    factor = _padded(factor, -1, _BLOCK, fill=1)
    groups = key.shape[-2], heads // key.shape[-2]
    q, factor = q.reshape(*q.shape[:-2], *groups, width), factor.reshape(*batch, *groups, -1)
    result = _attend(q, k, v, factor, lengths, _Static(square, causal, fixed_scale))
    return result.reshape(*batch, -1, heads, width)[..., :queries, :, : value.shape[-1]]


def _cleaned(
    query: Array, key: Array, value: Array, lengths: Array, causal: bool
) -> tuple[Array, Array, Array, Array]:
    """The inputs with zeros for padding and for vectors that are not finite.

    Last come flags `[*batch, heads, Q]` for the queries that such a vector would have reached.
    """

    def positions(x: Array) -> Array:
        return lax.broadcast_to_rank(lax.iota(jnp.int32, x.shape[-3])[:, None], x.ndim - 1)

    def zeroed(x: Array, flags: Array) -> Array:
        # The kernels give padding a zero cotangent themselves, which saves a pass here.
        return rules.stand_in(jnp.where(flags[..., None], 0, lax.stop_gradient(x)), x)

    bad_query, bad_key, bad_value = (~jnp.isfinite(x).all(axis=-1) for x in (query, key, value))
    end = lengths[..., None, None]
    first_bad = jnp.where(bad_key | bad_value, positions(key), key.shape[-3]).min(-2, keepdims=True)
    first_bad = jnp.repeat(first_bad, query.shape[-2] // key.shape[-2], axis=-1)
    seen = jnp.minimum(end, positions(query) + 1) if causal else end
    spoiled = (first_bad < seen) | (bad_query & (seen > 0))
    padding = positions(key) >= end
    key, value = zeroed(key, bad_key | padding), zeroed(value, bad_value | padding)
    return zeroed(query, bad_query), key, value, spoiled.mT


def _padded(x: Array, axis: int, multiple: int, fill: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, -x.shape[axis] % multiple
    return jnp.pad(x, widths, constant_values=fill)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _attend(q: Array, k: Array, v: Array, factor: Array, lengths: Array, static: _Static) -> Array:
    return _forward(q, k, v, factor, lengths, static)[0]


def _forward(
    q: Array, k: Array, v: Array, factor: Array, lengths: Array, static: _Static
) -> tuple[Array, tuple[Array, ...]]:
    axes = [_QUERY, _KEY, _KEY, "", _PER_QUERY], [_QUERY, _QUERY, _STATE]
    run = batched(functools.partial(_launch_forward, static), *axes)
    result, mean, state = run(q, k, v, lengths, factor)
    return result, (q, k, v, lengths, state, mean, factor)


def _backward(static: _Static, residuals: tuple[Array, ...], cotangent: Array) -> tuple[Any, ...]:
    q, *others, mean, factor = residuals
    axes = [_QUERY, _KEY, _KEY, "", _STATE, _PER_QUERY, _QUERY], [_QUERY, *[_KEY_PER_HEAD] * 2]
    run = batched(functools.partial(_launch_backward, static), *axes)
    dq, dk, dv = run(q, *others, _inner(cotangent, mean), cotangent)
    # The result depends on the query and its factor only through their product.
    return dq, dk.sum(axis=-2), dv.sum(axis=-2), _inner(q, dq) / factor, None


_attend.defvjp(_forward, _backward)


def _inner(a: Array, b: Array) -> Array:
    """Of each query's two vectors, with the queries last."""
    return jnp.moveaxis((a.astype(jnp.float32) * b.astype(jnp.float32)).sum(axis=-1), -3, -1)


def _launch_forward(static: _Static, *arrays: Array) -> tuple[Array, ...]:
    q, k, v, lengths, factor = _with_one_batch(arrays)
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    like_state = jax.ShapeDtypeStruct((*factor.shape[:-1], 3, factor.shape[-1]), jnp.float32)
    (state,) = _run(kernels.find_threshold, static, (like_state,), q, k, lengths, factor)
    return *_run_and_redo(kernels.attend, static, (like_q, like_q), q, k, v, lengths, state), state


def _launch_backward(static: _Static, *arrays: Array) -> tuple[Array, ...]:
    q, k, *_ = arrays = _with_one_batch(arrays)
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    per_head = jax.ShapeDtypeStruct(k.shape[:-1] + q.shape[-2:], k.dtype)
    return (
        *_run_and_redo(kernels.query_gradient, static, (like_q,), *arrays),
        *_run_and_redo(kernels.key_gradients, static, (per_head, per_head), *arrays),
    )


def _with_one_batch(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """Expands the arrays that a `vmap` left out. The first is the query."""
    rank = arrays[0].ndim - len(_QUERY)
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in arrays))
    return tuple(jnp.broadcast_to(x, batch + x.shape[rank:]) for x in arrays)


def _run_and_redo(
    kernel: triton.JITFunction,
    static: _Static,
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    *arrays: Array,
) -> tuple[Array, ...]:
    """A fixed scale ignores the peaks, so a second run overwrites the blocks that kept one."""
    results = _run(kernel, static, out_types, *arrays, REDO=0)
    if static.fixed_scale is None:
        return results

    def redo(buffers: tuple[jax.Ref, ...]) -> None:
        _run(kernel, static._replace(fixed_scale=None), (), *arrays, *buffers, REDO=1)

    # `jax.new_ref` has an effect, which `custom_partitioning` cannot lower.
    return run_state(redo)(results)


def _run(
    kernel: triton.JITFunction,
    static: _Static,
    out_types: tuple[jax.ShapeDtypeStruct, ...],
    q: Array,
    k: Array,
    *others: Array | jax.Ref,
    **constants: int,
) -> tuple[Array, ...]:
    """One program for each head and block of queries, or of keys."""
    (*batch, queries, key_heads, group, width), keys = q.shape, k.shape[-3]
    positions = keys if kernel is kernels.key_gradients else queries
    return launch(
        kernel,
        math.prod(batch) * key_heads * group * positions // _BLOCK,
        out_types,
        q,
        k,
        *others,
        num_warps=4,
        num_stages=_stages(kernel, width),
        TQ=queries,
        TK=keys,
        H=key_heads * group,
        D=width,
        GROUP=group,
        SCALE=None if static.fixed_scale is None else static.fixed_scale / (1 + static.square),
        SQUARE=int(static.square),
        CAUSAL=int(static.causal),
        **constants,
    )


def _stages(kernel: triton.JITFunction, width: int) -> int:
    """How many blocks a kernel loads ahead: three, unless they would not fit the card."""
    is_wide_backward = width > 64 and kernel in (kernels.query_gradient, kernels.key_gradients)
    return 2 if is_wide_backward and shared_memory() < _WIDE_BACKWARD_BYTES else 3

"""Attention in memory that is linear in the length, a chunk of queries at a time."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._attention import dense
from jax_relax._attention.call import Call, result_spec
from jax_relax._attention.dense import Operands
from jax_relax._core.arguments.checks import is_float, working_dtype
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3

# A chunk should stay in a CPU's cache, and outlast the launch of an accelerator's kernels.
_SCORES_PER_CHUNK_ON_CPU = 2**20
_SCORES_PER_CHUNK = 2**27
# Each chunk reads every key and value, and adds to their gradients.
_FEWEST_QUERIES = 64
# Under a causal mask, chunks see one of this many lengths of keys. Each is compiled for itself,
# and `n` of them leave `(1 + 1 / n) / 2` of the work.
_MOST_WIDTHS = 5
_FEWEST_CHUNKS_IN_A_RUN = 4


@compiled(result_spec)
def attend(call: Call) -> Array:
    """The result, `[*batch, Q, heads, Dv]`."""
    operands = Operands.of(call)
    small, large = (_num_chunks(call, n) for n in (_SCORES_PER_CHUNK_ON_CPU, _SCORES_PER_CHUNK))
    if small == 1:
        result = dense.attend(call, operands)[0]
    elif small == large:
        result = _in_chunks(call, operands, small)
    else:
        forms = (functools.partial(_in_chunks, call, operands, n) for n in (small, large))
        result = platforms.on_cpu(*forms)
    return result.swapaxes(-2, -3)


def _num_chunks(call: Call, scores_per_chunk: int) -> int:
    *others, queries, keys = call.shape
    if not (isinstance(queries, int) and isinstance(keys, int)):
        return 1
    per_query = keys * math.prod(size for size in others if isinstance(size, int))
    size = max(_FEWEST_QUERIES, scores_per_chunk // max(1, per_query))
    return max(1, math.ceil(queries / size))


def _in_chunks(call: Call, operands: Operands, count: int) -> Array:
    """The backward pass scores each chunk again, and solves it again too.

    A stored threshold would not do: scores that round differently can fall on its other side.
    """
    if count == 1:
        return rules.recomputed(lambda operands: dense.attend(call, operands)[0])(operands)
    queries, keys = call.shape[-2:]
    size = math.ceil(queries / count)
    left, right = _reach(call)
    has_queries = jax.tree.map(lambda x: x.shape[-2] == queries, operands)
    per_key = {name: False for name in dense.PER_KEY if getattr(operands, name) is not None}
    per_query = jax.tree.leaves(has_queries._replace(**per_key))
    leaves, structure = jax.tree.flatten(operands)
    # What all chunks share is widened, so that their cotangents add up in float32.
    shared = [None if own else _widened(x) for x, own in zip(leaves, per_query, strict=True)]
    stacks = [
        _stacked(x, count, size) if own and is_float(x) else None
        for x, own in zip(leaves, per_query, strict=True)
    ]

    def attend_chunk(width: int, first: Array, chunks: list[Array | None]) -> Array:
        def at_chunk(x: Array, shared: Array | None, chunk: Array | None) -> Array:
            if shared is not None:
                return shared
            # A slice copies no mask or bias, but its cotangent would have the size of the whole.
            sliced = lax.dynamic_slice_in_dim(lax.stop_gradient(x), first, size, x.ndim - 2)
            return sliced if chunk is None else rules.stand_in(sliced, chunk)

        own = jax.tree.unflatten(structure, map(at_chunk, leaves, shared, chunks))
        first_key = jnp.clip(first - left, 0, keys - width)
        return dense.attend(call, own.at_keys(first_key, width), first, first_key)[0]

    widths = _widths(count, size, keys, left, right)
    distinct = sorted(set(widths))
    forms = [rules.recomputed(functools.partial(attend_chunk, width)) for width in distinct]
    which = jnp.array([distinct.index(width) for width in widths], jnp.int32)
    firsts = jnp.minimum(lax.iota(jnp.int32, count) * size, queries - size)
    with without_scan3():
        results = lax.map(lambda x: lax.switch(x[0], forms, *x[1:]), (which, firsts, stacks))
    return _joined(results, queries)


def _reach(call: Call) -> tuple[int, int]:
    """How far to the left and to the right of a query its keys must be scored."""
    length, traits = max(call.shape[-2:]), call.options.traits
    # A user's hooks may read the number of keys or their places, so they are given whole rows.
    is_entmax = traits.alpha is not None and not traits.draws_sample
    return call.limits.reach(length) if is_entmax else (length, length)


def _widths(count: int, size: int, keys: int, left: int, right: int) -> list[int]:
    """How many keys each chunk scores. Runs of chunks share a number."""
    window = min(keys, size + left + right)
    if window <= keys / 2:
        return [window] * count
    run = max(_FEWEST_CHUNKS_IN_A_RUN, math.ceil(count / _MOST_WIDTHS))
    return [min(window, (chunk // run + 1) * run * size + right) for chunk in range(count)]


def _stacked(x: Array, count: int, size: int) -> Array:
    """`[count, ..., size, C]`. The last chunk overlaps the one before, so all have one size."""
    chunks = x[..., : (count - 1) * size, :].reshape(*x.shape[:-2], count - 1, size, x.shape[-1])
    return jnp.concatenate([jnp.moveaxis(chunks, -3, 0), x[None, ..., -size:, :]])


def _joined(chunks: Array, queries: int) -> Array:
    """The inverse of `_stacked`."""
    count, *others, size, width = chunks.shape
    leading = jnp.moveaxis(chunks[:-1], 0, -3).reshape(*others, (count - 1) * size, width)
    return jnp.concatenate([leading, chunks[-1, ..., count * size - queries :, :]], axis=-2)


def _widened(x: Array) -> Array:
    return x.astype(working_dtype(x.dtype)) if is_float(x) else x

"""Attention in memory that is linear in the length, a chunk of queries at a time."""

import functools
import itertools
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
_MOST_BANDS = 5
_FEWEST_CHUNKS_IN_A_BAND = 4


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
    is_own = has_queries._replace(**per_key)
    # What all chunks share is widened, so that their cotangents add up in float32.
    operands = jax.tree.map(lambda x, own: x if own else _widened(x), operands, is_own)

    def band(chunks: range, end: int) -> Array:
        """These chunks, which see no key from `end` on."""
        # A mask or bias would be copied, so its keys are picked in each chunk.
        views = is_own, operands, operands.at_keys(0, end)
        seen = jax.tree.map(lambda own, whole, cut: whole if own else cut, *views)
        leaves, structure = jax.tree.flatten(seen)
        width, per_query = min(end, size + left + right), jax.tree.leaves(is_own)
        stacks = [
            _stacked(x, count, size)[chunks.start : chunks.stop] if own and is_float(x) else None
            for x, own in zip(leaves, per_query, strict=True)
        ]

        @rules.recomputed
        def attend_chunk(first: Array, stacks: list[Array | None]) -> Array:
            def at_chunk(x: Array, own: bool, chunk: Array | None) -> Array:
                if not own:
                    return x
                # A slice copies no mask or bias, but its cotangent would have the whole one's size.
                sliced = lax.dynamic_slice_in_dim(lax.stop_gradient(x), first, size, x.ndim - 2)
                return sliced if chunk is None else rules.stand_in(sliced, chunk)

            own = jax.tree.unflatten(structure, map(at_chunk, leaves, per_query, stacks))
            first_key = jnp.clip(first - left, 0, end - width)
            return dense.attend(call, own.at_keys(first_key, width), first, first_key)[0]

        firsts = jnp.minimum(jnp.asarray(chunks, jnp.int32) * size, queries - size)
        with without_scan3():
            return lax.map(lambda args: attend_chunk(*args), (firsts, stacks))

    bands = _bands(count, size, keys, left, right)
    return _joined(jnp.concatenate([band(*each) for each in bands]), queries)


def _reach(call: Call) -> tuple[int, int]:
    """How far to the left and to the right of a query its keys must be scored."""
    length, traits = max(call.shape[-2:]), call.options.traits
    # A user's hooks may read the number of keys or their places, so they are given whole rows.
    is_entmax = traits.alpha is not None and not traits.draws_sample
    return call.limits.reach(length) if is_entmax else (length, length)


def _bands(count: int, size: int, keys: int, left: int, right: int) -> list[tuple[range, int]]:
    """Runs of chunks, each with the end of the keys that it sees."""
    # A narrow window saves more than bands would.
    is_narrow = size + left + right <= keys / 2
    step = count if is_narrow else max(_FEWEST_CHUNKS_IN_A_BAND, math.ceil(count / _MOST_BANDS))

    def end(chunk: int) -> int:
        return min(keys, (chunk // step + 1) * step * size + right)

    runs = [(list(run), stop) for stop, run in itertools.groupby(range(count), end)]
    return [(range(run[0], run[-1] + 1), stop) for run, stop in runs]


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

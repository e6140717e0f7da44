"""Scores queries against keys, and chooses, one chunk of queries at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.arithmetic.products import Products, pairwise
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.temperature import Auto
from jax_relax._selection.choice import Choice, Outcome
from jax_relax._selection.distances import Distances
from jax_relax._selection.options import Options
from jax_relax._selection.readout import Table
from jax_relax._selection.tables import PyTree

# A chunk should stay in a CPU's cache, and outlast the launch of an accelerator's kernels.
_SCORES_PER_CHUNK_ON_CPU = 2**21
_SCORES_PER_CHUNK = 2**25
_ASSUMED_SYMBOLIC_SIZE = 2**15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """The scores of the queries against the keys, never all formed at once.

    A query or key that was not finite is zeroed, and comes back as a NaN that is added to its
    scores, where a mask can drop it.
    """

    queries: Array  # [*queries, D]
    keys: Table | Distances  # [N, D]
    query_nan: Array  # [*queries, 1]
    key_nan: Array  # [1, N]
    options: Options
    products: Products = dataclasses.field(metadata={"static": True})
    chunk_size: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, queries: Array, keys: Array, options: Options, *, score: str, chunk_size: int | None
    ) -> Self:
        dtype, maskable = working_dtype(queries.dtype, keys.dtype), options.where is not None
        products = Products.of(options.precision, queries.dtype, keys.dtype)
        asked, table = (Table.of(x.astype(dtype), maskable=maskable) for x in (queries, keys))
        nans = nan_where(asked.tainted, dtype)[..., None], nan_where(table.tainted, dtype)[None]
        scored = Distances.of(table.finite, _usable(table, options)) if score == "l2" else table
        options = dataclasses.replace(options, key=_threefry(options.key))
        return cls(asked.finite, scored, *nans, options, products, chunk_size)

    def outcome(self) -> Outcome:
        """The hard choice of each query."""
        options = self.options
        if isinstance(options.temperature, Auto) and not options.traits.draws_sample:
            # The best key is the same at any temperature, so none is fitted.
            options = dataclasses.replace(options, temperature=jnp.ones((), self.queries.dtype))
        return dataclasses.replace(self, options=options).map(lambda choice: choice.outcome)

    def map(self, read: Callable[[Choice], PyTree]) -> PyTree:
        """Stacks `read(choice)` over the queries. The backward pass scores each chunk again."""
        shape, classes = self.options.axes.batch_shape, self.options.axes.num_classes
        count = math.prod(shape)
        # A hard read has no forward pass over the weights in which to save a fitted temperature.
        recomputed = rules.recomputed if self.options.hard else rules.recomputed_unless_saved
        read_chunk = recomputed(functools.partial(self._read_chunk, read))

        def in_chunks(size: int) -> PyTree:
            chunks = -(-count // size)
            if isinstance(count, int):
                size = -(-count // chunks) if count else 1
            # The last query fills up the last chunk.
            positions = jnp.minimum(lax.iota(jnp.int32, chunks * size), count - 1)
            with without_scan3():
                results = lax.map(read_chunk, positions.reshape(chunks, size))
            own = lax.iota(jnp.int32, count).reshape(shape)
            return jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:])[own], results)

        if self.chunk_size:
            return in_chunks(self.chunk_size)
        return by_platform(in_chunks, count, classes)

    def _read_chunk(self, read: Callable[[Choice], PyTree], positions: Array) -> PyTree:
        options, axes = self.options, self.options.axes
        rows_of = functools.partial(_rows_at, positions, axes.batch_shape)
        _, temperature, where = per_query = jax.tree.map(
            lambda x: rows_of(axes.merge(jnp.asarray(x))),
            (options.method, options.temperature, options.where),
        )
        queries = jnp.broadcast_to(rows_of(self.queries), (len(positions), self.queries.shape[-1]))
        if isinstance(self.keys, Table):
            scores = pairwise(self.products.scores, queries, self.keys.finite)
        else:
            keep = None if where is None else where.astype(bool)
            known = None if isinstance(temperature, Auto) else temperature.astype(queries.dtype)
            scores = self.keys.scores(self.products, queries, keep, known)
        scores = scores + self.key_nan + rows_of(self.query_nan)

        def one_query(position: Array, scores: Array, own: tuple[Any, ...]) -> PyTree:
            method, temperature, where = own
            # Keyed by position, a query's noise does not depend on its chunk.
            key = None if options.key is None else jax.random.fold_in(options.key, position)
            one_row = ClassAxes.of(axes.class_shape, -1)
            its = dataclasses.replace(
                options, method=method, temperature=temperature, where=where, key=key, axes=one_row
            )
            return read(Choice.make(its.logits(scores), its))

        shared = jax.tree.map(lambda x: x[0] if len(x) == 1 else x, per_query)
        in_axes = jax.tree.map(lambda x: None if len(x) == 1 else 0, per_query)
        return jax.vmap(one_query, (0, 0, in_axes))(positions, scores, shared)


def by_platform(in_chunks: Callable[[int], PyTree], count: int, scores_each: int) -> PyTree:
    """`in_chunks(size)`, for the size of a chunk of `count` items that suits the platform."""
    if not isinstance(scores_each, int):
        scores_each = _ASSUMED_SYMBOLIC_SIZE
    small, large = (max(1, n // scores_each) for n in (_SCORES_PER_CHUNK_ON_CPU, _SCORES_PER_CHUNK))
    if isinstance(count, int) and count <= small:
        return in_chunks(small)
    return platforms.on_cpu(lambda: in_chunks(small), lambda: in_chunks(large))


def _rows_at(positions: Array, shape: tuple[int, ...], x: Array) -> Array:
    """Some queries' rows of `[*queries, C]`, or a single row if all queries share it."""
    if 0 in shape:
        return jnp.ones((1, x.shape[-1]), x.dtype)  # Traced for an empty batch, and never run.
    if all(size == 1 for size in x.shape[:-1]):
        return x.reshape(1, x.shape[-1])
    steps = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return x[tuple(positions // step % size for step, size in zip(steps, x.shape, strict=False))]


def _usable(keys: Table, options: Options) -> Array:
    """The finite keys that some query may choose."""
    keep = None if options.where is None else options.axes.merge(options.where.astype(bool))
    if keep is None or keep.shape[-1] == 1:
        return ~keys.tainted
    return ~keys.tainted & keep.any(axis=range(keep.ndim - 1))


def _threefry(key: Array | None) -> Array | None:
    """Under `vmap`, the other generators draw a whole chunk's noise from its first key."""
    if key is None or jax.random.key_impl(key) == "threefry2x32":
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")

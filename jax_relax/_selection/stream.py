"""Scores queries against keys, and chooses, one chunk of queries at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import platforms, rules
from jax_relax._core.axes import ClassAxes
from jax_relax._core.checks import working_dtype
from jax_relax._core.logits import nan_where
from jax_relax._core.products import Products
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options
from jax_relax._selection.readout import Table
from jax_relax._selection.tables import PyTree

_KEYS_SAMPLED_FOR_ORIGIN = 31
# A chunk should stay in a CPU's cache, and outlast the launch of an accelerator's kernels.
_SCORES_PER_CHUNK_ON_CPU = 2**21
_SCORES_PER_CHUNK = 2**25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """The scores `queries @ keys.finite.T + key_bias + query_bias`, never all formed at once.

    The biases hold a NaN for each query or key that was not finite, where a mask can drop it.
    """

    queries: Array  # [*queries, D]
    keys: Table  # [N, D]
    query_bias: Array  # [*queries, 1]
    key_bias: Array  # [N]
    options: Options
    products: Products = dataclasses.field(metadata={"static": True})
    chunk_size: int | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, queries: Array, keys: Array, options: Options, *, score: str, chunk_size: int | None
    ) -> Self:
        """For `"l2"` it drops `-|query|^2`, which no choice depends on."""
        dtype, maskable = working_dtype(queries.dtype, keys.dtype), options.where is not None
        products = Products.of(options.precision, queries.dtype, keys.dtype)
        asked, table = (Table.of(x.astype(dtype), maskable=maskable) for x in (queries, keys))
        queries = asked.finite
        query_bias = nan_where(asked.tainted, dtype)[..., None]
        key_bias = nan_where(table.tainted, dtype)
        if score == "l2":
            # Once shifted, the operands no longer fit half precision.
            products = Products(options.precision)
            origin = _origin(table, options)
            queries = 2 * (queries - jnp.broadcast_to(origin, queries.shape))
            table = table._replace(cleaned=table.cleaned - origin[None])
            key_bias -= jnp.sum(jnp.square(table.finite), axis=-1)
        return cls(queries, table, query_bias, key_bias, options, products, chunk_size)

    def map(self, read: Callable[[Choice], PyTree]) -> PyTree:
        """Stacks `read(choice)` over the queries. The backward pass scores each chunk again."""
        options = self.options
        shape, count = options.axes.batch_shape, math.prod(options.axes.batch_shape)
        one_row = ClassAxes.of(options.axes.class_shape, -1)
        leaves, structure = jax.tree.flatten((options.method, options.temperature, options.where))
        leaves = [options.axes.merge(jnp.asarray(leaf)) for leaf in leaves]

        @rules.recomputed
        def one_query(position: Array) -> PyTree:
            def at_query(x: Array) -> Array:
                return _row_at(x, jnp.unravel_index(position, shape))

            method, temperature, where = jax.tree.unflatten(structure, map(at_query, leaves))
            # Keyed by position, a query's noise does not depend on its chunk.
            key = None if options.key is None else jax.random.fold_in(options.key, position)
            own = dataclasses.replace(
                options, method=method, temperature=temperature, where=where, key=key, axes=one_row
            )
            scores = self.products.scores(self.keys.finite, at_query(self.queries))
            scores += self.key_bias + at_query(self.query_bias)
            return read(Choice.make(own.logits(scores), own))

        def in_chunks(scores_per_chunk: int) -> Callable[[], PyTree]:
            size = self.chunk_size or max(1, scores_per_chunk // options.axes.num_classes)
            return lambda: lax.map(one_query, jnp.arange(count), batch_size=size)

        small = in_chunks(_SCORES_PER_CHUNK_ON_CPU)
        if self.chunk_size or count * options.axes.num_classes <= _SCORES_PER_CHUNK_ON_CPU:
            results = small()
        else:
            results = platforms.on_cpu(small, in_chunks(_SCORES_PER_CHUNK))
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


def _row_at(x: Array, coordinates: tuple[Any, ...]) -> Array:
    """One query's row of `[*queries, C]`, without expanding the axes that broadcast."""
    if 0 in x.shape[:-1]:
        return jnp.zeros(x.shape[-1:], x.dtype)  # Traced for an empty batch, and never run.
    return x[tuple(0 if size == 1 else i for i, size in zip(coordinates, x.shape, strict=False))]


def _origin(keys: Table, options: Options) -> Array:
    """A point among the keys, about which `2 q.k - |k|^2` does not cancel.

    It is the median of a few usable keys, since one stray key would drag a mean away.
    """
    usable = ~keys.tainted
    if options.where is not None:
        keep = options.axes.merge(options.where.astype(bool))
        usable &= keep.any(axis=range(keep.ndim - 1))
    found, picks = lax.top_k(usable.astype(jnp.float32), min(len(usable), _KEYS_SAMPLED_FOR_ORIGIN))
    # The usable keys sort first.
    sample = jnp.sort(jnp.where(found[:, None] > 0, keys.cleaned[picks], jnp.inf), axis=0)
    count = jnp.sum(found > 0)
    return jnp.where(count > 0, sample[count // 2], 0)

"""Scores and gathers in one streamed operation."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_count, check_real, result_dtype
from jax_relax._core.arithmetic.products import Products
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.mapped import MappedChunks
from jax_relax._selection.options import Options
from jax_relax._selection.readout import Table, blend, read_hard, steer
from jax_relax._selection.stream import Stream
from jax_relax._selection.tables import PyTree, check_values, map_tables, table_specs


def lookup(
    queries: ArrayLike,
    keys: ArrayLike,
    values: PyTree | None = None,
    *,
    score: Literal["dot", "l2"] = "dot",
    chunk_size: int | None = None,
    method: str | Method = "softmax",
    temperature: Temperature | None = None,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
    precision: lax.PrecisionLike = None,
) -> PyTree:
    """The value whose key best matches each query, without ever holding all the scores.

    It equals `gather(values, scores, ...)`, in distribution for the methods that draw noise, with
    `scores = queries @ keys.T` for `"dot"` and `-|query - key|^2` for `"l2"`. Both passes work
    through the queries a chunk at a time. Queries, keys, values and temperature all receive
    gradients. A `vmap` over the queries is taken in chunks too, unless a `jit` lies between, or a
    `grad` with `forward_mode=True`.

    `"l2"` is as exact as distances computed directly, and finds the nearest key even where their
    squares overflow or vanish. It takes a matrix product, and computes them directly only for the
    queries whose choice or weights its rounding could change. A `precision` below the default gives
    that exactness up.

    Each leaf of `values` that is soft or differentiated scores the keys once more, so join float
    leaves into one array where speed matters. For the winning indices, pass `jnp.arange(N)`.

    Rabe and Staats (2021),
    [Self-attention Does Not Need O(n^2) Memory](https://arxiv.org/abs/2112.05682).

    Args:
        queries: `[*queries, D]`.
        keys: `[N, D]`. Masked keys may hold NaN. For a batch of tables, `vmap` the call.
        values: An array `[N, *features]`, or a pytree of them. The keys by default.
        score: `"dot"` or `"l2"`.
        chunk_size: How many queries to score at once. It trades memory for speed and never
            changes the samples. By default it follows from `N`, and is larger on an accelerator.
        method: As in `one_hot`.
        temperature: As in `one_hot`, against scores of shape `[*queries, N]`. None means `"auto"`
            for `"l2"`, whose scores have the units of the data, and 1 for `"dot"`.
        where: As in `one_hot`; of shape `[N]`, or of the scores' rank.
        hard: If False, return the weighted mean of the values.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.
        precision: As in `gather`. It applies to the scores too, which are in full by default.

    Returns:
        `[*queries, *features]` for each leaf, with dtypes as in `gather`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> codebook = jnp.array([[0.0, 0.0], [1.0, 1.0], [5.0, 5.0]])
        >>> print(rx.lookup(jnp.array([1.2, 0.9]), codebook, score="l2"))
        [1. 1.]
        >>> print(rx.lookup(jnp.array([1.2, 0.9]), codebook, jnp.arange(3), score="dot"))
        2
    """
    queries, keys = check_real("queries", queries), check_real("keys", keys)
    values = None if values is None else check_values(values)
    _check_shapes(queries, keys, values)
    if score not in ("dot", "l2"):
        raise ValueError(f"score must be 'dot' or 'l2', got {score!r}.")
    if temperature is None:
        temperature = "auto" if score == "l2" else 1.0
    shape = queries.shape[:-1] + keys.shape[:1]
    options = Options.check(
        shape, -1, method, temperature, where, hard, key, forward_mode, precision
    )
    if options.where is not None and 1 < options.where.ndim < len(shape):
        raise ValueError(
            f"where of shape {options.where.shape} is ambiguous for scores of shape {shape}. "
            "Pass one flag per key, or give it the scores' rank, as in mask[:, None, :]."
        )
    if chunk_size is not None:
        chunk_size = check_count("chunk_size", chunk_size, limit=math.inf)
    run = functools.partial(_lookup, score=score, chunk_size=chunk_size)
    chunks = MappedChunks(math.prod(shape), chunk_size and chunk_size * shape[-1], forward_mode)
    return chunks.call(run, queries, keys, values, options)


def _check_shapes(queries: Array, keys: Array, values: PyTree | None) -> None:
    if keys.ndim != 2 or queries.shape[-1:] != keys.shape[1:]:
        raise ValueError(
            f"queries must be [*queries, D] and keys [N, D], got shapes {queries.shape} and "
            f"{keys.shape}. For a batch of tables, vmap the call."
        )
    for leaf in jax.tree.leaves(values):
        if leaf.shape[:1] != keys.shape[:1]:
            raise ValueError(
                f"values must have one row per key, got values of shape {leaf.shape} for keys of "
                f"shape {keys.shape}."
            )


def _lookup_specs(queries: Array, keys: Array, values: PyTree | None, *_: Any, **__: Any) -> PyTree:
    return table_specs(keys if values is None else values, spec_of(queries)[:-1], 0)


@compiled(_lookup_specs, static=("score", "chunk_size"))
def _lookup(
    queries: Array,
    keys: Array,
    values: PyTree | None,
    options: Options,
    *,
    score: str,
    chunk_size: int | None,
) -> PyTree:
    values = keys if values is None else values
    stream = Stream.of(queries, keys, options, score=score, chunk_size=chunk_size)
    if options.hard:
        outcome = lax.stop_gradient(stream).outcome()

    def read(leaf: Array) -> Array:
        if options.hard:
            return read_hard(leaf, outcome, _streamed(steer), (stream,), options)
        table = Table.of(leaf, maskable=options.where is not None)
        return _streamed(blend)(options.products(leaf), table, stream).astype(result_dtype(leaf))

    return map_tables(read, values, batch_dims=0)


def _streamed(read: Callable[..., Array]) -> Callable[[Products, Table, Stream], Array]:
    return lambda products, table, stream: stream.map(
        lambda choice: read(products, table, choice.weights(), choice.visible)
    )

"""Lines up a pytree of values `[*batch, N, *features]` with queries `[*batch, *queries]`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jax_relax._core.arguments.checks import unboxed
from jax_relax._core.runtime.sharding import join_specs, spec_of

PyTree = Any


def check_values(values: PyTree) -> PyTree:
    """Returns the pytree with every leaf an array."""
    return jax.tree.map(jnp.asarray, unboxed(values))


def resolve_batch_dims(
    batch_dims: int | None,
    values: PyTree,
    query_shape: tuple[int, ...],
    num_rows: int | None,
    selector: str,
) -> int:
    """Checks `batch_dims`, or infers it when exactly one reading fits the shapes.

    Args:
        batch_dims: As the caller gave it.
        values: A pytree of arrays.
        query_shape: `[*batch, *queries]`.
        num_rows: `N`, if the selecting argument fixes it.
        selector: That argument's name and shape, for messages.
    """
    shapes = [leaf.shape for leaf in jax.tree.leaves(values)]
    if not shapes:
        raise ValueError(f"values holds no arrays, got {values!r}.")

    def fits(count: int, shape: tuple[int, ...]) -> bool:
        return (
            count < len(shape)
            and (shape[count] > 0 if num_rows is None else shape[count] == num_rows)
            and all(a == b or 1 in (a, b) for a, b in zip(shape, query_shape[:count], strict=False))
        )

    def describe(count: int) -> str:
        batch = jnp.broadcast_shapes(shapes[0][:count], query_shape[:count])
        result = batch + query_shape[count:] + shapes[0][count + 1 :]
        return f"batch_dims={count} selects along axis {count} of values and gives shape {result}"

    readings = [n for n in range(len(query_shape) + 1) if all(fits(n, s) for s in shapes)]
    given = f"values of shape {', '.join(map(str, shapes))} and {selector}"
    listed = "; ".join(map(describe, readings))
    if not readings:
        rows = "N at least 1" if num_rows is None else f"N = {num_rows}"
        raise ValueError(
            f"No batch_dims fits {given}. Every array in values must be [*batch, N, *features], "
            f"with {rows} and batch axes that lead both arguments and are equal or 1."
        )
    if batch_dims is None:
        if len(readings) > 1:
            raise ValueError(f"Several readings fit {given}: {listed}. Pass batch_dims.")
        return readings[0]
    try:
        batch_dims = operator.index(batch_dims)
    except TypeError:
        raise TypeError(f"batch_dims must be a Python int or None, got {batch_dims!r}.") from None
    if batch_dims not in readings:
        raise ValueError(f"batch_dims={batch_dims} does not fit {given}. What fits: {listed}.")
    return batch_dims


def map_tables(read: Callable[[Array], Array], values: PyTree, batch_dims: int) -> PyTree:
    """Applies `read`, from `[*batch, N, F]` to `[..., F]`, to leaves of any feature shape."""

    def read_leaf(leaf: Array) -> Array:
        features = leaf.shape[batch_dims + 1 :]
        result = read(leaf.reshape(*leaf.shape[: batch_dims + 1], math.prod(features)))
        return result.reshape(result.shape[:-1] + features)

    return jax.tree.map(read_leaf, values)


def read_rows(table: Array, index: Array) -> Array:
    """The rows of `[*batch, N, F]` at an integer index `[*batch, *queries, 1]`; zero past `N`."""
    read = functools.partial(jnp.take_along_axis, table, axis=-2, mode="fill", fill_value=0)
    return _over_queries(read, index, table)


def mix_rows(product: Callable[[Array, Array], Array], weights: Array, table: Array) -> Array:
    """`[*batch, *queries, N] @ [*batch, N, F]`, by one of the `Products`."""
    return _over_queries(lambda weights: product(weights, table), weights, table)


def per_query(x: Array, rank: int) -> Array:
    """`[*batch, N]` with query axes of size 1 inserted, up to `rank`."""
    return jnp.expand_dims(x, range(x.ndim - 1, rank - 1))


def _over_queries(read: Callable[[Array], Array], x: Array, table: Array) -> Array:
    """Applies `read` to `[*batch, *queries, C]` with its query axes merged into one."""
    batch, queries = x.shape[: table.ndim - 2], x.shape[table.ndim - 2 : -1]
    result = read(x.reshape(*batch, math.prod(queries), x.shape[-1]))
    return result.reshape(result.shape[:-2] + queries + result.shape[-1:])


def table_specs(values: PyTree, query_spec: tuple[Any, ...], batch_dims: int) -> PyTree:
    """The sharding of each result: that of the queries, then that of the leaf's features."""

    def leaf_spec(leaf: Array) -> PartitionSpec:
        spec = spec_of(leaf)
        leading = join_specs(query_spec, spec[:batch_dims])[len(query_spec) :]
        batch = tuple(own or other for own, other in zip(query_spec, leading, strict=False))
        return join_specs(batch + query_spec[batch_dims:], spec[batch_dims + 1 :])

    return jax.tree.map(leaf_spec, values)

"""How results lie on an Explicit mesh."""

from typing import Any

import jax
from jax import Array
from jax.sharding import PartitionSpec


def spec_of(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the Explicit mesh axes that it is sharded over, or None."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def join_specs(leading: tuple[Any, ...], trailing: tuple[Any, ...]) -> PartitionSpec:
    """Concatenates two specs. A mesh axis can serve only once, and `leading` keeps it."""
    used = set(jax.tree.leaves(leading))
    return PartitionSpec(
        *leading, *(None if used & set(jax.tree.leaves(axes)) else axes for axes in trailing)
    )


def broadcast_spec(*arrays: Array) -> PartitionSpec:
    """The sharding of an elementwise result: on each axis, that of the first array to have one."""
    rank = max(x.ndim for x in arrays)
    specs = ((None,) * (rank - x.ndim) + spec_of(x) for x in arrays)
    return PartitionSpec(*(next(filter(None, axes), None) for axes in zip(*specs, strict=True)))

"""Gives a function of kernels what `triton_call` lacks: a rule for `vmap`, and one for a mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_relax._core.derivatives.rules import batched_like

Function = Callable[..., tuple[Array, ...]]


def batched(function: Function, inputs: Sequence[str], outputs: Sequence[str]) -> Function:
    """`function`, run once for a whole `vmap`, and once on each shard of a mesh.

    Args:
        function: Of arrays that have equally many leading axes, in which size 1 broadcasts.
        inputs: For each array, a letter for each of its other axes. A capital marks an axis that
            a kernel needs whole, and XLA may split the rest.
        outputs: Likewise.
    """

    @jax.custom_batching.custom_vmap
    def mapped(*arrays: Array) -> tuple[Array, ...]:
        leading = [f"n{i}" for i in range(arrays[0].ndim - len(inputs[0]))]
        in_axes, out_axes = ([[*leading, *axes] for axes in each] for each in (inputs, outputs))
        results = _per_shard(function, arrays, in_axes, out_axes)
        # Under shard_map, a kernel's results would otherwise count as replicated.
        return tuple(batched_like(result, arrays) for result in results)

    @mapped.def_vmap
    def _(size: int, is_mapped: list[bool], *arrays: Array) -> tuple[Any, tuple[bool, ...]]:
        arrays = tuple(x if flag else x[None] for x, flag in zip(arrays, is_mapped, strict=True))
        return mapped(*arrays), (True,) * len(outputs)

    return mapped


def _per_shard(
    function: Function, arrays: Sequence[Array], in_axes: list[list[str]], out_axes: list[list[str]]
) -> tuple[Array, ...]:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and not mesh.are_all_axes_manual:
        raise ValueError(
            "implementation='fused' cannot run in a shard_map over only some of the mesh's axes. "
            "Map over all of them, or pass implementation='xla'."
        )
    sizes: dict[str, int] = {}
    for x, axes in zip(arrays, in_axes, strict=True):
        sizes.update((axis, size) for axis, size in zip(axes, x.shape, strict=True) if size != 1)
    # An axis that broadcasts is not split with its namesakes.
    in_axes = [
        [
            axis if size == sizes.get(axis, 1) else f"{axis}_{i}"
            for axis, size in zip(axes, x.shape, strict=True)
        ]
        for i, (x, axes) in enumerate(zip(arrays, in_axes, strict=True))
    ]

    def partition(mesh: Mesh, in_types: Any, out_types: Any) -> tuple[Any, ...]:
        splits = _splits(in_axes, [x.sharding.spec for x in in_types])

        def sharding(axes: list[str]) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(splits.get, axes)))

        return mesh, function, tuple(map(sharding, out_axes)), tuple(map(sharding, in_axes))

    rule = " -> ".join(", ".join(map(" ".join, each)) for each in (in_axes, out_axes))
    partitioned = custom_partitioning(lambda *arrays: function(*arrays))
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned(*arrays)


def _splits(in_axes: list[list[str]], specs: list[PartitionSpec]) -> dict[str, Any]:
    """The mesh axes that split each array axis. Where the inputs disagree, the first wins."""
    splits: dict[str, Any] = {}
    for axes, spec in zip(in_axes, specs, strict=True):
        for axis, names in zip(axes, spec, strict=False):
            if names is not None and axis.isupper():
                raise ValueError(
                    "implementation='fused' needs each row of classes, or each head's sequence, "
                    "whole on one device. Shard the batch or the heads, if need be with "
                    "shard_map; or pass implementation='xla'."
                )
            if names is not None and not set(jax.tree.leaves(names)) & set(jax.tree.leaves(splits)):
                splits.setdefault(axis, names)
    return splits

"""Gives indexing the gradient of `gather`, whichever of its many forms it takes."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.products import Products
from jax_relax._selection.readout import Table, steer
from jax_relax._transforms.program.graph import Step, Value
from jax_relax._transforms.relaxation import constants
from jax_relax._transforms.relaxation.shadows import attach


@dataclasses.dataclass(frozen=True)
class Read:
    """A `gather` or `dynamic_slice` in one form: windows `[*positions, *sizes]` of an operand.

    Attributes:
        operand: The array that is read.
        positions: The shape of the indices.
        sizes: The shape of a window, of the operand's rank.
        starts: For some axes of the operand, where each window starts.
        aligned: For others, the axis of `positions` that runs along them, as a batch axis does.
        window_axes: The axes of the step's result that lie within a window.
        fills: Whether a window that is out of range is dropped, and not clipped.
    """

    operand: Value
    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    starts: dict[int, Value]
    aligned: dict[int, int]
    window_axes: tuple[int, ...]
    fills: bool

    @classmethod
    def of(cls, step: Step) -> Self | None:
        """None for any other step, and for indices that cannot be told apart by axis."""
        if step.name not in ("gather", "dynamic_slice"):
            return None
        (operand, *indices), sizes = step.inputs, tuple(step.params["slice_sizes"])
        if step.name == "dynamic_slice":
            axes = tuple(range(len(sizes)))
            return cls(operand, (), sizes, dict(enumerate(indices)), {}, axes, fills=False)
        numbers, columns = step.params["dimension_numbers"], _columns(indices[0], step)
        if len(columns) != len(numbers.start_index_map):
            return None
        batch = numbers.operand_batching_dims, numbers.start_indices_batching_dims
        return cls(
            operand,
            indices[0].shape[:-1],
            sizes,
            dict(zip(map(int, numbers.start_index_map), columns, strict=True)),
            dict(zip(*batch, strict=True)),
            tuple(map(int, numbers.offset_dims)),
            step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP,
        )

    def with_gradient(
        self,
        result: Array,
        arrays: Mapping[Value, Array],
        shadows: Mapping[Value, Array],
        forward_mode: bool,
    ) -> Array:
        """The step's `result`, with a gradient for the starts that have `shadows`."""
        if result.size == 0:
            return result
        operand, rank = arrays[self.operand], len(self.positions)
        starts, aligned = self._locate(arrays, shadows)

        def steered(windows: Array, starts: dict[int, Array], chosen: list[int]) -> Array:
            for count, dim in enumerate(chosen):
                shadow = shadows[self.starts[dim]].reshape(*self.positions, -1)
                sizes = list(windows.shape[rank:])
                sizes[dim] = shadow.shape[-1]
                others = {d: start for d, start in starts.items() if d != dim}
                # In `table[i, j]`, the rows that j chooses among depend on i in their turn.
                rows = steered(
                    self._windows(operand, others, aligned, sizes), others, chosen[:count]
                )
                windows = _steer(windows, rows, shadow, dim=dim, forward_mode=forward_mode)
            return windows

        trailing = range(rank, result.ndim)
        moved = jnp.moveaxis(result, self.window_axes, trailing)
        chosen = [dim for dim, start in self.starts.items() if start in shadows]
        windows = steered(moved.reshape(self.positions + self.sizes), starts, chosen)
        return jnp.moveaxis(windows.reshape(moved.shape), trailing, self.window_axes)

    def _locate(
        self, arrays: Mapping[Value, Array], shadows: Mapping[Value, Array]
    ) -> tuple[dict[int, Array], dict[int, int]]:
        """`starts` and `aligned`, as small as can be: a table is never copied for each query."""
        starts, aligned = {}, dict(self.aligned)
        for dim, value in self.starts.items():
            start, length = jnp.reshape(arrays[value], self.positions), self.operand.shape[dim]
            axes = [a for a in range(start.ndim) if value in shadows or constants.varies(value, a)]
            if value not in shadows and self.sizes[dim] == length and not self.fills:
                continue
            match axes:
                case [axis] if (
                    (start.shape[axis], self.sizes[dim]) == (length, 1)
                    and axis not in aligned.values()
                    and constants.is_range(value, axis)
                ):
                    aligned[dim] = axis
                case _:
                    kept = (slice(None if a in axes else 1) for a in range(start.ndim))
                    starts[dim] = start[tuple(kept)]
        return starts, aligned

    def _windows(
        self, operand: Array, starts: dict[int, Array], aligned: dict[int, int], sizes: list[int]
    ) -> Array:
        """`[*positions, *sizes]`, with size 1 for the positions that all read the same window."""
        rank = len(self.positions)
        shape = [n if a in aligned.values() else 1 for a, n in enumerate(self.positions)]
        if not starts:
            limits = [operand.shape[d] if d in aligned else size for d, size in enumerate(sizes)]
            operand = lax.slice(operand, [0] * len(sizes), limits)
            batch = sorted(aligned, key=aligned.__getitem__)
            return jnp.moveaxis(operand, batch, range(len(batch))).reshape(*shape, *sizes)
        columns = {dim: start.astype(int) for dim, start in starts.items()}
        columns |= {dim: lax.broadcasted_iota(int, shape, axis) for dim, axis in aligned.items()}
        return lax.gather(
            operand,
            jnp.stack(jnp.broadcast_arrays(*columns.values()), axis=-1),
            lax.GatherDimensionNumbers(tuple(range(rank, rank + len(sizes))), (), tuple(columns)),
            sizes,
            mode="fill" if self.fills else "clip",
            fill_value=0,
        )


def _columns(indices: Value, step: Step) -> list[Value]:
    """The parts `[..., 1]` that indexing joined into the indices of a gather."""
    source = indices.source
    if source is None or source.name != "concatenate" or source.parent is not step.parent:
        return [indices]
    is_joined = source.params["dimension"] == len(indices.shape) - 1
    return source.inputs if is_joined else [indices]


@functools.partial(jax.jit, static_argnames=("dim", "forward_mode"))
def _steer(windows: Array, rows: Array, shadow: Array, *, dim: int, forward_mode: bool) -> Array:
    """Gives the windows the derivatives of `shadow @ rows`, a product along their axis `dim`."""
    rank = shadow.ndim - 1
    batch = [axis for axis in range(rank) if rows.shape[axis] != 1]
    order = [*batch, *(axis for axis in range(rank) if axis not in batch), rank]
    batch_shape, features = [rows.shape[axis] for axis in batch], math.prod(windows.shape[rank:])

    def change(rows: Array, shadow: Array) -> Array:
        rows = jnp.moveaxis(rules.skip_cotangent(rows, forward_mode=forward_mode), rank + dim, rank)
        table = Table.of(rows.reshape(*batch_shape, shadow.shape[-1], features))
        weights = shadow.transpose(order)
        product = steer(Products.for_table(None, rows, forward_mode), table, weights, weights > 0)
        return product.transpose(np.argsort(order).tolist()).reshape(windows.shape)

    return attach(windows, change, rows, shadow, forward_mode=forward_mode)

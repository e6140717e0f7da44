"""Which axes of an operand a primitive treats as batch axes, and where they end up.

Each function takes a step and an operand's position. It maps an axis of that operand to the axis of
the output whose entry `i` depends on the operand's entry `i` alone. Other axes are left out.
"""

import math

import jax.numpy as jnp
from jax import Array

from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait

AxisMap = dict[int, int]


def same(step: Step, position: int) -> AxisMap:
    """For an elementwise primitive."""
    return {axis: axis for axis in range(len(step.inputs[position].shape))}


def leading(step: Step, position: int) -> AxisMap:
    """For a primitive that may add or remove a last axis, as between keys and their data."""
    return {axis: axis for axis in same(step, position) if axis < len(step.outputs[0].shape)}


def unresized(step: Step, position: int) -> AxisMap:
    """For a primitive that cuts or joins along some axes, and keeps the others' sizes."""
    sizes = enumerate(step.inputs[position].shape)
    return {a: a for a, n in sizes if all(value.shape[a] == n for value in step.outputs)}


def across(step: Step, position: int) -> AxisMap:
    """For a primitive that works along the axes that its parameters name, and keeps the rank."""
    return {axis: axis for axis in same(step, position) if axis not in named(step)}


def reduced(step: Step, position: int) -> AxisMap:
    """For a primitive that removes the axes that its parameters name."""
    return {axis: n for n, axis in enumerate(across(step, position))}


def stacked(step: Step, position: int) -> AxisMap:
    """For `stack`."""
    return {axis: axis + (axis >= step.params["axis"]) for axis in same(step, position)}


def broadcast(step: Step, position: int) -> AxisMap:
    """For `broadcast_in_dim`."""
    return dict(enumerate(map(int, step.params["broadcast_dimensions"])))


def transposed(step: Step, position: int) -> AxisMap:
    """For `transpose`."""
    return {int(axis): n for n, axis in enumerate(step.params["permutation"])}


def reshaped(step: Step, position: int) -> AxisMap:
    """An axis survives a reshape if it keeps its size, and as many entries lie before it."""
    before, after = (
        {(n, math.prod(value.shape[:axis])): axis for axis, n in enumerate(value.shape) if n != 1}
        for value in (step.inputs[position], step.outputs[0])
    )
    kept = [] if step.params.get("dimensions") else before.keys() & after.keys()
    return {before[key]: after[key] for key in kept}


def padded(step: Step, position: int) -> AxisMap:
    """For `pad`."""
    return {a: a for a in same(step, position) if not any(step.params["padding_config"][a])}


def pooled(step: Step, position: int) -> AxisMap:
    """For a reduction over windows."""
    sizes, padding = step.params["window_dimensions"], step.params["padding"]
    return {a: a for a in unresized(step, position) if sizes[a] == 1 and not any(padding[a])}


def contracted(step: Step, position: int) -> AxisMap:
    """For `dot_general`, whose output has the batch axes, then the rest of each operand's."""
    summed, batch = step.params["dimension_numbers"]
    free = [[a for a in same(step, n) if a not in (*summed[n], *batch[n])] for n in (0, 1)]
    order = [*batch[position], *[None] * (position * len(free[0])), *free[position]]
    return {int(axis): n for n, axis in enumerate(order) if axis is not None}


def convolved(step: Step, position: int) -> AxisMap:
    """For a convolution: the kernel's output features, and the batch unless that is in groups."""
    specs = step.params["dimension_numbers"]
    before, after = specs[position][0], specs.out_spec[position]
    is_whole = step.inputs[position].shape[before] == step.outputs[0].shape[after]
    return {before: after} if is_whole else {}


def gathered(step: Step, position: int) -> AxisMap:
    """For `gather`: the axes of the indices, those that it reads whole, and its batch axes."""
    numbers, shape = step.params["dimension_numbers"], step.inputs[0].shape
    positions = [a for a in range(len(step.outputs[0].shape)) if a not in numbers.offset_dims]
    if position:
        return dict(enumerate(positions))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = zip((a for a in same(step, 0) if a not in dropped), numbers.offset_dims, strict=True)
    batch = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    whole = {int(a): int(b) for a, b in windows if step.params["slice_sizes"][a] == shape[a]}
    return whole | {int(a): positions[b] for a, b in batch}


def scattered(step: Step, position: int) -> AxisMap:
    """For the scatters, whose operands are the target, the indices and the updates."""
    if position == 0:
        return same(step, 0)
    numbers, (target, _, updates) = step.params["dimension_numbers"], step.inputs
    batch = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    if position == 1:
        return {int(a): int(b) for a, b in batch}
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in same(step, 0) if axis not in dropped)
    windows = zip(numbers.update_window_dims, kept, strict=True)
    positions = [axis for axis in same(step, 2) if axis not in numbers.update_window_dims]
    whole = {int(a): b for a, b in windows if updates.shape[a] == target.shape[b]}
    return whole | {positions[a]: int(b) for a, b in batch}


def named(step: Step) -> tuple[int, ...]:
    """The axes that a step's parameters name."""
    (given,) = (v for k, v in step.params.items() if k.startswith(("ax", "dimension")))
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def laid_out_from(value: Value, user: Step | None = None) -> tuple[Value, AxisMap]:
    """The array of which `value` is a broadcast or transpose, and where its axes have gone.

    If there is a `user`, that array is one which it sees.
    """
    step = value.made_by(Trait.RELAYOUT)
    if step is not None and (user is None or user.sees(step)):
        axes, operand = step.rule.axes(step, 0), step.inputs[0]
        is_whole = all(axis in axes for axis, size in enumerate(operand.shape) if size != 1)
        if is_whole and operand.is_inexact == value.is_inexact:
            origin, earlier = laid_out_from(operand, user)
            return origin, then(earlier, axes)
    return value, {axis: axis for axis in range(len(value.shape))}


def then(first: AxisMap, second: AxisMap) -> AxisMap:
    """Where the axes end up that survive both maps."""
    return {a: second[b] for a, b in first.items() if b in second}


def relaid(x: Array, axes: AxisMap, rank: int, *, trailing: int = 0) -> Array:
    """Moves the axes of `x` to their places among `rank`. Those left out must have size 1."""
    leading = x.ndim - trailing
    kept = sorted((axis for axis in axes if axis < leading), key=axes.__getitem__)
    dropped = [axis for axis in range(leading) if axis not in kept]
    x = x.transpose(*dropped, *kept, *range(leading, x.ndim)).squeeze(tuple(range(len(dropped))))
    return jnp.expand_dims(x, sorted({*range(rank)} - {axes[axis] for axis in kept}))

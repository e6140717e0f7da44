"""What is known of a value before the program runs: literals, ranges and their broadcasts."""

import jax
import numpy as np
from jax import Array, lax

from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.tracing.call import is_traced
from jax_relax._transforms.tracing.graph import Step, Value

# Constants of interest are a few steps from a literal. Anything deeper is data.
_MAX_DEPTH = 10
_MASKING = 1e3


def apply_elementwise(step: Step, operands: list[np.ndarray]) -> np.ndarray | None:
    """Runs a step in NumPy, if it is one of the few that are understood."""
    if (function := rule_of(step).numpy) is None:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(function(*operands)).astype(step.outputs[0].aval.dtype)


def known(value: Value, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """The contents of a value, with size 1 on broadcast axes, or None if they are data."""
    step = value.source
    if step is None:
        hidden = value.constant is None or is_traced(value.constant)
        opaque = jax.dtypes.issubdtype(value.aval.dtype, jax.dtypes.extended)
        return None if hidden or opaque else np.asarray(value.constant)
    if step.name == "iota":
        return _range(value.shape, step.params["dimension"])
    if depth == 0 or not (rule_of(step).numpy or step.name in ("broadcast_in_dim", "reshape")):
        return None
    if len(step.outputs) > 1:
        return known(step.inputs[step.outputs.index(value)], depth - 1)
    operands = []
    for operand in step.inputs:
        if (contents := known(operand, depth - 1)) is None:
            return None
        operands.append(contents)
    if step.name == "broadcast_in_dim":
        sizes = dict(zip(step.params["broadcast_dimensions"], operands[0].shape, strict=True))
        return operands[0].reshape([sizes.get(axis, 1) for axis in range(len(value.shape))])
    if step.name == "reshape":
        full = np.broadcast_to(operands[0], step.inputs[0].shape)
        return None if step.params["dimensions"] else full.reshape(value.shape)
    return apply_elementwise(step, operands)


def known_scalar(value: Value) -> np.ndarray | None:
    """The one number that fills a value, if it is known."""
    contents = known(value)
    return contents.reshape(()) if contents is not None and contents.size == 1 else None


def is_range(value: Value, axis: int) -> bool:
    """Whether a value is known to count 0, 1, 2, ... along `axis`."""
    contents = known(value)
    return contents is not None and bool(np.all(contents == _range(value.shape, axis)))


def is_masking(value: Value) -> bool:
    """Whether a value is a constant such as `-1e9`, whose size must not scale a gradient."""
    fill = known_scalar(value) if value.is_inexact else None
    return fill is not None and not abs(fill.item()) < _MASKING


def varies(value: Value, axis: int) -> bool:
    """Whether a value may differ along `axis`. A scalar, as an operand, differs along none."""
    step = value.source
    if not value.shape or value.shape[axis] == 1:
        return False
    if step is not None and step.name == "convert_element_type":
        return varies(step.inputs[0], axis)
    if step is not None and step.name == "broadcast_in_dim":
        kept = step.params["broadcast_dimensions"]
        return axis in kept and varies(step.inputs[0], kept.index(axis))
    return True


def unbroadcast(value: Value, contents: Array) -> Array:
    """The contents of a value, with size 1 on the axes along which they cannot differ."""
    limits = [size if varies(value, a) else min(size, 1) for a, size in enumerate(value.shape)]
    return lax.slice(contents, [0] * len(limits), limits)


def _range(shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.arange(shape[axis]).reshape([n if a == axis else 1 for a, n in enumerate(shape)])

"""What is known of a value before the program runs: literals, ranges and their broadcasts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_relax._transforms.program.graph import Step, Value
from jax_relax._transforms.program.tracing import is_traced

# The integer and boolean primitives with which indexing wraps, clips and checks an index.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rem": np.fmod,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda x: x,
}

# These change where an array lives or what it is called, and not what it holds.
IDENTITIES = frozenset(
    {
        "copy",
        "name",
        "device_put",
        "sharding_constraint",
        "reshard",
        "pvary",
        "optimization_barrier",
    }
)

# Constants of interest are a few steps from a literal. Anything deeper is data.
_MAX_DEPTH = 10


def apply_elementwise(step: Step, operands: list[np.ndarray]) -> np.ndarray | None:
    """Runs a step in NumPy, if it is one of the few that are understood."""
    if step.name not in _ELEMENTWISE:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ELEMENTWISE[step.name](*operands)).astype(step.outputs[0].aval.dtype)


def known(value: Value, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """The contents of a value, with size 1 on broadcast axes, or None if they are data."""
    step = value.source
    if step is None:
        hidden = value.constant is None or is_traced(value.constant)
        opaque = jax.dtypes.issubdtype(value.aval.dtype, jax.dtypes.extended)
        return None if hidden or opaque else np.asarray(value.constant)
    if step.name == "iota":
        return _range(value.shape, step.params["dimension"])
    if depth == 0 or step.name not in {*_ELEMENTWISE, *IDENTITIES, "broadcast_in_dim", "reshape"}:
        return None
    operands = []
    for operand in step.inputs:
        if (contents := known(operand, depth - 1)) is None:
            return None
        operands.append(contents)
    if step.name in IDENTITIES:
        return operands[step.outputs.index(value)]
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


def _range(shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.arange(shape[axis]).reshape([n if a == axis else 1 for a, n in enumerate(shape)])

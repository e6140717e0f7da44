"""What is known of a value before the program runs: literals, ranges and their broadcasts."""

import functools
import itertools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait

# Constants of interest are a few steps from a literal. Anything deeper is data.
_MAX_DEPTH = 10
_SCALARS = weakref.WeakKeyDictionary[Value, np.ndarray | None]()


def apply_elementwise(step: Step, operands: list[Any], dtype: Any = None) -> Any:
    """Runs a step in NumPy. It is None unless the step's rule says how."""
    if step.rule.numpy is None:
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(step.rule.numpy(*operands, **step.params))
        return result.astype(dtype or step.outputs[0].aval.dtype)


def known(value: Value, depth: int = _MAX_DEPTH) -> np.ndarray | None:
    """The contents of a value, with size 1 on broadcast axes, or None if they are data."""
    step = value.source
    if step is None:
        is_hidden = isinstance(value.constant, jax.core.Tracer | None) or not value.is_numeric
        return None if is_hidden else np.asarray(value.constant)
    if step.has(Trait.RANGE):
        return _range(value.shape, step.params["dimension"])
    if depth == 0 or not (step.rule.numpy or step.has(Trait.RELAYOUT)):
        return None
    operands = []
    for operand in step.inputs[value.position :][:1] if step.has(Trait.SEPARATE) else step.inputs:
        if (contents := known(operand, depth - 1)) is None:
            return None
        operands.append(contents)
    if step.rule.numpy:
        return apply_elementwise(step, operands, value.aval.dtype)
    axes, contents = step.rule.axes(step, 0), operands[0]
    kept = [axis for axis, size in enumerate(contents.shape) if size != 1]
    if not axes.keys() >= set(kept):
        return None
    sizes = {axes[axis]: contents.shape[axis] for axis in kept}
    contents = np.moveaxis(contents, sorted(kept, key=axes.__getitem__), range(len(kept)))
    return contents.reshape([sizes.get(axis, 1) for axis in range(len(value.shape))])


def known_scalar(value: Value) -> np.ndarray | None:
    """The one number that fills a value, if it is known."""
    if value not in _SCALARS:  # A causal mask has a million entries, and is asked about often.
        contents = known(value)
        first = None if contents is None or not contents.size else np.asarray(contents.flat[0])
        is_filled = contents is not None and (contents.size == 1 or np.all(contents == first))
        _SCALARS[value] = first if is_filled else None
    return _SCALARS[value]


def limits(value: Value) -> tuple[float, float]:
    """Bounds on its entries, by interval arithmetic. They are infinite where nothing is known."""
    anything = -np.inf, np.inf

    @functools.cache
    def of(value: Value, depth: int) -> tuple[float, float]:
        step = value.defined.source
        if step is None or not depth or not jnp.issubdtype(value.aval.dtype, jnp.floating):
            contents = np.array([0, 1]) if value.is_bool else known(value)
            return anything if contents is None else _span(contents)
        if step.has(Trait.ABS, Trait.SQUARE) or (
            step.has(Trait.PRODUCT) and step.inputs[0] is step.inputs[1]
        ):
            return 0, np.inf
        if step.moved and not step.indices:
            return _span([of(part, depth - 1) for part in step.moved])
        if not step.has(Trait.MONOTONE, Trait.CLIP, Trait.SUM):
            return anything
        parts = [np.array(of(part, depth - 1), float) for part in step.inputs]
        if step.has(Trait.SUM):
            return (0, np.inf) if parts[0][0] >= 0 else anything
        corners = [apply_elementwise(step, list(x), float) for x in itertools.product(*parts)]
        # A root or a divisor is monotone only from 0 up. Where `0 * inf` is NaN, others bound it.
        is_broken = step.has(Trait.SINGULAR) and not step.has(Trait.EXP) and parts[-1][0] < 0
        return anything if is_broken else _span([x for x in corners if not np.isnan(x)])

    return of(value, _MAX_DEPTH)


def is_range(value: Value, axis: int) -> bool:
    """Whether a value is known to count 0, 1, 2, ... along `axis`."""
    contents = known(value)
    return contents is not None and bool(np.all(contents == _range(value.shape, axis)))


def is_uniform(value: Value) -> bool:
    """Whether all its entries are one number, though that may be traced."""
    is_broadcast = not any(varies(value, axis) for axis in range(len(value.shape)))
    return is_broadcast or known_scalar(value) is not None


def varies(value: Value, axis: int) -> bool:
    """Whether a value may differ along `axis`. A scalar, as an operand, differs along none."""
    if not value.shape or value.shape[axis] == 1:
        return False
    if (step := value.made_by(Trait.CAST, Trait.BROADCAST)) is None:
        return True
    return any(varies(step.inputs[0], a) for a, b in step.rule.axes(step, 0).items() if b == axis)


def unbroadcast(value: Value, contents: Array) -> Array:
    """The contents of a value, with size 1 on the axes along which they cannot differ."""
    limits = [size if varies(value, a) else min(size, 1) for a, size in enumerate(value.shape)]
    return lax.slice(contents, [0] * len(limits), limits)


def _span(numbers: Any) -> tuple[float, float]:
    numbers = np.asarray(numbers) + 0.0  # So that no divisor starts at -0.
    is_known = numbers.size and not np.iscomplexobj(numbers) and not np.isnan(numbers).any()
    return (float(numbers.min()), float(numbers.max())) if is_known else (-np.inf, np.inf)


def _range(shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.arange(shape[axis]).reshape([n if a == axis else 1 for a, n in enumerate(shape)])

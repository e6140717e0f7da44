"""Integer and boolean primitives as functions of floats, which have a gradient."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._elementwise.where import where
from jax_relax._transforms.tracing.graph import Step


def unchanged(step: Step, *args: Array) -> Array:
    """For a primitive that takes floats as it is."""
    return step.bind(*args)[0]


def logical(step: Step, a: Array, b: Any = None) -> Array:
    """Logic on flags, as the polynomial that agrees with it at 0 and 1."""
    match step.name:
        case "not":
            return 1 - a
        case "and":
            return lax.mul(a, b)
        case "or":
            return 1 - lax.mul(1 - a, 1 - b)
        case "reduce_and":
            return a.prod(step.params["axes"])
        case "reduce_or":
            return 1 - (1 - a).prod(step.params["axes"])
    differ = lax.add(a, b) - 2 * lax.mul(a, b)
    return 1 - differ if step.name == "eq" else differ


def selection(step: Step, which: Array, *cases: Array) -> Array:
    """`select_n`. The gradient of `which` is the gap to the next case."""
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        flags = which if len(cases) == 2 else jnp.clip(which - number, 0, 1)
        result = where(flags, case, result, forward_mode=True)
    return result


def product(step: Step, a: Array, b: Array) -> Array:
    """`dot_general`."""
    return lax.dot_general(a, b, step.params["dimension_numbers"], step.params["precision"])


def scatter_add(step: Step, target: Array, indices: Array, updates: Array) -> Array:
    """The primitive holds its own addition, traced for integers."""
    numbers, mode = step.params["dimension_numbers"], step.params["mode"]
    return lax.scatter_add(target, indices, updates, numbers, mode=mode)

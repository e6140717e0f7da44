"""Integer and boolean primitives as functions of floats, which have a gradient.

Logic is the polynomial that agrees with it at 0 and 1.
"""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._elementwise.where import where
from jax_relax._transforms.graph.program import Step


def unchanged(step: Step, *args: Array) -> Array:
    return step.bind(*args)[0]


def both(step: Step, a: Array, b: Array) -> Array:
    return lax.mul(a, b)


def either(step: Step, a: Array, b: Array) -> Array:
    return 1 - lax.mul(1 - a, 1 - b)


def differ(step: Step, a: Array, b: Array) -> Array:
    return lax.add(a, b) - 2 * lax.mul(a, b)


def same(step: Step, a: Array, b: Array) -> Array:
    return 1 - differ(step, a, b)


def every(step: Step, a: Array) -> Array:
    return a.prod(step.params["axes"])


def some(step: Step, a: Array) -> Array:
    return 1 - every(step, 1 - a)


def selection(step: Step, which: Array, *cases: Array) -> Array:
    """The gradient of `which` is the gap to the next case."""
    result = cases[0]
    for number, case in enumerate(cases[1:]):
        flags = which if len(cases) == 2 else jnp.clip(which - number, 0, 1)
        result = where(flags, case, result, forward_mode=True)
    return result


def dot(step: Step, a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, step.params["dimension_numbers"], step.params["precision"])


def scatter_add(step: Step, target: Array, indices: Array, updates: Array) -> Array:
    """The primitive holds its own addition, traced for integers."""
    numbers, mode = step.params["dimension_numbers"], step.params["mode"]
    return lax.scatter_add(target, indices, updates, numbers, mode=mode)

"""Keeps a branch that was not taken from spoiling a gradient."""

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_vjp
def spare_if(unselected: Array, x: Array) -> Array:
    """`x`. Where it is unselected its cotangent is 0, even if that comes as `0 * inf`.

    A plain select would also lose the second derivative in the selection and `x`.
    """
    return x


spare_if.defvjp(
    lambda unselected, x: (x, unselected),
    lambda unselected, d: (None, jnp.where(unselected & jnp.isnan(d), 0, d)),
)

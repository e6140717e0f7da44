"""The logarithm of the Tsallis entropy, with clean derivatives at its limit."""

import math

import jax.numpy as jnp
from jax import Array

# Enough terms of expm1(y) / y for float64, and for its derivative, on |y| < 1/2.
_SERIES = [1 / math.factorial(n + 1) for n in range(16)]


def deformed_log(log: Array, bend: Array) -> Array:
    """`(x ** bend - 1) / bend` from `log(x)`. It equals that at `bend = 0`, smoothly."""
    exponent = bend * log
    small = jnp.abs(exponent) < 0.5
    # The closed form's derivative in `bend` cancels catastrophically near 0; the series' does not.
    near, series = jnp.where(small, exponent, 0), jnp.zeros_like(exponent)
    for coefficient in reversed(_SERIES):
        series = series * near + coefficient
    return jnp.where(small, log * series, jnp.expm1(exponent) / jnp.where(small, 1, bend))

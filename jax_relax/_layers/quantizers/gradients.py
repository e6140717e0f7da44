"""The two rules that pass a gradient around a quantiser, in place of a relaxation."""

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import broadcast_spec


@compiled(broadcast_spec)
def with_copied_gradient(quantized: Array, inputs: Array) -> Array:
    """Exactly `quantized`, with the derivative of `inputs`."""
    return rules.stand_in(quantized, inputs)


@compiled(broadcast_spec)
def with_rotated_gradient(quantized: Array, inputs: Array) -> Array:
    """Exactly `quantized`, with the derivative of the scaled rotation that takes `inputs` there.

    A zero input has no direction, and its gradient is copied.
    """
    dtype = working_dtype(inputs.dtype)
    x = inputs.astype(dtype)
    source, source_length = _normalized(lax.stop_gradient(x), 0)
    target, target_length = _normalized(lax.stop_gradient(quantized).astype(dtype), 0)
    # Between opposite vectors the bisector is only rounding error. Without it, this reflects.
    bisector, _ = _normalized(source + target, 100 * float(jnp.finfo(dtype).eps))
    rotated = x - 2 * bisector * _dot(bisector, x) + 2 * target * _dot(source, x)
    has_direction = source_length > 0
    scale = target_length / jnp.where(has_direction, source_length, 1)
    return rules.stand_in(
        quantized, jnp.where(has_direction, scale * rotated, x).astype(inputs.dtype)
    )


def _normalized(x: Array, negligible: float) -> tuple[Array, Array]:
    """The unit vectors, or zeros where the length is negligible, and the lengths."""
    length = jnp.sqrt(_dot(x, x))
    return x / jnp.where(length <= negligible, jnp.inf, length), length


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-1, keepdims=True)

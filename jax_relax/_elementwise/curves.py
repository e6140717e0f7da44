"""The built-in maps on two classes, as functions of `z`, the second's score less the first's."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Curve:
    """The second class's weight and its slope, for `|z| < reach`. Beyond that it is 0 or 1."""

    weight: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    reach: float


def _sigmoid_slope(z: Array) -> Array:
    # `p * (1 - p)` would round to 0 for a confident gate.
    odds = jnp.exp(-jnp.abs(z))
    return odds / jnp.square(1 + odds)


def _entmax15_weight(z: Array) -> Array:
    """The weights' square roots differ by `z / 2`. The smaller is found without cancelling."""
    gap = jnp.abs(z) / 2
    smaller = jnp.square((1 - gap) * (1 + gap) / (jnp.sqrt(2 - gap**2) + gap))
    return jnp.where(z > 0, 1 - smaller, smaller)


def _entmax15_slope(z: Array) -> Array:
    return (1 - z / 2) * (1 + z / 2) * lax.rsqrt(8 - z**2)


# Past its reach the sigmoid's slope underflows even in float64.
SIGMOID = Curve(jax.nn.sigmoid, _sigmoid_slope, reach=750.0)

# By the alpha of entmax.
CURVES: dict[float | None, Curve] = {
    1: SIGMOID,
    1.5: Curve(_entmax15_weight, _entmax15_slope, reach=2.0),
    2: Curve(lambda z: (1 + z) / 2, lambda z: jnp.full_like(z, 0.5), reach=1.0),
}

"""`temperature="auto"`: a temperature in the units of each row's own scores.

Each rule is a weighted mean of gaps between scores, so it scales with them and ignores an offset.
"""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

Temperature = ArrayLike | Literal["auto"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Auto:
    """Stands for a temperature that is yet to be fitted, and will then be multiplied by `scale`."""

    scale: float = dataclasses.field(default=1.0, metadata={"static": True})


def held_where(is_pair: Array, temperature: Array) -> Array:
    """The temperature, with no gradient in these rows.

    Any pair of scores is a scaled and shifted copy of any other, so its fitted weights never
    change. Their true derivative is zero, where learning needs a direction.
    """
    return jnp.where(is_pair, lax.stop_gradient(temperature), temperature)


def or_one(temperature: Array) -> Array:
    """1 where the scores are equal, or so nearly that a gradient would overflow."""
    return jnp.where(temperature > float(jnp.finfo(temperature.dtype).tiny) ** 0.8, temperature, 1)

"""Numbers held as the sum of two floats, so that a large part does not round a small one away."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_relax._core.arguments.checks import is_float, working_dtype

# An integer without its remainder by this fits a float of the same width.
_INTEGER_CUT = 2**12


class TwoFloats(NamedTuple):
    """`high + low`, where `high` is that sum rounded. Arithmetic takes finite numbers only."""

    high: Array
    low: Array

    def plus(self, other: "TwoFloats") -> "TwoFloats":
        high, error = exact_sum(self.high, other.high)
        return exact_sum(high, error + (self.low + other.low))

    def minus(self, other: "TwoFloats") -> "TwoFloats":
        return self.plus(TwoFloats(-other.high, -other.low))

    def is_below(self, other: "TwoFloats") -> Array:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def pick(self, index: Array) -> "TwoFloats":
        return TwoFloats(self.high[index], self.low[index])

    def where(self, keep: Array, other: "TwoFloats") -> "TwoFloats":
        """This where `keep` holds, and `other` elsewhere."""
        return TwoFloats(*(jnp.where(keep, a, b) for a, b in zip(self, other, strict=True)))


def exact_sum(a: Array, b: Array) -> TwoFloats:
    """Knuth's two-sum: the rounded sum, and what the rounding lost."""
    total = a + b
    share_of_b = total - a
    return TwoFloats(total, (a - (total - share_of_b)) + (b - share_of_b))


def exactly(x: Array) -> TwoFloats:
    """Any real array without loss: in float64 if it has 64 bits, and otherwise in float32."""
    if is_float(x) or x.dtype.itemsize < 4:
        wide = x.astype(working_dtype(x.dtype))
        return TwoFloats(wide, jnp.zeros_like(wide))
    dtype, remainder = f"float{8 * x.dtype.itemsize}", x % _INTEGER_CUT
    return exact_sum((x - remainder).astype(dtype), remainder.astype(dtype))

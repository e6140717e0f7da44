"""Logits as the caller laid them out, and the guards that every map applies to them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_relax._core.arguments.checks import is_positive, working_dtype
from jax_relax._core.arithmetic.largest import top_k
from jax_relax._core.arithmetic.reductions import class_ids, row_max, row_sum
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime import platforms

_NAN_BITS = np.float32(np.nan).view(np.uint32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logits:
    """What a `Map` is given. Each pass widens and masks for itself, so that no copy is stored.

    The methods take a `pivot`, one logit per row to measure the others from. It is NaN if the row
    holds one, and `-inf` if fewer than `k` classes are unmasked.

    Attributes:
        values: Floats, in the caller's dtype.
        keep: Booleans that broadcast to the values, or None.
        temperature: In the working dtype, with size 1 on the class axis.
        axis: The class axis, counted from the end.
        k: How many classes are selected.
        known_pivot: The k-th largest logit, if it is at hand. XLA would not share a second search.
    """

    values: Array
    keep: Array | None
    temperature: Array
    axis: int = dataclasses.field(default=-1, metadata={"static": True})
    k: int = dataclasses.field(default=1, metadata={"static": True})
    known_pivot: Array | None = None

    @property
    def dtype(self) -> np.dtype:
        """The working dtype."""
        return working_dtype(self.values.dtype)

    @property
    def num_classes(self) -> int:
        return self.values.shape[self.axis]

    @property
    def is_whole(self) -> bool:
        return platforms.is_whole(self.fixed, self.axis)

    @property
    def is_fusable(self) -> bool:
        return platforms.is_fusable(self.values, self.axis)

    @property
    def masked(self) -> Array:
        """The values in the working dtype, with `-inf` where masked."""
        wide = self.values.astype(self.dtype)
        return wide if self.keep is None else rules.select(self.keep, wide, -jnp.inf)

    @property
    def fixed(self) -> Array:
        """`masked`, with no gradient."""
        return lax.stop_gradient(self).masked

    def with_values(self, values: Array) -> Self:
        """The same rows with other values, which are masked already."""
        return dataclasses.replace(self, values=values, keep=None, known_pivot=None)

    def unshared(self) -> Self:
        """The same logits, for a pass that is to share no work with the one before."""
        if self.axis != -1:
            return self
        values, keep = platforms.unshared((self.values, self.keep))
        return dataclasses.replace(self, values=values, keep=keep)

    def fused(self, x: Array) -> Array:
        """Marks the end of a pass over these logits, which a GPU then runs as one kernel."""
        if not self.is_fusable:
            return x
        if x.shape[-1] == self.num_classes:
            return platforms.fused(x)

        def by_way_of_a_row(x: Array) -> Array:
            row = jnp.where(class_ids(self.values) == 0, x, 0)
            return platforms.fused(row).sum(axis=-1, keepdims=True)

        return platforms.on_gpu(by_way_of_a_row, lambda x: x, x)

    def pivot(self) -> Array:
        """The usual pivot: the k-th largest logit."""
        if self.known_pivot is not None:
            return self.known_pivot
        if self.k == 1:
            return row_max(self.fixed, self.axis)
        return top_k(self.fixed, self.k, self.axis)[0]

    def scores(self, pivot: Array) -> Array:
        """`(logits - pivot) / temperature`: 0 at the pivot, `-inf` where masked, differentiable."""
        return scale(self.gaps(pivot), jnp.zeros_like(pivot), self.temperature)

    def gaps(self, pivot: Array) -> Array:
        """`logits - pivot`, exactly 0 where they are equal, even if both are infinite."""
        fixed = self.fixed
        tied = fixed == pivot
        return rules.stand_in(jnp.where(tied, 0, fixed) - jnp.where(tied, 0, pivot), self.masked)

    def excluded(self, pivot: Array) -> Array:
        """The classes of probability zero: those masked, and those beside a `+inf`."""
        return (self.fixed == -jnp.inf) | ((self.fixed < jnp.inf) & (pivot == jnp.inf))

    def is_invalid(self, pivot: Array) -> Array:
        """True for the rows that hold a NaN, or whose temperature is out of range."""
        return jnp.isnan(pivot) | ~is_positive(self.temperature)

    def guard(self, weights: Array, pivot: Array) -> Array:
        """Overwrites the invalid rows with NaN. A row with too few classes takes them all."""
        invalid = self.is_invalid(pivot)
        fill = nan_where(invalid, self.dtype)
        if self.k > 1:
            fill += (self.fixed > -jnp.inf).astype(self.dtype)
        return jnp.where(invalid | (pivot == -jnp.inf), fill, weights)

    def guard_cotangent(self, cotangent: Array, pivot: Array) -> Array:
        """Zero for masked classes and rows with too few others, and NaN in the invalid rows."""
        invalid = self.is_invalid(pivot)
        exhausted = (pivot == -jnp.inf) & ~invalid
        cotangent *= 1 + nan_where(invalid, self.dtype)
        return jnp.where(exhausted | (self.fixed == -jnp.inf), 0, cotangent)

    def pull_scores(self, d_scores: Array, pivot: Array) -> tuple[Array, Array]:
        """The guarded cotangents of the values and the temperature, given that of `scores`."""
        d_values = self.guard_cotangent(d_scores * (1 / self.temperature), pivot)
        scores = self.scores(pivot)
        return d_values, -row_sum(jnp.where(jnp.isfinite(scores), scores, 0) * d_values, self.axis)


def nan_where(flags: Array, dtype: DTypeLike) -> Array:
    """NaN where flagged and 0 elsewhere. A NaN constant would always trip `debug_nans`."""
    bits = jnp.where(flags, _NAN_BITS, jnp.uint32(0))
    return lax.bitcast_convert_type(bits, jnp.float32).astype(dtype)


def pinned(logits: Array, pivot: Array) -> tuple[Array, Array]:
    """Logits that equal their pivot exactly where they reach it, and that pivot, made finite.

    A row with an infinite pivot becomes a tie between the entries that equal it.
    """
    ceiling = jnp.where(pivot == jnp.inf, -pivot, jnp.inf)
    finite_pivot = jnp.where(jnp.isinf(pivot), 0, pivot)
    fixed = lax.stop_gradient(logits)
    # XLA may fuse a caller's `x * 50` into `x * 50 - pivot` without rounding in between, and a cold
    # temperature turns that sliver into NaN.
    exact = jnp.where(fixed == pivot, finite_pivot, jnp.minimum(fixed, ceiling))
    return rules.stand_in(exact, logits), finite_pivot


def _scale_tangent(scores: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    *_, temperature = args
    d_logits, d_pivot, d_temperature = tangents
    finite = jnp.isfinite(scores)
    tangent = (d_logits - d_pivot - jnp.where(finite, scores, 0) * d_temperature) / temperature
    return jnp.where(finite, tangent, 0)


# (logits - pivot) / temperature, in which an infinite entry leaves every gradient clean.
scale = rules.with_tangent(
    lambda logits, pivot, temperature: (logits - pivot) * (1 / temperature), _scale_tangent
)

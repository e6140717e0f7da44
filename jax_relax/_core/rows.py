"""Logits in the one form that methods see."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.reductions import class_ids, kth_largest
from jax_relax._core.rules import stand_in, variation, with_tangent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """What a `Method` is given: logits with the axes, masks and dtypes already dealt with.

    The library builds it; a method only reads it, and most need nothing but `scores`.

    Attributes:
        logits: `[..., N]`, float32 or wider, with the method's noise added. Masked classes are
            `-inf`. Each row has at least `k` others, unless it holds a NaN, and then its result
            is discarded.
        pivot: `[..., 1]`, the k-th largest logit: the maximum, outside `k_hot`. It is finite
            and has no gradient.
        temperature: Broadcasts to `[..., 1]`.
        key: The PRNG key, or None if the method needs none.
        index: `[..., 1]`, the class that `Method.choose` picked; None until it has.
        k: How many classes are selected: 1, outside `k_hot`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([3.0, 2.0, -jnp.inf])
        >>> print(rx.Rows(logits, pivot=jnp.array([3.0]), temperature=jnp.array([0.5])).scores)
        [  0.  -2. -inf]
    """

    logits: Array
    pivot: Array
    temperature: Array
    key: Array | None = None
    index: Array | None = None
    k: int = dataclasses.field(default=1, metadata={"static": True})

    @property
    def scores(self) -> Array:
        """`(logits - pivot) / temperature`: 0 at the pivot, `-inf` where masked, differentiable."""
        largest = self.logits.max(axis=-1, keepdims=True)
        pivot = self.pivot + variation(largest) if self.k == 1 else self.pivot
        return scale(self.logits, pivot, self.temperature)

    @property
    def one_hot(self) -> Array:
        """`[..., N]`, 1 at `index` and 0 elsewhere."""
        return jnp.asarray(class_ids(self.logits) == self.index, self.logits.dtype)


def pinned(logits: Array, pivot: Array) -> tuple[Array, Array]:
    """Logits that equal their pivot exactly where they reach it, and that pivot, made finite.

    A row with an infinite pivot becomes a tie between the entries that equal it.
    """
    offset = jnp.where(jnp.isinf(pivot), pivot, 0)
    finite_pivot = jnp.where(jnp.isinf(pivot), 0, pivot)
    fixed = lax.stop_gradient(logits)
    # XLA may fuse a caller's `x * 50` into `x * 50 - pivot` without rounding in between, and a cold
    # temperature turns that sliver into NaN.
    exact = jnp.where(fixed == pivot, finite_pivot, fixed - offset)
    return stand_in(exact, logits), finite_pivot


def with_logits(rows: Rows, logits: Array) -> Rows:
    """The same rows with other logits, such as noisy ones, and the pivot to match."""
    logits, pivot = pinned(logits, kth_largest(lax.stop_gradient(logits), rows.k))
    return dataclasses.replace(rows, logits=logits, pivot=pivot)


def centre(rows: Rows) -> Array:
    """`logits - pivot`, to which noise can be added without being lost in a large offset."""
    return rows.logits - rows.pivot


def gumbel_noise(key: Array | None, rows: Rows) -> Array:
    """One standard Gumbel number per logit."""
    assert key is not None
    return jax.random.gumbel(key, rows.logits.shape, rows.logits.dtype)


def _scale_tangent(scores: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    *_, temperature = args
    d_logits, d_pivot, d_temperature = tangents
    finite = jnp.isfinite(scores)
    tangent = (d_logits - d_pivot - jnp.where(finite, scores, 0) * d_temperature) / temperature
    return jnp.where(finite, tangent, 0)


# (logits - pivot) / temperature, in which an infinite entry leaves every gradient clean.
scale = with_tangent(
    lambda logits, pivot, temperature: (logits - pivot) / temperature, _scale_tangent
)

"""Logits in the form that the hooks of a `Method` see."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives.rules import variation
from jax_relax._core.logits import Logits, pinned, scale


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


def as_rows(logits: Logits, pivot: Array, key: Array | None, index: Array | None = None) -> Rows:
    """The logits with their classes moved last, widened and masked."""
    last = functools.partial(jnp.moveaxis, source=logits.axis, destination=-1)
    index = None if index is None else last(index)
    return Rows(
        *pinned(last(logits.masked), last(pivot)), last(logits.temperature), key, index, logits.k
    )


def as_logits(rows: Rows) -> Logits:
    """The same rows, for a map."""
    values = jnp.asarray(rows.logits)
    temperature = jnp.asarray(rows.temperature, working_dtype(values.dtype))
    return Logits(values, None, lax.broadcast_to_rank(temperature, values.ndim), k=rows.k)

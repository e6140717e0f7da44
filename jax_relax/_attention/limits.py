"""The arguments that hide keys from queries by their positions alone."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks

Window = int | tuple[int, int]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Limits:
    """Queries and keys are both counted from 0, as in `jax.nn.dot_product_attention`.

    Attributes:
        query_lengths: How many queries each batch entry has, `[*batch, 1, 1, 1]`.
        key_lengths: How many keys, likewise.
        window: How far a query sees to its left and to its right, `[2]`.
        is_causal: No query sees to its right.
        known_window: The window again, unless it is traced.
    """

    query_lengths: Array | None
    key_lengths: Array | None
    window: Array | None
    is_causal: bool = dataclasses.field(metadata={"static": True})
    known_window: tuple[int, int] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    @classmethod
    def check(
        cls,
        batch: tuple[int, ...],
        is_causal: bool,
        query_seq_lengths: ArrayLike | None,
        key_value_seq_lengths: ArrayLike | None,
        local_window_size: Window | None,
    ) -> Self:
        """Checks the caller's arguments against the batch axes of the inputs."""
        sides = _check_window(local_window_size)
        is_known = sides is not None and not any(isinstance(x, jax.core.Tracer) for x in sides)
        return cls(
            _check_lengths("query_seq_lengths", query_seq_lengths, batch),
            _check_lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
            None if sides is None else jnp.stack([jnp.asarray(x, jnp.int32) for x in sides]),
            checks.check_flag("is_causal", is_causal),
            (int(sides[0]), int(sides[1])) if sides is not None and is_known else None,
        )

    def reach(self, length: int) -> tuple[int, int]:
        """Bounds, from 0 to `length`, on how far any query sees to its left and to its right."""
        left, right = (min(max(side, 0), length) for side in self.known_window or (length, length))
        return left, 0 if self.is_causal else right

    def conditions(self, queries: Array, keys: Array) -> list[Array]:
        """What must all hold for the queries at these positions to see the keys at those."""
        conditions = []
        if self.query_lengths is not None:
            conditions.append(queries < self.query_lengths)
        if self.key_lengths is not None:
            conditions.append(keys < self.key_lengths)
        if self.window is not None:
            left, right = self.window
            conditions += [queries - keys <= left, keys - queries <= right]
        if self.is_causal:
            conditions.append(keys <= queries)
        return conditions


def _check_lengths(name: str, given: ArrayLike | None, batch: tuple[int, ...]) -> Array | None:
    if given is None:
        return None
    lengths = checks.check_real(name, given)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be integers, got dtype {lengths.dtype}. From a mask of shape "
            "[*batch, length] with its padding last, pass (mask != 0).sum(axis=-1)."
        )
    if not batch and lengths.shape == (1,):
        lengths = lengths[0]
    if lengths.shape not in ((), batch):
        raise ValueError(
            f"{name} must have one length for each batch entry, in shape {batch}; got shape "
            f"{lengths.shape}."
        )
    if checks.has_negative_entries(given):
        raise ValueError(f"{name} must not be negative, got {given}.")
    return lax.broadcast_to_rank(lengths.astype(jnp.int32), len(batch))[..., None, None, None]


def _check_window(given: Window | None) -> Sequence[int] | None:
    if given is None:
        return None
    sides = given if isinstance(given, tuple | list) else (given, given)
    if len(sides) != 2 or not all(map(_is_one_integer, sides)):
        raise TypeError(
            f"local_window_size must be an integer or a tuple (left, right) of them, got {given!r}."
        )
    if checks.has_negative_entries(sum(sides)):
        raise ValueError(
            f"local_window_size={given} leaves no key to see. For no limit on one side, pass the "
            "length there; for none at all, pass None."
        )
    return sides


def _is_one_integer(x: object) -> bool:
    dtype = getattr(x, "dtype", type(x))
    return jnp.issubdtype(dtype, jnp.integer) and getattr(x, "ndim", 0) == 0

"""A padded batch of vectors, as the quantisers and the router take it."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import (
    broadcasts_to,
    check_flags,
    check_real,
    result_dtype,
    working_dtype,
)
from jax_relax._core.logits import nan_where


class Tokens(NamedTuple):
    """Vectors `[*tokens, D]` with zeros for padding, and the mask `[*tokens, 1]` that marks it."""

    vectors: Array
    keep: Array

    @classmethod
    def check(
        cls, inputs: ArrayLike, mask: ArrayLike | None, features: int, dtype: DTypeLike | None
    ) -> Self:
        """Checks a module's `inputs` and `mask` against the width of its parameters."""
        inputs = cast(check_features(inputs, features), dtype)
        vectors, keep = inputs.astype(result_dtype(inputs)), jnp.ones((*inputs.shape[:-1], 1), bool)
        if mask is not None:
            flags = _check_mask(mask, inputs.shape)[..., None]
            vectors, keep = nan_if_additive(vectors, flags), keep & flags.astype(bool)
        # Padding may hold NaN, which a zero weight or cotangent would not silence.
        return cls(jnp.where(keep, vectors, 0), keep)

    def only(self, keep: Array) -> Self:
        """With the tokens outside `keep` as padding too."""
        return type(self)(jnp.where(keep, self.vectors, 0), self.keep & keep)

    def mean(self, x: Array) -> Array:
        """The mean of `[*tokens, C]` over the unmasked tokens, or zeros if there are none."""
        dtype = working_dtype(x.dtype)
        total = jnp.sum(x, axis=range(x.ndim - 1), dtype=dtype, where=self.keep)
        return total / jnp.maximum(jnp.sum(self.keep, dtype=dtype), 1)


def check_features(inputs: ArrayLike, features: int) -> Array:
    """Returns a module's `inputs` as an array `[..., features]`."""
    inputs = check_real("inputs", inputs)
    if inputs.shape[-1:] != (features,):
        raise ValueError(
            f"inputs must have {features} features on the last axis, got shape {inputs.shape}. "
            "Reshape or project them, or build the module for their width."
        )
    return inputs


def nan_if_additive(vectors: Array, mask: Array) -> Array:
    """NaN for the tokens whose mask `[*tokens, N]` is negative, as only a traced one can be.

    Read as flags, an additive mask would keep just what it means to hide.
    """
    if not jnp.issubdtype(mask.dtype, jnp.signedinteger):
        return vectors
    return vectors + nan_where((mask < 0).any(axis=-1, keepdims=True), vectors.dtype)


def check_dtype(dtype: DTypeLike | None) -> None:
    """Checks the dtype that a module is to compute in."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be None or a float dtype, got {dtype!r}.")


def cast(x: Array, dtype: DTypeLike | None) -> Array:
    """`x` in a module's `dtype`, if it has one."""
    return x if dtype is None else x.astype(dtype)


def serial_numbers(count: int) -> Array:
    """1 to `count`. Selection gives 0 where it has no answer, so one less is an index or -1."""
    return jnp.arange(1, count + 1, dtype=jnp.int32)


def _check_mask(mask: ArrayLike, shape: tuple[int, ...]) -> Array:
    mask = check_flags("mask", mask, "pass mask=(mask == 0)")
    # A shorter mask could mean the batch or the sequence, and both would fit when they are equal.
    if mask.ndim not in (0, len(shape) - 1) or not broadcasts_to(mask.shape, shape[:-1]):
        raise ValueError(
            f"mask of shape {mask.shape} does not fit inputs of shape {shape}. Pass one flag per "
            f"vector, in shape {shape[:-1]}; axes of size 1 broadcast, as in mask[:, None]."
        )
    return lax.broadcast_to_rank(mask, len(shape) - 1)

"""Finite scalar quantisation: each feature is bounded, and rounded to one of a few levels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import check_count, working_dtype
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._layers.quantizers.codes import (
    QuantizerOutput,
    check_codes,
    count_codes,
    decoded,
    perplexity,
)
from jax_relax._layers.tokens import Tokens, cast, check_dtype

Levels = tuple[int, ...]
# Beyond this, float32 would round a feature's level.
_MAX_LEVELS = 2**24


@dataclasses.dataclass(eq=False, repr=False)
class Scalar:
    """`ScalarQuantizer`, which stores nothing."""

    levels: Sequence[int]
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = None

    def decode(self, codes: ArrayLike) -> Array:
        """The vectors `[*tokens, len(levels)]` of integer `codes` `[*tokens]`. -1 gives zeros."""
        codes = check_codes(codes, math.prod(self.levels))
        dtype = working_dtype(self.dtype or np.float32)
        return cast(_decode(codes, levels=self.levels, dtype=dtype), self.dtype)

    def _checked_levels(self) -> Levels:
        """Checks the arguments, and returns the levels in a form that can be hashed."""
        check_dtype(self.dtype)
        if np.ndim(self.levels) != 1 or not len(self.levels):
            raise ValueError(
                f"levels must hold one integer for each feature, as in (8, 5, 5), got "
                f"{self.levels!r}."
            )
        levels = tuple(check_count("each of levels", n, _MAX_LEVELS) for n in self.levels)
        if min(levels) < 2:
            raise ValueError(f"each of levels must be at least 2, got levels={levels}.")
        if math.prod(levels) > np.iinfo(np.int32).max:
            raise ValueError(
                f"levels={levels} give {math.prod(levels)} codes, too many for int32. Split the "
                "features into groups, and quantise each as a token."
            )
        return levels

    def _quantize(self, inputs: ArrayLike, mask: ArrayLike | None) -> QuantizerOutput:
        tokens = Tokens.check(inputs, mask, len(self.levels), self.dtype)
        return _quantize(tokens, levels=self.levels)


def _output_specs(tokens: Tokens, **_: Any) -> Any:
    spec, scalar = spec_of(tokens.vectors), PartitionSpec()
    specs: dict[str, Any] = {"quantized": PartitionSpec(*spec), "codes": PartitionSpec(*spec[:-1])}
    return QuantizerOutput(**specs, loss=scalar, perplexity=scalar)  # type: ignore[arg-type]


@compiled(_output_specs, static=("levels",))
def _quantize(tokens: Tokens, *, levels: Levels) -> QuantizerOutput:
    dtype = working_dtype(tokens.vectors.dtype)
    bounded = recording.hard_step(_bounded(tokens.vectors.astype(dtype), np.array(levels)))
    rounded = rules.stand_in(jnp.round(lax.stop_gradient(bounded)), bounded)
    middles = _per_feature(np.array(levels) // 2, rounded.ndim)
    digits = rounded.astype(jnp.int32) + middles
    codes = jnp.sum(digits * _place_values(levels, digits.ndim), axis=-1, dtype=jnp.int32)
    codes = jnp.where(tokens.keep[..., 0] & ~jnp.isnan(bounded).any(axis=-1), codes, -1)
    # Padding is zero, which every grid has as a level.
    quantized = rounded / middles.astype(dtype)
    return QuantizerOutput(
        quantized=quantized.astype(tokens.vectors.dtype),
        codes=codes,
        loss=jnp.zeros((), dtype),
        perplexity=perplexity(_counts_of_distinct(codes), dtype),
    )


def _bounded(x: Array, levels: np.ndarray) -> Array:
    """Squashes each feature between the integers `-(L // 2)` and `(L - 1) // 2`."""
    radius, offset = (levels - 1) / 2, (1 - levels % 2) / 2
    # The shift takes 0 to 0. With two levels that is the upper bound, so 0 stays their threshold.
    shift = np.arctanh(np.where(levels == 2, 0, offset / radius))
    radii, offsets, shifts = (_per_feature(a, x.ndim, x.dtype) for a in (radius, offset, shift))
    return radii * jnp.tanh(x + shifts) - offsets


def _counts_of_distinct(codes: Array) -> Array:
    """How often each code that occurs does so. There may be far more codes than tokens."""
    ordered = jnp.sort(codes.ravel())
    is_new = ordered != jnp.pad(ordered, (1, 0), constant_values=-1)[:-1]
    return count_codes(jnp.cumsum(is_new, dtype=jnp.int32) - 1, codes.size)


@compiled(lambda codes, **_: PartitionSpec(*spec_of(codes), None), static=("levels", "dtype"))
def _decode(codes: Array, *, levels: Levels, dtype: np.dtype) -> Array:
    rank = codes.ndim + 1
    sizes = _per_feature(levels, rank)
    digits = codes[..., None] // _place_values(levels, rank) % sizes
    middles = _per_feature(np.array(levels) // 2, rank)
    vectors = (digits - middles).astype(dtype) / middles.astype(dtype)
    return decoded(vectors, codes, math.prod(levels))


def _place_values(levels: Levels, rank: int) -> Array:
    """A code has one digit for each feature, and the first is the least significant."""
    return _per_feature(np.cumprod((1, *levels[:-1])), rank)


def _per_feature(values: Any, rank: int, dtype: DTypeLike = jnp.int32) -> Array:
    return lax.broadcast_to_rank(jnp.asarray(values, dtype), rank)

"""Dot-product attention with a method in place of softmax, in the layout that Flax uses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.checks import broadcasts_to, check_real, result_dtype, working_dtype
from jax_relax._core.logits import nan_where
from jax_relax._layers.relaxed import Relaxed
from jax_relax._selection.one_hot import one_hot

Einsum = Callable[..., Array]


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Flax's dropout arguments for the attention weights."""

    rate: float
    rng: Array | None
    broadcast: bool
    deterministic: bool

    @property
    def mode(self) -> bool | None:
        """The caller's mode, if known: without dropout Flax passes `deterministic=True` anyway."""
        return self.deterministic if self.rate > 0 else None

    def __call__(self, weights: Array) -> Array:
        if not 0 <= self.rate < 1:
            raise ValueError(f"dropout_rate must be at least 0 and below 1, got {self.rate}.")
        if self.deterministic or self.rate == 0:
            return weights
        if self.rng is None:
            raise ValueError(
                f"dropout_rate={self.rate} needs a key. Pass dropout_rng, or deterministic=True."
            )
        shared = (1,) * (weights.ndim - 2) + weights.shape[-2:]
        shape = shared if self.broadcast else weights.shape
        kept = jax.random.bernoulli(self.rng, 1 - self.rate, shape)
        return weights * (kept.astype(weights.dtype) / (1 - self.rate))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Attention(Relaxed):
    """`attention_fn`, less the keywords that differ between Flax's two APIs."""

    hard: bool = False

    def _check(self) -> None:
        super()._check()
        if callable(self.temperature):
            raise ValueError(
                "Flax passes no step to an attention_fn, so its temperature cannot be a schedule. "
                "Give it the value schedule(step), which may be traced."
            )

    def _attend(
        self,
        inputs: tuple[ArrayLike, ArrayLike, ArrayLike],
        bias: ArrayLike | None,
        mask: ArrayLike | None,
        dropout: Dropout,
        dtype: DTypeLike | None,
        precision: lax.PrecisionLike,
        *,
        is_causal: bool = False,
        score_einsum: Einsum | None = None,
        value_einsum: Einsum | None = None,
    ) -> tuple[Array, Array]:
        """The result `[*batch, Q, heads, Dv]`, and the weights `[*batch, heads, Q, K]`."""
        arrays = _check_inputs(inputs, dtype)
        (query, bad_query), (key, bad_key), (value, bad_value) = map(_cleaned, arrays)
        wide = working_dtype(query.dtype)
        einsum = functools.partial(jnp.einsum, precision=precision, preferred_element_type=wide)

        scores = (score_einsum or einsum)("...qhd,...khd->...hqk", query, key).astype(wide)
        scores /= math.sqrt(query.shape[-1])
        if bias is not None:
            scores += _per_score("bias", bias, scores).astype(wide)
        # An input that was not finite comes back as NaN in its scores, where a mask can drop it.
        bad = bad_query[..., :, None] | (bad_key | bad_value)[..., None, :]
        spoiled = bad & (scores > -jnp.inf)
        scores = jnp.where(spoiled, nan_where(spoiled, wide), scores)

        options = self._options(None, None, dropout.mode, None)
        weights = one_hot(scores, where=_visible(mask, is_causal, scores), **options)
        if self.hard and precision is None:
            # An accelerator's default precision would round the chosen value.
            einsum = functools.partial(einsum, precision="highest")
        dropped = dropout(weights).astype(value.dtype)
        result = (value_einsum or einsum)("...hqk,...khd->...qhd", dropped, value)
        return result.astype(value.dtype), weights.astype(value.dtype)


def _check_inputs(inputs: tuple[Any, ...], dtype: DTypeLike | None) -> list[Array]:
    """Query, key and value in one dtype, with a key and a value head for each query head."""
    query, key, value = arrays = list(map(check_real, ("query", "key", "value"), inputs))
    if not (
        query.ndim == key.ndim == value.ndim >= 3
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        and query.shape[-1] == key.shape[-1]
        and key.shape[-3] == value.shape[-3]
        and query.shape[-2] % key.shape[-2] == query.shape[-2] % value.shape[-2] == 0
    ):
        raise ValueError(
            "query, key and value must be [*batch, Q, heads, D], [*batch, K, kv_heads, D] and "
            f"[*batch, K, kv_heads, Dv], where kv_heads divides heads; got shapes {query.shape}, "
            f"{key.shape} and {value.shape}."
        )
    if dtype is None:
        dtype = jnp.result_type(*map(result_dtype, arrays))
    return [jnp.repeat(x.astype(dtype), query.shape[-2] // x.shape[-2], axis=-2) for x in arrays]


def _cleaned(x: Array) -> tuple[Array, Array]:
    """`[..., L, heads, D]` with its non-finite vectors zeroed, and `[..., heads, L]` to flag them.

    In a matrix product a weight of zero would not silence them.
    """
    finite = jnp.isfinite(x).all(axis=-1)
    return jnp.where(finite[..., None], x, 0), ~jnp.swapaxes(finite, -1, -2)


def _visible(mask: ArrayLike | None, is_causal: bool, scores: Array) -> Array | None:
    visible = None if mask is None else _per_score("mask", mask, scores).astype(bool)
    if not is_causal:
        return visible
    *_, queries, keys = scores.shape
    earlier = lax.broadcast_to_rank(jnp.tri(queries, keys, dtype=bool), scores.ndim)
    return earlier if visible is None else visible & earlier


def _per_score(name: str, x: ArrayLike, scores: Array) -> Array:
    """A mask or bias, at the rank of the scores."""
    x = check_real(name, x)
    if not broadcasts_to(x.shape, scores.shape):
        raise ValueError(
            f"{name} of shape {x.shape} does not broadcast to [*batch, heads, Q, K] = "
            f"{scores.shape}. Add the missing axes, as in {name}[:, None, None, :]."
        )
    return lax.broadcast_to_rank(x, scores.ndim)

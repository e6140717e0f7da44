"""Attention by way of a matrix of scores, for all of the queries or for a chunk of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._attention.call import Call
from jax_relax._core import rules
from jax_relax._core.axes import ClassAxes
from jax_relax._core.checks import working_dtype
from jax_relax._core.logits import nan_where
from jax_relax._core.reductions import peak
from jax_relax._methods.protocol import Method
from jax_relax._selection.one_hot import class_weights

Einsum = Callable[..., Array]


class Operands(NamedTuple):
    """The arrays of a `Call`, with the heads before the positions, as the scores have them."""

    query: Array
    key: Array
    value: Array
    query_nan: Array
    key_nan: Array
    raw_value: Array | None  # As given, for a hard result.
    bias: Array | None
    mask: Array | None
    kept: Array | None
    scale: Array
    temperature: Array
    method: Method

    @classmethod
    def of(cls, call: Call) -> Self:
        """Zeroes the vectors that are not finite, since a weight of zero would not silence them.

        Each comes back as a NaN that is added to its scores, where a mask can drop it.
        """
        heads, options = call.query.shape[-2], call.options
        inputs = [
            jnp.repeat(x.swapaxes(-2, -3), heads // x.shape[-2], axis=-3)
            for x in (call.query, call.key, call.value)
        ]
        bad = [~jnp.isfinite(x).all(axis=-1, keepdims=True) for x in inputs]
        query, key, value = (rules.select(b, 0, x) for b, x in zip(bad, inputs, strict=True))
        wide = working_dtype(query.dtype)
        bad_key = bad[1] if options.hard else bad[1] | bad[2]
        nans = nan_where(bad[0], wide), nan_where(bad_key.mT, wide)
        raw = lax.stop_gradient(inputs[2]) if options.hard else None
        per_row = options.per_row((call.scale, options.temperature, options.method), wide)
        return cls(query, key, value, *nans, raw, call.bias, call.mask, call.kept, *per_row)


def attend(
    call: Call,
    operands: Operands,
    first: Array | int = 0,
    *,
    score_einsum: Einsum | None = None,
    value_einsum: Einsum | None = None,
) -> tuple[Array, Array]:
    """The result `[*batch, heads, Q, Dv]`, and the weights before dropout.

    The queries in `operands` start at position `first`. The einsums take Flax's layout.
    """
    options, dtype = call.options, call.query.dtype
    wide = working_dtype(dtype)
    query, key, value = (x.astype(dtype) for x in operands[:3])
    einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=wide)

    if score_einsum is None:
        products = einsum("...qd,...kd->...qk", query, key)
    else:
        products = score_einsum(
            "...qhd,...khd->...hqk", *(x.swapaxes(-2, -3) for x in (query, key))
        )
    visible = _visible(call, operands, first)
    scores = _scores(products.astype(wide), operands)
    options = dataclasses.replace(
        options,
        method=operands.method,
        temperature=operands.temperature,
        where=visible,
        axes=ClassAxes.of(scores.shape, -1),
    )
    dropped = weights = class_weights(scores, options)
    if operands.raw_value is not None:
        # As in `gather`, the gradient towards a visible value that is not finite is not either.
        bad = ~jnp.isfinite(operands.raw_value).all(axis=-1)[..., None, :]
        reached = bad if visible is None else bad & visible
        dropped = rules.stand_in(weights, weights * (1 + nan_where(reached, wide)))
    if operands.kept is not None:
        dropped *= operands.kept.astype(wide) / (1 - call.dropout_rate)

    if value_einsum is None:
        # An accelerator's default precision would round the chosen value.
        exact = options.hard and options.precision is None
        precision = "highest" if exact else options.precision
        result = einsum("...qk,...kd->...qd", dropped.astype(dtype), value, precision=precision)
    else:
        result = value_einsum(
            "...hqk,...khd->...qhd", dropped.astype(dtype), value.swapaxes(-2, -3)
        )
        result = result.swapaxes(-2, -3)
    if operands.raw_value is not None:
        result = _with_chosen_infinities(result, lax.stop_gradient(dropped), operands.raw_value)
    return result.astype(dtype), weights.astype(dtype)


def _with_chosen_infinities(result: Array, weights: Array, raw_value: Array) -> Array:
    """The product left out each value that is not finite, even where a query chose it."""
    weight, chosen = peak(weights)
    read = jnp.take_along_axis(raw_value, chosen, axis=-2, mode="clip").astype(weight.dtype)
    is_left_out = (weight > 0) & ~jnp.isfinite(read).all(axis=-1, keepdims=True)
    exact = (jnp.where(is_left_out, read, 0) * weight).astype(result.dtype)
    return rules.stand_in(jnp.where(is_left_out, exact, result), result)


def _visible(call: Call, operands: Operands, first: Array | int) -> Array | None:
    """Which keys each query sees; None if all."""
    rank = len(call.shape)
    keys = lax.broadcast_to_rank(lax.iota(jnp.int32, operands.key.shape[-2]), rank)
    queries = lax.broadcast_to_rank(lax.iota(jnp.int32, operands.query.shape[-2])[:, None], rank)
    conditions = []
    if operands.mask is not None:
        conditions.append(operands.mask.astype(bool))
    if operands.bias is not None:
        conditions.append(operands.bias.astype(operands.scale.dtype) != -jnp.inf)
    if call.lengths is not None:
        conditions.append(keys < call.lengths)
    if call.is_causal:
        conditions.append(keys <= first + queries)
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def _scores(products: Array, operands: Operands) -> Array:
    scores = _scaled(products, operands.scale) + operands.query_nan + operands.key_nan
    return scores if operands.bias is None else scores + operands.bias.astype(scores.dtype)


def _scaled_tangent(_: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    (products, scale), (d_products, d_scale) = args, tangents
    return d_products * scale + jnp.where(jnp.isfinite(products), products, 0) * d_scale


# products * scale, in which padding that overflows leaves the gradient of the scale clean.
_scaled = rules.with_tangent(jnp.multiply, _scaled_tangent)

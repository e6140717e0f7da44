"""Attention by way of a matrix of scores, for all of the queries or for a chunk of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._attention.call import Call
from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.arithmetic.reductions import peak
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.temperature import Auto
from jax_relax._methods.protocol import Method
from jax_relax._selection.one_hot import class_weights

Einsum = Callable[..., Array]

PER_KEY = "key", "value", "raw_value"
_KEY_AXES = dict.fromkeys(PER_KEY, -2) | dict.fromkeys(("key_nan", "bias", "mask", "kept"), -1)


class Operands(NamedTuple):
    """The arrays of a `Call`, with the heads before the positions, as the scores have them.

    Keys and values keep their own number of heads, so that grouped ones are never copied.
    """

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
    temperature: Array | Auto
    method: Method

    @classmethod
    def of(cls, call: Call) -> Self:
        """Zeroes the vectors that are not finite, since a weight of zero would not silence them.

        Each comes back as a NaN that is added to its scores, where a mask can drop it.
        """
        heads, options = call.query.shape[-2], call.options
        inputs = [x.swapaxes(-2, -3) for x in (call.query, call.key, call.value)]
        bad = [~jnp.isfinite(x).all(axis=-1, keepdims=True) for x in inputs]
        query, key, value = (rules.select(b, 0, x) for b, x in zip(bad, inputs, strict=True))
        wide = working_dtype(query.dtype)
        bad_query, bad_key, bad_value = (_repeated(flags, heads) for flags in bad)
        bad_key = bad_key if options.hard else bad_key | bad_value
        mask = call.mask
        if mask is not None and mask.dtype != bool:
            # An additive mask would show the padding alone. Traced, it cannot be refused.
            is_additive = ~(mask >= 0).all(axis=-1, keepdims=True)
            bad_query, mask = bad_query | is_additive, mask.astype(bool) | is_additive
        nans = nan_where(bad_query, wide), nan_where(bad_key.mT, wide)
        raw = lax.stop_gradient(inputs[2]) if options.hard else None
        per_row = options.per_row((call.scale, options.temperature, options.method), wide)
        return cls(query, key, value, *nans, raw, call.bias, mask, call.kept, *per_row)

    def at_keys(self, first: Array | int, count: int) -> Self:
        """With only this run of the keys."""

        def sliced(name: str, axis: int) -> Any:
            x = getattr(self, name)
            if x is None or x.shape[axis] <= count:
                return x
            return lax.dynamic_slice_in_dim(x, first, count, x.ndim + axis)

        return self._replace(**{name: sliced(name, axis) for name, axis in _KEY_AXES.items()})


def attend(
    call: Call,
    operands: Operands,
    first: Array | int = 0,
    first_key: Array | int = 0,
    *,
    score_einsum: Einsum | None = None,
    value_einsum: Einsum | None = None,
) -> tuple[Array, Array]:
    """The result `[*batch, heads, Q, Dv]`, and the weights before dropout.

    The queries in `operands` start at position `first`, and the keys at `first_key`. The einsums
    take Flax's layout.
    """
    options, dtype = call.options, call.query.dtype
    wide, heads = working_dtype(dtype), call.query.shape[-2]
    query, key, value = (x.astype(dtype) for x in operands[:3])
    einsum = functools.partial(jnp.einsum, precision=options.precision, preferred_element_type=wide)

    if score_einsum is None:
        products = _ungrouped(einsum("...gqd,...kd->...gqk", _grouped(query, key), key))
    else:
        products = score_einsum(
            "...qhd,...khd->...hqk", *(_for_flax(x, heads) for x in (query, key))
        )
    positions = _positions(query, first)
    visible = _visible(operands, call.limits.conditions(positions, _positions(key, first_key).mT))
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
        bad = _repeated(~jnp.isfinite(operands.raw_value).all(axis=-1)[..., None, :], heads)
        reached = bad if visible is None else bad & visible
        dropped = rules.stand_in(weights, weights * (1 + nan_where(reached, wide)))
    if operands.kept is not None:
        dropped *= operands.kept.astype(wide) / (1 - call.dropout_rate)

    if value_einsum is None:
        # An accelerator's default precision would round the chosen value.
        exact = options.hard and options.precision is None
        precision = "highest" if exact else options.precision
        grouped = _grouped(dropped.astype(dtype), value)
        result = _ungrouped(einsum("...gqk,...kd->...gqd", grouped, value, precision=precision))
    else:
        result = value_einsum(
            "...hqk,...khd->...qhd", dropped.astype(dtype), _for_flax(value, heads)
        )
        result = result.swapaxes(-2, -3)
    if operands.raw_value is not None:
        result = _with_chosen_infinities(result, lax.stop_gradient(dropped), operands.raw_value)
    if call.limits.query_lengths is not None:
        # These are zeros already, but later layers may send padding a cotangent of NaN.
        result = rules.select(positions < call.limits.query_lengths, result, 0)
    return result.astype(dtype), weights.astype(dtype)


def _grouped(x: Array, shared: Array) -> Array:
    """`[*batch, heads, Q, C]` as `[*batch, kv_heads, group, Q, C]`, for these keys or values."""
    *batch, heads, queries, width = x.shape
    return x.reshape(*batch, shared.shape[-3], heads // shared.shape[-3], queries, width)


def _ungrouped(x: Array) -> Array:
    return lax.collapse(x, x.ndim - 4, x.ndim - 2)


def _repeated(x: Array, heads: int) -> Array:
    """With a copy of each head for every query head that it serves."""
    return jnp.repeat(x, heads // x.shape[-3], axis=-3)


def _for_flax(x: Array, heads: int) -> Array:
    return _repeated(x, heads).swapaxes(-2, -3)


def _positions(x: Array, first: Array | int = 0) -> Array:
    """Those of the vectors in `x`, as a column of its rank."""
    return first + lax.broadcast_to_rank(lax.iota(jnp.int32, x.shape[-2])[:, None], x.ndim)


def _with_chosen_infinities(result: Array, weights: Array, raw_value: Array) -> Array:
    """The product left out each value that is not finite, even where a query chose it."""
    weight, chosen = peak(weights)
    chosen = _grouped(chosen, raw_value)
    read = jnp.take_along_axis(raw_value[..., None, :, :], chosen, axis=-2, mode="clip")
    read = _ungrouped(read).astype(weight.dtype)
    is_left_out = (weight > 0) & ~jnp.isfinite(read).all(axis=-1, keepdims=True)
    exact = (jnp.where(is_left_out, read, 0) * weight).astype(result.dtype)
    return rules.stand_in(jnp.where(is_left_out, exact, result), result)


def _visible(operands: Operands, by_position: list[Array]) -> Array | None:
    """Which keys each query sees; None if all."""
    conditions = list(by_position)
    if operands.mask is not None:
        conditions.append(operands.mask)
    if operands.bias is not None:
        conditions.append(operands.bias.astype(operands.scale.dtype) != -jnp.inf)
    return functools.reduce(jnp.logical_and, conditions) if conditions else None


def _scores(products: Array, operands: Operands) -> Array:
    scores = _scaled(products, operands.scale) + operands.query_nan + operands.key_nan
    return scores if operands.bias is None else scores + operands.bias.astype(scores.dtype)


def _scaled_tangent(_: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    (products, scale), (d_products, d_scale) = args, tangents
    return d_products * scale + jnp.where(jnp.isfinite(products), products, 0) * d_scale


# products * scale, in which padding that overflows leaves the gradient of the scale clean.
_scaled = rules.with_tangent(jnp.multiply, _scaled_tangent)

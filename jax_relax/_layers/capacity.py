"""Gives each expert a fixed number of places, and moves tokens to those places and back."""

import math
import numbers
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from jax_relax._core.arguments.checks import result_dtype, working_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import join_specs, spec_of


def check_capacity_factor(name: str, factor: Any) -> None:
    """It sets a shape, so it cannot be an array, which `jit` would trace."""
    if isinstance(factor, bool) or not isinstance(factor, numbers.Real):
        raise TypeError(f"{name} must be None or a Python number, got {factor!r}.")
    if not 0 < float(factor) < math.inf:
        raise ValueError(
            f"{name} must be positive and finite, got {factor}. For no limit, pass None."
        )


def capacity_for(factor: float, num_slots: int, num_experts: int) -> int:
    """`ceil(factor * num_slots / num_experts)`, in integers: as floats, 1.1 * 50 exceeds 55."""
    ratio = Fraction(float(factor))
    ratio = ratio.limit_denominator(10**6) or ratio
    return -(-ratio.numerator * num_slots // (ratio.denominator * num_experts))


@compiled(lambda indices, **_: PartitionSpec(*spec_of(indices)), static=("num_experts", "capacity"))
def assign_positions(indices: Array, *, num_experts: int, capacity: int) -> Array:
    """The place of each slot `[*tokens, k]` in its expert, or -1 if it has none.

    All first choices queue, in the order of the tokens, before any second choice.
    """
    by_choice = jnp.moveaxis(indices, -1, 0)
    joins = jax.nn.one_hot(by_choice.ravel(), num_experts, dtype=jnp.int32)
    positions = jnp.sum(joins * jnp.cumsum(joins, axis=0), axis=-1, dtype=jnp.int32) - 1
    positions = jnp.where(positions < capacity, positions, -1)
    return jnp.moveaxis(positions.reshape(by_choice.shape), 0, -1)


def _expert_spec(inputs: Array, indices: Array, *_: Any, **__: Any) -> PartitionSpec:
    return PartitionSpec(None, None, *spec_of(inputs)[indices.ndim - 1 :])


@compiled(_expert_spec, static=("num_experts", "capacity"))
def to_experts(
    inputs: Array, indices: Array, positions: Array, *, num_experts: int, capacity: int
) -> Array:
    """`[*tokens, *features]` to `[num_experts, capacity, *features]`, with zeros in free places."""
    token_axes = indices.ndim - 1
    empty = jnp.zeros((num_experts, capacity, *inputs.shape[token_axes:]), inputs.dtype)
    # No place is taken twice, so adding is setting, and has a cheaper gradient.
    places = empty.at[indices, positions]
    copies = jnp.expand_dims(inputs, token_axes)
    return places.add(copies, mode="drop", wrap_negative_indices=False)


def _token_spec(outputs: Array, indices: Array, *_: Any) -> PartitionSpec:
    return join_specs(spec_of(indices)[:-1], spec_of(outputs)[2:])


@compiled(_token_spec)
def from_experts(outputs: Array, indices: Array, positions: Array, gates: Array) -> Array:
    """`[num_experts, capacity, *features]` to `[*tokens, *features]`: the gated sum of slots."""
    dtype = working_dtype(outputs.dtype, gates.dtype)
    places = outputs.at[indices, positions]
    slots = places.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(dtype)
    gates = lax.expand_dims(gates.astype(dtype), range(gates.ndim, slots.ndim))
    return jnp.sum(gates * slots, axis=indices.ndim - 1).astype(result_dtype(outputs))

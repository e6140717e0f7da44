"""The checked arguments of one call of attention."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_relax._attention.limits import Limits
from jax_relax._core.arguments import checks
from jax_relax._core.runtime.sharding import join_specs, spec_of
from jax_relax._selection.options import Options


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Every array has the rank of the scores, `[*batch, heads, Q, K]`.

    Attributes:
        query: `[*batch, Q, heads, D]`.
        key: `[*batch, K, kv_heads, D]`, in the query's dtype.
        value: `[*batch, K, kv_heads, Dv]`, likewise.
        bias: Broadcasts to the scores, as do the rest.
        mask: Positive keeps, and zero hides. Anything else makes its query's result NaN.
        limits: What the positions hide.
        scale: Of the dot products.
        options: For logits that are the scores, and with no `where`.
        kept: The weights that dropout keeps.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None
    mask: Array | None
    limits: Limits
    scale: Array
    options: Options
    kept: Array | None = None
    dropout_rate: float = dataclasses.field(default=0.0, metadata={"static": True})

    @classmethod
    def check(
        cls,
        inputs: tuple[Array, Array, Array],
        bias: ArrayLike | None,
        mask: ArrayLike | None,
        limits: Limits,
        scale: ArrayLike | None,
        **options: Any,
    ) -> Self:
        """Takes the result of `check_inputs`, and the keywords of `Options.check`."""
        query, key, _ = inputs
        shape = *query.shape[:-3], query.shape[-2], query.shape[-3], key.shape[-3]
        checked = Options.check(shape, -1, where=None, **options)
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        if checks.has_negative_entries(mask):
            raise ValueError(
                "mask must be positive to keep a key and zero to hide it, got negative entries. "
                "If the mask is additive, pass it as bias=, or pass mask=(mask == 0)."
            )
        return cls(
            *inputs,
            _check_per_score("bias", bias, shape),
            _check_per_score("mask", mask, shape),
            limits,
            checks.check_per_row("scale", scale, checked.axes),
            checked,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the scores."""
        return self.options.axes.shape


def result_spec(call: Call, **options: Any) -> PartitionSpec:
    """The result is sharded as the query is, and on its last axis as the value is."""
    return join_specs(spec_of(call.query)[:-1], spec_of(call.value)[-1:])


def check_inputs(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, dtype: DTypeLike | None = None
) -> tuple[Array, Array, Array]:
    """The three arrays in one dtype."""
    query, key, value = map(checks.check_real, ("query", "key", "value"), (query, key, value))
    if not (
        query.ndim == key.ndim == value.ndim >= 3
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        and query.shape[-1] == key.shape[-1] != 0
        and key.shape[-3] == value.shape[-3]
        and all(x.shape[-2] != 0 and query.shape[-2] % x.shape[-2] == 0 for x in (key, value))
    ):
        raise ValueError(
            "query, key and value must be [*batch, Q, heads, D], [*batch, K, kv_heads, D] and "
            f"[*batch, K, kv_heads, Dv], where kv_heads divides heads; got shapes {query.shape}, "
            f"{key.shape} and {value.shape}."
        )
    if dtype is None:
        dtype = jnp.result_type(*map(checks.result_dtype, (query, key, value)))
    return query.astype(dtype), key.astype(dtype), value.astype(dtype)


def _check_per_score(name: str, x: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    if x is None:
        return None
    x = checks.check_real(name, x)
    if len(shape) == 3 and x.shape[:-3] == (1,):
        x = x[0]  # As `jax.nn` takes it for inputs with no batch axis.
    if not checks.broadcasts_to(x.shape, shape):
        raise ValueError(
            f"{name} of shape {x.shape} does not broadcast to [*batch, heads, Q, K] = {shape}. "
            f"Add the missing axes, as in {name}[:, None, None, :]."
        )
    return lax.broadcast_to_rank(x, len(shape))

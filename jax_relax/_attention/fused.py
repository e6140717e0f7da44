"""Attention under `implementation="fused"`."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._attention import chunks
from jax_relax._attention.call import Call, result_spec
from jax_relax._attention.limits import Limits
from jax_relax._core.arguments.implementations import kernels_run_here, refuse
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Auto
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.protocol import Method
from jax_relax._selection.fused import fixed_alpha, lacking_in_method

_WIDEST_HEAD = 128


def attend(call: Call, method: Method) -> Array:
    """`chunks.attend`, by the kernels if there is a GPU. `method` is as the caller gave it."""
    dtype, widths = call.query.dtype, (call.query.shape[-1], call.value.shape[-1])
    is_half = dtype in (jnp.bfloat16, jnp.float16)
    refuse({"a symbolic shape": not all(isinstance(n, int) for n in call.shape + widths)})
    refuse(
        lacking_in_method(method, call.options.forward_mode)
        | {
            f"{dtype} attention, only bfloat16 and float16": not is_half,
            f"a head size above {_WIDEST_HEAD}": max(widths) > _WIDEST_HEAD,
            "a bias": call.bias is not None,
            "a dense mask, only is_causal, query_seq_lengths and key_value_seq_lengths": (
                call.mask is not None
            ),
            "local_window_size": call.limits.window is not None,
            "temperature='auto'": isinstance(call.options.temperature, Auto),
            "dropout": call.kept is not None,
            "hard=True": call.options.hard,
        }
    )
    if not kernels_run_here() or call.query.size == 0:
        return chunks.attend(call)
    return _by_kernels(call, alpha=fixed_alpha(method), fixed_scale=_fixed_scale(call))


def _fixed_scale(call: Call) -> float | None:
    """The scale, if it is a positive number and the temperature is the default."""
    scale, temperature = call.scale, call.options.temperature
    if all(isinstance(x, np.ndarray) and x.ndim == 0 for x in (scale, temperature)):
        return float(scale) if temperature == 1 and 0 < scale < np.inf else None
    return None


@compiled(result_spec, static=("alpha", "fixed_scale"))
def _by_kernels(call: Call, *, alpha: float, fixed_scale: float | None) -> Array:
    from jax_relax._kernels import attention

    def by_xla(inputs: tuple[Array, ...], lengths: Array | None) -> Array:
        query, key, value, scale, temperature = inputs
        own = dataclasses.replace(options, temperature=temperature)
        limits = Limits(None, lengths, None, is_causal)
        return chunks.attend(Call(query, key, value, None, None, limits, scale, own))

    options = dataclasses.replace(call.options, method=Entmax(alpha).checked(), forward_mode=True)
    is_causal = call.limits.is_causal
    fast = functools.partial(
        attention.attend, square=alpha == 1.5, causal=is_causal, fixed_scale=fixed_scale
    )
    per_row = options.per_row((call.scale, options.temperature), jnp.float32)
    inputs = _zero_padded(call.query, call.limits), call.key, call.value, *per_row
    result = rules.with_higher_orders(fast, by_xla)(inputs, _keys_in_use(call))
    return _zero_padded(result, call.limits)


def _zero_padded(x: Array, limits: Limits) -> Array:
    """`[*batch, Q, heads, C]`, with zeros for the queries that are padding."""
    if limits.query_lengths is None:
        return x
    positions = lax.broadcast_to_rank(lax.iota(jnp.int32, x.shape[-3])[:, None, None], x.ndim)
    return rules.select(positions < limits.query_lengths, x, 0)


def _keys_in_use(call: Call) -> Array | None:
    """The kernels run padded queries too, so the keys that only those would see are cut off."""
    queries, keys = call.limits.query_lengths, call.limits.key_lengths
    if queries is None:
        return keys
    seen = queries if call.limits.is_causal else (queries > 0).astype(jnp.int32) * call.shape[-1]
    return seen if keys is None else jnp.minimum(seen, keys)

"""Sparse and hard attention for `nnx.MultiHeadAttention`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from flax import nnx
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._attention.limits import Window
from jax_relax._layers.attention import Attention, Dropout
from jax_relax.nnx._module import RelaxedModule


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class attention_fn(Attention, RelaxedModule):
    """An `attention_fn` for `nnx.MultiHeadAttention`, with a method in place of softmax.

    It computes `one_hot(query @ key.T / sqrt(D) + bias, ...) @ value` for each head. It is a
    module, so that it can learn a temperature or an alpha, of shape `[heads, 1, 1]` for one per
    head, and follow `train` and `eval`. If it neither learns nor draws noise, it has no state.

    A query that sees no key gives zeros, where Flax averages the masked values. Masked keys and
    values may hold NaN, but Flax's projections multiply them in the backward pass, so zero the
    padding before you train.

    Memory is linear in the length, unless `sow_weights`, a method that draws noise or a custom
    einsum needs the whole matrix. Dropout keeps a byte for each weight that it draws, so that it
    drops the ones that Flax would.

    Flax's cache does not pass on a query's position, so decoding refuses `is_causal` and
    `local_window_size`. The cache's own mask is causal, and a window goes in `mask`.

    Flax passes on its mode only if the layer has dropout; otherwise turn the noise off with
    `eval()` or `nnx.view`. To anneal the temperature, build this with an array as its temperature,
    and assign `layer.attention_fn.temperature = schedule(step)` in the training step.

    Correia, Niculae and Martins (2019),
    [Adaptively Sparse Transformers](https://arxiv.org/abs/1909.00015).

    It takes the arguments of `OneHot` except `axis`, with these differences:

    Args:
        hard: False by default, so that the default is Flax's own attention. If True, each query
            reads a single value.
        temperature: A number, an array or `"auto"`. Not a schedule, since Flax passes no step.
        implementation: As in `dot_product_attention`. `"fused"` also refuses `hard=True`,
            `learn_alpha`, dropout and sown weights.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import attention_fn
        >>> sparse = attention_fn(method="entmax15")
        >>> layer = nnx.MultiHeadAttention(2, 8, attention_fn=sparse, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.ones((4, 5, 8)), decode=False).shape)
        (4, 5, 8)
    """

    def __call__(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        bias: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        *,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: nnx.Module | None = None,
        is_causal: bool = False,
        input_positions: ArrayLike | None = None,
        query_seq_lengths: ArrayLike | None = None,
        key_value_seq_lengths: ArrayLike | None = None,
        local_window_size: Window | None = None,
        promote_dtype: Callable[..., Any] | None = None,
    ) -> Array:
        """Attends, with the arguments of `nnx.dot_product_attention`.

        Args:
            query: `[*batch, Q, heads, D]`.
            key: `[*batch, K, kv_heads, D]`, where `kv_heads` divides `heads`.
            value: `[*batch, K, kv_heads, Dv]`.
            bias: Added to the scores `[*batch, heads, Q, K]`, to which it broadcasts.
            mask: Of any real dtype, and broadcasts likewise; positive keeps and zero hides.
                Masked keys and values may hold NaN, and a query that sees no key gives zeros.
            broadcast_dropout: Drop the same weights in every batch entry and head.
            dropout_rng: The key for dropout. The method's noise has its own stream.
            dropout_rate: The probability of dropping a weight.
            deterministic: Turns dropout off and, if `dropout_rate` is positive, the noise too.
            dtype: Of the operands and the result. Scores and weights are float32 at least.
            precision: Of the two matrix products.
            module: Sows the weights, before dropout, as its `attention_weights`.
            is_causal: Also mask the keys that come after the query.
            input_positions: Has no effect, as this attention encodes no positions.
            query_seq_lengths: Integers of shape `[*batch]`. The queries from there on give zeros.
            key_value_seq_lengths: Likewise. Also mask the keys from there on.
            local_window_size: `(left, right)`, or one integer for both. Also mask the keys that
                lie further than that from the query.
            promote_dtype: Casts `(query, key, value)`, given `dtype`, in place of the usual rule.

        Returns:
            `[*batch, Q, heads, Dv]`.
        """
        if promote_dtype is not None:
            (query, key, value), dtype = promote_dtype((query, key, value), dtype=dtype), None
        dropout = Dropout(dropout_rate, dropout_rng, broadcast_dropout, deterministic)
        result, weights = self._attend(
            (query, key, value),
            bias,
            mask,
            dropout,
            dtype,
            precision,
            is_causal=is_causal,
            lengths=(query_seq_lengths, key_value_seq_lengths),
            window=local_window_size,
            sows=module is not None,
        )
        if module is not None:
            module.sow(nnx.Intermediate, "attention_weights", weights)
        return result

    def _is_deterministic(self, deterministic: bool | None) -> bool:
        # The argument is the enclosing layer's mode, which may turn the noise off but not on.
        return bool(self.deterministic or deterministic)

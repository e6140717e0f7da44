"""Sparse and hard attention for `nn.MultiHeadAttention`."""

from flax import linen as nn
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._attention.dense import Einsum
from jax_relax._attention.limits import Window
from jax_relax._layers.attention import Attention, Dropout
from jax_relax.linen._module import RelaxedModule


class attention_fn(Attention, RelaxedModule, kw_only=True):
    """An `attention_fn` for `nn.MultiHeadAttention`, with a method in place of softmax.

    It computes `one_hot(query @ key.T / sqrt(D) + bias, ...) @ value` for each head. The arguments
    are those of `jax_relax.nnx.attention_fn`, without `rngs`. Flax passes on its mode only if the
    layer has dropout; otherwise a method that draws noise needs `deterministic` here.

    Flax passes no step either, so to anneal the temperature, pass `temperature=schedule(step)`.
    `implementation="fused"` refuses a custom einsum.

    Correia, Niculae and Martins (2019),
    [Adaptively Sparse Transformers](https://arxiv.org/abs/1909.00015).

    Examples:
        >>> import flax.linen as nn, jax, jax.numpy as jnp
        >>> from jax_relax.linen import attention_fn
        >>> layer = nn.MultiHeadAttention(2, attention_fn=attention_fn(method="entmax15"))
        >>> result, _ = layer.init_with_output(jax.random.key(0), jnp.ones((4, 5, 8)))
        >>> print(result.shape)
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
        module: nn.Module | None = None,
        force_fp32_for_softmax: bool = False,
        qk_attn_weights_einsum: Einsum | None = None,
        attn_weights_value_einsum: Einsum | None = None,
        is_causal: bool = False,
        query_seq_lengths: ArrayLike | None = None,
        key_value_seq_lengths: ArrayLike | None = None,
        local_window_size: Window | None = None,
    ) -> Array:
        """Attends, with the arguments of `nn.dot_product_attention`.

        Shapes are as in `jax_relax.nnx.attention_fn`. Each einsum, if given, computes its product.
        The weights are computed in float32 at least, whatever `force_fp32_for_softmax` says.
        Flax does not pass `is_causal`, the lengths or `local_window_size`: use `functools.partial`.
        """
        result, weights = self._attend(
            (query, key, value),
            bias,
            mask,
            Dropout(dropout_rate, dropout_rng, broadcast_dropout, deterministic),
            dtype,
            precision,
            is_causal=is_causal,
            lengths=(query_seq_lengths, key_value_seq_lengths),
            window=local_window_size,
            sows=module is not None,
            score_einsum=qk_attn_weights_einsum,
            value_einsum=attn_weights_value_einsum,
        )
        if module is not None:
            module.sow("intermediates", "attention_weights", weights)
        return result

    @nn.nowrap
    def _is_deterministic(self, deterministic: bool | None) -> bool:
        if self.deterministic is None and deterministic is None:
            raise ValueError(
                "This attention_fn draws noise, and Flax passes it no mode unless the layer has "
                "dropout. Build it with deterministic=False to train, or True to evaluate."
            )
        return bool(self.deterministic or deterministic)

"""What every quantiser returns, and the checks of the codes that it decodes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.logits import nan_where


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizerOutput:
    """What a quantiser returns for inputs `[*tokens, features]`. A pytree.

    From `ResidualQuantizer`, `codes` and `perplexity` have a last axis of `num_quantizers`.

    Attributes:
        quantized: The code vectors, with the shape of the inputs and by default their dtype. Zero
            where masked.
        codes: `[*tokens]`, int32: the chosen rows of the codebook, even when `hard=False`. It is
            -1 for a vector that is masked or holds a NaN.
        loss: The auxiliary loss, a scalar of float32 at least. Zero from `ScalarQuantizer`.
        perplexity: `exp(entropy)` of the codes' frequencies in this call, from 1 to the number of
            codes, or 0 if there are no codes. It has no gradient.

    Examples:
        >>> import flax.nnx, jax.numpy as jnp, jax_relax.nnx
        >>> output = jax_relax.nnx.VectorQuantizer(8, 2, rngs=flax.nnx.Rngs(0))(jnp.ones((5, 2)))
        >>> print(output.quantized.shape, output.codes.shape, output.perplexity)
        (5, 2) (5,) 1.0
    """

    quantized: Array
    codes: Array
    loss: Array
    perplexity: Array


def count_codes(codes: Array, num_codes: int) -> Array:
    """How often each code occurs. -1 is not counted."""
    return jax.ops.segment_sum(jnp.ones(codes.size, jnp.int32), codes.ravel(), num_codes)


def perplexity(counts: Array, dtype: np.dtype) -> Array:
    """`exp(entropy)` of the frequencies, or 0 if nothing was counted."""
    frequencies = counts.astype(dtype) / jnp.maximum(counts.sum(), 1).astype(dtype)
    # Both 0 and 1 add no entropy, but `entr(0)` trips `debug_nans`.
    entropy = jax.scipy.special.entr(jnp.where(counts > 0, frequencies, 1)).sum()
    return jnp.where(counts.any(), jnp.exp(entropy), 0)


def check_codes(given: ArrayLike, num_codes: int) -> Array:
    """Returns integer codes as int32, checking their range if this process can see them."""
    codes = jnp.asarray(given)
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(
            f"codes must be integers, got dtype {codes.dtype}. Pass the quantiser's output.codes."
        )
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    if codes.size and not is_traced and getattr(given, "is_fully_addressable", True):
        known = np.asarray(given)
        if known.min() < -1 or known.max() >= num_codes:
            raise ValueError(
                f"codes must be from 0 to {num_codes - 1}, or -1 for padding; got codes from "
                f"{known.min()} to {known.max()}."
            )
    return codes.astype(jnp.int32)


def decoded(vectors: Array, codes: Array, num_codes: int) -> Array:
    """The vectors of these codes, with zeros for padding and NaN for a code out of range."""
    codes = codes[..., None]
    vectors = jnp.where(codes >= 0, vectors, 0)
    return vectors + nan_where((codes < -1) | (codes >= num_codes), vectors.dtype)

"""Vector quantisation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.checks import check_count, check_flag, concrete, working_dtype
from jax_relax._core.compiled import compiled
from jax_relax._layers.relaxed import CallOptions, Relaxed
from jax_relax._layers.tokens import Tokens, serial_numbers
from jax_relax._methods.softmax import Softmax
from jax_relax._selection.lookup import lookup

# Rows of about unit length, as in Flax's `Embed`.
default_codebook_init = jax.nn.initializers.variance_scaling(1.0, "fan_out", "normal")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizerOutput:
    """What `VectorQuantizer` returns for inputs `[*tokens, features]`. A pytree.

    Attributes:
        quantized: The code vectors, with the shape and dtype of the inputs. Zero where masked.
        codes: `[*tokens]`, int32: the chosen rows of the codebook, even when `hard=False`. It is
            -1 for a vector that is masked or holds a NaN.
        loss: The codebook loss plus the weighted commitment loss, a scalar of float32 at least.
        perplexity: `exp(entropy)` of the codes' frequencies in this call, from 1 to `num_codes`,
            or 0 if there are no codes. It has no gradient.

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


@dataclasses.dataclass(eq=False, repr=False)
class Quantizer(Relaxed):
    """`VectorQuantizer`, less the storage of its codebook."""

    num_codes: int
    features: int
    _: dataclasses.KW_ONLY
    copy_gradient: bool = False
    commitment_weight: float = 0.25

    def _check(self) -> None:
        super()._check()
        check_count("num_codes", self.num_codes)
        check_count("features", self.features)
        weight = concrete("commitment_weight", self.commitment_weight)
        if weight is not None and (weight.ndim or not 0 <= weight < jnp.inf):
            raise ValueError(
                "commitment_weight must be one finite number of at least 0, got "
                f"{self.commitment_weight!r}."
            )
        uses_relaxation = not self.hard or self.learn_temperature or self.learn_alpha
        if check_flag("copy_gradient", self.copy_gradient) and uses_relaxation:
            raise ValueError(
                "copy_gradient=True bypasses the relaxation, so hard=False, learn_temperature and "
                "learn_alpha have no meaning with it. Drop them, or pass copy_gradient=False."
            )

    def _quantize(
        self, inputs: ArrayLike, mask: ArrayLike | None, codebook: Array, options: CallOptions
    ) -> QuantizerOutput:
        tokens = Tokens.check(inputs, mask, self.features)
        operands = tokens.vectors, codebook
        if self.copy_gradient:
            vectors, codes = _read(*lax.stop_gradient(operands), tokens.keep, options)
            vectors = rules.stand_in(vectors, tokens.vectors)
        else:
            vectors, codes = _read(*operands, tokens.keep, options)
        nearest = codes
        if options["key"] is not None:
            # Pulled towards samples, every code would drift to the mean of the inputs.
            quiet: CallOptions = {**options, "method": Softmax(), "hard": True}
            _, nearest = _read(*lax.stop_gradient(operands), tokens.keep, quiet)
        loss, perplexity = _statistics(tokens, codebook, nearest, codes, self.commitment_weight)
        return QuantizerOutput(quantized=vectors, codes=codes, loss=loss, perplexity=perplexity)


def _read(
    queries: Array, codebook: Array, keep: Array, options: CallOptions
) -> tuple[Array, Array]:
    """The code vectors, in the dtype of the queries, and their indices."""
    read = functools.partial(lookup, queries, codebook, score="l2", where=keep, **options)
    serials = serial_numbers(len(codebook))
    if options["hard"]:
        vectors, chosen = read((codebook, serials))
    else:
        vectors, chosen = read(codebook), read(serials, hard=True)
    return vectors.astype(queries.dtype), chosen - 1


def _scalar_specs(*_: Any) -> tuple[PartitionSpec, PartitionSpec]:
    return PartitionSpec(), PartitionSpec()


@compiled(_scalar_specs)
def _statistics(
    tokens: Tokens, codebook: Array, nearest: Array, codes: Array, commitment_weight: ArrayLike
) -> tuple[Array, Array]:
    """The auxiliary loss and the perplexity."""
    dtype = working_dtype(tokens.vectors.dtype, codebook.dtype)
    # Read again by index: the relaxation's gradient has no place in these two terms.
    vectors, chosen = tokens.vectors.astype(dtype), codebook.astype(dtype)[nearest]
    codebook_error = jnp.square(lax.stop_gradient(vectors) - chosen)
    commitment_error = jnp.square(vectors - lax.stop_gradient(chosen))
    error = codebook_error + jnp.asarray(commitment_weight, dtype) * commitment_error

    counts = jax.ops.segment_sum(jnp.ones(codes.size, jnp.int32), codes.ravel(), len(codebook))
    frequencies = counts.astype(dtype) / jnp.maximum(counts.sum(), 1).astype(dtype)
    perplexity = jnp.exp(jax.scipy.special.entr(frequencies).sum())
    return tokens.mean(error).mean(), jnp.where(counts.any(), perplexity, 0)

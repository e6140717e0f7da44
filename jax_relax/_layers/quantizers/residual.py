"""Residual vector quantisation: each codebook quantises what the earlier ones left."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_count, check_key, working_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.runtime.sharding import join_specs, spec_of
from jax_relax._layers.quantizers.averages import Averages
from jax_relax._layers.quantizers.codes import QuantizerOutput, check_codes
from jax_relax._layers.quantizers.vector import Quantizer, rows_of
from jax_relax._layers.relaxed import CallOptions
from jax_relax._layers.tokens import Tokens, cast

# Each codebook starts as that of a `VectorQuantizer` does.
default_codebooks_init = jax.nn.initializers.variance_scaling(
    1.0, "fan_out", "normal", batch_axis=0
)


@dataclasses.dataclass(eq=False, repr=False)
class _NumQuantizers:
    """A base of its own puts this argument first, where the codebook's shape has it."""

    num_quantizers: int


@dataclasses.dataclass(eq=False, repr=False)
class Residual(Quantizer, _NumQuantizers):
    """`ResidualQuantizer`, less the storage of its codebooks."""

    def decode(self, codes: ArrayLike) -> Array:
        """The vectors `[*tokens, features]` of `codes` `[*tokens, num_quantizers]`.

        A code of -1 adds nothing, so it marks padding or a stage to leave out.
        """
        codes = check_codes(codes, self.num_codes)
        if codes.shape[-1:] != (self.num_quantizers,):
            raise ValueError(
                f"codes must have num_quantizers={self.num_quantizers} entries on the last axis, "
                f"got shape {codes.shape}. To leave out a stage, give it the code -1."
            )
        return _sum_of_rows(cast(self.current_codebook(), self.dtype), codes)

    def _codebook_shape(self) -> tuple[int, ...]:
        return self.num_quantizers, self.num_codes, self.features

    def _check(self) -> None:
        super()._check()
        check_count("num_quantizers", self.num_quantizers)

    def _encode(
        self, tokens: Tokens, codebook: Array, averages: Averages | None, options: CallOptions
    ) -> tuple[QuantizerOutput, Averages | None]:
        # In half precision, rounding would swamp the later residuals.
        inputs = tokens.vectors.astype(working_dtype(tokens.vectors.dtype, codebook.dtype))
        keys = options["key"]
        if keys is not None:
            keys = jax.random.split(check_key(keys, type(self).__name__), self.num_quantizers)

        def add_stage(total: Array, stage: Any) -> tuple[Array, Any]:
            codebook, averages, key = stage
            # A stage's loss reaches the inputs directly, and not through the earlier relaxations.
            residuals = Tokens(inputs - lax.stop_gradient(total), tokens.keep)
            output, averages = self._stage(
                inputs - total, residuals, codebook, averages, {**options, "key": key}
            )
            return total + output.quantized, (
                output.codes,
                output.loss,
                output.perplexity,
                averages,
            )

        stages = codebook, averages, keys
        # Built from a stage, the carry is sharded, and varies over devices, as the body's result.
        first, _ = add_stage(jnp.zeros_like(inputs), jax.tree.map(lambda x: x[0], stages))
        with without_scan3():
            total, (codes, losses, used, averages) = lax.scan(
                add_stage, jnp.zeros_like(first), stages
            )
        output = QuantizerOutput(
            quantized=total.astype(tokens.vectors.dtype),
            codes=jnp.moveaxis(codes, 0, -1),
            loss=losses.sum(),
            perplexity=used,
        )
        return output, averages


def _sum_spec(codebooks: Array, codes: Array) -> PartitionSpec:
    return join_specs(spec_of(codes)[:-1], spec_of(codebooks)[2:])


@compiled(_sum_spec)
def _sum_of_rows(codebooks: Array, codes: Array) -> Array:
    """Adds the stages in the order of `_encode`, so that it rounds as that does."""
    wide = codebooks.astype(working_dtype(codebooks.dtype))
    total = rows_of(wide[0], codes[..., 0])
    for stage in range(1, len(codebooks)):
        total += rows_of(wide[stage], codes[..., stage])
    return total.astype(codebooks.dtype)

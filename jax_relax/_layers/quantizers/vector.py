"""Vector quantisation."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import check_count, check_flag, concrete, working_dtype
from jax_relax._core.arithmetic.products import check_precision
from jax_relax._core.derivatives import recording
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import join_specs, spec_of
from jax_relax._core.temperature import Auto, Temperature
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.quantizers.averages import Averages, update
from jax_relax._layers.quantizers.codes import (
    QuantizerOutput,
    check_codes,
    count_codes,
    decoded,
    perplexity,
)
from jax_relax._layers.quantizers.gradients import with_copied_gradient, with_rotated_gradient
from jax_relax._layers.relaxed import CallOptions, Relaxed, Schedule
from jax_relax._layers.tokens import Tokens, cast, check_dtype, serial_numbers
from jax_relax._methods.protocol import traits_of
from jax_relax._methods.softmax import Softmax
from jax_relax._selection.lookup import lookup

# Rows of about unit length, as in Flax's `Embed`.
default_codebook_init = jax.nn.initializers.variance_scaling(1.0, "fan_out", "normal")
# The multiples of `"auto"` at which a codebook trains best: a sparser map needs a longer reach.
_AUTO_SCALES_BY_ALPHA: dict[float | None, float] = {1: 0.5, 2: 2.0}


@dataclasses.dataclass(eq=False, repr=False)
class Quantizer(Relaxed):
    """`VectorQuantizer`, less the storage of its codebook."""

    num_codes: int
    features: int
    _: dataclasses.KW_ONLY
    temperature: Temperature | Schedule | None = None  # type: ignore[assignment]
    copy_gradient: bool = False
    commitment_weight: float = 0.25
    rotation_trick: bool = False
    decay: float | None = None
    restart_unused: bool = False
    axis_name: Hashable = None
    dtype: DTypeLike | None = None
    precision: lax.PrecisionLike = None

    def current_codebook(self) -> Array:
        """The code vectors: the parameter `codebook`, or with a decay `code_sums / code_counts`."""
        if self.decay is None:
            # Indexing unwraps an NNX variable, and leaves Linen's array as it is.
            return self.codebook[...]  # type: ignore[attr-defined]
        return self._averages().codebook()

    def decode(self, codes: ArrayLike) -> Array:
        """The vectors `[*tokens, features]` of integer `codes` `[*tokens]`. -1 gives zeros."""
        codebook = cast(self.current_codebook(), self.dtype)
        return rows_of(codebook, check_codes(codes, self.num_codes))

    def _averages(self) -> Averages:
        """The batch statistics. Each API supplies this and the next two."""
        raise NotImplementedError

    def _store(self, averages: Averages) -> None:
        raise NotImplementedError

    def _is_training(self, deterministic: bool | None) -> bool:
        return not check_flag("deterministic", self._is_deterministic(deterministic))

    def _codebook_shape(self) -> tuple[int, ...]:
        return self.num_codes, self.features

    def _given_temperature(self) -> Temperature | Schedule:
        if self.temperature is not None:
            return self.temperature
        return 1.0 if self.learn_temperature else "auto"

    def _check(self) -> None:
        super()._check()
        check_count("num_codes", self.num_codes)
        check_count("features", self.features)
        check_dtype(self.dtype)
        check_precision(self.precision)
        weight = concrete("commitment_weight", self.commitment_weight)
        if weight is not None and (weight.ndim or not 0 <= weight < jnp.inf):
            raise ValueError(
                "commitment_weight must be one finite number of at least 0, got "
                f"{self.commitment_weight!r}."
            )
        self._check_gradient()
        self._check_updates()

    def _check_gradient(self) -> None:
        uses_relaxation = not self.hard or self.learn_temperature or self.learn_alpha
        for name in "copy_gradient", "rotation_trick":
            if check_flag(name, getattr(self, name)) and uses_relaxation:
                raise ValueError(
                    f"{name}=True bypasses the relaxation, so hard=False, learn_temperature and "
                    f"learn_alpha have no meaning with it. Drop them, or pass {name}=False."
                )
        if self.copy_gradient and self.rotation_trick:
            raise ValueError(
                "copy_gradient=True and rotation_trick=True are two rules for the same gradient. "
                "Pass only one."
            )

    def _check_updates(self) -> None:
        restarts = check_flag("restart_unused", self.restart_unused)
        if self.decay is None:
            if restarts or self.axis_name is not None:
                raise ValueError(
                    f"{'restart_unused' if restarts else 'axis_name'} applies to the moving "
                    "averages, which need a decay. Pass decay=0.99, for instance."
                )
            return
        decay = concrete("decay", self.decay)
        if decay is not None and (decay.ndim or not 0 <= decay < 1 or self.decay is False):
            raise ValueError(
                f"decay must be None, or one number of at least 0 and below 1; got {self.decay!r}."
            )

    def _quantize(
        self,
        inputs: ArrayLike,
        mask: ArrayLike | None,
        options: CallOptions,
        deterministic: bool | None,
    ) -> QuantizerOutput:
        tokens = Tokens.check(inputs, mask, self.features, self.dtype)
        codebook = cast(self.current_codebook(), self.dtype)
        updates = self.decay is not None and self._is_training(deterministic)
        output, averages = self._encode(
            tokens, codebook, self._averages() if updates else None, options
        )
        if averages is not None:
            self._store(averages)
        quantized = output.quantized
        if self.copy_gradient:
            quantized = with_copied_gradient(quantized, tokens.vectors)
        elif self.rotation_trick:
            quantized = with_rotated_gradient(quantized, tokens.vectors)
        return dataclasses.replace(output, quantized=quantized)

    def _encode(
        self, tokens: Tokens, codebook: Array, averages: Averages | None, options: CallOptions
    ) -> tuple[QuantizerOutput, Averages | None]:
        """The output, with no gradient but the relaxation's, and any `averages` after this call."""
        return self._stage(tokens.vectors, tokens, codebook, averages, options)

    def _stage(
        self,
        queries: Array,
        tokens: Tokens,
        codebook: Array,
        averages: Averages | None,
        options: CallOptions,
    ) -> tuple[QuantizerOutput, Averages | None]:
        """`_encode` for one codebook. `queries` equal `tokens`, but take the result's gradient."""
        read = functools.partial(_read, keep=tokens.keep, precision=self.precision)
        fixed = lax.stop_gradient(recording.hard_step((queries, codebook), options["key"]))
        is_relaxed = not (self.copy_gradient or self.rotation_trick)
        vectors, codes = read(*((queries, codebook) if is_relaxed else fixed), options)
        nearest = codes
        if options["key"] is not None:
            # Pulled towards samples, every code would drift to the mean of the inputs.
            _, nearest = read(*fixed, {**options, "method": Softmax(), "hard": True})
        weights = float(self.decay is None), self.commitment_weight
        loss, used = _statistics(tokens, codebook, nearest, codes, weights)
        if averages is not None:
            averages = update(
                *lax.stop_gradient((averages, tokens.vectors, nearest, self.decay)),
                restart_unused=bool(self.restart_unused),
                axis_name=self.axis_name,
            )
        return QuantizerOutput(quantized=vectors, codes=codes, loss=loss, perplexity=used), averages


def _row_spec(codebook: Array, codes: Array) -> PartitionSpec:
    return join_specs(spec_of(codes), spec_of(codebook)[1:])


@compiled(_row_spec)
def rows_of(codebook: Array, codes: Array) -> Array:
    """`codebook[codes]`, with zeros for padding."""
    return decoded(codebook[codes], codes, len(codebook))


def _read(
    queries: Array, codebook: Array, options: CallOptions, keep: Array, precision: lax.PrecisionLike
) -> tuple[Array, Array]:
    """The code vectors, in the dtype of the queries, and their indices."""
    # A temperature has the units of a squared distance, so half precision's range is no guide.
    scored = (held_at_zero(x, options["temperature"], jnp.float32) for x in (queries, codebook))
    keywords: dict[str, Any] = {**options, "score": "l2", "where": keep, "precision": precision}
    if isinstance(options["temperature"], str) and options["temperature"] == "auto":
        alpha = traits_of(options["method"]).fixed_alpha
        keywords["temperature"] = Auto(_AUTO_SCALES_BY_ALPHA.get(alpha, 1))
    read: Callable[..., Any] = functools.partial(lookup, *scored, **keywords)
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
    tokens: Tokens, codebook: Array, nearest: Array, codes: Array, weights: tuple[float, float]
) -> tuple[Array, Array]:
    """The auxiliary loss, given the weights of its two terms, and the perplexity."""
    dtype = working_dtype(tokens.vectors.dtype, codebook.dtype)
    codebook_weight, commitment_weight = (jnp.asarray(weight, dtype) for weight in weights)
    # Read again by index: the relaxation's gradient has no place in these two terms.
    vectors, chosen = tokens.vectors.astype(dtype), codebook.astype(dtype)[nearest]
    codebook_error = jnp.square(lax.stop_gradient(vectors) - chosen)
    commitment_error = jnp.square(vectors - lax.stop_gradient(chosen))
    error = codebook_weight * codebook_error + commitment_weight * commitment_error
    return tokens.mean(error).mean(), perplexity(count_codes(codes, len(codebook)), dtype)

"""What both `attention_fn` modules do with the arguments that Flax passes them."""

import dataclasses

import jax
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_relax._attention import chunks, dense, fused
from jax_relax._attention.call import Call, check_inputs
from jax_relax._attention.dense import Einsum
from jax_relax._attention.limits import Limits, Window
from jax_relax._core.arguments.implementations import is_fused, refuse
from jax_relax._core.temperature import Temperature
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.relaxed import Relaxed
from jax_relax._methods.names import as_method
from jax_relax._selection.fused import lacking_in_method


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Flax's dropout arguments for the attention weights."""

    rate: float
    rng: Array | None
    broadcast: bool
    deterministic: bool

    @property
    def mode(self) -> bool | None:
        """The caller's mode, if known: without dropout Flax passes `deterministic=True` anyway."""
        return self.deterministic if self.rate > 0 else None

    def applied_to(self, call: Call) -> Call:
        """Draws the mask whole, as Flax does, so that a key drops the same weights."""
        if not (0 <= self.rate < 1 or (self.rate == 1 and self.deterministic)):
            raise ValueError(
                f"dropout_rate must be at least 0, and in training below 1; got {self.rate}."
            )
        if self.deterministic or self.rate == 0:
            return call
        if self.rng is None:
            raise ValueError(
                f"dropout_rate={self.rate} needs a key. Pass dropout_rng, or deterministic=True."
            )
        shared = (1,) * (len(call.shape) - 2) + call.shape[-2:]
        kept = jax.random.bernoulli(
            self.rng, 1 - self.rate, shared if self.broadcast else call.shape
        )
        return dataclasses.replace(call, kept=kept, dropout_rate=self.rate)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Attention(Relaxed):
    """`attention_fn`, less the keywords that differ between Flax's two APIs."""

    hard: bool = False
    implementation: str | None = None

    def _check(self) -> None:
        super()._check()
        if callable(self.temperature):
            raise ValueError(
                "Flax passes no step to an attention_fn, so its temperature cannot be a schedule. "
                "Give it the value schedule(step), which may be traced."
            )
        if is_fused(self.implementation):
            own = {"learn_alpha": self.learn_alpha, "hard=True": self.hard}
            refuse(lacking_in_method(as_method(self.method), self.forward_mode) | own)

    def _attend(
        self,
        inputs: tuple[ArrayLike, ArrayLike, ArrayLike],
        bias: ArrayLike | None,
        mask: ArrayLike | None,
        dropout: Dropout,
        dtype: DTypeLike | None,
        precision: lax.PrecisionLike,
        *,
        is_causal: bool,
        lengths: tuple[ArrayLike | None, ArrayLike | None],
        window: Window | None,
        sows: bool,
        score_einsum: Einsum | None = None,
        value_einsum: Einsum | None = None,
    ) -> tuple[Array, Array | None]:
        """The result `[*batch, Q, heads, Dv]`, and if it `sows` them, the weights."""
        options = self._options(None, None, dropout.mode, None)
        arrays = check_inputs(*inputs, dtype)
        limits = Limits.check(arrays[0].shape[:-3], is_causal, *lengths, window)
        call = Call.check(arrays, bias, mask, limits, None, precision=precision, **options)
        call = _held_at_zero(call, options["temperature"])
        _check_decoding(call)
        call = dropout.applied_to(call)
        has_einsum = score_einsum is not None or value_einsum is not None
        if is_fused(self.implementation):
            refuse({"sow_weights": sows, "a custom einsum": has_einsum})
            return fused.attend(call, options["method"]), None
        # Noise would depend on the chunks, and so would an einsum that quantises.
        if not (sows or has_einsum or options["method"].needs_key):
            return chunks.attend(call), None
        result, weights = dense.attend(
            call, dense.Operands.of(call), score_einsum=score_einsum, value_einsum=value_einsum
        )
        return result.swapaxes(-2, -3), weights


def _held_at_zero(call: Call, temperature: Temperature) -> Call:
    """Once the temperature is annealed to 0, only the values have a gradient."""
    scored = {"query": call.query, "key": call.key, "bias": call.bias}
    held = jax.tree.map(lambda x: held_at_zero(x, temperature, call.query.dtype), scored)
    return dataclasses.replace(call, **held)


def _check_decoding(call: Call) -> None:
    """Flax's cache passes one query, all the keys and a mask, but not the query's position."""
    *_, queries, keys = call.shape
    is_decoding = queries == 1 and keys != 1 and call.mask is not None
    if is_decoding and (call.limits.is_causal or call.limits.window is not None):
        raise ValueError(
            "is_causal and local_window_size would put this single query at position 0, wherever "
            "decoding has got to. With decode=True, leave them out: the cache's own mask is "
            "causal, and a window goes in mask=."
        )

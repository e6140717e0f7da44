"""Hard concrete gates on a layer's features."""

import dataclasses
from typing import Any

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._elementwise.hard_concrete import (
    Stretch,
    check_stretch,
    hard_concrete,
    hard_concrete_l0,
    noise_free_gates,
)
from jax_relax._layers.annealing import as_annealed
from jax_relax._layers.noisy import Noisy
from jax_relax._layers.tokens import check_features

default_logits_init = jax.nn.initializers.zeros


@dataclasses.dataclass(eq=False, repr=False)
class Pruning(Noisy):
    """`HardConcrete`, less the storage of its logits."""

    features: int
    _: dataclasses.KW_ONLY
    temperature: float = 2 / 3
    stretch: Stretch = (-0.1, 1.1)
    forward_mode: bool = False
    rng_collection: str = "sample"

    def expected_l0(self) -> Array:
        """The expected number of open gates in training: a scalar to add to the loss."""
        logits, temperature = self._wide_logits(), as_annealed(self.temperature)
        return hard_concrete_l0(logits, temperature=temperature, stretch=self.stretch).sum()

    def _check(self) -> None:
        checks.check_count("features", self.features)
        check_stretch(self.stretch)
        if callable(self.temperature) or isinstance(self.temperature, str):
            raise ValueError(
                "HardConcrete's temperature sets its gates' distribution, and cannot be 'auto' or "
                f"a schedule; got {self.temperature!r}. Pass a number, or the value schedule(step)."
            )

    def _wide_logits(self) -> Array:
        # Indexing unwraps an NNX variable, and leaves Linen's array as it is.
        logits = self.logits[...]  # type: ignore[attr-defined]
        return logits.astype(checks.working_dtype(logits.dtype))

    def _gated(self, inputs: ArrayLike, deterministic: bool | None, key_source: Any) -> Array:
        inputs, logits = check_features(inputs, self.features), self._wide_logits()
        options: dict[str, Any] = {"stretch": self.stretch, "forward_mode": self.forward_mode}
        if checks.check_flag("deterministic", self._is_deterministic(deterministic)):
            gates = noise_free_gates(logits, **options)
        else:
            key, temperature = self._draw_key(key_source), as_annealed(self.temperature)
            gates = hard_concrete(key, logits, temperature=temperature, **options)
        # In float32 at least, since a gate's cotangent is a sum over the batch.
        dtype = checks.working_dtype(inputs.dtype, gates.dtype)
        product = inputs.astype(dtype) * lax.broadcast_to_rank(gates.astype(dtype), inputs.ndim)
        return product.astype(checks.result_dtype(inputs))

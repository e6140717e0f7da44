"""Parameters, modes and keys, the Linen way."""

from typing import Any

from flax import linen as nn
from jax import Array

from jax_relax._layers.noisy import Noisy
from jax_relax._layers.relaxed import Relaxed


class Stream(Noisy):
    """The mode and the stream of a module that draws noise. It follows `nn.Dropout`."""

    @nn.nowrap
    def _is_deterministic(self: Any, deterministic: bool | None) -> bool:
        return nn.merge_param("deterministic", self.deterministic, deterministic)

    @nn.nowrap
    def _draw_key(self: Any, source: Array | None) -> Array:
        if source is not None:
            return source
        # `make_rng` falls back on "params", which lets `init` do with a single key.
        if self.scope is None or not (self.has_rng(self.rng_collection) or self.has_rng("params")):
            raise ValueError(
                f"{type(self).__name__} draws noise but has no {self.rng_collection!r} stream. "
                f"Pass rngs={{{self.rng_collection!r}: key}} to apply, or deterministic=True."
            )
        return self.make_rng(self.rng_collection)


class RelaxedModule(Stream, Relaxed, nn.Module, kw_only=True):
    """The base of the Linen modules that take a method."""

    deterministic: bool | None = None

    def __post_init__(self) -> None:
        self._check()
        super().__post_init__()

    def setup(self) -> None:
        for name, value in self._initial_parameters().items():
            setattr(self, name, self.param(name, lambda _, initial: initial, value))

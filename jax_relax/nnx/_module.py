"""Parameters, modes and keys, the NNX way."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx
from jax import Array

from jax_relax._layers.learned import with_alpha
from jax_relax._layers.noisy import Noisy
from jax_relax._layers.relaxed import Relaxed
from jax_relax._methods.names import as_method

KeySource = nnx.Rngs | nnx.RngStream | Array
Metadata = Mapping[str, Any]


class Stream(Noisy):
    """The mode and the stream of a module that draws noise. It follows `nnx.Dropout`."""

    deterministic: bool
    rngs: nnx.Rngs | nnx.RngStream | None

    def set_view(self, deterministic: bool | None = None) -> None:
        """Sets the mode, for `nnx.view`.

        Args:
          deterministic: if True, uses the method's noise-free map.
        """
        # In flax 0.12.8 to 0.12.12, `nnx.view_info` fails unless that docstring indents by two.
        if deterministic is not None:
            self.deterministic = deterministic

    def _is_deterministic(self, deterministic: bool | None) -> bool:
        return self.deterministic if deterministic is None else deterministic

    def _draw_key(self, source: KeySource | None) -> Array:
        source = self.rngs if source is None else source
        if not isinstance(source, nnx.Rngs | nnx.RngStream | None):
            return source
        stream = self._stream(source)
        if stream is None:
            raise ValueError(
                f"{type(self).__name__} draws noise but has no {self.rng_collection!r} stream. "
                f"Give it rngs=nnx.Rngs({self.rng_collection}=seed), or make it deterministic, "
                "as .eval() does."
            )
        return stream()

    def _keep_stream(self, rngs: nnx.Rngs | nnx.RngStream | None) -> None:
        stream = self._stream(rngs)
        self.rngs = nnx.data(None if stream is None else stream.fork())

    def _stream(self, rngs: nnx.Rngs | nnx.RngStream | None) -> nnx.RngStream | None:
        if not isinstance(rngs, nnx.Rngs):
            return rngs
        available = self.rng_collection in rngs or "default" in rngs
        return rngs[self.rng_collection] if available else None


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class RelaxedModule(Stream, Relaxed, nnx.Module):
    """The base of the NNX modules that take a method."""

    deterministic: bool = False
    rngs: nnx.Rngs | nnx.RngStream | None = None

    def __post_init__(self) -> None:
        self._check()
        if not isinstance(self.rngs, nnx.Rngs | nnx.RngStream | None):
            raise TypeError(
                f"rngs must be an nnx.Rngs, an RngStream or None, got {type(self.rngs).__name__}. "
                "Pass rngs=nnx.Rngs(seed)."
            )
        self._keep_stream(self.rngs if as_method(self.method).needs_key else None)
        for name, value in self._initial_parameters().items():
            setattr(self, name, nnx.Param(value))
        # A starting value would go stale, and as an array it would enter every checkpoint.
        if self.learn_temperature:
            self.temperature = nnx.static(None)  # type: ignore[arg-type]
        if self.learn_alpha:
            self.method = nnx.static(with_alpha(as_method(self.method), None))

    def __setattr__(self, name: str, value: Any) -> None:
        # NNX takes an array for data by itself, but not a pytree that holds one.
        if name == "method" and any(map(nnx.is_data, jax.tree.leaves(value))):
            value = nnx.data(value)
        super().__setattr__(name, value)


def params_key(rngs: Any) -> Array:
    """A key with which to initialise a parameter."""
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(
            f"rngs must be an nnx.Rngs to initialise the parameters, got {type(rngs).__name__}. "
            "Pass rngs=nnx.Rngs(seed)."
        )
    return rngs.params()

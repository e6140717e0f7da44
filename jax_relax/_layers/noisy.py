"""What a module that draws noise needs from its Flax API."""

from typing import Any

from jax import Array


class Noisy:
    """A mode and a source of keys. Each API's `Stream` supplies them."""

    rng_collection: str

    def _is_deterministic(self, deterministic: bool | None) -> bool:
        """The mode, given the call's argument. Asked only when there is noise to leave out."""
        raise NotImplementedError

    def _draw_key(self, source: Any) -> Array:
        """A key from the call's `source`, or else from the module's stream."""
        raise NotImplementedError

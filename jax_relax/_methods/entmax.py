"""Entmax."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import concrete
from jax_relax._core.maps import Map
from jax_relax._methods.entmax_maps import Entmax15Map, EntmaxMap
from jax_relax._methods.protocol import Mapped, Method, Traits
from jax_relax._methods.softmax import Softmax
from jax_relax._methods.sparsemax import Sparsemax


@dataclasses.dataclass(frozen=True)
class Entmax(Mapped):
    """The argmax, with the gradient of `max((alpha - 1) z - tau, 0) ** (1 / (alpha - 1))`.

    `"entmax15"` names the default. Alpha 1 is softmax and 2 is sparsemax; a larger alpha is
    sparser. In `k_hot` the weights are also capped at 1.

    Peters, Niculae and Martins (2019),
    [Sparse Sequence-to-Sequence Models](https://arxiv.org/abs/1905.05702); Correia, Niculae and
    Martins (2019), [Adaptively Sparse Transformers](https://arxiv.org/abs/1909.00015).

    Attributes:
        alpha: At least 1. It may be traced or learned, and an array that broadcasts against the
            logits with size 1 on the class axis. The Python numbers 1, 1.5 and 2 take faster
            paths.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([1.0, 1.0, -2.0])
        >>> print(rx.one_hot(logits, method=rx.Entmax(alpha=1.5), hard=False))
        [0.5 0.5 0. ]
    """

    alpha: ArrayLike = 1.5

    supports_k_hot: ClassVar[bool] = True

    def checked(self) -> Method:
        alpha = concrete("alpha", self.alpha)
        if alpha is not None and not np.all((alpha >= 1) & (alpha < np.inf)):
            raise ValueError(
                f"alpha must be finite and at least 1, got {self.alpha}. "
                "Use 1 for softmax, 2 for sparsemax, or a value between."
            )
        # A subclass would lose its own hooks.
        if type(self) is Entmax and isinstance(self.alpha, int | float):
            return {1: Softmax(), 1.5: _Entmax15(), 2: Sparsemax()}.get(self.alpha, self)
        return self

    def is_valid(self) -> Array:
        return jnp.greater_equal(self.alpha, 1) & jnp.isfinite(self.alpha)

    def _traits(self) -> Traits:
        return Traits(alpha=self.alpha)

    def _map(self, key: Array | None, index: Array | None) -> Map:
        return EntmaxMap(self.alpha)


@dataclasses.dataclass(frozen=True)
class _Entmax15(Mapped):
    """Entmax at alpha 1.5, where every power is a square or a square root."""

    supports_k_hot: ClassVar[bool] = True

    def _traits(self) -> Traits:
        return Traits(alpha=1.5)

    def _map(self, key: Array | None, index: Array | None) -> Map:
        return Entmax15Map()

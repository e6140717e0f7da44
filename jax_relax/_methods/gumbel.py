"""Gumbel noise in front of another method."""

import dataclasses
from typing import ClassVar

import jax
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.rows import Rows
from jax_relax._methods.protocol import Method, Traits, overrides, traits_of
from jax_relax._methods.softmax import Softmax


@dataclasses.dataclass(frozen=True)
class Gumbel(Method):
    """A sample from `softmax(logits)`, with the gradient of a map at the noisy logits.

    The sample is `argmax(logits + g)` for standard Gumbel noise `g`, and the relaxation is
    `base((logits + g) / temperature)`. `"gumbel_softmax"` names the default. In `k_hot` and
    `gather_top_k` it samples without replacement.

    Jang, Gu and Poole (2017),
    [Categorical Reparameterization with Gumbel-Softmax](https://arxiv.org/abs/1611.01144);
    Maddison, Mnih and Teh (2017), [The Concrete Distribution](https://arxiv.org/abs/1611.00712).

    Attributes:
        base: A deterministic method: `Softmax()`, `Sparsemax()`, `Entmax(alpha)` or your own.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> method = rx.Gumbel(rx.Sparsemax())
        >>> print(rx.one_hot(jnp.array([0.0, 50.0]), method=method, key=jax.random.key(0)))
        [0. 1.]
    """

    base: Method = dataclasses.field(default_factory=Softmax)

    needs_key: ClassVar[bool] = True

    @property
    def has_soft_value(self) -> bool:  # type: ignore[override]
        return self.base.has_soft_value

    @property
    def supports_k_hot(self) -> bool:  # type: ignore[override]
        return self.base.supports_k_hot

    def logit_noise(self, rows: Rows) -> Array:
        assert rows.key is not None
        return jax.random.gumbel(rows.key, rows.logits.shape, rows.logits.dtype)

    def choose(self, rows: Rows) -> Array:
        return self.base.choose(rows)

    def weights(self, rows: Rows) -> Array:
        return self.base.weights(rows)

    def _traits(self) -> Traits:
        base = traits_of(self.base)
        return base._replace(adds_noise=True, samples_softmax=not base.chooses)

    def _after_noise(self) -> Method:
        return self if overrides(self, Gumbel, "choose", "weights") else self.base

    def without_noise(self) -> Method:
        return self.base

    def checked(self) -> Method:
        if not isinstance(self.base, Method):
            raise TypeError(
                f"Gumbel wraps a method object, got {self.base!r}. Write Gumbel(Sparsemax())."
            )
        if self.base.needs_key:
            raise ValueError(
                f"Gumbel cannot wrap {type(self.base).__name__}, which draws noise of its own. "
                "Use that method alone, or wrap Softmax(), Sparsemax() or Entmax()."
            )
        return dataclasses.replace(self, base=self.base.checked())

    def is_valid(self) -> ArrayLike:
        return self.base.is_valid()

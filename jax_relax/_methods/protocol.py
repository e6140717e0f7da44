"""The class that every method extends."""

import abc
from typing import Any, ClassVar

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core import pytrees
from jax_relax._core.reductions import first_true
from jax_relax._core.rows import Rows


class Method(abc.ABC):
    """How a choice is made, and which relaxation supplies its gradient.

    A method is a frozen dataclass, and extending this class registers it as a pytree. It sees
    `Rows`, with the classes on the last axis, and knows nothing of axes, masks or dtypes. Only
    `weights` is required. Its fields broadcast against the logits as a temperature does, and can
    be learned; mark any other with `dataclasses.field(metadata={"static": True})`.

    A call runs `logit_noise`, then `choose`, then `weights`; the last only if the soft value or a
    gradient is wanted.

    Attributes:
        needs_key: Whether `rows.key` must be given.
        has_soft_value: False if `weights` is only a route to a gradient; `hard=False` is then
            refused.
        supports_k_hot: Whether `weights` honours `rows.k` above 1.

    Examples:
        >>> import dataclasses, jax.numpy as jnp, jax_relax as rx
        >>> @dataclasses.dataclass(frozen=True)
        ... class HeavyTailed(rx.Method):
        ...     def weights(self, rows):
        ...         mass = (1 - rows.scores) ** -2
        ...         return mass / mass.sum(axis=-1, keepdims=True)
        >>> print(rx.one_hot(jnp.array([0.0, 1.0]), method=HeavyTailed(), hard=False))
        [0.2 0.8]
    """

    needs_key: ClassVar[bool] = False
    has_soft_value: ClassVar[bool] = True
    supports_k_hot: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytrees.register(cls)

    @abc.abstractmethod
    def weights(self, rows: Rows) -> Array:
        """The relaxed choice: `[..., N]`, summing to `rows.k`, and 0 where a score is `-inf`.

        Its derivatives become those of the hard choice. Write it in ordinary JAX, with
        `jax.custom_jvp` for any derivative that you state yourself.
        """

    def logit_noise(self, rows: Rows) -> Array | None:
        """Noise of shape `[..., N]` to add to the logits before anything else. None by default."""
        return None

    def choose(self, rows: Rows) -> Array:
        """The hard choice, as int32 of shape `[..., 1]`. The first largest logit by default."""
        return first_true(rows.logits >= rows.pivot)

    def without_noise(self) -> "Method":
        """The method that a Flax module uses when `deterministic`. Itself by default."""
        return self

    def checked(self) -> "Method":
        """Raises for a bad concrete field, and returns the method to run. Itself by default.

        It is called before compilation, while fields given as Python numbers are still such.
        """
        return self

    def is_valid(self) -> ArrayLike:
        """False, per row, where a traced field is out of range; those rows become NaN."""
        return True

    def _after_noise(self) -> "Method":
        """The method whose `choose` and `weights` this one's come down to."""
        return self


def draws_sample(method: Method) -> bool:
    """Whether the hard choice can be other than the largest logit."""
    kind = type(method)
    return kind.logit_noise is not Method.logit_noise or kind.choose is not Method.choose

"""The class that every method extends, and what a method can declare of itself."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core import maps
from jax_relax._core.arguments.checks import concrete
from jax_relax._core.arithmetic.reductions import first_true
from jax_relax._core.rows import Rows, as_logits
from jax_relax._core.runtime import pytrees


class Traits(NamedTuple):
    """What a method's hooks do. A caller that has a closed form or a kernel asks this.

    Attributes:
        adds_noise: It has a `logit_noise`.
        chooses: Its `choose` may pick another class than the largest.
        samples_softmax: Its hard choice is an exact sample from `softmax(logits)`.
        alpha: Its `weights` are entmax's at this alpha: 1 for softmax and 2 for sparsemax.
        second_order: Its `weights` are Heun's correction of softmax's, as in ReinMax.
    """

    adds_noise: bool = False
    chooses: bool = False
    samples_softmax: bool = False
    alpha: ArrayLike | None = None
    second_order: bool = False

    @property
    def draws_sample(self) -> bool:
        """Whether the hard choice can be other than the largest logit."""
        return self.adds_noise or self.chooses

    @property
    def fixed_alpha(self) -> float | None:
        """`alpha`, if it is one number that is known while tracing."""
        alpha = None if self.alpha is None else concrete("alpha", self.alpha)
        return None if alpha is None or alpha.ndim else float(alpha)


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

    def _traits(self) -> Traits:
        """What the hooks of this class do. Read it through `traits_of`."""
        return Traits()

    def _after_noise(self) -> "Method":
        """The method whose `choose` and `weights` this one's come down to."""
        return self


class Mapped(Method):
    """A built-in method, whose relaxation is a `Map` and runs along the caller's own axis."""

    @abc.abstractmethod
    def _map(self, key: Array | None, index: Array | None) -> maps.Map:
        """The relaxation, given the call's key and the class that was chosen in each row."""

    def weights(self, rows: Rows) -> Array:
        logits = as_logits(rows)
        method = jax.tree.map(lambda field: jnp.asarray(field, logits.dtype), self)
        return maps.solve_and_evaluate(method._map(rows.key, rows.index), logits)


def traits_of(method: Method) -> Traits:
    """What the method's class declares, less what a subclass has changed with its own hooks."""
    traits = method._traits()
    declarer = next(cls for cls in type(method).__mro__ if "_traits" in vars(cls))
    if overrides(method, declarer, "logit_noise"):
        traits = traits._replace(adds_noise=True, samples_softmax=False)
    if overrides(method, declarer, "choose"):
        traits = traits._replace(chooses=True, samples_softmax=False)
    # A closed form or a kernel would call neither.
    if overrides(method, declarer, "weights", "is_valid"):
        traits = traits._replace(alpha=None, second_order=False)
    return traits


def map_of(method: Method, key: Array | None, index: Array | None) -> maps.Map | None:
    """The method's `Map`; None if its weights are the user's."""
    if isinstance(method, Mapped) and not overrides(method, Mapped, "weights"):
        return method._map(key, index)
    return None


def overrides(method: Method, base: type, *hooks: str) -> bool:
    """Whether the method has its own version of any of these hooks of a base class."""
    return any(getattr(type(method), hook) is not getattr(base, hook) for hook in hooks)

"""`one_hot`, `argmax` and `gather` as NNX modules."""

import dataclasses

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax._selection.argmax import argmax
from jax_relax._selection.gather import gather
from jax_relax._selection.one_hot import one_hot
from jax_relax._selection.tables import PyTree
from jax_relax.nnx._module import KeySource, RelaxedModule


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class OneHot(RelaxedModule):
    """`jax_relax.one_hot` as a module: a one-hot with the gradient of `method(logits / T)`.

    All arguments but `axis` are common to every module.

    Args:
        method: A `Method` or its name, as in `one_hot`.
        temperature: A positive constant, `"auto"`, or an optax schedule that is read at the call's
            `step` and may reach 0. When learned, the starting value, whose shape the parameter
            takes.
        hard: If False, the value is relaxed too.
        learn_temperature: Learn `T = min_temperature + softplus(raw_temperature)`.
        min_temperature: The floor of a learned temperature.
        learn_alpha: Learn `alpha = 1 + sigmoid(raw_alpha)` for the `Entmax` in `method`, starting
            from its alpha, whose shape the parameter takes.
        forward_mode: As in `one_hot`.
        deterministic: Use the method's noise-free map, and keep `hard`. Set by `train`, `eval` and
            `nnx.view`.
        rng_collection: The name of the stream that noise is drawn from.
        rngs: Where a method that draws noise gets its stream. The others keep none.
        axis: The class axis, or a tuple of axes.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import OneHot
        >>> layer = OneHot(method="gumbel_softmax", rngs=nnx.Rngs(sample=0))
        >>> print(layer(jnp.zeros(3)).sum())
        1.0
        >>> layer.eval()
        >>> print(layer(jnp.array([0.0, 0.1, 0.0])))
        [0. 1. 0.]
    """

    axis: Axis = -1

    def __call__(
        self,
        logits: ArrayLike,
        *,
        where: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> Array:
        """Chooses a class.

        Args:
            logits: Float scores of any shape.
            where: A mask that broadcasts to the logits; True keeps.
            temperature: Overrides the module's, be it constant, scheduled or learned.
            step: Where to read a schedule. It may be traced, and is ignored without a schedule.
            deterministic: Overrides the module's mode.
            rngs: An `Rngs`, a stream or a key, to use in place of the module's stream.

        Returns:
            An array with the shape and dtype of `logits`.
        """
        options = self._options(temperature, step, deterministic, rngs)
        logits = held_at_zero(logits, options["temperature"])
        return one_hot(logits, axis=self.axis, where=where, **options)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Argmax(RelaxedModule):
    """`jax_relax.argmax` as a module: the float index `one_hot(logits) @ arange(N)`.

    It takes the arguments of `OneHot`, and:

    Args:
        keepdims: Keep the class axes, with size 1.

    Examples:
        >>> import jax.numpy as jnp, optax
        >>> from jax_relax.nnx import Argmax
        >>> layer = Argmax(hard=False, temperature=optax.linear_schedule(1.0, 0.01, 100))
        >>> logits = jnp.array([0.0, 1.0])
        >>> print(f"{layer(logits, step=0):.2f} {layer(logits, step=100):.2f}")
        0.73 1.00
    """

    axis: Axis = -1
    keepdims: bool = False

    def __call__(
        self,
        logits: ArrayLike,
        *,
        where: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> Array:
        """Returns the shape of `logits` without the class axes. Arguments as in `OneHot`."""
        options = self._options(temperature, step, deterministic, rngs)
        logits = held_at_zero(logits, options["temperature"])
        return argmax(logits, self.axis, keepdims=self.keepdims, where=where, **options)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Gather(RelaxedModule):
    """`jax_relax.gather` as a module: the row `one_hot(logits) @ values`.

    It takes the arguments of `OneHot` except `axis`, and:

    Args:
        batch_dims: As in `gather`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.nnx import Gather
        >>> layer = Gather(learn_temperature=True)
        >>> print(layer(jnp.array([10.0, 30.0]), jnp.array([0.0, 1.0])))
        30.0
        >>> print(f"{layer.current_temperature():.2f}")
        1.00
    """

    batch_dims: int | None = None

    def __call__(
        self,
        values: PyTree,
        logits: ArrayLike,
        *,
        where: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> PyTree:
        """Reads `values` `[*batch, N, *features]` by `logits` `[*batch, *queries, N]`.

        Returns `[*batch, *queries, *features]` for each leaf. Keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rngs)
        logits = held_at_zero(logits, options["temperature"])
        return gather(values, logits, batch_dims=self.batch_dims, where=where, **options)

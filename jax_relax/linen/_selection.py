"""`one_hot`, `argmax` and `gather` as Linen modules."""

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax._selection.argmax import argmax
from jax_relax._selection.gather import gather
from jax_relax._selection.one_hot import one_hot
from jax_relax._selection.tables import PyTree
from jax_relax.linen._module import RelaxedModule


class OneHot(RelaxedModule, kw_only=True):
    """`jax_relax.one_hot` as a module: a one-hot with the gradient of `method(logits / T)`.

    The arguments are those of `jax_relax.nnx.OneHot`, without `rngs`. As in `nn.Dropout`, a method
    that draws noise needs `deterministic`, either here or at the call.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax_relax.linen import OneHot
        >>> layer, logits = OneHot(method="gumbel_softmax"), jnp.array([0.0, 0.1, 0.0])
        >>> rngs = {"sample": jax.random.key(0)}
        >>> print(layer.apply({}, logits, deterministic=False, rngs=rngs).sum())
        1.0
        >>> print(layer.apply({}, logits, deterministic=True))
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
        rng: Array | None = None,
    ) -> Array:
        """Returns an array with the shape and dtype of `logits`.

        `rng` is a key to use in place of the stream. Other keywords as in `jax_relax.nnx.OneHot`.
        """
        options = self._options(temperature, step, deterministic, rng)
        logits = held_at_zero(logits, options["temperature"])
        return one_hot(logits, axis=self.axis, where=where, **options)


class Argmax(RelaxedModule, kw_only=True):
    """`jax_relax.argmax` as a module: the float index `one_hot(logits) @ arange(N)`.

    It takes the arguments of `OneHot`, and `keepdims` as in `argmax`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import Argmax
        >>> print(Argmax(axis=1, keepdims=True).apply({}, jnp.zeros((2, 3, 8, 8))).shape)
        (2, 1, 8, 8)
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
        rng: Array | None = None,
    ) -> Array:
        """Returns the shape of `logits` without the class axes. Arguments as in `OneHot`."""
        options = self._options(temperature, step, deterministic, rng)
        logits = held_at_zero(logits, options["temperature"])
        return argmax(logits, self.axis, keepdims=self.keepdims, where=where, **options)


class Gather(RelaxedModule, kw_only=True):
    """`jax_relax.gather` as a module: the row `one_hot(logits) @ values`.

    It takes the arguments of `OneHot` except `axis`, and `batch_dims` as in `gather`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax_relax.linen import Gather
        >>> layer = Gather(learn_temperature=True)
        >>> values, logits = jnp.array([10.0, 30.0]), jnp.array([0.0, 1.0])
        >>> variables = layer.init(jax.random.key(0), values, logits)
        >>> print(layer.apply(variables, values, logits), list(variables["params"]))
        30.0 ['raw_temperature']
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
        rng: Array | None = None,
    ) -> PyTree:
        """Reads `values` `[*batch, N, *features]` by `logits` `[*batch, *queries, N]`.

        Returns `[*batch, *queries, *features]` for each leaf. Keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rng)
        logits = held_at_zero(logits, options["temperature"])
        return gather(values, logits, batch_dims=self.batch_dims, where=where, **options)

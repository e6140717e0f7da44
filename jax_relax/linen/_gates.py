"""`gate` and `hard_concrete` as Linen modules."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._elementwise.gate import gate
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.pruning import Pruning, default_logits_init
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax.linen._module import RelaxedModule, Stream


class Gate(RelaxedModule, kw_only=True):
    """`jax_relax.gate` as a module: `logits > 0`, or a draw from `sigmoid(logits)`, as 0 or 1.

    It takes the arguments of `OneHot` except `axis`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import Gate
        >>> print(Gate(method="reinmax").apply({}, jnp.array([-0.1, 0.1]), deterministic=True))
        [0. 1.]
    """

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
        """Returns an array with the shape and dtype of `logits`. Arguments as in `OneHot`."""
        options = self._options(temperature, step, deterministic, rng)
        logits = held_at_zero(logits, options["temperature"])
        return gate(logits, where=where, **options)


class HardConcrete(Stream, Pruning, nn.Module, kw_only=True):
    """Multiplies each feature by a gate that can close completely, learning `logits` `[features]`.

    The gates and the arguments are those of `jax_relax.nnx.HardConcrete`, without `rngs`. As in
    `nn.Dropout`, `deterministic` must be given, either here or at the call.

    Louizos, Welling and Kingma (2018),
    [Learning Sparse Neural Networks through L0 Regularization](https://arxiv.org/abs/1712.01312).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import HardConcrete
        >>> layer, variables = HardConcrete(2), {"params": {"logits": jnp.array([-9.0, 9.0])}}
        >>> print(layer.apply(variables, jnp.full(2, 4.0), deterministic=True))
        [0. 4.]
        >>> print(f"{layer.apply(variables, method='expected_l0'):.2f}")
        1.00
    """

    deterministic: bool | None = None
    logits_init: nn.initializers.Initializer = default_logits_init
    param_dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        self._check()
        super().__post_init__()

    def setup(self) -> None:
        self.logits = self.param("logits", self.logits_init, (self.features,), self.param_dtype)

    def __call__(
        self, inputs: ArrayLike, *, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        """Gates `inputs` `[..., features]`, and keeps their dtype. Keywords as in `OneHot`."""
        return self._gated(inputs, deterministic, rng)

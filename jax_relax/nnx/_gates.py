"""`gate` and `hard_concrete` as NNX modules."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._elementwise.gate import gate
from jax_relax._layers.annealing import held_at_zero
from jax_relax._layers.pruning import Pruning, default_logits_init
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax.nnx._module import KeySource, RelaxedModule, Stream, params_key


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Gate(RelaxedModule):
    """`jax_relax.gate` as a module: `logits > 0`, or a draw from `sigmoid(logits)`, as 0 or 1.

    It takes the arguments of `OneHot` except `axis`. The temperature may have one entry for each
    gate.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import Gate
        >>> layer = Gate(method="reinmax", rngs=nnx.Rngs(sample=0))
        >>> print(layer(jnp.array([-50.0, 50.0])))
        [0. 1.]
        >>> layer.eval()
        >>> print(layer(jnp.array([-0.1, 0.1])))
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
        rngs: KeySource | None = None,
    ) -> Array:
        """Returns an array with the shape and dtype of `logits`. Arguments as in `OneHot`."""
        options = self._options(temperature, step, deterministic, rngs)
        logits = held_at_zero(logits, options["temperature"])
        return gate(logits, where=where, **options)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class HardConcrete(Stream, Pruning, nnx.Module):
    """Multiplies each feature by a learned gate that can close completely.

    In training the gates are one draw of `hard_concrete(key, logits)`, shared by the batch. In
    evaluation they are `clip(low + (high - low) * sigmoid(logits), 0, 1)`, with
    `(low, high) = stretch`. Add a multiple of `expected_l0()` to the loss to prune.

    Louizos, Welling and Kingma (2018),
    [Learning Sparse Neural Networks through L0 Regularization](https://arxiv.org/abs/1712.01312).

    Args:
        features: The width of the inputs, and the number of gates.
        temperature: As in `hard_concrete`.
        stretch: As in `hard_concrete`.
        forward_mode: As in `one_hot`.
        rng_collection: As in `OneHot`.
        deterministic: Draw no noise. Set by `train`, `eval` and `nnx.view`.
        logits_init: The initialiser of the parameter `logits`, `[features]`. The default, zeros,
            leaves each gate half open. From 2.4 up, a gate is exactly 1 in evaluation.
        param_dtype: The dtype of `logits`.
        rngs: Initialises the logits, and supplies the stream for the noise.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import HardConcrete
        >>> layer = HardConcrete(3, deterministic=True, rngs=nnx.Rngs(0))
        >>> layer.logits[...] = jnp.array([-9.0, 0.0, 9.0])
        >>> print(layer(jnp.full(3, 4.0)).round(2), f"{layer.expected_l0():.2f}")
        [0. 2. 4.] 1.83
    """

    deterministic: bool = False
    logits_init: dataclasses.InitVar[nnx.Initializer] = default_logits_init
    param_dtype: DTypeLike = jnp.float32
    rngs: nnx.Rngs

    def __post_init__(self, logits_init: nnx.Initializer) -> None:
        self._check()
        key = params_key(self.rngs)
        self._keep_stream(self.rngs)
        self.logits = nnx.Param(logits_init(key, (self.features,), self.param_dtype))

    def __call__(
        self, inputs: ArrayLike, *, deterministic: bool | None = None, rngs: KeySource | None = None
    ) -> Array:
        """Gates `inputs` `[..., features]`, and keeps their dtype. Keywords as in `OneHot`."""
        return self._gated(inputs, deterministic, rngs)

"""The vector quantiser as a Linen module."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._layers.quantizer import Quantizer, QuantizerOutput, default_codebook_init
from jax_relax._layers.relaxed import Schedule
from jax_relax.linen._module import RelaxedModule


class VectorQuantizer(Quantizer, RelaxedModule, kw_only=True):
    """Replaces each vector by the nearest row of a learned `codebook`, `[num_codes, features]`.

    The result is `lookup(inputs, codebook, score="l2", ...)`. The auxiliary loss and the
    arguments are those of `jax_relax.nnx.VectorQuantizer`, without `rngs`.

    van den Oord, Vinyals and Kavukcuoglu (2017),
    [Neural Discrete Representation Learning](https://arxiv.org/abs/1711.00937).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import VectorQuantizer
        >>> variables = {"params": {"codebook": jnp.array([[0.0, 0.0], [1.0, 1.0]])}}
        >>> layer = VectorQuantizer(num_codes=2, features=2)
        >>> output = layer.apply(variables, jnp.array([[0.5, 1.0], [0.0, 0.5]]))
        >>> print(output.codes, output.quantized[0], output.loss)
        [1 0] [1. 1.] 0.15625
    """

    codebook_init: nn.initializers.Initializer = default_codebook_init
    param_dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        super().setup()
        shape = (self.num_codes, self.features)
        self.codebook = self.param("codebook", self.codebook_init, shape, self.param_dtype)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        temperature: ArrayLike | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rng: Array | None = None,
    ) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, features]`, but for those where `mask` is False.

        Other keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rng)
        return self._quantize(inputs, mask, self.codebook, options)

"""The vector quantiser as an NNX module."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_relax._layers.quantizer import Quantizer, QuantizerOutput, default_codebook_init
from jax_relax._layers.relaxed import Schedule
from jax_relax.nnx._module import KeySource, RelaxedModule, params_key


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class VectorQuantizer(Quantizer, RelaxedModule):
    """Replaces each vector by the nearest row of a learned codebook.

    The result is `lookup(inputs, codebook, score="l2", ...)`, whose relaxation trains both the
    inputs and the codebook. For an input `x` and its nearest code `e`, the auxiliary loss is
    `mean((stop_gradient(x) - e) ** 2) + commitment_weight * mean((x - stop_gradient(e)) ** 2)`,
    over the features of the unmasked vectors.

    van den Oord, Vinyals and Kavukcuoglu (2017),
    [Neural Discrete Representation Learning](https://arxiv.org/abs/1711.00937).

    It takes the arguments of `OneHot` except `axis`, and:

    Args:
        num_codes: The number of rows in the codebook.
        features: The width of each row, and of the inputs.
        copy_gradient: Use the paper's rule in place of the relaxation: the inputs receive the
            gradient of the result unchanged, and only the auxiliary loss trains the codebook.
            `method` then decides only whether the code is the nearest or a sample.
        commitment_weight: The weight of the term that pulls the inputs towards their codes.
        codebook_init: The initialiser of the parameter `codebook`, `[num_codes, features]`.
        param_dtype: The dtype of `codebook`.
        rngs: Initialises the codebook, and supplies the stream for any noise.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import VectorQuantizer
        >>> layer = VectorQuantizer(num_codes=2, features=2, rngs=nnx.Rngs(0))
        >>> layer.codebook[...] = jnp.array([[0.0, 0.0], [1.0, 1.0]])
        >>> output = layer(jnp.array([[0.5, 1.0], [0.0, 0.5]]))
        >>> print(output.codes, output.quantized[0], output.loss)
        [1 0] [1. 1.] 0.15625
    """

    codebook_init: dataclasses.InitVar[nnx.Initializer] = default_codebook_init
    param_dtype: DTypeLike = jnp.float32
    rngs: nnx.Rngs = dataclasses.field()  # Required here, unlike in the base.

    def __post_init__(self, codebook_init: nnx.Initializer) -> None:
        key = params_key(self.rngs)
        super().__post_init__()
        shape = (self.num_codes, self.features)
        self.codebook = nnx.Param(codebook_init(key, shape, self.param_dtype))

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        temperature: ArrayLike | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, features]`.

        `mask` `[*tokens]` is False for padding, which may hold NaN and counts in neither the loss
        nor the perplexity. Other keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rngs)
        return self._quantize(inputs, mask, self.codebook[...], options)

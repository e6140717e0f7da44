"""The quantisers as Linen modules."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._layers.quantizers.averages import Averages
from jax_relax._layers.quantizers.codes import QuantizerOutput
from jax_relax._layers.quantizers.residual import Residual, default_codebooks_init
from jax_relax._layers.quantizers.scalar import Scalar
from jax_relax._layers.quantizers.vector import Quantizer, default_codebook_init
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax.linen._module import RelaxedModule


class VectorQuantizer(Quantizer, RelaxedModule, kw_only=True):
    """Replaces each vector by the nearest row of a learned `codebook`, `[num_codes, features]`.

    The result is `lookup(inputs, codebook, score="l2", ...)`. The auxiliary loss and the
    arguments are those of `jax_relax.nnx.VectorQuantizer`, without `rngs`.

    With a `decay`, the codebook is kept in `"batch_stats"`, and `deterministic` must be given, here
    or at the call. A call in training needs `mutable=["batch_stats"]`; `init` updates nothing.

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
        shape = self._codebook_shape()
        if self.decay is None:
            self.codebook = self.param("codebook", self.codebook_init, shape, self.param_dtype)
        else:
            dtype = working_dtype(self.param_dtype)
            self.code_sums = self.variable(
                "batch_stats",
                "code_sums",
                lambda: self.codebook_init(self.make_rng("params"), shape, dtype),
            )
            self.code_counts = self.variable(
                "batch_stats", "code_counts", jnp.ones, shape[:-1], dtype
            )

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rng: Array | None = None,
    ) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, features]`, but for those where `mask` is False.

        Other keywords as in `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rng)
        return self._quantize(inputs, mask, options, deterministic)

    @nn.nowrap
    def _is_training(self, deterministic: bool | None) -> bool:
        if self.is_initializing() or not super()._is_training(deterministic):
            return False
        if not self.is_mutable_collection("batch_stats"):
            raise ValueError(
                f"In training, {type(self).__name__} with a decay updates its 'batch_stats'. Pass "
                "mutable=['batch_stats'] to apply, or deterministic=True."
            )
        return True

    @nn.nowrap
    def _averages(self) -> Averages:
        return Averages(self.code_counts.value, self.code_sums.value)

    @nn.nowrap
    def _store(self, averages: Averages) -> None:
        self.code_counts.value, self.code_sums.value = averages


class ResidualQuantizer(Residual, VectorQuantizer, kw_only=True):
    """Replaces each vector by a sum of codes, one from each of `num_quantizers` codebooks.

    The results and the arguments are those of `jax_relax.nnx.ResidualQuantizer`, without `rngs`.
    The codebook is `[num_quantizers, num_codes, features]`, kept as in `VectorQuantizer`.

    Zeghidour et al. (2021), [SoundStream](https://arxiv.org/abs/2107.03312).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import ResidualQuantizer
        >>> variables = {"params": {"codebook": jnp.array([[[0.0], [4.0]], [[-1.0], [1.0]]])}}
        >>> layer = ResidualQuantizer(num_quantizers=2, num_codes=2, features=1)
        >>> codes = layer.apply(variables, jnp.array([3.2])).codes
        >>> print(codes, layer.apply(variables, codes, method="decode"))
        [1 0] [3.]
    """

    codebook_init: nn.initializers.Initializer = default_codebooks_init


class ScalarQuantizer(Scalar, nn.Module, kw_only=True):
    """Bounds each feature and rounds it to one of a few levels. It has no variables and no loss.

    The formula and the arguments are those of `jax_relax.nnx.ScalarQuantizer`.

    Mentzer et al. (2024), [Finite Scalar Quantization](https://arxiv.org/abs/2309.15505).

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.linen import ScalarQuantizer
        >>> layer = ScalarQuantizer(levels=(4, 3))
        >>> codes = layer.apply({}, jnp.array([9.0, -0.1])).codes
        >>> print(codes, layer.apply({}, codes, method="decode"))
        7 [0.5 0. ]
    """

    def __post_init__(self) -> None:
        self.levels = self._checked_levels()
        super().__post_init__()

    def __call__(self, inputs: ArrayLike, *, mask: ArrayLike | None = None) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, len(levels)]`, but for those where `mask` is False."""
        return self._quantize(inputs, mask)

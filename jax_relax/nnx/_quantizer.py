"""The quantisers as NNX modules."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._layers.quantizers.averages import Averages
from jax_relax._layers.quantizers.codes import QuantizerOutput
from jax_relax._layers.quantizers.residual import Residual, default_codebooks_init
from jax_relax._layers.quantizers.scalar import Scalar
from jax_relax._layers.quantizers.vector import Quantizer, default_codebook_init
from jax_relax._layers.relaxed import Schedule, Temperature
from jax_relax.nnx._module import KeySource, Metadata, RelaxedModule, params_key


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class VectorQuantizer(Quantizer, RelaxedModule):
    """Replaces each vector by the nearest row of a learned codebook.

    The result is `lookup(inputs, codebook, score="l2", ...)`, whose relaxation trains both the
    inputs and the codebook. For an input `x` and its nearest code `e`, the auxiliary loss is
    `mean((stop_gradient(x) - e) ** 2) + commitment_weight * mean((x - stop_gradient(e)) ** 2)`,
    over the features of the unmasked vectors.

    With a `decay` there is no parameter `codebook`, and the loss has only its second term. Each
    code is `code_sums / code_counts`, two `nnx.BatchStat`s that every call in training updates with
    the sum and the number of the inputs nearest to it: `new = decay * old + (1 - decay) * batch`.

    `decode(codes)` returns the vectors of integer codes, and `current_codebook()` all of them.

    In `decode`, -1 gives zeros, and any other code out of range is an error, or NaN if it is
    traced. An unmasked NaN gets the code -1, and shows in `quantized` and `loss`. With every token
    masked, the loss is 0 and nothing is updated.

    A call quantises with the codebook as it stands, and then updates it, leaving out inputs that
    are not finite. Each input restarts at most one code, so no key is needed, and that code gets
    the mean count. A code that is no longer chosen restarts after about `2.3 / (1 - decay)` steps;
    with many more codes than tokens in a batch, use a `decay` nearer to 1.

    Under the rotation trick a zero input has its gradient copied, a zero code passes none, and an
    input exactly opposite its code has it reflected. The factors in `"auto"` are those at which
    each map trained a codebook better.

    van den Oord, Vinyals and Kavukcuoglu (2017),
    [Neural Discrete Representation Learning](https://arxiv.org/abs/1711.00937); Fifty et al.
    (2025), [Restructuring Vector Quantization with the Rotation Trick](https://arxiv.org/abs/2410.06424).

    It takes the arguments of `OneHot` except `axis`, and:

    Args:
        num_codes: The number of rows in the codebook.
        features: The width of each row, and of the inputs.
        temperature: In the units of a squared distance. None means `"auto"`, or a start of 1 if it
            is learned. `"auto"` is half of `lookup`'s for softmax, twice it for sparsemax, and
            the same for the other maps.
        copy_gradient: Use the paper's rule in place of the relaxation: the inputs receive the
            gradient of the result unchanged, and only the auxiliary loss trains the codebook.
            `method` then decides only whether the code is the nearest or a sample.
        commitment_weight: The weight of the term that pulls the inputs towards their codes.
        rotation_trick: As `copy_gradient`, but the result is differentiated as `|e| / |x| * R @ x`,
            with the scale and the rotation `R` from `x` to `e` held constant.
        decay: Update the codebook by moving averages, and not by its gradient. From 0 to below 1.
        restart_unused: Move each code whose count is below a tenth of the mean to an input of the
            batch, those furthest from their codes first. It needs a `decay`.
        axis_name: The axis or axes of `pmap`, `shard_map` or `vmap` to sum the updates over, so
            that replicas stay identical. It needs a `decay`.
        dtype: The inputs and the codebook are cast to it. By default neither is, and the result
            has the dtype of the inputs.
        precision: As in `lookup`.
        codebook_init: The initialiser of the codebook, `[num_codes, features]`. To start from
            data, pass `jax_relax.kmeans_init(inputs)`.
        codebook_metadata: For the variable `codebook` or `code_sums`, as in `nnx.Linear`.
        param_dtype: The dtype of `codebook`. Moving averages are float32 at least.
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
    codebook_metadata: dataclasses.InitVar[Metadata | None] = None
    param_dtype: DTypeLike = jnp.float32
    rngs: nnx.Rngs = dataclasses.field()  # Required here, unlike in the base.

    def __post_init__(
        self, codebook_init: nnx.Initializer, codebook_metadata: Metadata | None
    ) -> None:
        key = params_key(self.rngs)
        super().__post_init__()
        shape, metadata = self._codebook_shape(), codebook_metadata or {}
        if self.decay is None:
            self.codebook = nnx.Param(codebook_init(key, shape, self.param_dtype), **metadata)
        else:
            dtype = working_dtype(self.param_dtype)
            self.code_counts = nnx.BatchStat(jnp.ones(shape[:-1], dtype))
            self.code_sums = nnx.BatchStat(codebook_init(key, shape, dtype), **metadata)

    def __call__(
        self,
        inputs: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        temperature: Temperature | Schedule | None = None,
        step: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: KeySource | None = None,
    ) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, features]`.

        `mask` `[*tokens]` is False for padding, which may hold NaN and counts in no loss,
        perplexity or moving average. A deterministic call updates nothing. Other keywords as in
        `OneHot`.
        """
        options = self._options(temperature, step, deterministic, rngs)
        return self._quantize(inputs, mask, options, deterministic)

    def _averages(self) -> Averages:
        return Averages(self.code_counts[...], self.code_sums[...])

    def _store(self, averages: Averages) -> None:
        self.code_counts[...], self.code_sums[...] = averages


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class ResidualQuantizer(Residual, VectorQuantizer):
    """Replaces each vector by a sum of codes, one from each of `num_quantizers` codebooks.

    Each stage is a `VectorQuantizer` of `inputs` less the earlier stages' codes. The result's
    `codes` are `[*tokens, num_quantizers]`, its `perplexity` is `[num_quantizers]`, and its `loss`
    is the sum of the stages'. `copy_gradient` and `rotation_trick` apply once, from the sum of the
    codes to the inputs. `decode(codes)` returns that sum, to which a code of -1 adds nothing.

    To decode at a lower bit rate, set the later stages' codes to -1. A relaxation's gradient
    runs through every stage, and `"auto"` fits a temperature at each.

    Zeghidour et al. (2021), [SoundStream](https://arxiv.org/abs/2107.03312).

    It takes the arguments of `VectorQuantizer`, which hold for every stage, and:

    Args:
        num_quantizers: The number of stages. It is the first argument, and the first axis of the
            codebook, `[num_quantizers, num_codes, features]`, and of the moving averages.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jax_relax.nnx import ResidualQuantizer
        >>> layer = ResidualQuantizer(num_quantizers=2, num_codes=2, features=1, rngs=nnx.Rngs(0))
        >>> layer.codebook[...] = jnp.array([[[0.0], [4.0]], [[-1.0], [1.0]]])
        >>> output = layer(jnp.array([3.2]))
        >>> print(output.codes, output.quantized, layer.decode(jnp.array([1, -1])))
        [1 0] [3.] [4.]
    """

    codebook_init: dataclasses.InitVar[nnx.Initializer] = default_codebooks_init
    rngs: nnx.Rngs = dataclasses.field()


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class ScalarQuantizer(Scalar, nnx.Module):
    """Bounds each feature and rounds it to one of a few levels. It has no variables and no loss.

    A feature `x` with `L` levels becomes `round((L - 1) / 2 * tanh(x + s) - o) / (L // 2)`, where
    `round` has the identity as its gradient. For odd `L`, `o` and `s` are 0. For even `L`, `o` is
    1/2 and `s = arctanh(1 / (L - 1))`, which takes 0 to 0; at `L = 2`, `s` is 0.

    A code numbers the `prod(levels)` vectors, with the first feature as its least significant
    digit. It is computed in float32 at least. `decode(codes)` returns the vectors.

    A feature's values are `(arange(L) - L // 2) / (L // 2)`: -1 and 0 for two levels, and -1, 0 and
    1 for three. There must be fewer than `2 ** 31` codes.

    Mentzer et al. (2024), [Finite Scalar Quantization](https://arxiv.org/abs/2309.15505).

    Args:
        levels: The number of levels of each feature, at least 2.
        dtype: The inputs are cast to it. By default the result has the dtype of the inputs, and
            `decode` returns float32.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_relax.nnx import ScalarQuantizer
        >>> layer = ScalarQuantizer(levels=(4, 3))
        >>> output = layer(jnp.array([9.0, -0.1]))
        >>> print(output.codes, layer.decode(output.codes))
        7 [0.5 0. ]
    """

    def __post_init__(self) -> None:
        self.levels = nnx.static(self._checked_levels())

    def __call__(self, inputs: ArrayLike, *, mask: ArrayLike | None = None) -> QuantizerOutput:
        """Quantises `inputs` `[*tokens, len(levels)]`. `mask` is as in `VectorQuantizer`."""
        return self._quantize(inputs, mask)

"""The perturbed argmax."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.checks import check_count
from jax_relax._core.reductions import kth_largest, row_sum, top_k_flags
from jax_relax._core.rows import Rows, gumbel_noise, scale
from jax_relax._core.rules import select, variation
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.protocol import Method
from jax_relax._methods.softmax import Softmax

# No noise bridges a gap this wide, so a score further from the pivot would add only variance.
_NOISE_REACH = 40.0


@dataclasses.dataclass(frozen=True)
class Perturbed(Method):
    """The method `"perturbed"`: the argmax, with the gradient of its average under noise.

    The relaxation is the mean of `one_hot(argmax(logits / temperature + noise))`, or of the top
    `k` in `k_hot`. Its gradient is an unbiased score-function estimate from the same draws, with
    the noise-free choice as a baseline. Time grows with `num_samples` and memory does not.

    The estimate is piecewise constant in the logits, so its higher derivatives are not those of
    the relaxation.

    Berthet, Blondel, Teboul, Cuturi, Vert and Bach (2020),
    [Learning with Differentiable Perturbed Optimizers](https://arxiv.org/abs/2002.08676).

    Attributes:
        num_samples: How many draws to average. Static.
        noise: `"normal"`, or `"gumbel"`, whose relaxation tends to softmax. Static.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> method = rx.Perturbed(num_samples=1000)
        >>> key = jax.random.key(0)
        >>> print(rx.one_hot(jnp.zeros(2), method=method, key=key, hard=False).round(1))
        [0.5 0.5]
    """

    num_samples: int = dataclasses.field(default=100, metadata={"static": True})
    noise: Literal["normal", "gumbel"] = dataclasses.field(
        default="normal", metadata={"static": True}
    )

    needs_key: ClassVar[bool] = True
    supports_k_hot: ClassVar[bool] = True

    def checked(self) -> Method:
        check_count("num_samples", self.num_samples)
        if self.noise not in ("normal", "gumbel"):
            raise ValueError(f"noise must be 'normal' or 'gumbel', got {self.noise!r}.")
        return self

    def without_noise(self) -> Method:
        return Softmax()

    def weights(self, rows: Rows) -> Array:
        scores = scale(rows.logits, rows.pivot, rows.temperature)
        fixed = lax.stop_gradient(scores)
        change = variation(select(jnp.abs(fixed) < _NOISE_REACH, scores, 0))
        baseline = _winners(fixed, rows.k)

        def sample(key: Array) -> Array:
            if self.noise == "normal":
                noise = log_density_slope = jax.random.normal(key, fixed.shape, fixed.dtype)
            else:
                noise = gumbel_noise(key, rows)
                log_density_slope = -jnp.expm1(-noise)
            winners = _winners(fixed + noise, rows.k)
            shift = (winners - baseline) * row_sum(log_density_slope * change)
            # As in the other methods, a class with no part in the result ignores its cotangent.
            return winners + jnp.where(winners != baseline, shift, 0)

        return sample_mean(sample, rows.key, self.num_samples)


def _winners(scores: Array, k: int) -> Array:
    if k == 1:
        # One reduction: comparing with a maximum would rely on the noise rounding alike twice.
        return jax.nn.one_hot(jnp.argmax(scores, axis=-1), scores.shape[-1], dtype=scores.dtype)
    return top_k_flags(scores, kth_largest(scores, k), k).astype(scores.dtype)

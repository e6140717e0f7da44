"""The perturbed argmax."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import maps
from jax_relax._core.arguments.checks import check_count
from jax_relax._core.arithmetic.largest import top_k
from jax_relax._core.arithmetic.reductions import class_ids, row_sum
from jax_relax._core.logits import Logits
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.protocol import Mapped, Method
from jax_relax._methods.softmax import Softmax

# No noise bridges a gap this wide, so a score further from the pivot would add only variance.
_NOISE_REACH = 40.0


@dataclasses.dataclass(frozen=True)
class Perturbed(Mapped):
    """The method `"perturbed"`: the argmax, with the gradient of its average under noise.

    The relaxation is the mean of `one_hot(argmax(logits / temperature + noise))`, or of the top
    `k` in `k_hot`. Its gradient is an unbiased score-function estimate from the same draws, with
    the noise-free choice as a baseline. Time grows with `num_samples` and memory does not.

    The estimate is piecewise constant in the logits, so its higher derivatives are not those of
    the relaxation. A Flax module in evaluation uses `Softmax` in its place, so with `hard=False`
    its result there is a softmax, and not the average that it was trained with.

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

    def _map(self, key: Array | None, index: Array | None) -> maps.Map:
        return _PerturbedMap(key, self.num_samples, self.noise)


@dataclasses.dataclass(frozen=True)
class _PerturbedMap(maps.Map):
    key: Array | None
    num_samples: int = dataclasses.field(metadata={"static": True})
    noise: str = dataclasses.field(metadata={"static": True})

    def forward(self, logits: Logits, pivot: Array) -> Array:
        scores = logits.scores(pivot)

        def sample(key: Array) -> Array:
            return _winners(scores + draw_noise(self.noise, key, scores)[0], logits)

        return logits.guard(sample_mean(sample, self.key, self.num_samples), pivot)

    def backward(self, logits: Logits, pivot: Array, cotangent: Array) -> maps.Cotangents:
        scores = lax.stop_gradient(logits).scores(pivot)
        baseline = _winners(scores, logits)

        def sample(key: Array) -> Array:
            noise, log_density_slope = draw_noise(self.noise, key, scores)
            change = _winners(scores + noise, logits) - baseline
            # As in the other methods, a class with no part in the result ignores its cotangent.
            gain = row_sum(change * jnp.where(change != 0, cotangent, 0), logits.axis)
            return gain * log_density_slope

        d_scores = sample_mean(sample, self.key, self.num_samples)
        d_scores = jnp.where(jnp.abs(scores) < _NOISE_REACH, d_scores, 0)
        return maps.Cotangents(*logits.pull_scores(d_scores, pivot))


def draw_noise(kind: str, key: Array, like: Array) -> tuple[Array, Array]:
    """Normal or Gumbel noise, and the slope of its negative log-density there."""
    if kind == "normal":
        noise = jax.random.normal(key, like.shape, like.dtype)
        return noise, noise
    noise = jax.random.gumbel(key, like.shape, like.dtype)
    return noise, -jnp.expm1(-noise)


def _winners(scores: Array, logits: Logits) -> Array:
    if logits.k == 1:
        # One reduction: comparing with a maximum would rely on the noise rounding alike twice.
        index = jnp.argmax(scores, logits.axis, keepdims=True).astype(jnp.int32)
        return (class_ids(scores, logits.axis) == index).astype(scores.dtype)
    return top_k(scores, logits.k, logits.axis)[1].astype(scores.dtype)

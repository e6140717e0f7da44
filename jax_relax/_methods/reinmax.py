"""ReinMax."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jax_relax._core import maps
from jax_relax._core.arithmetic.reductions import centred, class_ids, entry_at
from jax_relax._core.logits import Logits
from jax_relax._methods.categorical import Categorical
from jax_relax._methods.protocol import Traits
from jax_relax._methods.softmax import SoftmaxMap


@dataclasses.dataclass(frozen=True)
class ReinMax(Categorical):
    """The method `"reinmax"`: a sample, with a gradient accurate to second order.

    With the one-hot sample `d` and `J(p) = diag(p) - p p^T`, the Jacobian is
    `2 J((d + softmax(logits / temperature)) / 2) - J(softmax(logits)) / 2`. At temperature 1 its
    mean is the true gradient of any quadratic loss; the paper uses temperatures of 1 and above.
    The temperature tunes the estimator and itself receives no gradient. There is no soft value.

    Higher derivatives are those of this formula with the sample held fixed. They do not estimate
    the expected loss's.

    Liu, Dong, Liu, Yu and Gao (2023),
    [Bridging Discrete and Backpropagation](https://arxiv.org/abs/2304.08612).

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def first(logits):
        ...     return rx.one_hot(logits, method=rx.ReinMax(), key=jax.random.key(0))[0]
        >>> print(jax.grad(first)(jnp.zeros(2)))
        [ 0.25 -0.25]
    """

    def _traits(self) -> Traits:
        return Traits(chooses=True, samples_softmax=True, second_order=True)

    def _map(self, key: Array | None, index: Array | None) -> maps.Map:
        assert index is not None
        return _ReinMaxMap(index)


@dataclasses.dataclass(frozen=True)
class _ReinMaxMap(maps.Map):
    index: Array

    def forward(self, logits: Logits, pivot: Array) -> Array:
        chosen = jnp.equal(class_ids(logits.values, logits.axis), self.index)
        return logits.guard(chosen.astype(logits.dtype), pivot)

    def backward(self, logits: Logits, pivot: Array, cotangent: Array) -> maps.Cotangents:
        untempered = dataclasses.replace(logits, temperature=jnp.ones_like(logits.temperature))
        chosen = jnp.equal(class_ids(logits.values, logits.axis), self.index)
        mass = jnp.exp(logits.scores(pivot))
        deviation, total = centred(mass, cotangent, logits.axis)
        # The mean at the midpoint lies halfway from the softmax's to the sample's entry.
        deviation -= entry_at(deviation, self.index, logits.axis) / 2
        midpoint = (chosen.astype(mass.dtype) + mass * (1 / total)) / 2
        at_midpoint = midpoint * jnp.where(midpoint == 0, 0, deviation)
        at_start = SoftmaxMap().backward(untempered, pivot, cotangent).values
        return maps.Cotangents(logits.guard_cotangent(2 * at_midpoint - at_start / 2, pivot))

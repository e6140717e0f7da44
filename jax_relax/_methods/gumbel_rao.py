"""Gumbel-Rao."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core import maps
from jax_relax._core.arguments.checks import check_count
from jax_relax._core.arithmetic.reductions import class_ids, row_sum
from jax_relax._core.derivatives.rules import stand_in
from jax_relax._core.logits import Logits, pinned
from jax_relax._methods.categorical import Categorical
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.protocol import Method, Traits
from jax_relax._methods.softmax import SoftmaxMap


@dataclasses.dataclass(frozen=True)
class GumbelRao(Categorical):
    """The method `"gumbel_rao"`: straight-through Gumbel-softmax with less variance.

    The gradient of `softmax((logits + g) / temperature)` is averaged over draws of the noise `g`
    that all give the same hard sample, which keeps its mean. Time grows with `num_samples` and
    memory does not. There is no soft value.

    Higher derivatives are those of that average with the noise held fixed. They do not estimate
    the expected loss's.

    Paulus, Maddison and Krause (2021),
    [Rao-Blackwellizing the Straight-Through Gumbel-Softmax Gradient Estimator](https://arxiv.org/abs/2010.04838).

    Attributes:
        num_samples: How many draws to average. Static.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> method = rx.GumbelRao(num_samples=20)
        >>> print(rx.one_hot(jnp.array([0.0, 50.0]), method=method, key=jax.random.key(0)))
        [0. 1.]
    """

    num_samples: int = dataclasses.field(default=10, metadata={"static": True})

    def checked(self) -> Method:
        check_count("num_samples", self.num_samples)
        return self

    def _traits(self) -> Traits:
        return Traits(chooses=True, samples_softmax=True)

    def _map(self, key: Array | None, index: Array | None) -> maps.Map:
        return _GumbelRaoMap(key, index, self.num_samples)


@dataclasses.dataclass(frozen=True)
class _GumbelRaoMap(maps.Map):
    key: Array | None
    index: Array | None
    num_samples: int = dataclasses.field(metadata={"static": True})

    def forward(self, logits: Logits, pivot: Array) -> Array:
        return logits.guard(self._mean(SoftmaxMap().forward, logits, pivot), pivot)

    def backward(self, logits: Logits, pivot: Array, cotangent: Array) -> maps.Cotangents:
        found = self._mean(
            functools.partial(SoftmaxMap().backward, cotangent=cotangent), logits, pivot
        )
        d_temperature = jnp.where(pivot == -jnp.inf, 0, found.temperature)
        return maps.Cotangents(logits.guard_cotangent(found.values, pivot), d_temperature)

    def _mean(self, function: Callable[[Logits, Array], Any], logits: Logits, pivot: Array) -> Any:
        """The mean of `function(noisy, their_pivot)` over noise that keeps the chosen class."""
        x, finite_pivot = pinned(logits.fixed, pivot)
        log_probs = jax.nn.log_softmax(x - finite_pivot, logits.axis)
        chosen = class_ids(x, logits.axis) == self.index

        def sample(key: Array) -> Any:
            # The winner's noisy logit is a standard Gumbel; the rest are truncated below it.
            noise = jax.random.gumbel(key, x.shape, x.dtype)
            winner = row_sum(jnp.where(chosen, noise, 0), logits.axis)
            noisy = jnp.where(chosen, winner, -jnp.logaddexp(-(log_probs + noise), -winner))
            perturbed = logits.with_values(stand_in(noisy, logits.masked))
            return function(perturbed, perturbed.pivot())

        return sample_mean(sample, self.key, self.num_samples)

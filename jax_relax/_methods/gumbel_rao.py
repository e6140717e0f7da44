"""Gumbel-Rao."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.checks import check_count
from jax_relax._core.reductions import row_sum
from jax_relax._core.rows import Rows, centre, gumbel_noise, with_logits
from jax_relax._core.rules import stand_in
from jax_relax._methods.categorical import Categorical
from jax_relax._methods.monte_carlo import sample_mean
from jax_relax._methods.protocol import Method
from jax_relax._methods.softmax import Softmax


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

    def weights(self, rows: Rows) -> Array:
        log_probs = jax.nn.log_softmax(lax.stop_gradient(centre(rows)))
        chosen = rows.one_hot > 0

        def sample(key: Array) -> Array:
            # The winner's noisy logit is a standard Gumbel; the rest are truncated below it.
            noise = gumbel_noise(key, rows)
            winner = row_sum(jnp.where(chosen, noise, 0))
            noisy = jnp.where(chosen, winner, -jnp.logaddexp(-(log_probs + noise), -winner))
            return Softmax().weights(with_logits(rows, stand_in(noisy, rows.logits)))

        return sample_mean(sample, rows.key, self.num_samples)

"""ReinMax."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jax_relax._core.rows import Rows
from jax_relax._core.rules import with_tangent
from jax_relax._methods.categorical import Categorical
from jax_relax._methods.projection import jacobian_product
from jax_relax._methods.softmax import Softmax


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

    def weights(self, rows: Rows) -> Array:
        return _reinmax(rows)


def _tangent(_: Array, args: tuple[Rows], tangents: tuple[Rows]) -> Array:
    (rows,), (d_rows,) = args, tangents
    untempered = dataclasses.replace(rows, temperature=jnp.ones_like(rows.temperature))
    midpoint = (rows.one_hot + Softmax().weights(rows)) / 2
    start = Softmax().weights(untempered)
    return (
        2 * jacobian_product(midpoint, d_rows.logits) - jacobian_product(start, d_rows.logits) / 2
    )


_reinmax = with_tangent(lambda rows: rows.one_hot, _tangent)

"""Maps from logits to weights on the simplex."""

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._core.arguments.checks import check_key, check_real
from jax_relax._core.arguments.implementations import is_fused
from jax_relax._core.temperature import Temperature
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.gumbel import Gumbel
from jax_relax._methods.protocol import Method
from jax_relax._methods.softmax import Softmax
from jax_relax._methods.sparsemax import Sparsemax
from jax_relax._selection import fused
from jax_relax._selection.one_hot import class_weights
from jax_relax._selection.options import Options


def softmax(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """Softmax that stays finite under masks, infinities and any temperature.

    `p = exp(z) / sum(exp(z))`, with `z = logits / temperature`.

    Args:
        logits: Real scores of any shape.
        axis: The class axis, or a tuple of axes that share one distribution.
        temperature: As in `one_hot`.
        where: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        Weights with the shape and dtype of `logits`; float32 for integer logits.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.softmax(jnp.array([2.0, 2.0, jnp.nan]), where=jnp.array([1, 1, 0])))
        [0.5 0.5 0. ]
    """
    return _weights(logits, axis, Softmax(), temperature, where, forward_mode)


def sparsemax(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
    implementation: str | None = None,
) -> Array:
    """The nearest point of the simplex, in which most weights are exactly zero.

    `p = max(z - tau, 0)`, with `z = logits / temperature` and `tau` such that `p` sums to 1.

    The fused kernels compute the gradient from the weights as they were returned, so in half
    precision it carries their rounding. They refuse symbolic shapes, and transpose a class axis
    that is not last if it is longer than 32.

    Martins and Astudillo (2016), [From Softmax to Sparsemax](https://arxiv.org/abs/1602.02068).

    Args:
        logits: Real scores of any shape.
        axis: The class axis, or a tuple of axes that share one distribution.
        temperature: As in `one_hot`.
        where: As in `one_hot`.
        forward_mode: As in `one_hot`.
        implementation: `"xla"`, which None means too, or `"fused"` for the hand-written kernels
            when JAX has a GPU. They take no float64 and no `forward_mode`.

    Returns:
        Weights with the shape and dtype of `logits`; float32 for integer logits.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.sparsemax(jnp.array([1.0, 0.5, -1.0])))
        [0.75 0.25 0.  ]
    """
    return _weights(logits, axis, Sparsemax(), temperature, where, forward_mode, implementation)


def entmax(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    alpha: ArrayLike = 1.5,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
    implementation: str | None = None,
) -> Array:
    """The family that runs from softmax (alpha 1) through sparsemax (alpha 2).

    `p = max((alpha - 1) z - tau, 0) ** (1 / (alpha - 1))`, with `z = logits / temperature` and
    `tau` such that `p` sums to 1.

    Above alpha 2 it is ill-conditioned at the edge of its support, and its accuracy has no
    guarantee. The tests hold its L1 error to 1e-5 at alpha 2.5 and 3 on 50,000 classes, and up to
    alpha 50 on 12 classes.

    Peters, Niculae and Martins (2019),
    [Sparse Sequence-to-Sequence Models](https://arxiv.org/abs/1905.05702).

    Args:
        logits: Real scores of any shape.
        axis: The class axis, or a tuple of axes that share one distribution.
        alpha: At least 1. Like the temperature it may be traced, learned or an array, such as
            one value per head. The Python numbers 1, 1.5 and 2 take faster paths.
        temperature: As in `one_hot`.
        where: As in `one_hot`.
        forward_mode: As in `one_hot`.
        implementation: As in `sparsemax`. `"fused"` needs the number 1.5 or 2 as `alpha`.

    Returns:
        Weights with the shape and dtype of `logits`; float32 for integer logits.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> weights = rx.entmax(jnp.array([1.0, 0.6, -1.0]))
        >>> print(*(f"{weight:.3g}" for weight in weights))
        0.64 0.36 0
    """
    return _weights(logits, axis, Entmax(alpha), temperature, where, forward_mode, implementation)


def gumbel_softmax(
    key: Array,
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    hard: bool = False,
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """A relaxed sample from `softmax(logits)`.

    `p = softmax((logits + g) / temperature)`, with standard Gumbel noise `g` drawn in float32 at
    least.

    Jang, Gu and Poole (2017),
    [Categorical Reparameterization with Gumbel-Softmax](https://arxiv.org/abs/1611.01144).

    Args:
        key: A PRNG key. One key gives every row its own noise.
        logits: Unnormalised log-probabilities of any shape.
        axis: The class axis, or a tuple of axes that share one distribution.
        hard: If True, the value is the exact one-hot sample and the gradient is that of `p`.
        temperature: As in `one_hot`.
        where: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        Weights with the shape and dtype of `logits`; float32 for integer logits.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.log(jnp.array([[0.2, 0.8]] * 10_000))
        >>> print(rx.gumbel_softmax(jax.random.key(0), logits, hard=True).mean(axis=0).round(1))
        [0.2 0.8]
    """
    check_key(key, "gumbel_softmax")
    return _weights(logits, axis, Gumbel(), temperature, where, forward_mode, hard=hard, key=key)


def _weights(
    logits: ArrayLike,
    axis: Axis,
    method: Method,
    temperature: Temperature,
    where: ArrayLike | None,
    forward_mode: bool,
    implementation: str | None = None,
    hard: bool = False,
    key: Array | None = None,
) -> Array:
    logits = check_real("logits", logits)
    options = Options.check(logits.shape, axis, method, temperature, where, hard, key, forward_mode)
    if is_fused(implementation):
        return fused.weights(logits, options, method)
    return class_weights(logits, options)

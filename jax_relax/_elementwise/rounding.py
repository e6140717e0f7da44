"""Rounding, with the identity as its gradient."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.checks import check_flag, check_real, is_float
from jax_relax._core.compiled import compiled
from jax_relax._selection.options import logits_spec


def round(x: ArrayLike, *, forward_mode: bool = False) -> Array:
    """`jnp.round(x)`, with the identity as its gradient. Halves go to the even neighbour.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Args:
        x: Real numbers of any shape.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `x`.

    Examples:
        >>> import jax, jax_relax as rx
        >>> print(*jax.value_and_grad(rx.round)(2.5))
        2.0 1.0
    """
    return _checked_call(jnp.round, x, forward_mode)


def floor(x: ArrayLike, *, forward_mode: bool = False) -> Array:
    """`jnp.floor(x)`, with the identity as its gradient. Shapes and options as in `round`.

    Examples:
        >>> import jax, jax_relax as rx
        >>> print(*jax.value_and_grad(rx.floor)(2.5))
        2.0 1.0
    """
    return _checked_call(jnp.floor, x, forward_mode)


def ceil(x: ArrayLike, *, forward_mode: bool = False) -> Array:
    """`jnp.ceil(x)`, with the identity as its gradient. Shapes and options as in `round`.

    Examples:
        >>> import jax, jax_relax as rx
        >>> print(*jax.value_and_grad(rx.ceil)(2.5))
        3.0 1.0
    """
    return _checked_call(jnp.ceil, x, forward_mode)


def _checked_call(rounding: Callable[[Array], Array], x: ArrayLike, forward_mode: bool) -> Array:
    x, forward_mode = check_real("x", x), check_flag("forward_mode", forward_mode)
    return _rounded(x, rounding=rounding, forward_mode=forward_mode) if is_float(x) else x


@compiled(logits_spec, static=("rounding", "forward_mode"))
def _rounded(x: Array, *, rounding: Callable[[Array], Array], forward_mode: bool) -> Array:
    return rules.register_hard(rounding, lambda x: x, forward_mode=forward_mode)(x)

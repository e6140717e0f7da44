"""Rounding, with the identity as its gradient."""

import operator
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_flag, check_real, is_float
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._selection.options import logits_spec


def round(x: ArrayLike, decimals: int = 0, *, forward_mode: bool = False) -> Array:
    """`jnp.round(x, decimals)`, with the identity as its gradient. Halves round to even.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Args:
        x: Real numbers of any shape.
        decimals: How many decimal places to keep; -1 rounds floats to tens. Static.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `x`.

    Examples:
        >>> import jax, jax_relax as rx
        >>> print(*jax.value_and_grad(rx.round)(2.5))
        2.0 1.0
        >>> print(rx.round(0.26, 1))
        0.3
    """
    x = check_real("x", x)
    return _checked_call(jnp.round, x, forward_mode, _check_decimals(decimals, x))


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


def _check_decimals(given: int, x: Array) -> int:
    try:
        decimals = operator.index(given)
    except TypeError:
        raise TypeError(
            f"decimals must be a Python int, got {given!r}. Under jit, make it static."
        ) from None
    if decimals < 0 and not is_float(x):
        raise ValueError(
            f"decimals={decimals} needs floats, as in jnp.round, but x has dtype {x.dtype}. "
            "Cast it with x.astype(float)."
        )
    return decimals


def _checked_call(
    rounding: Callable[..., Array], x: ArrayLike, forward_mode: bool, *args: int
) -> Array:
    x, forward_mode = check_real("x", x), check_flag("forward_mode", forward_mode)
    if not is_float(x):
        return x
    return _rounded(x, rounding=rounding, args=args, forward_mode=forward_mode)


@compiled(logits_spec, static=("rounding", "args", "forward_mode"))
def _rounded(
    x: Array, *, rounding: Callable[..., Array], args: tuple[int, ...], forward_mode: bool
) -> Array:
    rule = rules.register_hard(lambda x: rounding(x, *args), lambda x: x, forward_mode=forward_mode)
    return rule(recording.hard_step(x))

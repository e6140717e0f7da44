"""One function's value with another's derivatives."""

from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.checks import check_flag, is_inexact, unboxed, working_dtype

P = ParamSpec("P")

# The scope by which `diagnose` tells our `stop_gradient` from one of the user's.
STRAIGHT_THROUGH = "straight_through"


def straight_through(
    forward: Callable[P, Any], surrogate: Callable[..., Any], *, forward_mode: bool = False
) -> Callable[P, Any]:
    """A function with the exact value of `forward` and the derivatives of `surrogate`.

    It is `surrogate(x) + stop_gradient(forward(x) - surrogate(x))` without that formula's
    rounding, NaNs or broadcasting. Both functions receive every argument, of any type, and values
    that `surrogate` closes over receive gradients too. Under `jit`, a call that is not
    differentiated does not compute the surrogate.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Args:
        forward: Returns an array or a pytree of them. It need not be differentiable. An integer
            or boolean output is cast to the surrogate's dtype, and to float32 at least.
        surrogate: Returns the same structure and shapes.
        forward_mode: As in `one_hot`.

    Returns:
        A function of the same arguments.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> gate = rx.straight_through(lambda x: x > 0, jax.nn.sigmoid)
        >>> print(gate(2.0), gate(0.0), jax.grad(gate)(0.0))
        1.0 0.0 0.25
    """
    for name, function in ("forward", forward), ("surrogate", surrogate):
        if not callable(function):
            raise TypeError(
                f"{name} must be a function, got {type(function).__name__}. "
                "Write straight_through(jnp.round, lambda x: x)(x)."
            )
    swap = rules.register_hard(
        lambda value, _: value,
        lambda _, relaxed: relaxed,
        forward_mode=check_flag("forward_mode", forward_mode),
    )

    def combine(path: Any, value: Array, relaxed: Array) -> Array:
        value, relaxed = jnp.asarray(value), jnp.asarray(relaxed)
        if value.shape != relaxed.shape:
            place = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise ValueError(
                f"forward returned shape {value.shape} but surrogate returned shape "
                f"{relaxed.shape}{place}. Nothing is broadcast: make them agree, for instance "
                "with keepdims=True or a squeeze."
            )
        if not is_inexact(relaxed):
            return value
        if not is_inexact(value):
            value = value.astype(working_dtype(relaxed.dtype))
        return swap(value, relaxed.astype(value.dtype))

    def function_with_surrogate(*args: P.args, **kwargs: P.kwargs) -> Any:
        fixed_args, fixed_kwargs = _stop_gradient((args, kwargs))
        value = _stop_gradient(unboxed(forward(*fixed_args, **fixed_kwargs)))
        relaxed = unboxed(surrogate(*args, **kwargs))
        structures: list[Any] = [jax.tree.structure(value), jax.tree.structure(relaxed)]
        if structures[0] != structures[1]:
            raise ValueError(
                f"forward returned {structures[0]} but surrogate returned {structures[1]}. "
                "Make both return the same structure."
            )
        return jax.tree.map_with_path(combine, value, relaxed)

    return function_with_surrogate


def _stop_gradient(tree: Any) -> Any:
    """Leaves strings, Python numbers and other static leaves as they are."""
    with jax.named_scope(STRAIGHT_THROUGH):
        return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, tree)

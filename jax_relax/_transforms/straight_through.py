"""One function's value with another's derivatives."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_relax._core.arguments.checks import (
    check_flag,
    check_real,
    is_inexact,
    unboxed,
    working_dtype,
)
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where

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
            or boolean output is cast to the surrogate's dtype, and to float32 at least. An
            integer that this would round is an error, or NaN if it is traced.
        surrogate: Returns the same structure and shapes, and floats wherever `forward` does.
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

    def combine(arguments: list[Any], path: Any, given: Any, relaxed: Any) -> Array:
        place = f" at {jax.tree_util.keystr(path)}" if path else ""
        is_argument = any(relaxed is argument for argument in arguments)
        value, relaxed = jnp.asarray(given), jnp.asarray(relaxed)
        if value.shape != relaxed.shape:
            raise ValueError(
                f"forward returned shape {value.shape} but surrogate returned shape "
                f"{relaxed.shape}{place}. Nothing is broadcast: make them agree, for instance "
                "with keepdims=True or a squeeze."
            )
        if not is_inexact(relaxed):
            # An integer argument that the surrogate hands back has no gradient to lose.
            if is_inexact(value) and not is_argument:
                raise TypeError(
                    f"forward returned {value.dtype} but surrogate returned {relaxed.dtype}"
                    f"{place}, which has no gradient. Make the surrogate a smooth function of "
                    "floats, such as jax.nn.sigmoid(x) in place of x > 0."
                )
            return value
        if not is_inexact(value):
            value = _as_floats(f"forward's output{place}", given, working_dtype(relaxed.dtype))
        with jax.named_scope(recording.FORWARD):
            return swap(value, relaxed.astype(value.dtype))

    def function_with_surrogate(*args: P.args, **kwargs: P.kwargs) -> Any:
        fixed_args, fixed_kwargs = _stop_gradient((args, kwargs))
        with jax.named_scope(recording.FORWARD):
            value = _stop_gradient(unboxed(forward(*fixed_args, **fixed_kwargs)))
        relaxed = unboxed(surrogate(*args, **kwargs))
        structures: list[Any] = [jax.tree.structure(value), jax.tree.structure(relaxed)]
        if structures[0] != structures[1]:
            raise ValueError(
                f"forward returned {structures[0]} but surrogate returned {structures[1]}. "
                "Make both return the same structure."
            )
        arguments = jax.tree.leaves((args, kwargs))
        return jax.tree.map_with_path(functools.partial(combine, arguments), value, relaxed)

    return function_with_surrogate


def _as_floats(name: str, given: Any, dtype: DTypeLike) -> Array:
    """Integers or booleans as exactly the same numbers."""
    integers = check_real(name, given)
    floats = integers.astype(dtype)
    if 8 * integers.dtype.itemsize <= jnp.finfo(dtype).nmant:
        return floats
    # The cast back saturates, which would hide the rounding of the largest integers.
    real, end = floats.real, float(jnp.iinfo(integers.dtype).max + 1)
    is_rounded = (real.astype(integers.dtype) != integers) | (real >= end)
    if not isinstance(is_rounded, jax.core.Tracer) and is_rounded.any():
        raise ValueError(
            f"{name} holds the integer {integers[is_rounded][0]}, which {floats.dtype} would "
            "round. Subtract an offset, or give the surrogate a wider dtype."
        )
    return floats + nan_where(is_rounded, dtype)


def _stop_gradient(tree: Any) -> Any:
    """Leaves strings, Python numbers and other static leaves as they are."""
    with jax.named_scope(STRAIGHT_THROUGH):
        return jax.tree.map(lambda x: lax.stop_gradient(x) if isinstance(x, Array) else x, tree)

"""Derivative rules for everything that is not a `Map`, and the helpers that maps share.

A derivative is stated once, as the linear map given to `with_tangent`. `register` makes its
transpose the backward pass of a `custom_vjp`, or under `forward_mode` keeps it as a `custom_jvp`.
Either way the forward pass calls the `custom_jvp` cores, which is what makes every higher order
right: JAX differentiates the forward pass and its residuals to get a Hessian.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jax_relax._core.arguments.checks import is_inexact
from jax_relax._core.runtime.jax_internals import can_transpose_checkpoints

# Saves its inputs for the backward pass in place of anything computed from them.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)

# The same, but it also saves the values that were passed through `saved`.
saved = functools.partial(checkpoint_name, name="jax_relax_saved")
recomputed_unless_saved = functools.partial(
    recomputed, policy=jax.checkpoint_policies.save_only_these_names("jax_relax_saved")
)

# `jnp.where` would save its condition after broadcasting it to the full shape.
select = recomputed(jnp.where)


def protected(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a call of a `custom_jvp` inside another rule, so that the next order still has its rule.

    Inside `scan`, JAX 0.10 and 0.11 strip a bare call of its rule, and second derivatives go
    silently wrong. A checkpoint protects the call; there are two because linearising removes one.
    """
    return recomputed(recomputed(function))


def with_tangent(value: Callable[..., Any], tangent: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `value(*args)` the derivative `tangent(output, args, arg_tangents)`.

    The backward pass keeps only those of `output` and `args` that `tangent` reads.
    """
    core = jax.custom_jvp(value)

    @core.defjvp
    def _(args: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        output = protected(core)(*args)
        linear = recomputed(tangent) if can_transpose_checkpoints() else tangent
        return output, linear(output, args, tangents)

    return core


def batched_like(value: Array, args: Any) -> Array:
    """`value`, batched under `vmap` whenever any of `args` is. XLA compiles this to nothing.

    JAX takes the batching of a rule's derivative from its value. A hard value does not depend on
    the temperature, yet its derivative differs for each one. The same goes for the device axes
    that a value varies over under `shard_map`.
    """
    always = jnp.bool_(True)
    for leaf in jax.tree.leaves(args):
        always |= jnp.any(leaf != leaf)
    return lax.select(always, value, value)


@jax.custom_jvp
def stand_in(value: Array, surrogate: Array) -> Array:
    """Exactly `value`, with the derivatives of `surrogate` at every order."""
    return batched_like(value, surrogate)


@stand_in.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return protected(stand_in)(*primals), batched_like(tangents[1], primals)


def variation(x: Array) -> Array:
    """`x - stop_gradient(x)` without the subtraction: zero even where `x` is infinite."""
    return stand_in(jnp.zeros_like(x), x)


def summed_to(cotangent: Array, primal: Array) -> Array:
    """Sums over the axes along which `primal` was broadcast, those of `shard_map` included."""
    _, pullback = jax.vjp(lambda x: x.astype(cotangent.dtype) + jnp.zeros_like(cotangent), primal)
    return pullback(cotangent)[0]


def register(
    function: Callable[..., Array],
    *,
    forward_mode: bool,
    value: Callable[..., Array] | None = None,
) -> Callable[..., Array]:
    """Wraps a function of pytrees as a single derivative rule.

    Args:
        function: Must not close over traced values.
        forward_mode: Register a `custom_jvp` in place of a `custom_vjp`.
        value: A cheaper way to the same result, for calls that are not differentiated.
    """
    if forward_mode:
        forward_rule = jax.custom_jvp(value or function)
        forward_rule.defjvp(functools.partial(jax.jvp, function))
        return forward_rule
    reverse_rule = jax.custom_vjp(value or function)
    reverse_rule.defvjp(
        lambda *args: jax.vjp(function, *args), lambda pullback, cotangent: pullback(cotangent)
    )
    return reverse_rule


def register_hard(
    value: Callable[..., Array], surrogate: Callable[..., Array], *, forward_mode: bool
) -> Callable[..., Array]:
    """`value` with the derivatives of `surrogate`, which only a derivative ever traces."""

    def hard(*args: Any) -> Array:
        return batched_like(value(*args), args)

    def both(*args: Any) -> Array:
        return stand_in(hard(*lax.stop_gradient(args)), surrogate(*args))

    return register(both, forward_mode=forward_mode, value=hard)


def with_pullback(
    forward: Callable[[Any, list[Array]], tuple[Any, Any]], pullback: Callable[[Any, Any], Any]
) -> Callable[[Any, list[Array]], Any]:
    """The reverse of `with_tangent`, for a derivative that is stated backwards.

    Args:
        forward: Maps `(constants, inputs)` to `(value, residuals)`.
        pullback: Maps `(residuals, cotangent)` to a cotangent or None for each input. Integer
            outputs have None as their cotangent.
    """

    def value(constants: Any, inputs: list[Array]) -> Any:
        outputs = forward(constants, inputs)[0]
        return jax.tree.map(lambda x: batched_like(x, (constants, inputs)), outputs)

    def inexact(tree: Any) -> Any:
        return jax.tree.map(lambda x: x if is_inexact(x) else None, tree)

    def tangent(outputs: Any, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        # Only second derivatives come here. A pullback that is not linear is linearised at zero.
        residuals, zero = forward(*args)[1], jax.tree.map(jnp.zeros_like, inexact(outputs))
        given, push = jax.vjp(functools.partial(pullback, residuals), zero)
        (pushed,) = push(
            [None if g is None else t for g, t in zip(given, tangents[1], strict=True)]
        )
        return jax.tree.map(
            lambda x, t: np.zeros(x.shape, jax.dtypes.float0) if t is None else t, outputs, pushed
        )

    core = jax.custom_jvp(value)
    core.defjvp(
        lambda args, tangents: (out := protected(core)(*args), tangent(out, args, tangents))
    )
    rule = jax.custom_vjp(value)
    rule.defvjp(
        lambda *args: (protected(core)(*args), forward(*args)[1]),
        lambda residuals, cotangent: (None, pullback(residuals, inexact(cotangent))),
    )
    return rule


def with_higher_orders(fast: Callable[..., Array], plain: Callable[..., Array]) -> Callable:
    """`fast` for the value and the gradient, and `plain` for the derivatives of those.

    Both map `(inputs, constants)` to the same result. `plain` must allow forward mode, and only a
    second derivative traces it.
    """

    def pullback(inputs: Any, constants: Any, cotangent: Array) -> Any:
        return jax.vjp(lambda inputs: plain(inputs, constants), inputs)[1](cotangent)[0]

    def forward(inputs: Any, constants: Any) -> tuple[Array, Any]:
        result, pull = jax.vjp(lambda x: fast(x, constants), lax.stop_gradient(inputs))
        return _as_if_from(plain)(result, inputs, constants), (pull, inputs, constants)

    def backward(residuals: Any, cotangent: Array) -> tuple[Any, None]:
        pull, inputs, constants = residuals
        (found,) = pull(lax.stop_gradient(cotangent))
        return _as_if_from(pullback)(found, inputs, constants, cotangent), None

    rule = jax.custom_vjp(fast)
    rule.defvjp(forward, backward)
    # Under shard_map, JAX then sums each cotangent over the devices that share its input.
    return lambda *args: rule(jax.tree.map(lambda x: batched_like(x, args), args[0]), args[1])


def _as_if_from(function: Callable[..., Any]) -> Callable[..., Any]:
    """Maps `(result, *args)` to `result`, with the derivatives of `function(*args)`."""
    core = with_tangent(
        lambda result, *args: jax.tree.map(lambda x: batched_like(x, args), result),
        lambda _, args, tangents: jax.jvp(function, args[1:], tangents[1:])[1],
    )
    return protected(core)


def skip_cotangent(x: Array, *, forward_mode: bool) -> Array:
    """Marks an operand whose cotangent is known to be zero, so that it is never computed.

    That zero still has derivatives, which is what `stop_gradient` would lose.
    """
    return x if forward_mode else _skip_cotangent(x)


@jax.custom_vjp
def _skip_cotangent(x: Array) -> Array:
    return x


_skip_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (variation(cotangent),))

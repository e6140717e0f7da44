"""Custom gradients in the form that returns `(value, grad_fn)`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.arguments.checks import is_inexact, unboxed
from jax_relax._core.derivatives import recording
from jax_relax._core.derivatives.rules import with_pullback
from jax_relax._transforms.gradient_entries import is_array, match_gradients, positional_names

P = ParamSpec("P")
T = TypeVar("T")


def custom_gradient(fn: Callable[P, tuple[T, Callable[..., Any]]]) -> Callable[P, T]:
    """Decorates a function that returns its value and a function for its gradient.

    `grad_fn(upstream)` maps the cotangent of the value to those of the inputs,
    `upstream @ d value / d input`. It returns one entry per positional parameter of `fn`, however
    the caller passed them:

    - None for any that needs no gradient, such as integer labels. Python numbers count, so that
      eager and jitted calls agree; trailing parameters that hold no numbers may be left out.
    - A bare array is one entry. A pytree's entry has its structure.
    - An entry in the shape that its input was broadcast to is summed back, and each is cast to
      its input's dtype.

    Keyword-only parameters and closed-over values take no entry, and differentiating one is an
    error. Both functions are traced, as under `jit`; arguments other than arrays stay static.

    Args:
        fn: Returns `(value, grad_fn)`, where `value` is an array or a pytree of them. For a tuple,
            `grad_fn` takes either the tuple of cotangents or one argument for each.

    Returns:
        A function of the same arguments that returns `value`. It supports reverse mode.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> @rx.custom_gradient
        ... def pick(x, label, scope="pick"):
        ...     def grad_fn(upstream):
        ...         return upstream * jax.nn.one_hot(label, len(x)) / 2, None
        ...     return x[label], grad_fn
        >>> print(jax.grad(pick)(jnp.ones(3), label=2))
        [0.  0.  0.5]
    """
    signature, title = inspect.signature(fn), getattr(fn, "__name__", "fn")

    @functools.wraps(fn)
    def function_with_gradient(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        leaves, structure = jax.tree.flatten(bound.args)
        options = {
            name: _constant(option, title, f"its keyword-only parameter {name}")
            for name, option in bound.kwargs.items()
        }
        pullback: Callable[..., Any]

        def forward(arrays: list[Array]) -> tuple[T, list[Array]]:
            nonlocal pullback
            traced = iter(arrays)
            inputs = jax.tree.unflatten(
                structure, [next(traced) if is_array(leaf) else leaf for leaf in leaves]
            )
            value, grad_fn = _check_result(fn(*inputs, **options), title)
            pullback, residuals = _hoist(
                lambda upstream: match_gradients(
                    _call(grad_fn, upstream), positional_names(bound), inputs, value
                ),
                jax.tree.map(lambda x: jnp.zeros_like(x) if is_inexact(x) else None, value),
            )
            return value, residuals

        arrays = [jnp.asarray(leaf) for leaf in leaves if is_array(leaf)]
        closed_forward, closure = _hoist(forward, arrays)
        closure = _constant(closure, title, "a value that it closes over")
        with jax.named_scope(recording.FORWARD):
            return with_pullback(closed_forward, pullback)(closure, arrays)

    return function_with_gradient


def _hoist(function: Callable[[Any], Any], example: Any) -> tuple[Callable[..., Any], list[Any]]:
    """Returns `f` and `closure` such that `f(closure, x)` is `function(x)` and closes over nothing.

    `jax.closure_convert` would leave traced integers, such as labels, in the closure.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    closure, structure = list(traced.consts), jax.tree.structure(shapes)
    # In jax 0.12 a jaxpr holds its constants, and JAX's caches would keep those of every call.
    jaxpr = jax.make_jaxpr(functools.partial(_evaluate, traced.jaxpr))(closure, example)

    def closed(closure: list[Any], x: Any) -> Any:
        return jax.tree.unflatten(structure, _evaluate(jaxpr.jaxpr, jaxpr.consts, (closure, x)))

    return closed, closure


def _evaluate(jaxpr: Any, constants: list[Any], args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args))


def _check_result(result: Any, title: str) -> tuple[Any, Callable[..., Any]]:
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise TypeError(
            f"{title} must return (value, grad_fn) to be used with custom_gradient, got "
            f"{jax.tree.map(lambda x: type(x).__name__, result)}."
        )
    return jax.tree.map(jnp.asarray, unboxed(result[0])), result[1]


def _call(grad_fn: Callable[..., Any], upstream: Any) -> Any:
    """Passes several cotangents as JAX does, in one tuple, or as TensorFlow does, one by one."""
    if not isinstance(upstream, tuple | list):
        return grad_fn(upstream)
    parameters = inspect.signature(grad_fn).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    return grad_fn(upstream) if len(required) == 1 else grad_fn(*upstream)


def _constant(tree: Any, title: str, what: str) -> Any:
    """`tree` unchanged. Differentiating it raises, since its gradient would silently be zero."""
    guard = jax.custom_jvp(lambda x: x)

    @guard.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        raise TypeError(
            f"{title} has a custom gradient, and was differentiated with respect to {what}. Make "
            "that a positional parameter with an entry in grad_fn, or wrap it in stop_gradient."
        )

    return jax.tree.map(lambda x: guard(x) if isinstance(x, Array) and is_inexact(x) else x, tree)

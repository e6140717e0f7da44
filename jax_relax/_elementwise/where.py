"""`jnp.where` for a condition that has a gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core import checks, rules
from jax_relax._core.compiled import compiled
from jax_relax._core.sharding import broadcast_spec
from jax_relax._selection.tables import PyTree, check_values


def where(condition: ArrayLike, x: PyTree, y: PyTree, *, forward_mode: bool = False) -> PyTree:
    """`x` where the condition is 1 and `y` where it is 0, with a gradient for the condition too.

    It is `c * x + (1 - c) * y`, so the condition's gradient is `x - y`. At 0 and 1 the value is
    selected exactly, and the other branch gets a zero cotangent. If either branch is not finite,
    the condition's gradient is 0. As with `jnp.where`, a NaN derivative inside a branch spreads.

    Args:
        condition: Floats from 0 to 1, as `gate` and the comparisons return. Booleans and integers
            have no gradient, and select as in `jnp.where`.
        x: An array that broadcasts against the condition, or a pytree of them.
        y: The same. One array, such as `0.0`, may stand for every leaf of the other.
        forward_mode: As in `one_hot`.

    Returns:
        For each pair of leaves, the broadcast shape and the dtype of `x + y`. With a float
        condition, integers give float32.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def price(size):
        ...     return rx.where(rx.greater(size, 1.0), 5.0, 3.0)
        >>> print(*jax.value_and_grad(price)(1.0))
        3.0 0.5
    """
    condition = checks.check_real("condition", condition)
    x, y = _alike(check_values(x), check_values(y))
    for a, b in zip(jax.tree.leaves(x), jax.tree.leaves(y), strict=True):
        checks.common_shape(condition=condition, x=a, y=b)
    return _where(condition, x, y, forward_mode=checks.check_flag("forward_mode", forward_mode))


def _alike(x: PyTree, y: PyTree) -> tuple[PyTree, PyTree]:
    if isinstance(x, Array):
        return jax.tree.broadcast(x, y), y
    if isinstance(y, Array):
        return x, jax.tree.broadcast(y, x)
    if jax.tree.structure(x) != jax.tree.structure(y):  # type: ignore[operator]
        raise ValueError(
            "x and y must be pytrees of one structure, got "
            f"{jax.tree.structure(x)} and {jax.tree.structure(y)}."
        )
    return x, y


def _where_specs(condition: Array, x: PyTree, y: PyTree, *, forward_mode: bool) -> PyTree:
    return jax.tree.map(lambda a, b: broadcast_spec(condition, a, b), x, y)


@compiled(_where_specs, static=("forward_mode",))
def _where(condition: Array, x: PyTree, y: PyTree, *, forward_mode: bool) -> PyTree:
    def select(x: Array, y: Array) -> Array:
        shape = jnp.broadcast_shapes(condition.shape, x.shape, y.shape)
        if not checks.is_float(condition):
            flags, x, y = (lax.broadcast_to_rank(a, len(shape)) for a in (condition, x, y))
            return jnp.where(flags, x, y)
        dtype = _result_dtype(condition, x, y)
        # Widened first, so that the cotangents of a broadcast operand add up in float32.
        wide = checks.working_dtype(condition.dtype, dtype)
        c, x, y = (jnp.broadcast_to(a.astype(wide), shape) for a in (condition, x, y))
        if not forward_mode:
            x, y = (
                _unless(c == 0, rules.batched_like(x, c)),
                _unless(c == 1, rules.batched_like(y, c)),
            )
        rule = rules.register(rules.protected(_mix), forward_mode=forward_mode)
        return rule(c, x, y).astype(dtype)

    return jax.tree.map(select, x, y)


def _result_dtype(condition: Array, x: Array, y: Array) -> Any:
    if x.weak_type and y.weak_type and not (jnp.iscomplexobj(x) or jnp.iscomplexobj(y)):
        return condition.dtype
    dtype = jnp.result_type(x, y)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else checks.working_dtype(condition.dtype)


def _value(c: Array, x: Array, y: Array) -> Array:
    exact = (c == 0) | (c == 1)
    mixed = c * jnp.where(exact, 0, x) + (1 - c) * jnp.where(exact, 0, y)
    return jnp.where(exact, jnp.where(c == 1, x, y), mixed)


def _tangent(_: Array, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> Array:
    (c, x, y), (d_c, d_x, d_y) = args, tangents
    # Beside a branch that is not finite, the condition is held at its 0 or 1.
    held = ((c == 0) | (c == 1)) & ~(jnp.isfinite(x) & jnp.isfinite(y))
    gap = jnp.where(held, 0, x) - jnp.where(held, 0, y)
    return jnp.where(held, jnp.where(c == 1, d_x, d_y), c * d_x + (1 - c) * d_y + gap * d_c)


_mix = rules.with_tangent(_value, _tangent)


@jax.custom_vjp
def _unless(unselected: Array, branch: Array) -> Array:
    """`branch`. Where it is unselected its cotangent is 0, even if that of the result is infinite.

    A plain select would also lose the second derivative in the condition and the branch.
    """
    return branch


_unless.defvjp(
    lambda unselected, branch: (branch, unselected),
    lambda unselected, d: (None, jnp.where(unselected & jnp.isnan(d), 0, d)),
)

"""`jnp.where` for a condition that has a gradient."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arithmetic.two_floats import exactly
from jax_relax._core.derivatives import rules
from jax_relax._core.derivatives.spared import spare_if
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import broadcast_spec
from jax_relax._selection.tables import PyTree, check_values


def where(condition: ArrayLike, x: PyTree, y: PyTree, *, forward_mode: bool = False) -> PyTree:
    """`x` where the condition is 1 and `y` where it is 0, with a gradient for the condition too.

    It is `c * x + (1 - c) * y`, so the condition's gradient is `x - y`. At 0 and 1 the value is
    selected exactly, and the other branch gets a zero cotangent. If either branch is not finite,
    the condition's gradient is 0. As with `jnp.where`, a NaN derivative inside a branch spreads.

    Args:
        condition: Floats from 0 to 1, as `gate` and the comparisons return; other floats are an
            error, or NaN if traced. Booleans and integers have no gradient, and select as in
            `jnp.where`.
        x: An array that broadcasts against the condition, or a pytree of them.
        y: The same. One array, such as `0.0`, may stand for every leaf of the other.
        forward_mode: As in `one_hot`.

    Returns:
        For each pair of leaves, the broadcast shape and the dtype of `x + y`. With a float
        condition, integers give float32, and one that it would round is an error, or NaN if traced.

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
        _check_integers(condition, a, b)
    _check_condition(condition)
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


def _is_known(x: Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and x.is_fully_addressable


def _is_out_of_range(condition: Any, dtype: Any) -> Any:
    # Logic on soft conditions may round to a little past 0 or 1.
    slack = max(1e-3, 4 * float(jnp.finfo(dtype).eps))
    return (condition < -slack) | (condition > 1 + slack)


def _check_condition(condition: Array) -> None:
    if not (checks.is_float(condition) and _is_known(condition)):
        return
    known = np.asarray(condition, np.float64)
    if np.any(outside := _is_out_of_range(known, condition.dtype)):
        raise ValueError(
            f"condition must be from 0 to 1, got {known[outside][0]}. For a score, pass "
            "gate(score); if nonzero means true, pass condition != 0."
        )


def _become_floats(condition: Array, x: Array, y: Array) -> bool:
    """Whether these are integer branches, which need floats to carry the condition's gradient."""
    return checks.is_float(condition) and not (checks.is_inexact(x) or checks.is_inexact(y))


def _check_integers(condition: Array, x: Array, y: Array) -> None:
    if not _become_floats(condition, x, y):
        return
    dtype = _result_dtype(condition, x, y)
    for name, branch in {"x": x, "y": y}.items():
        if _is_known(branch):
            known = np.asarray(branch)
            large = known[np.abs(known.astype(float)) >= 2**24].tolist()
            if rounded := [n for n in large if int(dtype.type(n)) != n]:
                raise ValueError(
                    f"{name} holds the integer {rounded[0]}, which the {dtype} result would "
                    "round. To select integers exactly, with no gradient, pass condition > 0.5."
                )


def _would_round(integers: Array, dtype: Any) -> Array:
    high, low = exactly(integers)
    return (low != 0) | (high.astype(dtype).astype(high.dtype) != high)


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
        # Half precision would round Python numbers such as 1001.
        stays_weak = x.weak_type and y.weak_type and condition.dtype.itemsize < 4
        # Widened first, so that the cotangents of a broadcast operand add up in float32.
        wide = checks.working_dtype(condition.dtype, dtype)
        c = condition.astype(checks.working_dtype(condition.dtype))
        c *= 1 + nan_where(_is_out_of_range(c, condition.dtype), c.dtype)
        if _become_floats(condition, x, y):
            x, y = (a.astype(dtype) + nan_where(_would_round(a, dtype), dtype) for a in (x, y))
        c, x, y = (jnp.broadcast_to(a.astype(wide), shape) for a in (c, x, y))
        if not forward_mode:
            x, y = (
                spare_if(c == 0, rules.batched_like(x, c)),
                spare_if(c == 1, rules.batched_like(y, c)),
            )
        rule = rules.register(rules.protected(_mix), forward_mode=forward_mode)
        result = rule(c, x, y).astype(dtype)
        return _weakly_typed(result) if stays_weak and checks.is_float(result) else result

    return jax.tree.map(select, x, y)


def _result_dtype(condition: Array, x: Array, y: Array) -> Any:
    if x.weak_type and y.weak_type and not (jnp.iscomplexobj(x) or jnp.iscomplexobj(y)):
        return checks.working_dtype(condition.dtype)
    dtype = jnp.result_type(x, y)
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else checks.working_dtype(condition.dtype)


def _weakly_typed(x: Array) -> Array:
    """`x` as a Python number is typed, so that it does not widen the half precision it meets."""
    zeros = jnp.full(x.shape, 0.0)
    return zeros.at[...].set(x.astype(zeros.dtype))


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

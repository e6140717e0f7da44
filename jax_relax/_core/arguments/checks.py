"""Checks of the arguments that many functions share.

They run in Python before the compiled call, so they see concrete values and dispatch no work.
"""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_relax._core.arguments.axes import ClassAxes


def is_float(x: Any) -> bool:
    """Whether an array has a real floating dtype, bfloat16 included."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_inexact(x: Any) -> bool:
    """Whether an array can carry a gradient."""
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_positive(x: Any) -> Any:
    """True for the entries that are above 0 and finite, as a temperature must be."""
    return (x > 0) & (x < np.inf)


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype of sums and noise: the widest inexact dtype given, and float32 at least."""
    inexact = [np.dtype(d) for d in dtypes if jnp.issubdtype(d, jnp.inexact)]
    return np.result_type(np.float32, *(d for d in inexact if d.itemsize > 4))


def result_dtype(x: Any) -> np.dtype:
    """The dtype of a relaxed result: that of `x`, or float32 for integers and booleans."""
    return x.dtype if is_inexact(x) else np.dtype(np.float32)


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts against `target` without enlarging it."""
    trailing = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in trailing)


def common_shape(**arrays: Array) -> tuple[int, ...]:
    """The shape that the named arguments broadcast to."""
    try:
        return jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    except ValueError:
        given = ", ".join(f"{name} of shape {x.shape}" for name, x in arrays.items())
        raise ValueError(
            f"These do not broadcast together: {given}. Shapes align from the right: add the "
            "missing axes, as in x[:, None]."
        ) from None


def is_boxed(x: Any) -> bool:
    """Whether `x` stands for one array, as an `nnx.Param` does, though it is a pytree."""
    return not isinstance(x, Array) and hasattr(type(x), "__jax_array__")


def unboxed(x: Any) -> Any:
    """The array that `x` stands for, so that no result is wrapped as a parameter; else `x`."""
    return x.__jax_array__() if is_boxed(x) else x


def check_real(name: str, x: ArrayLike) -> Array:
    """Returns `x` as an array of floats, integers or booleans."""
    _check_width(name, x)
    x = jnp.asarray(x)
    if not (is_float(x) or jnp.issubdtype(x.dtype, jnp.integer) or x.dtype == bool):
        raise TypeError(f"{name} must be real numbers, got dtype {x.dtype}.")
    return x


def _check_width(name: str, x: Any) -> None:
    """Outside its 64-bit mode, JAX silently drops the high bits of NumPy's integers."""
    if not isinstance(x, np.ndarray | np.generic) or x.dtype.kind not in "iu":
        return
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype != x.dtype and np.any(wraps := x.astype(dtype) != x):
        raise ValueError(
            f"{name} holds the integer {np.asarray(x)[wraps][0]}, which does not fit JAX's "
            f"{dtype}. Subtract an offset in NumPy first, or turn on jax_enable_x64."
        )


def check_scores(function: str, logits: ArrayLike, for_indices: str) -> Array:
    """Refuses integer logits in a function whose JAX namesake takes indices."""
    logits = check_real("logits", logits)
    if not is_float(logits):
        raise TypeError(
            f"{function} takes float scores, not indices, but logits has dtype {logits.dtype}. "
            f"For indices use {for_indices}; for integer scores, cast with logits.astype(float)."
        )
    return logits


def check_flags(name: str, given: ArrayLike, additive: str = "add it to the logits") -> Array:
    """Returns a mask as a boolean or integer array. `additive` is the fix for one that adds."""
    mask = check_real(name, given)
    if jnp.issubdtype(mask.dtype, jnp.signedinteger) and has_negative_entries(given):
        raise ValueError(
            f"{name} must be a boolean or 0/1 integer mask, got negative entries. If the mask is "
            f"additive, {additive}; if they mark padding, pass {name}=(mask >= 0)."
        )
    if is_float(mask):
        raise TypeError(
            f"{name} must be a boolean or 0/1 integer mask, got dtype {mask.dtype}. If nonzero "
            f"keeps, pass {name}=(mask != 0); if the mask is additive, {additive}."
        )
    return mask


def check_mask(where: ArrayLike | None, shape: tuple[int, ...]) -> Array | None:
    """Returns `where` as a boolean or integer array that broadcasts to the logits."""
    if where is None:
        return None
    where = check_flags("where", where)
    if not broadcasts_to(where.shape, shape):
        raise ValueError(
            f"where of shape {where.shape} does not broadcast to logits of shape {shape}. "
            "Shapes align from the right: add the missing axes, as in mask[:, None, :]."
        )
    return where


def has_negative_entries(x: Any) -> bool:
    """As far as this process can tell: not of a traced array, or one spread over several hosts."""
    known = (leaf for leaf in jax.tree.leaves(x) if not isinstance(leaf, jax.core.Tracer))
    return any(getattr(a, "is_fully_addressable", True) and np.any(np.less(a, 0)) for a in known)


def concrete(name: str, value: Any) -> np.ndarray | None:
    """A real argument as a NumPy array, or None while it is traced."""
    if isinstance(value, jax.core.Tracer):
        return None
    if np.asarray(value).dtype.kind in "OSUc":
        raise TypeError(f"{name} must be a real number or an array of them, got {value!r}.")
    return np.asarray(value, np.float64)


def _as_number(name: str, value: Any) -> Any:
    """One type for 1, 1.0 and np.float32(1), so that none of them compiles again."""
    value = unboxed(value)
    return value if isinstance(value, Array) else concrete(name, value)


def check_per_entry(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """Returns a number that may differ from entry to entry of an array of this shape."""
    value = _as_number(name, value)
    if not broadcasts_to(value.shape, shape):
        raise ValueError(
            f"{name} of shape {value.shape} does not broadcast to the input's shape {shape}. "
            f"Shapes align from the right: add the missing axes, as in {name}[:, None]."
        )
    return value


def check_per_row(name: str, value: Any, axes: ClassAxes) -> Any:
    """Returns a number that is constant along any class axis, such as a temperature."""
    if not axes.axes:
        return check_per_entry(name, value, axes.shape)
    value = _as_number(name, value)
    if not broadcasts_to(value.shape, axes.keepdims_shape):
        raise ValueError(
            f"{name} of shape {value.shape} must broadcast to logits of shape {axes.shape} with "
            f"size 1 on the class axis. Pass a scalar, or one value per row in shape "
            f"{axes.keepdims_shape}."
        )
    return value


def check_temperature(temperature: ArrayLike, axes: ClassAxes) -> Array:
    """Checks the shape of a temperature, and its sign unless it is traced."""
    checked = check_per_row("temperature", temperature, axes)
    known = concrete("temperature", checked)
    if known is not None and not np.all(is_positive(known)):
        raise ValueError(
            f"temperature must be positive and finite, got {temperature}. "
            "For a discrete result use hard=True, which is exact at any temperature."
        )
    return checked


def check_key(key: Any, user: str) -> Array:
    """Checks that `key` is one PRNG key, of either style."""
    if key is None:
        raise ValueError(f"{user} draws noise and needs a key: pass key=jax.random.key(seed).")
    key = unboxed(key)
    dtype = key.dtype if isinstance(key, Array | np.ndarray) else None
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not typed and (dtype != np.uint32 or key.ndim == 0):
        given = repr(key) if dtype is None else f"an array of dtype {dtype} and shape {key.shape}"
        raise TypeError(f"key must be a PRNG key, as from jax.random.key(seed), got {given}.")
    if key.ndim != (0 if typed else 1):
        raise ValueError(
            f"key must be a single PRNG key, got an array of them with shape {key.shape}. "
            "One key gives every row its own noise; to use one key per row, vmap the call."
        )
    return key


def check_count(name: str, value: Any, limit: float = 2**31 - 1, *, least: int = 1) -> int:
    """Checks a static integer and its range. Loops and indices count in int32."""
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be a Python int, got {value!r}. Under jit, make it static."
        ) from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {name}={count}.")
    if count > limit:
        raise ValueError(f"{name} must be at most {limit}, got {name}={count}.")
    return count


def check_flag(name: str, value: Any) -> bool:
    """Checks an option that decides what is compiled, and so cannot be traced."""
    if isinstance(value, jax.core.Tracer | str):
        raise TypeError(f"{name} must be a Python bool, got {value!r}. Under jit, make it static.")
    return bool(value)

"""Maps between unconstrained parameters and a temperature or alpha that stays in range."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import concrete, working_dtype
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.protocol import Method


def check_initial_temperature(temperature: Any, floor: float) -> None:
    """Refuses a starting point that no parameter value maps to."""
    if callable(temperature):
        raise ValueError(
            "A temperature cannot be both scheduled and learned. Pass a number to start from, or "
            "learn_temperature=False."
        )
    if isinstance(temperature, str):
        raise ValueError(
            "temperature='auto' is fitted anew in each call, so learn_temperature=True has nothing "
            "to learn. Pass a number to start from, or learn_temperature=False."
        )
    known_floor, known = concrete("min_temperature", floor), concrete("temperature", temperature)
    if known_floor is None or known_floor.ndim or not 0 < known_floor < np.inf:
        raise ValueError(f"min_temperature must be one positive, finite number, got {floor!r}.")
    if known is not None and not np.all((known > known_floor) & (known < np.inf)):
        raise ValueError(
            f"A learned temperature must start finite and above min_temperature={floor}, got "
            f"temperature={temperature}. Raise temperature or lower min_temperature."
        )


def to_raw_temperature(temperature: Any, floor: float) -> Array:
    """The inverse of `from_raw_temperature`, in a form that cannot overflow."""
    excess = jnp.asarray(temperature, jnp.float32) - float(floor)
    return excess + jnp.log(-jnp.expm1(-excess))


def from_raw_temperature(raw: Array, floor: float) -> Array:
    """`floor + softplus(raw)`."""
    return float(floor) + jax.nn.softplus(_widened(raw))


def check_initial_alpha(method: Method) -> None:
    """Refuses a method that has no alpha, or one that no parameter value maps to."""
    alpha = _alpha_of(method)
    known = concrete("alpha", alpha)
    if known is not None and not np.all((known > 1) & (known < 2)):
        raise ValueError(
            f"A learned alpha stays between 1 and 2 and must start strictly inside, got "
            f"alpha={alpha}. Start from Entmax(alpha=1.5), for instance."
        )


def to_raw_alpha(method: Method) -> Array:
    """The inverse of `from_raw_alpha`, at the method's alpha."""
    return jax.scipy.special.logit(jnp.asarray(_alpha_of(method), jnp.float32) - 1)


def from_raw_alpha(raw: Array) -> Array:
    """`1 + sigmoid(raw)`: from softmax to sparsemax."""
    return 1 + jax.nn.sigmoid(_widened(raw))


def with_alpha(method: Method, alpha: Any) -> Method:
    """The method with another alpha in its `Entmax`, which may be wrapped in other methods."""
    return jax.tree.map(
        lambda node: dataclasses.replace(node, alpha=alpha) if _is_entmax(node) else node,
        method,
        is_leaf=_is_entmax,
    )


def _alpha_of(method: Method) -> ArrayLike:
    found = list(filter(_is_entmax, jax.tree.leaves(method, is_leaf=_is_entmax)))
    if len(found) != 1:
        raise ValueError(
            f"learn_alpha=True needs a method with exactly one Entmax, got {method!r}. Pass "
            "method='entmax15', Entmax(alpha) or Gumbel(Entmax(alpha))."
        )
    return found[0].alpha


def _is_entmax(node: Any) -> bool:
    return isinstance(node, Entmax)


def _widened(raw: Array) -> Array:
    # Mixed-precision training casts every parameter, and bfloat16 would round the floor away.
    return jnp.asarray(raw, working_dtype(raw.dtype))

"""Gates that reach exactly 0 and 1, and whose expected number has a gradient."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Auto
from jax_relax._elementwise.decision import decide
from jax_relax._elementwise.gate import gate
from jax_relax._selection.options import Options, logits_spec

Stretch = tuple[float, float]


def hard_concrete(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 2 / 3,
    stretch: Stretch = (-0.1, 1.1),
    forward_mode: bool = False,
) -> Array:
    """A random gate from 0 to 1 that is often exactly 0 or 1, for pruning.

    With logistic noise `n` and `(low, high) = stretch`, it is
    `clip(low + (high - low) * sigmoid((logits + n) / temperature), 0, 1)`. The gradient is the
    sample's own, with no bias. Penalise `hard_concrete_l0` to close gates.

    Louizos, Welling and Kingma (2018),
    [Learning Sparse Neural Networks through L0 Regularization](https://arxiv.org/abs/1712.01312).

    Args:
        key: A PRNG key.
        logits: One for each gate, in any shape.
        temperature: As in `gate`, but a number: it sets how often a gate is exactly 0 or 1.
        stretch: Two Python numbers, one below 0 and one above 1.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `logits`; float32 for integers.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> print(rx.hard_concrete(jax.random.key(0), jnp.array([-20.0, 20.0])))
        [0. 1.]
    """
    logits, key = checks.check_real("logits", logits), checks.check_key(key, "hard_concrete")
    _refuse_auto(temperature)
    options = Options.per_entry(
        logits.shape, "gumbel_softmax", temperature, None, False, key, forward_mode
    )
    return _stretched(logits, options, stretch=check_stretch(stretch))


def hard_concrete_l0(
    logits: ArrayLike, *, temperature: ArrayLike = 2 / 3, stretch: Stretch = (-0.1, 1.1)
) -> Array:
    """The probability that each gate of `hard_concrete` is not 0.

    It is `sigmoid(logits - temperature * log(-low / high))`. Its sum is the expected number of
    open gates, the L0 penalty of Louizos, Welling and Kingma (2018).

    Args:
        logits: One for each gate, in any shape.
        temperature: As in `hard_concrete`.
        stretch: As in `hard_concrete`.

    Returns:
        The shape and dtype of `logits`; float32 for integers.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(f"{rx.hard_concrete_l0(0.0):.3f}")
        0.832
    """
    logits = checks.check_real("logits", logits)
    _refuse_auto(temperature)
    options = Options.per_entry(logits.shape, "softmax", temperature, None, False, None, True)
    return _probability_open(logits, options.temperature, stretch=check_stretch(stretch))


def noise_free_gates(logits: Array, *, stretch: Stretch, forward_mode: bool) -> Array:
    """The paper's gates for evaluation, which have neither noise nor a temperature."""
    options = Options.per_entry(logits.shape, "softmax", 1.0, None, False, None, forward_mode)
    return _stretched(logits, options, stretch=check_stretch(stretch))


def _refuse_auto(temperature: Any) -> None:
    if isinstance(temperature, str | Auto):
        raise ValueError(
            "A hard concrete gate's temperature is part of its distribution, so it cannot be "
            f"'auto'. Pass a positive number, such as the default of 2 / 3; got {temperature!r}."
        )


def check_stretch(stretch: Any) -> Stretch:
    """Returns the interval as two floats."""
    try:
        low, high = map(float, stretch)
    except (TypeError, ValueError):
        raise TypeError(
            f"stretch must be two Python numbers, got {stretch!r}. Under jit, make it static."
        ) from None
    if not (-math.inf < low < 0 and 1 < high < math.inf):
        raise ValueError(
            f"stretch must run from below 0 to above 1, as (-0.1, 1.1) does, got {stretch}."
        )
    return low, high


@compiled(logits_spec, static=("stretch",))
def _stretched(logits: Array, options: Options, *, stretch: Stretch) -> Array:
    low, high = stretch
    gates = jnp.clip(low + (high - low) * decide(logits, options), 0, 1)
    return gates.astype(checks.result_dtype(logits))


@compiled(logits_spec, static=("stretch",))
def _probability_open(logits: Array, temperature: Array, *, stretch: Stretch) -> Array:
    (low, high), dtype = stretch, checks.working_dtype(logits.dtype)
    temperature = lax.broadcast_to_rank(temperature.astype(dtype), logits.ndim)
    temperature += nan_where(~checks.is_positive(temperature), dtype)
    shifted = logits.astype(dtype) - temperature * math.log(-low / high)
    return gate(shifted, hard=False, forward_mode=True).astype(checks.result_dtype(logits))

"""Comparisons, with another array or with zero."""

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arithmetic.two_floats import exactly
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import broadcast_spec
from jax_relax._core.temperature import Temperature
from jax_relax._elementwise.decision import decide
from jax_relax._elementwise.fitting import fit_to_array
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options, logits_spec


def greater(
    a: ArrayLike,
    b: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`a > b` as 0 or 1, with the gradient of `gate(a - b)`.

    The value is that of `jnp.greater`, at ties and infinities too, unless the method samples.
    Integers of any size are compared and subtracted exactly. The temperature is in the units of
    `a` and `b`, and the gradient reaches a few temperatures from a tie; `"auto"` fits it to them.

    Args:
        a: Real numbers of any shape.
        b: Real numbers that broadcast against `a`.
        method: As in `gate`. A sampling method gives 1 with probability `sigmoid(a - b)`.
        temperature: As in `gate`.
        where: As in `gate`.
        hard: If False, return the relaxation, which is 0.5 at a tie.
        key: As in `gate`.
        forward_mode: As in `gate`.

    Returns:
        The shape and dtype of `a - b`; float32 for integers. An unmasked NaN gives NaN.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> print(rx.greater(jnp.array([1.0, 2.0, 3.0]), 2.0))
        [0. 0. 1.]
        >>> print(*jax.grad(rx.greater, argnums=(0, 1))(2.0, 2.0))
        0.25 -0.25
    """
    a, b, shape = _check_operands(a, b)
    options = Options.per_entry(shape, method, temperature, where, hard, key, forward_mode)
    return _compare(a, b, options, or_equal=False)


def greater_equal(
    a: ArrayLike,
    b: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`a >= b` as 0 or 1, with the gradient of `gate(a - b)`. Shapes and options as in `greater`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.greater_equal(jnp.array([1.0, 2.0, 3.0]), 2.0))
        [0. 1. 1.]
    """
    a, b, shape = _check_operands(a, b)
    options = Options.per_entry(shape, method, temperature, where, hard, key, forward_mode)
    return _compare(a, b, options, or_equal=True)


def less(
    a: ArrayLike,
    b: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`a < b` as 0 or 1, with the gradient of `gate(b - a)`. Shapes and options as in `greater`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.less(jnp.array([1.0, 2.0, 3.0]), 2.0))
        [1. 0. 0.]
    """
    a, b, shape = _check_operands(a, b)
    options = Options.per_entry(shape, method, temperature, where, hard, key, forward_mode)
    return _compare(b, a, options, or_equal=False)


def less_equal(
    a: ArrayLike,
    b: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`a <= b` as 0 or 1, with the gradient of `gate(b - a)`. Shapes and options as in `greater`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.less_equal(jnp.array([1.0, 2.0, 3.0]), 2.0))
        [1. 1. 0.]
    """
    a, b, shape = _check_operands(a, b)
    options = Options.per_entry(shape, method, temperature, where, hard, key, forward_mode)
    return _compare(b, a, options, or_equal=True)


def sign(
    x: ArrayLike,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`jnp.sign(x)`, with the gradient of `2 * gate(x) - 1`.

    With `method="sparsemax"` that is the gradient of `clip(x, -1, 1)`, as in binarised networks. A
    sampling method gives -1 or 1, and never 0.

    Courbariaux, Hubara, Soudry, El-Yaniv and Bengio (2016),
    [Binarized Neural Networks](https://arxiv.org/abs/1602.02830).

    Args:
        x: Real numbers of any shape.
        method: As in `gate`.
        temperature: As in `gate`.
        where: As in `gate`. A masked entry is 0.
        hard: If False, return the relaxation: by default `tanh(x / (2 * temperature))`.
        key: As in `gate`.
        forward_mode: As in `gate`.

    Returns:
        The shape and dtype of `x`; float32 for integers.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> x = jnp.array([-2.0, 0.0, 0.5])
        >>> print(rx.sign(x))
        [-1.  0.  1.]
        >>> print(jax.grad(lambda x: rx.sign(x, method="sparsemax").sum())(x))
        [0. 1. 1.]
    """
    x = checks.check_real("x", x)
    return _sign(x, Options.per_entry(x.shape, method, temperature, where, hard, key, forward_mode))


def _check_operands(a: ArrayLike, b: ArrayLike) -> tuple[Array, Array, tuple[int, ...]]:
    a, b = checks.check_real("a", a), checks.check_real("b", b)
    return a, b, checks.common_shape(a=a, b=b)


def _operands_spec(a: Array, b: Array, *_: Options, or_equal: bool) -> PartitionSpec:
    return broadcast_spec(a, b)


@compiled(_operands_spec, static=("or_equal",), records=True)
def _compare(a: Array, b: Array, options: Options, *, or_equal: bool) -> Array:
    dtype = checks.result_dtype(jnp.zeros((), jnp.result_type(a, b)))
    return exceeds(*comparable(a, b), options, or_equal=or_equal).astype(dtype)


@compiled(logits_spec, records=True)
def _sign(x: Array, options: Options) -> Array:
    wide = x.astype(checks.working_dtype(x.dtype))
    relaxed = masked(2 * decide(wide, options) - 1, options)
    return _made_exact(relaxed, jnp.sign(wide), options).astype(checks.result_dtype(x))


def comparable(a: Array, b: Array) -> tuple[Array, Array]:
    """Floats in the working dtype, and integers as they are.

    As in `jnp`, a Python number is first rounded to the dtype of the floats that it meets.
    """
    common = jnp.result_type(a, b)

    def widened(x: Array, other: Array) -> Array:
        if checks.is_float(x) or (x.weak_type and checks.is_float(other) and not other.weak_type):
            return x.astype(common).astype(checks.working_dtype(common))
        return x

    return widened(a, b), widened(b, a)


def difference(a: Array, b: Array) -> Array:
    """`a - b` for `comparable` operands, in the working dtype. Integers round only at the end."""
    rank, dtype = max(a.ndim, b.ndim), checks.working_dtype(a.dtype, b.dtype)
    a, b = lax.broadcast_to_rank(a, rank), lax.broadcast_to_rank(b, rank)
    if checks.is_float(a) and checks.is_float(b):
        # Equal infinities are a tie, though their difference is NaN.
        tied = jnp.isinf(a) & (a == b)
        return rules.select(tied, 0, a) - rules.select(tied, 0, b)
    parts = *exactly(a), *exactly(b)
    wide = checks.working_dtype(*(part.dtype for part in parts))
    a_high, a_low, b_high, b_low = (part.astype(wide) for part in parts)
    return ((a_high - b_high) + (a_low - b_low)).astype(dtype)


def exceeds(a: Array, b: Array, options: Options, *, or_equal: bool) -> Array:
    """`a > b` or `a >= b` for `comparable` operands, in the working dtype."""
    gaps = difference(a, b)
    options = fit_to_array(options, gaps, sizes=a)
    # The difference of two tiny floats may underflow to 0.
    if a.dtype == b.dtype:
        left, right = lax.broadcast_to_rank(a, gaps.ndim), lax.broadcast_to_rank(b, gaps.ndim)
    else:
        left, right = gaps, jnp.zeros_like(gaps)
    exact = left >= right if or_equal else left > right
    return _made_exact(decide(gaps, options), exact.astype(gaps.dtype), options)


def _made_exact(gated: Array, exact: Array, options: Options) -> Array:
    """A hard gate's derivatives on the exact answer, which differs from its value at a tie."""
    if not options.hard or options.traits.draws_sample:
        return gated
    rule = rules.register_hard(
        lambda gated, exact: jnp.where(jnp.isnan(gated), gated, exact),
        lambda gated, exact: gated,
        forward_mode=options.forward_mode,
    )
    return rule(gated, masked(lax.stop_gradient(exact), options))


def masked(x: Array, options: Options) -> Array:
    """`x`, with 0 at the entries that the options mask."""
    if options.where is None:
        return x
    return rules.select(lax.broadcast_to_rank(options.where.astype(bool), x.ndim), x, 0)

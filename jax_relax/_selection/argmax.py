"""The index of the best class, as a float."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._core.arguments.checks import check_flag, check_real, is_float, working_dtype
from jax_relax._core.arithmetic.reductions import class_ids, row_sum
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options


def argmax(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The index of the best class, as a float that has a gradient.

    It is `one_hot(logits, ...) @ arange(N)`: the exact index when hard, the expected index when
    soft. The gradient therefore treats the classes as ordered; for unordered ones use `one_hot`.

    Float32 holds whole numbers only up to `2 ** 24`, so a longer axis is refused.

    Chapelle and Wu (2010), Gradient Descent Optimization of Smoothed Information Retrieval
    Metrics.

    Args:
        logits: Real scores of any shape.
        axis: The class axis. A tuple makes one choice over several axes, and gives its
            coordinates on a new last axis, in the order of the tuple.
        keepdims: Keep the class axes, with size 1.
        method: As in `one_hot`.
        temperature: As in `one_hot`.
        where: As in `one_hot`. A fully masked row gives 0.
        hard: If False, return the expected index.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape of `logits` without the class axes; float32, or float64 for float64 logits.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> print(rx.argmax(jnp.array([0.0, 3.0, 1.0])))
        1.0
        >>> print(jax.grad(rx.argmax)(jnp.zeros(2)))
        [-0.25  0.25]
        >>> print(rx.argmax(jnp.zeros((4, 5)).at[2, 3].set(1.0), axis=(0, 1)))
        [2. 3.]
    """
    logits = check_real("logits", logits)
    options = Options.check(logits.shape, axis, method, temperature, where, hard, key, forward_mode)
    return _checked_position(logits, options, axis, keepdims, smallest=False)


def argmin(
    logits: ArrayLike,
    axis: Axis = -1,
    *,
    keepdims: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The index of the smallest entry, as a float that has a gradient: `argmax(-logits, ...)`.

    The arguments and the result are those of `argmax`. Here it is `+inf` that masks.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.argmin(jnp.array([[2.0, 0.0, 1.0], [5.0, 7.0, jnp.inf]])))
        [1. 0.]
    """
    logits = check_real("logits", logits)
    options = Options.check(logits.shape, axis, method, temperature, where, hard, key, forward_mode)
    return _checked_position(logits, options, axis, keepdims, smallest=True)


def _checked_position(
    logits: Array, options: Options, axis: Axis, keepdims: bool, *, smallest: bool
) -> Array:
    dtype = working_dtype(logits.dtype)
    limit = 2 ** (jnp.finfo(dtype).nmant + 1)
    if max(options.axes.class_shape) > limit:
        raise ValueError(
            f"logits of shape {logits.shape} have a class axis longer than {limit}, past which "
            f"{dtype} cannot hold an index exactly. Use float64, or reshape and pass a tuple axis."
        )
    return _position(
        logits,
        options,
        keepdims=check_flag("keepdims", keepdims),
        coordinates=isinstance(axis, Sequence),
        smallest=smallest,
    )


def _position_spec(logits: Array, options: Options, *, keepdims: bool, **_: bool) -> PartitionSpec:
    return options.row_spec(logits, keepdims=keepdims)


@compiled(_position_spec, static=("keepdims", "coordinates", "smallest"), records=True)
def _position(
    logits: Array, options: Options, *, keepdims: bool, coordinates: bool, smallest: bool
) -> Array:
    if smallest:
        # Negation wraps for unsigned integers; the complement reverses every integer type.
        logits = -logits if is_float(logits) else ~logits
    choice, axes = Choice.make(options.logits(logits), options), options.axes
    weights = choice.weights()

    def unravel(index: Array) -> list[Array]:
        return [part.astype(weights.dtype) for part in jnp.unravel_index(index, axes.class_shape)]

    def expected(weights: Array, _: Array) -> Array:
        grids = unravel(class_ids(weights, axes.axis))
        return jnp.stack([row_sum(weights * grid, axes.axis) for grid in grids], axis=-1)

    exact = jnp.stack(list(map(choice.outcome.settle, unravel(choice.outcome.chosen))), axis=-1)
    if options.hard:
        rule = rules.register_hard(lambda _, x: x, expected, forward_mode=options.forward_mode)
        position = rule(weights, exact)
    else:
        position = expected(weights, exact)
    shape = axes.keepdims_shape if keepdims else axes.batch_shape
    return position.reshape((*shape, len(axes.axes)) if coordinates else shape)

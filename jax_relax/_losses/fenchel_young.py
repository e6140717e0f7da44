"""The Fenchel-Young losses of sparsemax and entmax."""

import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core import maps
from jax_relax._core.arguments.axes import Axis, ClassAxes
from jax_relax._core.arguments.checks import check_per_row, check_real, is_float, result_dtype
from jax_relax._core.runtime.compiled import compiled
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.fenchel_young import FenchelYoung
from jax_relax._methods.projection import Projection
from jax_relax._methods.protocol import map_of
from jax_relax._selection.options import Options


def sparsemax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """What cross-entropy is to softmax, for sparsemax. It is 0 once the label leads by 1.

    With `p = sparsemax(z)` and labels `y`, it is `(|y - z|^2 - |p - z|^2) / 2`, and its gradient
    is `p - y`. It is `entmax_loss` at alpha 2, and takes the same arguments.

    Martins and Astudillo (2016), [From Softmax to Sparsemax](https://arxiv.org/abs/1602.02068).

    Returns:
        One value per row: the shape of `logits` without the class axis.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.sparsemax_loss(jnp.array([1.0, 0.5, -jnp.inf]), 0))
        0.0625
    """
    return entmax_loss(logits, labels, alpha=2, axis=axis, where=where, forward_mode=forward_mode)


def entmax_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike = 1.5,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    forward_mode: bool = False,
) -> Array:
    """What cross-entropy is to softmax, for entmax.

    With `p = entmax(z)`, labels `y` and the Tsallis entropy
    `H(p) = sum(p - p ** alpha) / (alpha (alpha - 1))`, it is `(p - y) . z + H(p) - H(y)`. Its
    gradient is `p - y`, and it is 0 exactly when `p = y`. At alpha 1 it is `KL(y || softmax(z))`.

    Blondel, Martins and Niculae (2020),
    [Learning with Fenchel-Young Losses](https://arxiv.org/abs/1901.02324).

    Args:
        logits: Real scores of any shape.
        labels: Distributions in the shape of `logits`, or integers in that shape without the
            class axis. With a tuple axis, an integer counts through the classes in row-major
            order. A label out of range gives NaN, and one on a masked class `+inf`. Neither has a
            gradient, so the losses of padding labels can be masked afterwards.
        alpha: As in `entmax`.
        axis: The class axis, or a tuple of axes.
        where: As in `one_hot`. A fully masked row gives 0.
        forward_mode: As in `one_hot`.

    Returns:
        One value per row: the shape of `logits` without the class axis, in its dtype.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.entmax_loss(jnp.array([[3.0, 0.0], [0.0, 3.0]]), jnp.array([0, 0])))
        [0. 3.]
    """
    logits, labels = check_real("logits", logits), check_real("labels", labels)
    options = Options.check(logits.shape, axis, Entmax(alpha), 1, where, False, None, forward_mode)
    _check_labels(labels, options.axes)
    return _loss(logits, labels, check_per_row("alpha", alpha, options.axes), options)


def _check_labels(labels: Array, axes: ClassAxes) -> None:
    def fits(shape: tuple[int, ...], classes: tuple[int, ...]) -> bool:
        return labels.ndim == len(shape) and all(
            size == full or (size == 1 and a not in classes)
            for a, (size, full) in enumerate(zip(labels.shape, shape, strict=True))
        )

    if fits(axes.shape, axes.axes):
        return
    if not fits(axes.batch_shape, ()):
        raise ValueError(
            f"labels of shape {labels.shape} do not fit logits of shape {axes.shape}. Pass "
            f"integers of shape {axes.batch_shape} or distributions of shape {axes.shape}."
        )
    if is_float(labels):
        raise TypeError(
            f"labels of shape {labels.shape} name one class per row, so they must be integers, "
            f"got dtype {labels.dtype}. Cast with labels.astype(int)."
        )


def _loss_spec(logits: Array, labels: Array, alpha: Array, options: Options) -> PartitionSpec:
    return options.row_spec(logits)


@compiled(_loss_spec)
def _loss(logits: Array, labels: Array, alpha: Array, options: Options) -> Array:
    rows, axes = options.logits(logits), options.axes
    if labels.ndim == logits.ndim:
        labels = axes.merge(labels).astype(rows.dtype)
    else:
        labels = jnp.expand_dims(labels.astype(int), axes.axis)
    method, alpha = options.per_row((options.method, alpha), rows.dtype)
    projection = map_of(method, key=None, index=None)
    assert isinstance(projection, Projection)
    loss = maps.apply(
        FenchelYoung(projection, labels, alpha), rows, forward_mode=options.forward_mode
    )
    return loss.squeeze(axes.axis).astype(result_dtype(logits))

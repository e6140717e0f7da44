"""The row of a table that the logits choose."""

from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_scores
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice
from jax_relax._selection.options import Options
from jax_relax._selection.readout import read_values
from jax_relax._selection.tables import PyTree, check_values, resolve_batch_dims, table_specs


def gather(
    values: PyTree,
    logits: ArrayLike,
    *,
    batch_dims: int | None = None,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
    precision: lax.PrecisionLike = None,
) -> PyTree:
    """`values[argmax(logits)]`, with a gradient for the logits as well as the values.

    It is `one_hot(logits, ...) @ values`. When hard it indexes, so the result is exact and only
    the chosen row of `values` receives a gradient.

    | Use | `values` | `logits` | Result |
    |---|---|---|---|
    | shared table | `[N, D]` | `[B, N]` | `[B, D]` |
    | pointer | `[B, N, D]` | `[B, N]` | `[B, D]` |
    | attention | `[B, N, D]` | `[B, Q, N]` | `[B, Q, D]` |

    Args:
        values: An array `[*batch, N, *features]`, or a pytree of them. Masked rows may hold NaN.
        logits: Float scores `[*batch, *queries, N]`.
        batch_dims: The number of batch axes; those of size 1 broadcast. Inferred when exactly
            one reading fits the shapes. Pass it if the batch size can equal `N`.
        method: As in `one_hot`.
        temperature: As in `one_hot`.
        where: As in `one_hot`. With both batch and query axes, it is 1-D or of the logits' rank.
            A fully masked row gives zeros.
        hard: If False, return the weighted mean of the rows.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.
        precision: For the matrix products, as in `jnp.matmul`. By default a soft result is
            computed in full precision, and the gradient of a hard choice in JAX's default.

    Returns:
        `[*batch, *queries, *features]` for each leaf, in its dtype. When soft, integer leaves
        give float32.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> values, logits = jnp.array([10.0, 30.0]), jnp.zeros(2)
        >>> print(rx.gather(values, logits))
        10.0
        >>> print(*jax.grad(rx.gather, argnums=(0, 1))(values, logits))
        [1. 0.] [-5.  5.]
    """
    values, logits = check_values(values), check_scores("gather", logits, "jax_relax.take")
    options = Options.check(
        logits.shape, -1, method, temperature, where, hard, key, forward_mode, precision
    )
    batch_dims = check_batch(batch_dims, values, options)
    return gather_checked(values, logits, options, batch_dims=batch_dims)


def check_batch(batch_dims: int | None, values: PyTree, options: Options) -> int:
    """Resolves `batch_dims`, and refuses a mask that could belong to the batch or the queries."""
    shape, where = options.axes.shape, options.where
    selector = f"logits of shape {shape}"
    batch_dims = resolve_batch_dims(batch_dims, values, shape[:-1], shape[-1], selector)
    if where is not None and 0 < batch_dims < len(shape) - 1 and 1 < where.ndim < len(shape):
        raise ValueError(
            f"where of shape {where.shape} is ambiguous for {selector}, which has both batch and "
            "query axes. Give it the logits' rank: mask[:, None, :] for one mask per batch entry, "
            "or mask[None] for one per query."
        )
    return batch_dims


def _gather_specs(values: PyTree, logits: Array, _: Options, *, batch_dims: int) -> PyTree:
    return table_specs(values, spec_of(logits)[:-1], batch_dims)


@compiled(_gather_specs, static=("batch_dims",), records=True)
def gather_checked(values: PyTree, logits: Array, options: Options, *, batch_dims: int) -> PyTree:
    """`gather`, once its arguments are checked."""
    return read_values(values, Choice.make(options.logits(logits), options), batch_dims)

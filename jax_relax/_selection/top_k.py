"""The k best classes, as a mask or as the rows of a table."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis
from jax_relax._core.arguments.checks import check_count, check_scores
from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import Logits
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.choice import Choice
from jax_relax._selection.gather import check_batch
from jax_relax._selection.options import Options, logits_spec
from jax_relax._selection.readout import read_values
from jax_relax._selection.tables import PyTree, check_values, table_specs


def k_hot(
    logits: ArrayLike,
    k: int,
    *,
    axis: Axis = -1,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """Ones at the `k` best classes, with a gradient.

    With `z = logits / temperature`, the relaxation is `min(1, exp(z - tau))` for `"softmax"` and
    `clip(z - tau, 0, 1)` for `"sparsemax"`, where `tau` makes it sum to `k`. `"gumbel_softmax"`
    samples without replacement. At `k=1` this is `one_hot`.

    It relaxes the whole set at once, and does not make `k` choices in turn as `gather_top_k` does.

    Martins and Kreutzer (2017), [Learning What's Easy](https://aclanthology.org/D17-1036/); Kool,
    van Hoof and Welling (2019), [Stochastic Beams](https://arxiv.org/abs/1903.06059).

    Args:
        logits: Float scores of any shape.
        k: How many classes to select, from 1 to their number. Static.
        axis: The class axis, or a tuple of axes.
        method: As in `one_hot`. `Categorical`, `ReinMax` and `GumbelRao` draw a single class,
            and are refused for `k` above 1.
        temperature: As in `one_hot`.
        where: As in `one_hot`.
        hard: If False, return the relaxation, whose entries lie in [0, 1].
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `logits`. Each row sums to `k`, or to its number of unmasked
        classes if that is smaller. Ties take the lowest indices.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([3.0, 0.5, 1.0, -2.0])
        >>> print(rx.k_hot(logits, 2))
        [1. 0. 1. 0.]
        >>> print(rx.k_hot(logits, 2, method="sparsemax", hard=False))
        [1.   0.25 0.75 0.  ]
    """
    logits = check_scores("k_hot", logits, "jax.nn.one_hot")
    options = Options.check(logits.shape, axis, method, temperature, where, hard, key, forward_mode)
    k = _check_k(k, options)
    if k > 1 and not options.method.supports_k_hot:
        raise ValueError(
            f"{type(options.method).__name__} relaxes the choice of one class, so k_hot with k={k} "
            "has no meaning for it. Use 'gumbel_softmax' to sample without replacement, or "
            "gather_top_k, which takes every method. A method of your own opts in with "
            "supports_k_hot."
        )
    return _k_hot(logits, options, k=k)


def gather_top_k(
    values: PyTree,
    logits: ArrayLike,
    k: int,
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
    """The rows of `values` for the `k` best classes, in order, with a gradient for the logits.

    Slot `j` is `gather` with the hard winners of the earlier slots masked. All slots share one
    draw of noise, and the sampling methods sample without replacement. The cost is that of `k`
    gathers.

    Plötz and Roth (2018), [Neural Nearest Neighbors Networks](https://arxiv.org/abs/1810.12575).

    Args:
        values: An array `[*batch, N, *features]`, or a pytree of them.
        logits: Float scores `[*batch, *queries, N]`.
        k: How many rows to return, from 1 to `N`. Static.
        batch_dims: As in `gather`.
        method: As in `one_hot`.
        temperature: As in `one_hot`.
        where: As in `gather`. Slots beyond the number of unmasked classes are zero.
        hard: If False, each slot is a weighted mean of the rows still in play.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.
        precision: As in `gather`.

    Returns:
        `[*batch, *queries, k, *features]` for each leaf, with dtypes as in `gather`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.gather_top_k(jnp.array([10.0, 20.0, 30.0]), jnp.array([0.5, -1.0, 2.0]), 2))
        [30. 10.]
    """
    values, logits = check_values(values), check_scores("gather_top_k", logits, "jax_relax.take")
    options = Options.check(
        logits.shape, -1, method, temperature, where, hard, key, forward_mode, precision
    )
    batch_dims = check_batch(batch_dims, values, options)
    return _gather_top_k(values, logits, options, k=_check_k(k, options), batch_dims=batch_dims)


def _check_k(k: int, options: Options) -> int:
    k, classes = check_count("k", k), options.axes.num_classes
    if k > classes:
        raise ValueError(
            f"k={k} exceeds the {classes} classes in logits of shape {options.axes.shape}. "
            f"Pass k of at most {classes}."
        )
    return k


@compiled(logits_spec, static=("k",), records=True)
def _k_hot(logits: Array, options: Options, *, k: int) -> Array:
    weights = Choice.make(options.logits(logits, k=k), options).weights()
    return options.axes.split(weights.astype(logits.dtype))


def _top_k_specs(values: PyTree, logits: Array, _: Options, *, k: int, batch_dims: int) -> PyTree:
    return table_specs(values, (*spec_of(logits)[:-1], None), batch_dims)


@compiled(_top_k_specs, static=("k", "batch_dims"), records=True)
def _gather_top_k(
    values: PyTree, logits: Array, options: Options, *, k: int, batch_dims: int
) -> PyTree:
    rows = options.logits(logits)
    if k > 1 and not options.hard:  # A soft slot still jumps with the winners before it.
        rows = recording.hard_step(rows, options.key)

    def remaining(winners: Array) -> Logits:
        keep = ~winners if rows.keep is None else rows.keep & ~winners
        return dataclasses.replace(rows, keep=keep)

    def fill_slot(winners: Array, slot: Array) -> tuple[Array, PyTree]:
        choice = Choice.make(remaining(winners), options, slot=slot)
        # An invalid row keeps its NaN, so that every slot shows it.
        won = (class_ids(logits) == choice.outcome.chosen) & ~choice.outcome.invalid
        return winners | won, read_values(values, choice, batch_dims)

    # Built from a choice, the carry varies over the same devices as the body under shard_map.
    nobody = jnp.zeros_like(fill_slot(jnp.zeros_like(logits, bool), jnp.int32(0))[0])
    with without_scan3():
        _, slots = lax.scan(rules.recomputed(fill_slot), nobody, jnp.arange(k))
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, logits.ndim - 1), slots)

"""Each item's place in the order."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_flag, check_real, is_positive, working_dtype
from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Temperature
from jax_relax._methods.names import check_softmax
from jax_relax._methods.protocol import Method
from jax_relax._order.laplace import sums_on_each_side
from jax_relax._order.ordering import Ordering, items_back, items_last
from jax_relax._order.points import Points
from jax_relax._selection.options import Options, logits_spec


def rank(
    scores: ArrayLike,
    axis: int = -1,
    *,
    descending: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = "auto",
    where: ArrayLike | None = None,
    hard: bool = False,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """`argsort(argsort(scores))`, smoothed: a soft count of the items that come before each one.

    The rank of item `i` is the sum over the others of `F((scores[i] - scores[j]) / temperature)`,
    where `F` is the Laplace distribution function. It takes O(N log N) time and linear memory.

    Hard ranks are exact in float32 for up to `2 ** 24` items.

    Struski, Bednarczyk, Podolak and Tabor (2025), [LapSum](https://arxiv.org/abs/2503.06242).

    Args:
        scores: Real numbers of any shape. Infinities are values, and an unmasked NaN makes its
            row NaN.
        axis: The axis to rank along.
        descending: Give rank 0 to the highest score.
        method: `"softmax"`, or `"gumbel_softmax"` for the ranks in a sampled order.
        temperature: As in `sort`. Under `"auto"` the ranks ignore the scores' scale and offset.
            Those of only two items are then constant, so their gradient holds it fixed.
        where: A mask that broadcasts to the scores; True keeps. The rank of a masked item is the
            number of unmasked ones.
        hard: If True, the value is the exact rank, and ties keep their order. Soft ties share.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape of `scores`, with values from 0 to `N - 1`, in float32 at least.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> scores = jnp.array([50.0, 2.0, 2.0])
        >>> print(rx.rank(scores).round(2), rx.rank(scores, hard=True))
        [2.  0.5 0.5] [2. 0. 1.]
    """
    scores = check_real("scores", scores)
    options = Options.check(scores.shape, axis, method, temperature, where, hard, key, forward_mode)
    check_softmax("rank", options.method, "permutation_matrix, which takes the sparse methods")
    items = options.axes.num_classes
    if isinstance(items, int) and items > 2**24 and scores.dtype != jnp.float64:
        raise ValueError(
            f"Float32 cannot hold the ranks of {items} items exactly. "
            "Rank at most 2**24, or pass float64 scores."
        )
    return _rank(scores, options, descending=check_flag("descending", descending))


@compiled(logits_spec, static=("descending",))
def _rank(scores: Array, options: Options, *, descending: bool) -> Array:
    ordering = Ordering.make(*items_last(scores, options), descending=descending)
    if options.hard:
        rule = rules.register_hard(_hard_ranks, _soft_ranks, forward_mode=options.forward_mode)
    else:
        rule = rules.register(_soft_ranks, forward_mode=options.forward_mode)
    by_slot = rule(ordering.points, ordering.count)
    return items_back(ordering.by_item(by_slot), options.axes).astype(working_dtype(scores.dtype))


def _hard_ranks(points: Points, count: Array) -> Array:
    ranks = jnp.minimum(class_ids(points.positions), count).astype(points.rate.dtype)
    return ranks + nan_where(~is_positive(points.rate), ranks.dtype)


def _soft_ranks(points: Points, count: Array) -> Array:
    live = class_ids(points.positions) < count
    mass = jnp.broadcast_to(live, points.positions.shape).astype(points.rate.dtype)
    before, after = sums_on_each_side(points, mass[None])
    return _hard_ranks(points, count) + jnp.where(live, after[0] - before[0], 0) / 2

"""Sorting, as products with the SoftSort matrix."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import (
    check_flag,
    check_real,
    is_float,
    result_dtype,
    working_dtype,
)
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._order.matrix_rows import choices, read_slots
from jax_relax._order.ordering import Ordering, at, check_orders, items_back, items_last
from jax_relax._order.running_means import read_sorted, soft_sorted, sorted_centres
from jax_relax._selection.gather import check_batch
from jax_relax._selection.options import Options, logits_spec
from jax_relax._selection.tables import PyTree, check_values, map_tables, table_specs


def sort(
    x: ArrayLike,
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
    """`jnp.sort`, smoothed: each slot is a mean of the entries near the one that belongs there.

    It is `permutation_matrix(x, ...) @ x`. Under softmax, with or without Gumbel noise, it takes
    O(N log N) time and linear memory; other methods take O(N ** 2) time.

    The matrix is never held: under softmax the product is a running sum, and other methods go
    through it in chunks. With Gumbel noise each entry gets one draw, so the hard order is a
    Plackett-Luce sample, best first when `descending=True`.

    Hard ties keep their order, and soft ties share. The gradient at a tie is the one-sided gradient
    for that order, so it can pull equal entries apart. Padding by a value such as -1e9 is an entry
    like any other, but its distance is left out of a fitted temperature.

    Prillo and Eisenschlos (2020), [SoftSort](https://arxiv.org/abs/2006.16038).

    Args:
        x: Real numbers of any shape. Infinities are values, and an unmasked NaN makes its row NaN.
        axis: The axis to sort along.
        descending: Put the largest first.
        method: As in `one_hot`. `Gumbel` samples an order. `Categorical`, `ReinMax` and
            `GumbelRao` draw a single class, and are refused.
        temperature: A number as in `one_hot`, in the units of `x`. `"auto"` fits one to each row
            of `n` entries: `n ** -0.2 / 3` times the mean absolute difference between two of them,
            or times the range of their bulk if outliers make that the smaller.
        where: A mask that broadcasts to `x`; True keeps. Masked entries go last, as zeros.
        hard: If True, the value is exactly that of `jnp.sort`, and each slot's gradient is its row
            of the soft `permutation_matrix`.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        The shape and dtype of `x`. When soft, integers give float32.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> x = jnp.array([3.0, 0.0, 2.5])
        >>> print(rx.sort(x, hard=True), rx.sort(x, method="sparsemax", temperature=1))
        [0.  2.5 3. ] [0.    2.625 2.875]
    """
    x = check_real("x", x)
    options = Options.check(x.shape, axis, method, temperature, where, hard, key, forward_mode)
    check_orders("sort", options.method)
    return _sort(x, options, descending=check_flag("descending", descending))


def sort_by(
    values: PyTree,
    scores: ArrayLike,
    *,
    descending: bool = False,
    batch_dims: int | None = None,
    method: str | Method = "softmax",
    temperature: Temperature = "auto",
    where: ArrayLike | None = None,
    hard: bool = False,
    key: Array | None = None,
    forward_mode: bool = False,
) -> PyTree:
    """`values[argsort(scores)]`, with a gradient for the scores as well as the values.

    It is `permutation_matrix(scores, ...) @ values`, at the cost of `sort`.

    Prillo and Eisenschlos (2020), [SoftSort](https://arxiv.org/abs/2006.16038).

    Args:
        values: An array `[*batch, N, *features]`, or a pytree of them. Masked rows may hold NaN.
        scores: `[*batch, *queries, N]`.
        descending: Put the highest score first.
        batch_dims: As in `gather`.
        method: As in `sort`.
        temperature: As in `sort`.
        where: As in `gather`. Masked items go last, as zeros.
        hard: If True, the value is exactly the rows in the order of a stable sort.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        `[*batch, *queries, N, *features]` for each leaf, with dtypes as in `gather`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> values, scores = jnp.array([10.0, 30.0]), jnp.zeros(2)
        >>> print(rx.sort_by(values, scores), rx.sort_by(values, scores, hard=True))
        [20. 20.] [10. 30.]
        >>> print(jax.grad(lambda s: rx.sort_by(values, s)[0])(scores))
        [ 5. -5.]
    """
    values, scores = check_values(values), check_real("scores", scores)
    options = Options.check(scores.shape, -1, method, temperature, where, hard, key, forward_mode)
    check_orders("sort_by", options.method)
    batch_dims = check_batch(batch_dims, values, options)
    descending = check_flag("descending", descending)
    return _sort_by(values, scores, options, descending=descending, batch_dims=batch_dims)


def permutation_matrix(
    scores: ArrayLike,
    *,
    descending: bool = False,
    method: str | Method = "softmax",
    temperature: Temperature = "auto",
    where: ArrayLike | None = None,
    hard: bool = False,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The matrix that sorts, smoothed: row `i` weighs the items by how near they are to slot `i`.

    Row `i` is `method(-|sorted[i] - scores| / temperature)`. Rows sum to 1; columns need not.

    It takes O(N ** 2) time and memory. Ties, padding and noise are treated as in `sort`.

    Prillo and Eisenschlos (2020), [SoftSort](https://arxiv.org/abs/2006.16038).

    Args:
        scores: `[..., N]`.
        descending: Put the highest score first.
        method: As in `sort`.
        temperature: As in `sort`.
        where: A mask that broadcasts to the scores. Masked items have zero columns, and leave the
            last rows zero.
        hard: If True, the value is `one_hot(argsort(scores))`.
        key: As in `one_hot`.
        forward_mode: As in `one_hot`.

    Returns:
        `[..., N, N]`, indexed by position and then item, in the dtype of `scores`; float32 for
        integers.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.permutation_matrix(jnp.array([0.5, 0.0]), method="sparsemax", temperature=1))
        [[0.25 0.75]
         [0.75 0.25]]
    """
    scores = check_real("scores", scores)
    options = Options.check(scores.shape, -1, method, temperature, where, hard, key, forward_mode)
    check_orders("permutation_matrix", options.method)
    return _matrix(scores, options, descending=check_flag("descending", descending))


def sorted_values(x: Array, ordering: Ordering, slots: Array | None = None) -> Array:
    """Floats `[..., N]` in their own order: at `slots` `[..., S]`, or at all of them."""
    if not ordering.options.hard:
        return _soft_values(x, ordering, slots)

    def exact(x: Array, ordering: Ordering, slots: Array | None) -> Array:
        outcome = ordering.outcome(ordering.slots if slots is None else slots)
        return outcome.settle(at(x, outcome.chosen[..., 0])[..., None])[..., 0]

    def surrogate(x: Array, ordering: Ordering, slots: Array | None) -> Array:
        # A sorted value never falls when an entry rises, but the weights' derivatives can say so.
        soft = dataclasses.replace(ordering.options, hard=False)
        fixed = dataclasses.replace(lax.stop_gradient(ordering), options=soft)
        return _soft_values(rules.variation(x), fixed, slots)

    rule = rules.register_hard(exact, surrogate, forward_mode=ordering.options.forward_mode)
    return rule(x, ordering, slots)


def _soft_values(x: Array, ordering: Ordering, slots: Array | None) -> Array:
    def is_remote(x: Array) -> Array:
        # Only a tie is in reach of such an entry, and a product with it may not be finite. It is
        # put back afterwards.
        return jnp.abs(x) * 2.0**-70 > ordering.temperature

    is_softmax = ordering.options.traits.fixed_alpha == 1
    read = ordering.slots if is_softmax or slots is None else slots
    outcome = ordering.outcome(read)
    exact = at(x, outcome.chosen[..., 0])
    is_dead = (outcome.exhausted | outcome.invalid)[..., 0]
    if is_softmax:
        result = soft_sorted(jnp.where(is_remote(exact) | is_dead, 0, exact), ordering)
    else:
        result = _centred_read(jnp.where(is_remote(x), 0, x), ordering, read)
    result = jnp.where(is_remote(exact) & ~is_dead, exact, result)
    return at(result, slots) if is_softmax and slots is not None else result


def _centred_read(x: Array, ordering: Ordering, slots: Array) -> Array:
    """`read_slots` of the scores. What a cluster's scores share would round their gradient away."""
    # Weights of no known form may reach from one cluster to the next.
    if ordering.options.traits.alpha is None:
        return read_slots(x, ordering, slots, x.ndim - 1)
    centres = sorted_centres(at(x, ordering.order), ordering)
    centres = jnp.where(ordering.slots < ordering.count, centres, 0)
    centred = x - ordering.by_item(centres)
    return at(centres, slots) + read_slots(centred, ordering, slots, x.ndim - 1)


def read_in_order(values: PyTree, ordering: Ordering, batch_dims: int) -> PyTree:
    """Each leaf `[*batch, N, *features]` as `[*batch, *queries, N, *features]`."""
    if ordering.options.traits.fixed_alpha == 1:
        return map_tables(lambda table: read_sorted(table, ordering), values, batch_dims)
    return read_slots(values, ordering, ordering.slots, batch_dims)


@compiled(logits_spec, static=("descending",))
def _sort(x: Array, options: Options, *, descending: bool) -> Array:
    if options.hard and not is_float(x):
        rows, per_row = items_last(x, options)
        ordering = Ordering.make(rows, per_row, descending=descending)
        return items_back(read_in_order(rows, ordering, rows.ndim - 1), options.axes)
    rows, per_row = items_last(x.astype(working_dtype(x.dtype)), options)
    ordering = Ordering.make(rows, per_row, descending=descending, hold_pairs=False)
    result = sorted_values(rows, ordering)
    return items_back(result, options.axes).astype(result_dtype(x))


def _sort_by_specs(
    values: PyTree, scores: Array, _: Options, *, descending: bool, batch_dims: int
) -> PyTree:
    return table_specs(values, spec_of(scores), batch_dims)


@compiled(_sort_by_specs, static=("descending", "batch_dims"))
def _sort_by(
    values: PyTree, scores: Array, options: Options, *, descending: bool, batch_dims: int
) -> PyTree:
    return read_in_order(values, Ordering.make(scores, options, descending=descending), batch_dims)


def _matrix_spec(scores: Array, _: Options, *, descending: bool) -> PartitionSpec:
    return PartitionSpec(*spec_of(scores), None)


@compiled(_matrix_spec, static=("descending",))
def _matrix(scores: Array, options: Options, *, descending: bool) -> Array:
    ordering = Ordering.make(scores, options, descending=descending)
    weights = choices(ordering, ordering.slots, ordering.slot_of_items()).weights()
    return weights.astype(result_dtype(scores))

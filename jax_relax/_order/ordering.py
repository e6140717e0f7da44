"""Runs a method on the scores up to their hard order: the step that the order functions share."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._core.arguments.checks import is_float, is_positive
from jax_relax._core.arithmetic.largest import ordered_bits
from jax_relax._core.arithmetic.reductions import class_ids
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import nan_where
from jax_relax._core.temperature import Auto
from jax_relax._core.temperature.order import for_order
from jax_relax._methods.protocol import Method, traits_of
from jax_relax._order.points import Points
from jax_relax._selection import hooks
from jax_relax._selection.choice import Outcome
from jax_relax._selection.options import Options


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ordering:
    """Items `[..., N]` in their hard order. A slot is a place in that order.

    Attributes:
        method: The one that gives the weights, once any noise is added.
        items: The items as points, still in the caller's order.
        points: The same, by slot.
        order: The item in each slot. Masked items come last.
        count: `[..., 1]`, the number of unmasked items.
        temperature: `[..., 1]`, NaN in the rows that are invalid.
        options: Laid out for items on the last axis.
    """

    method: Method
    items: Points
    points: Points
    order: Array
    count: Array
    temperature: Array
    options: Options

    @classmethod
    def make(
        cls,
        scores: Array,
        options: Options,
        *,
        descending: bool,
        order: Array | None = None,
        hold_pairs: bool = True,
    ) -> Self:
        """Adds the method's noise, and sorts stably along the last axis if given no `order`.

        Sorted values follow even a pair of scores, so they need not `hold_pairs` for a gradient.
        """
        scores, extra = _as_floats(scores)
        is_auto = isinstance(options.temperature, Auto)
        # An order has a rule of its own for "auto", which reads the sorted scores.
        unit = dataclasses.replace(options, temperature=jnp.ones((), scores.dtype))
        logits = (unit if is_auto else options).logits(scores)
        method = options.per_row(options.method, logits.dtype)
        noise = hooks.noise(method, logits, options.key) if options.traits.adds_noise else None
        if noise is not None:
            extra = noise if extra is None else extra + noise
        keep = jnp.ones((1,) * scores.ndim, bool) if logits.keep is None else logits.keep
        keep = jnp.broadcast_to(keep, (*keep.shape[:-1], scores.shape[-1]))
        count = keep.sum(axis=-1, keepdims=True, dtype=jnp.int32)

        x = logits.values.astype(logits.dtype)
        invalid = (keep & jnp.isnan(x)).any(axis=-1, keepdims=True)
        temperature = logits.temperature + nan_where(invalid, x.dtype)
        sign = -1 if descending else 1
        x = rules.select(keep & ~jnp.isnan(x), sign * x, jnp.inf)
        x, residues = (x, None) if extra is None else _with_residues(x, sign * extra)
        if order is None:
            keys = [_sort_key(part, keep) for part in (x, residues) if part is not None]
            ids = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
            order = lax.sort((*keys, ids), num_keys=len(keys), is_stable=True)[-1]

        end = jnp.finfo(x.dtype).max
        positions = jnp.where(jnp.isinf(x), jnp.where(x > 0, end, -end), x / 2)
        items = Points(positions, None if residues is None else residues / 2, 2 / temperature)
        points = points_at(items, order)
        if is_auto:
            rule = functools.partial(for_order, hold_pairs=hold_pairs)
            steps = points.distance_from(points.previous)
            temperature *= options.fitted(rule, 2 * steps, 2 * sign * points.positions, count)
            items, points = (each._replace(rate=2 / temperature) for each in (items, points))
        return cls(method._after_noise(), items, points, order, count, temperature, options)

    @property
    def slots(self) -> Array:
        """0 to `N - 1`, broadcastable to the items."""
        return class_ids(self.order)

    def by_item(self, by_slot: Array) -> Array:
        """An array `[..., N]` that is in the order of the slots, in the order of the items."""

        def put(x: Array, order: Array) -> Array:
            return jnp.zeros_like(x).at[order].set(x, unique_indices=True, mode="promise_in_bounds")

        # `jnp.put_along_axis` cannot be exported with a symbolic batch.
        return jnp.vectorize(put, signature="(n),(n)->(n)")(by_slot, self.order)

    def slot_of_items(self) -> Array:
        """The inverse of `order`."""
        return self.by_item(self.slots)

    def outcome(self, slots: Array) -> Outcome:
        """The item in each of these slots, with a last axis of size 1 as in a choice."""
        invalid = ~is_positive(self.temperature)
        chosen = at(self.order, slots)
        parts = chosen, (slots >= self.count) & ~invalid, invalid
        return Outcome(*(part[..., None] for part in parts))


def at(x: Array, index: Array) -> Array:
    """`x` `[..., N]` at `index` `[..., K]`."""
    return jnp.take_along_axis(x, index, axis=-1, mode="clip")


def points_at(points: Points, items: Array) -> Points:
    """The points of these items."""
    return points.map(lambda x: at(x, items))


def items_last(x: Array, options: Options) -> tuple[Array, Options]:
    """The array and its options, with the axes to be ordered merged into the last one."""
    axes = options.axes

    def last(x: Any) -> Array:
        return jnp.moveaxis(axes.merge(jnp.asarray(x)), axes.axis, -1)

    x, moved = jax.tree.map(last, (x, dataclasses.replace(options, key=None)))
    return x, dataclasses.replace(moved, key=options.key, axes=ClassAxes.of(x.shape, -1))


def items_back(x: Array, axes: ClassAxes) -> Array:
    """The inverse of `items_last`."""
    return axes.split(jnp.moveaxis(x, -1, axes.axis))


def check_orders(function: str, method: Method) -> None:
    """Refuses a method that picks one item in a way of its own."""
    if traits_of(method).chooses:
        name = type(method._after_noise()).__name__
        raise ValueError(
            f"{name} draws a single class, so {function} has no meaning for it. "
            "Use method='gumbel_softmax' for a sampled order."
        )


def _as_floats(scores: Array) -> tuple[Array, Array | None]:
    """Floats whose sum is exactly the scores. Wide integers need two."""
    if is_float(scores):
        return scores, None
    if scores.dtype.itemsize < 4:
        return scores.astype(jnp.float32), None
    dtype = jnp.dtype(f"float{8 * scores.dtype.itemsize}")
    low = scores % 2 ** jnp.finfo(dtype).nexp
    return (scores - low).astype(dtype), low.astype(dtype)


def _with_residues(x: Array, extra: Array) -> tuple[Array, Array]:
    """`x + extra` in two floats, so that large scores do not swallow what is added to them."""
    total = x + extra
    finite = jnp.isfinite(total)
    kept = jnp.where(finite, total, 0) - jnp.where(finite, x, 0)
    return total, lax.stop_gradient(extra - kept)


def _sort_key(x: Array, keep: Array) -> Array:
    """Masked items come last."""
    keys = ordered_bits(x)
    return jnp.where(keep, keys, jnp.iinfo(keys.dtype).max)

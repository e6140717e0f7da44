"""The bin that each entry falls in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.temperature import Auto, Temperature
from jax_relax._core.temperature.padding import is_ordinary
from jax_relax._elementwise.comparisons import comparable, difference, exceeds, masked
from jax_relax._elementwise.fitting import fit_to_array
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options, logits_spec

_COMPARISONS_AT_ONCE = 2**22
# A bin this wide, and far wider than the entries, ends at an edge that stands for infinity.
_UNBOUNDED = 1e8


def digitize(
    x: ArrayLike,
    edges: ArrayLike,
    right: bool = False,
    *,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Array:
    """The bin of each entry, as in `jnp.digitize`, with a gradient for `x` and the edges.

    For ascending edges it is `sum(greater_equal(x, edge) for edge in edges)`, and takes the time
    of that many comparisons. A sampling method draws for each of them independently.

    Args:
        x: Real numbers of any shape.
        edges: `[E]`, ascending or descending. If learned edges cross, the result is that for the
            edges sorted in the direction in which most neighbours run.
        right: If True, an entry on an edge belongs to the bin of the smaller numbers.
        method: As in `gate`.
        temperature: As in `gate`, in the units of `x`. `"auto"` fits it to each entry's distance
            from its nearest edge, but to no less than half the narrowest bin.
        where: As in `gate`. A masked entry is 0.
        hard: If False, return the sum of the relaxations.
        key: As in `gate`.
        forward_mode: As in `gate`.

    Returns:
        The shape of `x`, with values from 0 to `E`, in float32 at least.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> print(rx.digitize(jnp.array([-1.0, 0.0, 0.7, 5.0]), jnp.array([0.0, 0.5, 1.0])))
        [0. 1. 2. 3.]
    """
    x, edges = checks.check_real("x", x), _check_edges(edges)
    options = Options.per_entry(x.shape, method, temperature, where, hard, key, forward_mode)
    return _digitize(x, edges, options, right=checks.check_flag("right", right))


def _check_edges(given: ArrayLike) -> Array:
    edges = checks.check_real("edges", given)
    if edges.ndim != 1:
        raise ValueError(
            f"edges must be 1-D, got shape {edges.shape}. For edges of each row's own, use vmap."
        )
    known = checks.concrete("edges", given)
    if known is not None and np.any(known[1:] < known[:-1]) and np.any(known[1:] > known[:-1]):
        raise ValueError(
            f"edges must be in ascending or descending order, got {given}. Pass jnp.sort(edges)."
        )
    return edges


@compiled(logits_spec, static=("right",), records=True)
def _digitize(x: Array, edges: Array, options: Options, *, right: bool) -> Array:
    # Widened once, so that the cotangents from every chunk add up in float32.
    x, edges = comparable(x, edges)
    if isinstance(options.temperature, Auto) and edges.size:
        options = _fit_to_bins(options, x, jnp.sort(edges))
    below = _edges_below(x, edges, options, or_equal=not right)
    descends = jnp.sum(edges[1:] < edges[:-1]) > jnp.sum(edges[1:] > edges[:-1])
    return jnp.where(descends, masked(edges.size - below, options), below)


def _fit_to_bins(options: Options, x: Array, edges: Array) -> Options:
    """For ascending edges. The lower bound is for entries that lie on them."""
    dtype = x.dtype if x.dtype == edges.dtype else checks.working_dtype(x.dtype, edges.dtype)
    with without_scan3():
        above = jnp.searchsorted(*lax.stop_gradient((edges.astype(dtype), x.astype(dtype))))
    left, right = (difference(x, edges.take(i, mode="clip")) for i in (above - 1, above))
    nearest = jnp.where(jnp.abs(left) < jnp.abs(right), left, right)
    widths = difference(edges[1:], edges[:-1])
    size = jnp.abs(x.astype(nearest.dtype))
    widest = jnp.maximum(_UNBOUNDED, 1e3 * size.max(where=is_ordinary(size), initial=0))
    narrowest = jnp.where(widths > 0, widths, jnp.inf).astype(size.dtype).min(initial=jnp.inf)
    least = jnp.where(narrowest < widest, narrowest / 2, 0)
    return fit_to_array(options, nearest, sizes=x, least=least)


def _edges_below(x: Array, edges: Array, options: Options, *, or_equal: bool) -> Array:
    @rules.recomputed
    def count(edges: Array, chunk: ArrayLike) -> Array:
        key = None if options.key is None else jax.random.fold_in(options.key, chunk)
        edges = jnp.expand_dims(edges, range(1, x.ndim + 1))
        keyed = dataclasses.replace(options, key=key)
        return exceeds(x, edges, keyed, or_equal=or_equal).sum(axis=0)

    size = x.size * edges.size
    if not isinstance(size, int) or size <= _COMPARISONS_AT_ONCE:
        return count(edges, 0)
    width = max(1, _COMPARISONS_AT_ONCE // x.size)
    first, others = jnp.split(edges, [len(edges) % width or width])
    chunks = others.reshape(-1, width), jnp.arange(len(others) // width) + 1
    with without_scan3():
        return lax.scan(lambda total, c: (total + count(*c), None), count(first, 0), chunks)[0]

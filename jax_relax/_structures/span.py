"""The best run of consecutive positions."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_count, common_shape
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.sharding import broadcast_spec
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._structures import instances
from jax_relax._structures.best import Best
from jax_relax._structures.choose import choose
from jax_relax._structures.sweep import scan
from jax_relax._structures.totals import Totals, best_along, best_of


class Span(NamedTuple):
    """A chosen span and its score. With `hard=False`, each 0 or 1 becomes a probability.

    Attributes:
        start: `[..., N]`, 1 at its first position.
        end: `[..., N]`, 1 at its last position.
        inside: `[..., N]`, 1 from its first position to its last, both included.
        score: `[...]`, as in `Structure`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> found = rx.span(jnp.array([0.0, 2.0, 0.0]), jnp.array([0.0, 0.0, 1.0]))
        >>> print(found.start, found.end, found.inside, found.score)
        [0. 1. 0.] [0. 0. 1.] [0. 1. 1.] 3.0
    """

    start: Array
    end: Array
    inside: Array
    score: Array


def span(
    start: ArrayLike,
    end: ArrayLike,
    *,
    max_length: int | None = None,
    method: str | Method = "softmax",
    temperature: Temperature = 1.0,
    where: ArrayLike | None = None,
    hard: bool = True,
    key: Array | None = None,
    forward_mode: bool = False,
) -> Span:
    """The best span, which never ends before it starts, with a gradient.

    The span from `i` to `j` scores `start[i] + end[j]`, for `i <= j < i + max_length`. Time and
    memory are linear in `N`, whatever `max_length` is.

    Mensch and Blondel (2018),
    [Differentiable Dynamic Programming](https://arxiv.org/abs/1802.03676).

    Args:
        start: Float scores `[..., N]`, for starting at each position.
        end: The same for ending there. The two broadcast together.
        max_length: The most positions that a span may cover, or None for no limit. Static.
        method: As in `viterbi`.
        temperature: As in `one_hot`.
        where: Broadcasts to the scores. False forbids starting or ending at a position; a span
            may still pass over it.
        hard: If False, return the marginals and the smooth maximum of the scores.
        key: For `"categorical"`.
        forward_mode: As in `one_hot`.

    Returns:
        A `Span`. If every span is forbidden, it holds zeros and a score of `-inf`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> start, end = jnp.array([0.0, 1.0, 0.0, 2.0]), jnp.array([4.0, 0.0, 3.5, 0.0])
        >>> print(rx.span(start, end).inside)  # each argmax alone would give 3 to 0
        [0. 1. 1. 0.]
    """
    start = instances.check_scores("start", start, "N")
    end = instances.check_scores("end", end, "N")
    shape = common_shape(start=start, end=end)
    instances.check_method("span", method)
    options = Options.check(shape, -1, method, temperature, where, hard, key, forward_mode)
    longest = shape[-1] if max_length is None else check_count("max_length", max_length)
    return _span(start, end, options, longest=min(longest, shape[-1]))


def _program(best: Best, scores: tuple[Array, Array], longest: int) -> Array:
    start, end = scores
    # With the positions in rows of `longest`, a span starts earlier in the row of its end, or
    # further along in the row before (van Herk, 1992).
    rows = _in_rows(Totals.of(start), longest)
    count = len(rows.low)
    if count == 1:
        starts = _running(best.at(0), rows)
    else:
        both = _running(best.at(0), rows.map(lambda x: jnp.vstack([x, x[:, ::-1]])))
        further_along = both.map(lambda x: x[count:, ::-1]).shifted(-1)
        starts = best_of(best.at(1), further_along.shifted(axis=0), both.map(lambda x: x[:count]))
    return best_along(best.at(2), starts.map(lambda x: x.ravel()[: len(end)]).plus(end)).value


def _running(best: Best, rows: Totals) -> Totals:
    """The best of each row so far, by blocks, in two short loops."""
    count, width = rows.low.shape
    within = _one_by_one(best.at(0), _in_rows(rows, math.isqrt(width - 1) + 1))
    before = _one_by_one(best.at(1), within.map(lambda x: x[..., -1])).shifted()
    before = before.map(lambda x: jnp.broadcast_to(x[..., None], within.low.shape))
    return best_of(best.at(2), before, within).map(lambda x: x.reshape(count, -1)[:, :width])


def _one_by_one(best: Best, rows: Totals) -> Totals:
    def step(best: Best, so_far: Totals, entry: Totals) -> tuple[Totals, Totals]:
        so_far = best_of(best, so_far, entry)
        return so_far, so_far

    nothing = Totals.of(jnp.full_like(rows.low[..., 0], -jnp.inf))
    _, found = scan(best, step, nothing, rows.map(lambda x: jnp.moveaxis(x, -1, 0)))
    return found.map(lambda x: jnp.moveaxis(x, 0, -1))


def _in_rows(totals: Totals, width: int) -> Totals:
    """Cuts the last axis into rows, and fills the last row with `-inf`."""
    *batch, size = totals.low.shape
    return totals.padded(0, -size % width).map(lambda x: x.reshape(*batch, -1, width))


def _inside(start: Array, end: Array) -> Array:
    """Counted from the side with less mass, so that it is exactly 0 beyond every span."""
    started, yet_to_end = lax.cumsum(start), lax.cumsum(end, reverse=True)
    from_the_left = started - (lax.cumsum(end) - end)
    from_the_right = yet_to_end - (lax.cumsum(start, reverse=True) - start)
    inside = jnp.where(started <= yet_to_end, from_the_left, from_the_right)
    return rules.stand_in(jnp.clip(lax.stop_gradient(inside), 0, 1), inside)


def _span_spec(start: Array, end: Array, *_: Any, **__: Any) -> Span:
    spec = broadcast_spec(start, end)
    return Span._make((spec, spec, spec, PartitionSpec(*tuple(spec)[:-1])))


@compiled(_span_spec, static=("longest",), records=True)
def _span(start: Array, end: Array, options: Options, *, longest: int) -> Span:
    dtype = instances.common_dtype(start, end)

    def one(options: Options, *given: Array) -> Span:
        scores = tuple(instances.widened(x, dtype, options.where) for x in given)
        program = functools.partial(_program, longest=longest)
        invalid = instances.is_invalid(scores, options)
        (start, end), score = choose(program, scores, options, invalid, terms=2)
        return Span(start, end, _inside(start, end), score)

    scores = (jnp.broadcast_to(x, options.axes.shape) for x in (start, end))
    return instances.rounded(instances.each_instance(one, options, *scores), dtype)

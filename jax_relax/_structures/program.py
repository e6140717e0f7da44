"""The same mechanism, for a recurrence that the user writes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jax_relax._core.arguments.checks import is_boxed, unboxed
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._structures import instances
from jax_relax._structures.best import Best
from jax_relax._structures.choose import Structure, choose


def dynamic_program(program: Callable[..., Array]) -> Callable[..., Structure]:
    """Turns a recurrence for the best score into the best structure, with a gradient.

    The gradient of a maximum of sums marks the entries in the best sum, so the recurrence needs no
    backtracking. With each maximum smoothed, that gradient is the marginals.

    The recurrence runs as it is written, so a fill such as -1e9 that every structure uses rounds
    the other scores away. It should reach each structure only once. There is no `where`: forbid an
    entry with `-inf`.

    Mensch and Blondel (2018),
    [Differentiable Dynamic Programming](https://arxiv.org/abs/1802.03676).

    Args:
        program: `program(best, scores, *args)` returns the best total of one instance, as a
            scalar. It adds up entries of `scores`, and calls `best(x, axis=-1)` wherever it would
            call `max`. It marks what is impossible with `-inf`. The soft results count a
            structure once for each way in which the recurrence reaches it.

    Returns:
        `fn(scores, *args, method="softmax", temperature=1.0, hard=True, forward_mode=False)`,
        which gives a `Structure` whose `choice` is shaped as `scores`, a float array or a pytree
        of them. The options are those of `viterbi`, without `"categorical"`. Like `jax.jit`, it
        compiles `program` once for each shape. Arrays and floats among `args` are traced and get
        gradients; Python ints and all else are static. For a batch, use `jax.vmap`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> @rx.dynamic_program
        ... def no_two_neighbours(best, scores):
        ...     def step(totals, score):
        ...         return (totals[1], best(jnp.stack([totals[1], totals[0] + score]))), None
        ...
        ...     return jax.lax.scan(step, (0.0, 0.0), scores)[0][1]
        >>> print(*no_two_neighbours(jnp.array([2.0, 3.0, 2.0, -1.0])))
        [1. 0. 1. 0.] 4.0
    """
    if not callable(program):
        raise TypeError(f"program must be a function of (best, scores, *args), got {program!r}.")

    @compiled(_program_spec, static=("layout", "static"), records=True)
    def run(scores: Any, options: Options, traced: Any, *, layout: Any, static: Any) -> Structure:
        args = layout.unflatten(
            s if t is None else t for t, (_, s) in zip(traced, static, strict=True)
        )
        dtype = instances.common_dtype(*jax.tree.leaves(scores))

        def total(best: Best, scores: Any) -> Array:
            with without_scan3():
                return _check_total(program(best, scores, *args))

        wide = jax.tree.map(lambda x: instances.widened(x, dtype), scores)
        # Under shard_map, the scores must vary over every device that their total does.
        varying = total(Best(), wide)
        wide = jax.tree.map(lambda x: rules.batched_like(x, varying), wide)
        choice, score = choose(total, wide, options)
        choice = jax.tree.map(lambda used, given: used.astype(given.dtype), choice, scores)
        return Structure(choice, score.astype(dtype))

    def solve(
        scores: Any,
        *args: Any,
        method: str | Method = "softmax",
        temperature: Temperature = 1.0,
        hard: bool = True,
        forward_mode: bool = False,
    ) -> Structure:
        instances.check_method("dynamic_program", method, can_sample=False)
        options = Options.per_entry((), method, temperature, None, hard, None, forward_mode)
        check = functools.partial(instances.check_scores, "scores")
        scores = jax.tree.map(check, scores, is_leaf=is_boxed)
        if not jax.tree.leaves(scores):
            raise ValueError(f"scores must hold at least one array, got {scores!r}.")
        leaves, layout = jax.tree.flatten(args, is_leaf=is_boxed)
        traced = [unboxed(x) if _is_traced(x) else None for x in leaves]
        # With its type, since 1 and True are equal as keys of a cache.
        static = tuple((None, None) if _is_traced(x) else (type(x), x) for x in leaves)
        return run(scores, options, traced, layout=layout, static=static)

    return solve


def _is_traced(x: Any) -> bool:
    return isinstance(unboxed(x), Array | np.ndarray | np.generic | float)


def _check_total(total: Any) -> Array:
    if not isinstance(total, Array) or total.shape or not jnp.issubdtype(total.dtype, jnp.floating):
        given = jax.tree.map(lambda x: jax.typeof(x).str_short(), total)
        raise TypeError(
            f"program must return the total of one instance, a float scalar, but returned {given}. "
            "End it with best(...) over what remains, and use jax.vmap for a batch."
        )
    return total


def _program_spec(scores: Any, *_: Any, **__: Any) -> Structure:
    choice = jax.tree.map(lambda x: PartitionSpec(*spec_of(x)), scores)
    return Structure._make((choice, PartitionSpec()))

"""The one mechanism: a structure is the gradient of the total that its program returns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import is_positive
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import nan_where
from jax_relax._core.runtime.jax_internals import without_closure
from jax_relax._core.temperature import Auto
from jax_relax._methods.softmax import Softmax
from jax_relax._selection.options import Options
from jax_relax._structures.best import Best, Drawn, Smooth
from jax_relax._structures.extremes import Extremes
from jax_relax._structures.temperature import as_one_row_each, for_structure

Total = Callable[[Any], Array]
AsRows = Callable[[Any], list[Array]]


class Structure(NamedTuple):
    """A chosen structure and its score.

    A hard choice is one of the best structures at a tie, and has the gradient of the soft choice. A
    hard score has its own true gradient, and a sample's score is that of the sample.

    A forbidden entry gets exactly zero weight and gradient, and an instance with no structure left
    has no gradient. An entry of `+inf` is used, and the rest of the structure is chosen as usual.
    An unmasked NaN makes only its own instance NaN.

    The built-in recurrences run in float32 at least, and neither a long sum nor a fill such as -1e9
    rounds the other scores away: the marginals of a chain of 20,000 steps are within 3e-5 of
    float64. Marginals and their gradients are accurate absolutely, and not each to its own size.
    The score is rounded to the dtype of the inputs, and may overflow it, so cast half precision to
    float32 for a loss that subtracts two scores.

    Attributes:
        choice: In the shape of the scores: 1 at each entry that the structure uses, and 0
            elsewhere. With `hard=False`, the probability that the entry is used.
        score: The sum of the entries that it uses. With `hard=False`, a smooth maximum over
            all structures: under softmax, `temperature * log(sum(exp(score / temperature)))`.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> choice, score = rx.subset(jnp.array([3.0, 0.5, 1.0]), 2)
        >>> print(choice, score)
        [1. 0. 1.] 4.0
    """

    choice: Any
    score: Array


def choose(
    program: Callable[[Best, Any], Array],
    scores: Any,
    options: Options,
    invalid: Any = False,
    as_rows: AsRows = as_one_row_each,
    terms: int | None = None,
) -> Structure:
    """The structure of one instance.

    Args:
        program: Maps `(best, scores)` to the total. It may close over traced values.
        scores: A pytree in one working dtype, with `-inf` at the forbidden entries.
        options: This instance's.
        invalid: Whether the result is to be NaN.
        as_rows: For `"auto"`, maps the scores to matrices whose rows may each have an offset.
        terms: The most scores that a structure adds up, if the program does nothing else.
    """
    dtype, has_infinity = jax.tree.leaves(scores)[0].dtype, any_entry(jnp.isposinf, scores)
    method, temperature = _relaxation(scores, options, as_rows)
    invalid |= ~is_positive(temperature) | ~jnp.asarray(method.is_valid())
    extremes = Extremes.of(scores, temperature, terms)
    unit = jnp.asarray(extremes.unit, dtype)
    # Under shard_map, the gradient for scores that the devices share would be summed over them.
    varying = invalid, None if options.key is None else jax.random.key_data(options.key)
    scores = jax.tree.map(lambda x: rules.batched_like(extremes.tamed(x), varying), scores)

    def total_under(best: Best) -> Total:
        return _as_pytree(functools.partial(program, best), scores)

    # Each result has a rule of its own, so that one that goes unused costs nothing.
    register = functools.partial(rules.register, forward_mode=options.forward_mode)
    soft = total_under(Smooth(method, unit * temperature))
    if options.hard:
        hard = total_under(Best() if options.key is None else Drawn(options.key, unit))
        used = _used(*lax.stop_gradient((hard, scores)))
        if recording.is_on() and options.key is not None:
            log_total = _total(total_under(Smooth(Softmax(), unit)), scores)
            logs = jnp.where(jnp.isfinite(log_total), _sum_of(used, scores) - log_total, 0)
            used, relaxed = recording.record(logs / unit, options.key, used, (soft, scores))
        else:
            relaxed = recording.hard_step((soft, scores))
        choice = register(_with_soft_derivatives, value=_as_it_is)(used, *relaxed)
        score = register(_total)(hard, scores)
        if options.key is not None:
            score = jnp.where(score == -jnp.inf, -jnp.inf, _sum_of(used, scores))
    else:
        choice, score = register(_used)(soft, scores), register(_total)(soft, scores)

    score = extremes.restored(score)
    score += jnp.where(has_infinity & (score > jnp.finfo(dtype).max / 2), jnp.inf, 0)
    return jax.tree.map(lambda x: x * (1 + nan_where(invalid, dtype)), Structure(choice, score))


def any_entry(test: Callable[[Array], Array], scores: Any) -> Array:
    """Whether the test holds anywhere in a pytree."""
    return functools.reduce(jnp.logical_or, (test(x).any() for x in jax.tree.leaves(scores)))


def _total(total: Total, scores: Any) -> Array:
    """With no structure left it is `-inf`, and has no gradient."""
    score = total(scores)
    return jnp.where(score == -jnp.inf, -jnp.inf, score)


def _used(total: Total, scores: Any) -> Any:
    score, used = jax.value_and_grad(functools.partial(_total, total))(scores)
    return jax.tree.map(lambda x: x + nan_where(jnp.isnan(score), x.dtype), used)


def _as_it_is(used: Any, *args: Any) -> Any:
    return jax.tree.map(lambda x: rules.batched_like(x, args), used)


def _with_soft_derivatives(used: Any, soft: Total, scores: Any) -> Any:
    return jax.tree.map(rules.stand_in, _as_it_is(used, soft, scores), _used(soft, scores))


def _sum_of(used: Any, scores: Any) -> Array:
    terms = jax.tree.map(lambda n, x: (n * jnp.where(n == 0, 0, x)).sum(), used, scores)
    return jax.tree.reduce(jnp.add, terms)


def _as_pytree(total: Total, scores: Any) -> Total:
    """A derivative rule sees only its arguments, so what the program closes over becomes one."""
    leaves, tree = jax.tree.flatten(scores)
    flat, _ = without_closure(lambda *leaves: total(jax.tree.unflatten(tree, leaves)), *leaves)
    return jax.tree_util.Partial(lambda flat, scores: flat(*jax.tree.leaves(scores)), flat)


def _relaxation(scores: Any, options: Options, as_rows: AsRows) -> tuple[Any, Array]:
    """The method that smooths each maximum, and its temperature as a scalar."""
    dtype, temperature = jax.tree.leaves(scores)[0].dtype, options.temperature
    if isinstance(temperature, Auto):
        temperature = options.fitted(for_structure, as_rows(scores))
    relaxation = options.method.without_noise(), temperature
    return jax.tree.map(lambda x: jnp.asarray(x).astype(dtype).reshape(()), relaxation)

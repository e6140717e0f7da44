"""Measures the gradient estimators on the caller's own loss."""

import math
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arguments.axes import Axis
from jax_relax._methods.names import METHODS, as_method
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options
from jax_relax._transforms.compare_methods import estimates
from jax_relax._transforms.compare_methods.accuracy import accuracy, is_nonzero, shows_spread
from jax_relax._transforms.compare_methods.problem import Problem
from jax_relax._transforms.compare_methods.report import UNBIASED, UNBIASED_SAMPLES, Comparison, Row
from jax_relax._transforms.compare_methods.truth import true_gradient

_SAMPLING_METHODS = ("gumbel_softmax", "categorical", "reinmax", "gumbel_rao")
_MIN_SAMPLES = 10


def compare_methods(
    loss: Callable[[Array], Array],
    logits: ArrayLike,
    *,
    key: Array,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    methods: Iterable[str | Method] | None = None,
    temperatures: Iterable[float] = (1.0,),
    num_samples: int = 10_000,
) -> Comparison:
    """The bias and noise of each method's gradient, on your own loss.

    The true gradient `g` is that of `E[loss(sample)]` for the logits, where each row of `sample`
    is a one-hot drawn from `softmax(logits)`. For a method's estimates `e` of it:

    | Figure | Is |
    |---|---|
    | `bias` | `norm(E[e] - g) / norm(g)`, less what the noise of the measurement adds to it |
    | `bias_error` | Its standard error. A bias below three of them may be 0. |
    | `std` | `sqrt(sum(var(e))) / norm(g)`, for one estimate |
    | `cosine` | That of the angle between `E[e]` and `g`; 0 for a method that gives no gradient |

    The row `"expectation"` is always there. It is the unbiased score function, with a
    leave-one-out baseline over 4 samples, and has no temperature.

    `g` is exact if the possible outcomes number at most `16 * num_samples`, a limit that is kept
    between 4,096 and 2**20. Otherwise it is estimated from that many samples by the score
    function, and `bias_error` includes its noise. If `g` cannot be told from zero, the figures are
    not divided by its norm, `cosine` is NaN, and the report says so. If the logits are so confident
    that the classes which matter are hardly ever drawn, `std` is NaN wherever noise is drawn.

    Kool, van Hoof and Welling (2019), Buy 4 REINFORCE Samples, Get a Baseline for Free!

    Args:
        loss: A function from one sample, with the shape and dtype of `logits`, to a scalar. It
            runs under `jit` and `vmap`, on at most 256 samples at once.
        logits: Float scores of any shape. Each row is sampled independently.
        key: A PRNG key.
        axis: As in `one_hot`.
        where: As in `one_hot`.
        methods: Names or `Method` objects. By default those that sample: `"gumbel_softmax"`,
            `"categorical"`, `"reinmax"` and `"gumbel_rao"`.
        temperatures: Each method is measured at each of these numbers.
        num_samples: The estimates to draw for each row: at least 10, and rounded up to fill equal
            batches. Memory does not grow with it.

    Returns:
        A report that prints as a table. Its `rows`, least biased first, have the figures above, a
        `temperature`, and a `method`: the name, or the object if it has none. A method whose
        gradient is not finite has NaN figures, and comes last. The report also has
        `true_gradient`, `num_outcomes` (None if `g` is an estimate) and `is_relative`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def loss(sample):
        ...     return (sample @ jnp.array([0.0, 1.0, 3.0]) - 1) ** 2
        >>> key, methods = jax.random.key(0), ["categorical"]
        >>> report = rx.compare_methods(loss, jnp.zeros(3), key=key, methods=methods)
        >>> for row in report.rows:
        ...     print(row.method, row.bias > 3 * row.bias_error)
        expectation False
        categorical True
    """
    problem = Problem.check(loss, logits, axis, where)
    key = checks.check_key(key, "compare_methods")
    count = checks.check_count("num_samples", num_samples)
    if count < _MIN_SAMPLES:
        raise ValueError(
            f"num_samples must be at least {_MIN_SAMPLES} to give a standard error, got {count}."
        )
    methods, temperatures = _check_methods(methods), _check_temperatures(temperatures)
    checked = [
        Options.check(problem.axes.shape, axis, method, 1.0, None, True, key, False).method
        for method in methods
    ]

    # The methods share their noise, so that a row does not depend on which others are asked for.
    truth_key, unbiased_key, method_key = jax.random.split(key, 3)
    # A loss or a gradient that is not finite is reported, and needs no warning on the way.
    with np.errstate(invalid="ignore", over="ignore"):
        truth = true_gradient(problem, truth_key, count)
        relative = is_nonzero(truth)
        found = estimates.by_score_function(problem, unbiased_key, count, UNBIASED_SAMPLES)
        is_seen = shows_spread(found, problem, truth, count)
        figures = accuracy(found, truth, relative=relative, is_spread_seen=is_seen)
        rows = [Row(UNBIASED, None, *figures)]
        for given, method in zip(methods, checked, strict=True):
            for temperature in temperatures:
                found = estimates.by_method(problem, method_key, count, method, temperature)
                is_seen = not method.needs_key or shows_spread(found, problem, truth, count)
                figures = accuracy(found, truth, relative=relative, is_spread_seen=is_seen)
                rows.append(Row(_name_of(given), temperature, *figures))
    rows.sort(key=lambda row: (math.isnan(row.bias), row.bias, row.std))
    gradient = truth.group_means.mean(axis=0).reshape(problem.axes.shape)
    return Comparison(rows, gradient, truth.num_outcomes, relative)


def _check_methods(methods: Iterable[str | Method] | None) -> list[Method]:
    if methods is None:
        methods = _SAMPLING_METHODS
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    return [as_method(method) for method in methods if method != UNBIASED]


def _check_temperatures(temperatures: Iterable[float]) -> list[float]:
    is_single = isinstance(temperatures, str | bytes) or not np.iterable(temperatures)
    given = [temperatures] if is_single else list(temperatures)
    known = checks.concrete("temperatures", given)
    if known is None or known.ndim != 1 or not known.size or not checks.is_positive(known).all():
        raise ValueError(
            f"temperatures must be one or more positive, finite numbers, got {temperatures!r}."
        )
    return known.tolist()


def _name_of(method: Method) -> str | Method:
    """The name that stands for this method with these fields, or else the method."""
    if any(np.ndim(field) for field in jax.tree.leaves(method)):
        return method
    return next((name for name, named in METHODS.items() if method == named), method)

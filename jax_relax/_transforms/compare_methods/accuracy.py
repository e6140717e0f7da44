"""How far a noisy mean lies from a truth that may be noisy too.

Noise adds to the squared norm of a mean. The product of two independent means has no such term,
so every product here is averaged over the pairs of different groups. Its standard error is the
jackknife's, which leaves out one group at a time.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_relax._transforms.compare_methods.estimates import Estimates
from jax_relax._transforms.compare_methods.problem import Problem
from jax_relax._transforms.compare_methods.truth import Truth, positions_of

_STANDARD_ERRORS = 3
# Draws that are expected this often are missed altogether once in 20,000 runs.
_ENOUGH_DRAWS = 10


class Accuracy(NamedTuple):
    """The figures of one row of the report."""

    bias: float
    bias_error: float
    std: float
    cosine: float


def is_nonzero(truth: Truth) -> bool:
    """Whether the true gradient stands out from its own noise and rounding."""
    if truth.num_outcomes is not None:
        return bool(np.linalg.norm(truth.group_means) > truth.rounding)
    square, error = _jackknife(_products(truth.group_means, truth.group_means))
    return square > _STANDARD_ERRORS * error


def shows_spread(estimates: Estimates, problem: Problem, truth: Truth, count: int) -> bool:
    """Whether `count` samples show an estimator's spread. One that is never drawn adds none."""
    rows = np.asarray(problem.probabilities, np.float64).ravel()[positions_of(problem.axes)]
    upsets = count * np.sort(rows)[:, :-1].sum()
    seen = max(np.linalg.norm(truth.group_means) / 2, truth.rounding, estimates.std)
    return not (0 < upsets < min(_ENOUGH_DRAWS, count / 10) or truth.undrawn > seen)


def accuracy(
    estimates: Estimates, truth: Truth, *, relative: bool, is_spread_seen: bool = True
) -> Accuracy:
    """Over the true gradient's norm if `relative`; otherwise absolute, and with no cosine."""
    if not math.isfinite(estimates.std):
        return Accuracy(*[math.nan] * 4)
    means = estimates.group_means
    true = np.broadcast_to(truth.group_means, means.shape)
    squared_unit = _products(true, true) if relative else np.ones(1)
    unit, errors = math.sqrt(squared_unit[0]), means - true
    bias, error = _root(*_jackknife(_products(errors, errors) / squared_unit))
    error = math.hypot(error, truth.rounding / unit, truth.undrawn / unit)
    cosine = _cosine(means, true / unit) if relative else math.nan
    return Accuracy(bias, error, estimates.std / unit if is_spread_seen else math.nan, cosine)


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The mean of `a[i] @ b[j]` for `i != j`: over all the groups, and then without each."""
    groups, pairs = len(a), a @ b.T
    np.fill_diagonal(pairs, 0)
    without_each = pairs.sum() - pairs.sum(axis=0) - pairs.sum(axis=1)
    return np.append(pairs.sum() / groups, without_each / (groups - 2)) / (groups - 1)


def _jackknife(values: np.ndarray) -> tuple[float, float]:
    """A statistic and its standard error, from values that are ordered as in `_products`."""
    without_each = values[1:]
    return float(values[0]), math.sqrt((len(without_each) - 1) * without_each.var())


def _root(square: float, error: float) -> tuple[float, float]:
    """The root of a noisy square, and its error.

    The usual `error / (2 * root)` fails near 0. This tends to it, but is scaled so that three
    errors around the root cover the roots of three errors around the square.
    """
    margin = _STANDARD_ERRORS * error
    upper = max(square, margin)
    root_error = (math.sqrt(upper) - math.sqrt(upper - margin)) / _STANDARD_ERRORS
    return math.sqrt(max(square, 0)), root_error


def _cosine(means: np.ndarray, direction: np.ndarray) -> float:
    # A squared norm below its own standard error is mostly noise, and may be negative.
    norm = math.sqrt(max(_jackknife(_products(means, means))))
    return float(np.clip(_products(means, direction)[0] / norm, -1, 1)) if norm else 0.0

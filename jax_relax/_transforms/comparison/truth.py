"""The gradient of the expected loss: exact where the outcomes are few, and otherwise estimated."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._transforms.comparison import estimates
from jax_relax._transforms.comparison.problem import Problem

_SAMPLES_PER_ESTIMATE = 16
_ALWAYS_ENUMERATED, _NEVER_ENUMERATED = 2**12, 2**20
_ROUNDING_ULPS = 4
# Classes that are expected this often between them are missed altogether once in 20 runs.
_FEW_DRAWS = 3


class Truth(NamedTuple):
    """The true gradient, in float64, and what is known of its error."""

    group_means: np.ndarray  # [groups, entries], or [1, entries] when exact.
    num_outcomes: int | None  # None unless they were enumerated.
    rounding: float = 0.0  # The norm of what the loss's rounding may have added.
    undrawn: float = 0.0  # The norm of the part that is due to classes too rare to be sampled.


def true_gradient(problem: Problem, key: Array, count: int) -> Truth:
    """Enumerates, unless that takes more evaluations of the loss than `count` estimates do."""
    limit = np.clip(count * _SAMPLES_PER_ESTIMATE, _ALWAYS_ENUMERATED, _NEVER_ENUMERATED)
    probabilities = np.asarray(_as_rows(problem, problem.probabilities), np.float64)
    if np.prod(np.count_nonzero(probabilities, axis=1).clip(1), dtype=float) <= limit:
        truth = _enumerated(problem, probabilities, count)
    else:
        found = estimates.by_score_function(problem, key, count, _SAMPLES_PER_ESTIMATE)
        truth = Truth(found.group_means, None)
    if not np.isfinite(truth.group_means).all():
        raise ValueError(
            "loss is not finite for some sample, so its expectation has no gradient. "
            "Mask the classes that it cannot take, with where=."
        )
    return truth


def _enumerated(problem: Problem, probabilities: np.ndarray, count: int) -> Truth:
    """The sum over the outcomes `d` of `P(d) * loss(d) * (d - probabilities)`."""
    # A row with one possible class, or none, is the same in every outcome and has no gradient.
    rows = np.flatnonzero(np.count_nonzero(probabilities, axis=1) > 1)
    supports = [np.flatnonzero(probabilities[row]) for row in rows]
    marginals = [p[p > 0] / p.sum() for p in probabilities[rows]]
    joint = functools.reduce(np.multiply.outer, marginals, np.ones(()))
    losses = _every_loss(problem, rows, supports).reshape(joint.shape)
    centred, magnitudes = joint * (losses - np.sum(joint * losses)), joint * np.abs(losses)

    gradient, scale = np.zeros((2, *probabilities.shape))
    for axis, (row, support, p) in enumerate(zip(rows, supports, marginals, strict=True)):
        others = tuple(a for a in range(joint.ndim) if a != axis)
        by_class, magnitude = centred.sum(others), magnitudes.sum(others)
        gradient[row, support] = by_class - p * by_class.sum()
        scale[row, support] = magnitude * (1 - p) + (magnitude.sum() - magnitude) * p

    rounding = _ROUNDING_ULPS * np.finfo(problem.logits.dtype).eps * np.linalg.norm(scale)
    undrawn = np.linalg.norm(gradient[_is_rare(probabilities, count)])
    positions = _as_rows(problem, jnp.arange(gradient.size).reshape(problem.logits.shape))
    in_order = gradient.ravel()[np.argsort(np.ravel(positions))]
    return Truth(in_order[None], joint.size, float(rounding), float(undrawn))


def _every_loss(problem: Problem, rows: np.ndarray, supports: list[np.ndarray]) -> np.ndarray:
    """The loss at each way to give these rows a class from their supports, the last row fastest."""
    total = math.prod(map(len, supports))
    size, losses = min(total, problem.batch_size), []
    for start in range(0, total, size):
        numbers = np.arange(start, start + size)
        classes = np.empty((size, len(rows)), np.int32)
        for column, support in reversed(list(enumerate(supports))):
            numbers, digit = np.divmod(numbers, len(support))
            classes[:, column] = support[digit]
        losses.append(np.asarray(_losses_at(problem, rows, classes), np.float64))
    return np.concatenate(losses)[:total]


@jax.jit
def _losses_at(problem: Problem, rows: Array, classes: Array) -> Array:
    axes, certain = problem.axes, _as_rows(problem, problem.probabilities)

    def loss(classes: Array) -> Array:
        chosen = jax.nn.one_hot(classes, axes.num_classes, dtype=certain.dtype)
        sample = certain.at[rows].set(chosen).reshape(*axes.batch_shape, axes.num_classes)
        return problem.evaluate(axes.split(jnp.moveaxis(sample, -1, axes.axis)))

    return jax.vmap(loss)(classes)


def _as_rows(problem: Problem, x: Array) -> Array:
    """An array of the logits' shape, as `[rows, classes]`."""
    axes = problem.axes
    return jnp.moveaxis(axes.merge(x), axes.axis, -1).reshape(-1, axes.num_classes)


def _is_rare(probabilities: np.ndarray, count: int) -> np.ndarray:
    """Marks each row's least likely classes, as far as `count` samples may miss them all."""
    order = np.argsort(probabilities, axis=1)
    cumulative = np.take_along_axis(probabilities, order, axis=1).cumsum(axis=1)
    return np.take_along_axis(cumulative * count < _FEW_DRAWS, np.argsort(order, axis=1), axis=1)

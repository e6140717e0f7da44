"""The gradient of the expected loss: exact where the outcomes are few, and otherwise estimated."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._transforms.compare_methods import estimates
from jax_relax._transforms.compare_methods.problem import Problem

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
    probabilities = np.asarray(problem.probabilities, np.float64).ravel()
    rows = positions_of(problem.axes)
    # A fully masked row has no choice to make, and stays zero.
    choices = [row[probabilities[row] > 0] for row in rows if probabilities[row].any()]
    if np.prod([len(positions) for positions in choices], dtype=float) <= limit:
        truth = _enumerated(problem, probabilities, choices, count)
    else:
        found = estimates.by_score_function(problem, key, count, _SAMPLES_PER_ESTIMATE)
        truth = Truth(found.group_means, None)
    if not np.isfinite(truth.group_means).all():
        raise ValueError(
            "loss is not finite for some sample, so its expectation has no gradient. "
            "Mask the classes that it cannot take, with where=."
        )
    return truth


def _enumerated(
    problem: Problem, probabilities: np.ndarray, choices: list[np.ndarray], count: int
) -> Truth:
    """The sum over the outcomes `d` of `P(d) * loss(d) * (d - probabilities)`.

    `choices` has, for each row, the flat positions of the classes that it can take.
    """
    uncertain = [positions for positions in choices if len(positions) > 1]
    marginals = [probabilities[row] / probabilities[row].sum() for row in uncertain]
    joint = functools.reduce(np.multiply.outer, marginals, np.ones(()))
    losses = _every_loss(problem, choices).reshape(joint.shape)
    centred, magnitudes = joint * (losses - np.sum(joint * losses)), joint * np.abs(losses)

    gradient, scale, undrawn = np.zeros((3, probabilities.size))
    for axis, (row, p) in enumerate(zip(uncertain, marginals, strict=True)):
        others = tuple(a for a in range(joint.ndim) if a != axis)
        by_class, magnitude = centred.sum(others), magnitudes.sum(others)
        gradient[row] = by_class - p * by_class.sum()
        scale[row] = magnitude * (1 - p) + (magnitude.sum() - magnitude) * p
        rare = row[np.argsort(p)][np.sort(p).cumsum() * count < _FEW_DRAWS]
        undrawn[rare] = gradient[rare]

    rounding = _ROUNDING_ULPS * np.finfo(problem.logits.dtype).eps * np.linalg.norm(scale)
    return Truth(gradient[None], joint.size, float(rounding), float(np.linalg.norm(undrawn)))


def _every_loss(problem: Problem, choices: list[np.ndarray]) -> np.ndarray:
    """The loss at each way to take one flat position from each array, the last one fastest."""
    total = math.prod(map(len, choices))
    size, losses = min(total, problem.batch_size), []
    for start in range(0, total, size):
        numbers = np.arange(start, start + size)
        chosen = np.empty((size, len(choices)), np.int32)
        for column, positions in reversed(list(enumerate(choices))):
            numbers, digit = np.divmod(numbers, len(positions))
            chosen[:, column] = positions[digit]
        losses.append(np.asarray(_losses_at(problem, chosen), np.float64))
    return np.concatenate(losses)[:total]


@jax.jit
def _losses_at(problem: Problem, chosen: Array) -> Array:
    def loss(positions: Array) -> Array:
        sample = jnp.zeros(problem.logits.size, bool).at[positions].set(True)
        return problem.evaluate(sample.reshape(problem.logits.shape))

    return jax.vmap(loss)(chosen)


def positions_of(axes: ClassAxes) -> np.ndarray:
    """Each logit's flat position, as `[rows, classes]`."""
    positions = np.arange(math.prod(axes.shape)).reshape(axes.shape)
    return np.moveaxis(positions, axes.axes, range(-len(axes.axes), 0)).reshape(
        -1, axes.num_classes
    )

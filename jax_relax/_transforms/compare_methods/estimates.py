"""Draws any number of gradient estimates, in memory that does not grow with that number."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jax_relax._methods.protocol import Method
from jax_relax._transforms.compare_methods.problem import (
    Problem,
    relaxed_gradient,
    score_function_gradient,
)

_NUM_GROUPS = 50


class Estimates(NamedTuple):
    """Independent estimates of a gradient, summarised in float64."""

    group_means: np.ndarray  # [groups, entries], over groups of equal size.
    std: float  # The root of one estimate's total variance.


def by_method(
    problem: Problem, key: Array, count: int, method: Method, temperature: float
) -> Estimates:
    """At least `count` of a method's estimates."""
    draw = functools.partial(_method_batch, problem, method, temperature, key)
    return _summarise(draw, count, problem.batch_size)


def by_score_function(problem: Problem, key: Array, count: int, samples_each: int) -> Estimates:
    """At least `count` leave-one-out estimates."""
    draw = functools.partial(_score_function_batch, problem, samples_each, key)
    return _summarise(draw, count, max(1, problem.batch_size // samples_each))


@functools.partial(jax.jit, static_argnames="size")
def _method_batch(
    problem: Problem, method: Method, temperature: float, key: Array, number: int, size: int
) -> Array:
    keys = jax.random.split(jax.random.fold_in(key, number), size)
    return jax.vmap(lambda key: relaxed_gradient(problem, key, method, temperature))(keys)


@functools.partial(jax.jit, static_argnames=("samples_each", "size"))
def _score_function_batch(
    problem: Problem, samples_each: int, key: Array, number: int, size: int
) -> Array:
    keys = jax.random.split(jax.random.fold_in(key, number), size)
    return jax.vmap(lambda key: score_function_gradient(problem, key, samples_each))(keys)


def _summarise(draw: Callable[[int, int], Array], count: int, max_batch_size: int) -> Estimates:
    """`draw(number, size)` gives a batch of estimates. All have one size, to compile once."""
    groups = min(_NUM_GROUPS, count)
    batches = math.ceil(count / (groups * max_batch_size))
    size = math.ceil(count / (groups * batches))
    # Sums of differences from one estimate do not cancel when the variance is small.
    origin = np.asarray(draw(0, size)[0], np.float64).ravel()
    sums, squares = np.zeros((groups, origin.size)), 0.0
    for number in range(groups * batches):
        differences = np.asarray(draw(number, size), np.float64).reshape(size, origin.size) - origin
        sums[number % groups] += differences.sum(axis=0)
        squares += np.square(differences).sum()
    total = groups * batches * size
    variance = (squares - np.square(sums.sum(axis=0)).sum() / total) / (total - 1)
    return Estimates(origin + sums / (batches * size), float(np.sqrt(np.maximum(variance, 0))))

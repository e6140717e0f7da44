"""Small structured problems, each with a list of all its structures.

Every problem takes its scores as one vector and returns its choice as another, so that one
template tests them all.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import scipy.special

import jax_relax as rx


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """`uses[s]` counts the scores in structure `s`, and `shows[s]` is its choice."""

    name: str
    function: Callable
    uses: np.ndarray
    shows: np.ndarray
    can_sample: bool = True

    def __str__(self):
        return self.name

    def scores(self, seed, rows=6):
        return oracles.normal(seed, rows, self.uses.shape[1])

    def totals(self, scores):
        used = np.where(self.uses > 0, np.float64(scores)[:, None], 0)
        return (used * self.uses).sum(-1)

    def probabilities(self, scores, temperature):
        return scipy.special.softmax(self.totals(scores) / temperature, axis=-1)

    def pullback(self, scores, temperature, cotangent):
        """That of the marginals: a covariance."""
        p, gains = self.probabilities(scores, temperature), np.float64(cotangent) @ self.shows.T
        return (p * (gains - (p * gains).sum(-1, keepdims=True))) @ self.uses / temperature

    def probe(self, scores, temperature=1.0, *, hard, method="softmax"):
        """The choice, the score, and a gradient of each, by one shared compilation."""
        found = _probe(self, np.float32(scores), np.float32(temperature), hard, method)
        return Probe(*jax.device_get(found))

    def cotangent(self, rows=6):
        return oracles.normal(9, rows, self.shows.shape[1])


@dataclasses.dataclass
class Probe:
    choice: np.ndarray
    score: np.ndarray
    d_choice: np.ndarray
    d_score: np.ndarray
    d_temperature: np.ndarray


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _probe(problem, scores, temperature, hard, method):
    def run(scores, temperature):
        return problem.function(scores, temperature=temperature, hard=hard, method=method)

    (choice, score), pullback = jax.vjp(run, scores, temperature)
    cotangents = jnp.stack([problem.cotangent(len(scores)), jnp.zeros_like(choice)])
    weights = jnp.stack([jnp.zeros_like(score), jnp.ones_like(score)])
    d_scores, d_temperature = jax.vmap(pullback)((cotangents, weights))
    return choice, score, *d_scores, d_temperature


def _counts(size, structures):
    return np.float64([np.bincount(np.int64(entries), minlength=size) for entries in structures])


def _flat(found):
    return found.choice.reshape(len(found.choice), -1), found.score


def span(size, max_length=None):
    def function(x, **options):
        *parts, score = rx.span(x[:, :size], x[:, size:], max_length=max_length, **options)
        return jnp.concatenate(parts, axis=-1), score

    pairs = [(i, j) for i in range(size) for j in range(i, size) if j - i < (max_length or size)]
    uses = _counts(2 * size, [(i, size + j) for i, j in pairs])
    inside = _counts(size, [range(i, j + 1) for i, j in pairs])
    return Problem(f"span-{size}-{max_length}", function, uses, np.hstack([uses, inside]))


def chain(steps, states, length=None, shared=False):
    """Each row has its own transitions: one matrix, or one for each step."""
    cut, matrices = steps * states, 1 if shared else steps - 1

    def function(x, **options):
        transitions = x[:, cut:].reshape(len(x), matrices, states, states)
        emissions = x[:, :cut].reshape(len(x), steps, states)
        return _flat(rx.viterbi(emissions, transitions, lengths=length, **options))

    def entries(path):
        moves = enumerate(itertools.pairwise(path))
        return [t * states + y for t, y in enumerate(path)] + [
            cut + (t % matrices * states + i) * states + j for t, (i, j) in moves
        ]

    paths = itertools.product(range(states), repeat=steps if length is None else length)
    uses = _counts(cut + matrices * states**2, map(entries, paths))
    return Problem(f"viterbi-{steps}x{states}-{length}-{shared}", function, uses, uses[:, :cut])


def paths(rows, columns, moves, band=None):
    """Every alignment, as a list of cells."""
    steps = [(0, 1), (1, 1), (1, 0)][: 3 if moves == "dtw" else 2]

    def is_allowed(i, j):
        if i >= rows or j >= columns:
            return False
        if band is None or min(rows, columns) == 1:
            return True
        if rows <= columns:
            return abs(i - j * Fraction(rows - 1, columns - 1)) <= band
        return abs(j - i * Fraction(columns - 1, rows - 1)) <= band

    def onwards(i, j):
        if (i, j) == (rows - 1, columns - 1):
            return [[(i, j)]]
        cells = [(i + down, j + right) for down, right in steps]
        return [[(i, j), *rest] for cell in cells if is_allowed(*cell) for rest in onwards(*cell)]

    return onwards(0, 0) if rows and columns else []


def alignment(shape, moves, lengths=None, band=None):
    def function(x, **options):
        options |= {"moves": moves, "lengths": lengths, "band": band}
        return _flat(rx.align(x.reshape(len(x), *shape), **options))

    found = paths(*(lengths or shape), moves, band)
    uses = _counts(math.prod(shape), [[i * shape[1] + j for i, j in path] for path in found])
    return Problem(f"align-{moves}-{shape[0]}x{shape[1]}-{band}", function, uses, uses)


def subset(size, k):
    uses = _counts(size, itertools.combinations(range(size), k))
    return Problem(f"subset-{size}-{k}", lambda x, **o: _flat(rx.subset(x, k, **o)), uses, uses)


@rx.dynamic_program
def knapsack(best, values, weights, capacity):
    room = jnp.arange(capacity + 1, dtype=weights.dtype)

    def step(totals, item):
        value, weight = item
        taken = jnp.where(room >= weight, totals[room - weight] + value, -jnp.inf)
        return best(jnp.stack([totals, taken]), axis=0), None

    return jax.lax.scan(step, jnp.zeros_like(values, shape=capacity + 1), (values, weights))[0][-1]


def packing(weights, capacity):
    def function(x, **options):
        return _flat(jax.vmap(lambda x: knapsack(x, np.int32(weights), capacity, **options))(x))

    every = np.float64(list(itertools.product((0, 1), repeat=len(weights))))
    uses = every[every @ weights <= capacity]
    return Problem("knapsack", function, uses, uses, can_sample=False)


MAIN = [
    span(7, max_length=3),
    chain(4, 3, shared=True),
    alignment((3, 4), "dtw"),
    subset(6, 3),
    packing([2, 3, 1, 4, 2], 6),
]
VARIANTS = [
    span(5),
    chain(4, 2, length=3),
    alignment((6, 4), "dtw", lengths=(5, 4), band=1),
    alignment((4, 7), "monotonic", lengths=(3, 6)),
]
SMALLEST = [span(1), span(3, 1), chain(1, 2), chain(2, 1), alignment((1, 1), "dtw"), subset(2, 2)]

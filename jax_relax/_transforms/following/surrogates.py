"""Surrogates: the float arrays that travel beside integers and flags, and carry their gradient.

The surrogate of a number is its variation, `x - stop_gradient(x)`: it is zero, and has the number's
derivatives. That of a value with terms is a tuple of `Alternatives`, one for each term.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_relax._core.derivatives import recording, rules
from jax_relax._order.sort import permutation_matrix
from jax_relax._transforms.following.facts import Fact, Term
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.primitives.discrete import Relaxation, Sorted
from jax_relax._transforms.tracing import interpreter
from jax_relax._transforms.tracing.guards import finite_or_zero


class Alternatives(NamedTuple):
    """The outcomes of one choice, as arrays that broadcast to `[*value.shape, classes]`.

    Attributes:
        weights: The variation of the choice's one-hot. An entry that no choice made has none.
        outcomes: The value under each. In a surrogate it is None if the term has a table.
    """

    weights: Any
    outcomes: Any = None


Surrogate = Array | tuple[Alternatives, ...]


class Scope(interpreter.Scope):
    """The arrays and surrogates that are at hand. It converts a surrogate on demand."""

    def __init__(self, facts: dict[Value, Fact], relaxation: Relaxation) -> None:
        super().__init__()
        self.facts, self.relaxation, self.is_recorded = facts, relaxation, recording.is_on()
        self.surrogates: dict[Value, Surrogate] = {}
        self.branch_results: dict[Step, list[list[Array]]] = {}

    def inner(self) -> Self:
        inner = super().inner()
        inner.surrogates, inner.branch_results = dict(self.surrogates), {}
        return inner

    def write(self, values: list[Value], arrays: list[Any], extras: Any = None) -> None:
        super().write(values, arrays)
        pairs = zip(values, extras or (), strict=False)
        self.surrogates.update({value: extra for value, extra in pairs if extra is not None})

    def revive(self, value: Value, surrogate: Surrogate) -> None:
        """Adds the derivatives of a surrogate to those of a float."""
        result = self.arrays[value]
        if isinstance(surrogate, tuple):
            changes = (_expected_change(self.dense(w), each, result) for w, each in surrogate)
            surrogate = functools.reduce(jnp.add, changes)
        self.arrays[value] = varied(result, surrogate, forward_mode=self.relaxation.forward_mode)

    def zeros(self, value: Value) -> Array:
        """Made from the array, so that they lie on a mesh in the same way."""
        return jnp.zeros_like(self.arrays[value], self.relaxation.dtype)

    def variation(self, value: Value) -> Array:
        """The surrogate as that of a number: the variation of the value's expectation."""
        if value not in self.surrogates:
            return self.zeros(value)
        return self.as_variation(self.surrogates[value], self.facts[value], value)

    def as_variation(self, surrogate: Surrogate, fact: Fact, value: Value) -> Array:
        if not isinstance(surrogate, tuple):
            return surrogate
        parts = (
            jnp.sum(self.dense(weights) * outcomes.astype(self.relaxation.dtype), axis=-1)
            for weights, outcomes in _spelt_out(surrogate, fact.terms, value)
        )
        return jnp.broadcast_to(functools.reduce(jnp.add, parts), value.shape)

    def as_float(self, value: Value) -> Array:
        """The value, with the derivatives of its surrogate or, if it is a float, with its own."""
        array = jnp.asarray(self.arrays[value])
        array = array if jnp.iscomplexobj(array) else array.astype(self.relaxation.dtype)
        is_followed = value in self.surrogates and not value.is_inexact
        return array + self.variation(value) if is_followed else array

    def alternatives(self, value: Value, last: int | None = None) -> list[Alternatives]:
        """One for each of `Fact.terms_of`. If `last` is given, a count stays from 0 to there."""
        surrogate, fact = self.surrogates[value], self.facts[value]
        if not isinstance(surrogate, tuple):
            array = lax.stop_gradient(jnp.asarray(self.arrays[value]))
            surrogate = (
                _flipped(surrogate) if fact.is_flag else _neighbours(surrogate, array, last),
            )
        return _spelt_out(surrogate, fact.terms_of(value), value)

    def dense(self, weights: Array | Sorted) -> Array:
        if not isinstance(weights, Sorted):
            return weights
        matrix = permutation_matrix(weights.scores, hard=True, **self.relaxation.options)
        rows = jnp.take_along_axis(rules.variation(matrix), weights.slots[..., None], axis=-2)
        return rows[..., 0, :]

    def by_value(self, alternatives: Alternatives, term: Term, count: int) -> Array:
        """The total weight of the outcomes that equal 0, 1, ... `count - 1`."""
        weights = self.dense(alternatives.weights)
        if term.is_identity:
            return resized(weights, count)
        weights, outcomes = jnp.broadcast_arrays(weights, alternatives.outcomes)

        def add_up(weights: Array, outcomes: Array) -> Array:
            places = jnp.where((outcomes >= 0) & (outcomes < count), outcomes, count)
            return jnp.zeros_like(weights, shape=count).at[places].add(weights, mode="drop")

        signature = "(c),(c)->(n)"
        return jnp.vectorize(add_up, signature=signature)(weights, outcomes.astype(int))


def attach(value: Array, change: Callable[..., Array], *args: Any, forward_mode: bool) -> Array:
    """Exactly `value`, with the derivatives of `change(*args)`, which is zero, added."""
    rule = rules.register_hard(
        lambda value, *_: value,
        lambda value, *args: value + change(*args).astype(value.dtype),
        forward_mode=forward_mode,
    )
    return rule(value, *args)


@functools.partial(jax.jit, static_argnames="forward_mode")
def varied(value: Array, variation: Array, *, forward_mode: bool) -> Array:
    """Exactly `value`, with the derivatives of `variation` added."""
    return attach(value, lambda variation: variation, variation, forward_mode=forward_mode)


def _expected_change(weights: Array, outcomes: Array, actual: Array) -> Array:
    """`sum(weights * outcomes)` over classes. An outcome that is not finite changes nothing."""
    outcomes, actual = lax.stop_gradient((outcomes, actual))
    gaps = outcomes - actual[..., None]
    return jnp.sum(weights.astype(gaps.dtype) * finite_or_zero(gaps), axis=-1)


def resized(x: Array, classes: int) -> Array:
    """Pads the class axis with classes that are never chosen, or cuts it short."""
    extra = classes - x.shape[-1]
    padding = [(0, 0, 0)] * (x.ndim - 1) + [(0, extra, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), padding) if extra else x


def _spelt_out(
    surrogate: tuple[Alternatives, ...], terms: tuple[Term, ...], value: Value
) -> list[Alternatives]:
    def outcomes(term: Term) -> np.ndarray:
        return np.array(term.table, value.aval.dtype, ndmin=len(value.shape) + 1)

    pairs = zip(surrogate, terms, strict=True)
    return [a if term.table is None else a._replace(outcomes=outcomes(term)) for a, term in pairs]


def _flipped(variation: Array) -> Alternatives:
    return Alternatives(jnp.stack([-variation, variation], axis=-1))


def _neighbours(variation: Array, count: Array, last: int | None) -> Alternatives:
    """A central difference, as in `take`. At an end it is one-sided, and beyond one it is zero."""
    centre = count.astype(int)
    below, above = centre - 1, centre + 1
    if last is not None:
        variation = jnp.where((centre >= 0) & (centre <= last), variation, 0)
        below, above = jnp.clip(below, 0, last), jnp.clip(above, 0, last)
    slope = variation / jnp.maximum(above - below, 1).astype(variation.dtype)
    return _flipped(slope)._replace(outcomes=jnp.stack([below, above], -1).astype(count.dtype))


@dataclasses.dataclass(eq=False)
class Use:
    """What a step does with the surrogates of some of its operands.

    Attributes:
        operands: The values that get a gradient through it.
        facts: For the outputs that it gives a surrogate.
        revived: The float outputs that it gives a gradient.
    """

    step: Step
    operands: list[Value]
    facts: dict[Value, Fact]
    revived: list[Value]

    def run(self, scope: Scope) -> dict[Value, Surrogate]:
        """Once the step has run, revives those floats and returns the surrogates for `facts`."""
        found = self.surrogates(scope)
        for value in self.revived:
            scope.revive(value, found[value])
        return {value: found[value] for value in self.facts}

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        """For the outputs of both kinds."""
        raise NotImplementedError

"""Rearranges surrogates as a step does its operands: the weights move along with the entries."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.derivatives import rules
from jax_relax._transforms.following.facts import Fact, Term, are_counts, number, with_terms
from jax_relax._transforms.following.surrogates import Alternatives, Scope, Surrogate, Use, resized
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.primitives.discrete import Sorted


@dataclasses.dataclass(eq=False)
class Move(Use):
    """The terms of each operand become one, whose classes are those of all of them."""

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact], name: Callable[[Hashable], int]) -> "Move":
        """`name` gives equal keys one number, so that equal moves of one choice stay the same."""
        given = {step.inputs[position]: fact for position, fact in operands.items()}
        terms = {value: fact.terms_of(value) for value, fact in given.items()}
        has_terms = any(fact.terms for fact in given.values()) and all(terms.values())
        if not has_terms or are_counts(given.values()):
            is_flag = all(v.is_bool or (v in given and given[v].is_flag) for v in step.moved)
            fact = number(given, is_flag=is_flag)
            return cls(step, list(given), dict.fromkeys(step.outputs, fact), [])
        classes = max(sum(term.classes for term in some) for some in terms.values())
        tables = [some[0].table if len(some) == 1 else None for some in terms.values()]
        longest = max(tables, key=lambda table: len(table or ()))
        is_shared = longest and all(t and t == longest[: len(t)] for t in tables)
        facts = {}
        for position, output in enumerate(step.outputs):
            origin = name((_key(step, terms), position, output.shape))
            term = Term.per_entry(origin, output, classes, longest if is_shared else None)
            if step.has(Trait.MERGE):
                axes = sorted({a for some in terms.values() for t in some for a in t.varying})
                term = dataclasses.replace(term, axes=tuple(zip(axes, axes, strict=True)))
            facts[output] = with_terms(given.values(), [term])
        return cls(step, list(given), facts, [])

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        step, (output, fact) = self.step, next(iter(self.facts.items()))
        if step.has(Trait.LINK):  # The loop or branch has moved it.
            return {output: scope.surrogates[output]}
        if slots := self._moved_slots(scope, fact):
            return {output: (slots,)}
        moved = [surrogate_as(scope, value, fact) for value in step.moved]
        if not fact.terms:
            results = map(rules.variation, self._move(scope, *moved))
            return dict(zip(step.outputs, results, strict=True))

        def per_class(*arrays: Array) -> list[Array]:
            return jax.vmap(lambda *xs: self._move(scope, *xs), -1, -1)(*arrays)

        weights, outcomes = zip(*(surrogate[0] for surrogate in moved), strict=True)
        # A read that is out of range fills in a number of its own.
        moved_weights = map(rules.variation, per_class(*weights))
        nothing = [None] * len(step.outputs)
        moved_outcomes = nothing if fact.terms[0].table else per_class(*outcomes)
        pairs = zip(step.outputs, moved_weights, moved_outcomes, strict=True)
        return {value: (Alternatives(*pair),) for value, *pair in pairs}

    def _move(self, scope: Scope, *entries: Any) -> list[Array]:
        args = scope.read(self.step.inputs)
        args[self.step.rule.moved] = entries
        return self.step.bind(*args)

    def _moved_slots(self, scope: Scope, fact: Fact) -> Alternatives | None:
        """Slicing or reversing a sort's slots still needs no permutation matrix."""
        step, value = self.step, self.operands[0]
        is_alone = step.moved == [value] and len(step.outputs) == 1
        if not is_alone or len(scope.facts[value].terms) != 1 or not fact.terms:
            return None
        ((weights, outcomes),), axes = scope.surrogates[value], step.rule.axes(step, 0)
        if not isinstance(weights, Sorted):
            return None
        shared = weights.scores, weights.order, outcomes
        sizes = jnp.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves(shared)))
        if any(size != 1 and axis not in axes for axis, size in enumerate(sizes)):
            return None
        (slots,) = self._move(scope, jnp.broadcast_to(weights.slots[..., 0], value.shape))
        *rest, outcomes = jax.tree.map(lambda x: relaid(x, axes, slots.ndim, trailing=1), shared)
        return Alternatives(Sorted(*rest, slots[..., None]), outcomes)  # type: ignore[call-arg]


def surrogate_as(scope: Scope, value: Value, fact: Fact, *, is_link: bool = False) -> Any:
    """The surrogate that `value` must have to be moved into an output with this fact."""
    if not fact.terms:
        return scope.variation(value)
    (term,) = fact.terms
    shape = [n if a in term.varying or not is_link else 1 for a, n in enumerate(value.shape)]

    def joined(parts: list[Array], shape: Any) -> Array:
        whole = [jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in parts]
        return resized(jnp.concatenate(whole, axis=-1), term.classes)

    if value in scope.surrogates:
        weights, outcomes = zip(*scope.alternatives(value), strict=True)
        weights = tuple(map(scope.dense, weights))
    else:
        zeros = scope.zeros(value)[(*map(slice, shape), None)]
        weights, outcomes = (zeros,), (jnp.zeros_like(scope.arrays[value])[..., None],)
    table = None if term.table else joined(list(outcomes), value.shape)
    return (Alternatives(joined(list(weights), shape), table),)


def _key(step: Step, terms: dict[Value, tuple[Term, ...]]) -> Hashable:
    if step.is_carry:  # It may lag behind another.
        return step
    moved = step.moved
    operands = (
        tuple(term.key for term in terms.get(value, ())) if value in moved else value
        for value in step.inputs
    )
    what = (step.rule.traits, step.parent) if step.has(Trait.LINK) else jaxprs.signature(step.eqn)
    return what, *operands, *(value.shape for value in moved)

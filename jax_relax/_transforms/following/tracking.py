"""Follows each discrete result to its uses, before anything is computed."""

import collections
import dataclasses
from collections.abc import Callable, Hashable

from jax_relax._transforms.analysis.dataflow import Edge
from jax_relax._transforms.following.facts import Fact, are_counts, leading, number
from jax_relax._transforms.following.surrogates import Use
from jax_relax._transforms.following.uses.moves import Move
from jax_relax._transforms.following.uses.numbers import Arithmetic, Blend, Logic, OneHot, Product
from jax_relax._transforms.following.uses.per_class import Branches, PerClass
from jax_relax._transforms.following.uses.reads import Read, Write
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

# An integer that depends on more choices than this, or a carry that keeps gaining them, mixes too
# many to list their outcomes. From then on it is a number.
_MAX_TERMS = 4

_ON_SURROGATES = Trait.CAST, Trait.EQUALITY

Operands = dict[int, Fact]


class Tracker:
    """The facts of a program, given the steps to `revive` and the edges that are `held`.

    Attributes:
        facts: For each value that depends on a revived step, as far as it can be followed.
        uses: What each step does with surrogates.
        lost: For the steps that cannot follow an operand, those operands.
    """

    def __init__(
        self, program: Program, revive: Callable[[Step], Use | None], held: set[Edge]
    ) -> None:
        self.facts: dict[Value, Fact] = {}
        self.uses: dict[Step, list[Use]] = {}
        self.lost: dict[Step, list[Value]] = {}
        self._program, self._revive, self._held = program, revive, held
        self._names: dict[Hashable, int] = {}
        self._changes: collections.Counter[Step] = collections.Counter()
        self._seen: dict[Step, list[Fact | None]] = {}
        while sum(map(self._update, program.steps)):  # A loop takes several sweeps.
            pass

    def _update(self, step: Step) -> bool:
        given = [self.facts.get(value) for value in step.inputs]
        # Indexing also looks at the columns that its indices were joined from.
        if self._seen.get(step) == given and not step.indices:
            return False
        self._seen[step], before = given, [self.facts.get(value) for value in step.outputs]
        self.lost.pop(step, None)
        operands = _followed(step, self.facts).items()
        uses = self._follow(
            step, {p: f for p, f in operands if (step.inputs[p], *step.outputs) not in self._held}
        )
        self.uses[step] = self._settled(step, uses) if step.is_carry else uses
        for value in step.outputs:
            self.facts.pop(value, None)
            if facts := [use.facts[value] for use in self.uses[step] if value in use.facts]:
                self.facts[value] = _combined(value, facts)
        return before != [self.facts.get(value) for value in step.outputs]

    def _settled(self, carry: Step, uses: list[Use]) -> list[Use]:
        """A carry that keeps changing becomes a number for good, so that every loop settles."""
        (output,), old = carry.outputs, self.facts.get(carry.outputs[0])
        self._changes[carry] += old != (uses[0].facts[output] if uses else None)
        if old is None or self._changes[carry] <= _MAX_TERMS:
            return uses
        given = {value: self.facts[value] for value in carry.inputs if value in self.facts}
        fact = number(given | {output: old}, is_flag=output.is_bool)
        return [Move(carry, list(given), {output: fact}, [])]

    def _follow(self, step: Step, operands: Operands) -> list[Use]:
        if step.has(Trait.STOP_GRADIENT):
            return []
        if operands and step.closed_by:
            return self._give_up(step, operands)
        if source := self._source(step, operands):
            others = {
                p: f for p, f in operands.items() if p and step.inputs[p] not in source.operands
            }
            return [source, *self._give_up(step, others)]
        if not operands:
            return []
        if step.has(Trait.EQUALITY) and not step.inputs[0].is_bool:
            return self._equality(step, operands)
        if step.indices:
            return self._indexing(step, operands)
        return self._transform(step, operands)

    def _source(self, step: Step, operands: Operands) -> Use | None:
        """A discrete step is relaxed unless its result can be had exactly, for each class."""
        rule, facts = step.rule, operands.values()
        if rule.discrete is None or (operands and step.has(*_ON_SURROGATES)):
            return None
        if rule.is_elementwise and not all(fact.is_count for fact in facts):
            return None
        if any(fact.terms for fact in facts) and PerClass.plan(step, operands):
            return None
        source = self._revive(step)
        is_varied = source and any(v.is_inexact or v in self.facts for v in source.operands)
        return source if is_varied else None

    def _equality(self, step: Step, operands: Operands) -> list[Use]:
        if step.has(Trait.INNER) and any(fact.is_count for fact in operands.values()):
            return []

        def logic(value: Value) -> list[Value]:
            return [v for v in self._program.after(value, Trait.LOGIC, Trait.RELAYOUT) if v.is_bool]

        # A one-hot's flags are followed one by one. In an `any`, as in `isin`, the flag that is set
        # would then hide the others.
        is_reduced = any(v.size < step.outputs[0].size for v in closure(step.outputs, logic, 8))
        plans = [PerClass.plan, OneHot.plan] if is_reduced else [OneHot.plan, PerClass.plan]
        use = plans[0](step, operands) or plans[1](step, operands)
        return [use] if use else self._give_up(step, operands)

    def _indexing(self, step: Step, operands: Operands) -> list[Use]:
        rule = step.rule
        where = {p: fact for p, fact in operands.items() if p in _positions(step, rule.indexed)}
        what = {p: fact for p, fact in operands.items() if p not in where}
        has_terms = all(fact.terms for fact in operands.values())
        is_entangled = where and (what or rule.write) and not step.outputs[0].is_inexact
        if is_entangled and has_terms and (exact := PerClass.plan(step, operands)):
            return [exact]
        uses = self._transform(step, what) if what else []
        if all(fact.is_constant for fact in where.values()):
            return uses
        if step.has(Trait.LINK):
            found: Use | None = Branches.plan(step, where[0])
        else:
            found = (Write if rule.write else Read).plan(step, self.facts)
        return [*uses, found] if found else uses + self._give_up(step, where)

    def _transform(self, step: Step, operands: Operands) -> list[Use]:
        rule, facts = step.rule, operands.values()
        moved = _positions(step, rule.moved)
        if moved and all(p in moved or fact.is_constant for p, fact in operands.items()):
            return self._move(step, operands, moved)
        if step.has(Trait.CAST):
            return self._cast(step, operands)
        if step.has(Trait.DOT) and step.outputs[0].is_inexact:
            return [Product(step, [step.inputs[p] for p in operands], {}, step.outputs)]
        if step.has(Trait.SELECT) and step.outputs[0].is_inexact and step.inputs[0].is_bool:
            return [Blend(step, step.inputs[:1], {}, step.outputs)]
        has_count = are_counts(facts)
        if has_count and (rule.discrete or step.has(Trait.INNER)):
            return self._give_up(step, operands)
        use: Use | None
        is_logic = all(value.is_bool for value in step.inputs) or not rule.is_elementwise
        if has_count or (is_logic and not any(fact.terms for fact in facts)):
            use = Logic.plan(step, self.facts) or Arithmetic.plan(step, operands)
            use = use or PerClass.plan(step, operands)
        else:
            use = PerClass.plan(step, operands) or Arithmetic.plan(step, operands)
        return [use] if use else self._give_up(step, operands)

    def _move(self, step: Step, operands: Operands, moved: range) -> list[Use]:
        entries = {p: fact for p, fact in operands.items() if p in moved}
        if all(fact.terms for fact in operands.values()) and not step.has(Trait.RESHARDS):
            use = PerClass.plan(step, operands)
            # Joined with data by a move, an index is still known to be the index itself.
            is_plain = all(term.is_identity for fact in entries.values() for term in fact.terms)
            is_joined = is_plain and len(entries) < len(moved)
            if use and len(use.groups) == 1 and (use.groups[0].term.table or not is_joined):
                return [use]
        return [Move.plan(step, entries, self._name)] if entries else []

    def _cast(self, step: Step, operands: Operands) -> list[Use]:
        (operand,), (output,), fact = step.inputs, step.outputs, operands[0]
        if fact.terms or (output.is_bool and not fact.is_flag):
            kept: Use | None = PerClass.plan(step, operands)
        else:
            kept = Arithmetic(step, [operand], {output: fact}, [])
        uses = [kept] if kept else self._give_up(step, operands)
        is_revived = output.is_inexact and not operand.is_inexact and not fact.is_constant
        return [*uses, Arithmetic(step, [operand], {}, [output])] if is_revived else uses

    def _give_up(self, step: Step, operands: Operands) -> list[Use]:
        lost = [step.inputs[p] for p, fact in operands.items() if not fact.is_constant]
        lost = [value for value in lost if not value.is_inexact]
        if lost and not step.has(Trait.INNER):
            self.lost.setdefault(step, []).extend(lost)
        return []

    def _name(self, key: Hashable) -> int:
        return self._names.setdefault(key, len(self._names))


def _positions(step: Step, part: slice) -> range:
    return range(len(step.inputs))[part]


def _followed(step: Step, facts: dict[Value, Fact]) -> Operands:
    """A float has its gradient, and keeps a surrogate only for a cast back or an equality."""
    operands = {p: facts[value] for p, value in enumerate(step.inputs) if value in facts}
    integers = {p: fact for p, fact in operands.items() if not step.inputs[p].is_inexact}
    if step.has(*_ON_SURROGATES) or integers:
        return integers or operands
    return {p: fact for p, fact in operands.items() if p in _positions(step, step.rule.moved)}


def _combined(value: Value, facts: list[Fact]) -> Fact:
    """The fact of an output to which several uses contribute."""
    terms = [term for fact in facts for term in fact.terms]
    if len({term.key for term in terms}) < len(terms):
        terms = [dataclasses.replace(t, origin=(t.origin, n)) for n, t in enumerate(terms)]
    whole = dataclasses.replace(leading(facts), terms=tuple(terms))
    if all(fact.terms for fact in facts) and len(terms) <= _MAX_TERMS:
        return whole
    if len(facts) == 1 and not terms:
        return whole
    return Fact(whole.source, is_flag=value.is_bool, is_ordinal=whole.is_ordinal)

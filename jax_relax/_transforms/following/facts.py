"""What is known, before anything runs, of how an integer or flag depends on discrete steps."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple, Self

from jax_relax._transforms.graph.axes import AxisMap
from jax_relax._transforms.graph.program import Step, Value


@dataclasses.dataclass(frozen=True)
class Term:
    """One choice that each entry of a value depends on.

    Attributes:
        origin: Names an array of choices.
        axes: Pairs an axis of the value with the axis of that array that runs along it. Along any
            other axis, all entries depend on the same choice.
        classes: How many outcomes the choice has.
        table: The value under each outcome, if that is known and alike for all entries.
    """

    origin: Hashable
    axes: tuple[tuple[int, int], ...]
    classes: int
    table: tuple[float, ...] | None = None

    @classmethod
    def per_entry(
        cls, origin: Hashable, value: Value, classes: int, table: tuple[float, ...] | None = None
    ) -> Self:
        """For a value in which each entry has a choice of its own."""
        axes = tuple((axis, axis) for axis, size in enumerate(value.shape) if size != 1)
        return cls(origin, axes, classes, table)

    @property
    def key(self) -> Hashable:
        """Equal for terms whose entries depend on the very same choices."""
        return self.origin, self.axes, self.classes

    @property
    def varying(self) -> set[int]:
        return {axis for axis, _ in self.axes}

    @property
    def is_identity(self) -> bool:
        return self.table == tuple(range(self.classes))

    @property
    def is_constant(self) -> bool:
        """As for the `i < 0` with which indexing checks an index."""
        return self.table is not None and len(set(self.table)) == 1

    def along(self, axes: AxisMap) -> Self | None:
        """The term of a step's output, or None if the step mixes different choices."""
        if not self.varying <= axes.keys():
            return None
        return dataclasses.replace(self, axes=tuple(sorted((axes[a], b) for a, b in self.axes)))


@dataclasses.dataclass(frozen=True)
class Fact:
    """A value depends on the discrete step `source`, and perhaps on others.

    With `terms`, its surrogate says what it would be under each outcome of each choice, and any
    function of it can be followed. Without, it is a number with a slope, which can be added up.

    Attributes:
        terms: The choices.
        is_flag: Whether it is a number that is 0 or 1.
        is_ordinal: Whether it moves one step at a time, as a count or a rounded float does, so
            that its neighbours are the other values that it could have had.
    """

    source: Step = dataclasses.field(compare=False)
    terms: tuple[Term, ...] = ()
    is_flag: bool = False
    is_ordinal: bool = False

    @property
    def is_constant(self) -> bool:
        return bool(self.terms) and all(term.is_constant for term in self.terms)

    @property
    def is_index(self) -> bool:
        """Whether it is a function of choices among classes."""
        return bool(self.terms) and not self.is_ordinal

    @property
    def is_count(self) -> bool:
        """Whether it is a number without terms that is no mere flag."""
        return not self.terms and not self.is_flag

    def is_binary(self, value: Value) -> bool:
        """Whether the value is 0 or 1, whatever is chosen."""
        tables = [term.table for term in self.terms]
        is_known = bool(tables) and all(t is not None and set(t) <= {0, 1} for t in tables)
        return self.is_flag or value.is_bool or is_known

    def terms_of(self, value: Value) -> tuple[Term, ...]:
        """The terms, with a flag as a choice of two values and a count as one of its neighbours."""
        if self.terms or not (self.is_flag or self.is_ordinal):
            return self.terms
        return (Term.per_entry(value, value, 2, (0, 1) if self.is_flag else None),)


class Group(NamedTuple):
    """A choice that operands share. For each, `members` says which of its own terms that is."""

    term: Term
    members: dict[int, int]


def grouped(members: Iterable[tuple[Term, int, int]]) -> list[Group]:
    """From each term, its operand and its place among that operand's."""
    groups: dict[Hashable, Group] = {}
    for term, operand, n in members:
        groups.setdefault(term.key, Group(term, {})).members[operand] = n
    return list(groups.values())


def leading(facts: Iterable[Fact]) -> Fact:
    """The one that speaks for a result of them all: the first that is not ordinal, if any."""
    return min(facts, key=lambda fact: fact.is_ordinal)


def with_terms(facts: Iterable[Fact], terms: Iterable[Term]) -> Fact:
    """The fact of a value that has these terms, and is computed from operands with these facts."""
    first = leading(facts)
    return Fact(first.source, tuple(terms), is_ordinal=first.is_ordinal)


def are_counts(facts: Collection[Fact]) -> bool:
    """Whether these operands are best followed as numbers: one is a count, and none an index."""
    return any(fact.is_count for fact in facts) and not any(fact.is_index for fact in facts)


def number(facts: dict[Value, Fact], *, is_flag: bool, keeps_steps: bool = True) -> Fact:
    """The fact of a number that is computed from these operands.

    A sum of flags is a count, unless the step has weighted them: then it does not keep steps.
    """
    ordinal = (f.is_ordinal or (keeps_steps and f.is_binary(v)) for v, f in facts.items())
    source = leading(facts.values()).source
    if is_flag:
        return Fact(source, is_flag=True, is_ordinal=all(f.is_ordinal for f in facts.values()))
    return Fact(source, is_ordinal=all(ordinal))

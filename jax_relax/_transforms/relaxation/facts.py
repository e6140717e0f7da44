"""What a value can have to do with an argmax, and what a step can do with such a value."""

import dataclasses
import enum
from typing import ClassVar, NamedTuple

import numpy as np

from jax_relax._transforms.program.graph import Step, Value


@dataclasses.dataclass(frozen=True)
class Fact:
    """The value depends on the argmax or argmin `choice`, and no gradient knows it yet."""

    choice: Step = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Index(Fact):
    """Each entry is a chosen index, or has nothing to do with a choice, as a start token."""

    classes: int


@dataclasses.dataclass(frozen=True)
class Flags(Fact):
    """Entries of the one-hot of a choice, or of its complement.

    They are not `certain` if the range is data, and may turn out to be labels when it is run.
    """

    certain: bool
    classes: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True)
class Mapped(Fact):
    """`table[index]`, since `step`. Indexing computes `i < 0` and `i + n` only to return to `i`."""

    classes: int
    index: Value
    table: np.ndarray = dataclasses.field(compare=False)
    step: Step = dataclasses.field(compare=False)


@dataclasses.dataclass(frozen=True)
class Lost(Fact):
    """The choice could not be followed through `step`. It is an error to reach a float output."""

    step: Step = dataclasses.field(compare=False)


class Role(enum.Enum):
    """What a step does with the shadows of its operands."""

    CHOOSE = enum.auto()  # Makes one.
    KEEP = enum.auto()  # Passes one on.
    MOVE = enum.auto()  # Rearranges them, as it does the operands.
    NEGATE = enum.auto()  # Takes the complement of flags.
    COMPARE = enum.auto()  # Turns an index into flags.
    CAST = enum.auto()  # This and the next three give a float its gradient.
    PRODUCT = enum.auto()
    BLEND = enum.auto()
    READ = enum.auto()

    @property
    def gives_gradient(self) -> bool:
        return self in (Role.CAST, Role.PRODUCT, Role.BLEND, Role.READ)


class Use(NamedTuple):
    """A step's role, the values whose shadows it takes, and the class axis of a comparison."""

    role: Role
    operands: list[Value]
    axis: int = 0

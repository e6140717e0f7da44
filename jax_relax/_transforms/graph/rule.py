"""What the transforms can know of a primitive. `primitives/table.py` has a `Rule` for each."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from jax import Array


@enum.unique
class Trait(enum.IntEnum):
    """The transforms ask a step for these, and never for its name."""

    # It holds other programs.
    CALL, CHECKPOINT, COND, SCAN, WHILE, SHARD_MAP, CUSTOM_VMAP, CUSTOM_RULE = range(8)
    # It joins the values of a loop or branch. The output of a `MERGE` is one of its inputs.
    LINK, MERGE = range(8, 10)
    # It does arithmetic. `ADD` includes subtraction, `EXTREME` is the largest or smallest along an
    # axis, and `CLIP` is that of two arrays.
    ADD, PRODUCT, QUOTIENT, POWER, DOT, SUM, CUMSUM, EXTREME, CLIP = range(10, 19)
    EXP, LOG, SIGMOID, ABS, SQUARE, CAST, SELECT, LOGIC, EQUALITY, INEQUALITY = range(19, 29)
    # It rearranges entries. A `RELAYOUT` keeps each one, in the same order along each axis.
    RELAYOUT, BROADCAST, REVERSAL, CONCATENATION, STACK, SORT, BINS = range(29, 36)
    SIGN, RANGE, NOISE, PLATFORM, CALLBACK, REF_WRITE, STOP_GRADIENT = range(36, 43)

    COMPETITION = enum.auto()  # Only the order of its entries decides which of them count.
    MONOTONE = enum.auto()  # It keeps or reverses the order of an operand, given the others.
    MIXES = enum.auto()  # It makes new features of its operands, as a layer does.
    LINEAR = enum.auto()  # `on_floats` is linear in each operand, so exact for a jump of any size.
    RESHAPE = enum.auto()  # Its entries keep their order when flattened, short of `dimensions`.
    KEEPS_FLAGS = enum.auto()  # Given only 0 and 1, it returns only those.
    FLAT = enum.auto()  # Even its float results have no derivative.
    SINGULAR = enum.auto()  # Its derivative can be infinite where its operands are finite.
    POLE = enum.auto()  # It can be infinite where its divisor, or else its first operand, is 0.
    CUT = enum.auto()  # On complex numbers it jumps, along a branch cut.
    PARTS = enum.auto()  # It takes a complex number apart, or puts one together.
    SEPARATE = enum.auto()  # Each output takes its gradient to its own operand alone.
    RESHARDS = enum.auto()  # It changes how its operand lies on a mesh.
    CHECK = enum.auto()  # No finite operand flips it.
    INNER = enum.auto()  # It is a test inside `%` or `//`, and no step in its own right.
    WRAPS = enum.auto()  # Its derivative is that of a smooth function, yet it jumps, as `%` does.
    NEW_KEY = enum.auto()  # It derives keys from its first operand.
    SAME_KEY = enum.auto()  # It gives the keys of its operand in another form.
    UNKNOWN = enum.auto()  # Nothing can be said of it.


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a primitive does.

    Attributes:
        traits: What kind of step it is.
        axes: Its batch axes, if any are known: see `axes.py`.
        params: The parameters that are read. A step has no others, and the first holds any body.
        moved: The operands whose entries it only rearranges.
        indexed: The operands that say where it reads or writes.
        signs: For a sum, that of each operand. For an extreme or a choice, 1 if the largest wins.
        numpy: The same function in NumPy, given its `params`, if it is elementwise.
        on_floats: The same function of integers or flags that are held as floats.
        write: Maps the old entry and the update to the new entry, if it writes.
        piece: Maps the step and an output's position to the slices of the operand that it holds.
        discrete: Maps the step to a `Discrete`, if it is one.
    """

    traits: frozenset[Trait] = frozenset()
    axes: Callable[[Any, int], dict[int, int]] = lambda step, position: {}
    params: tuple[str, ...] = ()
    moved: slice = dataclasses.field(default_factory=lambda: slice(0))
    indexed: slice = dataclasses.field(default_factory=lambda: slice(0))
    signs: tuple[int, ...] = ()
    numpy: Callable[..., Any] | None = None
    on_floats: Callable[..., Array] | None = None
    write: Callable[[Array, Array], Array] | None = None
    piece: Callable[[Any, int], list[slice]] = lambda step, position: []
    discrete: Callable[[Any], Any] | None = None
    is_elementwise: bool = False

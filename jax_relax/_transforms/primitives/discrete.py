"""A step that passes on influence and no gradient: what to call it, and how to revive it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from jax_relax._core.temperature import Temperature
from jax_relax._methods.protocol import Method
from jax_relax._transforms.graph.program import Value

OPS = ("argmax", "top_k", "sort", "compare", "round", "sample")
# The scope by which `expectation` knows a step that `relax` has revived.
REVIVED = "jax_relax_revived"


@dataclasses.dataclass(frozen=True)
class Relaxation:
    """The options of `relax`, and the dtype in which every relaxation is computed."""

    method: Method
    temperature: Temperature | None
    forward_mode: bool
    dtype: DTypeLike

    @property
    def options(self) -> dict[str, Any]:
        """As keyword arguments of the explicit functions, which keep their default for a None."""
        given = {} if self.temperature is None else {"temperature": self.temperature}
        return {"method": self.method, "forward_mode": self.forward_mode, **given}


class Sorted(NamedTuple):
    """Rows of a permutation matrix, which is not built unless it must be.

    `scores` and their `order` are `[..., N]`. The `slots` `[..., 1]` name the rows.
    """

    scores: Array
    order: Array
    slots: Array


@dataclasses.dataclass(frozen=True)
class Choice:
    """Each entry of the output is the index of one of several classes.

    Attributes:
        operands: The scores or probabilities.
        classes: How many there are to choose from.
        weights: Maps `(relaxation, *operands)` to the one-hot `[*output, classes]`.
        labels: The outputs that hold the choice. Each has None if it is the index itself, or else
            the array that the index picks from, along `axis`.
        axis: The axis of the labels that holds the classes.
        index: Maps the scores to the output, sharing its passes over them with `weights`.
    """

    operands: list[Value]
    classes: int
    weights: Callable[..., Array | Sorted]
    labels: dict[int, Value | None] = dataclasses.field(default_factory=lambda: {0: None})
    axis: int = 0
    index: Callable[[Array], Array] | None = None


@dataclasses.dataclass(frozen=True)
class Threshold:
    """The output is a flag or a count, and has the gradient of `relaxed(relaxation, *operands)`.

    Attributes:
        operands: What it is a step function of.
        relaxed: The explicit function.
        output: The position of that output.
    """

    operands: list[Value]
    relaxed: Callable[..., Array]
    output: int = 0


@dataclasses.dataclass(frozen=True)
class Discrete:
    """A discrete step.

    Attributes:
        operation: Its name in reports.
        fix: What to write in its place.
        is_choice: Whether it picks among classes, or is a sample.
        ops: The entries of `ops` under which `relax` revives it.
        revival: How, or None if it cannot.
        scores: If it picks the extreme entries of an array, that array and the axes.
    """

    operation: str
    fix: str
    is_choice: bool = False
    ops: tuple[str, ...] = ()
    revival: Choice | Threshold | None = None
    scores: tuple[Value, tuple[int, ...]] | None = None

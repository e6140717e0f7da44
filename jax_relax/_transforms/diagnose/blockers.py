"""The operations that stop a gradient, as a report names them."""

import dataclasses
import enum
from typing import Self

from jax_relax._transforms.primitives.table import describe
from jax_relax._transforms.straight_through import STRAIGHT_THROUGH
from jax_relax._transforms.tracing.graph import CUSTOM_RULES, Step
from jax_relax._transforms.tracing.places import Place


class Kind(enum.Enum):
    """How suspicious a blocker is when the gradient has another way round it."""

    CHOICE = enum.auto()  # Always worth a mention.
    THRESHOLD = enum.auto()  # Harmless where it only picks the piece of a piecewise function.
    MEANT = enum.auto()  # Never worth one.
    UNKNOWN = enum.auto()  # May not block at all: it could not be examined.


_STOPPED = "probably meant; if not, remove it, or use rx.straight_through(forward, surrogate)"
_IGNORED = "the surrogate ignores this argument; make it depend on all that needs a gradient"
_RULE = "probably meant; if not, return this gradient from the rule, as with rx.custom_gradient"
_UNKNOWN = "diagnose the function that it is given, or look at the values of jax.grad"


@dataclasses.dataclass(frozen=True)
class Blocker:
    """An operation that passes on an input's influence, but not its gradient."""

    operation: str
    place: Place
    kind: Kind
    fix: str

    @classmethod
    def at(cls, step: Step, *, is_meant: bool = False) -> Self:
        """Describes a step that blocks."""
        place = step.place
        if step.name in CUSTOM_RULES:
            return cls("custom derivative rule", place, Kind.MEANT, _RULE)
        if step.name == "stop_gradient" and STRAIGHT_THROUGH in step.scopes[-1:]:
            return cls("straight_through", place, Kind.MEANT, _IGNORED)
        if step.name == "stop_gradient":
            return cls("stop_gradient", place, Kind.MEANT, _STOPPED)
        discrete = describe(step)
        kind = Kind.CHOICE if discrete.is_choice else Kind.THRESHOLD
        # Our own functions pair each discrete step with a relaxation.
        kind = Kind.MEANT if place.ours or is_meant else kind
        return cls(discrete.operation, place, kind, discrete.fix)

    @classmethod
    def unexamined(cls, step: Step, error: Exception | None = None) -> Self:
        """Describes a step that could not be opened, or a rule that raised `error` when traced."""
        if error is None:
            return cls(describe(step).operation, step.place, Kind.UNKNOWN, _UNKNOWN)
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        fix = f"look at the values of jax.grad; traced alone, the rule raised {summary}"
        return cls("custom derivative rule", step.place, Kind.UNKNOWN, fix)

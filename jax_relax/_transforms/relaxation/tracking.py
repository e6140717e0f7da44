"""Follows each index from its argmax to its uses, before anything is computed."""

import dataclasses

import numpy as np

from jax_relax._transforms.program import graph, jaxprs
from jax_relax._transforms.program.graph import Program, Step, Value
from jax_relax._transforms.relaxation import constants
from jax_relax._transforms.relaxation.facts import Fact, Flags, Index, Lost, Mapped, Role, Use
from jax_relax._transforms.relaxation.reads import Read

Outcome = tuple[Fact | None, Use | None]

# For each primitive that only moves entries about, the operands that hold them.
MOVED = {
    **dict.fromkeys(
        [
            *("reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "tile", "pad"),
            *("slice", "split", "unstack", "concatenate", "stack", "reshard", "pvary"),
            *(graph.MERGE, graph.RESIZE),
        ],
        slice(None),
    ),
    **dict.fromkeys(["select_n", graph.BRANCH], slice(1, None)),
    **dict.fromkeys(["gather", "dynamic_slice"], slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
}

# The interpreter cannot open these.
SEALED = frozenset({"while", "shard_map", "custom_vmap_call"})

# A `where` that writes a constant this large is a mask, whose size must not scale a gradient.
_MASKING = 1e3


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the interpreter must do.

    Attributes:
        facts: For each value that depends on a choice.
        uses: For the steps that lie between a choice and a gradient, and no others.
        shadowed: The values whose shadows those steps take.
    """

    facts: dict[Value, Fact]
    uses: dict[Step, Use]
    shadowed: set[Value]


def make_plan(program: Program) -> Plan:
    """Tracks every choice whose scores could have a gradient."""
    tracker = _Tracker(program)
    program.settle(tracker.update)
    uses: dict[Step, Use] = {}
    shadowed: set[Value] = set()
    count = -1
    while count < len(uses):
        count = len(uses)
        for step in reversed(program.steps):
            use = tracker.uses.get(step)
            if use and (use.role.gives_gradient or not shadowed.isdisjoint(step.outputs)):
                uses[step] = use
                shadowed.update(use.operands)
    return Plan(tracker.facts, uses, shadowed)


class _Tracker:
    def __init__(self, program: Program) -> None:
        floats = (value for value in program.constants if value.is_inexact)
        self.differentiable = program.reached(floats, barriers={"stop_gradient"})
        self.facts: dict[Value, Fact] = {}
        self.uses: dict[Step, Use | None] = {}
        self.withdrawn: set[Step] = set()

    def update(self, step: Step) -> bool:
        fact, use = self._follow(step)
        if use and any(outer.name in SEALED for outer in step.ancestors()):
            fact = Lost(step, step) if use.role is Role.CHOOSE else self._give_up(step)[0]
            use = None
        if step in self.withdrawn and not isinstance(fact, Lost):
            fact = None
        self.uses[step], changed = use, False
        for value in step.outputs:
            # Losses and withdrawals are final, so that every loop settles.
            if fact == (old := self.facts.get(value)) or isinstance(old, Lost):
                continue
            changed = True
            if fact:
                self.facts[value] = fact
            else:
                del self.facts[value]
                self.withdrawn.add(step)
        return changed

    def _follow(self, step: Step) -> Outcome:
        facts = [self.facts[value] for value in step.inputs if value in self.facts]
        if step.name == "stop_gradient":
            return None, None
        if step.name in ("eq", "ne") and facts:
            return self._equality(step)
        if lost := next((fact for fact in facts if isinstance(fact, Lost)), None):
            return lost, None
        if step.name in ("argmax", "argmin") and step.inputs[0].is_inexact:
            return self._choice(step)
        if step.is_unknown and self._hides_choice(step):
            return Lost(step, step), None
        if not facts:
            return None, None
        return (
            self._conversion(step)
            or self._arithmetic(step)
            or self._read(step)
            or self._move(step)
            or self._float_use(step)
            or self._give_up(step)
        )

    def _choice(self, step: Step) -> Outcome:
        (scores,), (axis,) = step.inputs, step.params["axes"]
        if scores not in self.differentiable:
            return None, None
        return Index(step, scores.shape[axis]), Use(Role.CHOOSE, [])

    def _hides_choice(self, step: Step) -> bool:
        has_choice = not jaxprs.names_within(step.eqn).isdisjoint({"argmax", "argmin"})
        return has_choice and not self.differentiable.isdisjoint(step.inputs)

    def _equality(self, step: Step) -> Outcome:
        """A one-hot, if a range runs along an axis that is new to the index; else a metric."""
        index, other = sorted(step.inputs, key=lambda value: value not in self.facts)
        fact = self.facts[index]
        caller = step.parent and step.parent.params.get("name")
        # Part of `%`, or of an integer condition, and so no metric.
        if caller in (jaxprs.REMAINDER, jaxprs.WHERE):
            return self._arithmetic(step) or (None, None)
        if other in self.facts or isinstance(fact, Flags):
            return None, None
        for axis, size in enumerate(step.outputs[0].shape):
            if constants.varies(index, axis) or not constants.varies(other, axis):
                continue
            certain = constants.is_range(other, axis)
            if not isinstance(fact, Index):
                if certain:
                    return self._give_up(step)
                continue
            fits = size == fact.classes or caller == jaxprs.ONE_HOT
            if fits and (certain or constants.known(other) is None):
                return Flags(fact.choice, certain), Use(Role.COMPARE, [index], axis)
        return None, None

    def _conversion(self, step: Step) -> Outcome | None:
        if len(step.inputs) != 1 or not isinstance(self.facts[step.inputs[0]], Index | Flags):
            return None
        (operand,), fact = step.inputs, self.facts[step.inputs[0]]
        if step.name in constants.IDENTITIES and step.name not in MOVED:
            return fact, Use(Role.KEEP, [operand])
        if step.name == "not" and isinstance(fact, Flags) and operand.aval.dtype == bool:
            return fact, Use(Role.NEGATE, [operand])
        if step.name != "convert_element_type":
            return None
        # A float keeps its fact, in case it is cast back or compared with a range of floats.
        if step.outputs[0].is_inexact:
            return fact, Use(Role.KEEP if operand.is_inexact else Role.CAST, [operand])
        return (fact, Use(Role.KEEP, [operand])) if isinstance(fact, Flags) else None

    def _arithmetic(self, step: Step) -> Outcome | None:
        """Runs an elementwise step on every possible index, to see if it is still the index."""
        if any(value.is_inexact for value in step.outputs):
            return None
        mapped = {v: m for v in step.inputs if (m := self._as_mapped(v, step)) is not None}
        if len({fact.index for fact in mapped.values()}) != 1:
            return None
        operands = []
        for value in step.inputs:
            if value.is_inexact and step.name != "convert_element_type":
                return None
            operand = mapped[value].table if value in mapped else constants.known_scalar(value)
            if operand is None:
                return None
            operands.append(operand)
        if (table := constants.apply_elementwise(step, operands)) is None:
            return None
        carrier, fact = next(iter(mapped.items()))
        if table.dtype != bool and np.array_equal(table, np.arange(fact.classes)):
            return Index(fact.choice, fact.classes), Use(Role.KEEP, [carrier])
        blamed = next((m.step for v, m in mapped.items() if self._loss(v, step)), step)
        return dataclasses.replace(fact, table=table, step=blamed), Use(Role.KEEP, [carrier])

    def _as_mapped(self, value: Value, step: Step) -> Mapped | None:
        fact = self.facts.get(value)
        if isinstance(fact, Index):
            return Mapped(fact.choice, fact.classes, value, np.arange(fact.classes), step)
        return fact if isinstance(fact, Mapped) else None

    def _read(self, step: Step) -> Outcome | None:
        read = Read.of(step)
        if read is None or not read.operand.is_inexact:
            return None
        starts = {dim: start for dim, start in read.starts.items() if self._loss(start, step)}
        for dim, start in starts.items():
            fact = self.facts[start]
            fits = isinstance(fact, Index) and fact.classes <= read.operand.shape[dim]
            if not fits or read.sizes[dim] != 1:
                return None
        return (None, Use(Role.READ, list(starts.values()))) if starts else None

    def _move(self, step: Step) -> Outcome | None:
        positions = range(len(step.inputs))[MOVED.get(step.name, slice(0))]
        moved = {}
        for position, value in enumerate(step.inputs):
            fact = self.facts.get(value)
            if position in positions and isinstance(fact, Index | Flags):
                moved[value] = fact
            elif self._loss(value, step):
                return None
        if len(set(map(type, moved.values()))) != 1:
            return None
        widest = max(moved.values(), key=lambda f: f.certain if isinstance(f, Flags) else f.classes)
        return widest, Use(Role.MOVE, list(moved))

    def _float_use(self, step: Step) -> Outcome | None:
        """The steps that take integers or flags to floats without a cast."""
        discrete = [v for v in step.inputs if v in self.facts and not v.is_inexact]
        if not discrete or not any(value.is_inexact for value in step.outputs):
            return None
        facts = [self.facts[value] for value in discrete]
        if step.name == "dot_general" and all(isinstance(f, Index | Flags) for f in facts):
            return None, Use(Role.PRODUCT, discrete)
        if step.name == "select_n" and isinstance(facts[0], Flags) and len(step.inputs) == 3:
            fills = map(constants.known_scalar, step.inputs[1:])
            if all(fill is None or abs(fill.item()) < _MASKING for fill in fills):
                return None, Use(Role.BLEND, discrete)
        return None

    def _give_up(self, step: Step) -> Outcome:
        return next(filter(None, (self._loss(value, step) for value in step.inputs)), None), None

    def _loss(self, value: Value, step: Step) -> Lost | None:
        """The gradient that is lost if `step` takes `value` as plain data."""
        match self.facts.get(value):
            case Lost() as lost:
                return lost
            case Mapped(choice=choice, table=table, step=first) if np.any(table != table[0]):
                return Lost(choice, first)
            case Index(choice=choice) | Flags(choice=choice, certain=True) if not value.is_inexact:
                return Lost(choice, step)
        return None

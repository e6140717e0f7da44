"""Follows what changes when a threshold flips, to see whether the change dies out.

It does in `where(x > 0, x, 0)`, whose branches meet, and in a table that is interpolated.
"""

import enum
import functools
import heapq
from collections.abc import Callable, Iterable

from jax_relax._transforms.analysis.boundary import Sides, compare_sides
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import varies
from jax_relax._transforms.graph.program import Program, Step, Value
from jax_relax._transforms.graph.rule import Trait

# A change that outlasts this many steps counts as a jump.
_MAX_STEPS, _MAX_EVALUATIONS = 400, 8
# The other piece of a function is looked for within this many steps.
_NEAR = 32


class Continuity(enum.Enum):
    """What is known of a threshold's uses."""

    SHOWN = enum.auto()  # The two sides were evaluated, and agree.
    LIKELY = enum.auto()  # Nothing settles it, but each use looks like a piecewise function's.
    NONE = enum.auto()


class _Role(enum.Enum):
    """What a value is to the threshold."""

    FLAG = enum.auto()  # Its result, or logic on that.
    CHANGED = enum.auto()  # Anything else that flips with it, such as the start of a bin.
    OFFSET = enum.auto()  # The operand less such a start, as in `x - floor(x)`.
    PIECE = enum.auto()  # An offset times something that flips, as in an interpolation.


_FLIPPING = {_Role.FLAG, _Role.CHANGED}
_Matters = Callable[[Value, Value], bool]
_Compare = Callable[[Value], Sides]


def continuity_of(
    program: Program, step: Step, varied: set[Value], outputs: set[Value], matters: _Matters
) -> Continuity:
    """`matters` says whether an edge is on a way to the `outputs`."""
    walk = _Walk(program, step, varied)

    def when_flipped(thresholds: list[Step]) -> Continuity:
        run = functools.partial(walk.run, thresholds, outputs, matters)
        # Most thresholds jump even if all their branches meet, and then none need be evaluated.
        if run(lambda _: Sides.EQUAL) is Continuity.NONE:
            return Continuity.NONE
        budget = iter(range(_MAX_EVALUATIONS) if step.inputs[0].is_inexact else ())
        return run(
            lambda f: Sides.UNKNOWN if next(budget, None) is None else compare_sides(thresholds, f)
        )

    found = when_flipped([step])
    if found is Continuity.NONE and step.has(Trait.INEQUALITY, Trait.FLAT):
        # Each piece may have a test of its own, as in `(d < 1) * f(d) + (d >= 1) * g(d)`, and an
        # interpolation may take both `floor(x)` and `ceil(x)`.
        near = program.steps[max(step.number - _NEAR, 0) : step.number + _NEAR]
        twins = [s for s in near if s.rule.traits == step.rule.traits and _same_operands(s, step)]
        together = when_flipped(twins) if len(twins) > 1 else found
        return together if together is Continuity.SHOWN or not walk.has_sides else found
    return found


def is_result_of(flags: Value, test: Step) -> bool:
    """Whether they come from this test, or from the same one spelt out again."""
    other = laid_out_from(flags)[0].source
    return bool(other and other.rule is test.rule and _same_operands(other, test))


def _same_operands(first: Step, second: Step) -> bool:
    pairs = zip(first.inputs, second.inputs, strict=False)
    return all(laid_out_from(a)[0].equals(laid_out_from(b)[0]) for a, b in pairs)


class _Walk:
    """Visits the steps after a threshold in order, for as long as something flips with it."""

    def __init__(self, program: Program, threshold: Step, varied: set[Value]) -> None:
        self.program, self.threshold, self.result = program, threshold, threshold.outputs[0]
        earlier = nearby(threshold.inputs, lambda step: not step.has(Trait.LINK, Trait.FLAT))
        self.origins = [value for value in earlier if value in varied and not value.is_bool]
        # A rounding or a search flips at many points, and has no two sides to compare.
        self.has_sides = self.result.is_bool or threshold.has(Trait.SIGN)
        self.feeding = functools.cache(self._feeding)

    def run(
        self, thresholds: list[Step], outputs: set[Value], matters: _Matters, compare: _Compare
    ) -> Continuity:
        latest, queue, flipping = [s.outputs[0] for s in thresholds], list[int](), set[int]()
        self.found = Continuity.SHOWN
        self.roles = dict.fromkeys(latest, _Role.FLAG if self.has_sides else _Role.CHANGED)
        for _ in range(_MAX_STEPS):
            for value in latest:
                users = self.program.users[value]
                users = [u for u in users if any(matters(value, output) for output in u.outputs)]
                if self.roles[value] in _FLIPPING:
                    if value in outputs or any(user.is_carry for user in users):
                        return Continuity.NONE
                    flipping.update(user.number for user in users)
                for number in {user.number for user in users if not user.is_carry} - set(queue):
                    heapq.heappush(queue, number)
            if not flipping:
                return self.found
            step = self.program.steps[heapq.heappop(queue)]
            flipping.discard(step.number)
            role = None if step.has(Trait.STOP_GRADIENT) else self._role(step, compare)
            if role in _FLIPPING and step.has(Trait.MIXES):
                break
            latest = step.outputs if role else []
            self.roles |= {value: role for value in latest if role}
        return Continuity.NONE

    def _role(self, step: Step, compare: _Compare) -> _Role | None:
        """That of the step's outputs, or None if the change ends here."""
        roles = [self.roles[value] for value in step.inputs if value in self.roles]
        flips = [role for role in roles if role in _FLIPPING]
        is_product = step.has(Trait.PRODUCT, Trait.QUOTIENT, Trait.DOT)
        if _Role.PIECE in roles or (flips and _Role.OFFSET in roles and is_product):
            return _Role.PIECE
        if not flips:
            return _Role.OFFSET
        is_offset = step.rule.signs == (1, -1) and any(map(self._is_operand, step.inputs))
        sides = Sides.UNKNOWN if is_offset else Sides.DIFFERENT
        # A term that is merely added is no use of the result, and so cannot cancel it.
        may_cancel = len(flips) > 1 or is_offset or not step.has(Trait.ADD, Trait.CAST, Trait.LOGIC)
        is_entrywise = step.rule.is_elementwise or step.has(Trait.SELECT)
        if self.has_sides and may_cancel and is_entrywise and self._is_fed(step, self.origins):
            sides = compare(step.outputs[0]) if step.outputs[0].is_inexact else Sides.UNKNOWN
            sides = Sides.UNKNOWN if self._is_one_of_many(step) else sides
        if sides is Sides.EQUAL:
            return _Role.OFFSET if is_offset else None
        # Nothing settles it. It passes if the operand feeds a branch that the flag selects.
        selects = step.has(Trait.SELECT, Trait.PRODUCT, Trait.QUOTIENT) and (
            _Role.FLAG in flips or is_result_of(step.inputs[0], self.threshold)
        )
        if sides is Sides.NOT_FINITE or (sides is Sides.UNKNOWN and (selects or is_offset)):
            self.found = Continuity.LIKELY
            return _Role.OFFSET if is_offset else None
        # `jnp.select` and `jnp.piecewise` find the first or last flag that is set.
        logic = Trait.LOGIC, Trait.CAST, Trait.ADD, Trait.CLIP, Trait.CUMSUM, Trait.COMPETITION
        is_kept = step.has(*logic) or (step.moved and not step.indices)
        is_flag = flips == [_Role.FLAG] * len(flips) and is_kept and not step.has(Trait.SELECT)
        return _Role.FLAG if is_flag else _Role.CHANGED

    def _is_one_of_many(self, step: Step) -> bool:
        """Whether one number meets many knots, and the pieces are then added up, as in a spline."""
        users, shape = self.program.users[step.outputs[0]], self.result.shape
        if step.outputs[0].shape != shape or not all(user.has(Trait.SUM) for user in users):
            return False
        axes = [axis for user in users for axis in user.params["axes"] if shape[axis] > 1]
        shared = (x for x in self.threshold.inputs if not all(varies(x, axis) for axis in axes))
        return self._is_fed(step, {laid_out_from(x)[0] for x in shared} & set(self.origins))

    def _is_operand(self, value: Value) -> bool:
        """Whether the threshold's operand is an elementwise function of it, up to clipping."""
        kept = nearby([value], lambda step: step.has(Trait.RELAYOUT, Trait.CLIP))
        parts = nearby(
            self.threshold.inputs, lambda s: s.rule.is_elementwise or s.has(Trait.RELAYOUT)
        )
        parts = [part for part in parts if part in self.origins]
        return value not in self.roles and any(a.equals(b) for a in kept for b in parts)

    def _is_fed(self, step: Step, origins: Iterable[Value]) -> bool:
        return any(a.equals(b) for a in origins for b in self.feeding(step))

    def _feeding(self, step: Step) -> list[Value]:
        """What reaches the step other than through a flag, a slice or a loop."""

        def passes(earlier: Step) -> bool:
            is_cut = earlier.moved and not earlier.has(Trait.RELAYOUT, Trait.SELECT)
            is_one_hot = (
                earlier.has(Trait.EQUALITY) and earlier.outputs[0].size > earlier.inputs[0].size
            )
            is_flag = earlier.outputs[0].is_bool and not is_one_hot
            return not (is_cut or is_flag or earlier is self.threshold)

        return nearby(step.inputs, passes)

"""Finds the comparisons that only keep a continuous function's value or slope finite."""

import functools
from collections.abc import Callable

import numpy as np

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.continuity import is_result_of
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.expectation.terms import is_linear
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import apply_elementwise, known_scalar, limits
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_MAX_DEPTH, _MAX_VALUES = 12, 32
_ENDS_ZERO = Trait.STOP_GRADIENT, Trait.EXP, Trait.SIGMOID


class Harmless:
    """Those of one program."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.users = analysis, analysis.program.users

    def holds(self, step: Step) -> bool:
        """Whether the loss cannot jump with this discrete step."""
        if step.has(Trait.EQUALITY) and not self.analysis.describe(step).scores:
            return self._is_accident(step)
        tests = self._is_beyond_range, self._is_safe_clip, self._guards_a_domain
        return step.has(Trait.INEQUALITY) and any(test(step) for test in tests)

    def _is_accident(self, test: Step) -> bool:
        """Two floats are equal only by accident, unless something has clipped or selected one.

        Even then `p * where(p != 0, x, 0)` does not jump.
        """
        (x, other), constant = test.inputs, known_scalar(test.inputs[1])

        def is_times_x(step: Step) -> bool:
            return constant == 0 and step.has(Trait.PRODUCT, Trait.DOT) and x in step.inputs

        def is_guard(step: Step) -> bool:
            return constant is not None and any(self.analysis.trains[v] for v in step.inputs)

        if x.equals(other) or self._ends_at(test, is_times_x, Trait.SELECT, Trait.CAST):
            return True
        if not self._ends_at(test, is_guard, Trait.LOGIC, Trait.RELAYOUT):
            return not any(map(self._flattening, self.analysis.unstopped.upstream(test.inputs)))
        # A guard such as `where(norm == 0, 1, norm)` follows many a network. From behind a layer,
        # only a 0 to which nothing is added can set it off.
        near = nearby([x], lambda step: not step.has(Trait.STOP_GRADIENT))
        return not any(map(self._flattening, near)) and x not in self._zeros

    def _flattening(self, value: Value) -> Step | None:
        """Its step, if that can hold it at one number over a range that the inputs move."""
        step, varied = value.defined.source, self.analysis.varied
        if not step or value not in varied or step.place.sampler or step.place.is_special:
            return None
        if step.has(Trait.SELECT, Trait.CAST):  # The mask of a dropout does not move.
            is_fixed = value.source is step and step.inputs[0] not in varied
            test = step.inputs[0].made_by(Trait.EQUALITY)
            is_for_nan = test and len(set(test.inputs)) == 1  # As at the end of `softplus`.
            return None if is_fixed or is_for_nan or step.inputs[0].is_inexact else step
        is_folded = step.has(Trait.ABS) and any(
            step.inputs[0] in s.inputs for s in self.users[value]
        )
        return step if step.has(Trait.CLIP, Trait.EXTREME) or is_folded else None

    @functools.cached_property
    def _zeros(self) -> set[Value]:
        """The values that such a step can hold at 0."""
        zeros: set[Value] = set()

        def sweep(steps: list[Step]) -> None:
            for step in (s for s in steps if not s.has(*_ENDS_ZERO)):
                survives = (all if step.has(Trait.ADD) else any)(v in zeros for v in step.inputs)
                if survives and step.has(Trait.CUSTOM_RULE):
                    sweep(step.body().steps)
                for value in step.outputs:
                    s = self._flattening(value)
                    starts = s and (s.has(Trait.CAST) or 0 in [*map(known_scalar, s.inputs)])
                    if starts or (survives and (value.defined is value or value.defined in zeros)):
                        zeros.add(value)

        sweep(self.analysis.program.steps * 2)  # Once more, for what a loop carries round.
        return zeros

    def _is_beyond_range(self, test: Step) -> bool:
        """`softmax(x) >= 0` never flips, and `norm(x) > 0` is a test of equality."""
        if (bound := known_scalar(test.inputs[1])) is None:
            return False
        low, high = limits(test.inputs[0])
        flips = apply_elementwise(test, [low, bound]) != apply_elementwise(test, [high, bound])
        return not flips or (bound in (low, high) and self._is_accident(test))

    def _guards_a_domain(self, test: Step) -> bool:
        """As in `where(x < 0, -inf, log_density)`: if it ever flips, the loss has no mean."""

        def is_guard(step: Step) -> bool:
            cases = map(known_scalar, step.moved if step.has(Trait.SELECT) else [])
            if all(x is None or np.isfinite(x) for x in cases):
                return False
            # Nothing may make it finite again, as a softmax does after a mask.
            spoilt = self.analysis.influence.downstream(step.outputs)
            later = (s for v in spoilt for s in self.users[v] if self.analysis.group_of(s.outputs))
            return all(s.has(Trait.PRODUCT, Trait.DOT) or is_linear(s, spoilt) for s in later)

        # What follows a rule's function or a stopped array is out of sight.
        return not any(v.shape for v in self.analysis.groups[0]) and self._ends_at(test, is_guard)

    def _is_safe_clip(self, test: Step) -> bool:
        """`where(f(x) <= m, m, f(where(f(x) <= m, 1, x)))`, in `optax.safe_norm`, is a maximum."""

        def selects_by_test(step: Step) -> bool:
            is_where = step.has(Trait.SELECT) and len(step.moved) == 2
            return is_where and is_result_of(step.inputs[0], test)

        def agree(a: Value, b: Value, side: int, depth: int = _MAX_DEPTH) -> bool:
            """Whether they are equal on one side of the test."""
            a, b = laid_out_from(a)[0], laid_out_from(b)[0]
            if a.equals(b) or not (a.source and b.source and depth):
                return a.equals(b)
            if selects_by_test(a.source):
                return agree(a.source.moved[side], b, side, depth - 1)
            pairs = zip(a.source.inputs, b.source.inputs, strict=False)
            is_alike = jaxprs.signature(a.source.eqn) == jaxprs.signature(b.source.eqn)
            return is_alike and all(agree(x, y, side, depth - 1) for x, y in pairs)

        def is_clip(step: Step) -> bool:
            orders = (test.inputs, test.inputs[::-1]) if selects_by_test(step) else ()
            return any(agree(step.moved[0], a, 0) and agree(step.moved[1], b, 1) for a, b in orders)

        return self._ends_at(test, is_clip)

    def _ends_at(self, test: Step, is_end: Callable[[Step], bool], *via: Trait) -> bool:
        """Whether all that changes with the test soon comes to such a step, only `via` these."""

        def later(value: Value) -> list[Value]:
            return [v for user in self.users[value] if not is_end(user) for v in user.outputs]

        changed = closure(test.outputs, later, limit=_MAX_VALUES)
        is_soon = len(changed) < _MAX_VALUES and set(changed).isdisjoint(self.analysis.groups[0])
        return is_soon and (not via or all(value.made_by(*via) for value in changed[1:]))

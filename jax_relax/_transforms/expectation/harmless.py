"""Finds the comparisons that only keep a continuous function's value or slope finite."""

from collections.abc import Callable

import numpy as np

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import apply_elementwise, known_scalar, limits
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_MAX_DEPTH, _MAX_VALUES = 12, 32
_FLATTENING = Trait.CLIP, Trait.SELECT, Trait.EXTREME


def is_harmless(analysis: Analysis, step: Step) -> bool:
    """Whether the loss cannot jump with this discrete step."""
    if step.has(Trait.EQUALITY) and not analysis.describe(step).scores:
        return _is_accident(analysis, step)
    return step.has(Trait.INEQUALITY) and (
        _is_beyond_range(analysis, step)
        or _is_safe_clip(analysis, step)
        or _guards_a_domain(analysis, step)
    )


def _is_accident(analysis: Analysis, equality: Step) -> bool:
    """Two floats are equal only by accident, unless something has clipped or selected one.

    Even then `p * where(p != 0, x, 0)` does not jump.
    """
    (x, other), users = equality.inputs, analysis.program.users
    earlier = nearby([x, other], lambda step: not step.has(Trait.STOP_GRADIENT))
    flattening = filter(None, (value.defined.made_by(*_FLATTENING) for value in earlier))
    if all(step.place.sampler or step.place.is_special for step in flattening):
        return True

    def later(value: Value) -> list[Value]:
        steps = (u for u in users[value] if not (u.has(Trait.PRODUCT, Trait.DOT) and x in u.inputs))
        return [output for step in steps for output in step.outputs]

    changed = closure(equality.outputs, later, limit=8)
    is_local = all(v.made_by(Trait.SELECT, Trait.CAST) and users[v] for v in changed[1:])
    return x.equals(other) or (known_scalar(other) == 0 and is_local and len(changed) < 8)


def _is_beyond_range(analysis: Analysis, test: Step) -> bool:
    """`softmax(x) >= 0` never flips, and `norm(x) > 0` is a test of equality."""
    if (bound := known_scalar(test.inputs[1])) is None:
        return False
    low, high = limits(test.inputs[0])
    flips = apply_elementwise(test, [low, bound]) != apply_elementwise(test, [high, bound])
    return not flips or (bound in (low, high) and _is_accident(analysis, test))


def _guards_a_domain(analysis: Analysis, test: Step) -> bool:
    """As in `where(x < 0, -inf, log_density)`: if it ever flips, the loss has no finite mean."""
    program = analysis.program
    flags = closure(test.outputs, lambda value: (v for v in program.after(value) if v.is_bool))
    selects = (step for value in flags for step in program.users[value] if step.has(Trait.SELECT))
    guards = {
        step
        for step in selects
        if any(x is not None and not np.isfinite(x) for x in map(known_scalar, step.moved))
    }
    # Nothing may make it finite again, as a softmax does after a mask. What follows a rule's
    # function or a stopped array is out of sight.
    is_loss = not any(value.shape for value in analysis.groups[0])
    if not (guards and is_loss and _ends_at(analysis, test, guards.__contains__)):
        return False
    spoilt = analysis.influence.downstream(step.outputs[0] for step in guards)

    def keeps_infinity(step: Step) -> bool:
        if step.has(Trait.QUOTIENT):
            return step.inputs[1] not in spoilt
        linear = Trait.ADD, Trait.PRODUCT, Trait.DOT, Trait.SUM, Trait.CUMSUM
        return bool(step.moved) or step.has(*linear)

    users = (step for value in spoilt for step in program.users[value])
    return all(keeps_infinity(step) for step in users if analysis.group_of(step.outputs))


def _is_safe_clip(analysis: Analysis, test: Step) -> bool:
    """`where(f(x) <= m, m, f(where(f(x) <= m, 1, x)))`, as in `optax.safe_norm`, is a maximum."""

    def selects_by_test(step: Step) -> bool:
        other = laid_out_from(step.inputs[0])[0].source if step.has(Trait.SELECT) else None
        if other is None or other.rule is not test.rule or len(step.moved) != 2:
            return False
        pairs = zip(other.inputs, test.inputs, strict=True)
        return all(laid_out_from(a)[0].equals(laid_out_from(b)[0]) for a, b in pairs)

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
        return selects_by_test(step) and any(
            agree(step.moved[0], a, 0) and agree(step.moved[1], b, 1)
            for a, b in (test.inputs, test.inputs[::-1])
        )

    return _ends_at(analysis, test, is_clip)


def _ends_at(analysis: Analysis, test: Step, is_end: Callable[[Step], bool]) -> bool:
    """Whether all that changes with the test soon comes to such a step, short of the loss."""

    def later(value: Value) -> list[Value]:
        users = analysis.program.users[value]
        return [output for user in users if not is_end(user) for output in user.outputs]

    changed = closure(test.outputs, later, limit=_MAX_VALUES)
    return len(changed) < _MAX_VALUES and set(changed).isdisjoint(analysis.groups[0])

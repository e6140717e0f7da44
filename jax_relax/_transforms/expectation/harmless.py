"""Finds the comparisons that only keep a continuous function's value or slope finite."""

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import known_scalar
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait

_MAX_DEPTH, _MAX_VALUES = 12, 32


def is_harmless(analysis: Analysis, step: Step) -> bool:
    """Whether the loss cannot jump with this discrete step."""
    if step.has(Trait.EQUALITY) and not analysis.describe(step).scores:
        return _is_accident(analysis, step)
    return step.has(Trait.INEQUALITY) and _is_safe_clip(analysis, step)


def _is_accident(analysis: Analysis, equality: Step) -> bool:
    """Two floats are equal only by accident, unless something has clipped or selected one.

    Even then `p * where(p != 0, x, 0)` does not jump.
    """
    (x, other), users = equality.inputs, analysis.program.users
    earlier = nearby([x, other], lambda step: not step.has(Trait.LINK, Trait.STOP_GRADIENT))
    if not any(v.defined.made_by(Trait.CLIP, Trait.SELECT, Trait.EXTREME) for v in earlier):
        return True

    def later(value: Value) -> list[Value]:
        steps = (u for u in users[value] if not (u.has(Trait.PRODUCT, Trait.DOT) and x in u.inputs))
        return [output for step in steps for output in step.outputs]

    changed = closure(equality.outputs, later, limit=8)
    is_local = all(v.made_by(Trait.SELECT, Trait.CAST) and users[v] for v in changed[1:])
    return x.equals(other) or (known_scalar(other) == 0 and is_local and len(changed) < 8)


def _is_safe_clip(analysis: Analysis, test: Step) -> bool:
    """`where(f(x) <= m, m, f(where(f(x) <= m, 1, x)))`, as in `optax.safe_norm`, is a maximum."""

    def selects_by_test(step: Step) -> bool:
        other = laid_out_from(step.inputs[0])[0].source if step.has(Trait.SELECT) else None
        if other is None or other.rule is not test.rule:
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

    def later(value: Value) -> list[Value]:
        users = analysis.program.users[value]
        return [output for user in users if not is_clip(user) for output in user.outputs]

    changed = closure(test.outputs, later, limit=_MAX_VALUES)
    return len(changed) < _MAX_VALUES and set(changed).isdisjoint(analysis.groups[0])

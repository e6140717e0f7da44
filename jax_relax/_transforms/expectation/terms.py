"""Splits the loss at its final sums, into terms that fewer draws can reach."""

from collections.abc import Container

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.expectation.reach import Reaches
from jax_relax._transforms.graph.program import Step, Value, closure
from jax_relax._transforms.graph.rule import Trait


def find_terms(analysis: Analysis, reaches: Reaches) -> dict[Step, list[int]]:
    """The operands of each step in which the loss is linear, with factors that no draw changes.

    Every way from a sample to the loss passes through exactly one. It is empty if the loss is
    its own only term.
    """
    program, (loss,) = analysis.program, analysis.groups[0]
    used = [step for step in program.steps if analysis.group_of(step.outputs)]
    # The partial sums: those that are linear in their operands, and serve only other such sums.
    sums = {value for step in used if _can_split(step, reaches) for value in step.outputs}
    # To split one costs time, and helps only if fewer draws reach some part of it.
    merging = [
        step for step in used if not sums.isdisjoint(step.outputs) and _merges_draws(step, reaches)
    ]
    starts = [v for step in merging for v in step.outputs + step.inputs * step.is_carry]
    sums &= set(
        closure(starts, lambda v: (w for u in program.users[v] for w in u.outputs if w in sums))
    )
    is_used = set(used).__contains__

    def is_sum(value: Value) -> bool:
        users = filter(is_used, program.users[value])
        results = (v for user in users for v in user.outputs if analysis.group_of([v]))
        step = value.source
        # Of all links, only the slicing of a scan's operand can be given a term.
        is_link = step and step.has(Trait.LINK) and not _is_slice(step)
        parts = [v for v in step.inputs if v in reaches] if step and is_link else []
        siblings = [v for v in step.outputs if analysis.group_of([v])] if step else []
        return sums.issuperset([*results, *parts, *siblings])

    count = None
    while count != len(sums):
        count = len(sums)
        for value in (value for step in used[::-1] for value in step.outputs if value in sums):
            if not (analysis.group_of([value]) and is_sum(value)):
                sums.remove(value)

    terms: dict[Step, list[int]] = {}
    for step in used if loss in sums else []:
        positions = [n for n, v in enumerate(step.inputs) if v in reaches and v not in sums]
        if not positions or sums.isdisjoint(step.outputs):
            continue
        if step.parent and _is_slice(step):
            position = step.parent.blocks[0].inputs.index(step.outputs[0])
            terms.setdefault(step.parent, []).append(position)
        else:
            terms[step] = positions
    return terms


def is_linear(step: Step, varying: Container[Value]) -> bool:
    """Whether it is linear in these values, taken together."""
    operands = [value for value in step.inputs if value in varying]
    if step.has(Trait.PRODUCT, Trait.DOT, Trait.QUOTIENT):
        return len(operands) == 1 and not (step.has(Trait.QUOTIENT) and step.inputs[1] in varying)
    return step.has(Trait.ADD, Trait.SUM, Trait.CUMSUM, Trait.CAST) or {*operands} <= {*step.moved}


def _can_split(step: Step, reaches: Reaches) -> bool:
    drawn = [value for value in step.inputs if value in reaches]
    if not drawn or step.closed_by or not all(v.is_inexact for v in drawn + step.outputs):
        return False
    if step.has(Trait.LINK):
        return bool(step.parent and step.parent.has(Trait.SCAN))
    return is_linear(step, reaches)


def _merges_draws(step: Step, reaches: Reaches) -> bool:
    """Whether more draws reach an entry of its result than one of some operand."""

    def known(value: Value) -> object:
        samples, facts = reaches[value]
        return samples, {(label, axis is None, bits) for (label, axis), bits in facts.items()}

    drawn = (value for value in step.inputs if value in reaches)
    return step.is_carry or any(known(value) != known(step.outputs[0]) for value in drawn)


def _is_slice(step: Step) -> bool:
    return step.has(Trait.LINK) and len(step.outputs[0].shape) < len(step.inputs[0].shape)

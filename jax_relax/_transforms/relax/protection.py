"""Finds the steps that only `relax` has given a cotangent. `guards.py` has what is done there."""

from typing import NamedTuple

from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.relax.planner import Plan, Planner
from jax_relax._transforms.relax.tracking import SEALED
from jax_relax._transforms.tracing import graph
from jax_relax._transforms.tracing.graph import Block, Program, Step, Value


class Protection(NamedTuple):
    """Where a NaN could arise, and where it would join a gradient that worked.

    Attributes:
        poles: For each step whose derivative may be infinite, which operands are differentiated.
        borders: For the outermost revived steps, the operands that had a gradient, or are inputs.
    """

    poles: dict[Step, list[bool]]
    borders: dict[Step, list[Value]]


def protect(planner: Planner, plan: Plan) -> Protection:
    """The guards that a plan needs."""
    revived = (value for uses in plan.uses.values() for use in uses for value in use.revived)
    reached = plan.gradients.downstream(revived)
    targets = reached & set(planner.groups[0]) or reached & set(planner.outputs)
    old = planner.gradients.upstream(targets)
    scores = (value for source in plan.sources for value in source.operands)
    new = (plan.gradients.upstream(scores) & planner.varied) - old
    borders = {}

    def is_border(value: Value) -> bool:
        is_entry = value.source is None or value.source.name in graph.LINKS
        return value.is_inexact and value in planner.varied and (value in old or is_entry)

    def visit(block: Block) -> None:
        for step in block.steps:
            outputs = {value for value in step.outputs if value.is_inexact}
            if not new.isdisjoint(outputs) and old.isdisjoint(outputs):
                borders[step] = list(dict.fromkeys(filter(is_border, step.inputs)))
            elif _can_open(step):
                for inner in step.blocks:
                    visit(inner)

    if not planner.forward_mode:
        visit(planner.program.main)
    return Protection(find_poles(planner.program, new, planner.varied), borders)


def find_poles(program: Program, new: set[Value], varied: set[Value]) -> dict[Step, list[bool]]:
    """`Protection.poles`, among the steps that compute the `new` values."""
    singular = (step for step in program.steps if rule_of(step).is_singular)
    return {
        step: [value in varied for value in step.inputs]
        for step in singular
        if step.outputs[0] in new
        and step.outputs[0] in varied
        and all(map(_can_open, step.ancestors()))
        and not step.place.ours
    }


def _can_open(step: Step) -> bool:
    index = step.inputs[0].source if step.name == "cond" else None
    is_by_platform = index is not None and index.name == "platform_index"
    return step.name not in SEALED and not is_by_platform and not (step.helper and step.place.ours)

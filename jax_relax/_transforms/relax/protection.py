"""Finds the steps that only `relax` has given a cotangent. `guards.py` has what is done there."""

from jax_relax._transforms.following.plan import Plan
from jax_relax._transforms.graph.program import Block, Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.guards import can_open, find_singular


def protect(plan: Plan) -> tuple[dict[Step, list[bool]], dict[Step, list[Value]]]:
    """Where a NaN could arise, and where it would join a gradient that worked.

    The latter has, for the outermost revived steps, the inputs and the operands that had one.
    """
    analysis, borders = plan.analysis, {}
    reached = plan.gradients.downstream(
        v for uses in plan.uses.values() for u in uses for v in u.revived
    )
    targets = next(filter(None, map(reached.intersection, analysis.groups)), ())
    old = analysis.gradients.upstream(targets)
    scores = (value for source in plan.sources for value in source.operands)
    new = (plan.gradients.upstream(scores) & analysis.varied) - old

    def is_border(value: Value) -> bool:
        is_entry = value.source is None or value.source.has(Trait.LINK)
        return value.is_inexact and value in analysis.varied and (value in old or is_entry)

    def visit(block: Block) -> None:
        for step in block.steps:
            outputs = {value for value in step.outputs if value.is_inexact}
            if not new.isdisjoint(outputs) and old.isdisjoint(outputs):
                borders[step] = list(dict.fromkeys(filter(is_border, step.inputs)))
            elif step.blocks and can_open(step):
                for inner in step.blocks:
                    visit(inner)

    if new and not plan.forward_mode:
        visit(analysis.program.main)
    return find_singular(new, analysis.varied), borders

"""Finds the steps that still block a gradient under a plan."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.primitives.dataflow import Edges, influences
from jax_relax._transforms.primitives.discrete import OPS
from jax_relax._transforms.primitives.table import describe
from jax_relax._transforms.relax.planner import Plan, Planner
from jax_relax._transforms.relax.tracking import seal_around
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Step, Value


class Leftover(NamedTuple):
    """A step that blocks the gradient of an operand, and the inputs that lose by it."""

    step: Step
    operand: Value
    inputs: set[Value]


def find_leftovers(planner: Planner, plan: Plan) -> list[Leftover]:
    """Those of the inputs that are cut off, and each chosen index that is lost; choices first."""
    loss, inputs, facts = planner.groups[0], set(planner.inputs), plan.tracker.facts
    floats = [value for value in loss if value.is_inexact]
    cut_off = (inputs & planner.influence.upstream(loss)) - plan.gradients.upstream(floats)
    pairs = (pair for pair in planner.influence.pairs if not _is_metric(plan, pair[1].source))
    trained = Edges(pairs).upstream(floats)
    ends = list(_dead_ends(planner, plan, plan.gradients.downstream(inputs)))
    ends += [(v.source, v) for v in loss if v.source and v in facts and not v.is_inexact]
    found = []
    for step, operand in ends:
        is_alarming = not trained.isdisjoint(step.outputs) and _is_alarming(
            planner, plan, step, operand
        )
        suspects = inputs if is_alarming else cut_off
        if suspects and (losers := plan.gradients.upstream([operand]) & suspects):
            found.append(Leftover(step, operand, losers))

    def urgency(leftover: Leftover) -> tuple[bool, bool]:
        is_choice = leftover.operand in facts or describe(leftover.step).is_choice
        return planner.pieces(leftover.step) is not None, not is_choice

    return sorted(found, key=urgency)


def ops_to_revive(planner: Planner, plan: Plan, inputs: set[Value], step: Step) -> tuple[str, ...]:
    """The fewest `ops`, the plan's among them, that give these inputs a gradient through a step.

    It is empty if none do.
    """

    def is_enough(ops: frozenset[str]) -> bool:
        other = planner.plan(dataclasses.replace(plan.selection, ops=ops))
        live = other.gradients.upstream(v for v in planner.groups[0] if v.is_inexact)
        uses = (use for use in other.uses.get(step, []) if live & {*use.facts, *use.revived})
        return inputs <= other.gradients.upstream(v for use in uses for v in use.operands)

    ops = next(filter(is_enough, (plan.selection.ops, frozenset(OPS))), frozenset[str]())
    for op in reversed(OPS):
        if op in ops - plan.selection.ops and is_enough(ops - {op}):
            ops -= {op}
    return tuple(op for op in OPS if op in ops)


def cut_loop_around(step: Step, plan: Plan) -> Step | None:
    """The `while_loop` that the step is in, if the plan has had to hold that fixed."""
    return next((outer for outer in step.ancestors() if outer in plan.cut), None)


def _dead_ends(planner: Planner, plan: Plan, reached: set[Value]) -> Iterator[tuple[Step, Value]]:
    relevant, tracker = planner.influence.upstream(planner.groups[0]), plan.tracker
    for step in planner.program.steps:
        for position, output in enumerate(step.outputs):
            operands = (
                reached.intersection(influences(step, position)) if output in relevant else ()
            )
            for operand in operands:
                if not operand.is_inexact:
                    is_end = operand in tracker.lost.get(step, []) or step in tracker.metrics
                elif step.is_unknown:
                    is_end = not jaxprs.names_within(step.eqn).isdisjoint({"argmax", "argmin"})
                else:
                    is_blocked = operand not in plan.gradients.before[output]
                    is_end = is_blocked and not _is_meant(planner, plan, step)
                if is_end:
                    yield step, operand


def _is_meant(planner: Planner, plan: Plan, step: Step) -> bool:
    """Whether there is nothing to tell of a step that passes no gradient to a float."""
    if loop := cut_loop_around(step, plan):  # Its entrance speaks for all of it.
        return step.parent is not loop or step.name != graph.MERGE
    if plan.tracker.uses.get(step):
        return planner.pieces(step) is None
    is_check = step.name == "is_finite" or (step.name == "ne" and step.inputs[0] is step.inputs[1])
    if is_check or step.name in ("stop_gradient", *graph.CUSTOM_RULES):
        return True
    return step.place.ours or planner.is_score_function(step)


def _is_metric(plan: Plan, step: Step | None) -> bool:
    if step is None or step.name not in ("eq", "ne") or step.inputs[0].is_inexact:
        return False
    return step in plan.tracker.metrics or not plan.tracker.uses.get(step)


def _is_alarming(planner: Planner, plan: Plan, step: Step, operand: Value) -> bool:
    """Whether it is worth a warning even if every input has some gradient."""
    if not operand.is_inexact:
        is_lost = operand in plan.tracker.lost.get(step, [])
        return is_lost and not plan.tracker.facts[operand].is_ordinal
    if step.is_unknown or step in plan.cut or cut_loop_around(step, plan):
        return True
    is_sealed = seal_around(step) is not None and planner.is_selected(step, plan.selection)
    return is_sealed and describe(step).is_choice

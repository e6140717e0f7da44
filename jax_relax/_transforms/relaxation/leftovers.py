"""Finds the steps that still block a gradient under a plan, and says what to do about each."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.dataflow import Edges, influences
from jax_relax._transforms.primitives.discrete import OPS
from jax_relax._transforms.primitives.table import describe, rule_of
from jax_relax._transforms.program import graph, jaxprs
from jax_relax._transforms.program.graph import Step, Value
from jax_relax._transforms.relaxation.planner import Plan, Planner
from jax_relax._transforms.relaxation.tracking import seal_around

_EXPLICIT = "rx.gather(values, scores), rx.one_hot(scores) or rx.argmax(scores)"
_SCAN = "Use jax.lax.scan, or a fori_loop with static bounds; for a sample, rx.expectation"
_SEALS = {
    "while": ("a while_loop, which JAX cannot differentiate in reverse", _SCAN),
    "shard_map": ("a shard_map or pmap", "Apply rx.relax to the function that is mapped"),
    "custom_vmap_call": ("a custom_vmap", f"Call {_EXPLICIT} there"),
}


class Leftover(NamedTuple):
    """A step that blocks the gradient of an operand, and the inputs that lose by it."""

    step: Step
    operand: Value
    inputs: set[Value]


def find_leftovers(planner: Planner, plan: Plan) -> list[Leftover]:
    """Those of the inputs that are cut off, and each chosen index that is lost, choices first."""
    loss, inputs = planner.groups[0], set(planner.inputs)
    floats = [value for value in loss if value.is_inexact]
    cut_off = (inputs & planner.influence.upstream(loss)) - plan.gradients.upstream(floats)
    metrics = plan.tracker.metrics
    trained = Edges(p for p in planner.influence.pairs if p[1].source not in metrics).upstream(
        floats
    )
    found = []
    for step, operand in _dead_ends(planner, plan, plan.gradients.downstream(inputs)):
        is_alarming = _is_alarming(planner, plan, step, operand) and not trained.isdisjoint(
            step.outputs
        )
        if is_alarming or cut_off:
            losers = plan.gradients.upstream([operand]) & (inputs if is_alarming else cut_off)
            found += [Leftover(step, operand, losers)] if losers else []
    for value in loss if cut_off else []:
        if value.source and value in plan.tracker.facts and not value.is_inexact:
            losers = plan.gradients.upstream([value]) & cut_off
            found += [Leftover(value.source, value, losers)] if losers else []

    def urgency(leftover: Leftover) -> tuple[bool, bool]:
        is_known = leftover.operand in plan.tracker.facts or describe(leftover.step).is_choice
        return planner.pieces(leftover.step) is not None, not is_known

    return sorted(found, key=urgency)


def ops_to_revive(
    planner: Planner, plan: Plan, inputs: set[Value], step: Step
) -> tuple[str, ...] | None:
    """The fewest `ops`, the plan's included, under which these inputs get a gradient by the step."""

    def is_enough(ops: frozenset[str]) -> bool:
        other = planner.plan(dataclasses.replace(plan.selection, ops=ops))
        live = other.gradients.upstream(v for v in planner.groups[0] if v.is_inexact)
        uses = other.uses.get(step, [])
        through = [v for use in uses if live & {*use.facts, *use.revived} for v in use.certain]
        return inputs <= other.gradients.upstream(through)

    ops = frozenset(OPS)
    if is_enough(plan.selection.ops):
        ops = plan.selection.ops
    elif not is_enough(ops):
        return None
    for op in reversed(OPS):
        if op in ops - plan.selection.ops and is_enough(ops - {op}):
            ops -= {op}
    return tuple(op for op in OPS if op in ops)


def explain(planner: Planner, plan: Plan, leftover: Leftover) -> str:
    """The line that is left, why, and the next step."""
    step, fact = leftover.step, plan.tracker.facts.get(leftover.operand)
    blamed = _loop_of(step, plan) or step
    if fact and not leftover.operand.is_inexact:
        origin = f"{describe(fact.source).operation} at {fact.source.place}"
        title, places = f"{origin}, used at {step.place}", [fact.source.place, step.place]
    else:
        name = "while_loop" if blamed.name == "while" else describe(step).operation
        title, places = f"{name} at {blamed.place}", [blamed.place]
    quotes = "".join(
        f"\n    {place}: {place.code}" for place in dict.fromkeys(places) if place.code
    )
    return f"{title}:{quotes}\n  {_next_step(planner, plan, leftover)}."


def _next_step(planner: Planner, plan: Plan, leftover: Leftover) -> str:
    step, operand, inputs = leftover
    if seal := seal_around(step):
        return "It is inside {}. {}".format(*_SEALS[seal.name])
    if operand in step.outputs:
        return "It is returned as an integer. Apply rx.relax to the function that uses it too"
    if step.is_unknown:
        return f"It could not be examined. Apply rx.relax to the function that it is given, or call {_EXPLICIT} there"
    if ops := ops_to_revive(planner, plan, inputs, step):
        return f"Pass ops={ops} to rx.relax"
    is_discrete = planner.discrete(step) is not None
    if is_discrete and (argument := plan.selection.excluded_by(step)):
        return f"It is left out by `{argument}`"
    if operand.is_inexact or (is_discrete and operand not in plan.tracker.facts):
        return f"Use {describe(step).fix}"
    fact = plan.tracker.facts[operand]
    if fact.is_count and not fact.is_ordinal:
        return (
            "This integer mixes several choices. Sample them with jax.random.categorical under "
            f"rx.expectation, or keep the state in floats with {_EXPLICIT}"
        )
    if any(map(constants.is_masking, step.inputs)):
        return "It acts as a mask, whose size would scale the gradient. Multiply by rx.one_hot(scores) or rx.gate(logits) instead"
    if step.name in graph.CUSTOM_RULES:
        return "It enters a custom derivative rule. Pass the rule rx.one_hot(scores) instead"
    if step.name == graph.BRANCH:
        return (
            "The other branches are not safe to run. Use rx.switch, or rx.expectation for a sample"
        )
    return f"It cannot be followed through '{step.name}'. Use {_EXPLICIT}, or rx.expectation for a sample"


def _dead_ends(planner: Planner, plan: Plan, reached: set[Value]) -> Iterator[tuple[Step, Value]]:
    relevant, tracker = planner.influence.upstream(planner.groups[0]), plan.tracker
    for step in planner.program.steps:
        outputs = [n for n, value in enumerate(step.outputs) if value in relevant]
        for operand in dict.fromkeys(
            v for n in outputs for v in influences(step, n) if v in reached
        ):
            if not operand.is_inexact:
                is_end = operand in tracker.lost.get(step, []) or step in tracker.metrics
            elif step.is_unknown:
                is_end = _hides_choice(step)
            else:
                fed = (step.outputs[n] for n in outputs if operand in influences(step, n))
                is_blocked = any(operand not in plan.gradients.before[value] for value in fed)
                is_end = is_blocked and not _is_meant(planner, plan, step)
            if is_end:
                yield step, operand


def _is_meant(planner: Planner, plan: Plan, step: Step) -> bool:
    if step.name in ("stop_gradient", "is_finite") or any(plan.tracker.uses.get(step, [])):
        return step not in plan.cut and (step.name == "stop_gradient" or not planner.pieces(step))
    if loop := _loop_of(step, plan):
        return step.parent is not loop or step.name != graph.MERGE
    is_nan_check = step.name == "ne" and step.inputs[0] is step.inputs[1]
    is_inner = step.name in graph.CUSTOM_RULES or step.place.ours
    return is_nan_check or is_inner or planner.is_score_function(step)


def _is_alarming(planner: Planner, plan: Plan, step: Step, operand: Value) -> bool:
    """Whether it is worth a warning even if every input has some gradient."""
    if not operand.is_inexact:
        return not plan.tracker.facts[operand].is_ordinal and step not in plan.tracker.metrics
    if step.is_unknown or step in plan.cut or _loop_of(step, plan):
        return True
    is_choice = rule_of(step).discrete is not None and describe(step).is_choice
    return is_choice and bool(seal_around(step)) and planner.is_selected(step, plan.selection)


def _loop_of(step: Step, plan: Plan) -> Step | None:
    return next((outer for outer in step.ancestors() if outer in plan.cut), None)


def _hides_choice(step: Step) -> bool:
    return not jaxprs.names_within(step.eqn).isdisjoint({"argmax", "argmin"})

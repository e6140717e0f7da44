"""Warns of what is still cut off, at the moment when JAX differentiates it."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_relax._transforms.analysis import Verdict
from jax_relax._transforms.analysis.dataflow import blocked
from jax_relax._transforms.following.plan import Plan
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.unfold import holds

_MAX_LISTED = 3

_EXPLICIT = "rx.gather(values, scores), rx.one_hot(scores) or rx.argmax(scores)"
_INSIDE = {
    Trait.WHILE: (
        "It is inside a while_loop, which JAX cannot differentiate in reverse. Use jax.lax.scan, "
        "or a fori_loop with static bounds; or wrap a solver in rx.through_solver"
    ),
    Trait.SHARD_MAP: (
        "It is inside a shard_map or pmap. Apply rx.relax to the function that is mapped"
    ),
    Trait.CUSTOM_VMAP: f"It is inside a custom_vmap. Call {_EXPLICIT} there",
}
_AT = {
    Trait.UNKNOWN: "It could not be examined. Apply rx.relax to the function that it is given",
    Trait.CUSTOM_RULE: "It enters a custom derivative rule. Pass that rx.one_hot(scores) instead",
    Trait.LINK: "The other branches are not safe to run. Use rx.switch or rx.expectation",
}
_RETURNED = "It is returned as an integer. Apply rx.relax to the function that uses it too"
_MIXED = (
    "This integer mixes several choices. Sample them under rx.expectation, or keep the state in "
    f"floats with {_EXPLICIT}"
)
_MASK = "It only masks other scores, as -inf would. Multiply their weights by rx.one_hot or rx.gate"

# Lets Python's filters show a warning once, though an eager loop traces at every step.
_SHOWN: dict[Any, Any] = {}


class _Leftover(NamedTuple):
    """A step that blocks the gradient of an operand, and the inputs that lose by it."""

    step: Step
    operand: Value
    inputs: set[Value]


def warn_if_differentiated(plan: Plan, names: dict[Value, str]) -> None:
    """`names` has the inputs that could be."""
    leftovers = _leftovers(plan)

    def warn(differentiated: set[Value]) -> None:
        found = [each._replace(inputs=each.inputs & differentiated) for each in leftovers]
        if found := [each for each in found if each.inputs]:
            leftovers.clear()  # A loop traces a rule more than once.
            message, place = _message(plan, found, names), found[0].step.place
            module = Path(place.file).stem
            warnings.warn_explicit(message, UserWarning, place.file, place.line, module, _SHOWN)

    if inputs := [value for value in names if any(value in each.inputs for each in leftovers)]:
        guards.when_differentiated(inputs, warn)


def _leftovers(plan: Plan) -> list[_Leftover]:
    """Those of the inputs that are cut off, and each choice that is lost; choices first."""
    analysis, inputs, loss = plan.analysis, set(plan.analysis.inputs), plan.analysis.groups[0]
    floats = [value for value in loss if value.is_inexact]
    relevant, trained = analysis.unstopped.upstream(loss), analysis.unstopped.upstream(floats)
    cut_off = (inputs & relevant) - plan.gradients.upstream(floats)
    reached, found = plan.gradients.downstream(inputs), []
    for step, operand, is_alarming in _dead_ends(plan, bool(cut_off), reached, relevant):
        suspects = inputs if is_alarming and not trained.isdisjoint(step.outputs) else cut_off
        if suspects and (losers := plan.gradients.upstream([operand]) & suspects):
            found.append(_Leftover(step, operand, losers))
    return sorted(
        found, key=lambda e: e.operand.is_inexact and not analysis.describe(e.step).is_choice
    )


def _dead_ends(
    plan: Plan, any_cut_off: bool, reached: set[Value], relevant: set[Value]
) -> Iterator[tuple[Step, Value, bool]]:
    """Each with whether it is worth a warning even if every input has some gradient."""
    analysis, facts = plan.analysis, plan.tracker.facts
    for value in analysis.groups[0]:
        if value.source and value in facts and not value.is_inexact:
            yield value.source, value, False
    for step in analysis.program.steps:
        if relevant.isdisjoint(step.outputs) or not (operands := reached.intersection(step.inputs)):
            continue
        for operand in plan.tracker.lost.get(step, []):
            yield step, operand, not facts[operand].is_ordinal
        # The entrance of a loop speaks for all of it.
        is_cut = step in plan.cut or (step.parent in plan.cut and step.is_carry)
        if is_cut or (step.has(Trait.UNKNOWN) and holds(step, Trait.COMPETITION)):
            yield from ((step, operand, True) for operand in operands if operand.is_inexact)
        elif not plan.tracker.uses.get(step) and not plan.cut_at(step):
            is_closed = bool(step.closed_by and plan.is_selected(step))
            for operand, _ in blocked(step) if any_cut_off or is_closed else ():
                if analysis.is_discrete(step) and analysis.verdict(step).loses_gradient:
                    yield step, operand, is_closed and analysis.describe(step).is_choice


def _message(plan: Plan, found: list[_Leftover], names: dict[Value, str]) -> str:
    by_line: dict[tuple[str, str], _Leftover] = {}
    for leftover in found:
        blamed = leftover.step.closed_by or leftover.step
        by_line.setdefault((str(blamed.place), plan.analysis.describe(blamed).operation), leftover)
    losers = [name for value, name in names.items() if any(value in e.inputs for e in found)]
    more = f" and {len(losers) - _MAX_LISTED} more" if len(losers) > _MAX_LISTED else ""
    listed = ", ".join(losers[:_MAX_LISTED]) + more
    lines = (
        f"{_location(plan, leftover)}\n  {_next_step(plan, leftover)}."
        for leftover in list(by_line.values())[:_MAX_LISTED]
    )
    return (
        f"relax could not revive the gradient of {listed} through the "
        + "\nNor through the ".join(lines)
        + "\nIf that is meant, put jax.lax.stop_gradient around the operand of the discrete step."
    )


def _location(plan: Plan, leftover: _Leftover) -> str:
    (step, operand, _), describe = leftover, plan.analysis.describe
    if not operand.is_inexact:
        source = plan.tracker.facts[operand].source
        title = f"{describe(source).operation} at {source.place}, used at {step.place}"
        places = [source.place, step.place]
    elif step.parent and step.parent in plan.cut:
        title, places = f"while_loop at {step.place}", [step.place]
    else:
        title, places = f"{describe(step).operation} at {step.place}", [step.place]
    return f"{title}:{''.join(dict.fromkeys(place.quote for place in places))}"


def _next_step(plan: Plan, leftover: _Leftover) -> str:
    (step, operand, inputs), analysis, selection = leftover, plan.analysis, plan.selection
    if operand in step.outputs:
        return _RETURNED
    for trait, advice in (_INSIDE if step.closed_by else _AT).items():
        if (step.closed_by or step).has(trait):
            return advice
    if analysis.is_discrete(step) and analysis.verdict(step) is Verdict.MASKS:
        return _MASK
    if analysis.is_discrete(step) and analysis.describe(step).revival:
        ops = analysis.ops_to_revive(step, inputs, selection.ops | {analysis.describe(step).ops[0]})
        if selection.ops.isdisjoint(analysis.describe(step).ops) and ops:
            return f"Pass ops={ops} to rx.relax"
        if argument := selection.excluded_by(step):
            return f"It is left out by `{argument}`"
    if operand.is_inexact:
        return f"Use {analysis.describe(step).fix}"
    fact = plan.tracker.facts[operand]
    if fact.is_count and not fact.is_ordinal:
        return _MIXED
    fix = (
        analysis.describe(fact.source).fix if fact.is_ordinal else f"{_EXPLICIT}, or rx.expectation"
    )
    return f"It cannot be followed through '{step.name}'. Use {fix}"

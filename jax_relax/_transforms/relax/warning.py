"""Warns of what is still cut off, at the moment when JAX differentiates it."""

import warnings
from pathlib import Path
from typing import Any

from jax_relax._transforms.primitives import constants
from jax_relax._transforms.primitives.table import describe
from jax_relax._transforms.relax import guards
from jax_relax._transforms.relax.leftovers import (
    Leftover,
    cut_loop_around,
    find_leftovers,
    ops_to_revive,
)
from jax_relax._transforms.relax.planner import Plan, Planner
from jax_relax._transforms.relax.tracking import seal_around
from jax_relax._transforms.tracing import graph
from jax_relax._transforms.tracing.graph import Value

_MAX_LISTED = 3

_EXPLICIT = "rx.gather(values, scores), rx.one_hot(scores) or rx.argmax(scores)"
_INSIDE = {
    "while": (
        "It is inside a while_loop, which JAX cannot differentiate in reverse. Use jax.lax.scan, "
        "or a fori_loop with static bounds; or wrap a solver in rx.through_solver"
    ),
    "shard_map": "It is inside a shard_map or pmap. Apply rx.relax to the function that is mapped",
    "custom_vmap_call": f"It is inside a custom_vmap. Call {_EXPLICIT} there",
}
_RETURNED = "It is returned as an integer. Apply rx.relax to the function that uses it too"
_UNKNOWN = "It could not be examined. Apply rx.relax to the function that it is given"
_MIXED = (
    "This integer mixes several choices. Sample them under rx.expectation, or keep the state in "
    f"floats with {_EXPLICIT}"
)
_MASK = "It acts as a mask, whose size would scale the gradient. Multiply by rx.one_hot(scores)"
_RULE = "It enters a custom derivative rule. Pass the rule rx.one_hot(scores) instead"
_BRANCH = "The other branches are not safe to run. Use rx.switch, or rx.expectation for a sample"

# Lets Python's filters show a warning once, though an eager loop traces at every step.
_SHOWN: dict[Any, Any] = {}


def warn_if_differentiated(planner: Planner, plan: Plan, names: dict[Value, str]) -> None:
    """`names` has the inputs that could be."""
    leftovers = find_leftovers(planner, plan)

    def warn(differentiated: set[Value]) -> None:
        found = [each._replace(inputs=each.inputs & differentiated) for each in leftovers]
        if found := [each for each in found if each.inputs]:
            leftovers.clear()  # A loop traces a rule more than once.
            message, place = _message(planner, plan, found, names), found[0].step.place
            module = Path(place.file).stem
            warnings.warn_explicit(message, UserWarning, place.file, place.line, module, _SHOWN)

    if inputs := [value for value in names if any(value in each.inputs for each in leftovers)]:
        guards.when_differentiated(inputs, warn)


def _message(planner: Planner, plan: Plan, found: list[Leftover], names: dict[Value, str]) -> str:
    by_line: dict[tuple[str, str], Leftover] = {}
    for leftover in found:
        blamed = seal_around(leftover.step) or leftover.step
        by_line.setdefault((str(blamed.place), describe(blamed).operation), leftover)
    losers = [name for value, name in names.items() if any(value in e.inputs for e in found)]
    more = f" and {len(losers) - _MAX_LISTED} more" if len(losers) > _MAX_LISTED else ""
    listed = ", ".join(losers[:_MAX_LISTED]) + more
    lines = (
        f"{_location(plan, leftover)}\n  {_next_step(planner, plan, leftover)}."
        for leftover in list(by_line.values())[:_MAX_LISTED]
    )
    return (
        f"relax could not revive the gradient of {listed} through the "
        + "\nNor through the ".join(lines)
        + "\nIf that is meant, put jax.lax.stop_gradient around the operand of the discrete step."
    )


def _location(plan: Plan, leftover: Leftover) -> str:
    step, operand, _ = leftover
    if not operand.is_inexact:
        source = plan.tracker.facts[operand].source
        title = f"{describe(source).operation} at {source.place}, used at {step.place}"
        places = [source.place, step.place]
    elif loop := cut_loop_around(step, plan):
        title, places = f"while_loop at {loop.place}", [loop.place]
    else:
        title, places = f"{describe(step).operation} at {step.place}", [step.place]
    return f"{title}:{''.join(dict.fromkeys(place.quote for place in places))}"


def _next_step(planner: Planner, plan: Plan, leftover: Leftover) -> str:
    step, operand, inputs = leftover
    if seal := seal_around(step):
        return _INSIDE[seal.name]
    if operand in step.outputs:
        return _RETURNED
    if step.is_unknown:
        return _UNKNOWN
    if set(ops := ops_to_revive(planner, plan, inputs, step)) - plan.selection.ops:
        return f"Pass ops={ops} to rx.relax"
    if planner.discrete(step) and (argument := plan.selection.excluded_by(step)):
        return f"It is left out by `{argument}`"
    if operand.is_inexact:
        return f"Use {describe(step).fix}"
    fact = plan.tracker.facts[operand]
    if fact.is_count and not fact.is_ordinal:
        return _MIXED
    if any(map(constants.is_masking, step.inputs)):
        return _MASK
    if step.name in graph.CUSTOM_RULES:
        return _RULE
    if step.name == graph.BRANCH:
        return _BRANCH
    fix = describe(fact.source).fix if fact.is_ordinal else f"{_EXPLICIT}, or rx.expectation"
    return f"It cannot be followed through '{step.name}'. Use {fix}"

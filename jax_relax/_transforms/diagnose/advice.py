"""Adds `relax` to the fix of each blocker that it would in fact revive."""

import dataclasses

from jax_relax._transforms.diagnose.blockers import Blocker, Kind
from jax_relax._transforms.relax.leftovers import ops_to_revive
from jax_relax._transforms.relax.planner import Planner
from jax_relax._transforms.relax.selection import Selection
from jax_relax._transforms.tracing.graph import Value


def with_advice(
    blockers: dict[str, list[Blocker]], inputs: dict[str, Value], planner: Planner
) -> dict[str, list[Blocker]]:
    """The same blockers, for each path."""
    victims: dict[Blocker, set[Value]] = {}
    for path, found in blockers.items():
        for blocker in found:
            victims.setdefault(blocker, set()).add(inputs[path])
    advised = {blocker: _advised(blocker, blocked, planner) for blocker, blocked in victims.items()}
    return {path: [advised[blocker] for blocker in found] for path, found in blockers.items()}


def _advised(blocker: Blocker, blocked: set[Value], planner: Planner) -> Blocker:
    if blocker.kind not in (Kind.CHOICE, Kind.THRESHOLD):
        return blocker
    plan = planner.plan(Selection(frozenset(["argmax"])))
    # One line may trace to several steps of one kind, of which one stands for all.
    for step in planner.program.steps:
        is_alike = planner.discrete(step) and Blocker.at(step) == blocker
        if is_alike and (ops := ops_to_revive(planner, plan, blocked, step)):
            options = "" if ops == ("argmax",) else f" with ops={ops}"
            fix = f"{blocker.fix}; or wrap the function in rx.relax{options}"
            return dataclasses.replace(blocker, fix=fix)
    return blocker

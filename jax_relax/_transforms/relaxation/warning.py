"""Warns of what is still cut off, at the moment when JAX differentiates it."""

import warnings
from pathlib import Path
from typing import Any

import jax

from jax_relax._transforms.program.graph import Value
from jax_relax._transforms.relaxation import guards
from jax_relax._transforms.relaxation.leftovers import Leftover, explain, find_leftovers
from jax_relax._transforms.relaxation.planner import Plan, Planner

_MAX_LINES = 3

# Lets Python's filters show a warning once, though an eager loop traces at every step.
_SHOWN: dict[Any, Any] = {}


def warn_if_differentiated(planner: Planner, plan: Plan, names: dict[Value, str]) -> None:
    """`names` has the inputs that could be."""
    leftovers = find_leftovers(planner, plan)

    def warn(differentiated: set[Value]) -> None:
        found = [each._replace(inputs=each.inputs & differentiated) for each in leftovers]
        if found := [each for each in found if each.inputs]:
            leftovers.clear()  # A loop traces a rule more than once.
            _warn(planner, plan, found, names)

    if inputs := [value for value in names if any(value in each.inputs for each in leftovers)]:
        guards.when_differentiated(inputs, warn)


def _warn(planner: Planner, plan: Plan, leftovers: list[Leftover], names: dict[Value, str]) -> None:
    by_line: dict[str, Leftover] = {}
    for leftover in leftovers:
        by_line.setdefault(str(leftover.step.place), leftover)
    losers = [name for value, name in names.items() if any(value in e.inputs for e in leftovers)]
    lines = [explain(planner, plan, leftover) for leftover in list(by_line.values())[:_MAX_LINES]]
    more = f" and {len(losers) - 3} more" if len(losers) > 3 else ""
    message = (
        f"relax could not revive the gradient of {', '.join(losers[:3])}{more} through the "
        + "\nNor through the ".join(lines)
        + "\nIf that is meant, put jax.lax.stop_gradient around the operand of the discrete step."
    )
    place = leftovers[0].step.place
    warnings.warn_explicit(
        message, UserWarning, place.file, place.line, Path(place.file).stem, _SHOWN
    )

"""Follows each input forwards, noting where its gradient would be stopped on the way back."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable

from jax_relax._transforms.diagnose.blockers import Blocker, Kind
from jax_relax._transforms.diagnose.custom_rules import dependencies, gradient_routes
from jax_relax._transforms.primitives.dataflow import influences, routes
from jax_relax._transforms.tracing.graph import BRANCH, CUSTOM_RULES, Program, Step, Value

# Where `x > 0` meets `x` itself in one of these, the result is a piecewise function such as a ReLU.
_PIECEWISE = frozenset({"select_n", BRANCH, "mul", "div"})


@dataclasses.dataclass(frozen=True)
class Flow:
    """The inputs that influence a value. Each set of inputs is an integer, with one bit for each.

    Attributes:
        live: Those that a gradient can reach.
        blocked: For each blocker, those whose influence passes through it.
    """

    live: int = 0
    blocked: dict[Blocker, int] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Flow") -> "Flow":
        blocked = dict(self.blocked)
        for blocker, inputs in other.blocked.items():
            blocked[blocker] = blocked.get(blocker, 0) | inputs
        return Flow(self.live | other.live, blocked)

    def blocked_by(self, *kinds: Kind) -> int:
        """The inputs that have a path through a blocker of one of these kinds."""
        sets = (inputs for blocker, inputs in self.blocked.items() if blocker.kind in kinds)
        return functools.reduce(operator.or_, sets, 0)

    def without(self, kind: Kind, excused: int) -> "Flow":
        """Forgets the blockers of one kind, for the `excused` inputs."""
        kept = {b: bits & ~excused if b.kind is kind else bits for b, bits in self.blocked.items()}
        return Flow(self.live, {blocker: bits for blocker, bits in kept.items() if bits})


def union(flows: Iterable[Flow]) -> Flow:
    """The flow of a value that depends differentiably on each of several."""
    return functools.reduce(operator.or_, flows, Flow())


def propagate(
    program: Program, inputs: list[Flow], is_meant: Callable[[Step], bool] = lambda _: False
) -> dict[Value, Flow]:
    """The flow of each value that any input influences. `is_meant` excuses a discrete step."""
    flows = dict(zip(program.main.inputs, inputs, strict=True))
    seen: dict[Step, list[Flow]] = {}

    def update(step: Step) -> bool:
        operands = [flows.get(value, Flow()) for value in step.inputs]
        if operands == seen.get(step, [Flow()] * len(operands)):
            return False
        seen[step] = operands
        for value, flow in zip(step.outputs, _transfer(step, operands, is_meant), strict=True):
            # Of a softmax's own `stop_gradient`, say, there is nothing to tell.
            flow = flow.without(
                Kind.MEANT, flow.live | flow.blocked_by(Kind.CHOICE, Kind.THRESHOLD)
            )
            flows[value] = flows.get(value, Flow()) | flow
        return True

    program.settle(update)
    return flows


def _transfer(step: Step, operands: list[Flow], is_meant: Callable[[Step], bool]) -> list[Flow]:
    if step.name in CUSTOM_RULES:
        return _through_rule(step, operands) if step.outputs else []
    given = dict(zip(step.inputs, operands, strict=True))

    def through(output: int) -> Flow:
        relevant, smooth = influences(step, output), routes(step, output)
        flows = [given[value] for value in relevant]
        if step.name in _PIECEWISE:
            live = union(flows).live
            flows = [flow.without(Kind.THRESHOLD, live & ~flow.live) for flow in flows]
        if step.name == "stop_gradient":
            # Whatever was blocked earlier was not going to get a gradient anyway.
            (flow,) = flows
            flow = Flow(flow.live | flow.blocked_by(Kind.CHOICE, Kind.THRESHOLD), flow.blocked)
            flows = [flow.without(Kind.CHOICE, flow.live).without(Kind.THRESHOLD, flow.live)]
        if step.is_unknown:
            flows = [_unexamined(flow, Blocker.unexamined(step)) for flow in flows]
        pairs = zip(relevant, flows, strict=True)
        return union(flow if v in smooth else _stop(flow, step, is_meant) for v, flow in pairs)

    return list(map(through, range(len(step.outputs))))


def _stop(flow: Flow, step: Step, is_meant: Callable[[Step], bool] = lambda _: False) -> Flow:
    if not flow.live:
        return flow
    return Flow(0, flow.blocked) | Flow(0, {Blocker.at(step, is_meant=is_meant(step)): flow.live})


def _unexamined(flow: Flow, blocker: Blocker) -> Flow:
    """The inputs stay live, so that a blocker further on is still found."""
    return flow | Flow(0, {blocker: flow.live}) if flow.live else flow


def _through_rule(step: Step, operands: list[Flow]) -> list[Flow]:
    """Gradients follow the rule. Influence follows the function, and so do its integer results."""
    body = Program(step.params["call_jaxpr"], step)
    active = tuple(i for i, operand in enumerate(operands) if operand.live)
    dependent = dependencies(body)
    try:
        connected = gradient_routes(step, active) if active else set()
    except Exception as error:
        # The rule is the user's code, and may need its surroundings. The report will say so.
        operands = [_unexamined(flow, Blocker.unexamined(step, error)) for flow in operands]
        connected = dependent

    def through(output: int) -> Flow:
        if not step.outputs[output].is_inexact:
            return propagate(body, operands).get(body.main.outputs[output], Flow())
        return union(
            operand if (i, output) in connected else _stop(operand, step)
            for i, operand in enumerate(operands)
            if (i, output) in connected | dependent
        )

    return list(map(through, range(len(step.outputs))))

"""Asks a custom derivative rule which of its inputs it gives a gradient."""

from collections.abc import Callable
from typing import Any

import jax

from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._transforms.analysis.dataflow import Edges
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.program import Program, Step
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import unfold

Pairs = set[tuple[int, int]]


def dependencies(program: Program) -> Pairs:
    """The pairs `(input, output)` of positions at which the output depends on the input."""
    edges = Edges.of(program.steps, lambda step, _: step.inputs)
    reached = [edges.downstream([value]) for value in program.main.inputs]
    outputs = list(enumerate(program.main.outputs))
    return {(i, o) for i, found in enumerate(reached) for o, value in outputs if value in found}


def gradient_routes(step: Step, active: tuple[int, ...]) -> Pairs:
    """The pairs `(input, output)` that a gradient connects, with `active` inputs differentiated.

    The value says nothing of this: a straight-through rule has a gradient where the value has
    none, and a rule may return None or zeros where it has one. It raises whatever the rule does.
    """
    inexact = [o for o, value in enumerate(step.outputs) if value.is_inexact]

    def backward(cotangents: list[Any], args: list[Any]) -> list[Any]:
        def forward(varied: dict[int, Any]) -> list[Any]:
            outputs = step.bind(*(varied.get(i, arg) for i, arg in enumerate(args)))
            return [outputs[o] for o in inexact]

        (gradients,) = jax.vjp(forward, {i: args[i] for i in active})[1](cotangents)
        return [gradients[i] for i in active]

    def trace_backward() -> Any:
        types = [step.outputs[o].aval for o in inexact], [value.aval for value in step.inputs]
        with jaxprs.context(step.eqn), without_scan3():
            return jax.make_jaxpr(backward)(*types)

    jaxpr = _on_devices_of(step, trace_backward)
    pairs = dependencies(unfold(jaxpr))
    return {(active[i], inexact[o]) for o, i in pairs if o < len(inexact)}


def _on_devices_of(step: Step, function: Callable[[], Any]) -> Any:
    """Calls `function` inside the `shard_map` that a step is in, whose axes a rule may name."""
    maps = [outer.params for outer in step.ancestors() if outer.has(Trait.SHARD_MAP)]
    if not maps:
        return function()
    with jaxprs.context(step.eqn):
        axes = set(jax.sharding.get_abstract_mesh().manual_axes)
    results: list[Any] = []
    mapped = jax.shard_map(
        lambda: results.append(function()),
        mesh=maps[-1]["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=axes,
        check_vma=maps[0]["check_vma"],
    )
    jax.eval_shape(mapped)
    return results[0]

"""Finds the inputs that can receive no gradient, and the line that blocks each."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_relax._transforms.diagnose.advice import with_advice
from jax_relax._transforms.diagnose.blockers import Blocker, Kind
from jax_relax._transforms.diagnose.flow import Flow, propagate, union
from jax_relax._transforms.diagnose.report import Report
from jax_relax._transforms.relax.planner import Planner
from jax_relax._transforms.tracing.arguments import Leaf
from jax_relax._transforms.tracing.call import check_function, trace
from jax_relax._transforms.tracing.graph import Value


def diagnose(
    fn: Callable[..., Any], /, *args: Any, argnums: int | Sequence[int] = 0, **kwargs: Any
) -> Report:
    """Reports which inputs of `fn` can receive no gradient, where it dies, and how to fix it.

    `fn` is traced and never run, so the report holds for any values of these shapes. It knows
    argmax and argmin, top-k and sort indices, sampling, comparisons, rounding, casts to integer
    and `stop_gradient`, inside any of JAX's control flow and transformations.

    Args:
        fn: Any function that `jax.jit` could trace. If it returns `(loss, aux)` with a scalar
            loss, an input that influences the loss is judged by the loss alone.
        *args: Its arguments: pytrees, NNX models or any other objects. A `jax.ShapeDtypeStruct`
            may stand for an array. Nothing is changed.
        argnums: The position of the argument to examine, or several, as in `jax.grad`.
        **kwargs: Its keyword arguments.

    Returns:
        A report to print. Its lists `cut_off`, `partly_blocked`, `unused`, `unexamined` and
        `live` divide the float inputs among them, as paths in the form of `jax.tree_util.keystr`.
        For a bare array, or when `argnums` is a sequence, a path starts with the argument's name.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> def loss(params):
        ...     return params["values"][jnp.argmax(params["scores"])]
        >>> report = rx.diagnose(loss, {"scores": jnp.zeros(3), "values": jnp.ones(3)})
        >>> print(report.cut_off, report.live)
        ["['scores']"] ["['values']"]
    """
    check_function("diagnose", fn)
    positions = _check_argnums(argnums, len(args))

    def is_examined(leaf: Leaf) -> bool:
        return leaf.argument in positions and leaf.trainable and _is_inexact(leaf.value)

    traced = trace(
        fn,
        args,
        kwargs,
        lambda leaf: is_examined(leaf) or isinstance(leaf.value, jax.ShapeDtypeStruct),
    )
    examined = {1 << n: leaf for n, leaf in enumerate(traced.inputs) if is_examined(leaf)}
    if not examined:
        raise ValueError(
            f"argnums={argnums} selects no float arrays, so there is no gradient to look for. "
            "Pass the position of the parameters, and make them an argument if fn closes over them."
        )
    seeds = [Flow(1 << n if 1 << n in examined else 0) for n in range(len(traced.inputs))]
    inputs = {bit: traced.program.main.inputs[bit.bit_length() - 1] for bit in examined}
    planner = Planner(traced.program, list(inputs.values()), traced.groups, forward_mode=False)
    flows = propagate(traced.program, seeds, planner.is_right_already)
    groups = [{v: flows.get(v, Flow()) for v in group} for group in traced.groups]

    def name(leaf: Leaf) -> str:
        if leaf.path and not isinstance(argnums, Sequence):
            return leaf.path.removeprefix(".")
        return traced.name_of(leaf)

    report = _report({name(leaf): bit for bit, leaf in examined.items()}, groups)
    values = {name(leaf): inputs[bit] for bit, leaf in examined.items()}
    return dataclasses.replace(report, blockers=with_advice(report.blockers, values, planner))


def _report(inputs: dict[str, int], groups: list[dict[Value, Flow]]) -> Report:
    """Judges each input by the first group of outputs that it influences."""
    report = Report(cut_off=[], partly_blocked=[], unused=[], unexamined=[], live=[], blockers={})
    totals = [union(outputs.values()) for outputs in groups]
    for path, bit in inputs.items():
        for outputs, total in zip(groups, totals, strict=True):
            if bit & total.live:
                # Predictions and scalar metrics are returned without a gradient on purpose.
                trained = (
                    flow
                    for value, flow in outputs.items()
                    if value.is_inexact and (value.shape or bit & flow.live)
                )
                blockers = _blockers(union(trained), bit, Kind.CHOICE, Kind.THRESHOLD)
                verdict = report.partly_blocked if blockers else report.live
                if not blockers and (blockers := _blockers(total, bit, Kind.UNKNOWN)):
                    verdict = report.unexamined
                break
            blockers = _blockers(total, bit, Kind.CHOICE, Kind.THRESHOLD)
            if blockers := blockers or _blockers(total, bit, Kind.MEANT):
                verdict = report.cut_off
                break
        else:
            verdict = report.unused
        verdict.append(path)
        if blockers:
            report.blockers[path] = blockers
    return report


def _blockers(flow: Flow, bit: int, *kinds: Kind) -> list[Blocker]:
    """In the order of `kinds`, so that a choice comes before the checks around it."""
    found = [b for b, inputs in flow.blocked.items() if inputs & bit and b.kind in kinds]
    return sorted(found, key=lambda blocker: kinds.index(blocker.kind))


def _check_argnums(argnums: int | Sequence[int], count: int) -> set[int]:
    try:
        given = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    except TypeError:
        raise TypeError(f"argnums must be an int or a sequence of them, got {argnums!r}.") from None
    if not all(-count <= position < count for position in given):
        raise ValueError(
            f"argnums={argnums} is out of range for {count} positional arguments. "
            "Pass the arguments after the function, as in diagnose(loss, params, batch)."
        )
    return {position % count for position in given}


def _is_inexact(x: Any) -> bool:
    if hasattr(x, "dtype") and hasattr(x, "shape"):
        return jnp.issubdtype(x.dtype, jnp.inexact)
    return isinstance(x, float | complex)

"""Finds the inputs that can receive no gradient, and the line that blocks each."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import blocked
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.diagnose.blockers import Block, Blocker, Kind, find_blocks
from jax_relax._transforms.diagnose.report import DiscreteStep, Report, measure
from jax_relax._transforms.following.plan import Plan
from jax_relax._transforms.graph.program import Value
from jax_relax._transforms.primitives.discrete import OPS
from jax_relax._transforms.tracing.arguments import Leaf
from jax_relax._transforms.tracing.call import check_function, trace


def diagnose(
    fn: Callable[..., Any], /, *args: Any, argnums: int | Sequence[int] = 0, **kwargs: Any
) -> Report:
    """Reports which inputs of `fn` can receive no gradient, where it dies, and how to fix it.

    `fn` is traced and never run, so the report holds for any values of these shapes. It knows
    argmax and argmin (also in a search over spans or chains), top-k and sort indices, sampling,
    comparisons, rounding, binning, casts, callbacks, `while_loop` and `stop_gradient`, inside any
    of JAX's control flow and transformations. It traces a `custom_vjp` or `custom_jvp` rule, so a
    straight-through is live unless its surrogate ignores the input; a rule that raises when it is
    traced alone is unexamined. A `stop_gradient` beside a live path raises no alarm, and nor do
    predictions or scalar metrics that are returned with the loss.

    Args:
        fn: Any function that `jax.jit` could trace. If it returns `(loss, aux)` with a scalar
            loss, an input that influences the loss is judged by the loss alone.
        *args: Its arguments: pytrees, NNX models or any other objects. A `jax.ShapeDtypeStruct`
            may stand for an array. Nothing is changed. NNX batch statistics, caches and
            intermediates are not examined.
        argnums: The position of the argument to examine, or several, as in `jax.grad`.
        **kwargs: Its keyword arguments.

    Returns:
        A report to print. Its lists `cut_off`, `partly_blocked`, `unused`, `unexamined` and `live`
        divide the float inputs among them, as paths in the form of `jax.tree_util.keystr`, or
        `layers[0].kernel` in an NNX model. For a bare array, or when `argnums` is a sequence, a
        path starts with the argument's name. `report.steps` has each discrete step's place, kind
        and verdict. `report.measure()` runs the gradient, with fixed random weights on an output
        that is not a scalar, and gives each input's norm and share of zero entries.

    Examples:
        >>> import jax.numpy as jnp, jax_relax as rx
        >>> def loss(params):
        ...     return params["values"][jnp.argmax(params["scores"])]
        >>> report = rx.diagnose(loss, {"scores": jnp.zeros(3), "values": jnp.ones(3)})
        >>> print(report.cut_off, report.live)
        ["['scores']"] ["['values']"]
        >>> print(*report.steps[0][1:], report.measure()["['scores']"])
        argmax jumps Measurement(norm=0.0, zeros=1.0)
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
    examined = {n: leaf for n, leaf in enumerate(traced.inputs) if is_examined(leaf)}
    if not examined:
        raise ValueError(
            f"argnums={argnums} selects no float arrays, so there is no gradient to look for. "
            "Pass the position of the parameters, and make them an argument if fn closes over them."
        )

    def name(leaf: Leaf) -> str:
        if leaf.path and not isinstance(argnums, Sequence):
            return leaf.path.removeprefix(".")
        return traced.name_of(leaf)

    paths = {name(leaf): n for n, leaf in examined.items()}
    inputs = {path: traced.program.main.inputs[n] for path, n in paths.items()}
    analysis = Analysis(traced.program, list(inputs.values()), traced.groups)
    report = Report(
        [], [], [], [], [], {}, _steps(analysis), functools.partial(measure, traced, paths)
    )
    found = _sort_inputs(analysis, list(inputs), report)
    advised = _with_advice(analysis, {inputs[path]: blocks for path, blocks in found.items()})
    for path, blocks in found.items():
        report.blockers[path] = list(dict.fromkeys(advised[block.blocker] for block in blocks))
    return report


def _steps(analysis: Analysis) -> list[DiscreteStep]:
    """Those that an input reaches, but not the cast in a continuous `floor(x).astype(int)`."""
    steps = [s for s in analysis.program.steps if not analysis.influenced.isdisjoint(s.inputs)]
    steps = [s for s in steps if any(analysis.group_of(edge[1:]) for edge in blocked(s))]
    steps = list(filter(analysis.is_discrete, steps))
    harmless = (step for step in steps if not analysis.verdict(step).loses_gradient)
    ends = {edge for step in harmless for edge in blocked(step)}
    reached = analysis.influence.without(ends).downstream(analysis.inputs)
    steps = [step for step in steps if not reached.isdisjoint(step.inputs)]
    found = ((str(s.place), analysis.describe(s).operation, analysis.verdict(s)) for s in steps)
    return [DiscreteStep(*each) for each in dict.fromkeys(found)]


def _sort_inputs(analysis: Analysis, paths: list[str], report: Report) -> dict[str, list[Block]]:
    """Puts each path in a list of the report, by the first group of outputs that it influences."""
    blocks, gradients, influence = find_blocks(analysis)
    outputs = [value for group in analysis.groups for value in group]
    live, influenced = (e.spread([v] for v in analysis.inputs) for e in (gradients, influence))
    leads_to = analysis.unstopped.spread(([value] for value in outputs), backwards=True)
    blocks, found = sorted(blocks, key=lambda block: block.blocker.kind), {}

    def blocking(bit: int, targets: list[Value], *kinds: Kind) -> list[Block]:
        bits = sum(1 << n for n, value in enumerate(outputs) if value in targets)
        reaching = influenced if Kind.STOPPED in kinds else live
        chosen = (block for block in blocks if block.blocker.kind in kinds)
        return [b for b in chosen if reaching[b.edge[0]] & bit and leads_to[b.edge[1]] & bits]

    for number, path in enumerate(paths):
        bit = 1 << number
        group = next((g for g in analysis.groups if any(influenced[v] & bit for v in g)), [])
        if any(live[value] & bit for value in group):
            # Predictions and scalar metrics are returned without a gradient on purpose.
            trained = [v for v in group if v.is_inexact and (v.shape or live[v] & bit)]
            lost = blocking(bit, trained, Kind.CHOICE, Kind.THRESHOLD)
            found[path] = lost or blocking(bit, group, Kind.UNKNOWN)
            verdict = (
                report.partly_blocked if lost else report.unexamined if found[path] else report.live
            )
        else:
            kinds = [Kind.CHOICE, Kind.THRESHOLD], [Kind.STOPPED], [Kind.HARMLESS]
            found[path] = next(filter(None, (blocking(bit, group, *some) for some in kinds)), [])
            verdict = report.cut_off if group else report.unused
        verdict.append(path)
    return {path: some for path, some in found.items() if some}


def _with_advice(analysis: Analysis, found: dict[Value, list[Block]]) -> dict[Blocker, Blocker]:
    """Adds `relax` to the fix of each blocker that it would in fact revive."""
    losers: dict[Blocker, tuple[Block, set[Value]]] = {}
    for value, blocks in found.items():
        for block in blocks:  # One line may trace to several steps, of which one stands for all.
            losers.setdefault(block.blocker, (block, set()))[1].add(value)
    advised = {blocker: blocker for blocker in losers}
    if any(blocker.kind <= Kind.THRESHOLD for blocker in losers):
        plan = Plan(analysis, Selection(frozenset(OPS)), forward_mode=False)
        live = plan.gradients.upstream(value for value in analysis.groups[0] if value.is_inexact)
        for blocker, ((_, step, (_, result)), inputs) in losers.items():
            is_revived = step in plan.uses and result in live
            if ops := is_revived and analysis.ops_to_revive(step, inputs, frozenset(["argmax"])):
                options = "" if ops == ("argmax",) else f" with ops={ops}"
                fix = f"{blocker.fix}; or wrap the function in rx.relax{options}"
                advised[blocker] = dataclasses.replace(blocker, fix=fix)
    return advised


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

"""Gives the discrete steps of a function a gradient, without an edit to the function."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax

from jax_relax._core.arguments.axes import ClassAxes
from jax_relax._core.arguments.checks import check_flag, working_dtype
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.runtime.jax_internals import without_scan3
from jax_relax._core.temperature import Temperature
from jax_relax._methods.names import METHODS, as_method
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import check_temperature
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.selection import Selection
from jax_relax._transforms.following.plan import Plan
from jax_relax._transforms.following.surrogates import Scope
from jax_relax._transforms.graph.program import Value
from jax_relax._transforms.primitives.discrete import Relaxation
from jax_relax._transforms.relax.interpreter import Reviver
from jax_relax._transforms.relax.warning import warn_if_differentiated
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.call import check_function, is_traced, trace

P = ParamSpec("P")
T = TypeVar("T")


def relax(
    fn: Callable[P, T],
    *,
    method: str | Method = "softmax",
    temperature: Temperature | None = None,
    forward_mode: bool = False,
    ops: str | Iterable[str] = ("argmax",),
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] = (),
) -> Callable[P, T]:
    """`fn` with the same values, in which discrete steps have a straight-through gradient.

    | `ops` | Step | Has the gradient of |
    |---|---|---|
    | `"argmax"` | `argmax`, `argmin`, `jax.random.categorical` | `one_hot` |
    | `"top_k"` | the indices of `top_k`, `approx_max_k` | `gather_top_k` |
    | `"sort"` | `argsort`, `sort_key_val`; `argsort(argsort(x))` | `sort_by`; `rank`, by softmax |
    | `"compare"` | `>`, `heaviside`, `sign`, `copysign` | `greater`, `gate`, `sign` |
    | | `x == x.max(axis)`; `digitize`, `searchsorted` | `one_hot`; `digitize` |
    | `"round"` | `round`, `floor`, `ceil`, `trunc`, `//`, an integer cast | `round` |
    | | `sign` | `sign` |
    | `"sample"` | `jax.random.bernoulli`; `choice` | `gate(logit(p))`; `one_hot(log(p))` |
    | | sampling without replacement | `gather_top_k` of the noisy logits |

    Only a step that jumps is revived; `diagnose(fn, ...).steps` has each one's verdict. The values
    of `sort` and `top_k` keep JAX's gradient. Softmax and sigmoid keep order, so a step after one
    takes the logits before it: `sigmoid(x) > 0.5` has the gradient of `x > 0`.

    A result is followed through reshapes, buffers, `jit`, `vmap`, `checkpoint`, `cond` and `scan`
    until it becomes a float:

    - What comes of an index, by arithmetic, comparisons, reads or `switch`, has the gradient of
      `gather` over its value for each class. A write has that of `x + one_hot * (written - x)`.
      Up to four choices in one integer add their gradients, each with the others held.
    - Flags combine as `a * b`, `a + b - a * b` and `1 - a`, and one that occurs twice counts once.
      `jnp.where` and `cond` have the gradient of `where`; only the branch taken gets a cotangent.
    - A count or a rounded number does arithmetic in floats, and reads as in `take`.

    A revived path adds no NaN. A class whose result is not finite counts as no change, an infinite
    slope counts as none, and reverse mode drops any other cotangent that is not finite.

    A crop, or a table of integers with a row for each query, is read for every class. A use of
    `argsort` other than a read or a rank builds the N x N permutation matrix. Under `vmap`, the
    edges of `searchsorted` must have their batch axes first.

    Args:
        fn: Any function that `jax.jit` could trace. Arguments that are not traced stay as they
            are, and changes to the state of NNX arguments are kept.
        method: A method that draws no noise: `"softmax"`, `"sparsemax"`, `"entmax15"` or a
            `Method`.
        temperature: As in `one_hot`, for every step. It may be traced or learned. None gives each
            step the default of its function above: `"auto"` for an order, and 1 for the rest.
        forward_mode: As in `one_hot`.
        ops: The kinds of step to revive, or `"all"`.
        only: If given, the places at which to revive them: `"model.py:12"` as `diagnose` prints
            it, a file, or the name of a `jax.named_scope`.
        skip: Places at which not to. In either, a place with no discrete step is an error.

    Returns:
        A function of the same arguments. When it is differentiated, a `UserWarning` names the line
        and the next step if an input is still cut off, or if an index could not be followed.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def pick(scores):
        ...     return jnp.array([10.0, 30.0])[jnp.argmax(scores)]
        >>> print(jax.grad(pick)(jnp.zeros(2)))
        [0. 0.]
        >>> print(*jax.value_and_grad(rx.relax(pick))(jnp.zeros(2)))
        10.0 [-5.  5.]
        >>> print(jax.grad(rx.relax(lambda x: jnp.where(x > 1, 5.0, 3.0), ops="compare"))(1.0))
        0.5
    """
    check_function("relax", fn)
    checked_method, forward_mode = _check_method(method), check_flag("forward_mode", forward_mode)
    if temperature is not None:
        check_temperature(temperature, ClassAxes(np.shape(temperature), axes=()))
    selection = Selection.check(ops, only, skip)

    # The attributes of a callable object, such as the layers of a model, are not copied.
    @functools.wraps(fn, updated=())
    def relaxed(*args: P.args, **kwargs: P.kwargs) -> T:
        with without_scan3():
            return run(*args, **kwargs)

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        is_eager = not _is_staged()
        traced = trace(fn, args, kwargs, is_eager=is_eager)
        selection.check_against(traced.program)
        names = traced.traced_floats()
        # Concrete scores still give a learned temperature its gradient.
        floats = [value for value in traced.program.constants if value.is_inexact]
        inputs = floats if is_traced((checked_method, temperature)) else list(names)
        plan = Plan(Analysis(traced.program, inputs, traced.groups), selection, forward_mode)
        warn_if_differentiated(plan, names)
        main = traced.program.main
        if is_eager and not plan.uses:
            arrays = traced.replay()
        else:
            scope = Scope(plan.tracker.facts, _relaxation(plan, checked_method, temperature))
            with recording.switched(False):  # Each revived step is marked once, at its own line.
                Reviver(plan).run(main, scope)
            arrays = scope.arrays
            if is_eager and not any(step.eqn.effects for step in main.steps):
                # The equations one by one may round differently from the calls that held them.
                arrays = {v: _with_derivatives(v, x, arrays[v]) for v, x in traced.replay().items()}
        result, changes = jax.tree.map(
            lambda x: arrays[x] if isinstance(x, Value) else x, (traced.result, traced.changes)
        )
        traced.arguments.update(changes)
        return result

    return relaxed


def _check_method(method: str | Method) -> Method:
    method = as_method(method)
    if method.needs_key:
        names = ", ".join(repr(name) for name, known in METHODS.items() if not known.needs_key)
        raise ValueError(
            f"relax takes a deterministic method, but {type(method).__name__} draws noise. Pass "
            f"one of {names}, or call rx.gather or rx.one_hot with this method and a key."
        )
    return method.checked()


def _relaxation(plan: Plan, method: Method, temperature: Temperature | None) -> Relaxation:
    forward_mode = plan.forward_mode

    def guarded(x: Any) -> Any:
        return guards.finite(x, forward_mode=forward_mode) if is_traced(x) else x

    dtype = working_dtype(*(value.aval.dtype for value in plan.scores if value.is_inexact))
    return Relaxation(jax.tree.map(guarded, method), guarded(temperature), forward_mode, dtype)


def _is_staged() -> bool:
    """Whether operations are being recorded, as under `jit`: even one on a constant then is."""
    return is_traced(lax.neg(np.float32(0)))


def _with_derivatives(output: Value, exact: Any, revived: Any) -> Any:
    return rules.stand_in(lax.stop_gradient(exact), revived) if output.is_inexact else exact

"""Gives each argmax of a function a gradient, without an edit to the function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_relax._core import rules
from jax_relax._core.axes import ClassAxes
from jax_relax._core.checks import check_flag, check_temperature, working_dtype
from jax_relax._core.jax_internals import without_scan3
from jax_relax._methods.names import METHODS, as_method
from jax_relax._methods.protocol import Method
from jax_relax._transforms.program.graph import Value
from jax_relax._transforms.program.tracing import Trace, check_function, is_traced, trace, values_in
from jax_relax._transforms.relaxation.facts import Lost, Role
from jax_relax._transforms.relaxation.interpreter import Interpreter
from jax_relax._transforms.relaxation.refusal import refusal
from jax_relax._transforms.relaxation.shadows import Relaxation
from jax_relax._transforms.relaxation.tracking import Plan, make_plan

P = ParamSpec("P")
T = TypeVar("T")


def relax(
    fn: Callable[P, T],
    *,
    method: str | Method = "softmax",
    temperature: ArrayLike = 1.0,
    forward_mode: bool = False,
) -> Callable[P, T]:
    """`fn` with the same values, in which each argmax and argmin has a straight-through gradient.

    The index is followed through reshapes, `jit`, `vmap`, `checkpoint`, `cond` and `scan`, and
    takes the gradient that the explicit function would have:

    | Use of `i = jnp.argmax(scores)` | Gradient |
    |---|---|
    | `values[i]`, `jnp.take`, `take_along_axis`, an embedding | `gather(values, scores)` |
    | `jax.nn.one_hot(i, n)`, `i[..., None] == jnp.arange(n)` | `one_hot(scores)` |
    | `i.astype(float)` | `argmax(scores)` |

    An index that is only returned, or compared with labels, is left alone. So is one whose scores
    pass through `stop_gradient`, and any inside a custom derivative rule.

    Args:
        fn: Any function that `jax.jit` could trace. Arguments that are not traced stay as they
            are, and changes to the state of NNX arguments are kept.
        method: A method that draws no noise: `"softmax"`, `"sparsemax"`, `"entmax15"` or a
            `Method`.
        temperature: As in `one_hot`, for every choice. It may be traced or learned.
        forward_mode: As in `one_hot`.

    Returns:
        A function of the same arguments. It raises a `ValueError` that names the line if any
        other use of an index reaches a float output, or if the choice is inside a `while_loop`.

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> def pick(scores):
        ...     return jnp.array([10.0, 30.0])[jnp.argmax(scores)]
        >>> print(jax.grad(pick)(jnp.zeros(2)))
        [0. 0.]
        >>> print(*jax.value_and_grad(rx.relax(pick))(jnp.zeros(2)))
        10.0 [-5.  5.]
    """
    check_function("relax", fn)
    checked_method, forward_mode = _check_method(method), check_flag("forward_mode", forward_mode)
    check_temperature(temperature, ClassAxes(np.shape(temperature), axes=()))

    # The attributes of a callable object, such as the layers of a model, are not copied.
    @functools.wraps(fn, updated=())
    def relaxed(*args: P.args, **kwargs: P.kwargs) -> T:
        with without_scan3():
            return run(*args, **kwargs)

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        traced = trace(fn, args, kwargs)
        plan = _checked_plan(traced)

        def interpret() -> tuple[T, dict[Any, Any]]:
            choices = (step for step, use in plan.uses.items() if use.role is Role.CHOOSE)
            dtype = working_dtype(*(step.inputs[0].aval.dtype for step in choices))
            scope = Interpreter(plan, Relaxation(checked_method, temperature, forward_mode, dtype))
            scope.run(traced.program.main)
            return jax.tree.map(
                lambda leaf: scope.arrays[leaf] if isinstance(leaf, Value) else leaf,
                (traced.result, traced.changes),
            )

        constants = [value.constant for value in traced.program.constants]
        if not _is_staged():
            # Run eagerly, a function such as `jnp.mean` is compiled whole, and rounds differently
            # from its equations one by one. Only `fn` itself gives the same bits.
            if not plan.uses or not is_traced((constants, checked_method, temperature)):
                return fn(*args, **kwargs)
            if not any(step.eqn.effects for step in traced.program.main.steps):
                surrogate = interpret()[0]
                return jax.tree.map(
                    _with_derivatives, traced.result, fn(*args, **kwargs), surrogate
                )
        result, changes = interpret()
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


def _checked_plan(traced: Trace) -> Plan:
    plan = make_plan(traced.program)
    for value in values_in(traced.result):
        if value.is_inexact and isinstance(fact := plan.facts.get(value), Lost):
            raise refusal(fact)
    return plan


def _is_staged() -> bool:
    """Whether operations are being recorded, as under `jit`: even one on a constant then is."""
    return is_traced(lax.neg(np.float32(0)))


def _with_derivatives(output: Any, exact: Any, surrogate: Any) -> Any:
    if isinstance(output, Value) and output.is_inexact:
        return rules.stand_in(lax.stop_gradient(exact), surrogate)
    return exact

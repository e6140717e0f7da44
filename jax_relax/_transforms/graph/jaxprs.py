"""What the transforms need from JAX beyond its public API: the insides of a jaxpr.

JAX may change any of it in any release. `tests/transforms/test_jaxprs.py` holds each to account.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn as Eqn
from jax.extend.core import Literal as Literal
from jax.extend.core import find_top_trace

# The names of the jitted helpers that some of JAX's functions trace to.
BERNOULLI, GUMBEL, UNIFORM, LOG_SOFTMAX = "_bernoulli", "_gumbel", "_uniform", "log_softmax"
ACTIVATIONS = frozenset({"leaky_relu", "elu", "selu", "celu", "hard_tanh"})
CONTINUOUS = ACTIVATIONS | {"_interp", "sinc", "hypot"}
POISSON, CLIP = "_poisson", "clip"
DIVISIONS = frozenset({"remainder", "floor_divide", "divmod"})

_KEPT = "kept for replay"


def read(eqn: Eqn) -> tuple[str, dict[str, Any]]:
    """The primitive's name and parameters, alike in all of JAX's versions."""
    name, params = eqn.primitive.name, eqn.params
    if "_prim" in params:  # One primitive stands for many newer ones, each of which is an object.
        name, params = type(params["_prim"]).__name__, params["_prim"].params
    if "traced" in params and len(params["traced"].jaxpr.invars) == len(eqn.invars):
        return name, {**params, "jaxpr": params["traced"].jaxpr}
    body = params.get("call_jaxpr") or params.get("call")
    return name, {**params, "jaxpr": body} if body else params


def programs_in(x: Any) -> Iterator[Any]:
    """The jaxprs among an equation's parameters."""
    if hasattr(x, "eqns"):
        yield x
    elif hasattr(x, "jaxpr"):
        yield from programs_in(x.jaxpr)
    elif isinstance(x, dict | tuple | list):
        for item in x.values() if isinstance(x, dict) else x:
            yield from programs_in(item)


def bind(eqn: Eqn, traceback: Any, args: tuple[Any, ...]) -> list[Any]:
    """Runs an equation, as if from `traceback`."""
    with located(eqn, traceback), context(eqn):
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def located(eqn: Eqn, traceback: Any) -> Any:
    """Gives new equations this `traceback`, and the named scopes of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    return source_info_util.user_context(traceback, name_stack=names)


def checkpointed(eqn: Eqn, body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, under a checkpoint like this one."""
    params = read(eqn)[1]
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=params["policy"])


def context(eqn: Eqn) -> Any:
    """Restores the settings that an equation was traced under, such as the mesh."""
    return eqn.ctx.manager


def traceback_of(eqn: Eqn) -> Any:
    """The frames that made an equation, from the innermost; or None."""
    return eqn.source_info.traceback


def scopes_of(eqn: Eqn) -> list[str]:
    """The names of the `jax.named_scope` blocks around an equation, within its own jaxpr."""
    entries = eqn.source_info.name_stack.stack
    return [entry.name for entry in entries if type(entry).__name__ == "Scope"]


def signature(eqn: Eqn) -> Hashable:
    """Equal for equations that do the same to their operands."""
    return eqn.primitive, *sorted(eqn.params.items())


def file_of(jaxpr: Any) -> str:
    """Where the function that was traced is defined."""
    return jaxpr.debug_info.func_filename or ""


@contextlib.contextmanager
def keeping_calls() -> Iterator[None]:
    """Keeps the calls that the current trace would inline, such as that of `jnp.mean`.

    Outside `jit` each is compiled whole, and rounds differently from its equations one by one.
    With them, a replay of the jaxpr has the bits of the function, which need not be called again.
    """
    trace = find_top_trace(())
    original: Any = type(trace)
    trace.__class__ = _keeping_calls(original)
    try:
        yield
    finally:
        trace.__class__ = original


def is_kept(eqn: Eqn) -> bool:
    """Whether it is a call that `keeping_calls` has kept."""
    return eqn.params.get("name") == _KEPT


def inlined(eqn: Eqn, call: Eqn) -> Eqn:
    """An equation of a kept call, as if it had been traced in place of that."""
    return eqn.replace(source_info=call.source_info)


@functools.cache
def _keeping_calls(original: Any) -> Any:
    # A flag in some versions of JAX, and an enum in others.
    examples: Any = jax.numpy.sin, jax.jit(abs)
    inline, outline = (function.trace(0.0)._params["inline"] for function in examples)

    def process_primitive(trace: Any, primitive: Any, args: Any, params: dict[str, Any]) -> Any:
        if "inline" in params and params["inline"] == inline:
            params = {**params, "inline": outline, "name": _KEPT}
        return original.process_primitive(trace, primitive, args, params)

    return type("Trace", (original,), {"__slots__": (), "process_primitive": process_primitive})

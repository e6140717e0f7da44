"""What the transforms need from JAX beyond its public API: the insides of a jaxpr.

JAX may change any of it in any release. `tests/transforms/test_jaxprs.py` holds each to account.
"""

from collections.abc import Iterator
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn as Eqn
from jax.extend.core import Literal as Literal

# The parameters that are read, by primitive. A step has no others.
PARAMS = {
    "jit": ("jaxpr", "name"),
    "call": ("call_jaxpr",),
    "checkpoint": ("jaxpr", "policy", "prevent_cse"),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
    "custom_vmap_call": ("call",),
    "shard_map": ("jaxpr", "mesh", "check_vma"),
    "cond": ("branches",),
    "scan": ("jaxpr", "length", "reverse", "unroll"),
    "while": ("cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"),
    "argmax": ("axes",),
    "argmin": ("axes",),
    "sort": ("num_keys",),
    "gather": ("dimension_numbers", "mode", "slice_sizes"),
    "dynamic_slice": ("slice_sizes",),
    "iota": ("dimension",),
    "concatenate": ("dimension",),
    "broadcast_in_dim": ("broadcast_dimensions",),
    "reshape": ("dimensions",),
}

# These hold a jaxpr, and their derivative does not depend on its being smooth.
NEED_NO_OPENING = frozenset(
    {
        *("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"),
        *("custom_linear_solve", "custom_root"),
    }
)

# The names of the jitted helpers that some of JAX's functions trace to.
ONE_HOT, WHERE, REMAINDER, HEAVISIDE = "_one_hot", "_where", "remainder", "heaviside"
BINNING = ("digitize", "searchsorted")

# One name for what JAX's versions and flags spell differently. The capitalised ones are classes.
_ALIASES = {
    **dict.fromkeys(["closed_call", "core_call", "eval_jaxpr"], "call"),
    **dict.fromkeys(["remat2", "RematTraced"], "checkpoint"),
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomRoot": "custom_root",
    "CheckpointName": "name",
    "SearchSorted": "searchsorted",
}

UNKNOWN = "unknown:"  # Before the name of a primitive that holds a program we cannot open.


def read(eqn: Eqn) -> tuple[str, dict[str, Any]]:
    """The primitive's name, and those of its parameters that `PARAMS` lists."""
    name, params = _unwrapped(eqn)
    name = _ALIASES.get(name, name)
    if "traced" in params and len(params["traced"].jaxpr.invars) == len(eqn.invars):
        params = {**params, "call_jaxpr": params["traced"].jaxpr}
    if name == "call" and "jaxpr" in params:
        params = {"call_jaxpr": params["jaxpr"]}
    if name == "checkpoint":
        params = {"prevent_cse": True, **params}  # Missing under `jax_remat3` in jax 0.10.
    is_known = name in NEED_NO_OPENING or (name in PARAMS and {*PARAMS[name]} <= {*params})
    if not is_known and any(_programs_in(params)):
        return UNKNOWN + name, {}
    return name, {key: params[key] for key in PARAMS.get(name, ())}


def names_within(eqn: Eqn) -> set[str]:
    """The primitives in every program that an equation holds, at any depth."""
    inner = [e for program in _programs_in(_unwrapped(eqn)[1]) for e in program.eqns]
    return {name for e in inner for name in (read(e)[0], *names_within(e))}


def bind(eqn: Eqn, traceback: Any, args: tuple[Any, ...]) -> list[Any]:
    """Runs an equation, as if from `traceback`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(traceback, name_stack=names), context(eqn):
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def context(eqn: Eqn) -> Any:
    """Restores the settings that an equation was traced under, such as the mesh."""
    return eqn.ctx.manager


def traceback_of(eqn: Eqn) -> Any:
    """The frames that made an equation, from the innermost; or None."""
    return eqn.source_info.traceback


def file_of(jaxpr: Any) -> str:
    """Where the function that was traced is defined."""
    return jaxpr.debug_info.func_filename or ""


def _unwrapped(eqn: Eqn) -> tuple[str, dict[str, Any]]:
    """One primitive stands for many of JAX's newer ones, each of which is an object."""
    if eqn.primitive.name == "call_hi_primitive":
        return type(eqn.params["_prim"]).__name__, eqn.params["_prim"].params
    return eqn.primitive.name, eqn.params


def _programs_in(x: Any) -> Iterator[Any]:
    if hasattr(x, "eqns"):
        yield x
    elif hasattr(x, "jaxpr"):
        yield from _programs_in(x.jaxpr)
    elif isinstance(x, dict | tuple | list):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _programs_in(item)

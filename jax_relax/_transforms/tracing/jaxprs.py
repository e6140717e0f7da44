"""What the transforms need from JAX beyond its public API: the insides of a jaxpr.

JAX may change any of it in any release. `tests/transforms/test_jaxprs.py` holds each to account.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn as Eqn
from jax.extend.core import Literal as Literal

_SCATTERS = ("scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")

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
    **dict.fromkeys(["argmax", "argmin"], ("axes",)),
    **dict.fromkeys(["reduce_sum", "reduce_prod", "reduce_max", "reduce_min"], ("axes",)),
    **dict.fromkeys(["reduce_and", "reduce_or"], ("axes",)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin"], ("axis",)),
    **dict.fromkeys(["top_k", "stack", "unstack"], ("axis",)),
    "approx_top_k": ("reduction_dimension", "is_max_k"),
    "sort": ("dimension", "num_keys"),
    "gather": ("dimension_numbers", "fill_value", "mode", "slice_sizes"),
    "dynamic_slice": ("slice_sizes",),
    **dict.fromkeys(["scatter", *_SCATTERS], ("dimension_numbers", "mode")),
    "dot_general": ("dimension_numbers", "precision"),
    **dict.fromkeys(["iota", "concatenate"], ("dimension",)),
    "broadcast_in_dim": ("broadcast_dimensions",),
    **dict.fromkeys(["reshape", "rev"], ("dimensions",)),
    "transpose": ("permutation",),
}

# These hold a jaxpr, and their derivative does not depend on its being smooth.
NEED_NO_OPENING = frozenset({"custom_linear_solve", "custom_root"})

# The names of the jitted helpers that some of JAX's functions trace to.
ONE_HOT, WHERE, HEAVISIDE = "_one_hot", "_where", "heaviside"
BERNOULLI, GUMBEL, UNIFORM = "_bernoulli", "_gumbel", "_uniform"
DIGITIZE, SEARCHSORTED = "digitize", "searchsorted"
DIVISIONS = frozenset({"remainder", "floor_divide", "divmod"})

# One name for what JAX's versions and flags spell differently. The capitalised ones are classes.
_ALIASES = {
    **dict.fromkeys(["closed_call", "core_call", "eval_jaxpr"], "call"),
    **dict.fromkeys(["remat2", "RematTraced"], "checkpoint"),
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "CustomRoot": "custom_root",
    "CheckpointName": "name",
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


def checkpointed(params: dict[str, Any], body: Callable[..., Any]) -> Callable[..., Any]:
    """`body`, under a checkpoint like the one that has these parameters."""
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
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

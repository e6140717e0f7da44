"""What the functions need from JAX beyond its public API. The transforms' part is in `jaxprs.py`.

If JAX drops a flag or an attribute that is read here, a call may raise or take more memory, but
its result stays right.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import find_top_trace


def can_transpose_checkpoints() -> bool:
    """False under `jax_remat3` in jax 0.10 to 0.12, and once that flag is gone."""
    return not getattr(jax.config, "jax_remat3", True)


def without_scan3() -> contextlib.AbstractContextManager[Any]:
    """For tracing a loop. Under `jax_scan3`, a scan has no gradient or vmap in jax 0.10 to 0.12."""
    return _turned_off("jax_scan3")


def _turned_off(name: str) -> contextlib.AbstractContextManager[Any]:
    flag = getattr(jax.config, "_value_holders", {}).get(name)
    return contextlib.nullcontext() if flag is None else flag(False)


def is_mapped(x: Any) -> bool:
    """Whether a `vmap` maps over `x`, with nothing but derivatives between."""
    while hasattr(x, "primal"):
        x = x.primal
    return getattr(x, "batch_dim", None) is not None


def is_mapped_directly(x: Any) -> bool:
    """Whether the innermost transformation is a `vmap`, and maps over `x`."""
    return hasattr(x, "batch_dim") and is_mapped(x) and x._trace is find_top_trace(())


def without_closure(function: Callable[..., Any], *examples: Any) -> tuple[Callable[..., Any], Any]:
    """The function as a pytree of the arrays that it closes over, and its result's shapes.

    `jax.closure_convert` would leave traced integers and keys inside.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def run(closure: list[Any], *args: Any) -> Any:
        results = jax.core.eval_jaxpr(jaxpr, closure, *args)
        return jax.tree.unflatten(structure, map(jnp.asarray, results))

    return jax.tree_util.Partial(run, list(traced.consts)), shapes

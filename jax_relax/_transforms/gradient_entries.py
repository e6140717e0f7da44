"""Matches what a `grad_fn` returns to the parameters of its function."""

import inspect
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._core.arguments.checks import broadcasts_to, is_boxed, is_inexact
from jax_relax._core.derivatives.rules import batched_like


def is_array(leaf: Any) -> bool:
    """Whether a leaf is an array, as opposed to a Python number, string or other option."""
    return isinstance(leaf, Array | np.ndarray)


def positional_names(bound: inspect.BoundArguments) -> list[str]:
    """A name for each of `bound.args`."""
    names = []
    for name, value in bound.arguments.items():
        starred = bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
        names += [f"{name}[{i}]" for i in range(len(value))] if starred else [name]
    return names[: len(bound.args)]


def match_gradients(
    returned: Any, names: Sequence[str], args: Sequence[Any], value: Any
) -> list[Array | None]:
    """One cotangent, or None, for each array among the leaves of `args`."""
    shapes = [leaf.shape for leaf in jax.tree.leaves((args, value)) if is_array(leaf)]
    cotangents = []
    for name, arg, entry in zip(names, args, _entries(returned, names, args), strict=True):
        leaves = jax.tree.leaves_with_path(arg)
        for (path, leaf), gradient in zip(leaves, _per_leaf(name, arg, entry), strict=True):
            if is_array(leaf):
                cotangents.append(_fit(name + jax.tree_util.keystr(path), leaf, gradient, shapes))
    return cotangents


def _entries(returned: Any, names: Sequence[str], args: Sequence[Any]) -> list[Any]:
    """One entry per positional parameter."""
    numeric = [
        any(is_array(x) or isinstance(x, numbers.Number | np.bool_) for x in jax.tree.leaves(arg))
        for arg in args
    ]
    required = max((i + 1 for i, counts in enumerate(numeric) if counts), default=0)
    structure: Any = jax.tree.structure(returned)
    is_first_arg = required == 1 and structure == jax.tree.structure(args[0])
    several = isinstance(returned, tuple | list) and not is_first_arg
    entries = list(returned) if several else [returned]
    if not required <= len(entries) <= len(args):
        missing = ", ".join(names[len(entries) : required])
        fix = f"Add an entry for {missing}" if missing else "Remove the extra entries"
        raise ValueError(
            f"grad_fn returned {len(entries)} gradient(s) for the positional parameters "
            f"({', '.join(names)}). {fix}: it must return one for each, with None for any that "
            "needs none. Keyword-only parameters take no entry."
        )
    return entries + [None] * (len(args) - len(entries))


def _per_leaf(name: str, arg: Any, entry: Any) -> list[Any]:
    """The entry's gradient for each leaf of `arg`. A None covers the whole subtree below it."""

    def spread(gradient: Any, subtree: Any) -> list[Any]:
        structure: Any = jax.tree.structure(subtree)
        is_one_array = is_boxed(subtree) or jax.tree_util.treedef_is_leaf(structure)
        if gradient is not None and not is_one_array:
            raise ValueError("One gradient was given for several leaves.")
        return [gradient] * structure.num_leaves

    gradients, structure = jax.tree.flatten(entry, is_leaf=lambda x: x is None)
    try:
        pairs = zip(gradients, structure.flatten_up_to(arg), strict=True)  # type: ignore[attr-defined]
        return [leaf for gradient, subtree in pairs for leaf in spread(gradient, subtree)]
    except ValueError as error:
        raise ValueError(
            f"grad_fn returned {structure} for parameter {name}, which is "
            f"{jax.tree.structure(arg)}. Return a gradient with the parameter's structure."
        ) from error


def _fit(name: str, x: Array, gradient: Any, shapes: list[tuple[int, ...]]) -> Array | None:
    """The gradient in the shape and dtype of `x`, summed over the axes it was broadcast on."""
    if gradient is None or not is_inexact(x):
        return None
    gradient = jnp.asarray(gradient)
    # An axis that no input or output has cannot come from broadcasting, so it is a mistake.
    explained = all(
        any(len(shape) >= back and shape[-back] == size for shape in shapes)
        for back, size in enumerate(reversed(gradient.shape), start=1)
    )
    if not (explained and broadcasts_to(x.shape, gradient.shape)):
        raise ValueError(
            f"grad_fn returned shape {gradient.shape} for parameter {name}, which has shape "
            f"{x.shape}. Return that shape, or the one that {name} was broadcast to."
        )
    dtype = gradient.dtype if is_inexact(gradient) else x.dtype
    # Transposing the broadcast also sums over devices, for a value replicated under shard_map.
    zero, gradient = jnp.zeros_like(x), gradient.astype(dtype)
    transpose = jax.linear_transpose(
        lambda x: batched_like(jnp.broadcast_to(x.astype(dtype), gradient.shape), gradient), zero
    )
    return transpose(batched_like(gradient, zero))[0]

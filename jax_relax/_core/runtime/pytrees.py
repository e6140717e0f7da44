"""Registers the subclasses of a base as pytrees."""

import dataclasses
from typing import Any

import jax


def register(cls: type) -> None:
    """Registers a class that will be a dataclass. Fields with `static` metadata are not leaves."""
    # Not `register_dataclass`: jax 0.10 to 0.12 find the structures of two such classes equal when
    # their fields are alike, and a jit cache then now and again runs the wrong one.
    jax.tree_util.register_pytree_with_keys(cls, _flatten, _unflatten)


def _flatten(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    fields = dataclasses.fields(node)
    names = tuple(f.name for f in fields if not f.metadata.get("static"))
    static = tuple((f.name, getattr(node, f.name)) for f in fields if f.name not in names)
    children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in names]
    return children, (type(node), names, static)


def _unflatten(structure: Any, children: Any) -> Any:
    # Gradients and tracers are rebuilt through here, so no `__post_init__` may judge them.
    cls, names, static = structure
    node = object.__new__(cls)
    for name, value in (*zip(names, children, strict=True), *static):
        object.__setattr__(node, name, value)
    return node

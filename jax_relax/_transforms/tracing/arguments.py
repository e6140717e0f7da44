"""Takes the arguments of a call apart into named leaves, NNX objects included.

An NNX object may share variables and change them, which its pytree form does not show. It is split
and merged as a graph, without importing Flax: whoever holds one has imported it already.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax


class Leaf(NamedTuple):
    """An array, or anything else that is not a container."""

    argument: int
    path: str
    value: Any
    trainable: bool = True


class Arguments:
    """A sequence of pytrees, in which any leaf may be an NNX object."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.count = len(arguments)
        self._nnx = cast(Any, sys.modules.get("flax.nnx"))
        keyed, self._structure = jax.tree.flatten_with_path(arguments, is_leaf=self._is_object)
        items = [Leaf(path[0].idx, jax.tree_util.keystr(path[1:]), item) for path, item in keyed]
        self._is_object_at = [self._is_object(item.value) for item in items]
        owners = [item for item in items if self._is_object(item.value)]
        self._objects = [owner.value for owner in owners]
        self.leaves = [item for item in items if not self._is_object(item.value)]
        if owners:
            self._graph, self._state = self._nnx.split(self._objects)
            self.leaves += self._state_leaves(owners)

    def rebuild(self, values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The arguments with `values` as their leaves, and the copies of NNX objects among them."""
        copies = []
        if self._objects:
            copies = self._nnx.merge(self._graph, self._state_from(values), copy=True)
        plain, objects = iter(values), iter(copies)
        items = [next(objects if is_object else plain) for is_object in self._is_object_at]
        return jax.tree.unflatten(self._structure, items), copies

    def changes(self, copies: list[Any], values: Sequence[Any]) -> dict[Any, Any]:
        """The variables of `copies` that no longer hold the `values` they were built with."""
        if not copies:
            return {}

        def contents(variable: Any) -> list[int]:
            return list(map(id, jax.tree.leaves(variable)))

        before = dict(self._nnx.to_flat_state(self._state_from(values)))
        after = self._nnx.to_flat_state(self._nnx.state(copies))
        return {path: new for path, new in after if contents(new) != contents(before.get(path))}

    def update(self, changes: dict[Any, Any]) -> None:
        """Writes `changes` to the caller's own objects."""
        if changes:
            self._nnx.update(self._objects, self._nnx.from_flat_state(changes))

    def _is_object(self, x: Any) -> bool:
        return self._nnx is not None and isinstance(x, self._nnx.Pytree | self._nnx.Variable)

    def _state_from(self, values: Sequence[Any]) -> Any:
        plain = self._is_object_at.count(False)
        return jax.tree.unflatten(jax.tree.structure(self._state), values[plain:])

    def _state_leaves(self, owners: list[Leaf]) -> list[Leaf]:
        nnx, leaves = self._nnx, []
        for keys, variable in jax.tree.leaves_with_path(self._state, is_leaf=self._is_object):
            position, *names = (key.key for key in keys)
            owner = owners[position]
            path = owner.path + "".join(f"[{n}]" if isinstance(n, int) else f".{n}" for n in names)
            trainable = not isinstance(variable, nnx.BatchStat | nnx.Cache | nnx.Intermediate)
            for inner, value in jax.tree.leaves_with_path(variable):
                name = path + jax.tree_util.keystr(inner[1:])
                leaves.append(Leaf(owner.argument, name, value, trainable))
        return leaves

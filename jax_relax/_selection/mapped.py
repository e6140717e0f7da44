"""Takes the axis of a `vmap` in chunks, as a `Stream` takes its own queries."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_relax._core.arguments.checks import is_inexact
from jax_relax._core.derivatives import rules
from jax_relax._core.runtime import platforms
from jax_relax._core.runtime.jax_internals import is_mapped, is_mapped_directly, without_scan3
from jax_relax._selection.stream import by_platform
from jax_relax._selection.tables import PyTree

Leaves = list[Array | None]


@dataclasses.dataclass(frozen=True)
class MappedChunks:
    """Calls functions whose first argument, the queries, may be mapped over.

    A `custom_vmap` has no gradient, so each goes where `vmap` is the next to see it.
    """

    scores_each: int
    scores_per_chunk: int | None
    forward_mode: bool

    def call(self, run: Callable[..., PyTree], *args: Any) -> PyTree:
        if self.forward_mode or is_mapped_directly(args[0]) or not is_mapped(args[0]):
            return self._under_vmap(run, *args)
        return self._under_grad(run, *args)

    def _under_grad(self, run: Callable[..., PyTree], *args: Any) -> PyTree:
        """Makes a call of each pass, for the `vmap` around the gradient to take in chunks."""
        leaves, structure = jax.tree.flatten(args)

        def of_leaves(leaves: Leaves) -> PyTree:
            return run(*jax.tree.unflatten(structure, leaves))

        # Through `vjp`, since only its forward pass has derivatives in both modes.
        def value(_: Array, varied: Leaves, fixed: Leaves) -> PyTree:
            return jax.vjp(lambda varied: of_leaves(_merged(varied, fixed)), varied)[0]

        def pullback(_: Array, varied: Leaves, fixed: Leaves, cotangents: list[Array]) -> Leaves:
            def floats(varied: Leaves) -> list[Array]:
                return list(filter(is_inexact, jax.tree.leaves(of_leaves(_merged(varied, fixed)))))

            return jax.vjp(floats, varied)[1](cotangents)[0]

        def forward(leaves: list[Any]) -> tuple[PyTree, Any]:
            # Only these get a cotangent: that of the keys would be a whole table for each query.
            varied = [x.value if x.perturbed and is_inexact(x.value) else None for x in leaves]
            inputs = leaves[0].value, varied, [x.value for x in leaves]
            return self._under_vmap(value, *inputs), inputs

        def backward(inputs: Any, cotangent: PyTree) -> tuple[Leaves]:
            cotangents = [_as_array(x) for x in jax.tree.leaves(cotangent) if is_inexact(x)]
            return (self._under_vmap(pullback, *inputs, cotangents),)

        rule = jax.custom_vjp(of_leaves)
        rule.defvjp(forward, backward, symbolic_zeros=True)
        return rule(leaves)

    def _under_vmap(self, run: Callable[..., PyTree], *args: Any) -> PyTree:
        if not is_mapped_directly(args[0]):
            return run(*args)
        mapped = jax.custom_batching.custom_vmap(run)

        @mapped.def_vmap
        def _(count: int, flags: list[Any], *args: Any) -> tuple[PyTree, PyTree]:
            def each(*args: Any) -> PyTree:
                leaves, structure = jax.tree.flatten(args)
                pairs = zip(leaves, jax.tree.leaves(flags), strict=True)
                own = [x if flag else None for x, flag in pairs]

                def one(own: Leaves) -> PyTree:
                    return run(*jax.tree.unflatten(structure, _merged(own, leaves)))

                return self._map(one, own, count, platforms.is_whole(args[0], 0))

            # There may be another `vmap` around this one.
            outer = dataclasses.replace(self, scores_each=count * self.scores_each)
            result = outer.call(each, *args)
            return result, jax.tree.map(lambda _: True, result)

        return mapped(*args)

    def _map(self, one: Callable[[Leaves], PyTree], own: Leaves, count: int, whole: bool) -> PyTree:
        def in_chunks(size: int) -> PyTree:
            if size >= count:
                return jax.vmap(one)(own)
            with without_scan3():
                return lax.map(rules.recomputed(one), own, batch_size=size)

        # A loop would keep XLA from splitting the mapped axis between devices.
        if not (whole and isinstance(self.scores_each, int) and self.scores_each):
            return jax.vmap(one)(own)
        if self.scores_per_chunk:
            return in_chunks(max(1, self.scores_per_chunk // self.scores_each))
        return by_platform(in_chunks, count, self.scores_each)


def _merged(some: Leaves, rest: Leaves) -> Leaves:
    return [y if x is None else x for x, y in zip(some, rest, strict=True)]


def _as_array(x: Array | SymbolicZero) -> Array:
    return jnp.zeros_like(x.aval) if isinstance(x, SymbolicZero) else x  # type: ignore[arg-type]

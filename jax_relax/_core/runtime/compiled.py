"""Runs the body of a public function as one compiled call, on any mesh."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_relax._core.derivatives import recording


def compiled(
    out_spec: Callable[..., Any], *, static: tuple[str, ...] = (), records: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a function of positional pytrees and `static` keywords.

    On an Explicit mesh, indexing and contractions over a sharded axis each demand an output
    sharding. The body is left to the compiler there, and `out_spec`, called with the body's own
    arguments, gives the `PartitionSpec`s of the result.

    A body `records` if it marks its own hard steps and samples for `expectation`.
    """

    def decorate(body: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(body)
        def on_mesh(*args: Any, **options: Any) -> Any:
            is_marked = recording.is_on() and not records
            run = functools.partial(recording.as_one_step, body) if is_marked else body
            meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args))
            mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
            if mesh is None:
                return run(*args, **options)
            shardings = jax.tree.map(
                lambda spec: NamedSharding(mesh, spec), out_spec(*args, **options)
            )
            return jax.sharding.auto_axes(
                functools.partial(run, **options), axes=mesh.explicit_axes, out_sharding=shardings
            )(*args)

        return jax.jit(on_mesh, static_argnames=static)

    return decorate

"""Keeps a path that a transform has opened from spoiling a gradient that worked without it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait


def finite_or_zero(x: Array) -> Array:
    """Zero in place of infinities and NaN."""
    return jnp.where(jnp.isfinite(x), x, 0)


def finite(x: Array, *, forward_mode: bool) -> Array:
    """`x`, with zero in place of each cotangent that is not finite.

    That is not linear, which forward mode cannot allow. There, the NaNs of `x` are held fixed.
    """
    if forward_mode:
        return jnp.where(jnp.isnan(x), jnp.zeros_like(x), x)
    return _finite_cotangent(x)


@jax.custom_vjp
def _finite_cotangent(x: Array) -> Array:
    return x


_finite_cotangent.defvjp(lambda x: (x, None), lambda _, g: (finite_or_zero(g),))


def can_open(step: Step) -> bool:
    """Whether a call, loop or branch may be opened for no other reason than to guard its steps."""
    is_by_platform = step.has(Trait.COND) and step.inputs[0].made_by(Trait.PLATFORM)
    is_closed = step.has(Trait.WHILE, Trait.SHARD_MAP, Trait.CUSTOM_VMAP)
    return not (is_closed or is_by_platform or (step.helper and step.place.ours))


def find_singular(new: set[Value], varied: set[Value]) -> dict[Step, list[bool]]:
    """Among the sources of the `new` values, those whose slope may be infinite.

    Each comes with whether its operands are differentiated. An unknown step that keeps their
    shape is taken for one.
    """

    def is_singular(step: Step) -> bool:
        shapes = {value.shape for value in step.inputs + step.outputs}
        is_unknown = step.has(Trait.UNKNOWN) and len(shapes) == len(step.outputs) == 1
        return step.has(Trait.SINGULAR) or (is_unknown and all(v.is_inexact for v in step.inputs))

    steps = (v.source for v in new & varied if v.source and v.is_inexact and is_singular(v.source))
    return {
        step: [value in varied for value in step.inputs]
        for step in steps
        if all(map(can_open, step.ancestors())) and not step.place.ours
    }


def with_finite_slope(step: Step, args: list[Any], varied: list[bool]) -> Array:
    """Runs an elementwise step, with no derivative where that is not finite, as for `log(0)`.

    Even a zero cotangent would turn into NaN there, and from there spread to other entries.
    """
    fixed = [jnp.asarray(lax.stop_gradient(x)) for x in args]

    def slope(position: int) -> Array:
        def along(x: Array) -> Array:
            return step.bind(*fixed[:position], x, *fixed[position + 1 :])[0]

        return jax.jvp(along, (fixed[position],), (jnp.ones_like(fixed[position]),))[1]

    is_smooth = jnp.isfinite(sum(slope(n) for n, is_varied in enumerate(varied) if is_varied))

    def held(x: Array) -> Array:
        return jnp.where(is_smooth, x, lax.stop_gradient(x))

    return held(step.bind(*(held(x) if v else x for x, v in zip(args, varied, strict=True)))[0])


def when_differentiated(inputs: list[Value], callback: Callable[[set[Value]], None]) -> None:
    """Leaves a rule behind that computes nothing, and reports which of these constants vary.

    Under `jit`, parameters and data look alike. Only a derivative rule can tell them apart.
    """
    watch = jax.custom_jvp(lambda arrays: ())

    @functools.partial(watch.defjvp, symbolic_zeros=True)
    def _(args: Any, tangents: Any) -> tuple[Any, Any]:
        callback(
            {v for v, tangent in zip(inputs, tangents[0], strict=True) if not is_zero(tangent)}
        )
        return (), ()

    watch([value.constant for value in inputs])


def is_zero(tangent: Any) -> bool:
    """Whether a rule with `symbolic_zeros` is told that an argument is not differentiated."""
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)

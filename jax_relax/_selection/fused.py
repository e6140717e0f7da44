"""Sparsemax and entmax-1.5 under `implementation="fused"`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core import maps
from jax_relax._core.arguments.checks import is_float, result_dtype
from jax_relax._core.arguments.implementations import kernels_run_here, refuse
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits
from jax_relax._core.runtime.compiled import compiled
from jax_relax._core.temperature import Auto
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.protocol import Method, map_of, traits_of
from jax_relax._methods.sparsemax import Sparsemax
from jax_relax._selection.one_hot import class_weights
from jax_relax._selection.options import Options, logits_spec


def fixed_alpha(method: Method) -> float | None:
    """The alpha of a method that the kernels have: 1.5 or 2. None for any other."""
    traits = traits_of(method)
    is_known = traits.fixed_alpha in (1.5, 2) and not traits.draws_sample
    return traits.fixed_alpha if is_known else None


def lacking_in_method(method: Method, forward_mode: bool) -> dict[str, bool]:
    """For `refuse`."""
    name = f"the method {type(method).__name__}, only 'sparsemax' and 'entmax15'"
    if isinstance(method, Entmax):
        name = "an alpha that is traced, an array, or other than 1.5 and 2"
    return {name: fixed_alpha(method) is None, "forward_mode=True": forward_mode}


def weights(logits: Array, options: Options, method: Method) -> Array:
    """`class_weights`, by the kernels if there is a GPU. `method` is as the caller gave it."""
    is_other_float = is_float(logits) and logits.dtype not in (
        jnp.float32,
        jnp.bfloat16,
        jnp.float16,
    )
    refuse(
        lacking_in_method(method, options.forward_mode)
        | {
            f"{logits.dtype} logits, only float32, bfloat16 and float16": is_other_float,
            "a symbolic shape": not isinstance(logits.size, int),
        }
    )
    if not kernels_run_here() or logits.size == 0:
        return class_weights(logits, options)
    # A fitted temperature passes its gradient on to the logits.
    learnable = isinstance(options.temperature, jax.core.Tracer | Auto)
    return _by_kernels(logits, options, alpha=fixed_alpha(method), learnable=learnable)


@compiled(logits_spec, static=("alpha", "learnable"))
def _by_kernels(given: Array, options: Options, *, alpha: float, learnable: bool) -> Array:
    from jax_relax._kernels import rows

    logits = dataclasses.replace(options, method=Sparsemax()).logits(given)
    relaxation = map_of(Entmax(alpha).checked(), None, None)
    assert relaxation is not None

    def by_xla(inputs: tuple[Array, Array], keep: Array | None) -> Array:
        values, temperature = inputs
        result = maps.solve_and_evaluate(relaxation, Logits(values, keep, temperature, logits.axis))
        return result.astype(values.dtype)

    fast = functools.partial(
        rows.weights, axis=logits.axis, square=alpha == 1.5, learnable=learnable
    )
    result = rules.with_higher_orders(fast, by_xla)(
        (logits.values, logits.temperature), logits.keep
    )
    return options.axes.split(result.astype(result_dtype(given)))

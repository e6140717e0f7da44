"""Runs the gradient that `diagnose` has only reasoned about."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_relax._transforms.tracing.call import Trace


class Measurement(NamedTuple):
    """An input's gradient: its Euclidean norm, and the share of its entries that are zero."""

    norm: float
    zeros: float


def measure(traced: Trace, positions: dict[str, int]) -> dict[str, Measurement]:
    """For the inputs of the trace at these positions."""
    given = [leaf.value for leaf in traced.inputs]
    if any(isinstance(value, jax.ShapeDtypeStruct) for value in given):
        raise TypeError("measure runs the gradient, so diagnose must be given arrays, not shapes.")
    outputs = [value for value in traced.groups[0] if value.is_inexact]

    def projected(varied: dict[int, Any]) -> Any:
        results = traced.replay(*(varied.get(n, value) for n, value in enumerate(given)))
        # Not a plain sum, which is constant for a softmax.
        weights = (np.random.default_rng(0).normal(size=v.shape) if v.shape else 1 for v in outputs)
        pairs = zip(outputs, weights, strict=True)
        return sum((jnp.vdot(w, results[v].astype(float)).real for v, w in pairs), jnp.zeros(()))

    gradients = jax.grad(projected)({n: given[n] for n in positions.values()})
    found = {path: np.asarray(gradients[n]) for path, n in positions.items()}
    return {
        path: Measurement(
            float(np.linalg.norm(x.astype(complex))), float(np.mean(x == 0) if x.size else 0)
        )
        for path, x in found.items()
    }

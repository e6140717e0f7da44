"""The forms of `max` that a recurrence is run with.

The gradient of a recurrence's total traces its maxima back. So it is the best structure under
`Best`, a sample under `Drawn`, and the marginals under `Smooth`.
"""

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_relax._core.arguments.axes import Axis, ClassAxes
from jax_relax._core.arithmetic.reductions import class_ids, peak
from jax_relax._core.arithmetic.tsallis import deformed_log
from jax_relax._core.derivatives import rules
from jax_relax._core.rows import Rows
from jax_relax._methods.protocol import Method, traits_of
from jax_relax._methods.softmax import Softmax


class Best:
    """The maximum. At a tie its whole cotangent goes to the first entry."""

    def __call__(self, x: ArrayLike, axis: Axis = -1) -> Array:
        x = jnp.asarray(x)
        axes = ClassAxes.of(x.shape, axis)
        return self.along(axes.merge(x), axes.axis)

    def along(self, x: Array, axis: int) -> Array:
        """For one axis, counted from the end."""
        return _split(x, axis)[0].squeeze(axis)

    def of(self, *candidates: Array) -> Array:
        """Entry by entry, for a few arrays of one shape."""
        return _split_few(candidates)[0]

    def at(self, step: ArrayLike) -> Self:
        """For one step of a recurrence, so that each step of a sample has its own noise."""
        return self


@dataclasses.dataclass(frozen=True)
class Smooth(Best):
    """The largest `p . x + temperature * H(p)`, for the Tsallis entropy `H` of an entmax method."""

    method: Method
    temperature: Array

    def along(self, x: Array, axis: int) -> Array:
        if traits_of(self.method).fixed_alpha != 1:
            return _sparse_max(jnp.moveaxis(x, axis, -1), self.temperature, self.method)
        top, others = _split(x, axis)
        rest = self._mass(others, top).sum(axis)
        return top.squeeze(axis) + self.temperature * jnp.log1p(rest)

    def of(self, *candidates: Array) -> Array:
        if traits_of(self.method).fixed_alpha != 1:
            return self(jnp.stack(candidates), axis=0)
        top, others = _split_few(candidates)
        rest = functools.reduce(jnp.add, (self._mass(x, top) for x in others))
        return top + self.temperature * jnp.log1p(rest)

    def _mass(self, x: Array, top: Array) -> Array:
        """`exp((x - top) / temperature)`, with clean derivatives where that is 0."""
        gaps, fixed = _gaps(x, top), lax.stop_gradient(self.temperature)
        is_lost = gaps < math.log(jnp.finfo(x.dtype).tiny) * fixed
        # This is 1. It keeps the square of a small temperature out of the derivative, which XLA
        # would put back if it were a plain quotient, by merging the divisions.
        ratio = 1 + (self.temperature - fixed) / fixed
        scores = jnp.where(is_lost, 0, gaps) * (1 / fixed) * (1 / ratio)
        # XLA may round `x` and `top` differently, and a cold temperature magnifies that sliver.
        scores -= jnp.maximum(lax.stop_gradient(scores), 0)
        return jnp.where(is_lost, 0, jnp.exp(scores))


@dataclasses.dataclass(frozen=True)
class Drawn(Best):
    """The smooth maximum of softmax, whose cotangent goes to one entry, drawn by its weight.

    The rows of a call share their noise, so no structure may pass through two of them.
    """

    key: Array
    temperature: Array

    def along(self, x: Array, axis: int) -> Array:
        total = Smooth(Softmax(), self.temperature).along(lax.stop_gradient(x), axis)
        noise = jax.random.gumbel(self.key, (x.shape[axis], *[1] * (-axis - 1)), x.dtype)
        noise = self.temperature * lax.broadcast_to_rank(noise, x.ndim)
        noisy = _gaps(x, jnp.expand_dims(total, axis)) + noise
        is_drawn = class_ids(x, axis) == peak(lax.stop_gradient(noisy), axis)[1]
        drawn = jnp.where(is_drawn & jnp.isfinite(x), x, 0).sum(axis)
        return total + (drawn - lax.stop_gradient(drawn))

    def of(self, *candidates: Array) -> Array:
        return self(jnp.stack(candidates), axis=0)

    def at(self, step: ArrayLike) -> Self:
        return dataclasses.replace(self, key=jax.random.fold_in(self.key, step))


def _split(x: Array, axis: int) -> tuple[Array, Array]:
    """The first largest entry, or NaN if there is one, and `x` with `-inf` in its place."""
    # By index, since `x == x.max()` can be False throughout where XLA computes `x` twice.
    largest, index = peak(lax.stop_gradient(x), axis)
    is_top = class_ids(x, axis) == index
    top = jnp.where(is_top, x, 0).sum(axis, keepdims=True)
    return jnp.where(jnp.isnan(largest), largest, top), jnp.where(is_top, -jnp.inf, x)


def _split_few(candidates: tuple[Array, ...]) -> tuple[Array, list[Array]]:
    """The first largest candidate and the others, without the cost of stacking them."""
    top, *others = candidates
    for n, x in enumerate(others):
        top, others[n] = jnp.where(x > top, x, top), jnp.where(x > top, top, x)
    return top, others


def _gaps(x: Array, top: Array) -> Array:
    """`x - top`, in which a row of `-inf` stays as it is."""
    return x - jnp.where(top == -jnp.inf, 0, top)


def _weights(x: Array, temperature: Array, method: Method) -> Array:
    top = lax.stop_gradient(x).max(-1, keepdims=True)
    return method.weights(Rows(x, top, temperature))


def _bonus(weights: Array, temperature: Array, method: Method) -> Array:
    """The temperature times the entropy."""
    alpha: Any = traits_of(method).alpha
    logs = deformed_log(jnp.log(jnp.where(weights > 0, weights, 1)), alpha - 1)
    return -temperature * (weights * logs).sum(-1) / alpha


def _sparse_value(x: Array, temperature: Array, method: Method) -> Array:
    weights, top = _weights(x, temperature, method), x.max(-1)
    mean_gap = (weights * jnp.where(weights == 0, 0, _gaps(x, top[..., None]))).sum(-1)
    return top + (mean_gap + _bonus(weights, temperature, method))


def _sparse_tangent(_: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    # The weights are a maximiser, so to first order their own change has no effect.
    weights = _weights(*args)
    d_bonus = jax.jvp(functools.partial(_bonus, weights), args[1:], tangents[1:])[1]
    return (weights * tangents[0]).sum(-1) + d_bonus


_sparse_max = rules.protected(rules.with_tangent(_sparse_value, _sparse_tangent))

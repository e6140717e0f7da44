"""The interface under the selection functions: a map along the class axis, and its derivatives.

A map states its derivative once, as a backward pass. That pass is the rule of a `custom_vjp`, and
its transpose is the tangent for forward mode and for every higher order.
"""

import abc
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits
from jax_relax._core.runtime import pytrees


class Cotangents(NamedTuple):
    """What a backward pass returns. Each is summed to the shape of its input, and None is zero."""

    values: Array
    temperature: Array | None = None
    map: Any = None


class Map(abc.ABC):
    """A function of each row of logits, as a frozen dataclass of its own parameters.

    A map reduces along `logits.axis`, works in `logits.dtype`, and applies the guards of `Logits`
    inside both passes, where they fuse with its arithmetic. Only the logits and what `solve`
    returns are kept between the passes.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytrees.register(cls)

    def solve(self, logits: Logits) -> Any:
        """A few numbers per row that are costly to find. Never differentiated."""
        return None

    def prepare(self, logits: Logits, solved: Any) -> Any:
        """The state that a pass works from, derived anew for each. Never differentiated."""
        return logits.pivot()

    @abc.abstractmethod
    def forward(self, logits: Logits, state: Any) -> Array:
        """The result. Never differentiated."""

    @abc.abstractmethod
    def backward(self, logits: Logits, state: Any, cotangent: Array) -> Cotangents:
        """Linear in the cotangent, and differentiable: it gets the result from `evaluate`."""


def apply(map: Map, logits: Logits, *, forward_mode: bool, hard: Array | None = None) -> Array:
    """The map's result as a single derivative rule; or exactly `hard`, with its derivatives."""
    return (_with_jvp if forward_mode else _with_vjp)(map, logits, hard)


def evaluate(map: Map, logits: Logits, state: Any) -> Array:
    """`map.forward`, with derivatives of every order."""
    return _output(map, logits, state, None)


def solve_and_evaluate(map: Map, logits: Logits) -> Array:
    """The map's result, for use inside another rule."""
    return _forward(map, logits, None)[0]


def _value(map: Map, logits: Logits, state: Any, hard: Array | None) -> Array:
    result = map.forward(logits, state) if hard is None else hard
    return rules.batched_like(result, (map, logits))


def _pullback(map: Map, logits: Logits, state: Any, cotangent: Array) -> Cotangents:
    found = map.backward(logits, state, cotangent)
    inputs = Cotangents(logits.values, logits.temperature, map)
    return _where_given(rules.summed_to, found, inputs)


def _where_given(function: Any, cotangents: Cotangents, others: Cotangents) -> Cotangents:
    return jax.tree.map(
        lambda given, other: None if given is None else function(given, other),
        cotangents,
        others,
        is_leaf=lambda node: node is None,
    )


def _tangent(output: Array, args: tuple[Any, ...], tangents: tuple[Any, ...]) -> Array:
    d_map, d_logits, *_ = tangents
    given, push = jax.vjp(functools.partial(_pullback, *args[:3]), jnp.zeros_like(output))
    offered = Cotangents(d_logits.values, d_logits.temperature, d_map)
    return push(_where_given(lambda _, tangent: tangent, given, offered))[0]


_output = rules.with_tangent(_value, _tangent)


def _state(map: Map, logits: Logits, solved: Any) -> Any:
    return lax.stop_gradient(map).prepare(lax.stop_gradient(logits), solved)


@functools.partial(jax.jit, inline=True)  # Traced once, for the value and for its derivative rule.
def _solve(map: Map, logits: Logits) -> Any:
    return map.solve(logits)


def _forward(map: Map, logits: Logits, hard: Array | None) -> tuple[Array, tuple[Any, ...]]:
    solved = _solve(*lax.stop_gradient((map, logits)))
    # Twice, since a solver may use the first for itself.
    logits = logits.unshared().unshared()
    inputs = map, logits, solved
    return rules.protected(_forward_pass)(*inputs, hard), inputs


def _forward_pass(map: Map, logits: Logits, solved: Any, hard: Array | None) -> Array:
    output = _output(map, logits, _state(map, logits, solved), hard)
    return logits.fused(output) if hard is None else output


@rules.recomputed
def _backward(inputs: tuple[Any, ...], cotangent: Array) -> tuple[Any, Logits, None]:
    map, logits, solved = inputs
    logits = logits.unshared()
    found = _pullback(map, logits, _state(map, logits, solved), cotangent)
    d_temperature = cast(Array, found.temperature)  # None stands for zero here too.
    d_logits = Logits(logits.fused(found.values), None, d_temperature, logits.axis, logits.k)
    return found.map, d_logits, None


def _undifferentiated(map: Map, logits: Logits, hard: Array | None) -> Array:
    if hard is not None:
        return _value(map, logits, None, hard)
    return _forward(map, logits, None)[0]


_with_vjp = jax.custom_vjp(_undifferentiated)
_with_vjp.defvjp(_forward, _backward)
_with_jvp = jax.custom_jvp(_undifferentiated)
_with_jvp.defjvp(functools.partial(jax.jvp, lambda *args: _forward(*args)[0]))

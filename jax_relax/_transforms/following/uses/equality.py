"""`index == other`, which is a one-hot if a range runs along an axis that the index lacks."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.following.facts import Fact
from jax_relax._transforms.following.surrogates import Scope, Surrogate
from jax_relax._transforms.following.uses.base import Use
from jax_relax._transforms.graph import constants
from jax_relax._transforms.graph.program import Step, Value


@dataclasses.dataclass(eq=False)
class OneHot(Use):
    """Takes time in proportion to its result, where a run for each class would take the square.

    Attributes:
        other: What the index is compared with.
        axis: The axis of the classes.
        is_range: Whether `other` is known to be a range. If not, it holds labels.
    """

    other: Value
    axis: int
    is_range: bool

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact]) -> "OneHot | None":
        if len(operands) != 1:
            return None
        ((position, fact),) = operands.items()
        index, other = step.inputs[position], step.inputs[1 - position]
        if index.is_bool or not (terms := fact.terms_of(index)):
            return None
        for axis in range(len(step.outputs[0].shape)):
            if constants.varies(index, axis) or not constants.varies(other, axis):
                continue
            is_range = constants.is_range(other, axis)
            if is_range or all(term.is_identity for term in terms):
                flags = Fact(fact.source, is_flag=True, is_ordinal=fact.is_ordinal)
                return cls(step, [index], {step.outputs[0]: flags}, [], other, axis, is_range)
        return None

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        (index,), (output,) = self.operands, self.step.outputs
        terms = scope.facts[index].terms_of(index)
        count = output.shape[self.axis] if self.is_range else max(term.classes for term in terms)
        pairs = zip(scope.alternatives(index, count - 1), terms, strict=True)
        weights = functools.reduce(jnp.add, (scope.by_value(*pair, count) for pair in pairs))
        weights = jnp.expand_dims(weights, range(len(output.shape) + 1 - weights.ndim))
        flags = self._flags(lax.slice_in_dim(weights, 0, 1, axis=self.axis), scope)
        is_equal = constants.apply_elementwise(self.step, [0, 0])
        return {output: jnp.broadcast_to(flags if is_equal else -flags, output.shape)}

    def _flags(self, weights: Array, scope: Scope) -> Array:
        if self.is_range:
            return jnp.swapaxes(weights, self.axis, -1)[..., 0]
        other = lax.stop_gradient(jnp.asarray(scope.arrays[self.other]))[..., None]
        picked = jnp.take_along_axis(weights, labels := other.astype(int), axis=-1, mode="clip")
        is_class = (
            (labels.astype(other.dtype) == other) & (labels >= 0) & (labels < weights.shape[-1])
        )
        return jnp.where(is_class, picked, 0)[..., 0]

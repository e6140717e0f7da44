"""`index == other`, which is a one-hot if a range runs along an axis that the index lacks."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax

from jax_relax._transforms.primitives import constants
from jax_relax._transforms.relax.facts import Fact
from jax_relax._transforms.relax.shadows import Scope, Shadow
from jax_relax._transforms.relax.uses import Use
from jax_relax._transforms.tracing import jaxprs
from jax_relax._transforms.tracing.graph import Step, Value


@dataclasses.dataclass(eq=False)
class OneHot(Use):
    """Takes time in proportion to its result, where a run for each class would take the square.

    Attributes:
        other: What the index is compared with.
        axis: The axis of the classes.
        is_range: Whether `other` is known to be a range. If not, it is data.
        takes_labels: Whether data that turns out to be no range has a gradient all the same.
    """

    other: Value
    axis: int
    is_range: bool
    takes_labels: bool

    @classmethod
    def plan(cls, step: Step, operands: dict[int, Fact], *, takes_labels: bool) -> "OneHot | None":
        if len(operands) != 1:
            return None
        ((position, fact),) = operands.items()
        index, other = step.inputs[position], step.inputs[1 - position]
        if index.is_bool or not (terms := fact.terms_of(index)):
            return None
        is_helper = step.parent is not None and step.parent.helper == jaxprs.ONE_HOT
        for axis, size in enumerate(step.outputs[0].shape):
            if constants.varies(index, axis) or not constants.varies(other, axis):
                continue
            is_range, is_plain = constants.is_range(other, axis), all(t.is_identity for t in terms)
            fits = is_helper or size == terms[0].classes or not is_plain
            if fits and (is_range or (is_plain and constants.known(other) is None)):
                flags = Fact(fact.source, is_flag=True, is_ordinal=fact.is_ordinal)
                return cls(
                    step, [index], {step.outputs[0]: flags}, [], other, axis, is_range, takes_labels
                )
        return None

    @property
    def certain(self) -> list[Value]:
        return self.operands if self.is_range or self.takes_labels else []

    def shadows(self, scope: Scope) -> dict[Value, Shadow]:
        (index,), (output,) = self.operands, self.step.outputs
        count, terms = output.shape[self.axis], scope.facts[index].terms_of(index)
        pairs = zip(scope.alternatives(index, count - 1), terms, strict=True)
        weights = functools.reduce(jnp.add, (scope.by_value(*pair, count) for pair in pairs))
        weights = jnp.expand_dims(weights, range(len(output.shape) + 1 - weights.ndim))
        flags = self._flags(lax.slice_in_dim(weights, 0, 1, axis=self.axis), scope)
        return {output: jnp.broadcast_to(-flags if self.step.name == "ne" else flags, output.shape)}

    def _flags(self, weights: Array, scope: Scope) -> Array:
        in_order = jnp.swapaxes(weights, self.axis, -1)[..., 0]
        if self.is_range:
            return in_order
        other = lax.stop_gradient(jnp.asarray(scope.arrays[self.other]))
        if self.takes_labels:
            labels = other.astype(int)[..., None]
            picked = jnp.take_along_axis(weights, labels, axis=-1, mode="clip")
            return jnp.where((labels >= 0) & (labels < weights.shape[-1]), picked, 0)[..., 0]
        is_range = jnp.all(other == lax.broadcasted_iota(other.dtype, other.shape, self.axis))
        return jnp.where(is_range, in_order, 0)

"""A categorical sample with the gradient of softmax."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jax_relax._core.arithmetic.reductions import class_ids, first_true, row_max
from jax_relax._core.maps import Map
from jax_relax._core.rows import Rows
from jax_relax._methods.protocol import Mapped, Method, Traits
from jax_relax._methods.softmax import Softmax, SoftmaxMap

_MAX_CLASSES_IN_ONE_BLOCK = 32


@dataclasses.dataclass(frozen=True)
class Categorical(Mapped):
    """The method `"categorical"`: a sample, with the gradient of softmax at the clean logits.

    The sample follows `softmax(logits)` and takes one uniform number per row. The gradient is
    that of `softmax(logits / temperature)`: exact for a linear loss at temperature 1, biased
    otherwise. There is no soft value.

    Bengio, Léonard and Courville (2013),
    [Estimating or Propagating Gradients Through Stochastic Neurons](https://arxiv.org/abs/1308.3432).

    Examples:
        >>> import jax, jax.numpy as jnp, jax_relax as rx
        >>> logits = jnp.array([0.0, 50.0])
        >>> print(rx.one_hot(logits, method=rx.Categorical(), key=jax.random.key(0)))
        [0. 1.]
    """

    needs_key: ClassVar[bool] = True
    has_soft_value: ClassVar[bool] = False

    def choose(self, rows: Rows) -> Array:
        assert rows.key is not None
        uniform = jax.random.uniform(rows.key, rows.pivot.shape, rows.logits.dtype)
        return _quantile(jnp.exp(rows.logits - rows.pivot), uniform)

    def _traits(self) -> Traits:
        return Traits(chooses=True, samples_softmax=True, alpha=1)

    def _map(self, key: Array | None, index: Array | None) -> Map:
        return SoftmaxMap()

    def without_noise(self) -> Method:
        return Softmax()


def _quantile(mass: Array, fraction: Array) -> Array:
    """The class at `fraction` of the way through each row's mass."""
    *batch, classes = mass.shape
    if classes <= _MAX_CLASSES_IN_ONE_BLOCK:
        return _locate(mass, fraction)[0]
    # A running sum costs many plain ones, so find the block first and then the class within it.
    width = 2 ** math.ceil(math.log2(classes) / 2)
    blocks = -(-classes // width)
    padding = [(0, 0)] * len(batch) + [(0, blocks * width - classes)]
    blocked = jnp.pad(mass, padding).reshape(*batch, blocks, width)
    block, fraction = _locate(blocked.sum(axis=-1), fraction)
    within = jnp.take_along_axis(blocked, block[..., None], axis=-2, mode="clip")[..., 0, :]
    return block * width + _locate(within, fraction)[0]


def _locate(mass: Array, fraction: Array) -> tuple[Array, Array]:
    """The entry at `fraction` of the way through, and how far through that entry it falls."""
    # A parallel running sum can creep up across empty entries; they must never be picked.
    ends = jnp.where(mass > 0, jnp.cumsum(mass, axis=-1), 0)
    total = row_max(ends)
    position = fraction * total
    index = first_true((ends > position) | (ends == total))
    left = jnp.where(class_ids(mass) == index, (ends - position) / jnp.where(mass > 0, mass, 1), 0)
    return index, jnp.clip(1 - row_max(left), 0, 1)

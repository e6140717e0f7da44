"""A loss of a one-hot sample, and the estimators of its expectation's gradient."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arguments.axes import Axis, ClassAxes
from jax_relax._core.runtime.jax_internals import without_closure
from jax_relax._methods.protocol import Method
from jax_relax._selection.one_hot import one_hot

_MAX_SAMPLES_AT_ONCE = 256
_MAX_ENTRIES_AT_ONCE = 2**20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A loss and its logits. As a pytree, it keeps the loss's arrays out of compiled code."""

    loss: Callable[[Array], Array]
    logits: Array  # In the working dtype.
    where: Array | None
    probabilities: Array
    axes: ClassAxes = dataclasses.field(metadata={"static": True})
    sample_dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @classmethod
    def check(
        cls, loss: Callable[[Array], Array], logits: ArrayLike, axis: Axis, where: ArrayLike | None
    ) -> Self:
        """Checks the arguments of `compare_methods` that state the problem."""
        if not callable(loss):
            raise TypeError(f"loss must be a function of a one-hot sample, got {loss!r}.")
        given = checks.check_scores("compare_methods", logits, "the logits that they came from")
        axes, where = ClassAxes.of(given.shape, axis), checks.check_mask(where, given.shape)
        loss, result = without_closure(loss, jax.ShapeDtypeStruct(given.shape, given.dtype))
        if getattr(result, "shape", None) != () or jnp.issubdtype(result.dtype, np.complexfloating):
            raise TypeError(
                f"loss must return one real scalar, got {result}. It is given one sample of all "
                "the logits: sum or average over any batch, and drop auxiliary outputs."
            )
        logits = given.astype(checks.working_dtype(given.dtype))
        probabilities = one_hot(logits, axis=axis, where=where, hard=False)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((probabilities, loss))):
            raise TypeError(
                "compare_methods returns Python numbers, so it cannot run under jit, vmap or grad. "
                "Call it outside them; it compiles the loss itself."
            )
        if np.isnan(probabilities).any():
            raise ValueError("logits hold an unmasked NaN, so there is nothing to sample from.")
        return cls(loss, logits, where, probabilities, axes, given.dtype)

    @property
    def batch_size(self) -> int:
        """How many samples to hold at once."""
        fitting = _MAX_ENTRIES_AT_ONCE // max(self.logits.size, 1)
        return max(1, min(fitting, _MAX_SAMPLES_AT_ONCE))

    def evaluate(self, sample: Array) -> Array:
        """The loss, in the working dtype."""
        return self.loss(sample.astype(self.sample_dtype)).astype(self.logits.dtype)

    def sample(self, logits: Array, key: Array, method: str | Method, temperature: float) -> Array:
        """A hard sample, with the method's gradient."""
        axis, where = self.axes.axes, self.where
        return one_hot(
            logits, axis=axis, where=where, method=method, temperature=temperature, key=key
        )


def relaxed_gradient(problem: Problem, key: Array, method: Method, temperature: float) -> Array:
    """A method's estimate, from one sample."""

    def loss(logits: Array) -> Array:
        return problem.evaluate(problem.sample(logits, key, method, temperature))

    return jax.grad(loss)(problem.logits)


def score_function_gradient(problem: Problem, key: Array, num_samples: int) -> Array:
    """The score function's estimate, with the mean loss of the other samples as a baseline."""

    def draw(key: Array) -> tuple[Array, Array]:
        sample = problem.sample(problem.logits, key, "categorical", 1.0)
        return problem.evaluate(sample), sample - problem.probabilities

    keys = jax.random.split(key, num_samples)
    if num_samples <= problem.batch_size:
        losses, scores = jax.vmap(draw)(keys)
    else:
        losses, scores = jax.lax.map(draw, keys)
    # The mean of equal losses may round to another number, but their differences are exact.
    losses -= losses[0]
    weights = (losses - losses.mean()) / (num_samples - 1)
    return jnp.tensordot(weights, scores, axes=1, precision="highest")

"""Runs a method on the logits: the step that every selection function shares."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import rules
from jax_relax._core.reductions import kth_largest, top_k_flags
from jax_relax._core.rows import Rows, centre, pinned, with_logits
from jax_relax._methods.protocol import Method
from jax_relax._selection.options import Options


class Outcome(NamedTuple):
    """A hard choice, and the rows for which it does not stand. Each field is `[..., 1]`."""

    chosen: Array
    exhausted: Array  # Fewer than `k` classes are unmasked.
    invalid: Array  # A logit is NaN, or a traced option is out of range.

    def poison(self, result: Array) -> Array:
        """Makes the invalid rows of `[..., F]` NaN, in value and in gradient."""
        factor = jnp.where(self.invalid, jnp.nan, 1).astype(result.dtype)
        # XLA turns a product with a one-hot into a select, which would keep the zeros.
        return result * factor + (factor - 1)

    def settle(self, result: Array) -> Array:
        """Overwrites `[..., F]` with zero in the exhausted rows, and NaN in the invalid ones."""
        return jnp.where(self.exhausted, 0, jnp.where(self.invalid, jnp.nan, result))


@dataclasses.dataclass(frozen=True)
class Choice:
    """A method, run up to its hard choice. The relaxation is computed only on demand."""

    method: Method
    rows: Rows
    options: Options
    outcome: Outcome

    @classmethod
    def make(cls, logits: Array, options: Options, *, k: int = 1, slot: Array | int = 0) -> Self:
        """Chooses among `options.masked_rows(...)`.

        Calls that differ in `slot` share their noise but sample independently in `choose`.
        """
        method = options.per_row(options.method, logits.dtype)
        temperature = options.per_row(options.temperature, logits.dtype)
        pivot = kth_largest(lax.stop_gradient(logits), k)
        valid = (temperature > 0) & (temperature < jnp.inf) & method.is_valid()

        rows = Rows(*pinned(logits, pivot), temperature, options.key, k=k)
        noise = method.logit_noise(rows)
        if noise is not None:
            rows = with_logits(rows, centre(rows) + noise)
        # `sample_mean` folds small numbers into the key, so slots count down from the top.
        key = None if rows.key is None else jax.random.fold_in(rows.key, ~jnp.uint32(slot))
        chooser, seen = lax.stop_gradient((method, dataclasses.replace(rows, key=key)))
        index = chooser.choose(seen)
        outcome = Outcome(index, pivot == -jnp.inf, jnp.isnan(pivot) | ~valid)
        return cls(method, dataclasses.replace(rows, index=index), options, outcome)

    @property
    def visible(self) -> Array:
        """`[..., N]`, True for the classes that could have been chosen."""
        return (self.rows.logits != -jnp.inf) & ~self.outcome.exhausted

    def weights(self) -> Array:
        """`[..., N]`, hard or soft as asked, in the working dtype. An exhausted row is zero."""
        forward_mode = self.options.forward_mode
        if self.options.hard:
            rule = rules.register_hard(_hard_weights, _soft_weights, forward_mode=forward_mode)
        else:
            rule = rules.register(_soft_weights, forward_mode=forward_mode)
        weights = self.outcome.poison(rule(self.method, self.rows))
        return rules.select(self.outcome.exhausted, 0, weights)


def _soft_weights(method: Method, rows: Rows) -> Array:
    weights = method.weights(rows)
    if weights.shape != rows.logits.shape:
        raise ValueError(
            f"{type(method).__name__}.weights returned shape {weights.shape}; it must return one "
            f"weight per class, in the shape of rows.scores: {rows.logits.shape}."
        )
    return weights.astype(rows.logits.dtype)


def _hard_weights(method: Method, rows: Rows) -> Array:
    if rows.k == 1:
        return rows.one_hot
    return top_k_flags(rows.logits, rows.pivot, rows.k).astype(rows.logits.dtype)

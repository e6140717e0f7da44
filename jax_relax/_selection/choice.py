"""Runs a method on the logits: the step that every selection function shares."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core import maps
from jax_relax._core.arithmetic.largest import top_k
from jax_relax._core.arithmetic.reductions import class_ids, peak
from jax_relax._core.derivatives import recording, rules
from jax_relax._core.logits import Logits, nan_where
from jax_relax._methods.curves import CURVES, PairMap
from jax_relax._methods.protocol import Method, map_of, traits_of
from jax_relax._selection import hooks
from jax_relax._selection.options import Options


class Outcome(NamedTuple):
    """A hard choice, and the rows for which it does not stand. The class axis has size 1."""

    chosen: Array
    exhausted: Array  # Fewer than `k` classes are unmasked.
    invalid: Array  # A logit is NaN, or a traced option is out of range.

    def poison(self, result: Array) -> Array:
        """Makes the invalid rows NaN, in value and in gradient."""
        poison = nan_where(self.invalid, result.dtype)
        # XLA turns a product with a one-hot into a select, which would keep the zeros.
        return result * (1 + poison) + poison

    def settle(self, result: Array) -> Array:
        """Overwrites the exhausted rows with zero, and the invalid ones with NaN."""
        poison = nan_where(self.invalid, result.dtype)
        return jnp.where(self.exhausted, 0, jnp.where(self.invalid, poison, result))


@dataclasses.dataclass(frozen=True)
class Choice:
    """A method, run up to its hard choice. The relaxation is computed only on demand."""

    method: Method
    logits: Logits  # With the method's noise.
    pivot: Array
    outcome: Outcome
    options: Options
    winners: Array | None = None  # True at the `k` best classes, if `k` is above 1.

    @classmethod
    def make(cls, logits: Logits, options: Options, *, slot: Array | int = 0) -> Self:
        """Chooses among `options.logits(...)`.

        Calls that differ in `slot` share their noise but sample independently in `choose`.
        """
        if recording.is_on() and options.may_jump and not options.draws_hard_sample:
            logits = recording.hard_step(logits, None if options.hard else options.key)
        clean, method = logits, options.per_row(options.method, logits.dtype)
        if options.traits.adds_noise:
            logits = hooks.add_noise(method, logits, options.key)
        method = method._after_noise()
        pivot, index = peak(logits.fixed, logits.axis)
        if options.traits.chooses:
            # `sample_mean` folds small numbers into the key, so slots count down from the top.
            key = options.key
            key = None if key is None else jax.random.fold_in(key, ~jnp.uint32(slot))
            kth = pivot if logits.k == 1 else logits.pivot()
            index = hooks.choose(*lax.stop_gradient((method, logits)), kth, key)
        if recording.is_on() and options.draws_hard_sample:
            index, method, logits = _recorded(options, clean, index, method, logits)
        winners = None
        if logits.k > 1:
            pivot, winners = top_k(logits.fixed, logits.k, logits.axis)
            logits = dataclasses.replace(logits, known_pivot=pivot)
        outcome = Outcome(index, pivot == -jnp.inf, logits.is_invalid(pivot))
        return cls(method, logits, pivot, outcome, options, winners)

    @property
    def visible(self) -> Array:
        """True for the classes that could have been chosen."""
        return self.logits.fixed != -jnp.inf

    def weights(self) -> Array:
        """One weight per class, hard or soft as asked, in the working dtype."""
        key, index, forward_mode = self.options.key, self.outcome.chosen, self.options.forward_mode
        hard = self._hard_weights() if self.options.hard else None
        relaxation = self._pair_map() or map_of(self.method, key, index)
        if relaxation is not None:
            return maps.apply(relaxation, self.logits, hard=hard, forward_mode=forward_mode)

        def soft(method: Method, logits: Logits, choice: tuple, *_: Array) -> Array:
            pivot, key, outcome = choice
            weights = outcome.poison(hooks.weights(method, logits, pivot, key, outcome.chosen))
            too_few = outcome.exhausted & ~outcome.invalid
            return rules.select(too_few, (logits.fixed > -jnp.inf).astype(weights.dtype), weights)

        # Any noise has used the key already, which `jax.debug_key_reuse` would hold against it.
        key = None if key is None else jax.random.clone(key)
        args = self.method, self.logits, (self.pivot, key, self.outcome)
        if hard is None:
            return rules.register(soft, forward_mode=forward_mode)(*args)
        return rules.register_hard(lambda *a: a[-1], soft, forward_mode=forward_mode)(*args, hard)

    def _pair_map(self) -> PairMap | None:
        curve = CURVES.get(traits_of(self.method).fixed_alpha)
        is_pair = self.logits.num_classes == 2 and self.logits.k == 1
        return PairMap(curve) if curve and is_pair and self.logits.is_whole else None

    def _hard_weights(self) -> Array:
        logits, flags = lax.stop_gradient(self.logits), self.winners
        if flags is None:
            flags = class_ids(logits.values, logits.axis) == self.outcome.chosen
        return logits.guard(flags.astype(logits.dtype), self.pivot)


def _recorded(
    options: Options, clean: Logits, index: Array, method: Method, noisy: Logits
) -> tuple[Array, Method, Logits]:
    """Tells `expectation` of a hard sample, and returns the last three arguments."""
    if not options.traits.samples_softmax:
        return index, method, recording.hard_step(noisy, is_sample=True)
    last = functools.partial(jnp.moveaxis, source=clean.axis, destination=-1)
    order = last(index) if clean.k == 1 else lax.top_k(last(noisy.fixed), clean.k)[1]
    logs = jnp.moveaxis(recording.log_softmax_at(last(clean.masked), order), -1, clean.axis)
    # With several winners, it is the noisy logits that hold the outcome.
    (index, values), (method, noisy) = recording.record(
        logs, options.key, (index, noisy.values), (method, noisy)
    )
    return index, method, dataclasses.replace(noisy, values=values)

"""The constructor arguments of every module, and the function options that they resolve to."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypedDict

from jax import Array
from jax.typing import ArrayLike

from jax_relax._core.arguments.checks import check_flag
from jax_relax._core.temperature import Temperature
from jax_relax._layers import learned
from jax_relax._layers.annealing import as_annealed, scheduled
from jax_relax._layers.noisy import Noisy
from jax_relax._methods.names import as_method
from jax_relax._methods.protocol import Method, traits_of

Schedule = Callable[[Any], Any]


class CallOptions(TypedDict):
    """The keywords that one call of a module passes to a selection function."""

    method: Method
    temperature: Temperature
    hard: bool
    key: Array | None
    forward_mode: bool


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Relaxed(Noisy):
    """A base for the modules of both APIs, which add storage, a mode and a source of keys."""

    method: str | Method = "softmax"
    temperature: Temperature | Schedule = 1.0
    hard: bool = True
    learn_temperature: bool = False
    min_temperature: float = 0.01
    learn_alpha: bool = False
    forward_mode: bool = False
    rng_collection: str = "sample"

    def current_temperature(self, step: ArrayLike | None = None) -> Temperature:
        """The temperature in force: as given, as learned, or the schedule's at `step`."""
        if self.learn_temperature:
            return learned.from_raw_temperature(self._raw("temperature"), self.min_temperature)
        return at_step(self._given_temperature(), step)

    def current_method(self) -> Method:
        """The method in force while training, as an object that holds any learned alpha."""
        method = as_method(self.method)
        if self.learn_alpha:
            return learned.with_alpha(method, learned.from_raw_alpha(self._raw("alpha")))
        return method

    def _given_temperature(self) -> Temperature | Schedule:
        """The constructor's argument, with any default of None resolved."""
        return self.temperature

    def _check(self) -> None:
        """Raises for the constructor arguments that are wrong whatever the input."""
        method = as_method(self.method)
        method.checked()
        temperature = self._given_temperature()
        if isinstance(temperature, str) and temperature != "auto":
            raise ValueError(
                f"temperature must be a number, a schedule or 'auto', got {temperature!r}."
            )
        if check_flag("learn_temperature", self.learn_temperature):
            learned.check_initial_temperature(temperature, self.min_temperature)
            if traits_of(method).second_order:
                warnings.warn(
                    "learn_temperature=True cannot learn with ReinMax, which gives its temperature "
                    "no gradient. Use a schedule, or method='gumbel_softmax'.",
                    stacklevel=4,
                )
        if check_flag("learn_alpha", self.learn_alpha):
            learned.check_initial_alpha(method)

    def _initial_parameters(self) -> dict[str, Array]:
        """The learned options, under the names that checkpoints store."""
        initial = {}
        if self.learn_temperature:
            raw = learned.to_raw_temperature(self._given_temperature(), self.min_temperature)
            initial["raw_temperature"] = raw
        if self.learn_alpha:
            initial["raw_alpha"] = learned.to_raw_alpha(as_method(self.method))
        return initial

    def _raw(self, option: str) -> Array:
        # Indexing unwraps an NNX variable, and leaves Linen's array as it is.
        return getattr(self, f"raw_{option}")[...]

    def _options(
        self,
        temperature: Temperature | Schedule | None,
        step: ArrayLike | None,
        deterministic: bool | None,
        key_source: Any,
    ) -> CallOptions:
        """Merges the arguments of a call with those of the constructor."""
        if temperature is None:
            temperature = self.current_temperature(step)
        method = self.current_method()
        if method.needs_key and check_flag("deterministic", self._is_deterministic(deterministic)):
            method = noise_free(method)
        return CallOptions(
            method=method,
            temperature=at_step(temperature, step),
            hard=self.hard,
            key=self._draw_key(key_source) if method.needs_key else None,
            forward_mode=self.forward_mode,
        )


def noise_free(method: Method) -> Method:
    """`method.without_noise()`, refusing a method of the user's that has not defined it."""
    quiet = method.without_noise()
    if quiet.needs_key:
        raise ValueError(
            f"{type(method).__name__} has no noise-free form. Give it a without_noise method that "
            "returns one, such as Softmax()."
        )
    return quiet


def at_step(temperature: Temperature | Schedule, step: ArrayLike | None) -> Temperature:
    """The temperature at `step`. A schedule may reach 0."""
    if not callable(temperature):
        return temperature if isinstance(temperature, str) else as_annealed(temperature)
    if step is None:
        raise ValueError(
            "temperature is a schedule, but the call has no step. Pass step=, or a number as "
            "temperature=."
        )
    return scheduled(temperature, step)

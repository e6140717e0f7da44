"""The checked arguments of one call."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_relax._core.arguments import checks
from jax_relax._core.arguments.axes import Axis, ClassAxes
from jax_relax._core.arithmetic.products import Products, check_precision
from jax_relax._core.derivatives import rules
from jax_relax._core.logits import Logits, nan_where
from jax_relax._core.runtime.sharding import spec_of
from jax_relax._core.temperature import Auto, Temperature
from jax_relax._core.temperature.choice import for_choice
from jax_relax._methods.names import as_method
from jax_relax._methods.protocol import Method, Traits, traits_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Options:
    """Everything that shapes a choice except the logits, still in the caller's layout."""

    method: Method
    temperature: Array | Auto
    where: Array | None
    key: Array | None
    axes: ClassAxes = dataclasses.field(metadata={"static": True})
    hard: bool = dataclasses.field(metadata={"static": True})
    forward_mode: bool = dataclasses.field(metadata={"static": True})
    precision: lax.PrecisionLike = dataclasses.field(metadata={"static": True})

    @classmethod
    def check(
        cls,
        shape: tuple[int, ...],
        axis: Axis,
        method: str | Method,
        temperature: Temperature | Auto,
        where: ArrayLike | None,
        hard: bool,
        key: Array | None,
        forward_mode: bool,
        precision: lax.PrecisionLike = None,
    ) -> Self:
        """Checks the options against logits of this shape."""
        axes = ClassAxes.of(shape, axis)
        return cls._checked(axes, method, temperature, where, hard, key, forward_mode, precision)

    @classmethod
    def per_entry(cls, shape: tuple[int, ...], *options: Any) -> Self:
        """The same for a gate, which has no class axis."""
        return cls._checked(ClassAxes(shape, ()), *options)

    @classmethod
    def _checked(
        cls,
        axes: ClassAxes,
        method: str | Method,
        temperature: Temperature | Auto,
        where: ArrayLike | None,
        hard: bool,
        key: Array | None,
        forward_mode: bool,
        precision: lax.PrecisionLike = None,
    ) -> Self:
        method = as_method(method)
        name = type(method).__name__
        method = jax.tree.map_with_path(
            lambda path, field: checks.check_per_row(
                jax.tree_util.keystr(path[-1:], simple=True), field, axes
            ),
            method.checked(),
        )
        hard = checks.check_flag("hard", hard)
        if not hard and not method.has_soft_value:
            raise ValueError(
                f"{name} has no soft value, so hard=False has no meaning for it. "
                "Pass hard=True, or method='gumbel_softmax' for a soft sample."
            )
        return cls(
            method,
            check_temperature(temperature, axes),
            checks.check_mask(where, axes.shape),
            checks.check_key(key, name) if method.needs_key else None,
            axes,
            hard,
            checks.check_flag("forward_mode", forward_mode),
            check_precision(precision),
        )

    def products(self, values: Array) -> Products:
        """For reading this table."""
        return Products.for_table(self.precision, values, self.forward_mode)

    def per_row(self, tree: Any, dtype: Any) -> Any:
        """A temperature, or a method's fields, laid out to broadcast against `logits`."""
        return jax.tree.map(lambda x: self.axes.merge(jnp.asarray(x).astype(dtype)), tree)

    @property
    def traits(self) -> Traits:
        return traits_of(self.method)

    @property
    def draws_hard_sample(self) -> bool:
        return self.hard and self.key is not None and self.traits.draws_sample

    @property
    def may_jump(self) -> bool:
        """So may a soft value with noise of its own, as `Perturbed`'s mean of hard choices does."""
        return self.hard or (self.key is not None and not self.traits.draws_sample)

    def logits(self, values: Array, *, k: int = 1) -> Logits:
        """The logits with one class axis, their mask, and a temperature that is NaN if invalid."""
        values, axis = self.axes.merge(values), self.axes.axis
        keep = None if self.where is None else self.axes.merge(self.where.astype(bool))
        if not checks.is_float(values):
            values = _gaps_to_largest(values, keep, axis)
        dtype = checks.working_dtype(values.dtype)
        if values.dtype != dtype:
            # XLA may otherwise skip the caller's rounding to half precision in some passes only.
            values = lax.optimization_barrier(values)
        method, temperature = self.per_row((self.method, self.temperature), dtype)
        if isinstance(temperature, Auto):
            unit = jnp.ones((1,) * values.ndim, dtype)
            temperature = self.fitted(for_choice, Logits(values, keep, unit, axis))
        valid = method.is_valid()
        if valid is not True:
            temperature += nan_where(~jnp.asarray(valid), dtype)
        if self.where is not None and jnp.issubdtype(self.where.dtype, jnp.signedinteger):
            is_additive = (self.axes.merge(self.where) < 0).any(axis, keepdims=True)
            temperature += nan_where(is_additive, dtype)
        return Logits(values, keep, temperature, axis, k)

    def fitted(self, rule: Callable[..., Array], *scores: Any) -> Array:
        """What `"auto"` stands for, given a rule from `_core/temperature` and its arguments."""
        assert isinstance(self.temperature, Auto)
        # A hard choice needs a direction and not a derivative, so it holds its temperature fixed.
        scores = lax.stop_gradient(scores) if self.hard else scores
        temperature = self.temperature.scale * rules.recomputed_unless_saved(rule)(*scores)
        # A sample's noise has a scale of 1, whatever that of the scores.
        return jnp.maximum(temperature, 1) if self.traits.draws_sample else temperature

    def row_spec(self, logits: Array, *, keepdims: bool = False) -> PartitionSpec:
        """The sharding of a result with one value per row."""
        spec = enumerate(spec_of(logits))
        if keepdims:
            return PartitionSpec(*(None if a in self.axes.axes else s for a, s in spec))
        return PartitionSpec(*(s for a, s in spec if a not in self.axes.axes))


def check_temperature(temperature: Temperature | Auto, axes: ClassAxes) -> Array | Auto:
    """Checks a temperature that may be `"auto"`."""
    if isinstance(temperature, Auto):
        return temperature
    if not isinstance(temperature, str):
        return checks.check_temperature(temperature, axes)
    if temperature != "auto":
        raise ValueError(f"temperature must be a positive number or 'auto', got {temperature!r}.")
    return Auto()


def logits_spec(logits: Array, *args: Any, **options: Any) -> PartitionSpec:
    """The sharding of a result that has the shape of the logits."""
    return PartitionSpec(*spec_of(logits))


def _gaps_to_largest(logits: Array, keep: Array | None, axis: int) -> Array:
    """Integer logits less their maximum, as float32. A plain cast would merge large neighbours."""
    if logits.dtype == bool:
        return logits.astype(jnp.float32)
    limits = jnp.iinfo(logits.dtype)
    lowest = jnp.asarray(limits.min, logits.dtype)
    largest = jnp.max(logits, axis, keepdims=True, where=keep, initial=lowest)
    return -lax.bitcast_convert_type(largest - logits, f"uint{limits.bits}").astype(jnp.float32)

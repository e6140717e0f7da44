"""One rule for each primitive, which `diagnose`, `relax` and `expectation` all read.

A primitive that is not listed is smooth in floats, and a dead end for an index.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_relax._transforms.primitives import axes, choices, floats, thresholds
from jax_relax._transforms.primitives.axes import AxisMap
from jax_relax._transforms.primitives.discrete import Discrete
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Step

_ALL, _NONE = slice(None), slice(0)


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a primitive does.

    Attributes:
        axes: Its batch axes: see `axes.py`.
        moved: The operands whose entries it only rearranges.
        numpy: The same function in NumPy, if it is elementwise.
        on_floats: The same function of integers or flags that are held as floats.
        is_linear: Whether `on_floats` is linear in each operand, and so exact for a jump of any
            size. Otherwise it only suits a number that moves one step at a time.
        indexed: The operands that say where it reads or writes.
        write: Maps the old entry and the update to the new entry, if it writes.
        discrete: Describes the step, if it is a discrete one.
        is_flat: Whether its float results have no derivative either.
        is_singular: Whether its derivative can be infinite where its operands are finite.
        is_separate: Whether each output takes its gradient to its own operand alone.
        mixes: Whether it makes new features of its operands, as a layer of a network does.
        reshards: Whether it changes how its operand lies on a mesh, as it then must a shadow.
    """

    axes: Callable[[Step, int], AxisMap] = axes.none
    moved: slice = dataclasses.field(default_factory=lambda: _NONE)
    numpy: Callable[..., Any] | None = None
    on_floats: Callable[..., Array] | None = None
    is_linear: bool = False
    indexed: slice = dataclasses.field(default_factory=lambda: _NONE)
    write: Callable[[Array, Array], Array] | None = None
    discrete: Callable[[Step], Discrete | None] | None = None
    is_flat: bool = False
    is_singular: bool = False
    is_separate: bool = False
    mixes: bool = False
    reshards: bool = False

    @property
    def moves(self) -> bool:
        return self.moved != _NONE

    @property
    def is_elementwise(self) -> bool:
        return self.axes is axes.same


def _elementwise(numpy: Callable[..., Any] | None = None, **fields: Any) -> Rule:
    return Rule(axes.same, numpy=numpy, **fields)


def _scatter(write: Callable[[Array, Array], Array], **fields: Any) -> Rule:
    return Rule(axes.scattered, indexed=slice(1, 2), write=write, **fields)


def _truncated_division(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_LINEAR: dict[str, Any] = {"on_floats": floats.unchanged, "is_linear": True}
_LOGICAL: dict[str, Any] = {"on_floats": floats.logical, "is_linear": True}
_LOCAL: dict[str, Any] = {"on_floats": floats.unchanged}
_COMPARES: dict[str, Any] = {"discrete": thresholds.comparison}

_SMOOTH = "exp2 expm1 logistic tanh sin cos tan sinh cosh atan asinh erf erfc add_any real imag"
_SINGULAR = "exp log log1p sqrt rsqrt cbrt pow atan2 asin acos acosh atanh erf_inv lgamma digamma"

RULES: dict[str, Rule] = {
    # Choices.
    **dict.fromkeys(["argmax", "argmin"], Rule(axes.reduced, discrete=choices.argmax)),
    **dict.fromkeys(["top_k", "approx_top_k"], Rule(discrete=choices.top_k)),
    "sort": Rule(axes.across, discrete=choices.sort, is_separate=True),
    **dict.fromkeys(
        ["pure_callback", "io_callback"], Rule(discrete=choices.callback, is_flat=True, mixes=True)
    ),
    # Thresholds.
    "gt": _elementwise(np.greater, **_COMPARES),
    "ge": _elementwise(np.greater_equal, **_COMPARES),
    **dict.fromkeys(["lt", "lt_to"], _elementwise(np.less, **_COMPARES)),
    **dict.fromkeys(["le", "le_to"], _elementwise(np.less_equal, **_COMPARES)),
    **dict.fromkeys(["eq", "eq_to"], _elementwise(np.equal, **_COMPARES, **_LOGICAL)),
    "ne": _elementwise(np.not_equal, **_COMPARES, **_LOGICAL),
    "sign": _elementwise(np.sign, discrete=thresholds.sign, is_flat=True),
    **dict.fromkeys(
        ["round", "floor", "ceil"], _elementwise(discrete=thresholds.rounding, is_flat=True)
    ),
    "convert_element_type": _elementwise(
        lambda x: x, on_floats=lambda _, x: x, is_linear=True, discrete=thresholds.cast
    ),
    jaxprs.SEARCHSORTED: Rule(discrete=thresholds.binning),
    **dict.fromkeys(["stop_gradient", "bitcast_convert_type"], Rule(is_flat=True)),
    # Arithmetic and logic.
    "add": _elementwise(np.add, **_LINEAR),
    "sub": _elementwise(np.subtract, **_LINEAR),
    "neg": _elementwise(np.negative, **_LINEAR),
    "mul": _elementwise(np.multiply, **_LINEAR),
    "div": _elementwise(_truncated_division, **_LOCAL, is_singular=True),
    "rem": _elementwise(np.fmod, **_LOCAL),
    "max": _elementwise(np.maximum, **_LOCAL),
    "min": _elementwise(np.minimum, **_LOCAL),
    "abs": _elementwise(np.abs, **_LOCAL),
    "clamp": _elementwise(lambda low, x, high: np.clip(x, low, high), **_LOCAL),
    **dict.fromkeys(["square", "integer_pow"], _elementwise(**_LOCAL)),
    "and": _elementwise(np.bitwise_and, **_LOGICAL),
    "or": _elementwise(np.bitwise_or, **_LOGICAL),
    "xor": _elementwise(np.bitwise_xor, **_LOGICAL),
    "not": _elementwise(np.invert, **_LOGICAL),
    **dict.fromkeys(
        ["shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count"],
        _elementwise(),
    ),
    **dict.fromkeys(_SMOOTH.split(), _elementwise()),
    **dict.fromkeys(_SINGULAR.split(), _elementwise(is_singular=True)),
    "select_n": _elementwise(
        lambda which, *cases: np.choose(which.astype(int), cases),
        moved=slice(1, None),
        on_floats=floats.selection,
        is_linear=True,
        discrete=thresholds.heaviside,
    ),
    # Reductions.
    **dict.fromkeys(["reduce_sum", "reduce_prod"], Rule(axes.reduced, **_LINEAR)),
    **dict.fromkeys(["reduce_and", "reduce_or"], Rule(axes.reduced, **_LOGICAL)),
    **dict.fromkeys(["reduce_max", "reduce_min"], Rule(axes.reduced, **_LOCAL)),
    **dict.fromkeys(["cumsum", "cumprod"], Rule(axes.across, **_LINEAR)),
    **dict.fromkeys(["cummax", "cummin"], Rule(axes.across, **_LOCAL)),
    "dot_general": Rule(on_floats=floats.product, is_linear=True, mixes=True),
    "conv_general_dilated": Rule(mixes=True),
    # Rearrangements.
    **dict.fromkeys(
        ["copy", "name", "sharding_constraint", "device_put", "optimization_barrier"],
        _elementwise(lambda x: x, moved=_ALL, is_separate=True),
    ),
    **dict.fromkeys(["reshard", "pvary"], _elementwise(lambda x: x, moved=_ALL, reshards=True)),
    **dict.fromkeys(["reshape", "squeeze"], Rule(axes.reshaped, _ALL)),
    **dict.fromkeys(["slice", "split", "concatenate", "tile"], Rule(axes.unresized, _ALL)),
    "broadcast_in_dim": Rule(axes.broadcast, _ALL),
    "transpose": Rule(axes.transposed, _ALL),
    "rev": Rule(axes.across, _ALL),
    "stack": Rule(axes.stacked, _ALL),
    "unstack": Rule(axes.reduced, _ALL),
    **dict.fromkeys(["pad", graph.MERGE, graph.RESIZE], Rule(moved=_ALL)),
    graph.BRANCH: Rule(moved=slice(1, None), indexed=slice(1)),
    # Reads and writes.
    "gather": Rule(axes.gathered, slice(1), indexed=slice(1, 2)),
    "dynamic_slice": Rule(axes.unresized, slice(1), indexed=slice(1, None)),
    "dynamic_update_slice": Rule(
        axes.unresized, slice(2), indexed=slice(2, None), write=lambda _, new: new
    ),
    "scatter": _scatter(lambda _, new: new, moved=slice(0, 3, 2)),
    "scatter-add": _scatter(jnp.add, on_floats=floats.scatter_add, is_linear=True),
    "scatter-sub": _scatter(jnp.subtract),
    "scatter-mul": _scatter(jnp.multiply),
    "scatter-min": _scatter(jnp.minimum),
    "scatter-max": _scatter(jnp.maximum),
}

DISCRETE_SAMPLERS = frozenset(
    {"categorical", "choice", "bernoulli", "binomial", "multinomial", "geometric", "poisson"}
)
_UNLISTED = Rule()
_OTHER = "rx.straight_through(forward, surrogate), with a smooth surrogate"


def rule_of(step: Step) -> Rule:
    """The rule for a step's primitive."""
    return RULES.get(step.name.removeprefix(jaxprs.UNKNOWN), _UNLISTED)


def is_flat(step: Step) -> bool:
    """Whether a step blocks the gradient even of its float results."""
    # Only to pass on a NaN, `jnp.heaviside` selects its input, which would look like a live path.
    return rule_of(step).is_flat or (step.name == "select_n" and jaxprs.HEAVISIDE in step.helpers)


def discrete_of(step: Step) -> Discrete | None:
    """Describes a step that is discrete in itself, as opposed to one that takes integers."""
    recognise = rule_of(step).discrete
    discrete = recognise and recognise(step)
    return _within_sampler(discrete, step) if discrete else None


def describe(step: Step) -> Discrete:
    """Describes any step that blocks a gradient."""
    unlisted = Discrete(step.name.removeprefix(jaxprs.UNKNOWN), _OTHER)
    return discrete_of(step) or _within_sampler(unlisted, step)


def _within_sampler(discrete: Discrete, step: Step) -> Discrete:
    sampler = step.place.sampler
    return choices.as_sample(discrete, sampler) if sampler in DISCRETE_SAMPLERS else discrete

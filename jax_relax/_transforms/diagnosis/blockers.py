"""The operations that stop a gradient, and the mend for each."""

import dataclasses
import enum
from typing import Self

from jax_relax._transforms.program import jaxprs
from jax_relax._transforms.program.graph import CUSTOM_RULES, Step
from jax_relax._transforms.program.places import Place


class Kind(enum.Enum):
    """How suspicious a blocker is when the gradient has another way round it."""

    CHOICE = enum.auto()  # Always worth a mention.
    THRESHOLD = enum.auto()  # Harmless where it only picks the piece of a piecewise function.
    MEANT = enum.auto()  # Never worth one.
    UNKNOWN = enum.auto()  # May not block at all: it could not be examined.


_ARGMAX = (
    "rx.gather(values, scores) for values[index], rx.one_hot(scores) or rx.argmax(scores); "
    "or wrap the function in rx.relax"
)
_ARGMIN = (
    "rx.gather(values, -scores) for values[index], rx.one_hot(-scores) or rx.argmin(scores); "
    "or wrap the function in rx.relax"
)
_TOP_K = "rx.gather_top_k(values, scores, k) for values[indices], or rx.k_hot(scores, k)"
_SAMPLE = (
    "rx.gumbel_softmax(key, logits, hard=True) for a one-hot, or "
    "rx.gather(values, logits, method='gumbel_softmax', key=key) for values[sample]"
)
_COMPARISON = (
    "rx.straight_through(lambda x: x > 0, jax.nn.sigmoid)(a - b) for a > b, "
    "or rx.one_hot(scores) for scores == scores.max()"
)
_STEP = "rx.straight_through(lambda x: x > 0, jax.nn.sigmoid)(x)"
_CAST = (
    "rx.take(values, position) for values[position.astype(int)], "
    "or rx.straight_through(jnp.trunc, lambda x: x)(x)"
)
_OTHER = "rx.straight_through(forward, surrogate), with a smooth surrogate"
_STOPPED = "probably meant; if not, remove it, or use rx.straight_through(forward, surrogate)"
_RULE = "probably meant; if not, return this gradient from the rule, as with rx.custom_gradient"
_UNKNOWN = "diagnose the function that it is given, or look at the values of jax.grad"

_ROUNDING = {
    name: (name, Kind.THRESHOLD, f"rx.straight_through(jnp.{name}, {surrogate})(x)")
    for name, surrogate in [
        ("round", "lambda x: x"),
        ("floor", "lambda x: x"),
        ("ceil", "lambda x: x"),
        ("sign", "jnp.tanh"),
    ]
}
_COMPARISONS = {
    name: (f"comparison ({symbol})", Kind.THRESHOLD, _COMPARISON)
    for name, symbol in {
        **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
        **{"lt_to": "<", "le_to": "<=", "eq_to": "=="},
    }.items()
}
_KNOWN = {
    "argmax": ("argmax", Kind.CHOICE, _ARGMAX),
    "argmin": ("argmin", Kind.CHOICE, _ARGMIN),
    "top_k": ("top_k indices", Kind.CHOICE, _TOP_K),
    "approx_top_k": ("top_k indices", Kind.CHOICE, _TOP_K),
    "sort": ("sort indices", Kind.CHOICE, _TOP_K),
    "convert_element_type": ("cast to integer", Kind.THRESHOLD, _CAST),
    "heaviside": ("heaviside", Kind.THRESHOLD, _STEP),
    "stop_gradient": ("stop_gradient", Kind.MEANT, _STOPPED),
    **dict.fromkeys(CUSTOM_RULES, ("custom derivative rule", Kind.MEANT, _RULE)),
    **_ROUNDING,
    **_COMPARISONS,
}

_DISCRETE_SAMPLERS = frozenset(
    {"categorical", "choice", "bernoulli", "binomial", "multinomial", "geometric", "poisson"}
)

# These return floats. Any other primitive blocks a gradient by returning integers or booleans.
_ZERO_DERIVATIVE = frozenset({*_ROUNDING, "heaviside", "stop_gradient", "bitcast_convert_type"})


def has_zero_derivative(step: Step) -> bool:
    """Whether a step blocks the gradient even of its float results."""
    return _name(step) in _ZERO_DERIVATIVE


def _name(step: Step) -> str:
    # Only to pass on a NaN, `jnp.heaviside` selects its input, which would look like a live path.
    if step.name == "select_n" or step.name in _COMPARISONS:
        callers = (outer.params.get("name") for outer in step.ancestors())
        return "heaviside" if jaxprs.HEAVISIDE in callers else step.name
    return step.name.removeprefix(jaxprs.UNKNOWN)


@dataclasses.dataclass(frozen=True)
class Blocker:
    """An operation that passes on an input's influence, but not its gradient."""

    operation: str
    place: Place
    kind: Kind
    mend: str

    @classmethod
    def at(cls, step: Step) -> Self:
        """Describes a step that blocks."""
        place = step.place
        operation, kind, mend = _KNOWN.get(_name(step), (_name(step), Kind.THRESHOLD, _OTHER))
        if step.name == "convert_element_type" and step.outputs[0].aval.dtype == bool:
            operation, mend = "cast to bool", _COMPARISON
        if place.sampler in _DISCRETE_SAMPLERS and kind is not Kind.MEANT:
            operation, kind, mend = f"sampling (jax.random.{place.sampler})", Kind.CHOICE, _SAMPLE
        # Our own functions pair each discrete step with a relaxation.
        return cls(operation, place, Kind.MEANT if place.ours else kind, mend)

    @classmethod
    def unexamined(cls, step: Step, error: Exception | None = None) -> Self:
        """Describes a step that could not be opened, or a rule that raised `error` when traced."""
        if error is None:
            return cls(_name(step), step.place, Kind.UNKNOWN, _UNKNOWN)
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        mend = f"look at the values of jax.grad; traced alone, the rule raised {summary}"
        return cls("custom derivative rule", step.place, Kind.UNKNOWN, mend)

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
_SORT = (
    "rx.sort_by(values, scores) for values[argsort(scores)], rx.rank(scores) for ranks, or "
    "rx.gather_top_k(values, scores, k) for the first few"
)
_CALLBACK = (
    "JAX cannot differentiate it; wrap a solver in rx.through_solver, and give anything else a "
    "rule with rx.custom_gradient"
)
_SAMPLE = (
    "rx.gumbel_softmax(key, logits, hard=True) for a one-hot, or "
    "rx.gather(values, logits, method='gumbel_softmax', key=key) for values[sample]"
)
_BERNOULLI = "rx.gate(logits, method='gumbel_softmax', key=key), which takes log-odds"
_COMPARISON = (
    "rx.{0}(a, b) for a {1} b, and rx.where(rx.{0}(a, b), x, y) for jnp.where; "
    "or rx.switch(logits, branches) for a choice of branch"
)
_EQUALITY = "rx.one_hot(scores) for scores == scores.max(), or rx.less(abs(a - b), tolerance)"
_STEP = "rx.gate(x), which is x > 0"
_BINS = "rx.digitize(x, edges), which is jnp.searchsorted(edges, x, side='right')"
_ROUND = "rx.round(x), or rx.quantize(x, step, low, high) for a grid with a learned step"
_CAST = "rx.take(values, position) for values[position.astype(int)], or rx.floor(x) or rx.round(x)"
_OTHER = "rx.straight_through(forward, surrogate), with a smooth surrogate"
_STOPPED = "probably meant; if not, remove it, or use rx.straight_through(forward, surrogate)"
_RULE = "probably meant; if not, return this gradient from the rule, as with rx.custom_gradient"
_UNKNOWN = "diagnose the function that it is given, or look at the values of jax.grad"

_ROUNDING = {
    "round": ("round", Kind.THRESHOLD, _ROUND),
    **{name: (name, Kind.THRESHOLD, f"rx.{name}(x)") for name in ("floor", "ceil", "sign")},
}
_COMPARISONS = {
    name: (f"comparison ({symbol})", Kind.THRESHOLD, mend)
    for names, symbol, mend in [
        (["gt"], ">", _COMPARISON.format("greater", ">")),
        (["ge"], ">=", _COMPARISON.format("greater_equal", ">=")),
        (["lt", "lt_to"], "<", _COMPARISON.format("less", "<")),
        (["le", "le_to"], "<=", _COMPARISON.format("less_equal", "<=")),
        (["eq", "eq_to"], "==", _EQUALITY),
        (["ne"], "!=", _EQUALITY),
    ]
    for name in names
}
_CALLBACKS = ("pure_callback", "io_callback")
_KNOWN = {
    "argmax": ("argmax", Kind.CHOICE, _ARGMAX),
    "argmin": ("argmin", Kind.CHOICE, _ARGMIN),
    "top_k": ("top_k indices", Kind.CHOICE, _TOP_K),
    "approx_top_k": ("top_k indices", Kind.CHOICE, _TOP_K),
    "sort": ("sort indices", Kind.CHOICE, _SORT),
    **{name: (name, Kind.CHOICE, _CALLBACK) for name in _CALLBACKS},
    "convert_element_type": ("cast to integer", Kind.THRESHOLD, _CAST),
    "heaviside": ("heaviside", Kind.THRESHOLD, _STEP),
    "digitize": ("digitize", Kind.THRESHOLD, _BINS),
    "searchsorted": ("searchsorted", Kind.THRESHOLD, _BINS),
    "stop_gradient": ("stop_gradient", Kind.MEANT, _STOPPED),
    **dict.fromkeys(CUSTOM_RULES, ("custom derivative rule", Kind.MEANT, _RULE)),
    **_ROUNDING,
    **_COMPARISONS,
}

_DISCRETE_SAMPLERS = frozenset(
    {"categorical", "choice", "bernoulli", "binomial", "multinomial", "geometric", "poisson"}
)

# These return floats. Any other primitive blocks a gradient by returning integers or booleans.
_ZERO_DERIVATIVE = frozenset(
    {*_ROUNDING, *_CALLBACKS, "heaviside", "stop_gradient", "bitcast_convert_type"}
)


def has_zero_derivative(step: Step) -> bool:
    """Whether a step blocks the gradient even of its float results."""
    return _name(step) in _ZERO_DERIVATIVE


def _callers(step: Step) -> set[str | None]:
    return {outer.params.get("name") for outer in step.ancestors()}


def _name(step: Step) -> str:
    # Only to pass on a NaN, `jnp.heaviside` selects its input, which would look like a live path.
    if step.name == "select_n" or step.name in _COMPARISONS:
        return "heaviside" if jaxprs.HEAVISIDE in _callers(step) else step.name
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
        name = next((name for name in jaxprs.BINNING if name in _callers(step)), _name(step))
        operation, kind, mend = _KNOWN.get(name, (name, Kind.THRESHOLD, _OTHER))
        if step.name == "convert_element_type" and step.outputs[0].aval.dtype == bool:
            operation, mend = "cast to bool", _STEP
        if place.sampler in _DISCRETE_SAMPLERS and kind is not Kind.MEANT:
            operation, kind = f"sampling (jax.random.{place.sampler})", Kind.CHOICE
            mend = _BERNOULLI if place.sampler == "bernoulli" else _SAMPLE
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

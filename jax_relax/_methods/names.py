"""Turns a `method` argument into a method object."""

import dataclasses

from jax_relax._methods.categorical import Categorical
from jax_relax._methods.entmax import Entmax
from jax_relax._methods.gumbel import Gumbel
from jax_relax._methods.gumbel_rao import GumbelRao
from jax_relax._methods.perturbed import Perturbed
from jax_relax._methods.protocol import Method, traits_of
from jax_relax._methods.reinmax import ReinMax
from jax_relax._methods.softmax import Softmax
from jax_relax._methods.sparsemax import Sparsemax

METHODS: dict[str, Method] = {
    "softmax": Softmax(),
    "sparsemax": Sparsemax(),
    "entmax15": Entmax(),
    "gumbel_softmax": Gumbel(),
    "categorical": Categorical(),
    "reinmax": ReinMax(),
    "gumbel_rao": GumbelRao(),
    "perturbed": Perturbed(),
}


def as_method(method: str | Method) -> Method:
    """The object that a name stands for, or the given object if it is a usable method."""
    names = ", ".join(map(repr, METHODS))
    if isinstance(method, str):
        if method not in METHODS:
            raise ValueError(f"Unknown method {method!r}. Pass a Method or one of: {names}.")
        return METHODS[method]
    if isinstance(method, type) and issubclass(method, Method):
        raise TypeError(f"method must be an instance, got the class. Write {method.__name__}().")
    if not isinstance(method, Method):
        raise TypeError(f"method must be a Method or one of {names}; got {method!r}.")
    if not dataclasses.is_dataclass(method):
        raise TypeError(
            f"{type(method).__name__} must be a dataclass to serve as a method. "
            "Decorate it with @dataclasses.dataclass(frozen=True)."
        )
    return method


def check_softmax(function: str, method: Method, alternative: str) -> None:
    """For a function whose relaxation is defined under softmax alone, with or without noise."""
    if (traits := traits_of(method)).fixed_alpha != 1 or traits.chooses:
        inner = method._after_noise()
        name = next((n for n, m in METHODS.items() if type(m.checked()) is type(inner)), None)
        given = type(inner).__name__.strip("_") + (f" ({name!r})" if name else "")
        raise ValueError(
            f"{function} has no meaning for {given}. Pass method='softmax' or 'gumbel_softmax', "
            f"or use {alternative}."
        )

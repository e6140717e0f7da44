"""Explains a use of an index that `relax` cannot give a gradient."""

from jax_relax._transforms.program import graph, jaxprs
from jax_relax._transforms.program.graph import Step
from jax_relax._transforms.program.places import Place
from jax_relax._transforms.relaxation.facts import Lost

_GATHER = "rx.gather(values, scores)"
_ONE_HOT = "rx.one_hot(scores)"
_EXPLICIT = f"{_GATHER}, {_ONE_HOT} or rx.argmax(scores)"

_ENCLOSURES = {
    "while": (
        "it is inside a while_loop, which JAX cannot differentiate in reverse",
        "Use jax.lax.scan, or a fori_loop with static bounds",
    ),
    "shard_map": (
        "it is inside a shard_map or pmap",
        f"Apply rx.relax to the function that is mapped, or call {_EXPLICIT} there",
    ),
    "custom_vmap_call": ("it is inside a custom_vmap", f"Call {_EXPLICIT} there"),
}


def refusal(lost: Lost) -> ValueError:
    """The error for a lost choice that reaches a float output."""
    choice, use = lost.choice.place, lost.step.place
    if lost.choice.is_unknown:
        name = lost.choice.name.removeprefix(jaxprs.UNKNOWN)
        return ValueError(
            f"relax cannot give the choice inside '{name}' at {choice} a gradient: that operation "
            f"could not be examined.\n{_quote(choice)}"
            f"Apply rx.relax to the function that it is given, or call {_EXPLICIT} there."
        )
    cause, mend = _explain(lost.step)
    return ValueError(
        f"relax cannot give the {lost.choice.name} at {choice} a gradient through its use at "
        f"{use}: {cause}.\n{''.join(map(_quote, dict.fromkeys([choice, use])))}"
        f"{mend}.\nIf this use should have no gradient, give it an index of its own: "
        f"jnp.{lost.choice.name}(jax.lax.stop_gradient(scores))."
    )


def _explain(step: Step) -> tuple[str, str]:
    for outer in step.ancestors():
        if outer.name in _ENCLOSURES:
            return _ENCLOSURES[outer.name]
    if step.name in graph.CUSTOM_RULES:
        return "the index enters a custom derivative rule", f"Pass the rule {_ONE_HOT} instead"
    if step.name == graph.BRANCH:
        return "the index picks a branch", f"Stack the results of the branches and call {_GATHER}"
    if step.name in ("gather", "dynamic_slice"):
        if not step.inputs[0].is_inexact:
            cause = "the index reads integers, which have no gradient"
            return cause, f"Look up the floats for every class first, then call {_GATHER}"
        cause = "the index does not read a single row from an axis with a row for each class"
        return cause, f"Stack one window or row for each class and call {_GATHER}"
    if step.name.startswith("scatter") or step.name == "dynamic_update_slice":
        return "the index says where to write", f"Multiply what is written by {_ONE_HOT} instead"
    if step.name == "select_n":
        return "the choice acts as a mask", f"Multiply by {_ONE_HOT} instead"
    return (
        f"'{step.name.rpartition(':')[2]}' is applied to it while it is an integer or boolean",
        f"Call {_EXPLICIT}, which gives a float index, or coordinates for a tuple axis",
    )


def _quote(place: Place) -> str:
    return f"    {place}: {place.code}\n" if place.code else ""

"""Recognises an argmax that is part of a hand-written search over spans or chains."""

from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.graph.constants import varies
from jax_relax._transforms.graph.program import Step
from jax_relax._transforms.graph.rule import Trait

_SPAN = "rx.span(start, end), which picks the best span without the table of all of them"
_CHAIN = "rx.viterbi(emissions, transitions), or rx.dynamic_program for any other recurrence"


def structured_fix(step: Step) -> str | None:
    """The function that replaces the whole search, if there is one."""
    if not step.has(Trait.COMPETITION) or "axes" not in step.params:
        return None
    passed = Trait.ADD, Trait.PRODUCT, Trait.RELAYOUT, Trait.SELECT
    earlier = nearby(step.inputs, lambda each: each.has(*passed))
    classes = step.inputs[0].shape[step.params["axes"][0]]
    for table in filter(None, (value.made_by(Trait.ADD, Trait.PRODUCT) for value in earlier)):
        shape = table.outputs[0].shape[-2:]
        if len(shape) != 2 or shape[0] != shape[1] or len(table.inputs) != 2:
            continue
        rank = len(table.outputs[0].shape)
        spread = [(varies(value, rank - 2), varies(value, rank - 1)) for value in table.inputs]
        if set(spread) == {(True, False), (False, True)} and classes == shape[0] ** 2:
            return _SPAN
        # The best totals so far, which are the maxima of the step before, meet the transitions.
        totals = (value for value, axes in zip(table.inputs, spread, strict=True) if sum(axes) == 1)
        behind = nearby(totals, lambda each: each.has(Trait.MERGE, *passed))
        maxima = filter(None, (value.made_by(Trait.EXTREME) for value in behind))
        if classes == shape[0] and any(each.inputs[0].shape[-2:] == shape for each in maxima):
            return _CHAIN
    return None

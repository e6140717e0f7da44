"""Finds the flags that only drop entries from a later max, argmax, sort or softmax.

The constant that stands for `-inf` there would scale a straight-through gradient. Its size is never
looked at, since 500 does the job as well as 1e9.
"""

import functools
from collections.abc import Iterator

import numpy as np

from jax_relax._transforms.analysis.dataflow import Dataflow, Edge, nearby
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.constants import is_uniform, known, known_scalar, varies
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.graph.windows import Windows
from jax_relax._transforms.primitives.logits import is_softmax
from jax_relax._transforms.tracing.unfold import holds


def find_masks(program: Program, flow: Dataflow) -> Iterator[Edge]:
    """The edges by which such flags, or the index of a write, meet the scores."""
    flags, masked = _made_of_flags(program, flow), dict[Value, Value]()
    zeroed = dict[Value, Edge]()
    for step in program.steps:
        maskers = step.indices if step.rule.write else [v for v in step.inputs if v in flags]
        if flow.varied.isdisjoint(maskers) or len(step.outputs) != 1:
            continue
        (scores,), root = step.outputs, _root(maskers[0], flags)
        if scores in flags or not scores.is_inexact or scores.size == 1:
            continue
        if (test := laid_out_from(maskers[0])[0].made_by(Trait.EQUALITY)) and test.place.is_special:
            continue  # `logsumexp` skips the terms whose weight is zero, which changes nothing.
        # A softmax is often masked again afterwards, where it is zero anyway.
        is_again = root in masked and _drops(step) and masked[root] in nearby(step.inputs, bool)
        if is_again or _is_mask(program, flow, step, maskers):
            masked[root] = scores
            yield from ((value, scores) for value in maskers)
            # The entries may be zeroed first, as in `scores * keep - 1e9 * (1 - keep)`.
            edge = zeroed.pop(root, None)
            if edge and edge[1] in nearby(step.inputs, bool):
                yield from [edge] if _only_competes(program, flow, edge[1], True) else []
        elif _drops(step):
            zeroed[root] = maskers[0], scores


def is_penalty(term: Value) -> bool:
    """Whether a term of some scores is made of flags and constants alone, as `-1e9 * taken` is."""

    def parts(value: Value) -> list[Value]:
        step = value.made_by(Trait.ADD, Trait.PRODUCT, Trait.SELECT, Trait.LOG, Trait.RELAYOUT)
        return step.inputs if step and not _is_number(value) else []

    earlier = closure([term], parts, limit=16)
    unknown = [value for value in earlier if not (_is_number(value) or parts(value))]
    # Flags that are given as floats show only by the form `(1 - keep) * size`.
    is_marked = any(value.source and _marks_flags(value.source) for value in earlier)
    return len(earlier) < 16 and all(is_marked and value.source is None for value in unknown)


def _root(value: Value, flags: set[Value]) -> Value:
    """The flags before they were cast, broadcast, negated or scaled."""
    while (step := value.source) and (step.rule.is_elementwise or step.has(Trait.RELAYOUT)):
        parts = [part for part in step.inputs if known_scalar(part) is None]
        if len(parts) != 1 or parts[0] not in flags:
            break
        value = parts[0]
    return value


def _is_mask(program: Program, flow: Dataflow, step: Step, maskers: list[Value]) -> bool:
    if step.has(Trait.CUSTOM_RULE):
        return maskers[0].is_bool and _normalises(program, step)
    if step.has(Trait.ADD):
        # Beside noise alone, the logarithm of a one-hot is the scores themselves.
        is_alone = flow.varied.isdisjoint(set(step.inputs) - set(maskers))
        if is_alone and laid_out_from(maskers[0])[0].made_by(Trait.LOG):
            return False
        is_scaled = step.rule.signs != (1, 1) or not all(map(_is_plain, maskers))
        return _only_competes(program, flow, step.outputs[0], is_scaled)
    if step.has(Trait.PRODUCT):
        has_constant = any(map(is_uniform, step.inputs))
    else:
        fills = [step.inputs[0], Windows.of(step).updates] if step.rule.write else step.moved
        is_choice = bool(step.rule.write or step.has(Trait.SELECT))
        has_constant = is_choice and any(_is_fill(fill, fills) for fill in fills)
    return has_constant and _only_competes(program, flow, step.outputs[0], is_scaled=True)


def _drops(step: Step) -> bool:
    fills = map(known_scalar, step.moved if step.has(Trait.SELECT) else [])
    return step.has(Trait.PRODUCT) or any(fill in (0, -np.inf) for fill in fills)


def _is_fill(value: Value, branches: list[Value]) -> bool:
    """Whether it is one number, each row's extreme, or that or the other branch less a number."""
    root = laid_out_from(value)[0]
    terms = step.inputs if (step := root.made_by(Trait.ADD)) else [root]
    rest = [laid_out_from(term)[0] for term in terms if not is_uniform(term)]
    if len(rest) != 1:
        return not rest and known_scalar(value) != 0
    is_shifted = len(terms) == 2 and any(map(rest[0].equals, branches))
    return is_shifted or (bool(rest[0].made_by(Trait.EXTREME)) and rest[0].size < value.size)


def _made_of_flags(program: Program, flow: Dataflow) -> set[Value]:
    """The values that are made from flags, places and known numbers, and from nothing else."""

    def parts(step: Step) -> list[Value]:
        if step.rule.write:
            return [step.inputs[0], Windows.of(step).updates]
        if step.has(Trait.CLIP):  # The `or` of flags and a padding mask that is given as floats.
            return [value for value in step.inputs if value in flow.varied]
        traits = Trait.SUM, Trait.CUMSUM, Trait.EXTREME, Trait.DOT, Trait.KEEPS_FLAGS
        is_simple = step.rule.is_elementwise or step.has(*traits)
        return step.moved if step.indices else step.inputs if is_simple or step.moved else []

    def later(value: Value) -> list[Value]:
        return [v for user in program.users[value] if parts(user) for v in user.outputs]

    starts = (
        s.outputs[0] for s in program.steps if s.outputs and (s.rule.write or _marks_flags(s))
    )
    found = closure((value for value in starts if value in flow.varied), later)
    flags = {value for value in found if not flow.trains[value]}
    is_number = functools.cache(_is_number)
    # A carry is taken for flags until one of its parts turns out to be something else.
    pending = [value for value in found if value in flags]
    for value in pending:
        made_from = parts(value.source) if value.source and not _marks_flags(value.source) else []
        if value in flags and not all(part in flags or is_number(part) for part in made_from):
            flags.remove(value)
            pending += later(value)
    return flags


def _marks_flags(step: Step) -> bool:
    """Whether it returns booleans, or is `(1 - keep) * size`, whatever `keep` was made from."""
    if not step.has(Trait.PRODUCT) or not any(map(is_uniform, step.inputs)):
        return step.outputs[0].is_bool
    sums = (laid_out_from(value)[0].made_by(Trait.ADD) for value in step.inputs)
    return any(
        known_scalar(v) == 1 for s in sums if s and s.rule.signs == (1, -1) for v in s.inputs
    )


def _is_number(value: Value) -> bool:
    """Whether it holds flags, or is known to hold one number beside zeros."""
    contents = None if value.is_bool else known(value)
    if contents is None:
        return value.is_bool
    filled = contents[contents != 0]
    return bool(np.all(filled == filled[:1]))


def _is_plain(flags: Value) -> bool:
    """Whether it is still 0 or 1, or a count, with no constant in it."""
    earlier = nearby([flags], lambda step: not step.outputs[0].is_bool)
    return all(known_scalar(value) in (None, 0, 1) for value in earlier) and not any(
        value.made_by(Trait.LOG, Trait.PRODUCT) or (value.source and -1 in value.source.rule.signs)
        for value in earlier
    )


def _only_competes(program: Program, flow: Dataflow, scores: Value, is_scaled: bool) -> bool:
    """Follows the scores while they are shifted, scaled and moved. Any other use is no mask's."""
    group, competes, pending = flow.group_of([scores]), False, [scores]
    for value in pending:
        for user in program.users[value]:
            others = [other for other in user.inputs if other is not value]
            if flow.group_of(user.outputs) != group:
                continue
            if value is scores and _treats_rows_alike(flow, scores, user):
                pending += user.outputs
            elif user.has(Trait.COMPETITION) or _normalises(program, user):
                competes = True
            elif user.has(Trait.STOP_GRADIENT, Trait.CHECK, Trait.EXP):
                continue
            elif user.rule.is_elementwise and any(_is_extreme(other, value) for other in others):
                # From here they are relative to the best, as in a softmax.
                competes |= bool(program.after(user.outputs[0], Trait.EXP))
            elif user.indices and not user.rule.write and not user.has(Trait.SELECT):
                continue  # The score of an entry that was chosen.
            elif _is_pairwise(user) and any(_is_rival(flow, user, other) for other in others):
                competes = True
            elif _is_pairwise(user) or _keeps_order(user) or user.moved or user.rule.write:
                pending += (output for output in user.outputs if output not in pending)
            elif user.has(Trait.PRODUCT) and any(map(is_softmax, others)):
                continue  # A dropped entry has no weight, as in an entropy.
            elif user.has(Trait.PRODUCT, Trait.QUOTIENT) and any(map(_is_temperature, others)):
                is_scaled = True
                pending += (output for output in user.outputs if output not in pending)
            else:
                return False
    return competes and is_scaled


def _is_pairwise(step: Step) -> bool:
    """Whether it is the larger or smaller of two arrays, or a smooth one such as `logaddexp`."""
    return len(step.inputs) <= 2 and (
        step.has(Trait.CLIP) or (step.has(Trait.CUSTOM_RULE) and holds(step, Trait.CLIP))
    )


def _is_rival(flow: Dataflow, step: Step, other: Value) -> bool:
    """Whether the other operand of a maximum is a second array of scores, and no mere bound."""
    is_whole = laid_out_from(other)[0].size == step.outputs[0].size
    return is_whole and other in flow.varied and jaxprs.CLIP not in step.helpers


def _keeps_order(step: Step) -> bool:
    """Whether it shifts, clips or squashes the scores, after which a fill is still the worst."""
    is_squashed = step.has(Trait.MONOTONE) and len(step.inputs) == 1
    return step.has(Trait.ADD, Trait.CLIP) or (is_squashed and not step.has(Trait.SINGULAR))


def _treats_rows_alike(flow: Dataflow, scores: Value, user: Step) -> bool:
    """Whether the user is a maximum in which all entries have the same flag, so none is dropped."""
    if not (user.has(Trait.EXTREME) and scores.source and scores.source.rule.is_elementwise):
        return False
    flags = [v for v in scores.source.inputs if v in flow.varied and not flow.trains[v]]
    return not any(varies(value, axis) for value in flags for axis in user.params["axes"])


def _is_temperature(value: Value) -> bool:
    """Whether it is one number, or one for each row."""
    return is_uniform(value) or not varies(value, len(value.shape) - 1)


def _normalises(program: Program, step: Step) -> bool:
    """For a softmax or logsumexp that has a rule of its own, or is written without a maximum."""
    if step.has(Trait.CUSTOM_RULE):
        return holds(step, Trait.COMPETITION)

    def takers(values: list[Value], trait: Trait) -> list[Value]:
        relaid = closure(values, lambda value: program.after(value, Trait.RELAYOUT))
        return [output for value in relaid for output in program.after(value, trait)]

    sums = takers(step.outputs, Trait.SUM) if step.has(Trait.EXP) else []
    return bool(sums and (takers(step.outputs, Trait.QUOTIENT) or takers(sums, Trait.LOG)))


def _is_extreme(value: Value, scores: Value) -> bool:
    """Whether it is a maximum, a logsumexp or the k-th best of arrays like the scores."""
    if laid_out_from(value)[0].size >= scores.size:
        return False
    earlier = nearby([value], lambda step: not step.has(Trait.LINK))[:32]
    sums = (step.inputs[0] for each in earlier if (step := each.made_by(Trait.SUM)))
    is_normaliser = any(summed.made_by(Trait.EXP) for summed in sums)
    return is_normaliser or any(each.made_by(Trait.COMPETITION) for each in earlier)

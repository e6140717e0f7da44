"""Tells a stopped target, weight or baseline from a stopped reward, which is a lost gradient."""

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.analysis.samples import is_sample
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait


def steers(
    analysis: Analysis,
    jump: Step,
    results: list[Value],
    trained: set[Value],
    scored: set[Value],
) -> bool:
    """Whether the stopped `results` of a jump change the gradient of some `trained` value.

    A jump that comes straight from noise is a sample, unless it is a target that is subtracted,
    or the reward of a policy gradient. Subtracted from a `scored` value, it is a baseline.
    """
    after = analysis.influence.downstream(results)
    live = (trained | scored) - after
    users = [s for s in analysis.program.steps if not after.isdisjoint(s.inputs)]
    users = [step for step in users if analysis.group_of(step.outputs)]
    meetings = [step for step in users if not live.isdisjoint(step.inputs)]
    if is_sample(jump) and not jump.has(Trait.CUSTOM_RULE):
        # Its log-probability is a function of the same action, stopped.
        actions = set(nearby(jump.inputs, lambda _: True)) & trained
        stops = (s for v in actions for s in analysis.program.users[v])
        held = (value for s in stops if s.has(Trait.STOP_GRADIENT) for value in s.outputs)
        logs = analysis.influence.downstream(held) & live
        meetings = [s for s in meetings if s.has(Trait.ADD) or not logs.isdisjoint(s.inputs)]

    def is_linear(step: Step) -> bool:
        if step.has(Trait.PRODUCT, Trait.QUOTIENT, Trait.DOT):
            return sum(value in after or value in live for value in step.inputs) == 1
        only_moves = after.intersection(step.inputs) <= set(step.moved)
        return only_moves or step.has(Trait.ADD, Trait.SUM, Trait.CUMSUM, Trait.CAST)

    bends = analysis.influence.upstream(v for s in users if not is_linear(s) for v in s.outputs)
    return any(
        not bends.isdisjoint(step.outputs)
        or (step.rule.signs == (1, -1) and not (scored - after).isdisjoint(step.inputs))
        for step in meetings
    )

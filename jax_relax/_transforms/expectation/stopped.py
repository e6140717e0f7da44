"""Tells a stopped target, weight or baseline from a stopped reward, which is a lost gradient."""

from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import nearby
from jax_relax._transforms.analysis.samples import is_sample
from jax_relax._transforms.expectation.terms import is_linear
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait


def steers(
    analysis: Analysis, jump: Step, results: list[Value], trained: set[Value], scored: set[Value]
) -> bool:
    """Whether the stopped `results` of a jump change the gradient of some `trained` value.

    A jump that comes straight from noise is a sample, unless it is a target that is subtracted,
    or the reward of a policy gradient. Subtracted from a `scored` value, it is a baseline.
    """
    after = analysis.influence.downstream(results)
    live, varying = (trained | scored) - after, trained | scored | after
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
    bent = (s for s in users if not is_linear(s, after if s.moved else varying))
    bends = analysis.influence.upstream(value for step in bent for value in step.outputs)
    return any(
        not bends.isdisjoint(step.outputs)
        or (step.rule.signs == (1, -1) and not (scored - after).isdisjoint(step.inputs))
        for step in meetings
    )

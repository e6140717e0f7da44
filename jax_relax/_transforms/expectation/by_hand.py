"""Finds the gradients that the user has given a sample by hand, so that none counts twice."""

from collections.abc import Iterator

from jax_relax._core.derivatives import recording
from jax_relax._transforms.analysis import Analysis
from jax_relax._transforms.analysis.dataflow import Edges, blocked, nearby, routes
from jax_relax._transforms.analysis.policy_gradients import PolicyGradients, is_mask
from jax_relax._transforms.analysis.samples import Sample
from jax_relax._transforms.expectation.jumps import is_users_rule
from jax_relax._transforms.graph.axes import laid_out_from
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import unfold


def reinforced(
    analysis: Analysis, samples: dict[Step, Sample], trained: set[Value]
) -> Iterator[Step]:
    """The samples whose log-probability is multiplied by a reward that depends on them."""
    if not samples:
        return
    found = PolicyGradients(analysis.program, analysis, set())

    def logs_near(values: list[Value]) -> list[Value]:
        near = nearby(values, lambda step: not step.rule.discrete or step.has(Trait.CAST))
        return [value for value in near if value in found.logs and value in trained]

    # A sample's own logit is no log-probability, unless it comes from a logarithm.
    products = (product.source for _, product in found.weights if product.source)
    if any(logs_near([v for x in step.inputs for v in _with_factors(x)]) for step in products):
        yield from found.samples & samples.keys()
    # Counts and this library's samples are found by the `stop_gradient` on their reward.
    for step in (s for s in analysis.program.steps if s.has(Trait.PRODUCT, Trait.DOT)):
        for weight, log in step.inputs, step.inputs[::-1]:
            if weight in trained or log not in trained or not analysis.group_of(step.outputs):
                continue
            parts = nearby(
                [weight], lambda step: step.has(Trait.ADD, Trait.PRODUCT, Trait.RELAYOUT)
            )
            stops = [s for v in parts if (s := v.made_by(Trait.STOP_GRADIENT)) and not s.place.ours]
            if stops and (logs := logs_near(_with_factors(log))):
                rewards = analysis.influence.upstream(stop.inputs[0] for stop in stops)
                read = rewards.intersection(nearby(_with_factors(log), lambda s: not s.is_carry))
                origins = analysis.gradients.upstream(logs) & trained
                for drawn, sample in samples.items():
                    if sample.outcome in read and _comes_from(analysis, sample, origins):
                        after = analysis.influence.downstream([sample.outcome])
                        yield from [] if is_mask(weight, after.__contains__) else [drawn]


def _with_factors(value: Value) -> list[Value]:
    """Itself, and the operands of `one_hot @ logs` if it is that."""
    dot = laid_out_from(value)[0].made_by(Trait.DOT)
    return [value, *dot.inputs] if dot and dot.inputs[0].shape == dot.inputs[1].shape else [value]


def _comes_from(analysis: Analysis, sample: Sample, origins: set[Value]) -> bool:
    return not origins.isdisjoint(analysis.gradients.upstream(sample.parameters))


def given_a_rule(
    analysis: Analysis, samples: dict[Step, Sample], trained: set[Value]
) -> Iterator[Step]:
    """Those drawn in a `forward`, or to which a rule lends the gradient of another operand."""
    yield from (step for step in samples if recording.FORWARD in step.scopes)
    for rule in filter(is_users_rule, analysis.program.steps if samples else []):
        body = unfold(rule.params["jaxpr"])
        has_slope = Edges.of(body.steps, routes).upstream(body.main.outputs)
        pairs = list(zip(body.main.inputs, rule.inputs, strict=True))
        lent = [outer for inner, outer in pairs if outer in trained and inner not in has_slope]
        if lent and analysis.group_of(rule.outputs):
            hard = nearby((v for v in rule.inputs if v not in trained), lambda s: not s.is_carry)
            origins = analysis.gradients.upstream(lent) & trained
            for step, sample in samples.items():
                if sample.outcome in hard and _comes_from(analysis, sample, origins):
                    yield step


def straight_through_stops(analysis: Analysis, samples: dict[Step, Sample]) -> Iterator[Step]:
    """The `stop_gradient` steps that lend one of the samples another value's gradient."""
    for stop, hard, origins in analysis.straight_throughs if samples else []:
        parts = [] if stop.place.ours else [part for part, _ in hard]
        earlier = set(nearby(parts, _is_smooth))
        if any(
            s.outcome in earlier and _comes_from(analysis, s, origins) for s in samples.values()
        ):
            yield stop


def _is_smooth(step: Step) -> bool:
    return not step.is_carry and (step.has(Trait.STOP_GRADIENT) or not any(blocked(step)))

"""Finds the gradients that the user has given a sample by hand, so that none counts twice."""

from collections.abc import Iterable, Iterator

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

_Samples = dict[Step, Sample]
_FACTORS = Trait.PRODUCT, Trait.DOT, Trait.CUSTOM_RULE


def reinforced(analysis: Analysis, samples: _Samples, trained: set[Value]) -> Iterator[Step]:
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
    # That search follows neither counts nor this library's samples.
    for step in (s for s in analysis.program.steps if s.has(Trait.PRODUCT, Trait.DOT)):
        for weight, log in step.inputs, step.inputs[::-1]:
            is_used = weight not in trained and log in trained and analysis.group_of(step.outputs)
            if not (is_used and (logs := logs_near(read := _with_factors(log)))):
                continue
            parts = nearby([weight], lambda s: s.has(Trait.ADD, Trait.PRODUCT, Trait.RELAYOUT))
            if not any((s := v.made_by(Trait.STOP_GRADIENT)) and not s.place.ours for v in parts):
                # Then the sample must be the factor of a logarithm, as `k` is in `k * log(rate)`.
                steps = (v.made_by(*_FACTORS) for v in nearby(read, _is_same_round))
                picks = (s for s in steps if s and found.logs & {*s.inputs, *s.outputs})
                read = [value for pick in picks for value in pick.inputs if value not in trained]
            for drawn in _behind(analysis, samples, nearby(read, _is_same_round), logs, trained):
                sample = samples[drawn]
                is_own = any(found.heads.are_one(sample.parameters, value) for value in logs)
                if is_own and _is_reward(analysis, weight, step, sample.outcome):
                    yield drawn


def _is_reward(analysis: Analysis, weight: Value, product: Step, outcome: Value) -> bool:
    """Whether it depends on the outcome. A mask counts if the loss has no other use for that."""
    after = analysis.influence.downstream([outcome])
    if weight not in after:
        return False
    if not is_mask(weight, after.__contains__):
        return True
    edges = {(operand, product.outputs[0]) for operand in product.inputs}
    return outcome not in analysis.influence.without(edges).upstream(analysis.groups[0])


def _with_factors(value: Value) -> list[Value]:
    """Itself, and the operands of `one_hot @ logs` if it is that."""
    dot = laid_out_from(value)[0].made_by(Trait.DOT)
    return [value, *dot.inputs] if dot and dot.inputs[0].shape == dot.inputs[1].shape else [value]


def _behind(
    analysis: Analysis,
    samples: _Samples,
    hard: list[Value],
    soft: Iterable[Value],
    among: set[Value],
) -> list[Step]:
    """Those that are in `hard`, and that share with `soft` one `among` the values they train."""
    upstream = analysis.gradients.upstream
    found = [step for step, sample in samples.items() if sample.outcome in hard]
    origins = among & upstream(soft) if found else set()
    return [step for step in found if origins & upstream(samples[step].parameters)]


def given_a_rule(analysis: Analysis, samples: _Samples, trained: set[Value]) -> Iterator[Step]:
    """Those drawn in a `forward`, or to which a rule lends the gradient of another operand."""
    yield from (step for step in samples if recording.FORWARD in step.scopes)
    for rule in filter(is_users_rule, analysis.program.steps if samples else []):
        body = unfold(rule.params["jaxpr"])
        has_slope = Edges.of(body.steps, routes).upstream(body.main.outputs)
        pairs = list(zip(body.main.inputs, rule.inputs, strict=True))
        lent = [outer for inner, outer in pairs if outer in trained and inner not in has_slope]
        if lent and analysis.group_of(rule.outputs):
            hard = nearby((v for v in rule.inputs if v not in trained), _is_same_round)
            yield from _behind(analysis, samples, hard, lent, trained)


def straight_through_stops(analysis: Analysis, samples: _Samples) -> Iterator[Step]:
    """The `stop_gradient` steps that lend one of the samples another value's gradient."""
    for stop, hard, origins in analysis.straight_throughs if samples else []:
        parts = [] if stop.place.ours else [part for part, _ in hard]
        if _behind(analysis, samples, nearby(parts, _is_smooth), origins, origins):
            yield stop


def _is_same_round(step: Step) -> bool:
    return not step.is_carry


def _is_smooth(step: Step) -> bool:
    return not step.is_carry and (step.has(Trait.STOP_GRADIENT) or not any(blocked(step)))

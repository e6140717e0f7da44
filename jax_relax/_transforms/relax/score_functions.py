"""Recognises a sample that reads its own log-probability, as in a policy gradient.

That estimator is unbiased as it stands, and a relaxation on top of it would corrupt it.
"""

import dataclasses
import enum
from collections.abc import Iterator

from jax_relax._transforms.primitives.constants import known
from jax_relax._transforms.primitives.dataflow import Edges, closure
from jax_relax._transforms.primitives.discrete import Choice, Threshold
from jax_relax._transforms.primitives.table import rule_of
from jax_relax._transforms.tracing import graph, jaxprs
from jax_relax._transforms.tracing.graph import Program, Step, Value


class Scale(enum.Enum):
    """What an array is to the sample's distribution."""

    LOGIT = enum.auto()
    PROBABILITY = enum.auto()
    LOG_PROBABILITY = enum.auto()


Scaled = tuple[Value, Scale]

_ADDITIVE = frozenset(
    {"convert_element_type", "neg", "abs", "add", "sub", "max", "min", "clamp", "cumsum"}
)
_PRODUCTS = frozenset({"mul", "div"})
_READS = frozenset({"gather", "dynamic_slice"})


@dataclasses.dataclass
class ScoreFunctions:
    """Answers for each sample of one program.

    Attributes:
        gradients: The edges along which JAX passes a gradient.
        inputs: The floats that may be differentiated.
        varied: The values that depend on those.
        live: The values that get a gradient from the loss.
    """

    program: Program
    gradients: Edges
    inputs: set[Value]
    varied: set[Value]
    live: set[Value]

    def includes(self, step: Step, revival: Choice | Threshold) -> bool:
        """Whether the step draws a sample, and the loss has that sample's log-probability."""
        takes_logits = isinstance(revival, Choice) and step.name != jaxprs.SEARCHSORTED
        scale = Scale.LOGIT if takes_logits else Scale.PROBABILITY
        operands = revival.operands[:1] if takes_logits else revival.operands
        origins = closure(((v, scale) for v in operands if v in self.varied), self._earlier)
        if not step.place.sampler and not self._has_noise(step, origins):
            return False
        classes = revival.classes if isinstance(revival, Choice) else 1
        family = closure([*origins, *self._recomputed(operands, classes)], self._later)
        sample = closure(step.outputs, self._indicators)
        picked = {
            (user.outputs[0], _result_scale(user) or scale)
            for table, scale in family | self._sliced(origins)
            for user in self.program.users[table]
            if _picks(user, table, sample, classes)
        }
        # A logit is a log-probability if the loss has its normaliser too. Failing that, a class's
        # logit may be normalised already, while `flags * logits` is a plain gate.
        if any(value in self.live and scale is Scale.LOG_PROBABILITY for value, scale in family):
            picked |= {(v, Scale.LOG_PROBABILITY) for v, scale in picked if scale is Scale.LOGIT}
        elif classes == 1:
            picked = {pair for pair in picked if pair[1] is not Scale.LOGIT}
        reached = closure(picked, lambda pair: self._towards_loss(pair, picked))
        return any(v in self.live and scale is Scale.LOG_PROBABILITY for v, scale in reached)

    def _has_noise(self, step: Step, origins: set[Scaled]) -> bool:
        """For a sampler that is written by hand."""

        def behind(value: Value) -> list[Value]:
            return value.source.inputs if value.source and value not in self.varied else []

        sums = [v.source for v, _ in origins if v.source and v.source.name in ("add", "sub")]
        terms = (value for source in (step, *sums) for value in source.inputs)
        return any(v.source and v.source.name == "random_bits" for v in closure(terms, behind))

    def _earlier(self, pair: Scaled) -> list[Scaled]:
        """Reads and slices end the search.

        A Markov chain reads its own table for the next logits, and a mixture's means may be the
        other half of the array that its logits are in.
        """
        value, scale = pair
        if (step := value.source) is None or step.name in _READS:
            return []
        if step.name in graph.SLICES:
            siblings = (v for user in self.program.users[step.inputs[0]] for v in user.outputs)
            return [(sibling, scale) for sibling in siblings if sibling.equals(value)]
        if result := _result_scale(step):
            scale = Scale.LOGIT if result is Scale.PROBABILITY else Scale.PROBABILITY
        elif not _keeps_scale(step) and step.name not in _PRODUCTS:
            return []
        return [(v, scale) for v in step.inputs if v.is_inexact and v in self.varied]

    def _sliced(self, origins: set[Scaled]) -> set[Scaled]:
        """What the logits are a slice of, since `logits[t, a]` reads that directly."""
        sources = ((value.source, scale) for value, scale in origins)
        return {(s.inputs[0], scale) for s, scale in sources if s and s.name in graph.SLICES}

    def _later(self, pair: Scaled) -> Iterator[Scaled]:
        value, scale = pair
        for user in self.program.users[value]:
            result = _result_scale(user)
            if user.name in _PRODUCTS:
                is_tempered = any(v.size < value.size or v.size == 1 for v in user.inputs)
                result = scale if is_tempered or scale is not Scale.LOGIT else None
            elif _keeps_scale(user) or user.name == "reduce_sum":
                result = scale
            if result:
                yield from ((output, result) for output in user.outputs if output.is_inexact)

    def _recomputed(self, operands: list[Value], classes: int) -> Iterator[Scaled]:
        """The logits of a second pass through the same model, as after a rollout."""
        needed = self.gradients.upstream(operands) & self.inputs
        for step in self.program.steps if needed and classes > 1 else []:
            is_softmax = (
                _result_scale(step) is Scale.PROBABILITY and classes in step.inputs[0].shape
            )
            if is_softmax and needed <= self.gradients.upstream(step.inputs):
                yield from closure([(step.inputs[0], Scale.LOGIT)], self._earlier)

    def _indicators(self, value: Value) -> Iterator[Value]:
        """The sample in another form: as a one-hot, say, or as `1 - flag`."""
        for user in self.program.users[value]:
            if not value.is_inexact and not any(output.is_inexact for output in user.outputs):
                yield from user.outputs
            elif user.name in _READS and value is not (table := user.inputs[0]):
                may_be_eye = table not in self.varied and table.shape[:1] == table.shape[1:]
                yield from user.outputs if may_be_eye else ()
            elif _keeps_scale(user) or user.name in ("mul", "stop_gradient"):
                yield from user.outputs

    def _towards_loss(self, pair: Scaled, picked: set[Scaled]) -> Iterator[Scaled]:
        """A probability counts once it is logged, or is an importance weight; a logit, weighted."""
        value, scale = pair
        for user in self.program.users[value] if scale is not Scale.LOG_PROBABILITY else []:
            others = [other for other in user.inputs if other is not value]
            if scale is Scale.LOGIT:
                is_score = user.name == "mul" and any(known(other) is None for other in others)
            else:
                is_score = _result_scale(user) is Scale.LOG_PROBABILITY or self._is_ratio(
                    user, value
                )
            is_factor = all(
                v not in self.varied or v.size == 1 or (v, scale) in picked for v in others
            )
            is_kept = _keeps_scale(user) or user.name in ("reduce_sum", "reduce_prod")
            if is_score:
                yield user.outputs[0], Scale.LOG_PROBABILITY
            elif is_kept or (user.name in _PRODUCTS and others and is_factor):
                yield from ((output, scale) for output in user.outputs)

    def _is_ratio(self, step: Step, probability: Value) -> bool:
        divisor = step.inputs[-1]
        if step.name != "div" or divisor.shape != probability.shape or known(divisor) is not None:
            return False
        return probability not in self.gradients.upstream([divisor])


def _result_scale(step: Step) -> Scale | None:
    """For exponentials and logarithms, and rules such as softmax and softplus that hold them."""
    names = jaxprs.names_within(step.eqn) if step.name in graph.CUSTOM_RULES else {step.name}
    if not names.isdisjoint({"log", "log1p"}):
        return Scale.LOG_PROBABILITY
    return None if names.isdisjoint({"exp", "logistic"}) else Scale.PROBABILITY


def _keeps_scale(step: Step) -> bool:
    return step.name in _ADDITIVE or rule_of(step).moves


def _picks(step: Step, table: Value, sample: set[Value], classes: int) -> bool:
    """Whether a step takes from the table one number for each sample."""
    others = [value for value in step.inputs if value is not table and value in sample]
    if not others or table.size < classes or not step.outputs:
        return False
    if step.name in _READS:
        return table is step.inputs[0] and set(step.params["slice_sizes"]) == {1}
    if step.name == "dot_general":
        return step.outputs[0].size * classes <= others[0].size
    if step.name == "select_n":
        return step.inputs[0] in sample
    return step.name in ("mul", "pow") or step.name in graph.CUSTOM_RULES

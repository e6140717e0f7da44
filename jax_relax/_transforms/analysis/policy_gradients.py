"""Finds the samples whose log-probability is multiplied by something that depends on them.

That is a policy gradient, which is unbiased as it stands. A log-probability that is only added, as
in an entropy bonus or an ELBO, is not one, even with a mask on it.
"""

import enum
import functools
from collections.abc import Callable, Iterator

from jax_relax._transforms.analysis.dataflow import Bits, Dataflow, Edge, nearby
from jax_relax._transforms.analysis.heads import Heads
from jax_relax._transforms.analysis.samples import is_sample
from jax_relax._transforms.graph.constants import is_uniform, known_scalar
from jax_relax._transforms.graph.program import Program, Step, Value, closure
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing.unfold import holds

_PRODUCTS = Trait.PRODUCT, Trait.QUOTIENT, Trait.DOT


class _Role(enum.Enum):
    """What a value is to a sample."""

    SAMPLE = enum.auto()  # The sample itself, perhaps as a one-hot or as `1 - flag`.
    WEIGHTED = enum.auto()  # That, times something that depends on it.
    ROW = enum.auto()  # A table times its one-hot, which is yet to be summed.
    PICKED = enum.auto()  # Its own entry of a table, such as its probability.
    LOG = enum.auto()  # Its log-probability, or an importance weight.


class PolicyGradients:
    """Those of one program.

    Attributes:
        samples: The steps that draw them.
        weights: The edges by which anything multiplies their log-probabilities.
    """

    def __init__(self, program: Program, flow: Dataflow, masks: set[Edge]) -> None:
        self.program, self.flow, self.masks = program, flow, masks
        self.heads = Heads(program, flow)
        self.samples: set[Step] = set()
        self.weights: set[Edge] = set()
        steps = [s for s in program.steps if s.rule.discrete and not s.has(Trait.CAST)]
        steps = [s for s in steps if any(flow.trains[v] for v in s.inputs) and is_sample(s)]
        self.depends = flow.influence.spread(step.outputs[-1:] for step in steps) if steps else {}
        searches = [_Search(self, step, 1 << number) for number, step in enumerate(steps)]
        searches = [each for each in searches if any(each.depends(x) for x, _ in each.weights)]
        # A mask looks like a reward of 0 or 1. It is one if the sample has no other use.
        other_uses = self._other_uses(searches) if searches else {}
        for each in searches:
            is_masked = all(is_mask(weight, each.depends) for weight, _ in each.weights)
            if not (is_masked and other_uses[each.step.outputs[-1]] & each.group):
                self.samples.add(each.step)
                self.weights |= each.weights

    def _other_uses(self, searches: list["_Search"]) -> Bits:
        """The groups that each value reaches, other than by a policy's logits or their weights."""
        logits = nearby(
            (value for each in searches for value in each.sources),
            lambda step: not step.is_carry and (step.moved or step.has(Trait.ADD)),
        )
        policy = {value for value in logits if self.flow.trains[value]}
        edges = {edge for edge in self.flow.influence.pairs if edge[1] in policy}
        edges = edges.union(*(each.weights for each in searches))
        return self.flow.influence.without(edges).spread(self.flow.groups, backwards=True)

    @functools.cached_property
    def logs(self) -> set[Value]:
        """The trained values that are on the scale of a logarithm."""

        def later(value: Value) -> Iterator[Value]:
            for user in self.program.users[value]:
                is_scaled = user.has(*_PRODUCTS) and any(map(is_uniform, user.inputs))
                yield from user.outputs if _keeps_scale(user) or is_scaled else ()

        steps = (s for s in self.program.steps if s.outputs and self.flow.trains[s.outputs[0]])
        return set(closure((step.outputs[0] for step in steps if _takes_log(step)), later))


class _Search:
    """Follows one sample to its log-probability, and that to its products.

    Attributes:
        sources: Its log-probabilities, and the operands that they are taken from.
        weights: The edges by which anything multiplies those, on the way to its `group`.
    """

    def __init__(self, found: PolicyGradients, step: Step, bit: int) -> None:
        self.found, self.step, self.bit, self.flow = found, step, bit, found.flow
        self.inputs = functools.reduce(int.__or__, map(self.flow.trains.__getitem__, step.inputs))
        self.has_classes = not step.outputs[-1].is_bool
        self.group, self.sources = self.flow.group_of(step.outputs), set[Value]()
        self.products: set[Edge] = set()
        closure([(step.outputs[-1], _Role.SAMPLE)], self._later)
        self.weights = {e for e in self.products if self.flow.group_of(e[1:]) == self.group}

    def _is_trained(self, value: Value) -> bool:
        return bool(self.flow.trains[value] & self.inputs)

    def depends(self, value: Value) -> bool:
        return bool(self.found.depends[value] & self.bit)

    def _later(self, state: tuple[Value, _Role]) -> Iterator[tuple[Value, _Role]]:
        value, role = state
        follow = self._from_sample if role in (_Role.SAMPLE, _Role.WEIGHTED) else self._from_entry
        for user in self.found.program.users[value]:
            if user.outputs and (value, user.outputs[0]) not in self.found.masks:
                others = [other for other in user.inputs if not other.equals(value)]
                roles = follow(user, value, role, others)
                if _Role.LOG in roles and role is not _Role.LOG:
                    self.sources.update(user.inputs, user.outputs)
                yield from ((output, new) for new in roles for output in user.outputs)

    def _from_sample(
        self, step: Step, value: Value, role: _Role, others: list[Value]
    ) -> list[_Role]:
        roles, (output, *_) = [], step.outputs
        for table in filter(self._is_trained, others):
            is_picked = self._picks(step, value, table)
            if not (is_picked and self.found.heads.are_one(self.step.inputs, table)):
                continue
            is_log = table in self.found.logs or _takes_log(step) or self._are_logits(table)
            is_whole = output.size >= table.size >= value.size
            is_row = self.has_classes and is_whole and not step.has(Trait.DOT)
            roles.append(_Role.LOG if is_log else _Role.ROW if is_row else _Role.PICKED)
            if is_log and role is _Role.WEIGHTED:
                self.products.add((value, output))
        if step.has(Trait.PRODUCT) and any(map(self.depends, others)):
            return [*roles, _Role.WEIGHTED]
        is_index = not any(v.is_inexact or v.is_bool for v in step.outputs)
        is_combined = self.has_classes and step.has(Trait.LOGIC) and value.is_bool
        is_flag = output.is_bool and not is_combined
        is_plain = _keeps_scale(step) or step.has(Trait.PRODUCT, Trait.STOP_GRADIENT)
        is_kept = is_index or is_flag or (is_plain and not any(map(self._is_trained, others)))
        return [*roles, role] if is_kept else roles

    def _picks(self, step: Step, value: Value, table: Value) -> bool:
        """Whether the step takes from the table one number for each sample."""
        if step.has(Trait.SELECT):
            return value is step.inputs[0]
        if step.indices:
            return value in step.indices and set(step.params.get("slice_sizes", ())) == {1}
        if step.has(Trait.DOT):
            return step.outputs[0].size < max(value.size, 2)
        return step.has(Trait.PRODUCT, Trait.POWER, Trait.CUSTOM_RULE)

    def _are_logits(self, table: Value) -> bool:
        """A class's own logit may be normalised already, whereas `flags * logits` is a gate."""
        earlier = nearby(self.step.inputs, lambda step: step.has(Trait.ADD, Trait.RELAYOUT))
        return self.has_classes and any(map(table.equals, earlier))

    def _from_entry(
        self, step: Step, value: Value, role: _Role, others: list[Value]
    ) -> list[_Role]:
        if role is _Role.ROW:
            is_kept = step.has(Trait.RELAYOUT, Trait.PRODUCT)
            return [_Role.PICKED] if step.has(Trait.SUM) else [role] if is_kept else []
        if role is _Role.LOG:
            return [role] if self._stays_log(step, value, others) else []
        is_normalised = step.has(Trait.ADD) and not self.found.logs.isdisjoint(others)
        is_ratio = step.has(Trait.QUOTIENT) and self._is_relative(step)
        if _takes_log(step) or is_normalised or is_ratio:
            return [_Role.LOG]
        is_kept = _keeps_scale(step) or step.has(Trait.QUOTIENT, Trait.KEEPS_FLAGS)
        return [role] if is_kept else []

    def _stays_log(self, step: Step, value: Value, others: list[Value]) -> bool:
        """It does not once it is a layer's input, or a bonus on a reward. It notes products."""
        if step.has(*_PRODUCTS):
            has_matrix = any(len(other.shape) > 1 for other in others)
            is_layer = step.has(Trait.DOT) and step.outputs[0].shape and has_matrix
            if not step.has(Trait.QUOTIENT):
                self.products.update((other, step.outputs[0]) for other in others)
            return bool(others) and not is_layer
        if step.has(Trait.SELECT) and any(map(is_uniform, set(step.moved) - {value})):
            # `where(correct, log_p, 0)` is a product too, unless it tests the probability itself.
            tested = nearby(step.inputs[:1], lambda each: each.outputs[0].is_bool)
            if not any(map(self._is_trained, tested)):
                self.products.add((step.inputs[0], step.outputs[0]))
        if step.has(Trait.EXP):
            return self._is_relative(value.made_by(Trait.ADD))
        if step.has(Trait.ADD) and any(map(self._is_reward, others)):
            return bool(self.found.program.after(step.outputs[0], Trait.EXP))
        return _keeps_scale(step)

    def _is_reward(self, value: Value) -> bool:
        """Whether it depends on the sample, and is no further part of a log-probability."""
        traits = Trait.PRODUCT, Trait.SELECT, Trait.SUM, Trait.CUSTOM_RULE, Trait.STOP_GRADIENT
        parts = nearby([value], lambda step: step.has(*traits))
        return self.depends(value) and self.found.logs.isdisjoint(parts)

    def _is_relative(self, step: Step | None) -> bool:
        """Whether it compares with the sample's probability under a policy that is held fixed."""
        operands = step.inputs if step else []
        return any(self.depends(value) and not self._is_trained(value) for value in operands)


def is_mask(weight: Value, depends: Callable[[Value], bool]) -> bool:
    """Whether a sample does no more than switch a weight off, as in `discount * (1 - done)`."""

    def is_factor(value: Value) -> bool:
        step = value.source
        is_complement = step and step.rule.signs == (1, -1) and known_scalar(step.inputs[0]) == 1
        return bool(value.is_bool or is_complement or not depends(value))

    def parts(value: Value) -> list[Value]:
        step = value.source
        if step is None or is_factor(value) or step.place.ours or step.place.sampler:
            return []
        if step.has(Trait.KEEPS_FLAGS, Trait.STOP_GRADIENT):
            return step.inputs
        if step.has(Trait.QUOTIENT, Trait.POWER):  # It may be divided by its count.
            return step.inputs[:1]
        if step.has(Trait.SELECT):
            return step.moved if any(depends(x) or known_scalar(x) == 0 for x in step.moved) else []
        return [] if any(map(depends, step.indices)) else step.moved

    return all(is_factor(value) or parts(value) for value in closure([weight], parts))


def _keeps_scale(step: Step) -> bool:
    return bool(step.moved) or step.has(Trait.ADD, Trait.CAST, Trait.CLIP, Trait.SUM, Trait.CUMSUM)


def _takes_log(step: Step) -> bool:
    """Rules such as `softplus` and `xlogy` hold one."""
    return step.has(Trait.LOG) or (step.has(Trait.CUSTOM_RULE) and holds(step, Trait.LOG))

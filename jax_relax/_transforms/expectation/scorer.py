"""Runs a program for each key, and gives each term of its loss the score of what can reach it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_relax._core.arguments.checks import working_dtype
from jax_relax._core.derivatives import rules
from jax_relax._transforms.expectation.keys import key_words, shared_keys
from jax_relax._transforms.expectation.reach import Reaches, loops_around
from jax_relax._transforms.expectation.survey import Survey
from jax_relax._transforms.expectation.terms import find_terms
from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.axes import relaid
from jax_relax._transforms.graph.program import Step, Value
from jax_relax._transforms.graph.rule import Trait
from jax_relax._transforms.tracing import guards
from jax_relax._transforms.tracing.interpreter import Interpreter, Notes, Scope


def run_scored(
    survey: Survey, outputs: list[Value], keys: Array
) -> tuple[dict[Value, Array], dict[Step, Array]]:
    """The outputs for each key, and whether each sample that is in doubt has shared its key.

    The mean of the loss among the outputs has an unbiased gradient.
    """
    program, losses = survey.analysis.program, survey.analysis.groups[0]
    # A callback is called once for each key, whatever its `vmap_method`. A run then cannot ask the
    # others for a term's baseline, and the loss stays whole.
    is_serial = any(step.has(Trait.CALLBACK) or step.eqn.effects for step in program.steps)
    scorer = _Scorer(survey, len(keys), may_split=not is_serial)

    def call(key: Array) -> tuple[list[Array], Array, list[Array]]:
        scope = Scope()
        scope.write(program.main.inputs, [key] * len(program.main.inputs))
        scorer.run(program.main, scope)
        words = [scope.notes.pop(number) for number in scorer.key_notes.values()]
        totals = [] if scorer.terms else [note.sum() for note in scope.notes.values()]
        return scope.read(outputs), sum(totals, jnp.zeros((), scorer.dtype)), words

    results, logs, words = lax.map(call, keys) if is_serial else jax.vmap(call)(keys)
    arrays = dict(zip(outputs, results, strict=True))
    if survey.samples and not scorer.terms:
        arrays[losses[0]] = _scored(arrays[losses[0]], logs, len(keys), jnp.mean)
    return arrays, shared_keys(dict(zip(scorer.watched, words, strict=True)), survey.samples)


@jax.custom_batching.custom_vmap
def _mean_of_runs(x: Array) -> Array:
    """Over the nearest `vmap`. Inside `shard_map`, `lax.pmean` cannot take the axis of a `vmap`."""
    return x


_mean_of_runs.def_vmap(lambda _, is_batched, x: (x.mean(0) if is_batched[0] else x, False))


def _scored(term: Array, logs: Array, count: int, mean: Callable[[Array], Array]) -> Array:
    """The term, with the derivatives of the score function added to its own."""
    term = term if jnp.issubdtype(term.dtype, jnp.inexact) else term.astype(logs.dtype)
    wide = term.astype(jnp.promote_types(term.dtype, logs.dtype))
    fixed = lax.stop_gradient(wide)
    # Less the mean of the other runs. An entry that is not finite may yet be masked.
    advantage = (fixed - mean(fixed)) * (count / (count - 1)) if count > 1 else fixed
    advantage = guards.finite_or_zero(advantage) + rules.variation(wide)
    # 0, with the derivatives of the draws' probability over its value.
    change = jnp.expm1(rules.variation(logs))
    return rules.protected(rules.stand_in)(
        lax.stop_gradient(term), (wide + change * advantage).astype(term.dtype)
    )


class _Scorer(Interpreter[Scope]):
    """Notes the log-probability of each sample, and scores each term where it joins a sum."""

    def __init__(self, survey: Survey, count: int, *, may_split: bool) -> None:
        analysis, self.samples, self.count = survey.analysis, survey.samples, count
        parameters = [value for sample in self.samples.values() for value in sample.parameters]
        self.dtype = working_dtype(*(v.aval.dtype for v in parameters if v.is_inexact))
        self.reaches = Reaches(analysis.program.steps, self.samples, survey.known)
        self.terms = find_terms(analysis, self.reaches) if may_split and self.samples else {}
        self.cancelled, self.watched = survey.cancelled, survey.keys.in_doubt(self.samples)
        self.key_notes = {step: ~n for n, step in enumerate(self.watched)}
        self.held = {step for sample in self.samples.values() for step in sample.inside}
        self._sums: dict[tuple[Any, ...], Any] = {}
        new = analysis.gradients.upstream(parameters)
        new -= analysis.gradients.upstream(analysis.groups[0])
        held = (step for step in self.held if not step.closed_by and step.parent not in self.held)
        super().__init__(
            [*self.samples, *self.terms, *self.cancelled, *self.watched, *held],
            parameters,
            guards.find_singular(new, analysis.varied),
        )

    def step(self, step: Step, scope: Scope) -> None:
        if step in self.watched:
            scope.notes[self.key_notes[step]] = key_words(scope.arrays[self.watched[step]])
        super().step(step, scope)
        if sample := self.samples.get(step):
            with jaxprs.context(step.eqn):
                logs = sample.log_probability(*scope.read([*sample.parameters, sample.outcome]))
                scope.notes[step.number] = jnp.broadcast_to(logs, sample.shape).astype(self.dtype)

    def bind(self, step: Step, args: list[Any]) -> list[Any]:
        if step in self.cancelled:
            return args
        # This also lets `diagnose` and `relax` see that a sample is taken care of.
        return super().bind(step, lax.stop_gradient(args) if step in self.held else args)

    def operands(self, step: Step, scope: Scope) -> list[Any]:
        args = super().operands(step, scope)
        for position in self.terms.get(step, ()):
            with jaxprs.context(step.eqn):
                logs = self._logs(step, step.inputs[position], scope)
                args[position] = _scored(args[position], logs, self.count, _mean_of_runs)
        return args

    def blank_notes(self, branching: Step) -> Notes:
        def zeros(step: Step, shape: tuple[int, ...], dtype: Any) -> Array:
            loops = loops_around(step)[len(loops_around(branching)) :]
            return jnp.zeros((*(loop.params["length"] for loop in loops), *shape), dtype)

        logs = ((s, each) for s, each in self.samples.items() if branching in s.ancestors())
        keys = ((s, key) for s, key in self.watched.items() if branching in s.ancestors())
        blanks = {step.number: zeros(step, sample.shape, self.dtype) for step, sample in logs}
        for step, key in keys:
            words = jax.eval_shape(key_words, key.aval)
            blanks[self.key_notes[step]] = zeros(step, words.shape, words.dtype)
        return blanks

    def blank_sums(self, loop: Step) -> Notes:
        if not any(loop in step.ancestors() for step in self.terms):
            return {}
        inside = ((s, sample) for s, sample in self.samples.items() if loop in s.ancestors())
        return {step.number: jnp.zeros(sample.shape, self.dtype) for step, sample in inside}

    def _logs(self, user: Step, term: Value, scope: Scope) -> Array:
        """For each entry of a term, the log-probability of the draws that can reach it."""
        reach, rank, around = self.reaches[term], len(term.shape), loops_around(user)
        total = jnp.zeros((1,) * rank, self.dtype)
        # The terms of a Python loop share all but their latest draws, and so their sums.
        path: Any = scope, rank
        for n, step in enumerate(self.samples):
            if reach.samples >> n & 1:
                facts = frozenset(fact for fact, bits in reach.facts.items() if bits >> n & 1)
                key = path, step, facts, step.number in scope.notes
                if key not in self._sums:
                    self._sums[key] = total + _draws(step, facts, rank, around, scope)
                total = self._sums[key]
                path = id(total)
        return total


def _draws(step: Step, facts: frozenset[Any], rank: int, around: list[Step], scope: Scope) -> Any:
    """The same, for one sample. The term has this `rank`, and lies in the loops `around`."""
    places = {label: axis for label, axis in facts if axis is not None}
    ended = [loop for loop in loops_around(step) if loop not in around]

    def laid_out(logs: Array, loops: list[Step]) -> Array:
        labels = [*loops, *range(logs.ndim - len(loops))]
        kept = {places[label]: a for a, label in enumerate(labels) if label in places}
        logs = logs.sum([a for a in range(logs.ndim) if a not in kept.values()], keepdims=True)
        for axis, loop in enumerate(loops):
            if axis in kept.values() and (loop, None) not in facts:
                logs = lax.cumsum(logs, axis, reverse=loop.params["reverse"])
        return relaid(logs, {a: b for b, a in kept.items()}, rank)

    parts = [laid_out(scope.notes[step.number], ended)] if step.number in scope.notes else []
    if any(loop in around and (loop, None) not in facts for loop in loops_around(step)):
        parts.append(laid_out(scope.earlier[step.number], []))
    return sum(parts)

"""Unfolds nested jaxprs into one dataflow graph.

A jaxpr is shared by all its call sites, so each site gets values of its own here. Calls pass their
values straight in and out. Loops and branches join theirs with links, which are steps that no
primitive stands behind. An analysis can then sweep one flat list and know nothing of control flow.
"""

import functools
from typing import Any

from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.places import is_framework
from jax_relax._transforms.graph.program import Block, Program, Step, Value
from jax_relax._transforms.graph.rule import Rule, Trait
from jax_relax._transforms.primitives import table


def unfold(jaxpr: Any, parent: Step | None = None, inputs: list[Value] | None = None) -> Program:
    """The graph of a jaxpr, which `parent` may hold and call on these `inputs`."""
    builder = _Builder(parent.number if parent else 0)
    main = builder.block(jaxpr, inputs or [Value(var.aval) for var in jaxpr.invars], parent)
    return Program(main, builder.steps, builder.constants)


def holds(step: Step, *traits: Trait) -> bool:
    """Whether a program in the step, at any depth, has a step with one of these traits."""
    for jaxpr in jaxprs.programs_in(jaxprs.read(step.eqn)[1]):
        for inner in unfold(jaxpr).steps:
            if inner.has(*traits) or any(outer.has(*traits) for outer in inner.ancestors()):
                return True
            if inner.has(Trait.CUSTOM_RULE, Trait.UNKNOWN) and holds(inner, *traits):
                return True
    return False


def carry_span(scan: Step) -> tuple[int, int]:
    """Where the carry starts and stops among the inputs of a scan.

    JAX versions record this in different parameters. In all, only what is scanned changes rank.
    """

    def unscanned(outer: Any, inner: Any) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in pairs)

    body = scan.params["jaxpr"]
    stop = unscanned(scan.eqn.invars, body.invars)
    return stop - unscanned(scan.eqn.outvars, body.outvars), stop


class _Builder:
    def __init__(self, first_number: int) -> None:
        self.steps: list[Step] = []
        self.constants: list[Value] = []
        self._first_number = first_number

    def block(
        self, jaxpr: Any, inputs: list[Value], parent: Step | None, kept: jaxprs.Eqn | None = None
    ) -> Block:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        consts = getattr(jaxpr, "consts", None) or [None] * len(jaxpr.constvars)
        for var, constant in zip(jaxpr.constvars, consts, strict=True):
            values[var] = Value(var.aval, constant=constant)
            self.constants.append(values[var])

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, jaxprs.Literal)
            return Value(atom.aval, constant=atom.val) if is_literal else values[atom]

        steps = []
        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if jaxprs.is_kept(eqn):
                inner = self.block(jaxprs.read(eqn)[1]["jaxpr"], operands, parent, eqn)
                steps += inner.steps
                outputs = inner.outputs
            else:
                steps.append(
                    self._step(jaxprs.inlined(eqn, kept) if kept else eqn, operands, parent)
                )
                outputs = steps[-1].outputs
            values.update(zip(eqn.outvars, outputs, strict=True))
        return Block(inputs, steps, list(map(read, jaxpr.outvars)))

    def _step(self, eqn: jaxprs.Eqn, inputs: list[Value], parent: Step | None) -> Step:
        name, params = jaxprs.read(eqn)
        is_jitted = "name" in params and "jaxpr" in params
        is_helper = is_jitted and is_framework(jaxprs.file_of(params["jaxpr"]))
        helper = params["name"] if is_helper else None
        rule = table.rule_of(name, params, helper, parent)
        params = {key: params[key] for key in rule.params}
        # A helper is traced once, so its own equations point to whoever called it first.
        # Those in a sampler's own loop point to no caller at all.
        is_borrowed = parent and (
            parent.helper or parent.traceback is not _traceback(parent) or parent.place.sampler
        )
        traceback = parent.traceback if parent and is_borrowed else jaxprs.traceback_of(eqn)
        step = Step(name, rule, eqn, parent, traceback, inputs, self._number(), params, helper)
        step.outputs = self._outputs(step)
        return step

    def _outputs(self, step: Step) -> list[Value]:
        if step.has(Trait.CALL, Trait.CHECKPOINT, Trait.CUSTOM_VMAP):
            return self._enter(step, step.params["jaxpr"], step.inputs)
        if step.has(Trait.SHARD_MAP):
            return self._shard_map(step)
        if step.has(Trait.COND):
            return self._cond(step)
        if step.has(Trait.SCAN):
            return self._scan(step)
        if step.has(Trait.WHILE):
            return self._while(step)
        self.steps.append(step)
        if step.has(Trait.CUSTOM_RULE):
            step.body = functools.cache(lambda: unfold(step.params["jaxpr"], step, step.inputs))
        if step.has(Trait.REF_WRITE):  # Whoever reads the ref depends on what was written.
            self._link(Rule(), step, step.inputs[1:]).outputs = step.inputs[:1]
        return [Value(var.aval, step) for var in step.eqn.outvars]

    def _number(self) -> int:
        return self._first_number + len(self.steps)

    def _enter(self, step: Step, jaxpr: Any, inputs: list[Value]) -> list[Value]:
        step.blocks.append(self.block(jaxpr, inputs, step))
        return step.blocks[-1].outputs

    def _link(self, rule: Rule, owner: Step, inputs: list[Value]) -> Step:
        link = Step(owner.name, rule, owner.eqn, owner, owner.traceback, inputs, self._number())
        self.steps.append(link)
        return link

    def _links(self, rule: Rule, owner: Step, targets: Any, *sources: list[Value]) -> list[Value]:
        """A new value like each of `targets`, fed by the matching entry of each of `sources`."""
        outputs = []
        for target, *inputs in zip(targets, *sources, strict=True):
            link = self._link(rule, owner, inputs)
            link.outputs = [Value(target.aval, link)]
            outputs += link.outputs
        return outputs

    def _shard_map(self, step: Step) -> list[Value]:
        body = step.params["jaxpr"]
        results = self._enter(step, body, self._links(table.RESIZE, step, body.invars, step.inputs))
        return self._links(table.RESIZE, step, step.eqn.outvars, results)

    def _cond(self, step: Step) -> list[Value]:
        predicate, *operands = step.inputs
        results = [self._enter(step, branch, operands) for branch in step.params["branches"]]
        predicates = [predicate] * len(results[0])
        return self._links(table.BRANCH, step, step.eqn.outvars, predicates, *results)

    def _scan(self, step: Step) -> list[Value]:
        body, outvars = step.params["jaxpr"], step.eqn.outvars
        start, stop = carry_span(step)
        initial = step.inputs[start:stop]
        carry = self._links(table.MERGE, step, body.invars[start:stop], initial)
        slices = self._links(table.RESIZE, step, body.invars[stop:], step.inputs[stop:])
        results = self._enter(step, body, step.inputs[:start] + carry + slices)
        updated, emitted = results[: len(carry)], results[len(carry) :]
        _feed_back(carry, updated)
        last = initial if step.params["length"] == 0 else updated
        final = self._links(table.MERGE, step, outvars[: len(carry)], last)
        return final + self._links(table.RESIZE, step, outvars[len(carry) :], emitted)

    def _while(self, step: Step) -> list[Value]:
        middle = step.params["cond_nconsts"]
        start = middle + step.params["body_nconsts"]
        carry = self._links(table.MERGE, step, step.eqn.outvars, step.inputs[start:])
        predicate = self._enter(step, step.params["cond_jaxpr"], step.inputs[:middle] + carry)
        updated = self._enter(step, step.params["body_jaxpr"], step.inputs[middle:start] + carry)
        _feed_back(carry, updated)
        return self._links(table.LOOP_EXIT, step, carry, predicate * len(carry), carry)


def _traceback(step: Step) -> Any:
    return jaxprs.traceback_of(step.eqn)


def _feed_back(carry: list[Value], updated: list[Value]) -> None:
    for value, update in zip(carry, updated, strict=True):
        assert value.source is not None
        value.source.inputs.append(update)

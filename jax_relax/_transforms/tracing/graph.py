"""Unfolds nested jaxprs into one dataflow graph.

A jaxpr is shared by all its call sites, so each site gets values of its own here. Calls pass their
values straight in and out. Loops and branches join theirs with links, which are steps that no
primitive stands behind. An analysis can then sweep one flat list and know nothing of control flow.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_relax._transforms.tracing import jaxprs
from jax_relax._transforms.tracing.places import Place, is_framework

MERGE = "link:merge"  # The output is one of the inputs.
BRANCH = "link:branch"  # The output is one of the later inputs, and the first decides which.
RESIZE = "link:resize"  # The output is a piece of the input, or is put together from such pieces.

LINKS = frozenset({MERGE, BRANCH, RESIZE})
CALLS = frozenset({"jit", "call"})
CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
SLICES = frozenset({"slice", "split", "unstack"})
_REF_WRITES = frozenset({"swap", "addupdate"})


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the program. `constant` is set for literals and closed-over values."""

    aval: Any
    source: "Step | None" = None
    constant: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return math.prod(getattr(self.aval, "shape", ()))

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers or flags, as a PRNG key does not."""
        return self.is_bool or jnp.issubdtype(getattr(self.aval, "dtype", object), jnp.number)

    @property
    def is_bool(self) -> bool:
        return hasattr(self.aval, "dtype") and self.aval.dtype == jnp.bool_

    @property
    def is_inexact(self) -> bool:
        """Whether it can carry a gradient. Tokens have no dtype."""
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    def equals(self, other: "Value", depth: int = 6) -> bool:
        """Whether both are computed in the same way, as when the code spells `x[0]` out twice."""
        if self is other or self.aval != other.aval:
            return self is other
        a, b = self.source, other.source
        if a is None or b is None:
            constants = self.constant, other.constant
            is_known = not any(isinstance(x, jax.core.Tracer | None) for x in constants)
            return is_known and self.is_numeric and np.array_equal(*constants)
        if not depth or a.name in LINKS or jaxprs.signature(a.eqn) != jaxprs.signature(b.eqn):
            return False
        pairs = zip(a.inputs, b.inputs, strict=False)
        is_aligned = len(a.inputs) == len(b.inputs) and a.outputs.index(self) == b.outputs.index(
            other
        )
        return is_aligned and all(x.equals(y, depth - 1) for x, y in pairs)


class Arrays(dict[Value, Any]):
    """The contents of values, with those of constants implied."""

    def __missing__(self, value: Value) -> Any:
        return value.constant


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """An equation at one call site, or a link of the equation `parent`."""

    name: str
    eqn: jaxprs.Eqn
    parent: "Step | None"
    traceback: Any
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    params: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_unknown(self) -> bool:
        """Whether it holds a program that could not be opened."""
        return self.name.startswith(jaxprs.UNKNOWN)

    @functools.cached_property
    def place(self) -> Place:
        return Place.of(self.traceback)

    @functools.cached_property
    def helper(self) -> str | None:
        """If this is a call of a function that JAX or this library has jitted, its name."""
        is_helper = self.name == "jit" and is_framework(jaxprs.file_of(self.params["jaxpr"]))
        return self.params["name"] if is_helper else None

    @property
    def helpers(self) -> set[str | None]:
        """The helpers that this step is inside."""
        return {outer.helper for outer in self.ancestors()}

    @property
    def scopes(self) -> list[str]:
        """The names of the `jax.named_scope` blocks around this step, from the outermost."""
        return (self.parent.scopes if self.parent else []) + jaxprs.scopes_of(self.eqn)

    def ancestors(self) -> Iterator["Step"]:
        """The calls, loops and branches around this step, from the innermost."""
        step = self.parent
        while step is not None:
            yield step
            step = step.parent

    def sees(self, other: "Step") -> bool:
        """Whether the operands of an earlier step are in scope here, once calls are inlined."""
        around = set(self.ancestors())
        enclosed = all(outer.name in CALLS or outer in around for outer in other.ancestors())
        return enclosed and other.name not in LINKS

    def bind(self, *args: Any) -> list[Any]:
        """Runs the equation unchanged."""
        return jaxprs.bind(self.eqn, self.traceback, args)


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    """One jaxpr at one call site."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


class Program:
    """A jaxpr, unfolded.

    Attributes:
        main: The outermost block.
        steps: Every primitive and link, in order. A custom derivative rule is a single step, and
            so is `searchsorted`.
        constants: The closed-over values.
        users: The steps that take each value.
    """

    def __init__(self, jaxpr: Any, parent: Step | None = None) -> None:
        self.steps: list[Step] = []
        self.constants: list[Value] = []
        self.main = self._block(jaxpr, [Value(var.aval) for var in jaxpr.invars], parent)
        self.users: dict[Value, list[Step]] = collections.defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                self.users[value].append(step)

    def settle(self, update: Callable[[Step], bool]) -> None:
        """Sweeps the steps until `update` reports no change, which takes loops into account."""
        while sum(map(update, self.steps)):
            pass

    def _block(self, jaxpr: Any, inputs: list[Value], parent: Step | None) -> Block:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[var] = Value(var.aval, constant=constant)
            self.constants.append(values[var])

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, constant=atom.val)
                if isinstance(atom, jaxprs.Literal)
                else values[atom]
            )

        borrowed, steps = _borrowed_traceback(parent), []
        for eqn in jaxpr.eqns:
            traceback, (name, params) = borrowed or jaxprs.traceback_of(eqn), jaxprs.read(eqn)
            step = Step(name, eqn, parent, traceback, list(map(read, eqn.invars)), params=params)
            step.outputs = self._unfold(step)
            values.update(zip(eqn.outvars, step.outputs, strict=True))
            steps.append(step)
        return Block(inputs, steps, list(map(read, jaxpr.outvars)))

    def _unfold(self, step: Step) -> list[Value]:
        # Its insides differ between versions and methods, and say less than its name.
        if step.helper == jaxprs.SEARCHSORTED:
            step.name = jaxprs.SEARCHSORTED
        match step.name:
            case "jit" | "checkpoint":
                return self._enter(step, step.params["jaxpr"], step.inputs)
            case "call":
                return self._enter(step, step.params["call_jaxpr"], step.inputs)
            case "custom_vmap_call":
                return self._enter(step, step.params["call"], step.inputs)
            case "shard_map":
                return self._shard_map(step)
            case "cond":
                return self._cond(step)
            case "scan":
                return self._scan(step)
            case "while":
                return self._while(step)
        self.steps.append(step)
        if step.name in _REF_WRITES:  # Whoever reads the ref depends on what was written.
            ref, *written = step.inputs
            self.steps.append(Step("write", step.eqn, step.parent, step.traceback, written, [ref]))
        return [Value(var.aval, step) for var in step.eqn.outvars]

    def _enter(self, step: Step, jaxpr: Any, inputs: list[Value]) -> list[Value]:
        step.blocks.append(self._block(jaxpr, inputs, step))
        return step.blocks[-1].outputs

    def _links(self, name: str, owner: Step, targets: Any, *sources: list[Value]) -> list[Value]:
        """A new value like each of `targets`, fed by the matching entry of each of `sources`."""
        outputs = []
        for target, *inputs in zip(targets, *sources, strict=True):
            link = Step(name, owner.eqn, owner, owner.traceback, inputs)
            link.outputs = [Value(target.aval, link)]
            self.steps.append(link)
            outputs += link.outputs
        return outputs

    def _shard_map(self, step: Step) -> list[Value]:
        body = step.params["jaxpr"]
        results = self._enter(step, body, self._links(RESIZE, step, body.invars, step.inputs))
        return self._links(RESIZE, step, step.eqn.outvars, results)

    def _cond(self, step: Step) -> list[Value]:
        predicate, *operands = step.inputs
        results = [self._enter(step, branch, operands) for branch in step.params["branches"]]
        return self._links(BRANCH, step, step.eqn.outvars, [predicate] * len(results[0]), *results)

    def _scan(self, step: Step) -> list[Value]:
        body, outvars = step.params["jaxpr"], step.eqn.outvars
        start, stop = carry_span(step)
        initial = step.inputs[start:stop]
        carry = self._links(MERGE, step, body.invars[start:stop], initial)
        slices = self._links(RESIZE, step, body.invars[stop:], step.inputs[stop:])
        results = self._enter(step, body, step.inputs[:start] + carry + slices)
        updated, emitted = results[: len(carry)], results[len(carry) :]
        _feed_back(carry, updated)
        last = initial if step.params["length"] == 0 else updated
        final = self._links(MERGE, step, outvars[: len(carry)], last)
        return final + self._links(RESIZE, step, outvars[len(carry) :], emitted)

    def _while(self, step: Step) -> list[Value]:
        middle = step.params["cond_nconsts"]
        start = middle + step.params["body_nconsts"]
        carry = self._links(MERGE, step, step.eqn.outvars, step.inputs[start:])
        predicate = self._enter(step, step.params["cond_jaxpr"], step.inputs[:middle] + carry)
        updated = self._enter(step, step.params["body_jaxpr"], step.inputs[middle:start] + carry)
        _feed_back(carry, updated)
        return self._links(BRANCH, step, carry, predicate * len(carry), carry)


def to_open(steps: Iterable[Step], values: Iterable[Value]) -> set[Step]:
    """The calls, loops and branches to enter, to work at these steps and to read these values."""
    sources = (value.source for value in values if value.source)
    calls = {outer for source in sources for outer in source.ancestors() if outer.name in CALLS}
    return calls | {outer for step in steps for outer in step.ancestors()}


def scan_options(scan: Step) -> dict[str, Any]:
    """The keyword arguments of `lax.scan` that run a body as this step does."""
    return {name: scan.params[name] for name in ("length", "reverse", "unroll")}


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


def _feed_back(carry: list[Value], updated: list[Value]) -> None:
    for value, update in zip(carry, updated, strict=True):
        assert value.source is not None
        value.source.inputs.append(update)


def _borrowed_traceback(parent: Step | None) -> Any:
    """The caller's traceback, inside a jitted library function.

    Such a function is traced once, so its own equations point to whoever called it first.
    """
    if parent is None:
        return None
    if parent.traceback is not jaxprs.traceback_of(parent.eqn):
        return parent.traceback
    return parent.traceback if parent.helper else None

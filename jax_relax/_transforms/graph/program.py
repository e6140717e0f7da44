"""The values and steps of a traced function. `tracing/unfold.py` makes them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_relax._transforms.graph import jaxprs
from jax_relax._transforms.graph.places import Place
from jax_relax._transforms.graph.rule import Rule, Trait

T = TypeVar("T")


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the program. `constant` is set for literals and closed-over values."""

    aval: Any
    source: "Step | None" = None
    constant: Any = None

    def __post_init__(self) -> None:
        # The longest chain of steps behind it. It tells the turns of an unrolled loop apart.
        operands = self.source.inputs if self.source and not self.source.has(Trait.LINK) else []
        self.height: int = max((operand.height + 1 for operand in operands), default=0)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_numeric(self) -> bool:
        """Whether it holds numbers or flags, as a PRNG key does not."""
        return self.is_bool or jnp.issubdtype(getattr(self.aval, "dtype", object), jnp.number)

    @property
    def is_bool(self) -> bool:
        return hasattr(self.aval, "dtype") and self.aval.dtype == jnp.bool_

    @functools.cached_property
    def is_inexact(self) -> bool:
        """Whether it can carry a gradient. Tokens have no dtype."""
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, jnp.inexact)

    def made_by(self, *traits: Trait) -> "Step | None":
        """Its source, if that has one of these traits."""
        return self.source if self.source and self.source.has(*traits) else None

    @property
    def defined(self) -> "Value":
        """Itself; or, if a custom derivative rule returns it, what that rule's function does."""
        rule = self.made_by(Trait.CUSTOM_RULE)
        return rule.body().main.outputs[self.position].defined if rule else self

    def equals(self, other: "Value", depth: int = 12) -> bool:
        """Whether both are computed in the same way, as when the code spells `x[0]` out twice."""
        a, b = self.source, other.source
        if self is other or (a and a.rule) is not (b and b.rule) or self.shape != other.shape:
            return self is other
        if self.height != other.height:
            return False
        if a is None or b is None:
            constants = self.constant, other.constant
            is_known = not any(isinstance(x, jax.core.Tracer | None) for x in constants)
            is_alike = self.is_numeric and self.is_inexact == other.is_inexact
            return is_known and is_alike and np.array_equal(*constants)
        if a.has(Trait.CUSTOM_RULE):
            return self.defined.equals(other.defined, depth)
        if not depth or a.has(Trait.LINK) or jaxprs.signature(a.eqn) != jaxprs.signature(b.eqn):
            return False
        is_aligned = self.position == other.position and len(a.inputs) == len(b.inputs)
        return is_aligned and all(
            x.equals(y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True)
        )

    @property
    def position(self) -> int:
        """Among the outputs of its source."""
        return self.source.outputs.index(self) if self.source else 0


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """An equation at one call site, or a link of the equation `parent`.

    Attributes:
        name: For messages alone.
        number: Its place in `Program.steps`.
        helper: If it calls a function that JAX or this library has jitted, that one's name.
        body: For a custom derivative rule, gives its function, applied to the step's operands.
    """

    name: str
    rule: Rule
    eqn: jaxprs.Eqn
    parent: "Step | None"
    traceback: Any
    inputs: list[Value]
    number: int
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    helper: str | None = None
    outputs: list[Value] = dataclasses.field(default_factory=list)
    blocks: list["Block"] = dataclasses.field(default_factory=list)
    body: Callable[[], "Program"] = dataclasses.field(init=False)

    def has(self, *traits: Trait) -> bool:
        """Whether it has any of these."""
        return not self.rule.traits.isdisjoint(traits)

    @property
    def moved(self) -> list[Value]:
        return self.inputs[self.rule.moved]

    @property
    def indices(self) -> list[Value]:
        return self.inputs[self.rule.indexed]

    @property
    def is_carry(self) -> bool:
        return self.has(Trait.MERGE) and not self.has(Trait.SELECT) and len(self.inputs) > 1

    @functools.cached_property
    def place(self) -> Place:
        place = Place.of(self.traceback)
        if place.file or not self.parent:
            return place
        # In `lax.cond(flag, jax.random.categorical, ...)`, no line of the user's is in the branch.
        return dataclasses.replace(place, file=self.parent.place.file, line=self.parent.place.line)

    @property
    def helpers(self) -> set[str | None]:
        """The helpers that this step is, or is inside."""
        return {self.helper, *(outer.helper for outer in self.ancestors())}

    @property
    def scopes(self) -> list[str]:
        """The names of the `jax.named_scope` blocks around this step, from the outermost."""
        return (self.parent.scopes if self.parent else []) + jaxprs.scopes_of(self.eqn)

    @property
    def closed_by(self) -> "Step | None":
        """The outermost step around this one that the interpreter cannot open."""
        traits = Trait.WHILE, Trait.SHARD_MAP, Trait.CUSTOM_VMAP
        return next((outer for outer in [*self.ancestors()][::-1] if outer.has(*traits)), None)

    def ancestors(self) -> Iterator["Step"]:
        """The calls, loops and branches around this step, from the innermost."""
        step = self.parent
        while step is not None:
            yield step
            step = step.parent

    def sees(self, other: "Step") -> bool:
        """Whether the operands of an earlier step are in scope here, once calls are inlined."""
        around = set(self.ancestors())
        enclosed = all(outer.has(Trait.CALL) or outer in around for outer in other.ancestors())
        return enclosed and not other.has(Trait.LINK)

    def bind(self, *args: Any) -> list[Any]:
        """Runs the equation unchanged."""
        return jaxprs.bind(self.eqn, self.traceback, args)


@dataclasses.dataclass(eq=False, repr=False)
class Block:
    """One jaxpr at one call site."""

    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """A jaxpr, unfolded.

    Attributes:
        main: The outermost block.
        steps: Every primitive and link, in order. A custom derivative rule is a single step.
        constants: The closed-over values.
    """

    main: Block
    steps: list[Step]
    constants: list[Value]

    @functools.cached_property
    def users(self) -> dict[Value, list[Step]]:
        """The steps that take each value."""
        users = collections.defaultdict(list)
        for step in self.steps:
            for value in step.inputs:
                users[value].append(step)
        return users

    def after(self, value: Value, *traits: Trait) -> list[Value]:
        """The outputs of the steps that take a value, or of those with one of these traits."""
        users = (user for user in self.users[value] if not traits or user.has(*traits))
        return [output for user in users for output in user.outputs]


def closure(
    starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], limit: float = math.inf
) -> list[T]:
    """The starts and all that can be reached from them, nearest first, until there are `limit`."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        for other in neighbours(item) if len(found) < limit else ():
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found

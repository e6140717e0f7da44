"""The base class of everything that a step can do with a surrogate."""

import dataclasses

from jax import Array

from jax_relax._transforms.following.facts import Fact
from jax_relax._transforms.following.surrogates import Scope, Surrogate
from jax_relax._transforms.graph.program import Step, Value


@dataclasses.dataclass(eq=False)
class Use:
    """What a step does with the surrogates of some of its operands.

    Attributes:
        operands: The values that get a gradient through it.
        facts: For the outputs that it gives a surrogate.
        revived: The float outputs that it gives a gradient.
    """

    step: Step
    operands: list[Value]
    facts: dict[Value, Fact]
    revived: list[Value]

    def surrogates(self, scope: Scope) -> dict[Value, Surrogate]:
        """For the keys of `facts`, once the step has run."""
        return {}

    def results(self, scope: Scope) -> dict[Value, Array]:
        """The `revived` outputs once more, with their gradient."""
        return {}

"""What `diagnose` returns, and how it is printed."""

import dataclasses
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_relax._transforms.analysis import Verdict
from jax_relax._transforms.diagnose.blockers import Blocker, Kind
from jax_relax._transforms.tracing.call import Trace

_WIDTH = 88


class Measurement(NamedTuple):
    """An input's gradient: its Euclidean norm, and the share of its entries that are zero."""

    norm: float
    zeros: float


def measure(traced: Trace, positions: dict[str, int]) -> dict[str, Measurement]:
    """Runs the gradient of the trace's inputs at these positions."""
    given = [leaf.value for leaf in traced.inputs]
    if any(isinstance(value, jax.ShapeDtypeStruct) for value in given):
        raise TypeError("measure runs the gradient, so diagnose must be given arrays, not shapes.")
    outputs = [value for value in traced.groups[0] if value.is_inexact]

    def projected(varied: dict[int, Any]) -> Any:
        results = traced.replay(*(varied.get(n, value) for n, value in enumerate(given)))
        # Not a plain sum, which is constant for a softmax.
        weights = (np.random.default_rng(0).normal(size=v.shape) if v.shape else 1 for v in outputs)
        pairs = zip(outputs, weights, strict=True)
        return sum((jnp.vdot(w, results[v].astype(float)).real for v, w in pairs), jnp.zeros(()))

    gradients = jax.grad(projected)({n: given[n] for n in positions.values()})
    found = {path: np.asarray(gradients[n]) for path, n in positions.items()}
    return {
        path: Measurement(
            float(np.linalg.norm(x.astype(complex))), float(np.mean(x == 0) if x.size else 0)
        )
        for path, x in found.items()
    }


class DiscreteStep(NamedTuple):
    """Where a step is, as `"model.py:12"`; its kind, such as `"argmax"`; and its verdict."""

    place: str
    kind: str
    verdict: Verdict


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The float inputs of a function, by what becomes of their gradient. Print it to see why.

    Attributes:
        cut_off: The paths of those that influence the output but can receive no gradient.
        partly_blocked: Those with one live path, and one blocked by a discrete choice.
        unused: Those that do not influence the output.
        unexamined: Those with a path through an operation that could not be examined.
        live: The rest.
        blockers: For each path that is not unused or live, the operations behind that.
        steps: The discrete steps that those inputs lead to, in order. A verdict is `"jumps"`,
            `"continuous"`, `"has a gradient"` or `"masks"`.
        measure: `measure()` runs the gradient on the arguments. It maps each path to the `norm` of
            its gradient and its share of `zeros`, which show a saturated or starved input.
    """

    cut_off: list[str]
    partly_blocked: list[str]
    unused: list[str]
    unexamined: list[str]
    live: list[str]
    blockers: dict[str, list[Blocker]]
    steps: list[DiscreteStep]
    measure: Callable[[], dict[str, Measurement]] = dataclasses.field(compare=False)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A pickle or copy keeps the findings, and not the program that `measure` would run."""
        *findings, _ = (getattr(self, field.name) for field in dataclasses.fields(self))
        return Report, (*findings, _needs_program)

    def __repr__(self) -> str:
        lists = self.cut_off, self.partly_blocked, self.unused, self.unexamined, self.live
        total = sum(map(len, lists))
        if len(self.live) == total:
            return f"Every float input can receive a gradient ({total} of {total})."
        sections = [
            ("Cut off", self.cut_off, "influence the output but can receive no gradient"),
            ("Partly blocked", self.partly_blocked, "have a live path and a blocked one"),
            ("Unexamined", self.unexamined, "pass through code that could not be examined"),
            ("Unused", self.unused, "do not influence the output"),
        ]
        return "\n\n".join(
            f"{title}: {len(paths)} of {total} float inputs {meaning}.\n{self._explain(paths)}"
            for title, paths, meaning in sections
            if paths
        )

    def _explain(self, paths: list[str]) -> str:
        victims: dict[Blocker, list[str]] = {}
        for path in paths:
            for blocker in self.blockers.get(path, []):
                victims.setdefault(blocker, []).append(path)
        if not victims:
            return _field("  ", ", ".join(paths))
        lines = []
        for blocker, blocked in victims.items():
            lines.append(f"  {blocker.operation} at {blocker.place}")
            if code := blocker.place.code:
                lines.append(f"    code:   {code}")
            label = "    inputs: " if blocker.kind is Kind.UNKNOWN else "    blocks: "
            lines += [_field(label, ", ".join(blocked)), _field("    fix:    ", blocker.fix)]
        return "\n".join(lines)


def _needs_program() -> dict[str, Measurement]:
    raise ValueError("A stored report holds no program to measure. Call rx.diagnose again.")


def _field(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )

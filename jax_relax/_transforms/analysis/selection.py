"""The arguments that say which steps a transform may touch."""

import dataclasses
from collections.abc import Iterable
from pathlib import PurePath
from typing import Self

from jax_relax._transforms.graph.program import Program, Step
from jax_relax._transforms.primitives.discrete import OPS


@dataclasses.dataclass(frozen=True)
class Selection:
    """`ops`, `only` and `skip`, checked."""

    ops: frozenset[str]
    only: tuple[str, ...] | None = None
    skip: tuple[str, ...] = ()

    @classmethod
    def check(
        cls, ops: str | Iterable[str], only: str | Iterable[str] | None, skip: str | Iterable[str]
    ) -> Self:
        names = _strings("ops", ops)
        if unknown := [name for name in names if name not in (*OPS, "all")]:
            raise ValueError(f"Unknown op {unknown[0]!r}. ops must be 'all', or any of {OPS}.")
        chosen = frozenset(OPS if "all" in names else names)
        return cls(chosen, None if only is None else _strings("only", only), _strings("skip", skip))

    def check_against(self, program: Program, others: Iterable[Step] = ()) -> None:
        """Refuses a place at which there is no discrete step, as after an edit moved the line."""
        if not self.only and not self.skip:
            return
        steps = [step for step in program.steps if step.rule.discrete and step.rule.discrete(step)]
        steps = [step for step in steps if not step.place.ours] + list(others)
        for argument, places in (("only", self.only or ()), ("skip", self.skip)):
            for place in places:
                if not any(_is_at(step, place) for step in steps):
                    known = ", ".join(dict.fromkeys(str(step.place) for step in steps)) or "none"
                    raise ValueError(
                        f"{argument} has {place!r}, which matches no discrete step of fn. Pass a "
                        f"file, a file and line or a jax.named_scope. The places are: {known}."
                    )

    def excluded_by(self, step: Step) -> str | None:
        """The argument that leaves this step out, `ops` aside."""
        if self.only is not None and not any(_is_at(step, place) for place in self.only):
            return "only"
        return "skip" if any(_is_at(step, place) for place in self.skip) else None


def _is_at(step: Step, place: str) -> bool:
    file, _, line = place.rpartition(":")
    if not line.isdigit():
        file, line = place, str(step.place.line)
    parts = PurePath(file).parts
    is_here = parts and PurePath(step.place.file).parts[-len(parts) :] == parts
    in_scope = f"/{place}/" in f"/{'/'.join(step.scopes)}/"
    return bool(is_here and int(line) == step.place.line) or in_scope


def _strings(argument: str, given: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a string or a sequence of strings, got {given!r}.")
    return names

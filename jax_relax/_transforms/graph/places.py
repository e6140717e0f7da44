"""Finds the user's own line behind an equation."""

import dataclasses
import itertools
import linecache
import os
import sysconfig
from pathlib import Path
from typing import Any, Self

import jax

_JAX = f"{Path(jax.__file__).parent}{os.sep}"
_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_SPECIAL = ("scipy/special.py", "ops/special.py", "scipy/linalg.py", "scipy/betaln.py")
_PYTHON = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen")
_RECORDER = str(Path(__file__).with_name("jaxprs.py"))
_TRACER = str(Path(__file__).parents[1] / "tracing" / "call.py")


@dataclasses.dataclass(frozen=True)
class Place:
    """A line of the user's code, and what it called.

    Attributes:
        file: The full path, or empty if no line of the user's is involved.
        line: Counted from 1.
        sampler: The function of `jax.random` that the line called, if any.
        ours: Whether the operation happens inside a function of this library.
        is_special: Whether it is inside a special or matrix function, whose cases join up.
    """

    file: str
    line: int
    sampler: str | None
    ours: bool
    is_special: bool

    @classmethod
    def of(cls, traceback: Any) -> Self:
        """Prefers the innermost frame of a script or project to one of an installed package."""
        everything = traceback.frames if traceback else []
        frames = list(itertools.takewhile(lambda frame: frame.file_name != _TRACER, everything))
        frames = [frame for frame in frames if frame.file_name != _RECORDER]
        outside = [frame for frame in frames if not is_framework(frame.file_name)]
        user = min(outside, key=lambda frame: is_installed(frame.file_name), default=None)
        called = list(itertools.takewhile(lambda frame: frame is not user, frames))
        samplers = [frame.function_name for frame in called if _is_random(frame.file_name)]
        return cls(
            user.file_name if user else "",
            user.line_num if user else 0,
            samplers[-1] if samplers else None,
            any(frame.file_name.startswith(_OURS) for frame in called),
            any(is_special(frame.file_name) for frame in called),
        )

    @property
    def code(self) -> str:
        """The text of the line, or empty if it cannot be read."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def quote(self) -> str:
        """The place and its text, as a further line of a message; or empty."""
        return f"\n    {self}: {self.code}" if self.code else ""

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else "an unknown line"


def is_framework(file: str) -> bool:
    """Whether a file belongs to JAX or to this library."""
    return file.startswith((_JAX, _OURS))


def is_special(file: str) -> bool:
    """Whether a file holds JAX's special or matrix functions."""
    return file.startswith(_JAX) and file.replace(os.sep, "/").endswith(_SPECIAL)


def is_installed(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    return file.startswith(_PYTHON) or bool(
        {"site-packages", "dist-packages"} & {*Path(file).parts}
    )


def _is_random(file: str) -> bool:
    return file.startswith(_JAX) and "random" in Path(file.removeprefix(_JAX)).with_suffix("").parts

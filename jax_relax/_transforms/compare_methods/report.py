"""What `compare_methods` returns, and how it is printed."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jax_relax._methods.protocol import Method

UNBIASED, UNBIASED_SAMPLES = "expectation", 4


class Row(NamedTuple):
    """One estimator at one temperature. `compare_methods` defines the figures."""

    method: str | Method
    temperature: float | None
    bias: float
    bias_error: float
    std: float
    cosine: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """Estimators of one gradient, least biased first. It prints as a table.

    Attributes:
        rows: One for each method and temperature, and one for `"expectation"`.
        true_gradient: That of the expected loss, in the shape of the logits.
        num_outcomes: How many outcomes were enumerated for it, or None if it is an estimate.
        is_relative: False if it cannot be told from zero. The figures are then absolute.
    """

    rows: list[Row]
    true_gradient: np.ndarray
    num_outcomes: int | None
    is_relative: bool

    def __repr__(self) -> str:
        cells = [("method", "temperature", "bias", "+/-", "std", "cosine"), *map(_cells, self.rows)]
        first, *rest = (max(map(len, column)) for column in zip(*cells, strict=True))
        table = [
            "  ".join([name.ljust(first), *map(str.rjust, figures, rest)])
            for name, *figures in cells
        ]
        cost = f"One estimate takes {UNBIASED_SAMPLES} samples in {UNBIASED}, and 1 in a method."
        lines = [*table, "", self._scale(), cost]
        if any(np.isnan(row.std) and not np.isnan(row.bias) for row in self.rows):
            lines.append("A std is NaN where rare classes were hardly drawn. Raise num_samples.")
        return "\n".join(lines)

    def _scale(self) -> str:
        is_exact = self.num_outcomes is not None
        if self.is_relative:
            source = f"exact, from {self.num_outcomes:,} outcomes" if is_exact else "estimated"
            return f"Bias and std are relative to the true gradient's norm ({source})."
        if is_exact:
            return "The true gradient is zero, up to rounding, so bias and std are absolute."
        return (
            "The true gradient cannot be told from zero, so bias and std are absolute.\n"
            "Raise num_samples, or compare on fewer rows of logits."
        )


def _cells(row: Row) -> tuple[str, ...]:
    temperature = "-" if row.temperature is None else f"{row.temperature:g}"
    figures = map(_figure, (row.bias, row.bias_error, row.std))
    on_one_line = " ".join(str(row.method).split())
    return on_one_line, temperature, *figures, f"{row.cosine:.3f}"


def _figure(x: float) -> str:
    return f"{x:.3f}" if x == 0 or 5e-4 <= x < 1e4 else f"{x:.1e}"

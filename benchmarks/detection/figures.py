"""The figures that the benchmarks report for a set of cuts."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.detection.corpus import Row

HEADER = "| detector | loops caught | median waste | repetitive cut | ordinary cut |\n|---|--:|--:|--:|--:|"


@dataclass(frozen=True)
class Figures:
    caught: float
    waste: float
    """Median characters between a loop's onset and the cut. A miss counts as never."""
    repetitive_cut: float
    repetitive_rows: int
    ordinary_cut: float

    @property
    def false_alarms(self) -> float:
        return self.repetitive_cut / self.repetitive_rows

    def line(self, name: str) -> str:
        waste = "never" if self.waste == math.inf else f"{self.waste:,.0f}"
        repetitive = f"{self.repetitive_cut:.3g} ({self.false_alarms:.2%})"
        return f"| {name} | {self.caught:.1%} | {waste} | {repetitive} | {self.ordinary_cut:.3g} |"


def measure(rows: Sequence[Row], *runs: Sequence[int | None]) -> Figures:
    """Each run holds the position at which every row was cut, or None. Counts are means over the runs."""
    cuts = [(row, at) for run in runs for row, at in zip(rows, run, strict=True)]
    waste = [max(0, at - row.onset) if at else math.inf for row, at in cuts if row.label == "loop"]

    def cut(label: str) -> float:
        return sum(row.label == label and at is not None for row, at in cuts) / len(runs)

    return Figures(
        caught=statistics.mean(wasted < math.inf for wasted in waste),
        waste=statistics.median(waste),
        repetitive_cut=cut("repetitive"),
        repetitive_rows=sum(row.label == "repetitive" for row in rows),
        ordinary_cut=cut("ordinary"),
    )

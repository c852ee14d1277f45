"""What the detector's judge would be asked on each row, recorded with the product's own code."""

from dataclasses import dataclass

import numpy as np

from antiloop._detection.text.judge import Judge
from antiloop._detection.text.signals import NAMES
from antiloop._detection.text.watch import Watch
from benchmarks.detection.corpus import Row


@dataclass(frozen=True)
class Trace:
    row: Row
    generated: bool
    positions: np.ndarray
    signals: np.ndarray
    """One line of signals for each position."""
    ruled_at: int | None
    """Where a fixed rule cuts the row."""


def trace(row: Row, generated: bool = False) -> Trace:
    positions: list[int] = []
    signals: list[list[float]] = []

    def record(values: list[float]) -> bool:
        positions.append(watch.position)
        signals.append(values)
        return False

    watch, loop = Watch(record), None
    while loop is None and (end := watch.position + watch.block_size) <= len(row.text):
        loop = watch.read(row.text[watch.position : end])
    table = np.array(signals, dtype=np.float32).reshape(-1, len(NAMES))
    return Trace(row, generated, np.array(positions), table, loop and loop.detected_at)


def cut_by(judge: Judge, item: Trace) -> int | None:
    """Where a detector with this judge cuts the row."""
    checkpoints = zip(item.positions.tolist(), item.signals, strict=True)
    return next((position for position, signals in checkpoints if judge(signals.tolist())), item.ruled_at)

"""The fitted judgement. `python -m benchmarks.detection.fit` writes its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from operator import mul
from typing import Any, Self

from antiloop._detection.text.signals import NAMES

WEIGHTS_FILE = files(__package__) / "weights.json"


@dataclass(frozen=True, slots=True)
class _WeightedSum:
    bias: float
    weights: Sequence[float]

    @classmethod
    def named(cls, weights: dict[str, float]) -> Self:
        return cls(weights["bias"], [weights.get(name, 0.0) for name in NAMES])

    def __call__(self, signals: Sequence[float]) -> float:
        return sum(map(mul, self.weights, signals), self.bias)


class Judge:
    """Cuts when suspicion is high enough and a review does not take the text for a table, a song or the like."""

    def __init__(self, weights: dict[str, Any], sensitivity: str) -> None:
        level = weights["levels"][sensitivity]
        self._suspicion_bar: float = level["suspicion"]
        self._review_bar: float = level["review"]
        self._suspicion = _WeightedSum.named(weights["suspicion"])
        self._stuck = [_WeightedSum.named(pattern) for pattern in weights["signs_of_being_stuck"]]
        self._working = [_WeightedSum.named(pattern) for pattern in weights["signs_of_work"]]

    def __call__(self, signals: Sequence[float]) -> bool:
        if self._suspicion(signals) <= self._suspicion_bar:
            return False
        stuck = sum(max(0.0, pattern(signals)) for pattern in self._stuck)
        working = sum(max(0.0, pattern(signals)) for pattern in self._working)
        return stuck - working > self._review_bar


@cache
def shipped_judge(sensitivity: str) -> Judge:
    return Judge(json.loads(WEIGHTS_FILE.read_text(encoding="utf-8")), sensitivity)

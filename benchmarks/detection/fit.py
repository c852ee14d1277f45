"""Fit the default detector's judge and write its weights into the package."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from antiloop._detection.text.judge import WEIGHTS_FILE
from antiloop._detection.text.signals import NAMES
from benchmarks.detection.corpus import load
from benchmarks.detection.generated.outputs import generate
from benchmarks.detection.learn import Patterns, Stretch, learn
from benchmarks.detection.traces import Trace, trace

TRAINING_SEEDS = range(30)

_EARLY = 620
"""A cut within this many characters of the onset counts extra."""
_REVIEWED_FROM = 0.8
_REVIEW_SIGNS = (1, -1) * 4
_RISING = (
    "recent_phrase_near",
    "recent_wording_near",
    "recent_back_to_back",
    "recent_line_seen",
    "recent_line_often",
    "sustained_back_to_back",
)
_CONTEXT = (
    "recent_numbers_move",
    "letters",
    "digits",
    "symbols",
    "line_breaks",
    "earlier_line_breaks",
    "list_numbers",
    "in_a_list",
    "alphabet",
    "position",
)
_LEVELS = {"lenient": (0.003, 3.0), "balanced": (0.008, 0.5), "strict": (0.03, -1.5)}
"""For each level, the share of healthy repetitive rows that may reach the review, and the review's bar as log odds."""


def fit(traces: Sequence[Trace]) -> dict[str, Any]:
    """Suspicion is learnt from real outputs alone. The review then learns to overrule it on healthy look-alikes."""
    real = [stretch for item in traces if not item.generated for stretch in _for_suspicion(item)]
    suspicion = learn(real, (), 4.5, used=np.isin(NAMES, _RISING + _CONTEXT), rising=np.isin(NAMES, _RISING))
    suspected = [stretch for item in traces for stretch in _for_review(item, suspicion)]
    everything = np.ones(len(NAMES), dtype=bool)
    review = learn(suspected, _REVIEW_SIGNS, 2.0, used=everything, rising=~everything)
    healthy = [item for item in traces if item.row.label == "repetitive" and not item.generated]
    peaks = [suspicion(item.signals).max(initial=-99) for item in healthy]
    return {
        "levels": {
            level: {
                "suspicion": round(float(np.quantile(peaks, 1 - share)), 2),
                "review": round(bar - float(review.offset[0]), 2),
            }
            for level, (share, bar) in _LEVELS.items()
        },
        "suspicion": _named(suspicion, 0),
        "signs_of_being_stuck": [_named(review, at) for at, sign in enumerate(_REVIEW_SIGNS) if sign > 0],
        "signs_of_work": [_named(review, at) for at, sign in enumerate(_REVIEW_SIGNS) if sign < 0],
    }


def generated_traces(seeds: range) -> list[Trace]:
    return [trace(row, generated=True) for row in generate(seeds)]


def _for_suspicion(item: Trace) -> Iterator[Stretch]:
    waste = item.positions - item.row.onset
    if item.row.label == "loop":
        yield from _stretch(item.signals[waste > 0], True, 1, 0.15)
        yield from _stretch(item.signals[(waste > 0) & (waste <= _EARLY)], True, 3, 1)
    else:
        yield from _stretch(item.signals, False, 2, 0.3)


def _for_review(item: Trace, suspicion: Patterns) -> Iterator[Stretch]:
    suspected = suspicion(item.signals) > _REVIEWED_FROM
    signals, waste = item.signals[suspected], item.positions[suspected] - item.row.onset
    if item.row.label != "loop":
        yield from _stretch(signals, False, 2, 0)
    elif not item.generated:
        yield from _stretch(signals[waste > 0], True, 4, 0.15)
        yield from _stretch(signals[(waste > 0) & (waste <= _EARLY)], True, 1, 0.3)
    elif item.ruled_at is None:
        yield from _stretch(signals[waste > 0], True, 0.3, 0.15)


def _stretch(signals: np.ndarray, should_cut: bool, weight: float, forgiveness: float) -> list[Stretch]:
    return [Stretch(signals, should_cut, weight, forgiveness)] if len(signals) else []


def _named(patterns: Patterns, index: int) -> dict[str, float]:
    values = zip(("bias", *NAMES), (patterns.biases[index], *patterns.weights[:, index]), strict=True)
    return {name: rounded for name, value in values if (rounded := round(float(value), 2)) or name == "bias"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    corpus = load(parser.parse_args().corpus)
    weights = fit([*map(trace, corpus), *generated_traces(TRAINING_SEEDS)])
    Path(str(WEIGHTS_FILE)).write_text(json.dumps(weights, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()

"""Score the default detector on prompts and generated shapes that were left out of its fit, beside its peers."""

import argparse
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import get_args

from antiloop._detection.policy import Sensitivity
from antiloop._detection.text.judge import Judge
from benchmarks.detection.corpus import load
from benchmarks.detection.figures import HEADER, measure
from benchmarks.detection.fit import TRAINING_SEEDS, fit, generated_traces
from benchmarks.detection.plot import draw
from benchmarks.detection.traces import Trace, cut_by, trace

_FOLDS = 5
_SPLITS = 3
_LEVELS = get_args(Sensitivity)

Cuts = list[int | None]


def held_out_cuts(scored: Sequence[Trace], always_fitted: Sequence[Trace], split: int) -> dict[str, Cuts]:
    """Where each level cuts each scored row, with weights and bars fitted without that row's group."""
    folds = [sha256(f"{split} {item.row.group}".encode(errors="replace")).digest()[0] % _FOLDS for item in scored]
    cuts: dict[str, Cuts] = {level: [None] * len(scored) for level in _LEVELS}
    for fold in range(_FOLDS):
        weights = fit([*always_fitted, *(item for item, own in zip(scored, folds, strict=True) if own != fold)])
        for level in _LEVELS:
            judge = Judge(weights, level)
            for index in (index for index, own in enumerate(folds) if own == fold):
                cuts[level][index] = cut_by(judge, scored[index])
    return cuts


def report_generated(title: str, traces: Sequence[Trace], cuts: dict[str, Cuts]) -> None:
    print(f"\n{title}: {Counter(item.row.label for item in traces)}")
    for level, positions in cuts.items():
        outcomes = list(zip((item.row for item in traces), positions, strict=True))
        missed = Counter(row.group for row, at in outcomes if row.label == "loop" and at is None)
        cut = Counter(row.group for row, at in outcomes if row.label != "loop" and at is not None)
        print(f"{level}: {missed.total()} loops missed {dict(missed)}, {cut.total()} healthy cut {dict(cut)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--plot", type=Path, help="write the plot to this file")
    arguments = parser.parse_args()
    rows = load(arguments.corpus)
    real, generated = [trace(row) for row in rows], generated_traces(TRAINING_SEEDS)

    splits = [held_out_cuts(real, generated, split) for split in range(_SPLITS)]
    levels = {level: measure(rows, *(cuts[level] for cuts in splits)) for level in _LEVELS}
    peers = {peer: measure(rows, [row.peers[peer] for row in rows]) for peer in rows[0].peers}
    print(HEADER, *(figures.line(name) for name, figures in (levels | peers).items()), sep="\n")
    print("\nbalanced, split by split:", *(measure(rows, cuts["balanced"]).line("") for cuts in splits), sep="\n")
    if arguments.plot:
        draw(levels, peers, arguments.plot)

    weights = fit([*real, *generated])
    fresh = generated_traces(range(TRAINING_SEEDS.stop, TRAINING_SEEDS.stop + 12))
    judges = {level: Judge(weights, level) for level in _LEVELS}
    fresh_cuts = {level: [cut_by(judge, item) for item in fresh] for level, judge in judges.items()}
    report_generated("New outputs of fitted shapes", fresh, fresh_cuts)
    report_generated("Shapes left out of the fit", generated, held_out_cuts(generated, real, split=0))


if __name__ == "__main__":
    main()

"""The fitting and scoring scripts agree with the product."""

from pathlib import Path

from antiloop import Detector
from antiloop._detection.text.judge import Judge, shipped_judge
from benchmarks.detection.corpus import Row, load
from benchmarks.detection.figures import measure
from benchmarks.detection.fit import fit, generated_traces
from benchmarks.detection.traces import cut_by, trace

CASES = load(Path(__file__).with_name("text_cases.jsonl.xz"))


def test_replaying_a_trace_gives_the_detectors_own_cut():
    for case in CASES:
        loop = Detector().feed(case.text)
        assert cut_by(shipped_judge("balanced"), trace(case)) == (loop and loop.detected_at), case.id


def test_a_fit_gives_a_judge_that_beats_the_fixed_rules():
    traces = [trace(case) for case in CASES]
    judge = Judge(fit([*traces, *generated_traces(range(1, 2))]), "balanced")
    fitted = measure(CASES, [cut_by(judge, item) for item in traces])
    assert fitted.waste < measure(CASES, [item.ruled_at for item in traces]).waste / 2
    assert fitted.repetitive_cut <= 1


def test_a_miss_counts_as_endless_waste():
    rows = [Row(str(n), label, "", "", 100) for n, label in enumerate(["loop"] * 3 + ["repetitive"] * 2 + ["ordinary"])]
    line = measure(rows, [150, 400, None, 9, None, None]).line("some")
    assert line == "| some | 66.7% | 300 | 1 (50.00%) | 0 |"

"""Whole outputs: loops that must be cut, and healthy look-alikes that must pass."""

import json
from importlib import import_module
from pathlib import Path
from random import Random

import pytest

from antiloop import Detector
from benchmarks.detection.corpus import load
from benchmarks.detection.generated.healthy import OPEN_ENDED
from benchmarks.detection.generated.loops import LOOPS
from benchmarks.detection.generated.outputs import body
from benchmarks.detection.generated.records import FORMATS, constant, content, label, records

CASES = load(Path(__file__).with_name("text_cases.jsonl.xz"))
plain_and_escaped = pytest.mark.parametrize("write", [str, json.dumps], ids=["plain", "escaped"])


@plain_and_escaped
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_cases_shaped_after_bug_reports(case, write):
    assert (Detector().feed(write(case.text)) is not None) == (case.label == "loop")


@pytest.mark.parametrize("case", [case for case in CASES if case.label == "loop"], ids=lambda case: case.id)
def test_clean_text_keeps_all_that_came_before_the_loop(case):
    loop = Detector().feed(case.text)
    assert case.onset <= loop.onset + loop.period <= case.onset + max(400, loop.period + 10)


@plain_and_escaped
@pytest.mark.parametrize("shape", LOOPS)
def test_generated_loops_are_cut(shape, write):
    assert Detector().feed(write(body(LOOPS[shape], Random(shape), 12_000))) is not None


@pytest.mark.parametrize("form", FORMATS)
def test_long_data_with_real_content_passes(form):
    def rows(rng):
        return map(FORMATS[form], records(rng, [label(rng), content(rng), constant(rng), constant(rng)]))

    assert Detector().feed(body(rows, Random(form), 85_000)) is None


@pytest.mark.parametrize("shape", ["pytest", "jest", "go_tests", "terraform", "working", "subtitles", "answer_key"])
def test_long_work_from_one_template_passes(shape):
    assert Detector().feed(body(OPEN_ENDED[shape], Random(shape), 60_000)) is None


@plain_and_escaped
@pytest.mark.parametrize("module", ["argparse", "typing", "html.entities", "tarfile"])
def test_a_large_source_file_passes(module, write):
    source = Path(import_module(module).__file__).read_text(encoding="utf-8")
    assert len(source) > 50_000
    assert Detector().feed(write(source)) is None

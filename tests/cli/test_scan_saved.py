"""How `antiloop scan` reads what a service has saved."""

import contextlib
import json

import pytest

from antiloop import Detector, DetectorService, RepetitionError, guard_sync
from tests.cli.test_scan import (
    ARGUMENTS,
    FINE,
    GREP,
    LOOP,
    REASONING,
    TOOL,
    lines,
    lines_of,
)
from tests.cli.test_scan import report as report
from tests.cli.test_scan import scan as scan


def saved(output, action="observed", **more):
    event = {"kind": "exact_repeat", "action": action, "sample": LOOP[:400], **more.pop("event", {})}
    fields = {"channel": "text", "tool": None, "finish_reason": None}
    return {"prompt": "Plan the day.", "output": output, **fields, "event": event, **more}


@pytest.mark.parametrize("on_loop", ["observe", "raise"])
@pytest.mark.usefixtures("patient")
def test_scan_agrees_with_the_guard_that_saved_the_file(report, tmp_path, on_loop):
    service = DetectorService(save_to=tmp_path / "saved.jsonl")
    with contextlib.suppress(RepetitionError):
        list(guard_sync(iter(LOOP), service=service, on_loop=on_loop, prompt="Plan the day."))
    log = (tmp_path / "saved.jsonl").read_text()
    found, event = report(log), json.loads(log)["event"]
    assert [(loop["kind"], loop["detected_at"]) for loop in found["loops"]] == [(event["kind"], event["detected_at"])]
    assert found["totals"]["outputs"] == 1


@pytest.mark.parametrize("options", [(), ("--field", "output")])
def test_saved_records_keep_their_channel(report, options):
    rows = (
        saved(FINE, prompt=LOOP),
        saved(LOOP, channel="reasoning"),
        saved(ARGUMENTS, "cut", channel="tool_args", tool="sh"),
    )
    found = report(lines(*rows), *options)
    assert [(loop["channel"], loop["tool"]) for loop in found["loops"]] == [REASONING, TOOL]
    assert found["totals"]["outputs"] == 3


@pytest.mark.parametrize("channel", ["text", "reasoning", "tool_args"])
def test_a_saved_cut_is_not_an_answer_that_ended(scan, monkeypatch, channel):
    endings = []
    monkeypatch.setattr(Detector, "finish", lambda _, capped=False: endings.append(capped))
    code, out, _ = scan(lines(saved(FINE, "retried", channel=channel)))
    assert (code, endings) == (0, [])
    assert "Undecided: 1 output" in out
    assert "No loops" not in out
    scan(
        lines(saved(FINE, channel=channel, finish_reason="length"), saved(FINE, channel=channel, finish_reason="stop"))
    )
    assert endings == [True, False]


@pytest.mark.parametrize("on_loop", ["observe", "raise"])
@pytest.mark.usefixtures("patient")
def test_duplicate_calls_that_a_guard_saved(report, tmp_path, on_loop):
    calls = [{"index": at, "function": {"name": "grep", "arguments": json.dumps(GREP)}} for at in range(30)]
    chunks = [{"choices": [{"delta": {"tool_calls": [call]}}]} for call in calls]
    with contextlib.suppress(RepetitionError):
        list(guard_sync(iter(chunks), service=DetectorService(save_to=tmp_path / "saved.jsonl"), on_loop=on_loop))
    log = (tmp_path / "saved.jsonl").read_text()
    (loop,) = report(log)["loops"]
    assert (loop["kind"], loop["detected_at"]) == ("duplicate_calls", json.loads(log)["event"]["detected_at"])


def test_a_saved_cut_by_the_server_stands_at_any_sensitivity(report):
    found = report(lines(saved("Yes, yes, yes", "cut", event={"kind": "server_cut"})), "--sensitivity", "lenient")
    assert [loop["kind"] for loop in found["loops"]] == ["server_cut"]


def test_saved_duplicate_calls(report):
    flood = saved(json.dumps(GREP), "cut", channel="tool_args", tool="grep", event={"kind": "duplicate_calls"})
    log = lines({**flood, "tool_calls": [{"name": "grep", "args": GREP}] * 6})
    assert [loop["kind"] for loop in report(log)["loops"]] == ["duplicate_calls"]
    assert report(log, "--sensitivity", "lenient")["undecided"] == 1
    assert lines_of(report(lines(flood))["problems"]) == [1]

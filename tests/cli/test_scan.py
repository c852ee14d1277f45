"""The report and the exit codes of `antiloop scan`, and what the other scan tests share."""

import csv
import io
import json
import os
import sys
from pathlib import Path

import pytest
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    ToolMessage,
)

from antiloop import Detector, Policy
from antiloop._cli import main
from antiloop._cli.scan import replay

INTRO = "Here is the plan for today.\n"
LOOP = INTRO + "I will check the file again. " * 200
FINE = "The capital of France is Paris."
ARGUMENTS = json.dumps({"command": LOOP})
CALL = {"id": "c1", "type": "function", "function": {"name": "sh", "arguments": ARGUMENTS}}
TEXT, REASONING, TOOL = ("text", None), ("reasoning", None), ("tool_args", "sh")
ROWS = [{"text": FINE}, {"text": LOOP}]
GREP = {"pattern": "load_rates"}


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages):
    return {"choices": [{"index": index, "message": message} for index, message in enumerate(messages)]}


def agent_run(steps, question="Where are the rates loaded?", result="no matches"):
    messages = [HumanMessage(question)]
    for index in range(steps):
        call = {"name": "grep", "args": GREP, "id": f"call_{index}"}
        messages += [AIMessage("", tool_calls=[call]), ToolMessage(result.format(index), tool_call_id=call["id"])]
    return messages


def table(rows, **dialect):
    text = io.StringIO()
    if isinstance(rows[0], dict):
        rows = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def scan(tmp_path, monkeypatch, capsys):
    """Scans `content` as a file, or as standard input if it is named "-". Returns the exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(content, *options, name="log.jsonl"):
        data = content.encode() if isinstance(content, str) else content
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        else:
            Path(name).write_bytes(data)
        return main(["scan", *options, name]), *capsys.readouterr()

    return run


@pytest.fixture
def report(scan):
    return lambda content, *options, **named: json.loads(scan(content, "--json", *options, **named)[1])


def lines_of(entries):
    return [entry["line"] for entry in entries]


def found_in(report):
    """The path and channel of each loop, in a report that must have no problems."""
    assert report["problems"] == []
    return [(loop["path"], loop["channel"]) for loop in report["loops"]]


@pytest.fixture
def prompts(monkeypatch):
    """The prompt that each text detector is given. What a detector makes of it is tested with the detector."""
    seen = []

    def detector(policy, prompt=str):
        seen.append(prompt())
        return Detector(policy, prompt=prompt)

    monkeypatch.setattr(replay, "Detector", detector)
    monkeypatch.setattr("antiloop._core.call.Detector", detector)
    return seen


def test_the_report_says_what_where_why_and_how_much(scan):
    loop = Detector().feed(LOOP)
    code, out, err = scan(lines({"text": FINE}, {"text": LOOP}))
    assert (code, err) == (1, "")
    assert out.startswith(f"log.jsonl:2: text: {loop.kind}, ")
    assert f"cut at {loop.detected_at:,} of {len(LOOP):,}" in out
    assert "Here is the plan for today" in out
    assert "check the file" in out.split(">>>")[1].split("<<<")[0]
    assert "1 loop in 2 outputs" in out
    assert f"would have saved {len(LOOP) - loop.detected_at:,} characters" in out


def test_a_clean_file(scan):
    assert scan(FINE, name="a.txt") == (0, "No loops in 1 output (31 characters, 1 file).\n", "")


@pytest.mark.parametrize("level", ["lenient", "balanced", "strict"])
def test_json_agrees_with_the_detector(report, level):
    loop = Detector(Policy(sensitivity=level)).feed(LOOP)
    found = report(lines({"text": LOOP}, {"text": LOOP}), "--sensitivity", level)
    saved = len(LOOP) - loop.detected_at
    assert found["loops"][1] == {
        "file": "log.jsonl",
        "line": 2,
        "path": "text",
        "channel": "text",
        "tool": None,
        **{name: getattr(loop, name) for name in ("kind", "onset", "detected_at", "period", "repeats", "sample")},
        "chars": len(LOOP),
        "saved_chars": saved,
    }
    assert found["totals"] == {
        "files": 1, "outputs": 2, "chars": 2 * len(LOOP), "loops": 2, "saved_chars": 2 * saved, "problems": 0,
    }  # fmt: skip


def test_a_flood_of_problems_is_counted_but_not_listed(scan):
    _, out, err = scan(lines(*["?"] * 500), "--json")
    found = json.loads(out)
    assert (len(found["problems"]), found["totals"]["problems"], len(err.splitlines())) == (100, 500, 101)


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_control_characters_and_markup_never_take_effect(scan, options):
    nasty = "\x1b[2J\x07\x9b\u202e\ud800[/red]"
    call = {"function": {"name": nasty, "arguments": LOOP}}
    rows = assistant(nasty + f"{nasty} again and again. " * 200, tool_calls=[call]), {nasty: 1}
    _, out, err = scan(lines(*rows), *options, name="\x1b.jsonl")
    assert (out + err).replace("\n", "").isprintable()
    assert "[/red]" in out
    assert "[/red]" in err


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_closed_pipe_ends_quietly(options, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.txt").write_text(LOOP)
    reader, writer = os.pipe()
    os.close(reader)
    # Closing flushes once more, as Python does on exit, and that must not fail either.
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        code = main(["scan", *options, str(tmp_path / "a.txt")])
    assert (code, capsys.readouterr().err) == (141, "")


def test_text_that_the_locale_cannot_encode_is_escaped(scan, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
        code, _, err = scan("もう一度確認します。" * 500, name="-")
    assert (code, err) == (1, "")
    assert rb"\u78ba" in out.buffer.getvalue()


def test_explain_says_what_decided(scan, report):
    log = lines({"prompt": "Plan the day.", "output": LOOP, "finish_reason": "length"})
    loop = Detector(prompt="Plan the day.").feed(LOOP)
    why = f"  why: {loop.reason or loop.kind}\n  judged with the prompt and with the finish reason length\n"
    assert why in scan(log, "--explain")[1]
    assert "why:" not in scan(log)[1]
    assert report(log, "--explain")["loops"][0]["reason"] == (loop.reason or loop.kind)

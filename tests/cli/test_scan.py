import io
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

from antiloop import Detector, Policy
from antiloop._cli import main
from antiloop._cli.scan import records

INTRO = "Here is the plan for today.\n"
LOOP = INTRO + "I will check the file again. " * 200
FINE = "The capital of France is Paris."
ARGUMENTS = json.dumps({"command": LOOP})


def lines(*rows):
    return "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows)


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages):
    return {"choices": [{"index": index, "message": message} for index, message in enumerate(messages)]}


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


CALL = {"id": "c1", "type": "function", "function": {"name": "sh", "arguments": ARGUMENTS}}
TEXT, REASONING, TOOL = ("text", None), ("reasoning", None), ("tool_args", "sh")
RESPONSES_OUTPUT = [
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": LOOP}]},
    {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": LOOP}]},
    {"type": "function_call", "id": "f", "call_id": "c", "name": "sh", "arguments": ARGUMENTS},
]
BLOCKS = [
    {"type": "thinking", "thinking": LOOP},
    {"type": "text", "text": LOOP},
    {"type": "tool_use", "id": "t", "name": "sh", "input": {"command": LOOP}},
]
SHAPES = {
    "chat": (chat(assistant(LOOP, reasoning_content=LOOP, tool_calls=[CALL])), [REASONING, TEXT, TOOL]),
    "choices": (chat(assistant(LOOP), assistant(FINE), assistant(LOOP)), [TEXT, TEXT]),
    "completion": ({"object": "text_completion", "choices": [{"index": 0, "text": LOOP}]}, [TEXT]),
    "responses": ({"object": "response", "output": RESPONSES_OUTPUT}, [REASONING, TEXT, TOOL]),
    "responses items": ({"input": "Hi", "output": RESPONSES_OUTPUT}, [REASONING, TEXT, TOOL]),
    "anthropic": ({"type": "message", **assistant(BLOCKS)}, [REASONING, TEXT, TOOL]),
    "anthropic history": ({"messages": [assistant(BLOCKS)]}, [REASONING, TEXT, TOOL]),
    "ollama": ({"model": "m", "message": assistant(LOOP, thinking=LOOP), "done": True}, [REASONING, TEXT]),
    "batch": ({"custom_id": "1", "response": {"status_code": 200, "body": chat(assistant(LOOP))}}, [TEXT]),
    "message": (assistant(None, tool_calls=[CALL]), [TOOL]),
    "other roles": ([*({"role": role, "content": LOOP} for role in ("system", "user", "tool")), assistant(FINE)], []),
    "string": (json.dumps(LOOP), [TEXT]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_responses_and_messages(report, shape):
    record, expected = SHAPES[shape]
    found = report(lines(record))
    assert found["problems"] == []
    assert sorted((loop["channel"], loop["tool"]) for loop in found["loops"]) == expected


def test_short_messages_do_not_add_up_to_a_loop(scan):
    assert scan(lines({"messages": [assistant(FINE)] * 200}, chat(*[assistant(FINE)] * 200)))[0] == 0


def test_the_path_names_the_message_or_the_choice(report):
    found = report(lines({"messages": [assistant(FINE), assistant(LOOP)]}, chat(assistant(FINE), assistant(LOOP))))
    assert [loop["path"] for loop in found["loops"]] == ["messages.1", "choices.1"]


@pytest.mark.parametrize(
    ("field", "record", "path"),
    [
        ("answer", {"answer": LOOP, "text": LOOP}, "answer"),
        ("a.b.1", {"a": {"b": [LOOP, LOOP]}}, "a.b.1"),
        ("gen_ai.completion", {"gen_ai.completion": LOOP}, "gen_ai.completion"),
        ("samples", {"samples": [FINE, LOOP]}, "samples.1"),
        ("turns", {"turns": [assistant(LOOP)]}, "turns.0"),
    ],
)
def test_a_named_field(report, field, record, path):
    assert [loop["path"] for loop in report(lines(record), "--field", field)["loops"]] == [path]


def test_a_missing_field_is_reported_with_the_fields_there_are(scan):
    code, _, err = scan(lines({"answer": FINE}, {"answer": None}, {"reply": FINE}), "--field", "answer")
    assert (code, err) == (2, "log.jsonl:3: no field 'answer'; the keys are: reply\n")


ROWS = [{"text": FINE}, {"text": LOOP}]
LAYOUTS = {
    "lines": lines(*ROWS),
    "blank lines": "\n \n" + lines(ROWS[0], "", "\t", ROWS[1], ""),
    "joined files": lines(ROWS[0]) + "\ufeff" + json.dumps(ROWS[1]),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "array of lines": f"[\n{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}\n]\n",
    "indented values": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lists of messages": lines([assistant(FINE)], [assistant(LOOP)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["-", "log.json"])
@pytest.mark.parametrize("windows", [False, True])
def test_the_layout_changes_nothing(report, layout, name, windows):
    content = "\ufeff" + LAYOUTS[layout].replace("\n", "\r\n") if windows else LAYOUTS[layout]
    assert report(content, name=name)["totals"] == report(lines(*ROWS))["totals"]


def test_plain_text_is_one_output_and_names_the_line_of_the_cut(report):
    text = "[1] Notes\n" + LOOP.replace("again. ", "again.\n")
    (loop,) = report(text, name="-")["loops"]
    assert loop["line"] == text[: loop["detected_at"] - 1].count("\n") + 1
    assert report("\ufeff" + text.replace("\n", "\r\n"), name="-")["loops"] == [loop]


def test_output_that_looks_like_json_can_be_scanned_as_text(scan):
    assert scan('{"a": "' + LOOP, name="out.txt")[0] == 1
    assert scan('{"a": "' + LOOP, "--format", "text", name="-")[0] == 1


@pytest.mark.parametrize("name", ["-", "log.jsonl"])
@pytest.mark.parametrize("bad", [b'{"text": "cut', b'ut"}', b"42", b'{"text": "\xff"}', b'{"a":' * 9999, b"9" * 9999])
def test_a_bad_line_is_named_and_the_rest_is_scanned(scan, bad, name):
    code, out, err = scan(bad + b"\n\n" + lines(*ROWS).encode(), name=name)
    assert code == 2
    assert err.startswith(f"{name.replace('-', '<stdin>')}:1: ")
    assert err.count("\n") == 1
    assert ":4: text: " in out
    assert "incomplete: 1 problem" in out


@pytest.mark.parametrize("ending", ["", ",\n", ', {"text": "cut', ", nonsense]", " {}]"])
def test_records_before_a_syntax_error_in_json_are_scanned(report, ending):
    found = report(f"[\n{json.dumps(ROWS[0])},\n{json.dumps(ROWS[1])}{ending}", name="log.json")
    assert lines_of(found["loops"]) == [3]
    assert lines_of(found["problems"]) == [3 + ending.count("\n")]


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_records_do_not_depend_on_where_blocks_end(size):
    values = [{"a": [True, None, -1.5e-9, "é\n😀" * 30]}, 123456789, "x", []]

    def read(reader, text):
        return list(reader(text[start : start + size] for start in range(0, len(text), size)))

    assert [record.value for record in read(records.json_document, json.dumps(values, indent=1))] == values
    assert [record.value for record in read(records.json_lines, lines(*map(json.dumps, values)))] == values


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\n\n",
        "[]",
        lines({"answer": LOOP}),
        lines({"role": "user", "content": LOOP}),
        lines({"choices": "none"}),
        lines({"choices": [None, {"message": 5}]}),
        lines(assistant([7, {"type": "text", "text": 7}], tool_calls=[3])),
        lines(*[{"choices": [{"index": 0, "delta": {"content": "again "}}]}] * 3),
        lines(*[{"type": "response.output_text.delta", "delta": "again "}] * 3),
        lines(*[{"model": "m", "response": "again ", "done": False}] * 3),
    ],
    ids=lambda content: content[:40],
)
def test_a_file_with_nothing_to_scan_is_not_clean(scan, content):
    code, out, err = scan(content)
    assert code == 2
    assert out.startswith("Nothing was scanned.")
    assert err.startswith("log.jsonl")


def test_unreadable_files_are_named_and_the_others_scanned(scan):
    code, out, err = scan(LOOP, "absent.txt", ".", name="a.txt")
    assert code == 2
    assert [line.split(": ")[0] for line in err.splitlines()] == ["absent.txt", "."]
    assert "1 loop in 1 output" in out


def test_another_encoding_must_be_named(scan):
    code, _, err = scan(LOOP.encode("utf-16"), name="a.txt")
    assert code == 2
    assert "--encoding" in err
    assert scan(LOOP.encode("utf-16"), "--encoding", "utf-16", name="a.txt")[0] == 1


def test_a_flood_of_problems_is_counted_but_not_listed(scan):
    _, out, err = scan(lines(*["?"] * 500), "--json")
    found = json.loads(out)
    assert (len(found["problems"]), found["totals"]["problems"], len(err.splitlines())) == (100, 500, 101)


def test_a_record_past_the_limit_is_refused(report, monkeypatch):
    monkeypatch.setattr(records, "RECORD_LIMIT", 100_000)
    rows = [{"text": "x" * 400_000}, {"text": LOOP}]
    found = report(lines(*rows))
    assert (lines_of(found["problems"]), lines_of(found["loops"])) == ([1], [2])
    assert "limit of 100,000" in report(json.dumps(rows), name="log.json")["problems"][0]["message"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json"])
def test_memory_does_not_follow_the_file(tmp_path, name):
    rows = [{"text": FINE, "padding": "x" * 20_000}] * 400
    (tmp_path / name).write_text(json.dumps(rows) if name == "a.json" else lines(*rows))
    tracemalloc.start()
    try:
        assert main(["scan", str(tmp_path / name)]) in (0, 1)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_control_characters_and_markup_never_take_effect(scan, options):
    nasty = "\x1b[2J\x07\x9b\u202e\ud800[/red]"
    call = {"function": {"name": nasty, "arguments": LOOP}}
    rows = assistant(nasty + f"{nasty} again and again. " * 200, tool_calls=[call]), {nasty: 1}
    _, out, err = scan(lines(*rows), *options, name="\x1b.jsonl")
    assert (out + err).replace("\n", "").isprintable()
    assert "[/red]" in out
    assert "[/red]" in err


def command(*arguments):
    return [sys.executable, "-c", "from antiloop._cli import main; raise SystemExit(main())", "scan", *arguments]


@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_closed_pipe_ends_quietly(options):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(command(*options), input=LOOP.encode(), stdout=closed, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_text_that_the_locale_cannot_encode_is_escaped():
    text = "もう一度確認します。" * 500
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command(), input=text.encode(), capture_output=True, env=env)
    assert (done.returncode, done.stderr) == (1, b"")
    assert rb"\u78ba" in done.stdout


def test_an_array_is_read_whatever_the_suffix(scan):
    assert scan(LAYOUTS["indented array"], name="log.jsonl")[0] == 1

"""How `antiloop scan` reads text, JSON, tables, gzip and folders."""

import csv
import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from antiloop._cli import main
from antiloop._cli.scan import files
from tests.cli.test_scan import CALL, FINE, LOOP, ROWS, assistant, chat, found_in, lines, lines_of, table
from tests.cli.test_scan import report as report
from tests.cli.test_scan import scan as scan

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
    values = [{"a": [True, None, -1.5e-9, "é\n" * 30]}, 10**30, "x", []]

    def read(reader, text):
        return [record.value for record in reader(text[start : start + size] for start in range(0, len(text), size))]

    assert read(files._json_document, json.dumps(values, indent=1)) == values
    assert read(files._json_document, json.dumps(values)) == values
    assert read(files._json_lines, lines(*map(json.dumps, values))) == values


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
    code, out, err = scan(LOOP, "absent.txt", name="a.txt")
    assert code == 2
    assert [line.split(": ")[0] for line in err.splitlines()] == ["absent.txt"]
    assert "1 loop in 1 output" in out


def test_another_encoding_must_be_named(scan):
    code, _, err = scan(LOOP.encode("utf-16"), name="a.txt")
    assert code == 2
    assert "--encoding" in err
    assert scan(LOOP.encode("utf-16"), "--encoding", "utf-16", name="a.txt")[0] == 1


def test_a_record_past_the_limit_is_refused(report, monkeypatch):
    monkeypatch.setattr(files, "RECORD_LIMIT", 100_000)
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


def test_an_array_is_read_whatever_the_suffix(scan):
    assert scan(LAYOUTS["indented array"], name="log.jsonl")[0] == 1


# Tables, gzip and folders

TABLE = [["id", "prompt", "output"], [1, "Hi", FINE], [2, 'Say "a, b"', LOOP], [3, "Hi", ""], [4, "Hi", FINE]]
TABLES = {
    "plain": ("a.csv", table(TABLE)),
    "tabs": ("a.tsv", table(TABLE, delimiter="\t")),
    "semicolons": ("a.csv", "\ufeffsep=;\r\nResults, May\r\n" + table(TABLE, delimiter=";")),
    "piped": ("-", table(TABLE, quoting=csv.QUOTE_ALL)),
    "title": ("a.csv", table([["Model outputs", "", ""], ["Exported on 1 May, by Ann"], [], *TABLE, ["", "", ""]])),
    "capitals": ("a.CSV", table([["ID", " Prompt", "Output "], *TABLE[1:]])),
    "joined": ("a.csv", table([*TABLE[:2], TABLE[0], *TABLE[2:]])),
    "one column": ("a.csv", table([row[2:] for row in TABLE])),
    "messages": (
        "a.csv",
        table([["id", "messages"], *([n, json.dumps([assistant(text)])] for n, _, text in TABLE[1:])]),
    ),
    "pandas": (
        "a.csv",
        table([["", "messages"], *([n, [["user", p], assistant(text)][::-1]] for n, p, text in TABLE[1:])]),
    ),
    "roles": ("a.csv", table([["role", "content"], ["user", "Hi"], *(["assistant", row[2]] for row in TABLE[1:])])),
}


@pytest.mark.parametrize("layout", TABLES)
def test_each_row_of_a_table_is_a_record(report, layout):
    name, content = TABLES[layout]
    assert report(content, name=name)["totals"] == report(lines(*ROWS, ROWS[0]))["totals"]


def test_a_row_is_named_by_its_first_line(report):
    assert lines_of(report(table([*TABLE, TABLE[2]]), name="a.csv")["loops"]) == [3, 7]


@pytest.mark.parametrize("name", ["a.csv", "-"])
def test_an_unknown_column_must_be_named(scan, name):
    content = table([["id", "Question", "Model Answer"], *TABLE[1:]])
    code, _, err = scan(content, name=name)
    assert (code, "--field; the keys are: id, question, model_answer" in err) == (2, True)
    assert scan(content, "--field", "Model Answer", name=name)[0] == 1


@pytest.mark.parametrize("row", [b"5,Hi,one, two", b"5,Hi", b'5,Hi,"a"b', b"5,Hi,\xff"])
def test_a_bad_row_is_named_and_the_rest_is_scanned(report, row):
    found = report(table(TABLE[:1]).encode() + row + b"\n" + table(TABLE[1:]).encode(), name="a.csv")
    assert (lines_of(found["problems"]), lines_of(found["loops"])) == ([2], [4])


def test_a_quote_that_is_never_closed_is_a_problem(report):
    assert lines_of(report('id,output\n1,"Fine\n2,Fine\n', name="a.csv")["problems"]) == [2]


def test_a_long_cell_is_read_up_to_the_limit(report, monkeypatch):
    content = table([["output"], [LOOP * 30]])
    assert report(content, name="a.csv")["totals"]["chars"] == len(LOOP) * 30
    monkeypatch.setattr(files, "RECORD_LIMIT", 100_000)
    assert "limit of 100,000" in report(content, name="a.csv")["problems"][0]["message"]


def test_prose_with_commas_is_not_a_table(report):
    text = "Sure, here is the answer\nFirst, we plan\n" + LOOP
    assert report(text, name="-")["totals"]["chars"] == len(text)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", lines(*ROWS)), ("a.json", json.dumps(ROWS)), ("a.csv", table(ROWS)), ("a.txt", '{"' + LOOP)],
    ids=range(4),
)
def test_gzip_changes_nothing(report, name, content):
    expected = report(content, name=name)["totals"]
    assert expected["loops"] == 1
    assert report(gzip.compress(content.encode()), name=name + ".1.gz")["totals"] == expected


def test_records_before_the_damage_in_gzip_are_scanned(report):
    found = report(gzip.compress(lines(*ROWS).encode())[:-6], name="-")
    assert lines_of(found["loops"]) == [2]
    assert [problem["message"].split(":")[0] for problem in found["problems"]] == ["damaged gzip data"]


def test_a_gzip_bomb_is_refused_before_it_is_scanned(report, monkeypatch):
    monkeypatch.setattr(files, "EXPANSION_ALLOWANCE", 100_000)
    found = report(gzip.compress(b'"a"\n' * 1_000_000), name="a.jsonl.gz")
    assert "200 times its size" in found["problems"][0]["message"]
    assert found["totals"]["outputs"] == 0


def test_json_as_python_writes_it(report):
    rows = [{"score": float("nan"), "text": '": NaN, \udc00'}, {"score": -float("inf"), "text": LOOP}]
    found = report(json.dumps(rows), name="a.json")
    assert (found_in(found), found["totals"]["chars"]) == ([("text", "text")], len(LOOP) + len(rows[0]["text"]))


@pytest.mark.parametrize("content", ["[" * 100_000, "[" + "9" * 9999 + "]", "[1e99999999999999999999]"], ids=range(3))
def test_json_that_would_exhaust_the_parser_is_refused(report, content):
    assert report(content, name="a.json")["totals"]["problems"] == 1


def test_a_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    contents = {"b/a.csv": table(ROWS), "a.jsonl": lines(*ROWS), "empty.jsonl": "", ".git/x": LOOP, "plot.png": LOOP}
    for name, content in contents.items():
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("logs", name).write_text(content)
    Path("logs/b/up").symlink_to("..")
    assert main(["scan", "--json", "logs"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert [loop["file"] for loop in found["loops"]] == ["logs/a.jsonl", "logs/b/a.csv"]
    assert found["left_out"] == ["logs/.git", "logs/plot.png"]
    Path("logs/runs.parquet").write_bytes(b"PAR1\xff\x00")
    Path("none").mkdir()
    assert main(["scan", "logs", "none"]) == 2
    assert [line.split(": ")[0] for line in capsys.readouterr().err.splitlines()] == ["logs/runs.parquet", "none"]


@pytest.mark.parametrize(
    ("frame", "path"),
    [
        ({"prompt": {"0": LOOP, "7": "Hi"}, "output": {"0": LOOP, "7": LOOP}}, "7.output"),
        ({"0": {"prompt": LOOP, "output": LOOP}, "7": {"prompt": "Hi", "output": LOOP}}, "7.output"),
        ({"columns": ["prompt", "output"], "index": [0, 7], "data": [[LOOP, LOOP], ["Hi", LOOP]]}, "data.1.output"),
    ],
    ids=["columns", "index", "split"],
)
@pytest.mark.parametrize("options", [(), ("--field", "output", "--format", "json")])
def test_a_table_as_pandas_writes_it_in_json(report, frame, path, options):
    found = report(json.dumps(frame), *options, name="a.json")
    assert (found_in(found), found["totals"]["outputs"]) == ([(path, "text")], 2)


def test_dotted_columns_are_the_fields_of_an_object(report):
    names = ["type", "traceId", "output", "output.text", "modelParameters.max_tokens", "usage.output"]
    rows = [["GENERATION", "a", "", LOOP, 900, 900.0], ["GENERATION", "b", LOOP, "", "", 0.0]]
    found = report(table([names, *rows]), "--explain", name="a.csv")
    assert found_in(found) == [("output.text", "text"), ("output", "text")]
    assert [loop["finish_reason"] for loop in found["loops"]] == ["length", None]
    assert report(table([["output", "output.raw"], [FINE, LOOP]]), name="a.csv")["totals"]["problems"] == 1


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"response.choices": chat(assistant(LOOP))["choices"]}, ("response.choices.0", "text")),
        ({"type": "ai", "data.content": "", "data.tool_calls": [CALL]}, ("", "tool_args")),
    ],
)
def test_lists_in_dotted_columns(report, row, found):
    assert found_in(report(table([row]), name="a.csv")) == [found]


def test_a_space_after_each_comma_is_no_part_of_the_cell(report):
    found = report(f'trace_id, run_type, outputs\nt, tool, "{LOOP}"\nt, llm, {FINE}\n', name="a.csv")
    assert (found_in(found), found["totals"]["chars"]) == ([], len(FINE))

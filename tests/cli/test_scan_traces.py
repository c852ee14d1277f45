"""How `antiloop scan` reads LangSmith's runs and Langfuse's traces."""

import json

import pytest
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.load import dumpd
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler

from tests.cli.test_scan import CALL, FINE, GREP, LOOP, agent_run, assistant, chat, found_in, lines, lines_of, table
from tests.cli.test_scan import prompts as prompts
from tests.cli.test_scan import report as report
from tests.cli.test_scan import scan as scan
from tests.support.protocols import tokens


def traced(answer):
    """The runs that LangChain's own tracer makes of a chain, the root first."""
    chain = (
        ChatPromptTemplate([("human", "{topic}")]) | GenericFakeChatModel(messages=iter([answer])) | StrOutputParser()
    )
    collector = RunCollectorCallbackHandler()
    chain.invoke({"topic": "Plan the day."}, {"callbacks": [collector]})
    (root,) = collector.traced_runs
    keys = ("id", "trace_id", "parent_run_id", "name", "run_type", "inputs", "outputs", "error")
    runs = [{key: getattr(run, key) for key in keys} for run in (root, *root.child_runs)]
    return json.loads(json.dumps(runs, default=lambda value: getattr(value, "model_dump", value.__str__)()))


@pytest.mark.parametrize(
    ("export", "path"),
    [
        (lambda runs: runs, "outputs.generations.0.0.message"),
        (lambda runs: runs[::-1], "outputs.generations.0.0.message"),
        (lambda runs: runs[:1], "outputs.output"),
        (lambda runs: [{**runs[0], "child_runs": runs[1:]}], "child_runs.1.outputs.generations.0.0.message"),
        (lambda runs: [{"runs": runs}], "runs.2.outputs.generations.0.0.message"),
    ],
)
def test_a_langsmith_trace_counts_each_answer_once(report, export, path):
    found = report(lines(*export(traced(LOOP)), *export(traced(FINE)), *export(traced(LOOP))))
    assert found_in(found) == [(path, "text")] * 2
    assert found["totals"]["outputs"] == 3


def run(kind, outputs, inputs=None, **more):
    return {"trace_id": "t", "run_type": kind, "name": "grep", "inputs": inputs or {}, "outputs": outputs, **more}


def test_what_tools_and_retrievers_return_is_not_the_models(report):
    others = [run("tool", {"output": LOOP}), run("retriever", {"documents": [{"page_content": LOOP}]})]
    failed, chain = run("llm", None, error="Timeout"), run("chain", {"context": LOOP, "summary": FINE})
    found = report(lines(*others, failed, chain, run("llm", chat(assistant(FINE)))))
    assert (found_in(found), found["totals"]["outputs"]) == ([], 1)


def test_a_chain_that_loops_is_reported_unless_its_model_call_was(report):
    chain = run("chain", {"summary": "Summary: " + LOOP})
    assert found_in(report(lines(chain, run("llm", assistant(FINE))))) == [("outputs.summary", "text")]
    assert found_in(report(lines(chain, run("llm", assistant(LOOP))))) == [("outputs", "text")]


def test_a_span_beside_a_model_call_may_be_a_search(report):
    span, call = observation("SPAN", LOOP), observation("GENERATION", FINE)
    assert found_in(report(lines(span, call))) == []
    assert len(found_in(report(lines(span, call, TRACE)))) == len(found_in(report(lines(span, TRACE)))) == 1


def test_messages_of_a_chain_that_differ_only_in_their_calls(report):
    messages = [assistant(FINE), assistant(FINE, tool_calls=[CALL])]
    assert found_in(report(lines(run("chain", {"messages": messages})))) == [("outputs.messages.1", "tool_args")]


@pytest.mark.parametrize("key", ["answer", "draft"])
def test_a_chain_names_its_results_as_it_likes(report, key):
    chain = run("chain", {"messages": [assistant(FINE)], "status": "done", key: LOOP})
    assert found_in(report(lines(chain))) == [(f"outputs.{key}", "text")]
    assert found_in(report(lines(chain, run("llm", assistant(LOOP))))) == [("outputs", "text")]


def test_structured_output_is_not_passed_over(scan):
    assert scan(lines(observation("GENERATION", {"title": FINE, "steps": [LOOP]})))[0] == 1
    assert scan(lines(observation("GENERATION", {"text": FINE, "steps": [LOOP]})))[0] == 2


def test_a_model_call_without_its_output_is_a_problem(report):
    found = report(lines(run("llm", assistant(FINE)), run("llm", {}, completion_tokens=900)))
    assert lines_of(found["problems"]) == [2]


@pytest.mark.parametrize("order", [1, -1])
def test_the_steps_of_a_trace_are_one_loop(report, order):
    history = [dumpd(message) for message in agent_run(9)]
    calls = [
        run("llm", {"generations": [[{"message": history[at]}]]}, {"messages": [history[:at]]})
        for at in range(1, 19, 2)
    ]
    tools = [run("tool", {"output": "no matches"}, GREP, start_time=f"2025-01-01T00:00:0{at}") for at in range(9)]
    root = run("chain", {"messages": [message.model_dump() for message in agent_run(9)]})
    for runs in ([root, *calls, *tools], calls, [root], tools):
        assert [channel for _, channel in found_in(report(lines(*runs[::order])))] == ["steps"]


def observation(kind, output, **more):
    return {"id": kind, "traceId": "t", "type": kind, "input": [["user", "Plan the day."]], "output": output, **more}


TRACE = {"id": "t", "htmlPath": "/traces/t", "input": "Plan the day.", "output": LOOP}
OBSERVATIONS = [observation("SPAN", LOOP), observation("GENERATION", assistant(LOOP)), observation("TOOL", LOOP * 2)]


def encoded(rows):
    return [{**row, "input": json.dumps(row["input"]), "output": json.dumps(row["output"])} for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps({"data": OBSERVATIONS, "meta": {"page": 1}}, indent=2)),
        ("a.json", json.dumps({**TRACE, "observations": OBSERVATIONS})),
        ("a.json", json.dumps({"trace": TRACE, "observations": encoded(OBSERVATIONS)})),
        ("a.jsonl", lines(TRACE, {"name": "score", "dataType": "NUMERIC", "value": 1})),
        ("a.jsonl", lines(*encoded(encoded(OBSERVATIONS)))),
        ("a.csv", table(encoded(OBSERVATIONS))),
    ],
    ids=range(6),
)
def test_langfuse_exports(report, prompts, name, content):
    found = report(content, name=name)
    assert len(found_in(found)) == 1
    assert (found["totals"]["outputs"], found["totals"]["chars"]) == (1, len(LOOP))
    assert {prompt.strip() for prompt in prompts} == {"Plan the day."}


def test_a_langfuse_generation_that_used_all_its_tokens_was_capped(report):
    rows = [
        observation("GENERATION", LOOP, id=n, modelParameters={"max_tokens": 900}, usage={"output": n})
        for n in (900, 899)
    ]
    assert [loop["finish_reason"] for loop in report(lines(*rows), "--explain")["loops"]] == ["length", None]


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [
        ("llm", tokens(LOOP)),
        ("llm", [LOOP[at : at + 100] for at in range(0, len(LOOP), 100)]),
        ("chain", ["", *tokens(LOOP), None]),
        ("chain", list("もう一度確認します。" * 200)),
        (None, tokens(LOOP)),
        (None, [word + " " for word in LOOP.split()]),
    ],
    ids=range(6),
)
def test_what_a_traced_generator_yielded_is_one_answer(report, kind, pieces):
    found = report(lines(run(kind, {"output": pieces}) if kind else {"outputs": {"output": pieces}}))
    assert found_in(found) == [("outputs.output", "text")]
    assert (found["totals"]["outputs"], found["totals"]["chars"]) == (1, len("".join(filter(None, pieces))))


@pytest.mark.parametrize("record", [{"output": [" Paris"] * 300}, run("chain", {"output": ["positive"] * 300})])
def test_samples_and_labels_are_not_joined(scan, record):
    assert scan(lines(record))[0] == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_call_that_two_tracers_recorded_counts_once(report, order):
    def counts(*rows):
        totals = report(lines(*rows[::order]))["totals"]
        return totals["outputs"], totals["loops"]

    outer = observation("GENERATION", assistant(LOOP), id="a", parentObservationId="root")
    assert counts(outer, {**outer, "id": "b", "parentObservationId": "a"}) == (1, 1)
    assert counts(outer, {**outer, "id": "b"}) == (2, 2)
    inner = run("llm", assistant(FINE, finish_reason="repetition"), id="b", parent_run_id="a")
    assert counts(run("llm", {"output": FINE}, id="a"), inner) == (1, 1)


def test_a_run_that_is_listed_twice_counts_once(report):
    call = run("llm", chat(assistant(LOOP), assistant(LOOP)), id="a")
    tools = [run("tool", {"output": "no matches"}, GREP, id=name) for name in "bc"]
    found = report(lines(*[call, *tools] * 5))
    assert (lines_of(found["loops"]), found["totals"]["outputs"]) == ([1, 1], 2)


def test_model_calls_that_name_no_trace_share_their_steps(report):
    history = [dumpd(message) for message in agent_run(9)]
    calls = [run("llm", history[at], {"messages": history[:at]}, trace_id=None) for at in range(1, 19, 2)]
    assert [channel for _, channel in found_in(report(lines(*calls)))] == ["steps"]

"""How `antiloop scan` finds answers, prompts, finish reasons and steps in a record."""

import json
from uuid import uuid4

import pytest
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_openai_messages,
    message_to_dict,
)

from tests.cli.test_scan import (
    ARGUMENTS,
    CALL,
    FINE,
    GREP,
    INTRO,
    LOOP,
    REASONING,
    TEXT,
    TOOL,
    agent_run,
    assistant,
    chat,
    found_in,
    lines,
    lines_of,
    table,
)
from tests.cli.test_scan import prompts as prompts
from tests.cli.test_scan import report as report
from tests.cli.test_scan import scan as scan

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


# No output is passed over


@pytest.mark.parametrize(
    ("record", "path"),
    [
        ({"response": None, "output": LOOP}, "output"),
        ({"response": 200, "output": LOOP}, "output"),
        ({"response": FINE, "completion": LOOP}, "completion"),
        ({"output": "", "text": LOOP}, "text"),
        ({"output": FINE, "reasoning": LOOP}, "reasoning"),
        ({"output": FINE, "history": [assistant(LOOP)]}, "history.0"),
        ({"output": FINE, "state": {"agent": {"messages": [["ai", LOOP]]}}}, "state.agent.messages.0"),
        ({"messages": [assistant(LOOP)], **chat(assistant(FINE))}, "messages.0"),
        ({"messages": [assistant(LOOP)], "output": LOOP}, "messages.0"),
        ({"body": json.dumps(chat(assistant(LOOP)))}, "body.choices.0"),
        ({"role": "user", "content": "Hi", "response": LOOP}, "response"),
        ({"type": "assistant", "message": assistant(LOOP)}, ""),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": LOOP}]}, "conversations.1"),
        ({"contents": [{"role": "model", "parts": [{"text": LOOP}]}]}, "contents.0"),
        ({"candidates": [{"content": {"parts": [{"text": LOOP}]}, "finishReason": "STOP"}]}, "candidates.0"),
        ({"output": {"message": assistant([{"text": LOOP}])}, "stopReason": "end_turn"}, "output.message"),
        ({"role": "assistant", "parts": [{"type": "text", "content": LOOP}]}, ""),
        ({"output": json.dumps({"steps": LOOP})}, "output"),
        ({"done": True, "response": chat(assistant(LOOP))}, "response.choices.0"),
        ({"type": "llm_call", "input": "Hi", "output": LOOP}, "output"),
        ({"type": "event", "trace_id": "t", "messages": [assistant(LOOP)]}, "messages.0"),
        ({"question": "Which?", "choices": ["a", "b"], "output": LOOP}, "output"),
        ({**chat(assistant(FINE)), "output": LOOP}, "output"),
        ({**chat(assistant(LOOP)), "output": LOOP}, "choices.0"),
        (assistant([{"type": "text", "text": {"value": LOOP}}]), ""),
    ],
    ids=lambda value: json.dumps(value)[:50],
)
def test_a_loop_is_found_once_wherever_the_record_has_it(report, record, path):
    assert [place for place, _ in found_in(report(lines({"output": FINE}, record)))] == [path]


@pytest.mark.parametrize(
    "record",
    [
        {"output": FINE, "raw_answer": LOOP},
        {"output": None, "result": {"text": LOOP}},
        {"messages": [{"role": "user", "content": "Hi"}], "reply": LOOP},
        {"messages": [assistant(FINE), {"role": "critic", "content": LOOP}]},
        assistant([{"type": "text", "text": FINE}, {"type": "poem", "verses": LOOP}]),
        {"output": {"lc": 1, "type": "not_implemented", "id": ["LLMResult"], "repr": "LLMResult()"}},
        {"messages": [{"role": "user", "content": "Hi"}]},
    ],
    ids=lambda value: json.dumps(value)[:50],
)
def test_what_may_be_a_skipped_output_is_a_problem(scan, record):
    code, out, err = scan(lines({"output": FINE}, record))
    assert code == 2
    assert "No loops" not in out
    assert err.startswith("log.jsonl:2: ")


def test_input_is_never_scanned(report):
    inputs = dict.fromkeys(("prompt", "input", "question", "context", "expected_output", "text"), LOOP)
    found = report(lines({**inputs, "output": FINE}, {"input": [assistant(LOOP)], "output": FINE, "answer": "42"}))
    assert (found_in(found), found["totals"]["outputs"]) == ([], 2)


def test_nesting_does_not_multiply_the_work(scan):
    assert scan('{"result": ' * 60 + "1" + "}" * 60)[0] == 2


# The prompt and the finish reason


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"prompt": "Asked.", "completion": FINE}, ()),
        ({"request": {"messages": [assistant("Said."), ["user", "Asked."]]}, "response": chat(assistant(FINE))}, ()),
        ({"messages": [{"role": "user", "content": "Asked."}, assistant(FINE), ["user", "Later."]]}, ()),
        ({"input": [dumpd(AIMessage("Said.")), dumpd(HumanMessage("Asked."))], "output": FINE}, ()),
        ({"question": "Asked.", "result": {"answer": FINE}}, ("--field", "result.answer")),
    ],
)
def test_the_prompt_is_what_the_model_was_given(scan, prompts, record, options):
    assert scan(lines(record), *options)[0] == 0
    assert [prompt.strip() for prompt in prompts] == ["Asked."]


def test_repetition_that_the_prompt_holds_passes(report):
    found = report(lines({"prompt": "Copy this:\n" + LOOP, "output": LOOP}, {"prompt": "Hi", "output": LOOP}))
    assert lines_of(found["loops"]) == [2]


def test_sessions_that_share_a_file_keep_their_own_prompts(scan, prompts):
    questions = [{"session_id": name, "role": "user", "content": name} for name in "ab"]
    scan(lines(*questions, assistant(FINE, session_id="a"), assistant(FINE, session_id="b")))
    assert prompts == ["a", "b"]


@pytest.mark.parametrize(
    "make",
    [
        lambda reason: {"output": FINE, "finish_reason": reason},
        lambda reason: {"choices": [{"message": assistant(FINE), "finish_reason": reason}]},
        lambda reason: {"type": "message", **assistant([{"type": "text", "text": FINE}]), "stop_reason": reason},
        lambda reason: {"response": FINE, "done": True, "done_reason": reason},
        lambda reason: {"output": [assistant(FINE)], "incomplete_details": {"reason": reason}},
        lambda reason: {"messages": [assistant("Hello."), assistant(FINE)], "finish_reason": reason},
        lambda reason: dumpd(AIMessage(FINE, response_metadata={"finish_reason": reason})),
        lambda reason: assistant(
            FINE, response_metadata={"finish_reason": "incomplete", "incomplete_details": {"reason": reason}}
        ),
        lambda reason: {"generations": [[{"text": FINE, "generation_info": {"finish_reason": reason}}]]},
    ],
)
def test_the_finish_reason_reaches_the_guard(report, make):
    found = report(lines(make("stop"), make(None), make("repetition")), "--explain")
    assert [(loop["line"], loop["kind"], loop["finish_reason"]) for loop in found["loops"]] == [
        (3, "server_cut", "repetition")
    ]


# LangChain's messages, and tool calls

FORMS = {
    "model_dump": lambda message: message.model_dump(),
    "messages_to_dict": message_to_dict,
    "dumpd": dumpd,
    "openai": convert_to_openai_messages,
}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@forms
@pytest.mark.parametrize("layout", [json.dumps, lambda rows: lines(*rows), lambda rows: lines({"messages": rows})])
def test_langchain_messages(report, form, layout):
    answer = AIMessage(LOOP, tool_calls=[{"name": "sh", "args": {"command": LOOP}, "id": "1"}])
    history = [SystemMessage("Be brief."), HumanMessage("Hi"), answer, ToolMessage(LOOP, tool_call_id="1")]
    found = report(layout([form(message) for message in [*history, AIMessage(FINE)]]))
    assert sorted(channel for _, channel in found_in(found)) == ["text", "tool_args"]
    assert found["totals"]["outputs"] == 3


@pytest.mark.parametrize("form", list(FORMS.values())[:3])
@pytest.mark.parametrize(
    ("message", "channel"),
    [
        (AIMessage(FINE, additional_kwargs={"reasoning_content": LOOP}), "reasoning"),
        (AIMessage([BLOCKS[0]]), "reasoning"),
        (AIMessage([BLOCKS[2]], tool_calls=[{"name": "sh", "args": {"command": LOOP}, "id": "t"}]), "tool_args"),
        (AIMessage("", invalid_tool_calls=[{"name": "sh", "args": ARGUMENTS[:-2], "id": "t"}]), "tool_args"),
        (AIMessage("", additional_kwargs={"function_call": CALL["function"]}), "tool_args"),
        (AIMessageChunk(INTRO) + AIMessageChunk(LOOP), "text"),
    ],
)
def test_every_part_of_a_langchain_message(report, form, message, channel):
    assert found_in(report(lines(form(message)))) == [("", channel)]


def test_single_langchain_chunks_are_refused(scan):
    code, _, err = scan(lines(*[AIMessageChunk("again ").model_dump()] * 3))
    assert (code, "single chunk" in err) == (2, True)


@forms
@pytest.mark.parametrize("layout", [lambda rows: lines(*rows), lambda rows: lines({"messages": rows})])
def test_tool_calls_that_go_in_circles(report, form, layout):
    def loops(*messages):
        found = report(layout([form(message) for message in messages]))["loops"]
        return [(loop["channel"], loop["tool"], loop["kind"]) for loop in found]

    assert loops(*agent_run(9)) == [("steps", "grep", "repeated_call")]
    assert loops(*agent_run(9, result="rates_{}.py")) == []
    assert loops(*agent_run(9, question="Run the grep 20 times.")) == []
    assert loops(*agent_run(2), *agent_run(2), *agent_run(2)) == []


STEPS = {
    "anthropic": lambda id: [
        assistant([{"type": "tool_use", "id": id, "name": "grep", "input": GREP}]),
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": "no matches"}]},
    ],
    "responses": lambda id: [
        {"type": "function_call", "id": "fc" + id, "call_id": id, "name": "grep", "arguments": json.dumps(GREP)},
        {"type": "function_call_output", "call_id": id, "output": "no matches"},
    ],
    "gemini": lambda _: [
        {"role": "model", "parts": [{"functionCall": {"name": "grep", "args": GREP}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "grep", "response": {"result": "no matches"}}}]},
    ],
    "ollama": lambda _: [
        assistant("", tool_calls=[{"function": {"name": "grep", "arguments": GREP}}]),
        {"role": "tool", "content": "no matches"},
    ],
    "langfuse": lambda id: [
        assistant("", tool_calls=[{"name": "grep", "args": GREP, "id": id, "type": "tool_call"}]),
        {"role": "tool", "content": "no matches", "tool_call_id": id},
    ],
}


@pytest.mark.parametrize("api", STEPS)
def test_steps_in_each_api(report, api):
    history = [message for index in range(9) for message in STEPS[api](str(index))]
    (loop,) = report(lines({"messages": history}))["loops"]
    assert (loop["channel"], loop["tool"], "load_rates" in loop["sample"]) == ("steps", "grep", True)
    requests = [{"request": {"messages": history[:end]}, "response": FINE} for end in range(0, 20, 2)]
    assert lines_of(report(lines(*requests))["loops"]) == [loop["detected_at"] + 1]


def test_the_steps_of_an_agent_executor(report):
    steps = [[{"tool": "grep", "tool_input": GREP}, "no matches"]] * 9
    assert [channel for _, channel in found_in(report(lines({"output": FINE, "intermediate_steps": steps})))] == [
        "steps"
    ]


def test_duplicate_calls_are_one_loop(scan, report):
    calls = [{"name": "grep", "args": GREP, "id": str(index)} for index in range(30)]
    messages = [AIMessage("", tool_calls=calls), *(ToolMessage("no matches", tool_call_id=c["id"]) for c in calls)]
    log = lines({"messages": [message.model_dump() for message in messages]})
    (loop,) = report(log)["loops"]
    assert loop["kind"] == "duplicate_calls"
    assert loop["saved_chars"] == (30 - loop["detected_at"]) * len(json.dumps(GREP))
    assert f"starts at call 0, cut at {loop['detected_at']} of 30" in scan(log)[1]


def test_snapshots_of_a_conversation_count_each_answer_once(report):
    messages = [*agent_run(9), AIMessage(LOOP), HumanMessage("Again."), AIMessage(LOOP)]
    history = [{**message.model_dump(), "id": f"lc_run--{at:032}"} for at, message in enumerate(messages)]
    found = report(lines(*({"messages": history[:end]} for end in range(2, len(history) + 1))))
    assert [channel for _, channel in found_in(found)] == ["steps", "text", "text"]
    assert found["totals"]["outputs"] == 11
    assert len(report(lines(*[{"messages": [assistant(LOOP, id="1")]}] * 2))["loops"]) == 2


REPRS = {
    "objects": lambda messages: table([{"messages": messages}]),
    "objects in a run": lambda messages: table(
        [{"run_type": "chain", "outputs": {"id": uuid4(), "messages": messages}}]
    ),
    "model_dump": lambda messages: table([dict.fromkeys(COLUMNS) | message.model_dump() for message in messages]),
    "messages_to_dict": lambda messages: table([message_to_dict(message) for message in messages]),
    "default=repr": lambda messages: json.dumps({"messages": messages}, default=repr),
}
COLUMNS = [*AIMessage("").model_dump(), *ToolMessage("", tool_call_id="1").model_dump()]


@pytest.mark.parametrize("form", REPRS)
def test_messages_saved_as_their_repr(report, form):
    messages = [HumanMessage(FINE), *agent_run(9), AIMessage([BLOCKS[0]]), HumanMessage(LOOP)]
    found = report(REPRS[form](messages), name="a.csv")
    assert sorted(channel for _, channel in found_in(found)) == ["reasoning", "steps"]
    assert found["totals"]["outputs"] == 10


def test_messages_saved_as_their_str_are_refused(report):
    found = report(json.dumps({"messages": [HumanMessage(LOOP), *agent_run(1)[1:]]}, default=str))
    assert (found["loops"], found["totals"]["outputs"]) == ([], 0)
    assert ["model_dump" in problem["message"] for problem in found["problems"]] == [True] * 3

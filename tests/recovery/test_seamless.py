"""One answer that flows on after a loop, through LangChain."""

import asyncio
from dataclasses import replace

import langgraph.types
import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.graph import START, MessagesState, StateGraph

from antiloop import Ladder, RepetitionError, Step
from antiloop._drivers import replies
from antiloop.langchain import RepetitionMiddleware, with_loop_retry
from antiloop.testing import ReplayChatModel
from tests.support.cuts import CHAT, events_v3
from tests.support.protocols import USAGE_OUT, Reply
from tests.support.samples import (
    ARGS_LOOP,
    GOOD,
    HEALTHY,
    LATE_LOOP,
    LOOP,
    MODELS,
    PROSE,
    REST,
    THINKING_LOOP,
    UNIT,
    assert_one_answer,
    drain,
    going_on,
    loops_once,
    quoted_in,
    temperature_of,
    turns_of,
)

ON_LLAMA = replace(LATE_LOOP, server="llama.cpp")


PRESSING = Ladder(steps=[Step(temperature=0.8, instruction="Go on."), Step(temperature=1)])


def loops_twice(server):
    def choose(body):
        if len(server.requests) == 1:
            return going_on(body, LATE_LOOP.text[len(turns_of(body)[1][1]) :])
        return going_on(body) if server.requests else LATE_LOOP

    server.choose = choose


def lookup(query: str) -> str:
    """Look something up."""
    return "found"


def agent(model, service):
    return create_agent(model, middleware=[RepetitionMiddleware(service=service)])


def one_message(chunks):
    names = {chunk.id for chunk in chunks}
    # Older releases of LangChain give only the first chunk the server's id, and the others their run's.
    assert len(names) == len({name.startswith("lc_run") for name in names})
    return sum(chunks[1:], chunks[0])


async def from_events(runnable, given):
    events = await drain(runnable.astream_events(given))
    return one_message([event["data"]["chunk"] for event in events if event["event"] == "on_chat_model_stream"])


async def from_messages(graph):
    return one_message([chunk for chunk, _ in await drain(graph.astream(CHAT, stream_mode="messages"))])


async def from_astream(model):
    return one_message(await drain(model.astream("x")))


async def last_message(graph):
    return (await graph.ainvoke(CHAT))["messages"][-1]


WAYS = {
    "ainvoke": lambda m, s: with_loop_retry(m, service=s).ainvoke("x"),
    "invoke": lambda m, s: asyncio.to_thread(with_loop_retry(m, service=s).invoke, "x"),
    "astream": lambda m, s: from_astream(with_loop_retry(m, service=s)),
    "stream": lambda m, s: asyncio.to_thread(lambda: one_message(list(with_loop_retry(m, service=s).stream("x")))),
    "events": lambda m, s: from_events(with_loop_retry(m, service=s), "x"),
    "agent": lambda m, s: last_message(agent(m, s)),
    "agent messages": lambda m, s: from_messages(agent(m, s)),
    "agent events": lambda m, s: from_events(agent(m, s), CHAT),
}


@pytest.mark.parametrize("way", WAYS)
async def test_the_answer_goes_on(way, any_model, server, service, events):
    loops_once(server)
    message = await WAYS[way](any_model, service)
    assert_one_answer(message.text)
    assert await server.requests[0].cut()
    (event,) = events
    assert (event.action, event.message_id, event.usage.estimated) == ("retried", None, True)
    assert message.text.startswith(LATE_LOOP.text[: event.kept])
    assert turns_of(server.bodies[1])[1] == ("assistant", LATE_LOOP.text[: event.kept].rstrip())
    note = {"recovered": True, "attempts": 2, "kept": event.kept, "cut_usage": event.usage.model_dump()}
    assert message.response_metadata["antiloop"] == note
    if message.usage_metadata:  # A compatible server reports none on a stream unless it is asked.
        assert message.usage_metadata["output_tokens"] - event.usage.output_tokens in (0, USAGE_OUT)
    assert (service.stats().retries, service.stats().recovered) == (1, 1)


async def test_version_3_events(chat, server):
    loops_once(server)
    events = await events_v3(with_loop_retry(chat), "x")
    assert_one_answer("".join(event["delta"]["text"] for event in events if event["event"] == "content-block-delta"))


async def test_tokens_flow_before_the_answer_is_complete(model, server):
    server.script(replace(HEALTHY, stall_after=8))
    stream = (with_loop_retry(model) | StrOutputParser()).astream("x")
    assert await anext(text async for text in stream if text) == "High"
    await stream.aclose()


@pytest.mark.parametrize(
    ("provider", "settings", "header", "resume", "is_prefix"),
    [
        ("chat", {}, "llama.cpp", "auto", True),
        ("chat", {}, "llama.cpp", "instruction", False),
        ("chat", {}, "uvicorn", "auto", False),
        ("chat", {}, None, "prefix", True),
        ("responses", {}, None, "auto", False),
        ("ollama", {}, None, "auto", True),
        ("anthropic", {}, None, "auto", True),
        ("anthropic", {"model": "claude-sonnet-4-6"}, None, "auto", False),
    ],
)
async def test_a_prefix_is_used_only_where_it_is_known_to_work(provider, settings, header, resume, is_prefix, server):
    loops_once(server, replace(LATE_LOOP, server=header))
    model = with_loop_retry(MODELS[provider](server.url, **settings), ladder=Ladder(resume=resume))
    assert_one_answer((await from_astream(model)).text)
    assert (turns_of(server.bodies[1])[-1][0] == "assistant") == is_prefix
    assert bool(server.bodies[1].get("continue_final_message")) == (is_prefix and provider == "chat")


@pytest.mark.parametrize(
    "reply",
    [
        lambda kept, asked: f"Sure, here is the rest:\n\n{asked}{REST}",
        lambda kept, asked: f"{'  '.join(asked.split())}{REST}",
        lambda kept, asked: f"{kept}{REST}",
        lambda kept, asked: f'"{asked.upper()}"{REST}',
        lambda kept, asked: f"{' '.join(asked.split()[-4:])}{REST}",
    ],
    ids=["preamble", "other spacing", "all of it again", "quoted", "fewer words"],
)
async def test_a_join_is_found_in_a_wordy_reply(reply, chat, server):
    def choose(body):
        turns = turns_of(body)
        return Reply(reply(turns[1][1], quoted_in(turns[2][1]))) if server.requests else LATE_LOOP

    server.choose = choose
    assert_one_answer((await from_astream(with_loop_retry(chat))).text)


async def test_a_reply_of_only_the_last_words_is_no_answer(chat, server):
    loops_once(server, rest="")
    with pytest.raises(RepetitionError):
        await from_astream(with_loop_retry(chat))


async def test_an_answer_that_nobody_has_seen_goes_back_before_a_loop_that_persists(any_model, server):
    loops_twice(server)
    text = (await with_loop_retry(any_model, ladder=PRESSING).ainvoke("x")).text
    kept = [turns_of(body)[1][1] for body in server.bodies[1:]]
    assert len(PROSE) - 2 <= len(kept[1]) < len(kept[0])
    assert text.split() == (kept[1] + REST).split()


async def test_the_model_is_not_shown_the_extra_copies_that_the_reader_has_seen(chat, server):
    loops_twice(server)
    text = (await from_astream(with_loop_retry(chat, ladder=PRESSING))).text
    assert_one_answer(text)
    given = turns_of(server.bodies[2])[1][1]
    assert len(PROSE) < len(given) < len(PROSE) + 2 * len(UNIT)
    assert text.removesuffix(REST).endswith(given[-len(UNIT) :])


async def test_a_server_that_echoes_the_prefix(chat, server):
    server.choose = lambda body: Reply(turns_of(body)[-1][1] + REST) if server.requests else ON_LLAMA
    assert_one_answer((await from_astream(with_loop_retry(chat))).text)


@pytest.mark.parametrize("first", [LATE_LOOP, ON_LLAMA], ids=["instruction", "prefix"])
async def test_without_a_sound_join_a_stream_raises_and_a_whole_answer_restarts(first, chat, server, service):
    anew = Reply(PROSE[:70] + GOOD)
    server.script(first, anew)
    shown = []
    with pytest.raises(RepetitionError) as cut:
        async for chunk in with_loop_retry(chat, service=service).astream("x"):
            shown.append(chunk.text)
    assert LATE_LOOP.text.startswith("".join(shown))
    assert (cut.value.event.will_retry, service.stats().exhausted) == (False, 1)
    server.script(first, anew)
    assert (await with_loop_retry(chat).ainvoke("x")).text == anew.text
    assert turns_of(server.bodies[-1]) == [("user", "x")]


async def test_a_second_loop_is_resumed_too(any_model, server, service, events):
    more = " The pilot comes aboard at the outer buoy, and takes her in over the bar."
    rests = iter([more + " Is the wind westerly?" * 300, REST])
    server.choose = lambda body: going_on(body, next(rests)) if server.requests else LATE_LOOP
    text = (await from_astream(with_loop_retry(any_model, service=service))).text
    assert text.startswith(PROSE) and text.endswith(REST) and more in text
    assert text.count("westerly") <= 3
    assert [event.attempt for event in events] == [1, 2]


@pytest.mark.parametrize("preamble", ["", "Let me look that up."])
async def test_looping_arguments_restart_and_are_never_shown(preamble, any_model, server):
    server.script(replace(ARGS_LOOP, text=preamble), Reply("I shall check.", args='{"query": "tides"}'))
    message = await from_astream(with_loop_retry(any_model).bind_tools([lookup]))
    assert [call["args"] for call in message.tool_calls] == [{"query": "tides"}]
    assert message.text == (preamble or "I shall check.")
    assert turns_of(server.bodies[1]) == [("user", "x")]


async def test_schema_output_restarts(chat, server):
    server.script(ON_LLAMA, Reply('{"a": 1}'))
    model = with_loop_retry(chat.bind(extra_body={"response_format": {"type": "json_object"}}))
    assert (await from_astream(model)).text == '{"a": 1}'
    assert turns_of(server.bodies[1]) == [("user", "x")]


async def test_a_long_hold_does_not_trip_the_callers_timeout(provider, server, monkeypatch):
    if "stream_chunk_timeout" not in type(MODELS[provider](server.url)).model_fields:
        pytest.skip("this model has no such timeout")
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 0.01)
    model = MODELS[provider](server.url, stream_chunk_timeout=1)
    server.script(Reply(args=f'{{"query": "{PROSE[:-1]}"}}', delay=0.015))
    message = await from_astream(with_loop_retry(model).bind_tools([lookup]))
    assert message.tool_calls[0]["args"] == {"query": PROSE[:-1]}


@pytest.mark.parametrize("provider", ["anthropic", "responses"])
async def test_a_long_hold_does_not_trip_a_graphs_idle_timeout(model, server):
    timeouts = getattr(langgraph.types, "TimeoutPolicy", None) or pytest.skip("this LangGraph has no such timeout")
    guarded = with_loop_retry(model).bind_tools([lookup])
    await guarded.ainvoke("x")  # The first call loads the SDK, which may take longer than the timeout.
    server.script(Reply(args=f'{{"query": "{PROSE[:-1]}"}}', delay=0.015))

    async def node(state):
        return {"messages": await guarded.ainvoke(state["messages"])}

    graph = StateGraph(MessagesState).add_node(node, timeout=timeouts(idle_timeout=0.9)).add_edge(START, "node")
    *_, (_, state) = await drain(graph.compile().astream(CHAT, stream_mode=["messages", "values"]))
    assert state["messages"][-1].tool_calls[0]["args"] == {"query": PROSE[:-1]}


async def test_the_cut_attempt_is_counted_when_the_sdk_repeats_the_request(server):
    server.script(LATE_LOOP, Reply(status=500), HEALTHY)
    answer = await with_loop_retry(MODELS["chat"](server.url, max_retries=1)).ainvoke("x")
    cut_tokens = answer.response_metadata["antiloop"]["cut_usage"]["output_tokens"]
    assert (answer.text, answer.usage_metadata["output_tokens"]) == (GOOD, USAGE_OUT + cut_tokens)


async def test_after_a_loop_in_reasoning_llama_cpp_is_made_to_answer(chat, server):
    server.script(Reply(reasoning=LATE_LOOP.text, server="llama.cpp"), HEALTHY)
    assert (await from_astream(with_loop_retry(chat))).text == GOOD
    last = server.bodies[1]["messages"][-1]
    assert (last["content"], server.bodies[1]["continue_final_message"]) == ("", "content")
    assert last["reasoning_content"].startswith(PROSE) and last["reasoning_content"].count("tide table") <= 3


@pytest.mark.parametrize("provider", ["anthropic", "responses"])
async def test_reasoning_that_was_cut_is_not_sent_back_to_the_server(provider, model, server):
    server.script(THINKING_LOOP, Reply(GOOD, reasoning="Tides first."))
    guarded = with_loop_retry(model.bind_tools([lookup]))
    answer = await from_astream(guarded)
    assert answer.text == GOOD
    await guarded.ainvoke([HumanMessage("x"), answer, HumanMessage("And then?")])
    assert "tide table" not in str(server.bodies[-1]) and "antiloop-cut" not in str(server.bodies[-1])


async def test_the_callers_prefill_and_token_budget_are_kept(server):
    loops_once(server, ON_LLAMA)
    model = MODELS["chat"](server.url, max_tokens=500)
    ladder = Ladder(steps=[Step(instruction="Go on.")])
    assert_one_answer(
        (await with_loop_retry(model, ladder=ladder).ainvoke([HumanMessage("x"), AIMessage("Notes: ")])).text
    )
    (user, assistant) = turns_of(server.bodies[1])
    assert user == ("user", "x\n\nGo on.")
    assert assistant[1].startswith(f"Notes: {PROSE.rstrip()}")
    assert 380 < server.bodies[1]["max_completion_tokens"] < 440


async def test_an_instruction_goes_before_the_prefill_of_any_model():
    model = ReplayChatModel(outputs=[LOOP, GOOD])
    await with_loop_retry(model, ladder=Ladder(steps=[Step(instruction="Go on.")])).ainvoke(
        [("user", "x"), ("ai", "So")]
    )
    assert [message.text for message in model.calls[1].messages] == ["x\n\nGo on.", "So"]


@pytest.mark.parametrize("live", [None, False])
@pytest.mark.parametrize("status", [400, 422])
async def test_a_refused_setting_is_taken_back(status, live, model, server):
    server.choose = lambda body: (
        Reply(status=status) if temperature_of(body) else going_on(body) if server.requests else LATE_LOOP
    )
    text = (await from_astream(with_loop_retry(model, live=live))).text
    assert text == GOOD if live is False else text.endswith(REST.strip())
    assert [temperature_of(body) for body in server.bodies] == [0, 0.8, 0]


async def test_a_refused_prefix_becomes_an_instruction(server):
    refusal = Reply(status=400, whole={"error": {"message": "This model does not support assistant message prefill."}})
    server.choose = lambda body: (
        LATE_LOOP if not server.requests else refusal if turns_of(body)[-1][0] == "assistant" else going_on(body)
    )
    assert_one_answer((await from_astream(with_loop_retry(MODELS["anthropic"](server.url, temperature=0)))).text)
    assert temperature_of(server.bodies[2]) == 0.8


@pytest.mark.parametrize("options", [{"live": False}, {"ladder": Ladder(resume="never")}], ids=str)
async def test_whole_attempts_on_request(options, model, server):
    loops_once(server)
    message = await from_astream(with_loop_retry(model, **options))
    assert (message.text, message.response_metadata["antiloop"]["kept"]) == (GOOD, 0)


@pytest.mark.parametrize("outputs", [[LOOP, GOOD], [LOOP]], ids=["recovered", "exhausted"])
@pytest.mark.parametrize("over_http", [False, True])
async def test_usage_callbacks_hear_of_cut_attempts(over_http, outputs, chat, server, service, events):
    server.script(*map(Reply, outputs))
    model = chat if over_http else ReplayChatModel(outputs=outputs)
    usage = UsageMetadataCallbackHandler()
    await asyncio.gather(
        with_loop_retry(model, service=service).ainvoke("x", {"callbacks": [usage]}), return_exceptions=True
    )
    (counted,) = usage.usage_metadata.values()
    final = USAGE_OUT if over_http and len(outputs) > 1 else 0
    assert counted["output_tokens"] == sum(event.usage.output_tokens for event in events) + final > 50


async def test_a_step_with_another_model_object_gives_one_whole_answer(chat, server):
    server.script(Reply(LOOP))
    ladder = Ladder(steps=[Step(temperature=0.8), Step(model=ReplayChatModel(outputs=[GOOD]))])
    assert (await from_astream(with_loop_retry(chat, ladder=ladder))).text == GOOD
    assert (await with_loop_retry(chat, ladder=ladder).ainvoke("x")).text == GOOD


async def test_a_loop_in_one_chunk_keeps_the_text_before_it(chat, server):
    delta = {"role": "assistant", "content": PROSE + UNIT * 100}
    last = {"id": "c", "model": "local", "choices": [{"index": 0, "delta": delta, "finish_reason": "length"}]}
    loops_once(server, Reply(ending=[last, "[DONE]"]))
    message = await from_astream(with_loop_retry(chat))
    assert_one_answer(message.text)
    assert message.response_metadata["finish_reason"] == "stop"

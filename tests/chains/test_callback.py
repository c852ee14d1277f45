import asyncio
import gc
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeStreamingListLLM
from langchain_core.messages import HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import RetryPolicy

from antiloop import DetectorService, Policy, RepetitionError
from antiloop.langchain import RepetitionCallbackHandler
from antiloop.testing import ReplayChatModel
from tests.support.cuts import QUESTION, callback, chain, events_v3
from tests.support.protocols import USAGE_IN, USAGE_OUT, Reply
from tests.support.samples import ARGS_LOOP, GOOD, HEALTHY, LEAD, LOOP, LOOPING, MODELS, UNIT, drain


def lookup(query: str) -> str:
    """Look something up."""
    return "found"


async def test_a_healthy_call_keeps_its_result_and_usage(model, server, service):
    server.script(Reply(GOOD, args='{"query": "tides"}'))
    bound = model.bind_tools([lookup])
    plain = await bound.ainvoke("x")
    for guarded in (await bound.ainvoke("x", callback(service)), bound.invoke("x", callback(service))):
        assert guarded.text == plain.text == GOOD
        assert [call["args"] for call in guarded.tool_calls] == [{"query": "tides"}]
        assert guarded.usage_metadata["total_tokens"] == plain.usage_metadata["total_tokens"] == USAGE_IN + USAGE_OUT
        assert {"token_usage", "usage"} & plain.response_metadata.keys() <= guarded.response_metadata.keys()
    assert [body["stream"] for body in server.bodies[1:]] == [True, True]


async def test_several_choices_stay_apart_and_each_is_checked(server, service, events):
    model = MODELS["chat"](server.url, n=2)
    server.script(Reply("first", other_choice="second"), Reply("first", other_choice=LOOP))
    result = await model.agenerate([[HumanMessage("x")]], **callback(service))
    assert [generation.text for generation in result.generations[0]] == ["first", "second"]
    with pytest.raises(RepetitionError):
        await model.ainvoke("x", callback(service))
    assert len(events) == 1


async def test_a_model_that_asks_for_no_usage_gets_none(server, service):
    await MODELS["chat"](server.url, stream_usage=False).ainvoke("x", callback(service))
    assert "stream_options" not in server.bodies[0]


@pytest.mark.parametrize("settings", [{"streaming": False}, {"disable_streaming": True}])
async def test_a_response_that_is_not_streamed_is_checked_whole(settings, server, service):
    model = MODELS["chat"](server.url, **settings)
    server.script(Reply(LOOP))
    with pytest.raises(RepetitionError) as cut:
        await model.ainvoke("x", callback(service))
    with pytest.raises(RepetitionError):
        list(model.stream("x", callback(service)))
    assert cut.value.partial == LOOP
    assert not any(body.get("stream") for body in server.bodies)


async def test_a_cut_is_not_cached_and_a_cached_loop_is_caught(service):
    model = ReplayChatModel(outputs=[LOOP], cache=InMemoryCache())
    with pytest.raises(RepetitionError):
        await model.ainvoke("x", callback(service))
    await model.ainvoke("x")
    with pytest.raises(RepetitionError):
        await model.ainvoke("x", callback(service))
    assert len(model.calls) == 2


@pytest.mark.parametrize("is_global", [False, True])
async def test_an_unstreamed_loop_does_not_reach_the_cache(is_global, service, monkeypatch):
    cache = InMemoryCache()
    monkeypatch.setattr("langchain_core.globals._llm_cache", cache if is_global else None)
    model = ReplayChatModel(outputs=[LOOP, LOOP, GOOD], disable_streaming=True, cache=None if is_global else cache)
    with pytest.raises(RepetitionError):
        model.invoke("x", callback(service))
    with pytest.raises(RepetitionError):
        await model.ainvoke("x", callback(service))
    assert [(await model.ainvoke("x", callback(service))).text, model.invoke("x").text] == [GOOD, GOOD]
    assert (len(model.calls), model.cache) == (3, None if is_global else cache)


async def test_the_event_names_the_call(model, server, service):
    server.script(LOOPING)
    config = {**callback(service), "metadata": {"tenant": "north", "client": object()}}
    seen = []
    with pytest.raises(RepetitionError) as cut:
        async for event in model.astream_events("x", config):
            seen.append(event)
    event = cut.value.event
    assert cut.value.clean_text.strip() == (LEAD + UNIT).strip()
    assert event.run_id == seen[0]["run_id"]
    assert event.message_id == seen[10]["data"]["chunk"].id
    assert event.metadata == {"tenant": "north", "client": "<object>"}
    assert (event.model, event.sampling.temperature, event.will_retry) == (event.sampling.model, 0, False)
    assert event.suggested.temperature >= 0.7
    assert [each["data"] for each in seen if each["event"] == "on_custom_event"] == [event.model_dump(mode="json")]


async def test_looping_arguments_are_cut_and_the_tool_is_named(model, server, service):
    server.script(ARGS_LOOP)
    with pytest.raises(RepetitionError) as cut:
        await model.bind_tools([lookup]).ainvoke("x", callback(service))
    assert (cut.value.event.channel, cut.value.event.tool) == ("tool_args", "lookup")


async def test_an_exempt_tool_may_repeat(model, server):
    server.script(Reply(args=ARGS_LOOP.args))
    service = DetectorService(Policy(exempt_tools=["lookup"]))
    answer = await model.bind_tools([lookup]).ainvoke("x", callback(service))
    assert answer.tool_calls[0]["args"] == json.loads(ARGS_LOOP.args)


@pytest.mark.parametrize("reply", [Reply(LOOP), Reply(args=ARGS_LOOP.args)], ids=["text", "arguments"])
async def test_version_3_events_count_each_token_once(reply, model, server, service):
    server.script(reply)
    with pytest.raises(RepetitionError) as cut:
        await events_v3(model.bind_tools([lookup]), "x", callback(service))
    assert (reply.text or reply.args).startswith(cut.value.partial)


async def test_one_handler_serves_concurrent_calls(chat, server, service, events):
    server.choose = lambda body: LOOPING if "stuck" in str(body) else HEALTHY
    config, prompts = callback(service), ["stuck", "fine"] * 4
    results = await chat.abatch(prompts, config, return_exceptions=True)
    with ThreadPoolExecutor(1) as pool:
        results += await asyncio.wrap_future(pool.submit(chat.batch, prompts, config, return_exceptions=True))
    assert [isinstance(result, RepetitionError) for result in results] == [True, False] * 8
    assert len({event.run_id for event in events}) == len(events) == 8


async def test_two_streams_read_in_turn_stay_apart(service, events):
    model, config = (
        ReplayChatModel(outputs=[LOOP]),
        {"callbacks": [RepetitionCallbackHandler(service=service, on_loop="observe")]},
    )
    first, second = model.astream("a", config), model.astream("b", config)
    async for _ in first:
        await anext(second)
    await drain(second)
    assert len(events) == 2


async def test_other_handlers_and_chain_events_are_unchanged(chat, server, service):
    server.script(HEALTHY)

    async def kinds(config):
        return [event["event"] async for event in chain(chat).astream_events(QUESTION, config)]

    assert sorted(await kinds(callback(service))) == sorted(await kinds({}))


async def test_a_graph_retry_policy_does_not_repeat_the_call(service):
    model = ReplayChatModel(outputs=[LOOP])
    graph = StateGraph(MessagesState)
    graph.add_node("write", lambda state: {"messages": model.invoke(state["messages"])}, retry_policy=RetryPolicy())
    graph.add_edge(START, "write")
    with pytest.raises(RepetitionError) as cut:
        await graph.compile().ainvoke({"messages": "x"}, callback(service))
    assert (len(model.calls), cut.value.event.node) == (1, "write")


def test_a_completion_model_is_checked(service):
    with pytest.raises(RepetitionError):
        FakeStreamingListLLM(responses=[LOOP]).invoke("x", callback(service))


async def test_no_state_is_left_when_another_handler_fails_first(service):
    class Failing(BaseCallbackHandler):
        raise_error = True

        def on_llm_end(self, response, **kwargs):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        ReplayChatModel(outputs=[GOOD]).invoke("x", {"callbacks": [Failing(), *callback(service)["callbacks"]]})
    gc.collect()
    assert service.active == 0


async def test_an_upstream_error_passes_unchanged(chat, server, service):
    server.script(Reply(status=400))
    with pytest.raises(Exception, match="refused") as plain:
        await chat.ainvoke("x")
    with pytest.raises(type(plain.value)):
        await chat.ainvoke("x", callback(service))


@pytest.mark.parametrize(("options", "field"), [({"on_loop": "stop"}, "on_loop"), ({"service": Policy()}, "service")])
def test_bad_settings_name_the_field(options, field):
    with pytest.raises((TypeError, ValueError), match=field):
        RepetitionCallbackHandler(**options)


async def test_a_completion_model_can_batch(service):
    model = FakeStreamingListLLM(responses=[GOOD])
    assert model.batch(["x", "y"], callback(service)) == await model.abatch(["x", "y"], callback(service)) == [GOOD] * 2
    with pytest.raises(RepetitionError):
        FakeStreamingListLLM(responses=[LOOP]).batch(["x"], callback(service))

"""A healthy call is identical with and without antiloop."""

import asyncio
import copy
import itertools
import json
import re
from dataclasses import replace

import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, GenericFakeChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import ConfigurableField, RunnableLambda
from langchain_openai import ChatOpenAI

from antiloop import guard, guard_sync
from antiloop.langchain import RepetitionCallbackHandler, RepetitionMiddleware, with_loop_retry
from antiloop.testing import ReplayChatModel
from tests.support.cuts import CHAT, callback
from tests.support.protocols import Reply, chat_whole
from tests.support.samples import GOOD, HEALTHY, LOOP, MODELS, PROSE, drain

TORN = '{"query": "tid'
TABLE = "".join(
    f"| {name} | open daily from nine until five, except on holidays |\n" for name in ("Fort", "Mill", "Zoo")
)
REPLIES = {
    "text": Reply(GOOD + " 灯台"),
    "echoing table": Reply(TABLE),
    "everything": Reply(GOOD, reasoning="Tides first.", args='{"query": "tides"}', copies=2),
    "torn tool call": Reply(args=TORN, capped=True),
    "refusal": Reply(refusal="I cannot help with that."),
    "error": Reply(status=400),
}
_GENERATED_IDS = re.compile(r"[0-9a-f]{8}-[0-9a-f-]{27}")


def lookup(query: str) -> str:
    """Look something up."""
    return "found"


def plain(value):
    """All that a caller can see of a result, less the ids that LangChain draws at random."""
    text = json.dumps(
        value, default=lambda item: [type(item).__name__, vars(item) if hasattr(item, "__dict__") else str(item)]
    )
    return json.loads(_GENERATED_IDS.sub("id", text))


async def outcome(call):
    try:
        result = call()
        return plain(await result if asyncio.iscoroutine(result) else result)
    except Exception as error:
        return type(error), str(error)


def calls(model, config=None):
    callbacks = (config or {}).get("callbacks")
    return {
        "invoke": lambda: model.bind_tools([lookup]).invoke("x", config),
        "ainvoke": lambda: model.bind_tools([lookup]).ainvoke("x", config),
        "stream": lambda: list(model.bind_tools([lookup]).stream("x", config)),
        "astream": lambda: drain(model.bind_tools([lookup]).astream("x", config)),
        "generate": lambda: model.generate([[HumanMessage("x")]], callbacks=callbacks),
    }


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("kind", REPLIES)
async def test_every_entry_point(kind, any_model, server, service, caplog):
    async def seen(call):
        server.script(REPLIES[kind])
        return await outcome(call)

    expected = {method: await seen(call) for method, call in calls(any_model).items()}
    assert {isinstance(result, tuple) for result in expected.values()} == {kind == "error"}
    for guarded in (calls(any_model, callback(service)), calls(with_loop_retry(any_model, service=service))):
        assert {method: await seen(call) for method, call in guarded.items()} == expected
    bound = any_model.bind_tools([lookup])
    assert await seen(lambda: drain(guard(bound.astream("x"), service=service))) == expected["astream"]
    assert await seen(lambda: list(guard_sync(bound.stream("x"), service=service))) == expected["stream"]
    assert [record for record in caplog.records if record.name == "antiloop"] == []


@pytest.mark.parametrize("kind", ["everything", "torn tool call"])
async def test_an_agent(kind, any_model, server, service):
    async def seen(middleware, method):
        server.script(REPLIES[kind], HEALTHY)
        agent = create_agent(any_model, [lookup], middleware=middleware)
        streamed = lambda: drain(agent.astream(CHAT, stream_mode="messages"))  # noqa: E731
        result = await outcome(streamed if method == "astream" else lambda: getattr(agent, method)(CHAT))
        return [item[0] for item in result if item[0][0] != "ToolMessage"] if method == "astream" else result

    for method in ("invoke", "ainvoke", "astream"):
        assert await seen([RepetitionMiddleware(service=service)], method) == await seen([], method)


async def same_either_way(server, replies, build, method="invoke"):
    outcomes = []
    for wrap in (lambda model: model, with_loop_retry, lambda model: model.with_config(callback(None))):
        server.script(*replies)
        outcomes.append(await outcome(lambda: getattr(wrap(build()), method)("x")))  # noqa: B023
    assert outcomes[1:] == outcomes[:1] * 2
    return outcomes[0]


@pytest.mark.parametrize("method", ["invoke", "ainvoke"])
@pytest.mark.parametrize("provider", ["chat", "responses", "anthropic"])
class TestOddServers:
    async def test_the_sdk_retries_a_dropped_connection(self, provider, method, server, monkeypatch):
        for package in ("openai", "anthropic"):
            monkeypatch.setattr(f"{package}._base_client.INITIAL_RETRY_DELAY", 0.001)
        replies = [replace(HEALTHY, drop_after=5), HEALTHY]
        result = await same_either_way(server, replies, lambda: MODELS[provider](server.url, max_retries=1), method)
        assert GOOD in str(result)

    async def test_a_slow_answer_times_out(self, provider, method, server):
        slow = Reply(PROSE, delay=0.05, slow_whole=True)
        kind, _ = await same_either_way(server, [slow], lambda: MODELS[provider](server.url, timeout=0.15), method)
        assert "Timeout" in kind.__name__

    async def test_a_server_ignores_stream(self, provider, method, server):
        replies = [replace(HEALTHY, streams=False)]
        assert GOOD in str(await same_either_way(server, replies, lambda: MODELS[provider](server.url), method))
        assert len(server.requests) == 1

    @pytest.mark.parametrize("status", [400, 422])
    async def test_a_server_refuses_to_stream(self, status, provider, method, server):
        server.choose = lambda body: Reply(status=status) if body.get("stream") else HEALTHY
        model = with_loop_retry(MODELS[provider](server.url))
        for _ in range(2):
            assert GOOD in str(await outcome(lambda: getattr(model, method)("x")))
        assert [bool(body.get("stream")) for body in server.bodies] == [True, False, False]

    async def test_connections_are_reused(self, provider, method, server):
        server.keeps_alive = True
        model = MODELS[provider](server.url)
        for _ in range(3):
            await outcome(lambda: getattr(with_loop_retry(model), method)("x"))
        assert len({request.port for request in server.requests}) == 1
        sdk = getattr(model, "root_async_client" if method == "ainvoke" else "root_client", None)
        await outcome((sdk or (model._async_client if method == "ainvoke" else model._client)).close)


async def test_an_error_in_the_stream_is_the_error_of_the_whole_request(server):
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    server.choose = lambda body: (
        Reply("Hi", ending=[overloaded]) if body.get("stream") else Reply(status=529, whole=overloaded)
    )
    kind, _ = await same_either_way(server, [], lambda: MODELS["anthropic"](server.url))
    assert "Overloaded" in kind.__name__


@pytest.mark.parametrize(
    "settings", [{"audio": {"voice": "a", "format": "wav"}}, {"logprobs": True}, {"n": 2}], ids=str
)
async def test_what_a_stream_would_change_stays_unstreamed(settings, server):
    whole = chat_whole(HEALTHY, {"model": "local"}, 1)
    whole["choices"][0]["message"]["audio"] = {"id": "a", "data": "AAAA", "transcript": GOOD, "expires_at": 1}
    model = lambda: ChatOpenAI(model="local", base_url=f"{server.url}/v1", api_key="none").bind(**settings)  # noqa: E731
    assert "AAAA" in str(await same_either_way(server, [Reply(whole=whole)], model))
    assert not server.bodies[0].get("stream")


async def test_observing_changes_no_request(model, server):
    await model.ainvoke("x")
    await model.ainvoke("x", {"callbacks": [RepetitionCallbackHandler(on_loop="observe")]})
    await with_loop_retry(model, on_loop="observe").ainvoke("x")
    await create_agent(model, middleware=[RepetitionMiddleware(on_loop="observe")]).ainvoke(CHAT)
    assert server.bodies == server.bodies[:1] * 4


class TornModel(BaseChatModel):
    """A model without HTTP whose tool call is torn off."""

    streamed: list = []  # noqa: RUF012

    @property
    def _llm_type(self):
        return "torn"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        invalid = [{"name": "lookup", "args": TORN, "id": "1", "error": None}]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", invalid_tool_calls=invalid))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        self.streamed.append(True)
        for start, name in ((0, "lookup"), (7, None)):
            piece = {"name": name, "args": TORN[start : start + 7], "id": name and "1", "index": 0}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[piece]))


@pytest.mark.parametrize("cache", [None, InMemoryCache()], ids=["streamed", "cached"])
async def test_a_torn_tool_call_stays_invalid_without_http(cache):
    model = TornModel(cache=cache)
    bound = model.bind(tools=["lookup"])
    expected = TornModel().invoke("x").invalid_tool_calls
    for message in (bound.invoke("x", callback(None)), await with_loop_retry(bound).ainvoke("x"), bound.invoke("x")):
        assert (message.tool_calls, message.invalid_tool_calls) == ([], expected)
    assert len(model.streamed) == (0 if cache else 2)


async def test_langchains_fake_model_keeps_its_tool_calls_and_usage():
    usage = {"input_tokens": 1, "output_tokens": 2, "total_tokens": 3}
    message = AIMessage("On it.", tool_calls=[{"name": "lookup", "args": {}, "id": "1"}], usage_metadata=usage, id="m")
    model = GenericFakeChatModel(messages=itertools.repeat(message))
    assert model.invoke("x", callback(None)) == await with_loop_retry(model).ainvoke("x") == model.invoke("x")


async def test_a_calls_own_config_wins_over_that_of_the_run_around_it():
    class Starts(BaseCallbackHandler):
        def on_chat_model_start(self, serialized, messages, *, tags, metadata, name=None, **kwargs):
            seen.append((set(tags), metadata["user"], metadata["ls_temperature"], name))

    seen = []
    model = ReplayChatModel(outputs=[GOOD]).configurable_fields(temperature=ConfigurableField("heat"))
    own = {"configurable": {"heat": 0.2}, "metadata": {"user": "own"}, "tags": ["b", "a"], "run_name": "own"}
    outer = {"configurable": {"heat": 0.9}, "metadata": {"user": "outer"}, "tags": ["c"], "callbacks": [Starts()]}
    for called in (model, with_loop_retry(model)):
        RunnableLambda(lambda text: called.invoke(text, own)).invoke("x", outer)  # noqa: B023
    assert seen[1] == seen[0]
    assert seen[0][1:] == ("own", 0.2, "own")


async def test_what_holds_a_service_can_be_deep_copied(service, events):
    model = with_loop_retry(ReplayChatModel(outputs=[LOOP, GOOD]), service=service)
    model, _, _ = copy.deepcopy([model, callback(service), RepetitionMiddleware(service=service)])
    assert (await model.ainvoke("x")).text == GOOD
    assert len(events) == 1

"""The raw SDKs, against the loopback server."""

import os
import warnings

import anthropic
import ollama
import openai
import pytest

from antiloop import RepetitionError, Sampling, guard, guard_sync, retry, retry_stream
from tests.support.protocols import Reply
from tests.support.samples import ARGS_LOOP, GOOD, HEALTHY, LOOP, LOOPING, THINKING_LOOP, drain, temperature_of

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # Otherwise the import fetches a price list.
with warnings.catch_warnings(action="ignore"):
    import litellm

pytestmark = pytest.mark.usefixtures("no_gc")

ASK = {"model": "local", "messages": [{"role": "user", "content": "x"}]}
CLIENTS = {
    "chat": lambda url, sync: (openai.OpenAI if sync else openai.AsyncOpenAI)(base_url=f"{url}/v1", api_key="none"),
    "anthropic": lambda url, sync: (anthropic.Anthropic if sync else anthropic.AsyncAnthropic)(
        base_url=url, api_key="none"
    ),
    "ollama": lambda url, sync: (ollama.Client if sync else ollama.AsyncClient)(url),
}
CLIENTS["responses"] = CLIENTS["chat"]
CALLS = {
    "chat": lambda client, **more: client.chat.completions.create(**ASK, **more),
    "responses": lambda client, **more: client.responses.create(model="local", input="x", **more),
    "anthropic": lambda client, **more: client.messages.create(**ASK, max_tokens=100, **more),
    "ollama": lambda client, **more: client.chat(**ASK, **more),
}
LOOPS = {"text": LOOPING, "reasoning": THINKING_LOOP, "tool_args": ARGS_LOOP}


@pytest.fixture
async def client(provider, server):
    async with CLIENTS[provider](server.url, sync=False) as made:
        yield made


def assert_cut(error, channel, provider, request):
    assert (error.event.channel, error.event.tool) == (channel, "lookup" if channel == "tool_args" else None)
    assert (ARGS_LOOP.args if channel == "tool_args" else LOOP).startswith(error.partial)
    # Ollama sends a tool call whole, as its last word.
    assert request.was_cut() or (provider, channel) == ("ollama", "tool_args")


@pytest.mark.parametrize("channel", LOOPS)
async def test_async_streams(channel, provider, client, server, service, events):
    server.script(LOOPS[channel])
    with pytest.raises(RepetitionError) as cut:
        await drain(guard(await CALLS[provider](client, stream=True), service=service))
    assert_cut(cut.value, channel, provider, server.requests[0])
    assert [event.model for event in events] == ["local"]


@pytest.mark.parametrize("channel", LOOPS)
def test_sync_streams(channel, provider, server, service):
    server.script(LOOPS[channel])
    with CLIENTS[provider](server.url, sync=True) as client:
        with pytest.raises(RepetitionError) as cut:
            list(guard_sync(CALLS[provider](client, stream=True), service=service))
        assert_cut(cut.value, channel, provider, server.requests[0])


async def test_a_healthy_stream_is_read_without_complaint(provider, client, server, caplog):
    server.script(Reply(GOOD, reasoning="Tides first.", args='{"query": "tides"}'))
    plain = await drain(await CALLS[provider](client, stream=True))
    assert len(await drain(guard(await CALLS[provider](client, stream=True)))) == len(plain)
    assert caplog.records == []


@pytest.mark.parametrize("provider", ["chat", "responses", "anthropic"])
async def test_the_sdks_stream_helpers(provider, client, server, caplog):
    server.script(LOOPING)
    helpers = {
        "chat": lambda: client.chat.completions.stream(**ASK),
        "responses": lambda: client.responses.stream(model="local", input="x"),
        "anthropic": lambda: client.messages.stream(**ASK, max_tokens=100),
    }
    async with helpers[provider]() as stream:
        with pytest.raises(RepetitionError) as cut:
            await drain(guard(stream))
        assert_cut(cut.value, "text", provider, server.requests[0])
    assert len(caplog.records) == 1


@pytest.mark.parametrize("provider", ["chat"])
async def test_choices_are_kept_apart(client, server):
    server.script(Reply(" ".join(str(number**3 % 1013) for number in range(900)), other_choice=LOOP, delay=0.001))
    with pytest.raises(RepetitionError) as cut:
        await drain(guard(await CALLS["chat"](client, stream=True, n=2)))
    assert_cut(cut.value, "text", "chat", server.requests[0])


DIALECTS = {"chat": "openai-compatible", "responses": "openai-responses", "anthropic": "anthropic", "ollama": "ollama"}


async def test_retry_stream_with_the_sdks_own_arguments(provider, client, server):
    server.script(LOOPING, HEALTHY)
    first = Sampling(temperature=0, provider=DIALECTS[provider])
    await drain(
        retry_stream(lambda sampling: CALLS[provider](client, stream=True, **sampling.kwargs()), sampling=first)
    )
    assert temperature_of(server.bodies[0]) == 0 < 0.7 <= temperature_of(server.bodies[1])


async def test_retry_checks_a_whole_response(provider, client, server, service, events):
    server.script(Reply(LOOP), HEALTHY)
    first = Sampling(temperature=0, provider=DIALECTS[provider])
    answer = await retry(lambda sampling: CALLS[provider](client, **sampling.kwargs()), sampling=first, service=service)
    assert GOOD in repr(answer)
    assert [event.will_retry for event in events] == [True]


@pytest.mark.filterwarnings("ignore")  # LiteLLM's own logging workers and models warn.
@pytest.mark.parametrize("channel", LOOPS)
@pytest.mark.parametrize("sync", [False, True])
async def test_litellm(sync, channel, server, service):
    server.script(LOOPS[channel])
    ask = {**ASK, "model": "openai/local", "api_base": f"{server.url}/v1", "api_key": "none", "stream": True}
    with pytest.raises(RepetitionError) as cut:
        if sync:
            list(guard_sync(litellm.completion(**ask), service=service))
        else:
            await drain(guard(await litellm.acompletion(**ask), service=service))
    await server.requests[0].cut()
    assert_cut(cut.value, channel, "chat", server.requests[0])
    await litellm.close_litellm_async_clients()

"""`guard_client` with a ladder: one well-formed response from every API."""

import asyncio
import json
from dataclasses import replace

import anthropic
import httpx
import httpx2
import ollama
import openai
import pytest

from antiloop import (
    Ladder,
    RepetitionDetected,
    RepetitionError,
    Sampling,
    Step,
    guard_sync,
    retry_stream,
    retry_stream_sync,
)
from antiloop.http import guard_client
from tests.support.protocols import USAGE_IN, USAGE_OUT, Reply, chat_whole, tokens
from tests.support.samples import (
    GOOD,
    HEALTHY,
    LATE_LOOP,
    LOOP,
    LOOPING_ARGS,
    PROSE,
    REST,
    THINKING_LOOP,
    assert_one_answer,
    drain,
    loops_once,
    temperature_of,
)
from tests.support.server import Server

MESSAGES = [{"role": "user", "content": "x"}]
REQUESTS = {
    "/v1/chat/completions": {"model": "m", "messages": MESSAGES},
    "/v1/completions": {"model": "m", "prompt": "x"},
    "/v1/responses": {"model": "m", "input": "x"},
    "/v1/messages": {"model": "m", "messages": MESSAGES, "max_tokens": 900},
    "/api/chat": {"model": "m", "messages": MESSAGES},
    "/api/generate": {"model": "m", "prompt": "x"},
    "/v1beta/models/m:generateContent": {"contents": [{"role": "user", "parts": [{"text": "x"}]}]},
}


def request(path, server, *, streamed):
    if "generateContent" in path:
        url = path.replace(":generate", ":streamGenerate") + "?alt=sse" if streamed else path
        return {"url": server.url + url, "json": REQUESTS[path]}
    return {"url": server.url + path, "json": {**REQUESTS[path], "stream": streamed}}


@pytest.mark.parametrize("gzip", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_healthy_traffic_arrives_as_it_would_have(path, streamed, gzip, server, service, caplog):
    reply = Reply(PROSE + PROSE[:150], reasoning="Tides first.", args='{"query": "tides"}', copies=2, gzip=gzip)
    answers = []
    for client in (httpx2.Client(), guard_client(httpx2.Client(), ladder=Ladder(), service=service)):
        server.script(reply)
        with client:
            response = client.post(**request(path, server, streamed=streamed))
        answers.append((response.headers["content-type"], response.content if streamed else response.json()))
    assert answers[1] == answers[0]
    assert caplog.records == []


def sdk(kind, server, library=httpx2, **options):
    client = guard_client((library.AsyncClient if "Async" in kind.__name__ else library.Client)(), **options)
    return kind(base_url=server.url + "/v1" * ("OpenAI" in kind.__name__), api_key="none", http_client=client)


@pytest.mark.parametrize(
    "first", [LATE_LOOP, replace(LATE_LOOP, reasoning="Tides first."), THINKING_LOOP], ids=["text", "both", "reasoning"]
)
class TestTheSdksOwnAccumulators:
    """They fail on a stream that is not well formed."""

    def check(self, first, text, ids, written, events):
        assert text == GOOD if first is THINKING_LOOP else not assert_one_answer(text)
        assert len(ids) == 1
        assert written == USAGE_OUT + events[0].usage.output_tokens

    def test_chat(self, first, server, service, events):
        loops_once(server, first)
        with (
            sdk(openai.OpenAI, server, ladder=Ladder(), service=service) as client,
            client.chat.completions.stream(
                model="m", messages=MESSAGES, stream_options={"include_usage": True}
            ) as stream,
        ):
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            final = stream.get_final_completion()
        self.check(
            first, final.choices[0].message.content, {c.id for c in chunks}, final.usage.completion_tokens, events
        )
        assert [c.choices[0].finish_reason for c in chunks if c.choices and c.choices[0].finish_reason] == ["stop"]
        assert final.choices[0].message.role == "assistant"

    def test_responses(self, first, server, service, events):
        loops_once(server, first)
        with (
            sdk(openai.OpenAI, server, ladder=Ladder(), service=service) as client,
            client.responses.stream(model="m", input="x") as stream,
        ):
            seen = list(stream)
            final = stream.get_final_response()
        ids = {event.response.id for event in seen if hasattr(event, "response")}
        self.check(first, final.output_text, ids, final.usage.output_tokens, events)
        of = lambda kind: [event for event in seen if event.type == f"response.{kind}"]  # noqa: E731
        assert (
            "".join(event.delta for event in of("output_text.delta"))
            == of("output_text.done")[0].text
            == final.output_text
        )
        assert (
            [e.item.id for e in of("output_item.added")]
            == [e.item.id for e in of("output_item.done")]
            == [i.id for i in final.output]
        )
        assert [event.sequence_number for event in seen] == list(range(len(seen)))

    def test_anthropic(self, first, server, service, events):
        loops_once(server, first)
        with (
            sdk(anthropic.Anthropic, server, ladder=Ladder(), service=service) as client,
            client.messages.stream(model="m", messages=MESSAGES, max_tokens=900) as stream,
        ):
            kinds = [event.type for event in stream]
            final = stream.get_final_message()
        self.check(first, final.content[-1].text, {final.id}, final.usage.output_tokens, events)
        assert [kinds.count(kind) for kind in ("message_start", "message_delta", "message_stop")] == [1, 1, 1]
        assert kinds.count("content_block_start") == kinds.count("content_block_stop") == len(final.content)
        assert final.usage.input_tokens == USAGE_IN + events[0].usage.input_tokens


TEXT_OF = {
    "/v1/chat/completions": lambda whole: whole["choices"][0]["message"]["content"],
    "/v1/completions": lambda whole: whole["choices"][0]["text"],
    "/v1/responses": lambda whole: whole["output"][0]["content"][0]["text"],
    "/v1/messages": lambda whole: whole["content"][0]["text"],
    "/api/chat": lambda whole: whole["message"]["content"],
    "/api/generate": lambda whole: whole["response"],
    "/v1beta/models/m:generateContent": lambda whole: whole["candidates"][0]["content"]["parts"][0]["text"],
}


@pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])
@pytest.mark.parametrize("path", REQUESTS)
async def test_an_unstreamed_loop_is_cut_and_resumed(path, library, server, service):
    loops_once(server, restart=Reply(REST))
    async with guard_client(library.AsyncClient(), ladder=Ladder(), service=service) as client:
        whole = (await client.post(**request(path, server, streamed=False))).json()
    assert_one_answer(TEXT_OF[path](whole))
    assert await server.requests[0].cut()
    assert temperature_of(server.bodies[1]) == 1
    assert "antiloop" in json.dumps(whole)


@pytest.mark.parametrize("kind", [openai.OpenAI, anthropic.Anthropic], ids=["openai", "anthropic"])
@pytest.mark.parametrize("streams", [None, False], ids=["folded", "whole"])
def test_without_a_ladder_an_unstreamed_loop_raises_and_the_sdk_does_not_retry(streams, kind, server):
    server.script(Reply(LOOP, streams=streams))
    with sdk(kind, server) as client, pytest.raises(RepetitionError):
        create = client.messages.create if kind is anthropic.Anthropic else client.chat.completions.create
        create(model="m", messages=MESSAGES, max_tokens=900)
    assert len(server.requests) == 1


def test_a_server_that_never_streams_is_retried_whole(server):
    server.script(Reply(LOOP, streams=False), replace(HEALTHY, streams=False))
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client:
        answer = client.chat.completions.create(model="m", messages=MESSAGES)
    assert (answer.choices[0].message.content, answer.antiloop["attempts"]) == (GOOD, 2)


def test_an_sdks_own_client_is_taken(server):
    loops_once(server)
    with guard_client(ollama.Client(server.url), ladder=Ladder()) as client:
        assert_one_answer(client.chat("m", MESSAGES).message.content)


def test_the_clients_proxy_auth_and_hooks_keep_working(server, monkeypatch):
    loops_once(server)
    for name in ("NO_PROXY", "no_proxy", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", server.url)
    seen = []
    hooks = {"request": [lambda sent: seen.append(sent.content)], "response": [lambda got: seen.append(got.read())]}
    with Server() as target, guard_client(httpx2.Client(auth=("a", "b"), event_hooks=hooks), ladder=Ladder()) as client:
        response = client.post(**request("/v1/chat/completions", target, streamed=False))
    assert (len(server.requests), target.requests) == (2, [])
    assert {sent.headers["authorization"].lower() for sent in server.requests} == {"basic ytpi"}
    assert seen == [response.request.content, response.content]


@pytest.mark.parametrize(
    ("path", "moved"),
    [
        ("/openai/deployments/small/chat/completions", "/openai/deployments/large/chat/completions"),
        ("/v1beta/models/m:generateContent", "/v1beta/models/large:streamGenerateContent"),
    ],
)
def test_a_step_changes_a_model_that_is_named_in_the_address(path, moved, server):
    server.script(Reply(LOOP), HEALTHY)
    with guard_client(httpx2.Client(), ladder=Ladder(steps=[Step(model="large")])) as client:
        client.post(server.url + path, json=REQUESTS.get(path) or {"model": "small", "messages": MESSAGES})
    assert server.requests[1].path == moved


def test_a_ladders_start_applies_to_the_first_request(server):
    with guard_client(httpx2.Client(), ladder=Ladder.for_model_size(1)) as client:
        client.post(**request("/v1/chat/completions", server, streamed=True))
    assert (server.bodies[0]["temperature"], server.bodies[0]["max_tokens"]) == (0.25, 1000)


@pytest.mark.parametrize("header", ["llama.cpp", None], ids=["prefix", "instruction"])
@pytest.mark.parametrize("sync", [False, True])
async def test_retry_stream_goes_on_without_an_event(sync, header, server, service, events):
    loops_once(server, replace(LATE_LOOP, server=header))
    client = (openai.OpenAI if sync else openai.AsyncOpenAI)(base_url=f"{server.url}/v1", api_key="none")

    def open_stream(sampling):
        return client.chat.completions.create(messages=sampling.messages(MESSAGES), stream=True, **sampling.kwargs())

    options = {"sampling": Sampling(model="m", temperature=0, max_tokens=900), "service": service}
    chunks = (
        list(retry_stream_sync(open_stream, **options)) if sync else await drain(retry_stream(open_stream, **options))
    )
    assert_one_answer("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    assert [event.kept > len(PROSE) for event in events] == [True]
    assert bool(server.bodies[1].get("continue_final_message")) == bool(header)
    assert server.bodies[1]["max_tokens"] < 850
    client.close() if sync else await client.close()


async def test_retry_stream_says_to_discard_when_no_join_can_be_had():
    texts = iter([LATE_LOOP.text, *[PROSE[::-1]] * 3, GOOD])

    async def open_stream(sampling):
        sampling.messages(MESSAGES)
        for word in next(texts).split(" "):
            await asyncio.sleep(0)
            yield word + " "

    items = await drain(retry_stream(open_stream))
    (cut,) = [index for index, item in enumerate(items) if isinstance(item, RepetitionDetected)]
    assert LATE_LOOP.text.startswith("".join(items[:cut]))
    assert "".join(items[cut + 1 :]).strip() == GOOD


@pytest.mark.parametrize("streamed", [False, True])
def test_a_later_request_refers_to_the_stored_response_that_has_no_loop(streamed, server):
    loops_once(server)
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client:
        answer = client.responses.create(model="m", input="x", stream=streamed)
        response = list(answer)[-1].response if streamed else answer
    with sdk(openai.OpenAI, server, ladder=Ladder()) as another_client:
        another_client.responses.create(model="m", input="And then?", previous_response_id=response.id)
    assert server.bodies[-1]["previous_response_id"] == response.antiloop["stored_as"] == "resp_2"


def test_an_id_that_the_server_gives_out_again_is_its_own(server):
    loops_once(server)
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client:
        list(client.responses.create(model="m", input="x", stream=True))
        server.choose = None
        server.script(HEALTHY)
        name = list(client.responses.create(model="m", input="x", stream=True))[-1].response.id
        client.responses.create(model="m", input="And then?", previous_response_id=name)
    assert server.bodies[-1]["previous_response_id"] == name == "resp_1"


def test_a_server_that_streams_no_usage_gets_one_estimate_and_then_gives_its_own(server):
    server.script(Reply(PROSE, streams_usage=False))
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client:
        first, second = (client.chat.completions.create(model="m", messages=MESSAGES).usage for _ in range(2))
    assert (first.estimated, first.prompt_tokens, first.completion_tokens) == (True, 1, len(tokens(PROSE)))
    assert first.total_tokens == first.prompt_tokens + first.completion_tokens
    assert (second.prompt_tokens, second.completion_tokens, second.model_extra) == (USAGE_IN, USAGE_OUT, {})
    assert [bool(body.get("stream")) for body in server.bodies] == [True, False]


def test_a_server_that_never_reports_usage_is_still_cut_early(server):
    whole = {**chat_whole(HEALTHY, {"model": "m"}, 1), "usage": None}
    server.script(replace(HEALTHY, streams_usage=False, whole=whole))
    with sdk(openai.OpenAI, server) as client:
        usages = [client.chat.completions.create(model="m", messages=MESSAGES).usage for _ in range(3)]
        server.script(LATE_LOOP)
        with pytest.raises(RepetitionError):
            client.chat.completions.create(model="m", messages=MESSAGES)
    assert usages[1:] == [None, None]
    assert server.requests[0].was_cut()


def test_a_guard_around_a_guarded_clients_stream_judges_nothing_again(server, service, events):
    server.script(Reply(LOOP))
    with sdk(openai.OpenAI, server, service=service, on_loop="observe") as client:
        source = client.chat.completions.create(model="m", messages=MESSAGES, stream=True)
        list(stream := guard_sync(source, service=service, on_loop="observe"))
    assert events == [stream.event]


def test_a_failed_join_is_tried_again_with_another_seed(server):
    server.script(LATE_LOOP, HEALTHY)
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client, pytest.raises(RepetitionError):
        list(client.chat.completions.create(model="m", messages=MESSAGES, stream=True, seed=7, temperature=0))
    assert [body["seed"] for body in server.bodies] == [7, 7, 8, 9]


def text_and_then_a_looping_call(server):
    server.script(Reply("I will look.", args=LOOPING_ARGS), Reply("One moment.", args='{"query": "tides"}'))


def test_a_preamble_that_is_left_out_is_not_in_the_final_response(server):
    text_and_then_a_looping_call(server)
    with sdk(openai.OpenAI, server, ladder=Ladder()) as client, client.responses.stream(model="m", input="x") as stream:
        shown = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()
    assert shown == final.output_text == "I will look."
    assert [item.type for item in final.output] == ["message", "function_call"]


def test_a_preamble_that_is_left_out_leaves_no_empty_block(server):
    text_and_then_a_looping_call(server)
    client = guard_client(anthropic.Anthropic(base_url=server.url, api_key="none"), ladder=Ladder())
    with client, client.messages.stream(model="m", messages=MESSAGES, max_tokens=3000) as stream:
        text, call = stream.get_final_message().content
    assert (text.text, call.input) == ("I will look.", {"query": "tides"})

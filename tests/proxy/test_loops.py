"""Loops behind the proxy, as each provider's own SDK sees them. The SDKs keep their own retries."""

import asyncio
import json
import math
from dataclasses import replace

import anthropic
import httpx2
import ollama
import openai
import pytest
from google import genai

from antiloop import Ladder
from tests.proxy.servers import CHAT, CHAT_PATH, MESSAGES, wait_for
from tests.support.protocols import Reply
from tests.support.samples import GOOD, HEALTHY, PROSE, UNIT, assert_one_answer, loops_once

QUESTION = MESSAGES[0]["content"]
QUICK_LOOP = Reply(PROSE + UNIT * 40, stall_after=350)
"""It never ends, so it shows whether the proxy closes the connection."""


def chat(url, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        answer = client.chat.completions.create(**CHAT, stream=stream)
        if stream:
            return "".join(choice.delta.content or "" for chunk in answer for choice in chunk.choices)
        return answer.choices[0].message.content


def responses(url, stream):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        answer = client.responses.create(model="local", input=QUESTION, temperature=0, stream=stream)
        if stream:
            return "".join(event.delta for event in answer if event.type == "response.output_text.delta")
        return answer.output_text


def messages(url, stream):
    with anthropic.Anthropic(base_url=url, api_key="none") as client:
        answer = client.messages.create(model="local", messages=MESSAGES, max_tokens=4000, stream=stream)
        if stream:
            return "".join(event.delta.text for event in answer if event.type == "content_block_delta")
        return "".join(block.text for block in answer.content)


def ollama_chat(url, stream):
    with ollama.Client(url) as client:
        answer = client.chat("local", MESSAGES, stream=stream)
        return "".join(part.message.content for part in (answer if stream else [answer]))


def gemini(url, stream):
    options = {"base_url": url, "retry_options": {"attempts": 3}, "client_args": {"verify": False}}
    with genai.Client(api_key="none", http_options=options) as client:
        call = client.models.generate_content_stream if stream else client.models.generate_content
        answer = call(model="gemini-2.0-flash", contents=QUESTION)
        return "".join(part.text or "" for part in (answer if stream else [answer]))


ERRORS = {
    chat: openai.APIError,
    responses: openai.APIError,
    messages: anthropic.APIStatusError,
    ollama_chat: ollama.ResponseError,
    gemini: genai.errors.ClientError,
}
each_sdk = pytest.mark.parametrize("ask", ERRORS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])


@each_sdk
@streamed_or_not
def test_a_loop_comes_back_as_one_answer(proxy, server, service, events, ask, stream):
    loops_once(server, QUICK_LOOP)
    assert_one_answer(ask(proxy(server.url, service=service), stream))
    assert [request.was_cut() for request in server.requests] == [True, False]
    assert [event.action for event in events] == ["retried"]


@each_sdk
@streamed_or_not
def test_when_the_ladder_runs_out_the_sdk_raises_and_does_not_retry(proxy, server, ask, stream):
    server.script(QUICK_LOOP)
    with pytest.raises(ERRORS[ask], match="The model repeated itself") as raised:
        ask(proxy(server.url, ladder=Ladder(max_retries=0)), stream)
    assert [request.was_cut() for request in server.requests] == [True]
    assert UNIT.strip() not in str(raised.value)


@streamed_or_not
def test_a_healthy_answer_is_the_same_as_without_the_proxy(proxy, server, client, stream):
    bodies = []
    for url in (server.url, proxy(server.url)):
        server.script(Reply(PROSE, args='{"day": "Monday"}'))
        bodies.append(client.post(url + CHAT_PATH, json={**CHAT, "stream": stream}).text)
    direct, relayed = bodies if stream else map(json.loads, bodies)
    assert relayed == direct


def test_a_loop_in_a_compressed_stream_is_resumed(proxy, server):
    loops_once(server, replace(QUICK_LOOP, gzip=True), gzip=True)
    assert_one_answer(chat(proxy(server.url), stream=True))


def test_a_cut_during_a_backlog_leaves_nothing_in_the_pool(proxy, app_server, server, monkeypatch):
    """On an overloaded event loop, whatever a close waits for comes after its time limit."""
    monkeypatch.setattr("antiloop._drivers.closing.CLOSE_SECONDS", 0)
    monkeypatch.setattr("antiloop.proxy._AT_HAND_SECONDS", math.inf)
    loops_once(server, QUICK_LOOP)
    url = proxy(server.url)
    pool = app_server.app.default._transport.inner._pool
    assert_one_answer(chat(url, stream=False))
    assert (server.requests[0].was_cut(), pool._requests) == (True, [])


def test_a_retry_that_fails_is_an_error_in_the_stream(proxy, server):
    server.script(QUICK_LOOP, Reply(status=503))
    with pytest.raises(openai.APIError, match="HTTP 503"):
        chat(proxy(server.url), stream=True)


@streamed_or_not
def test_observing_reports_and_changes_nothing(proxy, server, service, events, stream):
    server.script(Reply(text := PROSE + UNIT * 60))
    assert chat(proxy(server.url, service=service, on_loop="observe"), stream) == text
    assert server.bodies == [{**CHAT, "stream": stream}]
    assert [event.action for event in events] == ["observed"]


def test_a_client_that_leaves_while_text_is_held_stops_the_generation(proxy, server, service, client, no_gc):
    server.script(Reply(PROSE + UNIT * 5, stall_after=115))
    url = proxy(server.url, service=service) + CHAT_PATH
    with client.stream("POST", url, json={**CHAT, "stream": True}):
        wait_for(lambda: server.requests[0].sent.count(b"data:") == 115)
    wait_for(lambda: not service.active)
    assert [request.was_cut() for request in server.requests] == [True]


def test_a_request_does_not_depend_on_earlier_ones(proxy, server):
    url = proxy(server.url)
    server.choose = lambda body: Reply(status=400) if body["stream"] else HEALTHY
    assert [chat(url, stream=False) for _ in range(2)] == [GOOD, GOOD]
    assert server.bodies[2:] == server.bodies[:2]


def test_a_conversation_goes_on_from_the_stored_response_that_has_no_loop(proxy, server):
    loops_once(server, QUICK_LOOP)
    with openai.OpenAI(base_url=f"{proxy(server.url)}/v1", api_key="none") as client:
        name = list(client.responses.create(model="local", input=QUESTION, stream=True))[-1].response.id
        client.responses.create(model="local", input="And then?", previous_response_id=name)
    assert (name, server.bodies[-1]["previous_response_id"]) == ("resp_1", "resp_2")


def test_usage_is_not_lost_when_the_upstream_streams_none(proxy, server, client):
    server.script(replace(HEALTHY, streams_usage=False))
    url = proxy(server.url) + CHAT_PATH
    first, second = (client.post(url, json=CHAT).json()["usage"] for _ in range(2))
    assert first["estimated"]
    assert second == client.post(server.url + CHAT_PATH, json=CHAT).json()["usage"]


async def test_streams_do_not_queue_for_a_connection(proxy, server):
    count = 110  # A pool holds 100 by default.
    server.script(replace(HEALTHY, stall_after=2))
    url, limits = proxy(server.url) + CHAT_PATH, httpx2.Limits(max_connections=None)
    async with httpx2.AsyncClient(trust_env=False, limits=limits, timeout=20) as client:
        request = client.build_request("POST", url, json={**CHAT, "stream": True})
        opened = await asyncio.gather(*(client.send(request, stream=True) for _ in range(count)))
        assert sum(not request.over.is_set() for request in server.requests) == count
        for response in opened:
            await response.aclose()


def test_a_fault_in_the_guard_is_an_error_and_its_message_is_not_logged(proxy, server, client, monkeypatch, caplog):
    async def fail(self, request):
        raise ValueError(request.content)

    monkeypatch.setattr("antiloop.proxy.Transport.handle_async_request", fail)
    response = client.post(proxy(server.url) + CHAT_PATH, json=CHAT)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "proxy_error")
    assert "raised ValueError" in caplog.text
    assert QUESTION not in caplog.text + response.text

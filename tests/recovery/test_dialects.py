"""What some servers add to an API does not change a healthy answer, nor spoil a recovered one."""

import json
from itertools import accumulate

import anthropic
import httpx2
import openai
import pytest

from antiloop import Ladder, RepetitionDetected, Sampling, retry_stream_sync
from antiloop._drivers import replies
from antiloop.http import guard_client
from tests.recovery.test_transport import MESSAGES, REQUESTS
from tests.recovery.test_wrong_cuts import SONG, singing
from tests.support import protocols
from tests.support.protocols import ENDPOINTS, Reply, frame, tokens
from tests.support.samples import GOOD, LATE_LOOP, PROSE, REST, assert_one_answer, going_on, loops_once, quoted_in

CHAT, RESPONSES, CLAUDE = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def exchange(path, choose, change=list, **fields):
    """The documents that a guarded client gets, and its requests. `change` edits the documents of each reply."""
    bodies = []

    def answer(request):
        bodies.append(body := json.loads(request.content))
        stream = next(pair[0] for ending, pair in ENDPOINTS.items() if path.endswith(ending))
        documents = [item for item in stream(choose(body, len(bodies)), body, len(bodies)) if isinstance(item, dict)]
        kind = "application/x-ndjson" if "/api/" in path else "text/event-stream"
        return httpx2.Response(200, headers={"content-type": kind}, content=(frame(d, path) for d in change(documents)))

    with guard_client(httpx2.Client(transport=httpx2.MockTransport(answer)), ladder=Ladder()) as client:
        lines = client.post(f"http://127.0.0.1{path}", json={**REQUESTS[path], "stream": True, **fields}).iter_lines()
        return [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line], bodies


def looping_once(body, number):
    return LATE_LOOP if number == 1 else going_on(body)


def chat_text(documents, key="content"):
    return "".join(choice["delta"].get(key) or "" for document in documents for choice in document["choices"])


def test_a_running_message_beside_each_delta_is_not_folded_in():
    def with_messages(documents):
        for document, text in zip(documents, accumulate(chat_text([d]) for d in documents), strict=True):
            yield {**document, "choices": [{"message": {"content": text}, **choice} for choice in document["choices"]]}

    (whole,), _ = exchange(CHAT, lambda *_: Reply(GOOD), with_messages, stream=False)
    assert whole["choices"][0]["message"]["content"] == GOOD


def test_a_heartbeat_has_a_delta_although_the_chunks_also_have_text(monkeypatch):
    def with_text(documents):
        return [{**d, "choices": [{"text": "", **choice} for choice in d["choices"]]} for d in documents]

    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", -1)
    documents, _ = exchange(CHAT, lambda *_: Reply(args='{"query": "tides"}'), with_text)
    assert [document["choices"][0]["delta"] for document in documents].count({}) > 1


def test_a_refusal_is_joined_like_any_text():
    documents, _ = exchange(CHAT, lambda *args: Reply(refusal=looping_once(*args).text))
    assert_one_answer(chat_text(documents, "refusal"))


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_in_the_text_that_quotes_the_instruction_is_left_out(opening):
    def choose(body, number):
        words = quoted_in(body["messages"][-1]["content"])
        thought = f'{opening}I must start with "{words}" and write only the rest.</think>\n'
        return Reply(thought + words + REST if words else f"{opening}</think>{LATE_LOOP.text}")

    kept, rest, after = chat_text(exchange(CHAT, choose)[0]).partition(REST)
    assert (rest, after) == (REST, "")
    assert f"{opening}</think>{LATE_LOOP.text}".startswith(kept) and PROSE in kept


def test_an_emoji_that_is_split_over_two_tokens(monkeypatch):
    def halves(text):
        data = text.encode("utf-16-be", "surrogatepass")
        return [chr(int.from_bytes(data[at : at + 2])) for at in range(0, len(data), 2)]

    monkeypatch.setattr(protocols, "tokens", halves)
    song = SONG.replace("boat", "🚣 boat")
    text = chat_text(exchange(CHAT, lambda body, _: singing(song)(body), temperature=0)[0])
    assert text.encode("utf-16", "surrogatepass").decode("utf-16") == song


def test_a_retrys_token_limit_stays_above_the_budget_for_thinking():
    _, bodies = exchange(CLAUDE, looping_once, thinking={"type": "enabled", "budget_tokens": 890})
    assert [body["max_tokens"] for body in bodies] == [900, 891]


def test_code_between_a_prompt_and_a_suffix_goes_on_from_a_longer_prompt():
    documents, bodies = exchange(
        "/api/generate", lambda _, number: Reply(REST) if number > 1 else LATE_LOOP, suffix="}"
    )
    assert_one_answer(text := "".join(document["response"] for document in documents))
    assert ("x" + text).startswith(bodies[1]["prompt"])


def after_item(kind):
    def change(documents):
        item = {"output_index": 9, "item": {"type": kind, "id": kind}}
        events = [{"type": f"response.output_item.{stage}", **item} for stage in ("added", "done")]
        return [documents[0], *events, *documents[1:]]

    return change


def responses_text(documents):
    return "".join(event["delta"] for event in documents if event["type"] == "response.output_text.delta")


def test_after_a_hosted_tool_a_stream_is_given_patience_instead_of_a_retry():
    documents, bodies = exchange(RESPONSES, lambda *_: Reply(SONG), after_item("web_search_call"))
    assert (responses_text(documents), len(bodies)) == (SONG, 1)


def test_an_item_that_runs_no_tool_does_not_prevent_a_retry():
    documents, _ = exchange(RESPONSES, looping_once, after_item("mcp_list_tools"))
    assert_one_answer(responses_text(documents))
    assert [item["type"] for item in documents[-1]["response"]["output"]] == ["mcp_list_tools", "message"]


def test_the_citations_of_both_attempts_point_at_their_words():
    def with_citation(documents):
        text = responses_text(documents)
        word = "ferry" if "ferry" in text else "chart"
        annotation = {"title": word, "start_index": text.index(word), "end_index": text.index(word) + len(word)}
        first = next(at for at, event in enumerate(documents) if event["type"] == "response.output_text.delta")
        at = first + len(tokens(text[: annotation["end_index"]]))
        added = {**documents[first], "type": "response.output_text.annotation.added", "annotation": annotation}
        del added["delta"]
        for event in documents:
            if event["type"] == "response.content_part.done":
                event["part"] = {**event["part"], "annotations": [annotation]}
        return [*documents[:at], added, *documents[at:]]

    documents, _ = exchange(RESPONSES, looping_once, with_citation)
    (part,) = documents[-1]["response"]["output"][0]["content"]
    assert [event["annotation"] for event in documents if "annotation" in event] == part["annotations"]
    assert [part["text"][note["start_index"] : note["end_index"]] for note in part["annotations"]] == ["ferry", "chart"]


@pytest.mark.parametrize("package", [openai, anthropic], ids=["openai", "anthropic"])
def test_retry_stream_starts_an_sdks_stream_helper_again(package, server):
    def open_stream(sampling):
        helpers = client.chat.completions if package is openai else client.messages
        with helpers.stream(messages=sampling.messages(MESSAGES), model="m", max_tokens=900) as stream:
            yield from stream

    loops_once(server)
    texts = []
    url = f"{server.url}/v1" if package is openai else server.url
    with package.Client(base_url=url, api_key="none") as client:
        for event in retry_stream_sync(open_stream):
            if isinstance(event, RepetitionDetected):
                texts = []
            elif event.type in ("content.delta", "text"):
                texts.append(event.delta if package is openai else event.text)
    assert "".join(texts) == GOOD


def test_retry_stream_ends_a_responses_stream_with_the_whole_text(server):
    def open_stream(sampling):
        return client.responses.create(input=sampling.messages(MESSAGES), stream=True, **sampling.kwargs())

    loops_once(server)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        events = list(retry_stream_sync(open_stream, sampling=Sampling(model="m", provider="openai-responses")))
    assert_one_answer(text := "".join(event.delta for event in events if event.type == "response.output_text.delta"))
    assert events[-1].response.output_text == text

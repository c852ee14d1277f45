"""However a server's bytes are split, healthy ones arrive unchanged, and a loop becomes one answer."""

import json
import random

import httpx2
import pytest

from antiloop import Ladder
from antiloop._formats import read
from antiloop.http import guard_client
from tests.recovery.test_transport import REQUESTS
from tests.support.protocols import ENDPOINTS, Reply, frame
from tests.support.samples import PROSE, REST, UNIT, going_on, quoted_in, turns_of

ODD = ' Le "phare" est \\ là:\t灯台 🌊\n'


def post(path, streamed, choose, chance):
    """Returns what the guarded client got, and what the server sent first."""
    sent, newline = [], chance.choice([b"\n", b"\r\n"])
    sizes = chance.choice([None, (1, 40), (200, 3000)])

    def answer(request):
        body = json.loads(request.content)
        stream = next(pair[0] for ending, pair in ENDPOINTS.items() if request.url.path.endswith(ending))
        events = [frame(event, path).replace(b"\n", newline) for event in stream(choose(body, sent), body, len(sent))]
        if "/api/" not in path:
            events.insert(chance.randrange(len(events)), b": keep-alive" + newline * 2)
        sent.append(data := b"".join(events))
        if sizes:
            events = []
            while data:
                size = chance.randint(*sizes)
                events, data = [*events, data[:size]], data[size:]
        kind = "application/x-ndjson" if "/api/" in path else "text/event-stream"
        return httpx2.Response(200, headers={"content-type": kind}, content=iter(events))

    url = path.replace(":generate", ":streamGenerate") if streamed else path
    with guard_client(httpx2.Client(transport=httpx2.MockTransport(answer)), ladder=Ladder()) as client:
        return client.post(f"http://127.0.0.1{url}", json={**REQUESTS[path], "stream": streamed}), sent[0]


class Text:
    def __init__(self):
        self.text = ""

    def add(self, name, text, choice=0):
        self.text += text * (name == "text")

    def __getattr__(self, name):
        return lambda *args: None


def text_of(response):
    sink = Text()
    for line in response.content.splitlines():
        if b"{" in line:
            assert read(json.loads(line.removeprefix(b"data: ")), sink)
    return sink.text


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_any_splitting(path, streamed):
    for seed in range(6):
        chance = random.Random(f"{path} {seed}")
        good = ODD + PROSE + PROSE[::-1][: chance.randrange(300)] + " "
        healthy = Reply(good + ODD, reasoning=ODD * chance.randrange(2))
        response, original = post(path, streamed, lambda body, sent, reply=healthy: reply, chance)
        assert text_of(response) == healthy.text
        # A comment may overtake text that is being held.
        assert not streamed or sorted(response.content.splitlines()) == sorted(original.splitlines())

        def choose(body, sent, first=Reply(good + UNIT * 40)):  # noqa: B008
            return going_on(body, restart=Reply(REST)) if sent else first

        text = text_of(post(path, streamed, choose, chance)[0])
        kept = text.removesuffix(REST.strip()).rstrip()
        assert text.endswith(REST.strip()) and kept.startswith(good.rstrip())
        assert (good + UNIT * 4).startswith(kept)


UNITS = [
    UNIT,
    "0, ",
    '"n/a", ',
    "Hip hip hooray! ",
    '    assert check("a") == "b"\n',
    "春眠不觉晓，处处闻啼鸟。",
    "🌊🎉 ",
]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"])
def test_a_model_that_always_goes_on_correctly_gives_the_exact_document(path):
    for seed in range(12):
        chance = random.Random(f"{path} {seed}")
        unit = chance.choice(UNITS)
        start, end = chance.choice(["", "\n", "Here:\n", PROSE]), chance.choice(["", "\n", REST])
        document = start + unit * (chance.randrange(900, 2000) // len(unit)) + end

        def choose(body, sent, document=document):
            turns = turns_of(body)
            said = next((text for role, text in turns if role == "assistant"), "")
            return Reply(quoted_in(turns[-1][1]) + document[len(said) :])

        assert text_of(post(path, True, choose, chance)[0]) == document

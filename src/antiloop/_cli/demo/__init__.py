"""`antiloop demo`: one answer that flows on through a loop, with the cut marked beside it.

The request goes through `guard_client` either way. Without a server, recorded tokens stand in for its responses.
"""

import argparse
import json
import logging
import os
import re
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import anyio
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from antiloop._cli.terminal import printable
from antiloop._core.events import RepetitionDetected, RepetitionError
from antiloop._core.ladder import Ladder
from antiloop._core.service import DetectorService
from antiloop.http import guard_client

if TYPE_CHECKING:
    import httpx2

_REPLAY_URL = "http://recording.invalid/v1"
_REPLAY_DELAY = 0.02
_TIMEOUT = 120
_MARK = " <- loop cut"
_RESUMED = Style(color="green")
_MAX_WIDTH = 90
_LONGEST_WORD = 20
_WORDS = re.compile(rf"\s|\S{{1,{_LONGEST_WORD}}}")
_QUOTED = 45
_QUOTED_ENDING = 30
_SETTINGS = {"temperature", "presence_penalty", "repeat_penalty", "instruction"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base-url",
        help="run live against this OpenAI-compatible server, such as http://127.0.0.1:8080/v1; "
        "a key, if it needs one, goes in ANTILOOP_API_KEY",
    )
    parser.add_argument("--model", help="the model's name on that server")
    parser.add_argument("--prompt", help="what to ask it, instead of the recorded prompt")


def run(args: argparse.Namespace) -> int:
    # Imported here so that the other commands start without an HTTP client.
    import httpx2

    console, errors = Console(highlight=False, soft_wrap=True), Console(stderr=True, soft_wrap=True)
    if not args.base_url and (args.model or args.prompt):
        errors.print(Text("antiloop demo: --model and --prompt need --base-url"))
        return 2
    recording = json.loads(files(__package__).joinpath("recording.json").read_text(encoding="utf-8"))
    prompt = args.prompt or recording["prompt"]
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "stream": True}
    if args.model:
        body["model"] = args.model
    if args.base_url:
        title, transport = f"Live from {args.base_url}", None
    else:
        title = f"Replay of real, recorded output of {recording['model']}. No model is running."
        attempts, delay = iter(recording["attempts"]), _REPLAY_DELAY if console.is_terminal else 0
        headers = {"content-type": "text/event-stream", "server": "llama.cpp"}
        transport = httpx2.MockTransport(
            lambda request: httpx2.Response(200, headers=headers, content=_replay(next(attempts), request, delay))
        )
    console.print(Text(printable(title), "bold"), Text(f"Prompt: {printable(prompt)}\n"), sep="\n")
    # Without any handler, Python would print each loop's log line into the middle of the answer.
    logging.getLogger("antiloop").addHandler(logging.NullHandler())
    key = os.environ.get("ANTILOOP_API_KEY")
    try:
        client = httpx2.AsyncClient(
            base_url=args.base_url or _REPLAY_URL,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=_TIMEOUT,
            transport=transport,
        )
        return anyio.run(_show, console, client, body)
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, KeyError) as error:
        reason = str(error) or type(error).__name__
        errors.print(Text(printable(f"antiloop demo: no answer from {args.base_url}: {reason}")))
        return 2


async def _replay(attempt: dict[str, Any], request: "httpx2.Request", delay: float) -> AsyncIterator[bytes]:
    """The recorded answer from the end of the request's prefix on, which need not be just where it was recorded."""
    skip = sum(len(message["content"]) for message in json.loads(request.content)["messages"][1:])
    choices: list[dict[str, Any]] = []
    for token in (attempt["prefix"], *attempt["tokens"]):
        choices.append({"delta": {"content": token[skip:]}})
        skip = max(0, skip - len(token))
    for choice in (*choices, {"delta": {}, "finish_reason": attempt["ending"]}):
        await anyio.sleep(delay)
        chunk = {"object": "chat.completion.chunk", "choices": [{"index": 0, **choice}]}
        yield f"data: {json.dumps(chunk)}\n\n".encode()


async def _ask(client: "httpx2.AsyncClient", body: dict[str, Any]) -> AsyncIterator[str]:
    """An ordinary reader of a chat stream, which knows nothing of loops or retries."""
    import httpx2

    async with client, client.stream("POST", "chat/completions", json=body) as response:
        async for event in httpx2.EventSource(response.raise_for_status()):
            if event.data == "[DONE]":
                continue
            chunk = json.loads(event.data)
            if "error" in chunk:
                raise httpx2.HTTPError(str(chunk["error"]))
            for choice in chunk.get("choices") or ():
                yield choice["delta"].get("content") or ""


async def _show(console: Console, client: "httpx2.AsyncClient", body: dict[str, Any]) -> int:
    service, answer = DetectorService(), _Printer(console)
    events = service.events()

    async def note_cuts() -> None:
        while len(answer.cuts) < service.stats().loops:
            answer.cuts.append(await anext(events))

    status = 0
    try:
        async for text in _ask(guard_client(client, ladder=Ladder(), service=service), body):
            await note_cuts()
            answer.write(text)
    except RepetitionError:
        status = 1
    finally:
        answer.write("", is_last=True)
    await note_cuts()
    for event in answer.cuts:
        _explain(console, event, answer.text)
    if status:
        outcome = Text(f"No recovery in {service.stats().retries + 1} attempts: RepetitionError is raised.", "bold red")
    elif answer.cuts:
        outcome = Text(f"Recovered on attempt {service.stats().retries + 1}, in one unbroken stream.", "bold green")
    else:
        outcome = Text("The model did not loop, so nothing was cut.", "bold green")
    console.print(Text("\n") + outcome)
    return status


class _Printer:
    """Prints the model's text and nothing within it. A terminal also gets a margin, where each cut is marked."""

    def __init__(self, console: Console) -> None:
        self.text = ""
        self.cuts: list[RepetitionDetected] = []
        self._console = console
        self._width = min(console.width - len(_MARK) - 1, _MAX_WIDTH)
        self._has_margin = console.is_terminal and self._width >= _LONGEST_WORD
        self._printed = 0
        self._row = ""
        self._marked = 0
        """How many of the cuts have their mark."""

    def write(self, text: str, *, is_last: bool = False) -> None:
        self.text += text
        words = _WORDS.findall(self.text, self._printed)
        # The last word may be incomplete, and then it is not known whether it fits the row.
        for word in words if is_last else words[:-1]:
            self._print(word)
            self._printed += len(word)
        if is_last and self._row:
            self._end_row()

    def _print(self, word: str) -> None:
        shown = printable(word, keep_layout=True)
        is_full = self._has_margin and cell_len((self._row + shown).expandtabs()) > self._width
        if word == "\n" or is_full:
            self._end_row()
            if word.isspace():
                return
        is_resumed = self.cuts and self._printed >= self.cuts[0].kept
        # Printed as a segment, since rich would turn the tabs of a Text into spaces.
        self._console.print(Segments([Segment(shown, _RESUMED if is_resumed else None)]), end="")
        self._row += shown

    def _end_row(self) -> None:
        passed = sum(event.kept <= self._printed for event in self.cuts)
        if self._has_margin and passed > self._marked:
            gap = " " * (self._width - cell_len(self._row.expandtabs()))
            self._console.print(Text(gap + _MARK, "bold red"), end="")
        self._console.print()
        self._row, self._marked = "", passed


def _explain(console: Console, event: RepetitionDetected, answer: str) -> None:
    facts = {"repeating": f"{_quoted(event.sample)}, {event.repeats} times"}
    if event.will_retry and event.suggested:
        settings = event.suggested.model_dump(include=_SETTINGS, exclude_none=True)
        if event.channel == "text":
            ending = " ".join(answer[: event.kept].split())[-_QUOTED_ENDING:]
            facts["kept"] = f"{event.kept} characters" + (f', up to "...{ending}"' if ending else "")
            facts["never shown"] = f"{event.detected_at - event.kept} characters"
        facts["went on with"] = ", ".join(f"{name} {value}" for name, value in settings.items())
    heading = (
        f"\nAttempt {event.attempt} was cut after {event.detected_at} characters of {event.channel} ({event.kind})."
    )
    console.print(Text(heading, "bold red"))
    for name, fact in facts.items():
        console.print(Text.assemble((f"  {name:14}", "dim"), printable(fact)))


def _quoted(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text}"' if len(text) <= _QUOTED else f'"{text[:_QUOTED]}..."'

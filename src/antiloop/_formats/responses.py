"""OpenAI's Responses API.

A response is a list of items, and a message or a reasoning item is a list of parts. The stream opens and closes each,
and every closing event repeats the full text, so those are what a splice has to put right.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from antiloop._core.call import Sink
from antiloop._core.events import RECOVERY_KEY, Usage
from antiloop._core.recovery import Holding
from antiloop._core.sampling import Continuation, Sampling
from antiloop._detection.policy import ChannelName
from antiloop._formats import base
from antiloop._formats.base import CUT_SIGNATURE, Json, arguments_text, fields, put, read_content

_DELTA_CHANNELS: dict[object, ChannelName] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.audio.transcript.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}
_ITEM_CHANNELS: dict[object, ChannelName] = {"message": "text", "reasoning": "reasoning"}
_REPEATABLE = frozenset({*_ITEM_CHANNELS, "mcp_list_tools", "compaction"})
"""Items that run no tool, so that another attempt may make them again."""
_CLIENT_CALLS = frozenset(
    {"function_call", "custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call"}
)
_ARGUMENT_KEYS = ("arguments", "input", "code", "action", "operation")
_ANNOTATION = "response.output_text.annotation.added"
_ENDINGS = frozenset({"response.completed", "response.incomplete", "response.failed"})
_OPENINGS = frozenset({"response.created", "response.queued", "response.in_progress"})


def _place(event: Mapping[str, Any]) -> Any:
    """Which item an event is about. llama.cpp sends only its id."""
    index = event.get("output_index")
    return event.get("item_id") or fields(event.get("item") or {}).get("id") if index is None else index


def _finished_part(part: Json, text: str, annotations: list[Json]) -> Json:
    return {**part, "text": text, **({"annotations": annotations} if annotations else {})}


def _moved(annotation: Json, whole: str, own: str) -> Json:
    """An annotation of an attempt's `own` text, with its offsets in the `whole` text, which ends in the same way."""
    offsets = (name for name in ("index", "start_index", "end_index") if isinstance(annotation.get(name), int))
    return {**annotation, **{name: max(0, annotation[name] + len(whole) - len(own)) for name in offsets}}


def put_whole_text(event: Any, text: str) -> None:
    """Give a closing event, which has one attempt's text of a message, the text of all the attempts."""
    found = fields(event)
    items = fields(found.get("response") or {}).get("output") or [found.get("item") or {}]
    parts = [found.get("part") or {}, *(part for item in items for part in fields(item).get("content") or ())]
    texts = [part for part in parts if fields(part).get("type") == "output_text"]
    for holder in [event] if found.get("type") == "response.output_text.done" else texts if len(texts) == 1 else ():
        put(holder, text=text)


class _Fold(base.Fold):
    def __init__(self) -> None:
        self._response: Json = {}
        self._items: list[Json] = []

    def add(self, document: Json) -> None:
        if document["type"] == "response.output_item.done":
            self._items.append(document["item"])
        self._response = document.get("response") or self._response

    def whole(self) -> Json:
        return {**self._response, "output": self._response.get("output") or self._items}


class _Splice(base.Splice):
    def __init__(self, api: base.Api) -> None:
        super().__init__(api)
        self._opening: Json | None = None
        self._sequence = -1
        self._items: list[Json] = []
        self._item: Json | None = None
        self._part: Json | None = None
        """The events that opened the item and the part that the caller has not had the end of."""
        self._parts: list[Json] = []
        self._text: list[str] = []
        self._annotations: list[Json] = []
        self._earlier_annotations = 0
        """How many of the open part's annotations are from the attempts that were cut."""
        self._unplaced: list[Json] = []
        """This attempt's annotation events. Their offsets are known only once its text is complete."""
        self._places: dict[Any, Json | None] = {}
        """The index and id that each of this attempt's items takes. None drops it."""
        self._continued: Any = None
        """Which of this attempt's items is the message whose closing events must repeat what the caller has had."""
        self._unopened: list[Json] = []
        """The events that open a message which has had no text yet. A join may leave it none."""
        self._is_emptied = False

    def resume(self, cut_usage: Usage, note: Json) -> None:
        super().resume(cut_usage, note)
        self._places, self._continued, self._unopened = {}, None, []
        self._earlier_annotations, self._unplaced = len(self._annotations), []

    def sent(self, document: Json) -> None:
        kind = document.get("type", "")
        self._sequence = document.get("sequence_number", self._sequence)
        if kind in _DELTA_CHANNELS:
            self._text.append(document["delta"])
        elif kind == "response.output_item.added":
            self._item, self._parts, self._text = document, [], []
        elif kind == "response.output_item.done":
            self._items.append(document["item"])
            self._item = self._part = None
        elif kind.endswith("part.added"):
            self._part, self._text, self._annotations, self._earlier_annotations = document, [], [], 0
        elif kind == _ANNOTATION:
            self._annotations.append(document["annotation"])
        elif kind.endswith("part.done"):
            self._parts.append(document["part"])
            self._part = None
        elif kind in _OPENINGS:
            self._opening = document["response"]

    def rewrite(self, document: Json) -> Iterator[Json]:
        for event in self._events_for(document):
            yield self._numbered(event)

    def _numbered(self, event: Json) -> Json:
        return {**event, "sequence_number": self._sequence + 1} if self._sequence >= 0 else event

    def _events_for(self, event: Json) -> Iterator[Json]:
        kind, place = event.get("type", ""), _place(event)
        if kind in _OPENINGS:
            yield from () if self._opening else [event]
        elif kind in _ENDINGS:
            yield from self._close_item()
            first = {key: self._opening[key] for key in ("id", "created_at") if key in (self._opening or {})}  # type: ignore[index]
            note = {**(self.note or {}), "stored_as": event["response"].get("id")}
            response = {**event["response"], **first, "output": self._items, RECOVERY_KEY: note}
            self.api.add_usage(response, self.cut_usage)
            yield {**event, "response": response}
        elif kind == "response.output_item.added":
            yield from self._open_item(event, place)
        elif place not in self._places:
            yield event
        elif moved := self._places[place]:
            event = {**event, **{key: value for key, value in moved.items() if key in event}}
            if place != self._continued:
                yield event
            else:
                yield from self._await_text(event) if self._unopened else self._continue_message(event)

    def _open_item(self, event: Json, place: Any) -> Iterator[Json]:
        kind = event["item"]["type"]
        if self._item and self._item["item"]["type"] == "message" and kind in _REPEATABLE:
            own = {"output_index": len(self._items), "item_id": self._item["item"]["id"]}
            own["content_index"] = (self._part or {}).get("content_index", len(self._parts))
            self._places[place] = own if kind == "message" else None
            self._continued = place if kind == "message" else self._continued
            self._unopened = []
        else:
            yield from self._close_item()
            self._places[place] = moved = {"output_index": len(self._items)}
            if kind == "message":
                self._continued, self._unopened, self._is_emptied = place, [{**event, **moved}], False
            else:
                yield {**event, **moved}

    def _await_text(self, event: Json) -> Iterator[Json]:
        if event["type"].endswith(".added"):
            self._unopened.append(event)
        elif event.get("delta") == "" or (self._is_emptied and not event.get("delta")):
            self._is_emptied = True
        else:
            opening, self._unopened = self._unopened, []
            self._continued = self._continued if event["type"] == "response.output_text.delta" else None
            yield from (*opening, event)

    def _continue_message(self, event: Json) -> Iterator[Json]:
        kind, text = event["type"], "".join(self._text) if event["type"].endswith(".done") else ""
        if kind == "response.output_item.done":
            yield from self._close_item(event["item"].get("status", "completed"))
        elif kind == "response.content_part.done":
            part = event["part"]
            own = [_moved(note, text, part.get("text", text)) for note in part.get("annotations") or ()]
            annotations = [*self._annotations[: self._earlier_annotations], *own]
            yield {**event, "part": _finished_part(part, text, annotations)}
        elif kind == _ANNOTATION:
            self._unplaced.append(event)
        elif kind == "response.output_text.done":
            while self._unplaced:
                added = self._unplaced.pop(0)
                annotation = _moved(added["annotation"], text, event["text"])
                yield {**added, "annotation": annotation, "annotation_index": len(self._annotations)}
            yield {**event, "text": text}
        elif not (kind == "response.content_part.added" and self._part):
            yield event

    def _close_item(self, status: str = "completed") -> Iterator[Json]:
        if self._item is None:
            return
        opened, item, text = self._item, dict(self._item["item"]), "".join(self._text)
        is_summary = bool(self._part and "summary" in self._part["type"])
        if self._part:
            part = _finished_part(self._part["part"], text, self._annotations)
            yield {**self._part, "type": self._part["type"].replace(".added", ".done"), "part": part}
        if item["type"] == "message":
            parts = self._parts or [{"type": "output_text", "text": text, "annotations": []}]
            item |= {"status": status, "content": parts}
        else:
            parts = self._parts or [{"type": "reasoning_text", "text": text}]
            item |= {"summary" if is_summary else "content": parts, "encrypted_content": CUT_SIGNATURE}
        yield {**opened, "type": "response.output_item.done", "item": item}

    def heartbeat(self, held: Json) -> Json | None:
        """It repeats the latest number, since the next belongs to an event that is being held."""
        number = {"sequence_number": self._sequence} if self._sequence >= 0 else {}
        return self._opening and {"type": "response.in_progress", "response": self._opening, **number}


class Responses(base.Api):
    provider = "openai-responses"
    splice = _Splice
    is_stored = True
    history_keys = ("instructions", "input")
    error_statuses = {"rate_limit_exceeded": 429, "invalid_request_error": 400, "invalid_prompt": 400}  # noqa: RUF012

    def read(self, document: Mapping[str, Any], sink: Sink) -> bool:
        kind = document.get("type") or ""
        if channel := _DELTA_CHANNELS.get(kind):
            sink.add(channel, document["delta"])
        elif kind.endswith(".delta") and "audio" not in kind:
            if isinstance(delta := document.get("delta"), str):
                sink.add_arguments(_place(document), delta, None, None)
        elif kind == "response.output_item.added":
            self._read_item({**fields(document["item"]), "content": None, "summary": None}, _place(document), sink)
        elif kind == "response.output_item.done":
            item = fields(document["item"])
            if item.get("type") not in _CLIENT_CALLS and item.get("type") not in _REPEATABLE:
                sink.note_hosted_tool()
        elif kind in _ENDINGS:
            self._read_ending(fields(document["response"]), sink)
        elif "output" in document and not kind.startswith("response."):
            for index, item in enumerate(map(fields, document["output"])):
                self._read_item(item, index, sink)
            self._read_ending(document, sink)
        else:
            return kind.startswith("response.") or kind == "keepalive"
        return True

    def _read_item(self, item: Mapping[str, Any], place: Any, sink: Sink) -> None:
        kind = item.get("type")
        if channel := _ITEM_CHANNELS.get(kind):
            sink.add(channel, "")
            read_content(item.get("content") or item.get("summary"), sink, 0, channel)
        elif str(kind).endswith("_call"):
            arguments = next(filter(None, map(item.get, _ARGUMENT_KEYS)), None)
            text = "" if item.get("status") == "in_progress" and not isinstance(arguments, str) else arguments
            sink.add_arguments(place, arguments_text(text), item.get("name") or kind, item.get("id"))

    def _read_ending(self, response: Mapping[str, Any], sink: Sink) -> None:
        sink.end(fields(response.get("incomplete_details") or {}).get("reason") or response.get("status") or "")

    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        put(document, delta=text)
        return document

    def fold(self, server: str | None) -> base.Fold:
        return _Fold()

    def is_ending(self, document: Json) -> bool:
        return "output" in document

    def add_usage(self, document: Json, usage: Usage) -> None:
        if counts := document.get("usage"):
            read, written = usage.input_tokens, usage.output_tokens
            base.add_counts(counts, input_tokens=read, output_tokens=written, total_tokens=read + written)

    def holding(self, body: Json) -> Holding:
        has_schema = ((body.get("text") or {}).get("format") or {}).get("type", "text") != "text"
        return "answer" if has_schema else "echoes"

    def error(self, message: str, code: str, status: int) -> Json:
        """The event has its fields at the top, and the SDKs raise only if they are under `error` as well."""
        body = super().error(message, code, status)
        return {**body["error"], **body, "type": "error"}

    def labels(self, document: Mapping[str, Any]) -> Json:
        return super().labels(fields(document.get("response") or document))

    def as_stream(self, request: base.Request) -> base.Request | None:
        return None if request.body.get("background") else super().as_stream(request)

    def without_cut_reasoning(self, body: Json) -> Json:
        if isinstance(body["input"], str):
            return body
        return {**body, "input": [item for item in body["input"] if item.get("encrypted_content") != CUT_SIGNATURE]}

    def next_prompt(self, body: Json, sampling: Sampling, continuation: Continuation | None) -> Json:
        items = body.get("input") or []
        history = [{"role": "user", "content": items}] if isinstance(items, str) else items
        items = super().next_prompt({"input": history}, sampling, continuation)["input"]
        if continuation:
            # llama.cpp takes an assistant's message only in its full form, and vLLM continues an incomplete one.
            position = -1 if continuation.prefill else -2
            content = items[position]["content"]
            parts = (
                [{"type": "output_text", "text": content, "annotations": []}] if isinstance(content, str) else content
            )
            status = {"status": "incomplete"} if continuation.prefill else {}
            items[position] = {"type": "message", "role": "assistant", "content": parts, **status}
        return {"input": items}

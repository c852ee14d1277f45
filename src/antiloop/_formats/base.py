"""What every API's module provides, and the shapes that the APIs share.

A *document* is one event of a stream, or a whole response. It is read either as JSON or as an SDK's object for it,
and no SDK is imported. An `Api` reads documents and changes requests. Its `Fold` turns a stream into the response that
an unstreamed request would have had. Its `Splice` makes the stream of a later attempt continue the one that was cut.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from antiloop._core.call import Sink
from antiloop._core.events import RECOVERY_KEY, Usage
from antiloop._core.providers import DIALECTS, PLAIN_PREFILL, Prefill, Provider
from antiloop._core.recovery import Holding
from antiloop._core.sampling import Continuation, Sampling, next_messages
from antiloop._detection.policy import ChannelName

Json = dict[str, Any]

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)
"""What reading a document of an unexpected shape raises."""

CUT_SIGNATURE = "antiloop-cut"
"""Stands where the server's signature would be on reasoning that was cut, so that it can be left out of a history."""


@dataclass(frozen=True)
class Request:
    url: str
    body: Json


def fields(item: Any) -> Mapping[str, Any]:
    """An SDK's object or its JSON, as a mapping. Asking a pydantic model for a missing attribute is slow."""
    if isinstance(item, dict):
        return item
    declared: Json = item.__dict__
    extra = getattr(item, "__pydantic_extra__", None)
    return {**declared, **extra} if extra else declared


def put(item: Any, **values: Any) -> None:
    """Set those of these fields that an SDK's object or its JSON has."""
    for name in values.keys() & fields(item).keys():
        if isinstance(item, dict):
            item[name] = values[name]
        else:
            setattr(item, name, values[name])


_TEXT_BLOCKS = frozenset({"text", "output_text", "text_delta", "text-delta", "refusal"})
_REASONING_BLOCKS = frozenset(
    {"reasoning", "reasoning-delta", "reasoning_text", "summary_text", "reasoning_content", "thinking"}
    | {"thinking_delta", "reasoning.text", "reasoning.summary"}
)
_BLOCK_KEYS = ("text", "refusal", "thinking", "reasoning", "reasoning_content", "summary", "content")


def read_content(content: Any, sink: Sink, choice: Hashable = 0, channel: ChannelName = "text") -> None:
    """A string or a list of blocks. Images, tool calls and unknown blocks hold nothing to read here."""
    if not content:
        return
    if isinstance(content, str):
        sink.add(channel, content, choice)
    elif isinstance(content, list):
        for block in content:
            read_content(block, sink, choice, channel)
    else:
        block = fields(content)
        kind = block.get("type")
        # Bedrock's reasoning block holds a further one that has no type.
        if kind in _TEXT_BLOCKS or kind in _REASONING_BLOCKS or (kind is None and channel == "reasoning"):
            for key in _BLOCK_KEYS:
                read_content(block.get(key), sink, choice, "reasoning" if kind in _REASONING_BLOCKS else channel)


def arguments_text(arguments: Any) -> str:
    """A piece of JSON text, or arguments that are already parsed."""
    if arguments is None or isinstance(arguments, str):
        return arguments or ""
    return json.dumps(arguments, ensure_ascii=False, default=str)


def error_of(document: Mapping[str, Any]) -> Json | None:
    """The error that a document reports, in the form of an error response's body."""
    if document.get("error"):
        return dict(document)
    return {"error": dict(document)} if document.get("type") == "error" else None


_MODEL_ROLES = frozenset({"assistant", "model", "ai", "AIMessageChunk"})
_MODEL_ITEMS = frozenset({"function_call", "custom_tool_call", "reasoning"})
_NOT_TEXT = frozenset(
    {"type", "role", "id", "name", "call_id", "tool_call_id", "tool_use_id", "cache_control", "signature"}
    | {"image_url", "images", "inlineData", "inline_data", "file_data", "input_audio", "base64", "encrypted_content"}
)


def text_of(messages: Any, *, with_answers: bool = False) -> str:
    """The text in messages of any API. The model's own turns excuse no repetition, so they are left out."""
    return "\n".join(_strings(messages, with_answers))


def _strings(value: Any, with_answers: bool) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, with_answers)
    elif isinstance(value, Mapping):
        role, kind = str(value.get("role")), str(value.get("type"))
        if kind != "base64" and (with_answers or not (role in _MODEL_ROLES or kind in _MODEL_ITEMS)):
            yield from _strings([item for key, item in value.items() if key not in _NOT_TEXT], with_answers)


class StreamedText(list[str]):
    """A string that is still being streamed. Adding to a plain one would take quadratic time."""


def joined(value: Any) -> Any:
    """`value` with each `StreamedText` in it made a string."""
    if isinstance(value, StreamedText):
        return "".join(value)
    if isinstance(value, list):
        return [joined(item) for item in value]
    return {key: joined(item) for key, item in value.items()} if isinstance(value, dict) else value


def keep_latest(whole: Json, document: Mapping[str, Any]) -> None:
    """Copy a document's fields, except that an empty value does not replace an earlier one."""
    for key, value in document.items():
        if value or key not in whole:
            whole[key] = value


def add_counts(counts: Json, **more: int) -> None:
    for name, count in more.items():
        counts[name] = (counts.get(name) or 0) + count


class Fold(ABC):
    @abstractmethod
    def add(self, document: Json) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...


class Splice:
    """Is told of each document that the caller is sent, and rewrites those of later attempts to follow on."""

    def __init__(self, api: "Api") -> None:
        self.api = api
        self.cut_usage = Usage()
        self.note: Json | None = None
        """What the ending says about the recovery. None during the first attempt."""

    def resume(self, cut_usage: Usage, note: Json) -> None:
        """The documents from here on are another attempt's."""
        self.cut_usage, self.note = cut_usage, note

    def sent(self, document: Json) -> None:
        pass

    def rewrite(self, document: Json) -> Iterable[Json]:
        """The documents to send in its place. `sent` is called for each before the next one is asked for."""
        self.api.add_usage(document, self.cut_usage)
        if self.api.is_ending(document):
            document[RECOVERY_KEY] = self.note
        return [document]

    def heartbeat(self, held: Json) -> Json | None:
        """A document without content, which keeps the caller's timeouts from firing while others are held."""
        return None


class Api(ABC):
    provider: ClassVar[Provider]
    splice: ClassVar[type[Splice]] = Splice
    is_sse: ClassVar[bool] = True
    """Otherwise the stream is JSON Lines."""
    is_stored: ClassVar[bool] = False
    """Whether a later request can refer to a response by its id."""
    history_keys: ClassVar[tuple[str, ...]] = ("messages",)
    """Where a request has its prompt, the messages last."""
    error_statuses: ClassVar[Mapping[str, int]] = {}

    @abstractmethod
    def read(self, document: Mapping[str, Any], sink: Sink) -> bool | None:
        """False if the document is of an unknown kind."""

    @abstractmethod
    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        """Change a streamed document's text in place, as `recovery.Edit` describes, and return it."""

    @abstractmethod
    def fold(self, server: str | None) -> Fold: ...

    @abstractmethod
    def is_ending(self, document: Json) -> bool: ...

    @abstractmethod
    def add_usage(self, document: Json, usage: Usage) -> None:
        """Add to the counts that a document reports, if it reports any."""

    def lacks_usage(self, whole: Any) -> bool:
        """Whether a response has no counts, on an API whose streams need not have them."""
        return False

    @abstractmethod
    def holding(self, body: Json) -> Holding: ...

    def error(self, message: str, code: str, status: int) -> Json:
        """An error in the form that this API's SDKs raise, as a response's body or as an event."""
        return {"error": {"message": message, "type": code, "code": code, "param": None}}

    def status_of(self, error: Json) -> int:
        """The status with which an unstreamed request would have had this error."""
        detail = error["error"] if isinstance(error["error"], dict) else {}
        code = str(detail.get("code"))
        known = self.error_statuses.get(code) or self.error_statuses.get(str(detail.get("type")))
        return int(code) if code.isdigit() and 400 <= int(code) < 600 else known or 500

    def dump(self, document: Json) -> bytes:
        return json.dumps(document, separators=(",", ":")).encode()

    def encode(self, document: Json) -> bytes:
        """As an event of a stream."""
        data = self.dump(document)
        if not self.is_sse:
            return data + b"\n"
        name = f"event: {document['type']}\n".encode() if "type" in document else b""
        return name + b"data: " + data + b"\n\n"

    def labels(self, document: Mapping[str, Any]) -> Json:
        found = {"message_id": document.get("id") or document.get("item_id"), "model": document.get("model")}
        return {name: value for name, value in found.items() if value}

    def prompt(self, body: Json, *, with_answers: bool = False) -> str:
        return text_of([body.get(key) for key in self.history_keys], with_answers=with_answers)

    def sampling(self, request: Request) -> Sampling:
        return Sampling.read(request.body, provider=self.provider)

    def is_generation(self, body: Json) -> bool:
        """Paths such as `/messages` are common, and a request to any other service must stay as it is."""
        return self.history_keys[-1] in body and ("model" in body or "anthropic_version" in body)

    def is_streamed(self, request: Request) -> bool:
        return bool(request.body.get("stream"))

    def as_stream(self, request: Request) -> Request | None:
        """The same request, streamed. None if its stream could not be folded into the very same response."""
        return Request(request.url, {**request.body, "stream": True})

    def is_resumable(self, body: Json) -> bool:
        return self.holding(body) == "echoes"

    def prefill(self, body: Json, chosen: Prefill | None) -> Prefill | None:
        """How this request is continued, given how the server would continue a chat."""
        last = (body[self.history_keys[-1]] or [None])[-1]
        return PLAIN_PREFILL if isinstance(last, dict) and (last.get("prefix") or last.get("partial")) else chosen

    def without_cut_reasoning(self, body: Json) -> Json:
        """The server would refuse a history with reasoning that it has not signed."""
        return body

    def with_model(self, request: Request, model: str) -> Request:
        # Azure takes the model from the address, and ignores the one in the body.
        before, found, after = request.url.partition("/deployments/")
        url = f"{before}{found}{model}/{after.partition('/')[2]}" if found else request.url
        return Request(url, {**request.body, "model": model})

    def retry(
        self, request: Request, before: Sampling, after: Sampling, continuation: Continuation | None, server: str | None
    ) -> Request:
        """`request`, whose sampling is `before`, changed only as far as `after` and the continuation require."""
        if after.model and after.model != before.model:
            request = self.with_model(request, after.model)
        body = dict(request.body)
        after = after._continuing(continuation)
        for setting in DIALECTS[after.provider].names:
            if (value := getattr(after, setting)) != getattr(before, setting):
                for name in self.names_of(setting, body, after.provider, server):
                    group, _, key = name.rpartition(".")
                    body |= {group: {**(body.get(group) or {}), key: value}} if group else {key: value}
        if after.instruction or continuation:
            body |= self.next_prompt(body, after, continuation)
        return Request(request.url, body)

    def names_of(self, setting: str, body: Json, provider: Provider, server: str | None) -> Iterable[str]:
        """Where a setting goes in the body; a dot marks a nested object."""
        return (name.removeprefix("extra_body.") for name in DIALECTS[provider].names[setting])

    def next_prompt(self, body: Json, sampling: Sampling, continuation: Continuation | None) -> Json:
        """The fields that carry the instruction and the continuation."""
        key = self.history_keys[-1]
        flags = continuation.prefill.request if continuation and continuation.prefill else {}
        return {key: next_messages(body.get(key) or [], sampling, continuation), **flags}

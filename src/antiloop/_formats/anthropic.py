"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import from_json

from antiloop._core.call import Sink
from antiloop._core.events import Usage
from antiloop._core.recovery import Holding
from antiloop._detection.policy import ChannelName
from antiloop._formats import base
from antiloop._formats.base import CUT_SIGNATURE, Json, StreamedText, arguments_text, fields, put, read_content

_CHANNELS: dict[object, ChannelName] = {"text": "text", "thinking": "reasoning"}
_HOSTED_CALLS = frozenset({"server_tool_use", "mcp_tool_use"})
# The last three are the SDK helper's own events, which repeat what the deltas carry.
_PASSIVE_EVENTS = frozenset(
    {"message_start", "message_stop", "content_block_stop", "ping", "input_json", "signature", "citation"}
)


class _Fold(base.Fold):
    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: dict[int, Json] = {}

    def add(self, document: Json) -> None:
        kind = document["type"]
        if kind == "content_block_delta":
            self._add_delta(self._blocks[document["index"]], document["delta"])
        elif kind == "content_block_start":
            self._blocks[document["index"]] = dict(document["content_block"])
        elif kind == "message_start":
            self._message = document["message"]
        elif kind == "message_delta":
            counts = {name: count for name, count in (document.get("usage") or {}).items() if count is not None}
            others = {key: value for key, value in document.items() if key not in ("type", "delta", "usage")}
            self._message |= {**document["delta"], **others, "usage": {**self._message.get("usage", {}), **counts}}

    def _add_delta(self, block: Json, delta: Json) -> None:
        for key, value in delta.items():
            if key == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif key == "type":
                continue
            elif key == "signature" or not isinstance(value, str):
                block[key] = value
            elif type(block.get(key)) is StreamedText:
                block[key].append(value)
            else:
                block[key] = StreamedText([block.get(key) or "", value])

    def whole(self) -> Json:
        blocks = base.joined(list(self._blocks.values()))
        for block in blocks:
            if arguments := block.pop("partial_json", "").strip():
                # Of arguments that the token limit has torn, only the complete values count.
                block["input"] = from_json(arguments.encode(errors="replace"), allow_partial=True)
        return {**self._message, "content": [*(self._message.get("content") or ()), *blocks]}


class _Splice(base.Splice):
    def __init__(self, api: base.Api) -> None:
        super().__init__(api)
        self._has_started = False
        self._blocks = 0
        self._open: str | None = None
        """The kind of the block that the caller has had the start of, and not the end."""
        self._indexes: dict[int, int | None] = {}
        """Where each of this attempt's blocks goes. None drops it."""
        self._input_tokens = 0
        self._unopened: Json | None = None
        """The start of a text block that has had no text yet. The API refuses a history with an empty one."""

    def resume(self, cut_usage: Usage, note: Json) -> None:
        super().resume(cut_usage, note)
        self._indexes, self._unopened = {}, None

    def sent(self, document: Json) -> None:
        kind = document.get("type")
        if kind == "content_block_start":
            self._open, self._blocks = document["content_block"]["type"], self._blocks + 1
        elif kind == "content_block_stop":
            self._open = None
        elif kind == "message_start":
            self._has_started = True

    def rewrite(self, document: Json) -> Iterator[Json]:
        kind = document.get("type")
        if kind == "message_start":
            self._input_tokens = (document["message"].get("usage") or {}).get("input_tokens") or 0
            yield from () if self._has_started else [document]
        elif kind == "content_block_start":
            is_empty = document["content_block"]["type"] == "text" and not document["content_block"].get("text")
            self._unopened = document if is_empty and self._open != "text" else None
            yield from () if self._unopened else self._start_block(document)
        elif "index" in document:
            if self._unopened and any(map(document.get("delta", {}).get, ("text", "citation"))):
                yield from self._start_block(self._unopened)
                self._unopened = None
            if (index := self._indexes.get(document["index"])) is not None:
                yield {**document, "index": index}
        elif kind == "message_delta":
            yield from self._close_block()
            counts = document["usage"] = document.get("usage") or {}
            counts["input_tokens"] = counts.get("input_tokens") or self._input_tokens
            yield from super().rewrite(document)
        else:
            yield document

    def _start_block(self, document: Json) -> Iterator[Json]:
        kind = document["content_block"]["type"]
        if self._open == "text" and kind in ("text", "thinking", "redacted_thinking"):
            self._indexes[document["index"]] = self._blocks - 1 if kind == "text" else None
        else:
            yield from self._close_block()
            self._indexes[document["index"]] = self._blocks
            yield {**document, "index": self._blocks}

    def _close_block(self) -> Iterator[Json]:
        index = self._blocks - 1
        if self._open == "thinking":
            signature = {"type": "signature_delta", "signature": CUT_SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": signature}
        if self._open:
            yield {"type": "content_block_stop", "index": index}

    def heartbeat(self, held: Json) -> Json:
        return {"type": "ping"}


class Anthropic(base.Api):
    provider = "anthropic"
    splice = _Splice
    history_keys = ("system", "messages")
    error_statuses = {"overloaded_error": 529, "rate_limit_error": 429, "invalid_request_error": 400}  # noqa: RUF012

    def read(self, document: Mapping[str, Any], sink: Sink) -> bool:
        kind = document.get("type")
        if kind == "content_block_delta":
            delta = fields(document["delta"])
            if "partial_json" in delta:
                sink.add_arguments(document.get("index"), delta["partial_json"], None, None)
            else:
                read_content(delta, sink)
        elif kind == "content_block_start":
            self._read_block(fields(document["content_block"]), document.get("index"), sink)
        elif kind == "message_delta":
            sink.end(fields(document["delta"]).get("stop_reason"))
        elif "content" in document:
            for index, block in enumerate(document["content"]):
                self._read_block(fields(block), index, sink)
            sink.end(document.get("stop_reason", "end_turn"))
        elif kind in _CHANNELS:
            # With a snapshot it is the SDK helper's echo of a delta, and otherwise a content block.
            read_content(None if "snapshot" in document else document, sink)
        else:
            return kind in _PASSIVE_EVENTS
        return True

    def _read_block(self, block: Mapping[str, Any], index: Any, sink: Sink) -> None:
        kind = block.get("type")
        if kind == "tool_use" or kind in _HOSTED_CALLS:
            sink.add_arguments(index, arguments_text(block.get("input") or None), block.get("name"), block.get("id"))
        elif kind in _CHANNELS:
            sink.add(_CHANNELS[kind], block.get(str(kind)) or "")
        elif str(kind).endswith("_result"):
            sink.note_hosted_tool()

    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        found = fields(document)
        put(found.get("delta") or found.get("content_block") or {}, text=text, thinking=text)
        return document

    def fold(self, server: str | None) -> base.Fold:
        return _Fold()

    def retry(self, request: base.Request, *args: Any) -> base.Request:
        """The API refuses a token limit that does not exceed the budget for thinking."""
        changed = super().retry(request, *args)
        budget = (changed.body.get("thinking") or {}).get("budget_tokens") or 0
        if changed.body.get("max_tokens", 0) <= budget < request.body.get("max_tokens", 0):
            return base.Request(changed.url, {**changed.body, "max_tokens": budget + 1})
        return changed

    def is_ending(self, document: Json) -> bool:
        return document.get("type") in ("message_delta", "message")

    def add_usage(self, document: Json, usage: Usage) -> None:
        if counts := document.get("usage"):
            base.add_counts(counts, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)

    def holding(self, body: Json) -> Holding:
        return "answer" if body.get("output_format") or (body.get("output_config") or {}).get("format") else "echoes"

    def error(self, message: str, code: str, status: int) -> Json:
        kind = "api_error" if status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}

    def labels(self, document: Mapping[str, Any]) -> Json:
        return super().labels(fields(document.get("message") or document))

    def without_cut_reasoning(self, body: Json) -> Json:
        def cleaned(content: Any) -> Any:
            if isinstance(content, str):
                return content
            return [block for block in content if block.get("signature") != CUT_SIGNATURE]

        return {**body, "messages": [{**turn, "content": cleaned(turn["content"])} for turn in body["messages"]]}

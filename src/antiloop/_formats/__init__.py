"""One module for each API, and one for LangChain's messages. This one finds the module for an address or a chunk."""

import copy
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from antiloop._core.call import Sink
from antiloop._core.scope import Labels
from antiloop._detection.policy import ChannelName
from antiloop._formats import langchain
from antiloop._formats.anthropic import Anthropic
from antiloop._formats.base import MALFORMED, Api, error_of, fields
from antiloop._formats.chat import Chat, Completions, read_message
from antiloop._formats.gemini import Gemini
from antiloop._formats.ollama import OllamaChat, OllamaGenerate
from antiloop._formats.responses import Responses

CHAT, RESPONSES, ANTHROPIC, OLLAMA, GEMINI = Chat(), Responses(), Anthropic(), OllamaChat(), Gemini()

_ENDPOINTS: dict[str, Api] = {
    "/chat/completions": CHAT,
    "/completions": Completions(),
    "/responses": RESPONSES,
    "/messages": ANTHROPIC,
    ":streamRawPredict": ANTHROPIC,
    "/api/chat": OLLAMA,
    "/api/generate": OllamaGenerate(),
    ":generateContent": GEMINI,
    ":streamGenerateContent": GEMINI,
}
_SDK_HELPER_EVENTS = ("content.", "refusal.", "tool_calls.", "logprobs.")
"""These repeat text that other events carry."""


def api_at(path: str) -> Api | None:
    path = path.rstrip("/")
    return next((api for ending, api in _ENDPOINTS.items() if path.endswith(ending)), None)


def api_of(document: Mapping[str, Any]) -> Api | None:
    if "choices" in document:
        return CHAT
    if isinstance(kind := document.get("type"), str):
        return RESPONSES if kind.startswith("response.") or kind == "keepalive" else ANTHROPIC
    if "candidates" in document:
        return GEMINI
    if document.get("object") == "response":
        return RESPONSES
    return OLLAMA if "message" in document or ("response" in document and "done" in document) else None


@lru_cache(maxsize=256)
def _langchain_kind(kind: type) -> str | None:
    bases = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("langchain_core.")}
    return next((name for name in ("BaseMessage", "AddableDict") if name in bases), None)


def pieces(item: Any, streamed: Mapping[Hashable, object]) -> Iterable[langchain.Piece] | None:
    """The chunks in a stream's item, each with its model call. `streamed` has the calls that have had chunks."""
    if kind := _langchain_kind(type(item)):  # type: ignore[arg-type]
        return [langchain.message_piece(item)] if kind == "BaseMessage" else langchain.parallel_pieces(item)
    if isinstance(item, dict):
        if "event" in item:
            return langchain.event_pieces(item, streamed)
        if "ns" in item or "params" in item:
            return langchain.graph_pieces(item)
    return langchain.graph_pieces(item) if isinstance(item, tuple) else [(None, item, False)]


def read(chunk: Any, sink: Sink) -> bool:
    """Put the text of a chunk or a whole response into `sink`. False if its shape is unknown."""
    try:
        if isinstance(chunk, str):
            sink.add("text", chunk)
        elif _langchain_kind(type(chunk)) == "BaseMessage":  # type: ignore[arg-type]
            langchain.read_message(chunk, sink)
        elif chunk is not None:
            return _read_document(fields(chunk), sink) or (isinstance(chunk, dict) and not chunk.keys() - {"usage"})
    except MALFORMED:
        return False
    return True


def _read_document(document: Mapping[str, Any], sink: Sink) -> bool:
    if "choices" in document:
        return CHAT.read(document, sink)
    kind = document.get("type")
    if error := error_of(document):
        sink.fail(str(error))
    elif "event" in document:
        langchain.read_protocol_event(document, sink)
    elif kind == "chunk":
        return _read_document(fields(document["chunk"]), sink)
    elif "role" in document and "stop_reason" not in document:
        if document["role"] == "assistant":
            _read_chat_turn(document, sink)
    elif isinstance(kind, str) and kind.startswith(_SDK_HELPER_EVENTS):
        pass
    else:
        api = ANTHROPIC if "stop_reason" in document else api_of(document)
        return api is not None and api.read(document, sink) is not False
    return True


def _read_chat_turn(message: Mapping[str, Any], sink: Sink) -> None:
    """An assistant's turn in a history, in OpenAI's form or in Anthropic's."""
    read_message(message, sink)
    blocks = message.get("content")
    for index, block in enumerate(blocks if isinstance(blocks, list) else ()):
        if not isinstance(block, str) and fields(block).get("type") == "tool_use":
            ANTHROPIC.read({"type": "content_block_start", "index": index, "content_block": block}, sink)


def edit(item: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
    """A copy of a string or an SDK's chunk, with other text."""
    if isinstance(item, str):
        return text
    api = api_of(fields(item))
    assert api, "only chunks for which `is_editable` holds are edited"
    return api.edit(copy.deepcopy(item), channel, text, alone=alone)


def is_editable(item: Any) -> bool:
    try:
        return isinstance(item, str) or (not _langchain_kind(type(item)) and api_of(fields(item)) is not None)  # type: ignore[arg-type]
    except MALFORMED:
        return False


def has_snapshots(item: Any) -> bool:
    """Whether this is from an SDK's stream helper, whose events also carry its own record of the text so far."""
    return not isinstance(item, str) and "snapshot" in getattr(item, "__dict__", ())


def labels_of(item: Any) -> Labels:
    """What a stream's item says of who produced it."""
    try:
        labels = {name: value for name, value in langchain.labels_of_item(item).items() if value is not None}
        api = None if isinstance(item, tuple | str) else api_of(fields(item))
        return {**(api.labels(fields(item)) if api else {}), **labels}
    except MALFORMED:
        return {}

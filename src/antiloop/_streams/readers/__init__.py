"""Finding the generated text in a chunk or a whole response, as an SDK's object or as JSON. No SDK is imported."""

from collections.abc import Callable
from typing import Any

from antiloop._service.event import RepetitionDetected
from antiloop._service.scope import Labels
from antiloop._streams.readers import anthropic, langchain, openai
from antiloop._streams.readers.content import read_content
from antiloop._streams.readers.sink import Sink, fields

__all__ = ["Sink", "labels_of", "read"]

_Reader = Callable[[Any, Sink], bool | None]
_readers: dict[type, _Reader] = {}
_MAX_READERS = 256

_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)

# These repeat text that other events carry, or carry none.
_PASSIVE_EVENTS = frozenset(
    {"message_start", "message_delta", "message_stop", "content_block_stop", "ping", "error", "keepalive"}
    | {"input_json", "signature", "citation"}
)
_PASSIVE_PREFIXES = ("content.", "refusal.", "tool_calls.", "logprobs.")


def read(chunk: Any, sink: Sink) -> bool:
    """Push the chunk's text into `sink`. False if its shape is unknown."""
    try:
        return (_readers.get(chunk.__class__) or _choose_reader(chunk.__class__))(chunk, sink) is not False
    except _MALFORMED:
        return False


def labels_of(chunk: Any) -> Labels:
    """What a chunk says of who produced it."""
    try:
        labels = langchain.labels_of_item(chunk)
        if isinstance(chunk, dict | tuple) or hasattr(chunk, "__dict__"):
            own = {} if isinstance(chunk, tuple) else fields(chunk)
            labels["message_id"] = labels["message_id"] or own.get("id") or own.get("item_id")
            labels["model"] = labels.get("model") or own.get("model")
    except _MALFORMED:
        return {}
    return {name: value for name, value in labels.items() if value is not None}


def _choose_reader(kind: type) -> _Reader:
    if len(_readers) > _MAX_READERS:
        _readers.clear()
    return _readers.setdefault(kind, _reader_for(kind))


def _reader_for(kind: type) -> _Reader:
    if issubclass(kind, str):
        return lambda text, sink: read_content(text, sink, None)
    if issubclass(kind, tuple):
        return langchain.read_graph_item
    if issubclass(kind, RepetitionDetected):
        return lambda _, sink: sink.restart()
    if kind is type(None):
        return lambda _, sink: None
    bases = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("langchain_core.")}
    if "BaseMessage" in bases:
        return langchain.read_message
    if "AddableDict" in bases:
        return langchain.read_parallel
    return _read_record


def _read_record(chunk: Any, sink: Sink) -> bool | None:
    record = chunk if type(chunk) is dict else fields(chunk)
    if "choices" in record:
        openai.read_choices(record["choices"], sink)
    elif (kind := record.get("type")) == "content_block_delta":
        anthropic.read_block_delta(record, sink)
    elif "event" in record:
        return langchain.read_event(record, sink)
    elif "ns" in record or "params" in record:
        return langchain.read_graph_item(record, sink)
    elif "role" in record and ("content" in record or "tool_calls" in record):
        if record["role"] == "assistant":
            openai.read_chat_message(record, sink, None)
            anthropic.read_tool_use(record.get("content"), sink)
    elif isinstance(kind, str):
        return _read_typed_event(kind, record, sink)
    elif record.get("object") == "response":
        openai.read_response_output(record["output"], sink)
    elif "message" in record:
        openai.read_chat_message(fields(record["message"]), sink, None)
    elif "response" in record and "done" in record:
        openai.read_chat_message({"content": record["response"], "thinking": record.get("thinking")}, sink, None)
    else:
        return isinstance(chunk, dict) and not record.keys() - {"usage", "error"}
    return None


def _read_typed_event(kind: str, event: Any, sink: Sink) -> bool | None:
    if kind.startswith("response."):
        openai.read_response_event(kind, event, sink)
    elif kind == "content_block_start":
        anthropic.read_block_start(event, sink)
    elif kind == "chunk":
        return _read_record(event["chunk"], sink)
    elif kind in ("text", "thinking"):
        # With a snapshot it is the SDK helper's echo of a delta, and otherwise a content block.
        read_content(None if "snapshot" in event else event, sink, None)
    else:
        return kind in _PASSIVE_EVENTS or kind.startswith(_PASSIVE_PREFIXES)
    return None

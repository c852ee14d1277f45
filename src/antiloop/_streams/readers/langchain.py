"""LangChain's messages and events, and the envelopes that LangGraph puts around them."""

from collections.abc import Hashable
from typing import Any

from antiloop._sampling.settings import Sampling
from antiloop._service.scope import Labels
from antiloop._streams.readers.content import read_args, read_content
from antiloop._streams.readers.sink import Fields, Sink

_MODEL_MESSAGES = frozenset({"ai", "AIMessageChunk", "chat", "ChatMessageChunk"})
_GRAPH_MODES = frozenset({"values", "updates", "custom", "checkpoints", "tasks", "debug", "tools", "messages"})
_FRAMEWORK_KEYS = ("langgraph_", "ls_", "lc_", "checkpoint_", "__")
_UNNAMED_ID_LENGTH = len("lc_") + 36
_BY_ID = object()
_PIECE_LIMIT = 200
_PROTOCOL_EVENTS = ("message-", "content-block-", "error", "provider")
_PROTOCOL_RUN = "protocol"


def read_message(message: Any, sink: Sink, run: Hashable = _BY_ID, unnamed: Hashable = None) -> None:
    """A message or a chunk of one. `content_blocks` would do the same at ten times the cost.

    Without a `run`, its id tells its run from others, and chunks that have none belong to the run `unnamed`.
    """
    found = message.__dict__
    kind, ends = found["type"], False
    if kind not in _MODEL_MESSAGES:
        return
    if run is _BY_ID:
        run = name = found["id"]
        ends = kind == "ai" or found.get("chunk_position") == "last"
        # A chunk that no model has named gets a random id of its own: lc_<uuid>, as against a run's lc_run--<uuid>.
        if kind != "ai" and (not name or (len(name) == _UNNAMED_ID_LENGTH and name[:3] == "lc_")):
            run = unnamed
    content, calls, extra = found["content"], found.get("tool_call_chunks"), found["additional_kwargs"]
    if content:
        if type(content) is str:
            sink.add(run, "text", content)
        else:
            read_content(content, sink, run)
    elif not calls and not extra:
        sink.silence()
    if extra:
        read_content(extra.get("reasoning_content") or extra.get("reasoning"), sink, run, reasoning=True)
    if calls:
        for call in calls:
            read_args(call["args"], sink, run, call.get("index"), call.get("name"), call.get("id"))
    elif calls is None:
        for index, call in enumerate((*found.get("tool_calls", ()), *found.get("invalid_tool_calls", ()))):
            read_args(call["args"], sink, run, index, call["name"])
    if ends:
        sink.end(run)


def read_protocol_event(event: Fields, sink: Sink, run: Hashable = _PROTOCOL_RUN) -> None:
    """A version 3 event of one model call."""
    kind = event["event"]
    if kind == "content-block-delta":
        delta = event["delta"]
        if delta["type"] == "tool-call-delta":
            read_args(delta["args"], sink, run, event["index"])
        else:
            read_content(delta, sink, run)
    elif kind == "content-block-start" and "tool_call" in (block := event["content"])["type"]:
        read_args(block.get("args"), sink, run, event["index"], block.get("name"), block.get("id"))


def read_event(event: Fields, sink: Sink) -> bool:
    """An event of `astream_events`. Parsers and chains repeat the model's tokens, so only its own events count."""
    kind = event["event"]
    if kind == "on_chat_model_stream":
        read_message(event["data"]["chunk"], sink, event["run_id"])
    elif kind == "on_llm_stream":
        chunk = event["data"]["chunk"]
        read_content(getattr(chunk, "text", chunk), sink, event["run_id"])
    elif kind in ("on_chat_model_end", "on_llm_end", "on_chat_model_error"):
        output = event["data"].get("output")
        if getattr(output, "type", None) == "ai" and not sink.channels(event["run_id"]):
            read_message(output, sink, event["run_id"])
        sink.end(event["run_id"])
    elif kind.startswith(_PROTOCOL_EVENTS):
        read_protocol_event(event, sink)
    else:
        return kind.startswith("on_") and "run_id" in event
    return True


def read_graph_item(item: Any, sink: Sink) -> bool:
    """An item of a graph's stream, in any of its envelopes. False if it is not one."""
    mode, data = _unwrap(item)
    if mode == "messages":
        message, metadata = data
        if not isinstance(message, dict):
            read_message(message, sink, unnamed=metadata.get("langgraph_checkpoint_ns"))
        elif message["event"] == "message-finish":
            sink.end(metadata.get("run_id"))
        else:
            read_protocol_event(message, sink, metadata.get("run_id"))
    elif mode:
        sink.skip()
    return mode is not None


def _unwrap(item: Any) -> tuple[str | None, Any]:
    if isinstance(item, dict):
        return (item["method"], item["params"].get("data")) if "method" in item else (item["type"], item["data"])
    if isinstance(item[0], tuple):
        item = item[1:] if len(item) == 3 else item[1]
        if not isinstance(item, tuple):
            return None, None
    head, data = item
    if isinstance(head, str):
        return head if head in _GRAPH_MODES else None, data
    return "messages", item


def read_parallel(piece: Fields, sink: Sink) -> None:
    """A piece of a `RunnableParallel` or `assign` stream: one branch's chunk under its key."""
    for branch, chunk in piece.items():
        if hasattr(chunk, "additional_kwargs"):
            read_message(chunk, sink, unnamed=branch)
        # A long string is a document passed through whole, which may repeat as much as it likes.
        elif isinstance(chunk, str) and 0 < len(chunk) <= _PIECE_LIMIT:
            sink.add(branch, "text", chunk)
        else:
            sink.skip()


def labels_of_metadata(metadata: Fields) -> Labels:
    namespace = metadata.get("langgraph_checkpoint_ns")
    steps = (step.partition(":") for step in namespace.split("|")) if isinstance(namespace, str) else ()
    labels = {
        "model": metadata.get("ls_model_name"),
        "agent": metadata.get("lc_agent_name"),
        "node": metadata.get("langgraph_node"),
        "path": tuple(name for name, has_task, _ in steps if has_task),
        "thread_id": metadata.get("thread_id"),
        "sampling": Sampling.read({"temperature": metadata["ls_temperature"]})
        if "ls_temperature" in metadata
        else None,
        "metadata": {
            key: value
            for key, value in metadata.items()
            if not str(key).startswith(_FRAMEWORK_KEYS) and key != "thread_id"
        },
    }
    return {name: value for name, value in labels.items() if value is not None}


def labels_of_item(item: Any) -> Labels:
    """Who produced a message, event or graph item."""
    metadata: Fields = {}
    message, run_id = item, None
    if isinstance(item, dict) and "run_id" in item:
        message = item["data"].get("chunk") or item["data"].get("output")
        metadata, run_id = item.get("metadata") or {}, item["run_id"]
    elif isinstance(item, tuple) or (isinstance(item, dict) and ("ns" in item or "params" in item)):
        message, metadata = _unwrap(item)[1]
        run_id = metadata.get("run_id")
    message_id = getattr(message, "id", None)
    if run_id is None and isinstance(message_id, str) and message_id.startswith("lc_run--"):
        run_id = message_id.removeprefix("lc_run--")[:36]
    return {**labels_of_metadata(metadata), "run_id": run_id, "message_id": message_id}

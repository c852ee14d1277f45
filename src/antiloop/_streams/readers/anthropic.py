"""Anthropic's Messages format."""

from typing import Any

from antiloop._streams.readers.content import read_args, read_content
from antiloop._streams.readers.sink import Fields, Sink, fields

_CALL_BLOCKS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use"})


def read_block_delta(event: Fields, sink: Sink) -> None:
    delta = fields(event["delta"])
    if "partial_json" in delta:
        read_args(delta["partial_json"], sink, None, event.get("index"))
    else:
        read_content(delta, sink, None)


def read_block_start(event: Fields, sink: Sink) -> None:
    block = fields(event["content_block"])
    read_content(block, sink, None)
    _read_call(block, sink, event.get("index"))


def read_tool_use(content: Any, sink: Sink) -> None:
    """The tool calls among a whole message's blocks."""
    for index, block in enumerate(content if isinstance(content, list) else ()):
        if not isinstance(block, str):
            _read_call(fields(block), sink, index)


def _read_call(block: Fields, sink: Sink, index: Any) -> None:
    if block.get("type") in _CALL_BLOCKS:
        read_args(block.get("input"), sink, None, index, block.get("name"), block.get("id"))

"""Message content and tool arguments, whose shapes the providers and LangChain largely share."""

import json
from collections.abc import Hashable
from typing import Any

from antiloop._streams.readers.sink import Sink, fields

_TEXT = frozenset({"text", "output_text", "text_delta", "text-delta", "refusal"})
_REASONING = frozenset(
    {
        "reasoning",
        "reasoning-delta",
        "reasoning_text",
        "summary_text",
        "reasoning_content",
        "thinking",
        "thinking_delta",
    }
)
_TEXT_KEYS = ("text", "refusal", "thinking", "reasoning", "reasoning_content", "summary", "content")


def read_content(content: Any, sink: Sink, run: Hashable, *, reasoning: bool = False) -> None:
    """A string or a list of blocks. Images, tool calls and unknown blocks hold nothing to read here."""
    if not content:
        return
    if isinstance(content, str):
        sink.add(run, "reasoning" if reasoning else "text", content)
    elif isinstance(content, list):
        for block in content:
            read_content(block, sink, run, reasoning=reasoning)
    else:
        block = fields(content)
        kind = block.get("type")
        if kind in _TEXT or kind in _REASONING:
            for key in _TEXT_KEYS:
                if value := block.get(key):
                    read_content(value, sink, run, reasoning=reasoning or kind in _REASONING)


def read_args(args: Any, sink: Sink, run: Hashable, index: Hashable, tool: Any = None, call_id: Any = None) -> None:
    """A piece of JSON text, or arguments that are already parsed."""
    if not isinstance(args, str):
        args = json.dumps(args, ensure_ascii=False, default=str) if args else ""
    sink.add_args(run, index, args, tool if isinstance(tool, str) and tool else None, call_id)

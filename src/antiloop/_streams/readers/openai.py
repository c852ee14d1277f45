"""OpenAI's Chat Completions and Responses formats, which LiteLLM and most local servers use too."""

from collections.abc import Hashable
from typing import Any

from antiloop._detection.policy import Channel
from antiloop._streams.readers.content import read_args, read_content
from antiloop._streams.readers.sink import Fields, Sink, fields

_DELTA_CHANNELS: dict[str, Channel] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.function_call_arguments.delta": "tool_args",
    "response.custom_tool_call_input.delta": "tool_args",
    "response.mcp_call_arguments.delta": "tool_args",
    "response.code_interpreter_call_code.delta": "tool_args",
}
_CALL_ITEMS = frozenset({"function_call", "custom_tool_call", "mcp_call"})


def read_choices(choices: Any, sink: Sink) -> None:
    """A completion or a chunk of one."""
    for item in choices or ():
        choice = item if type(item) is dict else fields(item)
        run = choice.get("index")
        if message := choice.get("delta") or choice.get("message"):
            read_chat_message(message if type(message) is dict else fields(message), sink, run)
        else:
            read_content(choice.get("text"), sink, run)


def read_chat_message(message: Fields, sink: Sink, run: Hashable) -> None:
    """A message or a delta of one. Ollama's messages have this shape too."""
    # Servers that send two of these send the same text in both.
    if thought := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"):
        read_content(thought, sink, run, reasoning=True)
    if content := message.get("content") or message.get("refusal"):
        if type(content) is str:
            sink.add(run, "text", content)
        else:
            read_content(content, sink, run)
    for item in message.get("tool_calls") or ():
        call = fields(item)
        function = fields(call.get("function") or call.get("custom") or {})
        args = function.get("arguments") or function.get("input")
        read_args(args, sink, run, call.get("index"), function.get("name"), call.get("id"))


def read_response_event(kind: str, event: Fields, sink: Sink) -> None:
    channel = _DELTA_CHANNELS.get(kind)
    if channel == "tool_args":
        read_args(event.get("delta"), sink, None, event.get("output_index"))
    elif channel:
        read_content(event.get("delta"), sink, None, reasoning=channel == "reasoning")
    elif kind == "response.output_item.added" and (item := fields(event["item"])).get("type") in _CALL_ITEMS:
        read_args("", sink, None, event.get("output_index"), item.get("name"), item.get("id"))


def read_response_output(output: Any, sink: Sink) -> None:
    """The items of a whole response."""
    for index, item in enumerate(map(fields, output)):
        if item.get("type") in _CALL_ITEMS:
            read_args(item.get("arguments") or item.get("input"), sink, None, index, item.get("name"))
        else:
            read_content(item.get("content") if item.get("type") == "message" else item, sink, None)

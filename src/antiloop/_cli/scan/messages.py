"""Read responses, messages and conversations as logs hold them.

The live guard's own formats read each response into an `Answer`. Logs add two things. They save a message in several
envelopes, which `as_message` removes. And they hold whole conversations, from which `Conversation` works out what
the guard would have known at each answer: the prompt so far, and the tool calls since the user last spoke.
"""

import ast
import json
import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

from antiloop._cli.scan.files import Problem
from antiloop._detection.policy import ChannelName
from antiloop._formats import GEMINI, RESPONSES, chat, langchain, read
from antiloop._formats.base import MALFORMED, Json, arguments_text, read_content, text_of

Standing = Literal["output", "copy", "doubtful", "input"]
"""What a text is to the scan. A `copy` was returned by a traced chain, and may have come from a model call that is in
the log too. A `doubtful` one is not known to be a model's, and is only mentioned if it loops."""

CHUNK = "a single chunk of a stream cannot show a loop; log whole responses"
CHUNK_LENGTH = 40
"""A chunk of a stream is usually shorter than this."""


@dataclass(slots=True)
class TracedRun:
    """A traced run, or an observation."""

    id: str | None
    parent: str | None
    path: str
    is_inner: bool
    """Whether it is a part of a trace, which may be a tool or a search under another name."""


@dataclass(slots=True)
class Context:
    """What the surrounding record says about the answers in it."""

    line: int
    prompt: Callable[[], str] = str
    ending: str | None = None
    """The finish reason."""
    standing: Standing = "output"
    trace: str | None = None
    run: TracedRun | None = None

    def but(self, **changes: Any) -> "Context":
        """`dataclasses.replace` takes longer than it does to scan a short answer."""
        changed = Context(self.line, self.prompt, self.ending, self.standing, self.trace, self.run)
        for name, value in changes.items():
            setattr(changed, name, value)
        return changed


@dataclass(slots=True)
class Output:
    """What one detector would have watched."""

    path: str
    """Where it is within its record."""
    text: str
    channel: ChannelName = "text"
    tool: str | None = None
    call_id: str | None = None


@dataclass(slots=True)
class Answer:
    """The outputs of one model call, or of one of its choices."""

    context: Context
    outputs: list[Output]
    ending: str | None = None
    message_id: str | None = None
    is_bare: bool = False
    """Whether it is text that does not say who wrote it."""
    was_cut: bool = False
    """Whether a guard cut it, so that its end is not where the model stopped."""
    only_flood: bool = False
    """Whether loops within its tool calls' arguments are reported elsewhere."""


@dataclass(slots=True)
class AgentStep:
    """A tool call with its result, or a message from a named agent."""

    line: int
    path: str
    tool: str
    args: Any
    result: Any
    call_id: str | None = None
    answer: Answer | None = None


@dataclass(slots=True)
class Turn:
    """An agent's steps between two messages from the user."""

    context: Context
    steps: list[AgentStep]


Found = Answer | Turn | Problem


def join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def first(value: Json, *names: str) -> Any:
    return next(filter(None, map(value.get, names)), None)


def name_of(value: object) -> str | None:
    return str(value) if isinstance(value, str | int) and value != "" else None


_LONGEST_REPR = 1_000_000
_STRUCTURE = re.compile(r"\s*(?:(?P<repr>[\[(]*(?:\{'|[A-Z]\w*\(\w+=))|[\[{])")


def decoded(value: Any) -> Any:
    """Tables and exports keep structures as JSON text, and pandas as Python's `repr`. Other text stays as it is."""
    if isinstance(value, str) and (start := _STRUCTURE.match(value)):
        with suppress(*MALFORMED, SyntaxError, MemoryError):
            if start["repr"] and len(value) <= _LONGEST_REPR:
                return json.loads(json.dumps(_from_repr(ast.parse(value.strip(), mode="eval").body), default=str))
            return json.loads(value, strict=False)
    return value


def _from_repr(node: ast.expr | None) -> Any:
    """Nothing is run. An object such as `AIMessage(content='Hi')` becomes its fields, with its class as their type."""
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_from_repr(item) for item in items]
        case ast.Dict(keys, values):
            return {str(_from_repr(key)): _from_repr(value) for key, value in zip(keys, values, strict=True)}
        case ast.Call(ast.Name(kind), [], fields):
            return {"type": kind, **{str(field.arg): _from_repr(field.value) for field in fields}}
        case ast.Call(_, [value], []):  # Such as `UUID('...')`.
            return _from_repr(value)
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return ast.literal_eval(node)
    return node and ast.unparse(node)


# Messages

_ROLES = {
    **dict.fromkeys(("assistant", "ai", "model", "gpt", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer", "remove"), "system"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}
_CONTENT_KEYS = ("content", "parts", "text", "value", "message")
_ANSWER_KEYS = ("response", "output", "completion", "choices", "messages")
"""An object that has one of these is a log's record, whatever role or type it gives."""
_BODY_KEYS = frozenset({*_CONTENT_KEYS, "tool_calls", "function_call", "refusal", "audio", "reasoning_content"})
_ENDING_KEYS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_ENDING_HOLDERS = ("response_metadata", "generation_info", "generationInfo", "metadata")
_NO_ENDING = frozenset({"", "null", "none", "nan"})
_ENDING_PLACES = frozenset({*_ENDING_KEYS, *_ENDING_HOLDERS, "incomplete_details"})


def unwrapped(value: Json) -> Json:
    """The fields of an object that LangChain's `dumpd` or `messages_to_dict` has wrapped."""
    if "lc" in value and isinstance(fields := value.get("kwargs"), dict):
        # LangChain.js names the class only in the envelope.
        kind = value["id"][-1] if isinstance(value.get("id"), list) and value["id"] else None
        return {"type": kind, **fields}
    if "type" in value:
        for key in ("data", "message"):
            fields = decoded(value.get(key)) if _role(value["type"]) and key == "data" else value.get(key)
            if isinstance(fields, dict) and _has_body(fields) and (_role(value["type"]) or "role" in fields):
                return {**fields, "type": value["type"]} if _role(value["type"]) else fields
    return value


def _has_body(fields: Json) -> bool:
    return "content" in fields or "tool_calls" in fields


def _role(name: object) -> str | None:
    """`ai`, `AIMessage` and `AIMessageChunk` are all the assistant."""
    return _ROLES.get(name.strip().lower().removesuffix("chunk").removesuffix("message")) if type(name) is str else None


def as_message(value: Any) -> Json | None:
    """A message of any API or framework, with its `role` and `content` under those names. None for anything else."""
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in _ROLES:
        return {"role": _ROLES[value[0]], "content": value[1]}
    if not isinstance(value, dict):
        return None
    value = unwrapped(value)
    kind = value.get("type")
    if isinstance(kind, str) and "role" not in value:
        if _is_result(value):
            return {"role": "tool", "content": [value]}
        if _CALL_ITEM.fullmatch(kind) or (kind in _BLOCKS and not first(value, *_ANSWER_KEYS)):
            return {"role": "assistant", "content": [value], "is_part": True}
    named = value.get("role") or ("value" in value and value.get("from"))
    role = _role(named) if named else _role(kind) if _has_body(value) else None
    if role == "tool":
        return {**value, "role": role, "content": first(value, *_CONTENT_KEYS, "output") or ""}
    is_speaker = isinstance(named, str) and "content" in value
    if not (role or is_speaker) or first(value, *_ANSWER_KEYS) or _BODY_KEYS.isdisjoint(value):
        return None
    is_part = kind == "message" and "stop_reason" not in value
    return {**value, "role": role or "other", "content": first(value, *_CONTENT_KEYS), "is_part": is_part}


def ending_of(value: Json) -> str | None:
    """The finish reason that a record or a message states."""
    if _ENDING_PLACES.isdisjoint(value):
        return None
    for place in (value, *(decoded(value.get(key)) for key in _ENDING_HOLDERS)):
        if isinstance(place, dict):
            details = place.get("incomplete_details")
            # Beside these details, LangChain's finish reason says only "incomplete".
            reason = (isinstance(details, dict) and details.get("reason")) or first(place, *_ENDING_KEYS)
            if isinstance(reason, str) and reason.strip().lower() not in _NO_ENDING:
                return reason.strip()
    return None


def logged_prompt(value: Any) -> str:
    """The text that a model was given in messages, or in any other input."""

    def plain(value: Any) -> Any:
        if message := as_message(value):
            return {"role": message["role"], "content": message["content"]}
        if isinstance(value, dict):
            return {key: plain(item) for key, item in unwrapped(value).items() if key not in ("tools", "functions")}
        if isinstance(value, list):
            return [plain(item) for item in value]
        return plain(inner) if holds_messages(inner := decoded(value)) else value

    return text_of(plain(value))


def holds_messages(value: Any) -> bool:
    if isinstance(value, dict):
        return as_message(value) is not None or holds_messages(value.get("messages"))
    return isinstance(value, list) and any(as_message(item) or holds_messages(item) for item in value[:2])


# Responses

_BLOCKS = frozenset({"text", "output_text", "refusal", "thinking", "redacted_thinking", "reasoning", "tool_use"})
_CALL_ITEM = re.compile(r"\w*(function|tool|search|mcp|interpreter|image_generation|computer|shell|patch)_call")
_CALL_BLOCKS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use", "tool-call"})
_MEDIA_BLOCKS = ("image", "audio", "video", "file", "redacted")


def is_response(value: Json) -> bool:
    """Whether this is a whole response. The live formats accept much else, which in a log would pass for clean."""
    is_ollama = "done" in value and (isinstance(value.get("response"), str) or isinstance(value.get("message"), dict))
    return is_ollama or "choices" in value or "candidates" in value or value.get("object") == "response"


def is_chunk(value: Json) -> bool:
    choices, candidates = value.get("choices"), value.get("candidates")
    if isinstance(candidates, list) and "responseId" in value:
        return not any(isinstance(candidate, dict) and ending_of(candidate) for candidate in candidates)
    parts = [value, *choices] if isinstance(choices, list) else [value]
    # LiteLLM and others put an empty delta beside the whole message.
    deltas = (part.get("delta") for part in parts if isinstance(part, dict) and not part.get("message"))
    return any(isinstance(delta, str | dict) for delta in deltas) or ("model" in value and value.get("done") is False)


@dataclass(slots=True)
class _Collector:
    """The `Sink` that gathers whole outputs."""

    path: str
    outputs: list[Output] = field(default_factory=list)
    ending: str | None = None
    unread: list[Output] = field(default_factory=list)
    """Text in blocks of unknown kinds."""
    pieces: int = 0
    _texts: dict[ChannelName, tuple[Output, list[str]]] = field(default_factory=dict)

    def add(self, name: ChannelName, text: str, choice: Hashable = 0) -> None:
        if not isinstance(text, str):
            raise TypeError("text must be a string")
        if text:
            if name not in self._texts:
                self._texts[name] = Output(self.path, "", name), []
                self.outputs.append(self._texts[name][0])
            self._texts[name][1].append(text)
            self.pieces += 1

    def add_arguments(self, index: Hashable, text: str, tool: Any, call_id: Any, choice: Hashable = 0) -> None:
        self.outputs.append(Output(self.path, text, "tool_args", name_of(tool), name_of(call_id)))
        self.pieces += 1

    def end(self, reason: str | None, choice: Hashable = 0) -> None:
        self.ending = name_of(reason)

    def note_hosted_tool(self) -> None: ...

    def break_off(self) -> None: ...

    def fail(self, message: str) -> None: ...

    def answers(self, context: Context, message_id: object = None) -> list[Answer]:
        for output, pieces in self._texts.values():
            output.text = "".join(pieces)
        answer = Answer(context, self.outputs, self.ending or context.ending, name_of(message_id))
        if self.unread and context.standing != "input":
            return [answer, Answer(context.but(standing="doubtful"), self.unread)]
        return [answer]


def read_response(value: Json, path: str, context: Context) -> Iterator[Answer | Problem]:
    """One answer for each choice."""
    key = "choices" if "choices" in value else "candidates"
    choices = value.get(key, [value])
    if not isinstance(choices, list):
        yield malformed(join(path, key), context)
        return
    if not choices:
        yield Answer(context, [])
    for index, choice in enumerate(choices):
        place = join(path, f"{key}.{index}") if key in value and (len(choices) > 1 or choice) else path
        sink = _Collector(place)
        try:
            if isinstance(message := choice.get("message"), dict):
                _read_logged_message({"role": "assistant", "content": None, **message}, sink)
                sink.ending = ending_of(choice)
            elif not read({key: [choice]} if key in value else {**value, "error": None}, sink):
                raise ValueError("not a response")
            elif key in value and choice.keys().isdisjoint(("text", "content", *_ENDING_KEYS)):
                raise ValueError("not a choice")
        except MALFORMED:
            yield malformed(place, context)
        else:
            yield from sink.answers(context)


def malformed(path: str, context: Context) -> Problem:
    return Problem(f"cannot read the response or message{f' in {path}' if path else ''}", context.line)


def _read_logged_message(message: Json, sink: _Collector) -> None:
    """Tool calls may be saved in up to three places of one message, and only the first that has any is read."""
    content, extra = message["content"], decoded(message.get("additional_kwargs")) or {}
    calls = [call for key in ("tool_calls", "invalid_tool_calls") for call in decoded(message.get(key)) or ()]
    chunks = decoded(message.get("tool_call_chunks")) or None
    # In a table that pandas wrote, a list of blocks is text too.
    if isinstance(content, str) and content.startswith("[{'") and isinstance(message.get("additional_kwargs"), str):
        content = decoded(content)
    before = len(sink.outputs)
    chat.read_message({**extra, **message, "content": None, "tool_calls": None, "function_call": None}, sink)
    if isinstance(content, str):
        sink.add("text", content)
    for block in [] if isinstance(content, str | None) else content if isinstance(content, list) else [content]:
        _read_block(block, sink, with_calls=not calls)
    if chunks or any("args" in call for call in calls):
        fields = {"type": "ai", "content": "", "additional_kwargs": {}, "response_metadata": {}}
        langchain.read_message(SimpleNamespace(**fields, tool_calls=calls, tool_call_chunks=chunks), sink)
    elif calls or not any(output.channel == "tool_args" for output in sink.outputs[before:]):
        # Some logs leave out the `function` level.
        calls = calls or extra.get("tool_calls") or []
        calls = [call if first(call, "function", "custom") else {**call, "function": call} for call in calls]
        legacy = message.get("function_call") or extra.get("function_call")
        chat.read_message({"tool_calls": calls, "function_call": legacy}, sink)
    sink.ending = ending_of(message) or sink.ending


def _read_block(block: Any, sink: _Collector, *, with_calls: bool) -> None:
    if not isinstance(block, dict):
        read_content(block, sink)
        return
    kind, before = str(block.get("type") or ""), sink.pieces
    call = block if kind in _CALL_BLOCKS or kind.endswith("_call") else block.get("toolUse")
    if call or first(block, "functionCall", "function_call"):
        if not with_calls:
            return
        if not call:
            GEMINI.read({"candidates": [{"content": {"parts": [block]}}]}, sink)
            return
        item = {"arguments": call.get("args"), **call, "type": kind if kind.endswith("_call") else "function_call"}
        item |= {"id": first(call, "call_id", "id", "toolUseId", "toolCallId"), "name": first(call, "name", "toolName")}
        ending = sink.ending
        RESPONSES.read({"output": [item]}, sink)
        sink.ending = ending
    elif not kind and isinstance(block.get("text"), str):
        sink.add("reasoning" if block.get("thought") else "text", block["text"])
    elif kind == "text" and isinstance(block.get("text"), dict):  # OpenAI's Assistants API
        sink.add("text", block["text"]["value"])
    elif not _is_result(block) and not any(word in kind for word in _MEDIA_BLOCKS):
        read_content(block, sink)
        if sink.pieces == before and (text := text_of(block, with_answers=True)):
            sink.unread.append(Output(sink.path, text))


def _is_result(block: Json) -> bool:
    kind = str(block.get("type"))
    is_typed = kind.endswith(("_call_output", "tool_result", "tool-result", "tool_call_response"))
    return is_typed or bool(first(block, "functionResponse", "function_response", "toolResult"))


def _result_in(block: Json) -> tuple[str | None, Any]:
    """The id of the call that a result block answers, and the result."""
    block = first(block, "functionResponse", "function_response", "toolResult") or block
    call_id = first(block, "tool_use_id", "call_id", "toolUseId", "toolCallId", "id")
    return name_of(call_id), first(block, "content", "output", "response", "result") or ""


# Conversations

_PROMPT_KEPT = 250_000
"""Characters of a conversation that count as the prompt, going back from the answer."""
_STEPS_KEPT = 10_000


class Conversation:
    """Takes messages in order, and yields each answer with its prompt and each turn with its steps."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._given: list[str] = []
        self._given_length = 0
        self._system = self._question = ""
        self._steps: list[AgentStep] = []
        self._pending: dict[Hashable, tuple[Output, Answer]] = {}
        """The tool calls that have no result yet, by id or else by place."""
        self._chunk: Json | None = None

    def add(self, parts: list[tuple[Json, str]], line: int, ending: str | None = None) -> Iterator[Found]:
        """Take a message with its path, or the items that together are one response."""
        message, path = parts[0]
        context = self._context.but(line=line, prompt=self._prompt(), ending=ending)
        earlier_chunk, self._chunk = self._chunk, None
        try:
            if message["role"] not in ("assistant", "other"):
                yield from self._add_given(message)
                return
            sink = _Collector(path)
            for part, place in parts:
                sink.path = place
                _read_logged_message(part, sink)
        except MALFORMED:
            yield malformed(path, context)
            return
        if message["role"] == "other" and context.standing != "input":
            context.standing = "doubtful"
        answer, *unread = sink.answers(context, message.get("id"))
        if message.get("type") == "AIMessageChunk":
            # Chunks that have been added up keep their type, so it takes two in a row to show a stream.
            is_short = sum(len(output.text) for output in answer.outputs) < CHUNK_LENGTH
            if earlier_chunk and (is_short or earlier_chunk.get("id", 0) == (message.get("id") or 1)):
                yield Problem(CHUNK, line)
            self._chunk = None if sink.ending or message.get("chunk_position") else message
        self._add_calls(answer, name_of(message.get("name")))
        if context.standing != "input":
            yield answer
            yield from unread
        if len(self._steps) >= _STEPS_KEPT:
            yield from self.end_turn()

    def _prompt(self) -> Callable[[], str]:
        """The prompt as it is now, although it is put together later, and only if a detector asks."""
        outer, given, count = self._context.prompt, self._given, len(self._given)
        return lambda: "\n".join(filter(None, [outer(), *given[:count]]))

    def _add_calls(self, answer: Answer, speaker: str | None) -> None:
        calls = [output for output in answer.outputs if output.channel == "tool_args"]
        if len(self._pending) > _STEPS_KEPT:
            self._pending = {}
        for call in calls:
            has_own_id = call.call_id and not (
                call.call_id in self._pending and self._pending[call.call_id][1] is answer
            )
            self._pending[call.call_id if has_own_id else object()] = call, answer
        if speaker and not calls:
            for text in (output for output in answer.outputs if output.channel == "text"):
                self._steps.append(AgentStep(answer.context.line, text.path, speaker, {}, text.text, None, answer))

    def _add_given(self, message: Json) -> Iterator[Turn]:
        role, content = message["role"], message["content"]
        blocks = content if isinstance(content, list) else []
        results = [_result_in(block) for block in blocks if isinstance(block, dict) and _is_result(block)]
        if role == "tool" and not results:
            results = [(name_of(message.get("tool_call_id")), content)]
        for call_id, result in results:
            # Ollama and Gemini give no ids, and answer the calls in order.
            key = call_id if call_id in self._pending else next(iter(self._pending), None)
            if key and (key == call_id or not call_id or not isinstance(key, str)):
                call, answer = self._pending.pop(key)
                step = AgentStep(
                    answer.context.line, call.path, call.tool or "", call.text, result, call.call_id, answer
                )
                self._steps.append(step)
        text = text_of(content)
        if role == "system":
            self._system = text or self._system
        elif not results:
            # The steps of earlier turns in an input belong to earlier model calls.
            yield from () if self._context.standing == "input" else self.end_turn()
            self._steps, self._pending, self._question = [], {}, text
        self._given.append(text)
        self._given_length += len(text) + 1
        if self._given_length > 2 * _PROMPT_KEPT:
            # Earlier answers still refer to the old list.
            self._given = [self._system, "\n".join(self._given)[-_PROMPT_KEPT:]]
            self._given_length = _PROMPT_KEPT

    def end_turn(self) -> Iterator[Turn]:
        steps, self._steps = self._steps, []
        if steps:
            outer, asked = self._context.prompt, [self._system, self._question]
            # As in the middleware, only the system prompt and the latest question can ask for repetition.
            prompt = (lambda: "\n".join(asked)) if all(asked) else (lambda: "\n".join([outer(), *asked]))
            yield Turn(self._context.but(prompt=prompt), steps)


def text_answer(text: Any, path: str, context: Context) -> Answer:
    """A string, or structured output as the JSON that the model wrote."""
    return Answer(context, [Output(path, arguments_text(text))] if text else [], context.ending, is_bare=True)

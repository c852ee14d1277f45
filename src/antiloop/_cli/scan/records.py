"""Find the model's answers in a record, without passing over any in silence.

A value is taken for an answer for one of two reasons. It says so itself, as a message, a response, a traced model call
or a line that a service has saved does, and then it is found at any depth. Or it stands under a name such as `output`,
or under the one that `--field` gives. Text under a name that only suggests an output is `doubtful`. Input is the prompt
and is never scanned. A record in which nothing is found is a `Problem`.
"""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_args

from antiloop._cli.scan.files import TOO_DEEP, Problem, Record, column_name
from antiloop._cli.scan.messages import (
    CHUNK,
    CHUNK_LENGTH,
    AgentStep,
    Answer,
    Context,
    Conversation,
    Found,
    Output,
    TracedRun,
    Turn,
    as_message,
    decoded,
    ending_of,
    first,
    holds_messages,
    is_chunk,
    is_response,
    join,
    logged_prompt,
    malformed,
    name_of,
    read_response,
    text_answer,
    unwrapped,
)
from antiloop._detection.policy import ChannelName
from antiloop._formats.base import MALFORMED, Json, arguments_text

_OUTPUT_KEYS = ("response", "body", "message", "output", "completion", "outputs", "generations", "generated_text")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_INPUT_KEYS = (
    *("system", "system_prompt", "systemInstruction", "system_instruction", "instructions", "instruction", "context"),
    *("request", "prompt", "prompts", "input", "inputs", "question", "query", "user_prompt", "user_message"),
)
_CHOICE_KEYS = ("choices", "candidates", "text")
_RESPONSE_KEYS = ("output", "output_text", "message", "response", "thinking", "text")
_HISTORY_KEYS = ("messages", "contents", "conversation", "conversations", "history", "chat_history")
_LIKE_OUTPUT = re.compile(
    "output|response|completion|answer|repl(y|ies)|result|generat|predict|assistant|chosen|rejected"
)
_NOT_OUTPUT = re.compile(
    "input|prompt|expected|reference|gold|truth|example|tool|document|metadata|logprobs|usage|token|format|schema"
    "|^(extra|serialized|events?|scores|functions|context|request|intermediate_steps)$"
)
_MESSAGE_AS_STR = re.compile(r"""content=['"\[].* (additional_kwargs=\{|tool_call_id=)""")
_KEYS_SHOWN = 200
_LONGEST_LABEL = 200
_SESSION_KEYS = ("session_id", "sessionId", "conversation_id", "thread_id", "chat_id")
_OPEN_SESSIONS = 1000


@dataclass(slots=True)
class ToolRun:
    """A traced run of a tool. Exports list them in any order."""

    context: Context
    started: str
    step: AgentStep


Item = Found | ToolRun


def rank_column(name: str, field: str | None) -> int:
    """2 for a column that is read, 1 for one whose name suggests an output, and otherwise 0."""
    if field is not None and name in (column_name(field), column_name(field.partition(".")[0])):
        return 2
    if field is None and name in (*_OUTPUT_KEYS, *_HISTORY_KEYS, "text", "content"):
        return 2
    return int(len(name) <= _KEYS_SHOWN and _kind_of_key(name) == "suggestive")


@lru_cache(maxsize=4096)
def _kind_of_key(key: str) -> str:
    name = key.lower()
    if key in _INPUT_KEYS or _NOT_OUTPUT.search(name):
        return "ignored"
    return "suggestive" if _LIKE_OUTPUT.search(name) else "other"


class Records:
    """Reads the records of one file. Those that are single messages make up conversations."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._conversations: dict[Hashable, Conversation] = {}

    def read(self, record: Record) -> list[Item]:
        try:
            return self._read(record.value, record.path, Context(record.line))
        except RecursionError:
            return [Problem(TOO_DEEP, record.line)]
        except MALFORMED:
            return [malformed("", Context(record.line))]

    def finish(self) -> Iterator[Turn]:
        for conversation in self._conversations.values():
            yield from conversation.end_turn()

    def _read(self, record: Any, path: str, context: Context) -> list[Item]:
        value, path = record, join(path, self._field) if self._field else path
        if self._field is not None and not (self._field == "output" and _is_saved(record)):
            try:
                value, context = _select(record, self._field, context)
            except (LookupError, TypeError, ValueError):
                return [Problem(f"no field {self._field!r}{_keys(record)}", context.line)]
            if value in (None, ""):
                return []
        elif isinstance(value, dict) and "." in "".join(value):
            value = _nested(value)
        if isinstance(value, dict) and not _run_kind(value) and (message := as_message(value)):
            return self._add_message(message, path, record, context)
        found = list(_walk(value, path, context))
        if any(not isinstance(item, Answer | Turn) or item.context.standing in ("output", "copy") for item in found):
            return found
        is_score = isinstance(value, dict) and "value" in value and first(value, "data_type", "dataType")
        return [] if is_score else [_unknown(value, path, context)]

    def _add_message(self, message: Json, path: str, record: Any, context: Context) -> list[Item]:
        session = str(first(record, *_SESSION_KEYS)) if isinstance(record, dict) else None
        found: list[Item] = []
        has_own_prompt = context.prompt is not str or any(map(message.get, _INPUT_KEYS))
        if has_own_prompt:
            context = _with_surroundings(message, context)
            conversation = Conversation(context)
        else:
            # Putting it back keeps the sessions in the order of their latest message.
            is_open = session in self._conversations
            conversation = self._conversations.pop(session) if is_open else Conversation(context)
            self._conversations[session] = conversation
            if len(self._conversations) > _OPEN_SESSIONS:
                found += self._conversations.pop(next(iter(self._conversations))).end_turn()
        return [*found, *conversation.add([(message, path)], context.line, context.ending)]


def _nested(row: Json) -> Json:
    """pandas' `json_normalize` spreads an object over columns such as `outputs.generations`."""
    nested = {name: cell for name, cell in row.items() if "." not in name}
    for name, cell in row.items():
        if "." in name and cell:
            *parents, last = name.split(".")
            holder = nested
            for parent in parents:
                if not isinstance(holder.get(parent) or {}, dict):
                    break
                holder[parent] = holder.get(parent) or {}
                holder = holder[parent]
            else:
                if not holder.get(last):
                    holder[last] = decoded(cell) if str(cell).startswith(("[]", "[{'", "[[{'")) else cell
                    continue
            nested[name] = cell  # Another column has a value in its place.
    return nested


def _select(value: Any, path: str, context: Context) -> tuple[Any, Context]:
    """The value at a dotted path, with the prompt and the finish reason that stand beside it on the way."""
    while True:
        value = decoded(value)
        if isinstance(value, dict):
            # A name may hold dots itself.
            name, _, rest = (path, "", "") if path in value or column_name(path) in value else path.partition(".")
            name = name if name in value else column_name(name)
            others = value.copy()
            value = others.pop(name)
            context = _with_surroundings(others, context) if others else context
        else:
            name, _, rest = path.partition(".")
            value = (value if isinstance(value, list) else [])[int(name)]
        if not rest:
            return value, context
        path = rest


_PROMPT_KEYS = frozenset({*_INPUT_KEYS, *_HISTORY_KEYS})


@dataclass(slots=True)
class _Prompt:
    """Is put together only if a detector asks, and once for all the answers of a record."""

    outer: Callable[[], str]
    given: list[Any]
    text: str | None = None

    def __call__(self) -> str:
        if self.text is None:
            self.text = "\n".join(filter(None, [self.outer(), logged_prompt(self.given)]))
        return self.text


def _with_surroundings(value: Json, context: Context, *, with_history: bool = True) -> Context:
    """Add the prompt and the finish reason that an object has."""
    outer, ending = context.prompt, ending_of(value) or context.ending
    keys = () if _PROMPT_KEYS.isdisjoint(value) else (*_INPUT_KEYS, *_HISTORY_KEYS * with_history)
    given = [value[key] for key in keys if key in value]
    prompt = _Prompt(outer, given) if given else outer
    return Context(context.line, prompt, ending, context.standing, context.trace, context.run)


def _walk(value: Any, path: str, context: Context, *, is_named: bool = True) -> Iterator[Item]:
    """Unless `is_named` says that an output is expected here, only what describes itself as one is taken."""
    if isinstance(value, dict):
        yield from _walk_object(value, path, context, is_named)
    elif isinstance(value, list) and is_named and _is_streamed(value, context):
        yield text_answer("".join(filter(None, value)), path, context)
    elif isinstance(value, list):
        yield from _walk_list(value, path, context, is_named)
    elif isinstance(value, str) and _holds_answer(structure := decoded(value)):
        yield from _walk(structure, path, context, is_named=is_named)
    elif is_named and (value is None or isinstance(value, str)):
        yield text_answer(value, path, context)
    elif is_named and context.standing == "output":
        yield _unknown(value, path, context)


def _is_streamed(items: list[Any], context: Context) -> bool:
    """Whether texts are the pieces of one answer, as a traced generator leaves them, and not several answers."""
    if not all(isinstance(item, str | None) for item in items) or len(pieces := list(filter(None, items))) < 2:
        return False
    are_short = sum(map(len, pieces)) < CHUNK_LENGTH * len(pieces)
    # Tokens carry the spaces between words, except in scripts that have none.
    are_spaced = len({piece == piece.strip() for piece in pieces}) > 1 or pieces[0].endswith(" ")
    is_likely = context.trace is not None and (context.standing == "output" or not "".join(pieces).isascii())
    return are_short + are_spaced + is_likely > 1


def _holds_answer(value: Any) -> bool:
    """Whether JSON text is a saved answer. Otherwise it is what the model wrote."""
    if isinstance(value, list):
        return any(map(_holds_answer, value))
    if not isinstance(value, dict):
        return False
    if message := as_message(value):
        return bool(message["role"] == "assistant")
    if "choices" in value or "candidates" in value:
        # A quiz has choices too, and an election has candidates.
        choices = first(value, "choices", "candidates")
        choice = choices[0] if isinstance(choices, list) else None
        return isinstance(choice, dict) and not choice.keys().isdisjoint(("message", "finish_reason", "finishReason"))
    return is_response(value) or "generations" in value or _holds_answer(value.get("messages"))


def _walk_list(items: list[Any], path: str, context: Context, is_named: bool) -> Iterator[Item]:
    conversation = None
    parts: list[tuple[Json, str]] = []
    for index, item in enumerate(items):
        if isinstance(item, str) and isinstance(structure := decoded(item), dict) and as_message(structure):
            item = structure
        is_run = isinstance(item, dict) and _run_kind(item)
        message = None if is_run else as_message(item)
        # Elsewhere, a block of text says nothing of who wrote it.
        if message and message.get("is_part") and not is_named and "role" not in item and item.get("type") == "text":
            continue
        continues = message and message.get("is_part") and message["role"] == "assistant"
        if conversation and parts and not (continues and parts[0][0].get("is_part") and not _both_speak(parts, item)):
            yield from conversation.add(parts, context.line)
            parts = []
        if message:
            conversation = conversation or Conversation(context)
            parts.append((message, join(path, index)))
        elif context.standing == "input":
            yield from _walk_input(item, join(path, index), context)
        elif is_named and isinstance(item, str) and _MESSAGE_AS_STR.match(item):
            advice = "which does not say who wrote it; save messages with model_dump"
            yield Problem(f"{join(path, index)} is the str() of a message, {advice}", context.line)
        elif is_named and isinstance(item, dict) and any(word in str(item.get("type")) for word in ("image", "file")):
            continue
        else:
            yield from _walk(item, join(path, index), context, is_named=is_named)
    if conversation:
        # A finish reason beside a conversation is that of its last answer.
        yield from conversation.add(parts, context.line, context.ending) if parts else ()
        yield from conversation.end_turn()
    elif is_named and not items:
        yield Answer(context, [])


def _both_speak(parts: list[tuple[Json, str]], item: Json) -> bool:
    """Two messages in a row are two answers, whereas reasoning, a message and calls are the parts of one."""
    return item.get("type") == parts[-1][0].get("type") == "message"


def _walk_input(value: Any, path: str, context: Context) -> Iterator[Item]:
    """The steps that an agent had taken before this model call."""
    value = decoded(value)
    if isinstance(value, list):
        yield from _walk_list(value, path, context.but(standing="input", ending=None), False)
    elif isinstance(value, dict):
        for key in (*_HISTORY_KEYS, "input", "body"):
            if key in value:
                outer = _with_surroundings({**value, key: None}, context, with_history=False)
                yield from _walk_input(value[key], join(path, key), outer)


_MARKS = frozenset(
    {"type", "role", "from", "lc", "run_type", "event", "choices", "candidates", "object", "done", "delta"}
    | {"observations", "htmlPath", "html_path", "bookmarked", "release"}
)
"""An object with none of these keys does not describe itself, which saves the checks for most records."""


def _walk_object(value: Json, path: str, context: Context, is_named: bool) -> Iterator[Item]:
    if _MARKS.isdisjoint(value):
        yield from _walk_fields(value, path, context, is_named)
    elif _is_saved(value):
        yield _saved_answer(value, path, context)
    elif kind := _run_kind(value):
        yield from _walk_run(value, kind, path, context)
    elif message := as_message(value):
        if is_named or "role" in value or value.get("type") != "text":
            yield from Conversation(context).add([(message, path)], context.line, context.ending)
    elif is_named and is_chunk(value):
        yield Problem(CHUNK, context.line)
    elif is_response(value) and (_holds_answer(value) or (is_named and not any(map(value.get, _OUTPUT_KEYS)))):
        answers = list(read_response(value, path, _with_surroundings(value, context)))
        has_choices = "choices" in value or "candidates" in value
        others = {key: value[key] for key in value if key not in (_CHOICE_KEYS if has_choices else _RESPONSE_KEYS)}
        yield from _walk_fields(others, path, context, is_named, answers)
    elif value.get("type") == "not_implemented" and "repr" in value:
        yield from _walk(value["repr"], join(path, "repr"), context.but(standing="doubtful"), is_named=is_named)
        if is_named and context.standing == "output":
            yield Problem(f"LangChain saved only the repr of {path or 'this record'}", context.line)
    else:
        yield from _walk_fields(unwrapped(value), path, context, is_named)


def _output_keys(value: Json) -> list[str]:
    keys = [key for key in _OUTPUT_KEYS if key in value]
    # As plain strings, these two are a log's own words and unparsed bytes.
    keys = [key for key in keys if key not in ("message", "body") or isinstance(decoded(value[key]), dict)]
    # Beside an output, a `text` is its input or a copy of it.
    if "text" in value and not any(value[key] for key in keys):
        keys.append("text")
    # A status code or a flag beside an output is not another one.
    return [key for key in keys if not isinstance(value[key], int | float)] or keys


def _walk_fields(value: Json, path: str, context: Context, is_named: bool, own: Sequence[Item] = ()) -> Iterator[Item]:
    """The answers in an object's fields. `own` has those that were read from the object as a response."""
    keys = _output_keys(value) if is_named else []
    inner = _with_surroundings(value, context)
    groups: list[list[Item]] = [list(own)] if own else []
    for key, item in value.items():
        if not item or key in keys or isinstance(item, int | float):
            continue
        place = join(path, key)
        if key in _HISTORY_KEYS:
            history = _with_surroundings(value, context, with_history=False)
            history.ending = None if any(map(value.get, keys)) else history.ending
            item = structure if holds_messages(structure := decoded(item)) else item
            groups.append(list(_walk(item, place, history, is_named=is_named and key == "messages")))
        elif key in ("input", "inputs", "request", "prompt"):
            if not isinstance(item, str) or item[0] in "[{":
                yield from _walk_input(item, place, context)
        elif key == "intermediate_steps":
            yield from _executor_steps(item, place, inner)
        elif keys and key in _REASONING_KEYS and isinstance(item, str):
            ending = None if any(map(value.get, keys)) else inner.ending
            groups.append([Answer(inner, [Output(place, item, "reasoning")], ending)])
        elif keys and key == "tool_calls":
            message = {"role": "assistant", "content": None, "tool_calls": item}
            groups.append(list(Conversation(inner).add([(message, place)], inner.line, inner.ending)))
        elif _kind_of_key(key) != "ignored":
            groups.append(_walk_other(key, item, place, inner, is_named))
    groups += [list(_walk(value[key], join(path, key), inner)) for key in keys]
    found = groups[0] if len(groups) == 1 else _without_copies(groups, value, context.trace)
    has_answer = keys or not all(map(_is_doubtful, found))
    if has_answer or not is_named or not path or context.standing == "doubtful" or holds_messages(value):
        yield from found
    elif context.trace is None:
        yield Answer(context, []) if value.get("error") or not value else _unknown(value, path, context)
    elif context.standing == "output":
        yield text_answer(value, path, context)
    else:
        # A chain names its results as it likes.
        for key, item in value.items():
            if _kind_of_key(key) != "ignored":
                yield from _walk(item, join(path, key), inner)


def _walk_other(key: str, item: Any, path: str, context: Context, is_named: bool) -> list[Item]:
    """A field that is not known as either input or output."""
    may_hold_answers = context.standing != "doubtful" and (type(item) is not str or item[0] in "[{")
    if may_hold_answers and (found := list(_walk(item, path, context, is_named=False))):
        return found
    is_suggestive = _kind_of_key(key) == "suggestive"
    is_returned = is_named and context.trace is not None and key != "text"
    if context.standing == "copy":
        # A chain's state has labels and ids beside its results.
        is_result = is_suggestive or (is_returned and isinstance(item, str) and len(item) > _LONGEST_LABEL)
        return list(_walk(item, path, context)) if is_result and is_named else []
    if is_suggestive or is_returned or context.standing == "doubtful":
        return list(_walk(item, path, context.but(standing="doubtful")))
    return []


def _without_copies(groups: list[list[Item]], value: Json, trace: str | None) -> list[Item]:
    """A record may hold one answer twice, as its last message and as its `output`."""
    messages = value.get("messages")
    last = as_message(messages[-1]) if isinstance(messages, list) and messages else None
    awaits_answer = last is not None and last["role"] != "assistant"
    seen: dict[tuple[ChannelName, str], Answer] = {}
    kept: list[Item] = []
    for group in sorted(groups, key=lambda group: any(_is_doubtful(item) for item in group[:1])):
        answers = [item for item in group if isinstance(item, Answer) and item.context.trace == trace]
        for answer in answers:
            for output in answer.outputs:
                if original := seen.get((output.channel, output.text)):
                    original.ending = original.ending or answer.ending
            answer.outputs = [output for output in answer.outputs if (output.channel, output.text) not in seen]
        for answer in answers:
            if not (awaits_answer and answer.outputs and "messages." in answer.outputs[0].path):
                seen.update({(output.channel, output.text): answer for output in answer.outputs})
        kept += group
    return kept


def _is_doubtful(item: Item) -> bool:
    return isinstance(item, Answer) and item.context.standing == "doubtful"


def _executor_steps(pairs: Any, path: str, context: Context) -> Iterator[Turn]:
    """The pairs of action and result that LangChain's `AgentExecutor` returns."""
    steps = []
    for index, pair in enumerate(pairs if isinstance(pairs, list) else ()):
        if isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], dict):
            action = unwrapped(pair[0])
            tool, call_id = str(action.get("tool")), action.get("tool_call_id")
            steps.append(AgentStep(context.line, join(path, index), tool, action.get("tool_input"), pair[1], call_id))
    if steps:
        yield Turn(context, steps)


def _unknown(value: object, path: str, context: Context) -> Problem:
    place = f" in {path}" if path else ""
    return Problem(f"found no model output{place}; name it with --field{_keys(value)}", context.line)


def _keys(value: object) -> str:
    return f"; the keys are: {', '.join(value)[:_KEYS_SHOWN]}" if isinstance(value, dict) and value else ""


# What `DetectorService(save_to=...)` writes


def _is_saved(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(event := value.get("event"), dict):
        return False
    return (
        "output" in value and value.get("channel") in get_args(ChannelName) and ("kind" in event or "action" in event)
    )


def _saved_answer(value: Json, path: str, context: Context) -> Answer | Problem:
    event, prompt, ending = value["event"], str(value.get("prompt") or ""), ending_of(value)
    if event.get("kind") == "server_cut":
        ending = "repetition"  # The server decided, whatever the sensitivity.
    was_cut = event.get("action") != "observed" and not ending
    context = context.but(prompt=lambda: prompt)
    if event.get("kind") != "duplicate_calls":
        tool = None if value.get("tool") is None else str(value["tool"])
        output = Output(join(path, "output"), arguments_text(value["output"]), value["channel"], tool)
        return Answer(context, [output], ending, was_cut=was_cut)
    if not value.get("tool_calls"):
        return Problem("this record of duplicate calls does not list its tool_calls", context.line)
    calls = [
        Output(join(path, f"tool_calls.{index}"), arguments_text(call["args"]), "tool_args", str(call["name"] or ""))
        for index, call in enumerate(value["tool_calls"])
    ]
    return Answer(context, calls, ending, was_cut=was_cut, only_flood=True)


# LangSmith's runs, and Langfuse's traces and observations

_RUN_KINDS = {
    **dict.fromkeys(("llm", "chat_model", "generation"), "model"),
    **dict.fromkeys(("chain", "span", "agent", "event"), "chain"),
    **dict.fromkeys(("retriever", "embedding", "prompt", "parser", "evaluator", "guardrail"), "other"),
    "tool": "tool",
}
_TRACE_KEYS = ("trace_id", "traceId")
_PARENT_KEYS = ("parent_run_id", "parentObservationId", "parent_observation_id")
_OBSERVATION_KEYS = frozenset({*_TRACE_KEYS, "startTime", "start_time", "parentObservationId", "modelParameters"})


def _run_kind(value: Json) -> str | None:
    if isinstance(kind := value.get("run_type"), str):
        is_run = "inputs" in value or "outputs" in value or ("trace_id" in value and not _output_keys(value))
        return _RUN_KINDS.get(kind.lower(), "chain") if is_run else None
    if isinstance(kind := value.get("type"), str) and kind.lower() in _RUN_KINDS and "content" not in value:
        signs = kind.isupper() + ("output" in value) + (not _OBSERVATION_KEYS.isdisjoint(value))
        return _RUN_KINDS[kind.lower()] if signs > 1 and _output_keys(value) in ([], ["output"]) else None
    is_trace = first(value, "htmlPath", "html_path") or "observations" in value or "bookmarked" in value
    return "chain" if "id" in value and "output" in value and (is_trace or {"release", "tags"} <= set(value)) else None


def _payload(value: Any) -> Any:
    """Langfuse exports a run's input and output as JSON text, and some versions encode that text once more."""
    for _ in range(2):
        if isinstance(value, str) and (value == "null" or value[:1] == value[-1:] == '"'):
            with suppress(ValueError):
                value = json.loads(value)
    return value


def _walk_run(run: Json, kind: str, path: str, context: Context) -> Iterator[Item]:
    input_key, output_key = ("inputs", "outputs") if "run_type" in run else ("input", "output")
    given, output = decoded(_payload(run.get(input_key))), _payload(run.get(output_key))
    if kind != "model" or output_key == "outputs":
        output = decoded(output)
    own, parent = name_of(first(run, "id", "run_id")), name_of(first(run, *_PARENT_KEYS))
    known_trace = first(run, *_TRACE_KEYS) or context.trace or parent
    trace = str(known_trace or own or f"{id(run)}:{context.line}:{run.get('start_time')}")
    outer = Context(context.line, standing="output" if kind == "model" else "copy", trace=trace)
    outer.run = TracedRun(own, parent, path, is_inner=bool(parent or run.get("type")))
    # A model is given its messages, and not the settings beside them.
    is_request = kind == "model" and isinstance(given, dict) and not _PROMPT_KEYS.isdisjoint(given)
    inner = _with_surroundings(given if is_request else {"input": given}, outer)
    inner.ending = ending_of(run) or _ending_by_count(run)
    failure = run.get("error") or (run.get("level") == "ERROR" and first(run, "statusMessage", "status_message"))
    yield Answer(outer.but(standing="copy"), [])  # Whatever follows, the record has been understood.
    if kind == "tool":
        result = output.get("output", output) if isinstance(output, dict) else output
        result = message["content"] if (message := as_message(result)) else result
        step = AgentStep(
            context.line, path, str(run.get("name")), given, result or (failure and f"Error: {failure}") or ""
        )
        yield ToolRun(outer, str(first(run, "start_time", "startTime") or ""), step)
    elif kind != "other":
        # Model calls that name no trace may still be one agent's, and then their inputs repeat its steps.
        is_loose = kind == "model" and not known_trace
        yield from _walk_input(given, join(path, input_key), outer.but(trace=None) if is_loose else outer)
        if output:
            yield from _walk(output, join(path, output_key), inner)
        elif kind == "model" and not failure and _lacks_output(run, output_key):
            yield Problem("this model call was exported without its output", context.line)
    for key in ("child_runs", "observations", "children"):
        yield from _walk(run.get(key), join(path, key), outer, is_named=False)


def _output_tokens(run: Json) -> str:
    usage = decoded(first(run, "usageDetails", "usage_details", "usage"))
    counts = usage if isinstance(usage, dict) else {}
    return _count(first(counts, "output", "completion_tokens") or first(run, "completion_tokens", "completionTokens"))


def _count(value: object) -> str:
    """pandas writes whole numbers as `11.0` in a column that has gaps."""
    return str(value or 0).removesuffix(".0")


def _lacks_output(run: Json, output_key: str) -> bool:
    """A call that is still running, or that said nothing, has no output to scan."""
    return _output_tokens(run) != "0" or (output_key not in run and bool(first(run, "end_time", "endTime")))


def _ending_by_count(run: Json) -> str | None:
    """Langfuse seldom keeps the finish reason, but it has the token limit and the count."""
    settings = decoded(first(run, "modelParameters", "model_parameters"))
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens")
    limit = first(settings, *names) if isinstance(settings, dict) else None
    return "length" if limit and _count(limit) == _output_tokens(run) else None

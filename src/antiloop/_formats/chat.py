"""OpenAI's Chat Completions and Completions, which LiteLLM and most local servers speak too."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import compress
from typing import Any
from urllib.parse import urlsplit

from antiloop._core.call import Sink
from antiloop._core.events import Usage
from antiloop._core.providers import PLAIN_PREFILL, Prefill, Provider, chat_provider, server_of
from antiloop._core.recovery import Holding
from antiloop._core.sampling import Continuation, Sampling
from antiloop._detection.policy import ChannelName
from antiloop._formats import base
from antiloop._formats.base import Json, Request, StreamedText, arguments_text, fields, put, read_content

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_text", "reasoning_details")
_OTHER_KEYS = frozenset({*_REASONING_KEYS, "refusal", "audio", "function_call", "tool_calls"})
_GRAMMARS = ("grammar", "json_schema", "guided_json", "guided_regex", "guided_grammar", "structured_outputs", "regex")
_LIMIT_KEYS = ("max_tokens", "max_completion_tokens", "n_predict")
_NOT_STREAMED = frozenset({"role", "id", "type", "name", "format"})
"""Strings that a delta gives whole, and that some servers give again in each one."""


def read_message(message: Mapping[str, Any], sink: Sink, choice: Hashable = 0) -> None:
    """A message or a delta of one. Ollama's messages have this shape too."""
    content = message.get("content")
    if _OTHER_KEYS.isdisjoint(compress(message, message.values())) and (type(content) is str or content is None):
        if content:
            sink.add("text", content, choice)
        return
    # Servers that send two of these send the same text in both.
    read_content(next(filter(None, map(message.get, _REASONING_KEYS)), None), sink, choice, "reasoning")
    audio = message.get("audio")
    read_content(content or message.get("refusal") or (audio and fields(audio).get("transcript")), sink, choice)
    legacy = message.get("function_call")
    for item in message.get("tool_calls") or ([{"function": legacy}] if legacy else ()):
        call = fields(item)
        function = fields(call.get("function") or call.get("custom") or {})
        arguments = arguments_text(function.get("arguments", function.get("input")))
        sink.add_arguments(call.get("index"), arguments, function.get("name"), call.get("id"), choice)


def edit_message(message: Any, channel: ChannelName, text: str, alone: bool) -> None:
    if channel == "text":
        found = fields(message)
        put(message, **{"refusal" if found.get("refusal") and not found.get("content") else "content": text})
    else:
        put(message, **{key: text for key in _REASONING_KEYS if isinstance(fields(message).get(key), str)})
    if alone:
        put(message, tool_calls=None, function_call=None, **({} if channel == "text" else {"content": ""}))


class _Fold(base.Fold):
    def __init__(self, server: str | None) -> None:
        self._server = server
        self._envelope: Json = {}
        self._choices: dict[int, Json] = {}

    def add(self, document: Json) -> None:
        base.keep_latest(self._envelope, document)
        for choice in document.get("choices") or ():
            whole = self._choices.setdefault(choice.get("index") or 0, {})
            for key, value in choice.items():
                if key == "delta":
                    _merge(whole.setdefault("message", {}), value or {})
                elif key in ("text", "message") and "delta" in choice:
                    continue  # Together and Perplexity repeat the delta in these.
                elif key in ("text", "logprobs"):
                    _merge(whole, {key: value})
                elif value or key not in whole:
                    whole[key] = value

    def whole(self) -> Json:
        choices = [base.joined(choice) for _, choice in sorted(self._choices.items())]
        for message in (choice["message"] for choice in choices if "message" in choice):
            message.setdefault("role", "assistant")
            for call in message.get("tool_calls") or ():
                if self._server != "ollama":
                    call.pop("index", None)
            # Where the answer is something other than text, the local servers send an empty string and others null.
            is_other = any(map(message.get, ("tool_calls", "function_call", "refusal")))
            if not message.get("content"):
                message["content"] = None if is_other and self._server not in ("ollama", "llama.cpp") else ""
        whole = {key: value for key, value in self._envelope.items() if key != "obfuscation"}
        if "object" in whole:
            whole["object"] = whole["object"].removesuffix(".chunk")
        return {**whole, "choices": choices}


def _merge(whole: Json, delta: Json) -> None:
    for key, value in delta.items():
        old = whole.get(key)
        if isinstance(value, str) and key not in _NOT_STREAMED:
            if type(old) is StreamedText:
                old.append(value)
            elif type(old) is list:  # Mistral sends its thinking as blocks, and then its text as strings.
                _merge_items(old, [{"type": "text", "text": value}] if value else [])
            else:
                whole[key] = StreamedText([value])
        elif isinstance(value, dict):
            whole[key] = old = old or {}
            _merge(old, value)
        elif isinstance(value, list):
            if type(old) is not list:
                whole[key] = old = [{"type": "text", "text": old}] if any(old or ()) else []
            _merge_items(old, value)
        elif not old and (value is not None or key not in whole):
            whole[key] = value


def _merge_items(whole: list[Any], items: list[Any]) -> None:
    for item in items:
        if not isinstance(item, dict) or "logprob" in item:
            whole.append(item)
            continue
        index = item.get("index")
        earlier = whole[-1:] if index is None else reversed(whole)
        target = next((old for old in earlier if old.get("index") == index), None)
        if target is None or not _continues(target, item):
            whole.append(target := {})
        _merge(target, item)


def _continues(old: Json, item: Json) -> bool:
    """Whether an item of a streamed list is more of an earlier one."""
    if function := item.get("function") or item.get("custom"):
        arguments = "".join((old.get("function") or {}).get("arguments") or ())
        is_same = item.get("id") in (None, "", old.get("id")) and (item.get("id") or "index" in item)
        return bool(not function.get("name") or is_same or (arguments and not arguments.rstrip().endswith("}")))
    kind = item.get("type")
    return kind in (None, old.get("type")) and ("index" in item or kind in ("text", "thinking", "reasoning.text"))


class _Splice(base.Splice):
    def __init__(self, api: base.Api) -> None:
        super().__init__(api)
        self._identity: Json = {}
        self._has_started = False

    def _identify(self, document: Json) -> None:
        self._identity = self._identity or {key: document[key] for key in ("id", "created") if key in document}

    def sent(self, document: Json) -> None:
        if not self._has_started and document.get("choices"):
            self._has_started = True
            self._identify(document)

    def rewrite(self, document: Json) -> Iterable[Json]:
        document |= self._identity
        if self._has_started:
            for choice in document.get("choices") or ():
                (choice.get("delta") or {}).pop("role", None)  # SDKs would join it to the first one.
        return super().rewrite(document)

    def heartbeat(self, held: Json) -> Json | None:
        if not held.get("choices"):
            return None
        nothing: Json = {"delta": {}} if "delta" in held["choices"][0] else {"text": ""}
        self._identify(held)
        envelope: Json = {key: held[key] for key in ("object", "model") if key in held}
        return {**envelope, **self._identity, "choices": [{"index": 0, **nothing, "finish_reason": None}]}


class Chat(base.Api):
    provider = "openai-compatible"
    splice = _Splice
    error_statuses = {"rate_limit_exceeded": 429, "invalid_request_error": 400}  # noqa: RUF012

    def read(self, document: Mapping[str, Any], sink: Sink) -> bool:
        for item in document.get("choices") or ():
            choice = item if type(item) is dict else fields(item)
            index = choice.get("index") or 0
            if message := choice.get("delta") or choice.get("message"):
                read_message(message if type(message) is dict else fields(message), sink, index)
            else:
                read_content(choice.get("text"), sink, index)
            if reason := choice.get("finish_reason"):
                sink.end(reason, index)
        return "choices" in document or "usage" in document

    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        choice = fields(document)["choices"][0]
        if delta := fields(choice).get("delta"):
            edit_message(delta, channel, text, alone)
        put(choice, text=text)
        if alone:
            put(choice, finish_reason=None)
            put(document, usage=None)
        return document

    def fold(self, server: str | None) -> base.Fold:
        return _Fold(server)

    def is_ending(self, document: Json) -> bool:
        return any(choice.get("finish_reason") for choice in document.get("choices") or ())

    def add_usage(self, document: Json, usage: Usage) -> None:
        if counts := document.get("usage"):
            read, written = usage.input_tokens, usage.output_tokens
            base.add_counts(counts, prompt_tokens=read, completion_tokens=written, total_tokens=read + written)

    def lacks_usage(self, whole: Any) -> bool:
        return isinstance(whole, dict) and not whole.get("usage")

    def holding(self, body: Json) -> Holding:
        if _choice_count(body) > 1 or body.get("audio"):
            return "everything"
        has_schema = (body.get("response_format") or {}).get("type", "text") != "text"
        return "answer" if has_schema or any(map(body.get, _GRAMMARS)) else "echoes"

    def sampling(self, request: Request) -> Sampling:
        deployment = request.url.partition("/deployments/")[2].partition("/")[0]
        model = request.body.get("model") or deployment or None
        provider = chat_provider(str(model or ""), urlsplit(request.url).hostname or "")
        return Sampling.read({"model": model}, request.body, provider=provider)

    def is_generation(self, body: Json) -> bool:
        return self.history_keys[-1] in body

    def as_stream(self, request: Request) -> Request | None:
        body = request.body
        # Streamed audio comes in another encoding, and some servers mix several choices up or leave out logprobs.
        if _choice_count(body) > 1 or any(
            map(body.get, ("audio", "logprobs", "prompt_logprobs", "return_token_ids", "echo"))
        ):
            return None
        # Mistral always reports usage, and refuses the option.
        options = {} if server_of(request.url) == "mistral" else {"stream_options": {"include_usage": True}}
        return Request(request.url, {**body, "stream": True, **options})

    def names_of(self, setting: str, body: Json, provider: Provider, server: str | None) -> Iterable[str]:
        if setting != "max_tokens":
            return super().names_of(setting, body, provider, server)
        names = [key for key in _LIMIT_KEYS if body.get(key)] or ["max_completion_tokens"]
        # Ollama reads only the older name, and before the first response any compatible server may be Ollama.
        return [*names, "max_tokens"] if provider == "openai-compatible" and server in ("ollama", "") else names


class Completions(Chat):
    history_keys = ("prompt",)

    def is_resumable(self, body: Json) -> bool:
        return super().is_resumable(body) and isinstance(body.get("prompt"), str) and not body.get("echo")

    def names_of(self, setting: str, body: Json, provider: Provider, server: str | None) -> Iterable[str]:
        return ["max_tokens"] if setting == "max_tokens" else super().names_of(setting, body, provider, server)

    def prefill(self, body: Json, chosen: Prefill | None) -> Prefill:
        return PLAIN_PREFILL

    def next_prompt(self, body: Json, sampling: Sampling, continuation: Continuation | None) -> Json:
        """The model would take an instruction for part of the text, so there is none."""
        return {"prompt": body["prompt"] + continuation.text.rstrip()} if continuation else {}


def _choice_count(body: Json) -> int:
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    return int(max(body.get("n") or 1, body.get("best_of") or 1, prompts))

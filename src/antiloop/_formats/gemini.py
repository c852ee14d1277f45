"""Gemini's `generateContent`. Its JSON is in camel case, and its SDK's objects are in snake case."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from antiloop._core.call import Sink
from antiloop._core.events import Usage
from antiloop._core.providers import Provider
from antiloop._core.recovery import Holding
from antiloop._core.sampling import Continuation, Sampling
from antiloop._detection.policy import ChannelName
from antiloop._formats import base
from antiloop._formats.base import Json, Request, StreamedText, arguments_text, fields, put

_MODEL_IN_URL = re.compile(r"(?<=models/)[^/:]+(?=:)")
_NAMES = {"temperature": "temperature", "max_tokens": "maxOutputTokens", "stop": "stopSequences"}


def _parts(candidate: Any) -> list[Any]:
    return fields(fields(candidate).get("content") or {}).get("parts") or []


def _config(body: Json) -> Json:
    return body.get("generationConfig") or body.get("generation_config") or {}


class _Fold(base.Fold):
    def __init__(self) -> None:
        self._whole: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []
        self._citations: Json = {}

    def add(self, document: Json) -> None:
        base.keep_latest(self._whole, document)
        for candidate in document.get("candidates") or ():
            base.keep_latest(self._candidate, candidate)
            for key, sources in (candidate.get("citationMetadata") or {}).items():
                self._citations.setdefault(key, []).extend(sources)
            for part in _parts(candidate):
                self._add_part(part)

    def _add_part(self, part: Json) -> None:
        last = self._parts[-1] if self._parts else {}
        if "text" not in part:
            self._parts.append(part)
        elif "text" in last and last.get("thought") == part.get("thought"):
            last["text"].append(part["text"])
            last |= {key: value for key, value in part.items() if key != "text"}
        elif part["text"] or len(part) > 1:
            self._parts.append({**part, "text": StreamedText([part["text"]])})

    def whole(self) -> Json:
        if self._parts:
            self._candidate["content"] = {"role": "model", "parts": base.joined(self._parts)}
        if self._citations:
            self._candidate["citationMetadata"] = self._citations
        return {**self._whole, "candidates": [self._candidate]} if self._candidate else self._whole


class _Splice(base.Splice):
    _id: str | None = None

    def sent(self, document: Json) -> None:
        self._id = self._id or document.get("responseId")

    def rewrite(self, document: Json) -> Iterable[Json]:
        return super().rewrite({**document, "responseId": self._id} if self._id else document)

    def heartbeat(self, held: Json) -> Json:
        return {"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}]}


class Gemini(base.Api):
    provider = "gemini"
    splice = _Splice
    history_keys = ("systemInstruction", "system_instruction", "contents")

    def read(self, document: Mapping[str, Any], sink: Sink) -> bool:
        for candidate in map(fields, document.get("candidates") or ()):
            index = candidate.get("index") or 0
            for part in map(fields, _parts(candidate)):
                if text := part.get("text"):
                    sink.add("reasoning" if part.get("thought") else "text", text, index)
                elif call := fields(part.get("functionCall") or part.get("function_call") or {}):
                    sink.add_arguments(None, arguments_text(call.get("args") or {}), call.get("name"), None, index)
                elif part.get("executableCode") or part.get("executable_code"):
                    sink.note_hosted_tool()
            if reason := candidate.get("finishReason") or candidate.get("finish_reason"):
                sink.end(getattr(reason, "value", reason), index)
        if (document.get("promptFeedback") or {}).get("blockReason"):
            sink.end("blocked")
        return not document.keys().isdisjoint(("candidates", "usageMetadata", "promptFeedback"))

    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        candidate = fields(document)["candidates"][0]
        parts = _parts(candidate)
        is_thought = channel == "reasoning"
        own = [part for part in parts if fields(part).get("text") and bool(fields(part).get("thought")) == is_thought]
        for part in own:
            put(part, text=text if part is own[0] else "")
        if alone:
            parts[:] = own[:1]
            put(candidate, finishReason=None, finish_reason=None)
        return document

    def fold(self, server: str | None) -> base.Fold:
        return _Fold()

    def is_ending(self, document: Json) -> bool:
        return any(candidate.get("finishReason") for candidate in document.get("candidates") or ())

    def add_usage(self, document: Json, usage: Usage) -> None:
        if counts := document.get("usageMetadata"):
            read, written = usage.input_tokens, usage.output_tokens
            base.add_counts(counts, promptTokenCount=read, candidatesTokenCount=written, totalTokenCount=read + written)

    def holding(self, body: Json) -> Holding:
        config = _config(body)
        if (config.get("candidateCount") or config.get("candidate_count") or 1) > 1:
            return "everything"
        kind = config.get("responseMimeType") or config.get("response_mime_type") or "text/plain"
        return "echoes" if kind == "text/plain" else "answer"

    def error(self, message: str, code: str, status: int) -> Json:
        return {"error": {"code": status, "message": message, "status": code.upper()}}

    def labels(self, document: Mapping[str, Any]) -> Json:
        model = document.get("modelVersion") or document.get("model_version")
        return super().labels({"id": document.get("responseId") or document.get("response_id"), "model": model})

    def sampling(self, request: Request) -> Sampling:
        config, model = _config(request.body), _MODEL_IN_URL.search(request.url)
        settings = {setting: config.get(name) for setting, name in _NAMES.items()}
        return Sampling.read({"model": model and model[0], **settings}, config, provider="gemini")

    def is_generation(self, body: Json) -> bool:
        return isinstance(body.get("contents"), list)

    def is_streamed(self, request: Request) -> bool:
        return ":streamGenerateContent" in request.url

    def as_stream(self, request: Request) -> Request | None:
        config = _config(request.body)
        makes_media = {str(kind).upper() for kind in config.get("responseModalities") or ()} - {"TEXT"}
        if makes_media or config.get("responseLogprobs") or self.holding(request.body) == "everything":
            return None
        url = request.url.replace(":generateContent", ":streamGenerateContent")
        return Request(f"{url}{'&' if '?' in url else '?'}alt=sse", request.body)

    def with_model(self, request: Request, model: str) -> Request:
        return Request(_MODEL_IN_URL.sub(lambda _: model.removeprefix("models/"), request.url, 1), request.body)

    def names_of(self, setting: str, body: Json, provider: Provider, server: str | None) -> Iterable[str]:
        group = "generation_config" if "generation_config" in body else "generationConfig"
        return [f"{group}.{_NAMES[setting]}"]

    def next_prompt(self, body: Json, sampling: Sampling, continuation: Continuation | None) -> Json:
        turns = list(body["contents"])
        prefill = turns.pop()["parts"] if turns[-1].get("role") == "model" else []
        if sampling.instruction:
            turns[-1] = {**turns[-1], "parts": [*turns[-1]["parts"], {"text": sampling.instruction}]}
        if answer := [*prefill, *([{"text": continuation.text.rstrip()}] if continuation else ())]:
            turns.append({"role": "model", "parts": answer})
        if continuation and not continuation.prefill:
            turns.append({"role": "user", "parts": [{"text": continuation.request}]})
        return {"contents": turns}

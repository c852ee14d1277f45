"""Ollama's own API: `/api/chat` and `/api/generate`."""

from collections.abc import Mapping
from typing import Any

from antiloop._core.call import Sink
from antiloop._core.events import Usage
from antiloop._core.providers import PLAIN_PREFILL, Prefill
from antiloop._core.recovery import Holding
from antiloop._core.sampling import Continuation, Sampling
from antiloop._detection.policy import ChannelName
from antiloop._formats import base
from antiloop._formats.base import Json, Request, StreamedText, fields, put, read_content
from antiloop._formats.chat import edit_message, read_message


class _Fold(base.Fold):
    def __init__(self) -> None:
        self._whole: Json = {}

    def add(self, document: Json) -> None:
        self._merge(self._whole, document)

    def _merge(self, whole: Json, document: Json) -> None:
        for key, value in document.items():
            if key == "message":
                self._merge(whole.setdefault(key, {}), value)
            elif key in ("content", "response", "thinking"):
                whole.setdefault(key, StreamedText()).append(value or "")
            elif key in ("tool_calls", "logprobs"):
                whole.setdefault(key, []).extend(value or ())
            else:
                whole[key] = value

    def whole(self) -> Json:
        return dict(base.joined(self._whole))


class _Splice(base.Splice):
    def heartbeat(self, held: Json) -> Json:
        nothing = {"message": {"role": "assistant", "content": ""}} if "message" in held else {"response": ""}
        return {"model": held.get("model"), "created_at": held.get("created_at"), **nothing, "done": False}


class OllamaChat(base.Api):
    provider = "ollama"
    splice = _Splice
    is_sse = False

    def read(self, document: Mapping[str, Any], sink: Sink) -> bool:
        if message := document.get("message"):
            read_message(fields(message), sink)
        else:
            read_content(document.get("thinking"), sink, 0, "reasoning")
            read_content(document.get("response"), sink)
        if document.get("done"):
            sink.end(document.get("done_reason") or "stop")
        return "done" in document or "message" in document

    def edit(self, document: Any, channel: ChannelName, text: str, *, alone: bool = False) -> Any:
        if message := fields(document).get("message"):
            edit_message(message, channel, text, alone)
        put(document, **{"response" if channel == "text" else "thinking": text})
        if alone:
            put(document, done=False, done_reason=None)
        return document

    def fold(self, server: str | None) -> base.Fold:
        return _Fold()

    def is_ending(self, document: Json) -> bool:
        return bool(document.get("done"))

    def add_usage(self, document: Json, usage: Usage) -> None:
        if self.is_ending(document):
            base.add_counts(document, prompt_eval_count=usage.input_tokens, eval_count=usage.output_tokens)

    def holding(self, body: Json) -> Holding:
        return "answer" if body.get("format") else "echoes"

    def error(self, message: str, code: str, status: int) -> Json:
        return {"error": message}

    def sampling(self, request: Request) -> Sampling:
        return Sampling.read(request.body.get("options") or {}, {"model": request.body.get("model")}, provider="ollama")

    def is_streamed(self, request: Request) -> bool:
        return request.body.get("stream") is not False

    def as_stream(self, request: Request) -> Request | None:
        # A request without a prompt only loads or unloads the model.
        return super().as_stream(request) if request.body.get(self.history_keys[-1]) else None


def _continues_prompt(body: Json) -> bool:
    """Otherwise the prompt is closed as a user's turn. A suffix asks for the code that goes between the two."""
    return bool(body.get("raw") or body.get("suffix"))


class OllamaGenerate(OllamaChat):
    history_keys = ("system", "prompt")

    def prefill(self, body: Json, chosen: Prefill | None) -> Prefill | None:
        return PLAIN_PREFILL if _continues_prompt(body) else None

    def next_prompt(self, body: Json, sampling: Sampling, continuation: Continuation | None) -> Json:
        if _continues_prompt(body):
            return {"prompt": body["prompt"] + continuation.text.rstrip()} if continuation else {}
        prompt = sampling.prompt(body.get("prompt") or "")
        if continuation:
            prompt += f"\n\nYour answer so far:\n{continuation.text}\n\n{continuation.request}"
        return {"prompt": prompt}

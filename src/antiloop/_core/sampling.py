"""What one attempt sends: its sampling, an instruction, and the text that it goes on from."""

import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, model_validator

from antiloop._core.providers import DIALECTS, Prefill, Provider, is_locked, note_joins
from antiloop._detection.text.condense import join_surrogates

ALIASES: Mapping[str, tuple[str, ...]] = {
    "temperature": ("temperature",),
    "frequency_penalty": ("frequency_penalty",),
    "presence_penalty": ("presence_penalty",),
    "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
    "seed": ("seed",),
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    "stop": ("stop", "stop_sequences"),
    "model": ("model_name", "model", "model_id", "deployment_name"),
}
"""The names that SDKs and model classes have for each setting."""


_MIN_BUDGET = 16
MIN_OVERLAP = 12
"""How many characters a reply must share with the end of the kept text to count as going on from it."""
_QUOTED_WORDS = 8
_QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Continuation:
    """The part of a cut answer that the next attempt goes on from."""

    text: str = field(repr=False)
    prefill: Prefill | None
    """How the server takes the text as the start of its answer. None means that the model must be asked to go on."""
    reasoning: str = field(default="", repr=False)
    tokens: int = 0
    """About how much of the token budget the text has used."""

    @property
    def last_words(self) -> str:
        """What a model that is asked to go on must begin with, so that the join can be verified."""
        text = self.text.strip()
        starts = [word.start() for word in re.finditer(r"\S+", text[-_QUOTED_CHARACTERS - 1 :])]
        offset = max(0, len(text) - _QUOTED_CHARACTERS - 1)
        # The window may begin inside a word. Text without spaces has nothing but that one.
        quoted = text[offset + (starts[bool(offset) :] or [1])[-_QUOTED_WORDS:][0] :] if text else ""
        last_line = quoted.rpartition("\n")[2].lstrip()
        return last_line if len(last_line) >= MIN_OVERLAP else quoted

    @property
    def request(self) -> str:
        """The user's turn that asks the model to go on."""
        start = f'Start your reply with "{self.last_words}" and write only the rest.'
        return f"Continue your answer from where it stopped. {start}"


@dataclass
class Resumption:
    """What `retry_stream` and a caller's use of `Sampling.messages` tell each other. It is no part of the value."""

    continuation: Continuation | None = field(default=None, compare=False)
    is_applied: bool = field(default=False, compare=False)
    """Whether the caller builds its request with `messages`, so that a continuation reaches the server."""


class _SamplingFields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    temperature: float | None = Field(default=None, ge=0)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    repeat_penalty: float | None = Field(default=None, gt=0)
    """The multiplicative penalty of llama.cpp, vLLM and Ollama; 1 is none."""
    seed: int | None = None
    max_tokens: int | None = Field(default=None, gt=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    instruction: str | None = Field(default=None, min_length=1)
    """Text to add to the end of the prompt."""


class Step(_SamplingFields):
    """One retry of a `Ladder`. What it leaves unset stays as in the attempt before."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    model: Any = None
    """Another model: its name, or a LangChain chat model."""


class Sampling(_SamplingFields):
    """The settings of one attempt. `None` leaves a setting to the server."""

    model: str | None = None
    """The model's name."""
    provider: Provider = "openai-compatible"
    """Decides which settings a retry may change, and their names in `kwargs()`."""
    locked: bool = False
    """The model refuses other sampling, so a retry can only add an instruction. By default its name decides."""

    _resumption: Resumption = PrivateAttr(default_factory=Resumption)

    @model_validator(mode="before")
    @classmethod
    def _lock_by_name(cls, values: Any) -> Any:
        if isinstance(values, dict) and "locked" not in values and isinstance(values.get("model"), str):
            return {**values, "locked": is_locked(values.get("provider", "unknown"), values["model"], {})}
        return values

    @classmethod
    def read(cls, *layers: Mapping[str, Any], provider: Provider = "unknown") -> Self:
        """Pick the settings out of a request's parameters. Earlier layers win, and odd values count as unset."""
        request = ChainMap(*({key: value for key, value in layer.items() if value is not None} for layer in layers))
        values: dict[str, Any] = {"provider": provider}
        for setting, aliases in ALIASES.items():
            found = (layer[alias] for layer in layers for alias in aliases if layer.get(alias) not in (None, ""))
            if (value := next(found, None)) is not None:
                values[setting] = [value] if setting == "stop" and isinstance(value, str) else value
        values["locked"] = is_locked(provider, str(values.get("model", "")), request)
        try:
            return cls(**values)
        except ValidationError as error:
            odd = {problem["loc"][0] for problem in error.errors()}
            return cls(**{setting: value for setting, value in values.items() if setting not in odd})

    def kwargs(self) -> dict[str, Any]:
        """The settings as keyword arguments for the provider's SDK."""
        kwargs: dict[str, Any] = {"model": self.model} if self.model else {}
        for setting, names in DIALECTS[self.provider].names.items():
            if (value := getattr(self, setting)) in (None, ()):
                continue
            for name in names:
                group, _, key = name.rpartition(".")
                (kwargs.setdefault(group, {}) if group else kwargs)[key] = list(value) if setting == "stop" else value
        continuation = self._resumption.continuation
        if continuation and continuation.prefill and continuation.prefill.request:
            kwargs.setdefault("extra_body", {}).update(continuation.prefill.request)
        return kwargs

    def _continuing(self, continuation: Continuation | None) -> Self:
        """A copy that goes on from `continuation`, with what is left of the token budget."""
        left = self.max_tokens
        if left and continuation:
            left = max(left - continuation.tokens, min(left, _MIN_BUDGET))
        copy = self.model_copy(update={"max_tokens": left})
        copy._resumption = Resumption(continuation)
        return copy

    def prompt(self, text: str) -> str:
        """`text` with the instruction, if there is one."""
        return f"{text}\n\n{self.instruction}" if self.instruction else text

    def messages(self, messages: Sequence[Any]) -> list[Any]:
        """A copy of a list of role-and-content dicts, with the instruction and any answer that is to be continued."""
        self._resumption.is_applied = True
        return next_messages(messages, self, self._resumption.continuation)


def next_messages(messages: Sequence[Any], sampling: Sampling, continuation: Continuation | None) -> list[Any]:
    """The messages of a retry. A trailing assistant message is the caller's own prefill, and stays last."""
    history = list(messages)
    prefill = history.pop() if _last_role(history) == "assistant" and not history[-1].get("tool_calls") else None
    is_responses = sampling.provider == "openai-responses"
    if note := sampling.instruction:
        if note_joins(_last_role(history), sampling.model):
            history[-1] = _extended(history[-1], "\n\n", note, "input_text" if is_responses else "text")
        else:
            history.append({"role": "user", "content": note})
    if continuation is None:
        return [*history, prefill] if prefill else history
    # Anthropic refuses a prefix that ends in whitespace, and llama.cpp doubles it.
    kept, kind = join_surrogates(continuation.text.rstrip()), "output_text" if is_responses else "text"
    answer = _extended(prefill or {"role": "assistant"}, "", kept, kind)
    if continuation.prefill is None:
        return [*history, answer, {"role": "user", "content": join_surrogates(continuation.request)}]
    if continuation.reasoning:
        answer["reasoning_content"] = continuation.reasoning
    return [*history, {**answer, **continuation.prefill.message}]


def _last_role(messages: Sequence[Any]) -> object:
    return messages[-1].get("role") if messages and isinstance(messages[-1], Mapping) else None


def _extended(message: Mapping[str, Any], gap: str, text: str, kind: str) -> dict[str, Any]:
    content = message.get("content") or ""
    longer = f"{content}{gap}{text}" if isinstance(content, str) else [*content, {"type": kind, "text": text}]
    return {**message, "content": longer}

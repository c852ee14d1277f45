"""The sampling of one attempt, and a change to it."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from antiloop._sampling.providers import DIALECTS, Provider, is_locked, note_joins

ALIASES: Mapping[str, tuple[str, ...]] = {
    "temperature": ("temperature",),
    "frequency_penalty": ("frequency_penalty",),
    "presence_penalty": ("presence_penalty",),
    "repeat_penalty": ("repeat_penalty", "repetition_penalty"),
    "seed": ("seed",),
    "max_tokens": ("max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict"),
    "stop": ("stop", "stop_sequences"),
    "model": ("model_name", "model"),
}
"""The names that SDKs and model classes have for each setting."""


class _Settings(BaseModel):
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


class Step(_Settings):
    """One rung of a `Ladder`. What it leaves unset stays as in the attempt before."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    model: Any = None
    """Another model: its name, or a LangChain chat model."""


class Sampling(_Settings):
    """The settings of one attempt. `None` leaves a setting to the server."""

    model: str | None = None
    """The model's name."""
    provider: Provider = "openai-compatible"
    """Decides which settings a retry may change, and their names in `kwargs()`."""
    locked: bool = False
    """The model refuses other sampling, so a retry can only add an instruction."""

    @classmethod
    def read(cls, *layers: Mapping[str, Any], provider: Provider = "unknown") -> Self:
        """Pick the settings out of a request's parameters. Earlier layers win, and odd values count as unset."""
        request = ChainMap(*({key: value for key, value in layer.items() if value is not None} for layer in layers))
        values: dict[str, Any] = {"provider": provider}
        for setting, aliases in ALIASES.items():
            found = (layer[alias] for layer in layers for alias in aliases if layer.get(alias) is not None)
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
        return kwargs

    def prompt(self, text: str) -> str:
        """`text` with the instruction, if there is one."""
        return f"{text}\n\n{self.instruction}" if self.instruction else text

    def messages(self, messages: Sequence[Any]) -> list[Any]:
        """A copy of a list of role-and-content dicts with the instruction, if there is one."""
        if not self.instruction:
            return list(messages)
        if messages and isinstance(last := messages[-1], Mapping) and note_joins(last.get("role"), self.model):
            return [*messages[:-1], {**last, "content": self._content(last["content"])}]
        return [*messages, {"role": "user", "content": self.instruction}]

    def _content(self, content: str | Sequence[Any]) -> str | list[Any]:
        if isinstance(content, str):
            return self.prompt(content)
        kind = "input_text" if self.provider == "openai-responses" else "text"
        return [*content, {"type": kind, "text": self.instruction}]

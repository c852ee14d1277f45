"""What each provider accepts, and under which name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Provider = Literal["openai", "openai-responses", "openai-compatible", "ollama", "anthropic", "gemini", "unknown"]


@dataclass(frozen=True)
class Dialect:
    """One provider's sampling parameters."""

    names: Mapping[str, tuple[str, ...]]
    """Where each accepted setting goes among its SDK's keyword arguments; a dot marks a nested dict."""
    max_temperature: float = 2.0
    max_stops: int | None = None


def _same(*settings: str, under: str = "") -> dict[str, tuple[str, ...]]:
    return {setting: (under + setting,) for setting in settings}


_CHAT = _same("temperature", "frequency_penalty", "presence_penalty", "seed", "stop")

DIALECTS: Mapping[Provider, Dialect] = {
    "openai": Dialect({**_CHAT, "max_tokens": ("max_completion_tokens",)}, max_stops=4),
    "openai-responses": Dialect({**_same("temperature"), "max_tokens": ("max_output_tokens",)}),
    "openai-compatible": Dialect(
        {
            **_CHAT,
            **_same("max_tokens"),
            # llama.cpp reads the first and vLLM the second; each ignores the other's.
            "repeat_penalty": ("extra_body.repeat_penalty", "extra_body.repetition_penalty"),
        }
    ),
    "ollama": Dialect({**_same(*_CHAT, "repeat_penalty", under="options."), "max_tokens": ("options.num_predict",)}),
    "anthropic": Dialect(
        # The SDK has no temperature argument, although the API takes one.
        {"temperature": ("extra_body.temperature",), **_same("max_tokens"), "stop": ("stop_sequences",)},
        max_temperature=1.0,
    ),
    # Gemini's API has penalty fields, but its models answer them with HTTP 400.
    "gemini": Dialect(
        {
            **_same("temperature", under="config."),
            "max_tokens": ("config.max_output_tokens",),
            "stop": ("config.stop_sequences",),
        },
        max_stops=5,
    ),
    "unknown": Dialect(_same("temperature", "max_tokens"), max_temperature=1.0),
}

_OPENAI_REASONING = re.compile(r"o\d(-|$)|gpt-[5-9](?!.*chat)")
_CLAUDE_FIXED = re.compile(r"claude-(opus-4[-.][7-9]|[a-z]+-[5-9])")
_OPENAI_OWN = re.compile(r"o\d(-|$)|(ft:|chat)?gpt-(?!oss)")
_MISTRAL = re.compile(r"[sx]tral")
_REFUSES_PENALTIES = re.compile(r"gemini|claude|grok")


def _bare_name(model: str | None) -> str:
    return (model or "").lower().rpartition("/")[2]


def chat_provider(model: str | None, host: str) -> Provider:
    """Who is behind a Chat Completions endpoint. Gateways pass their upstream's refusals on, so the name counts."""
    name = _bare_name(model)
    if _REFUSES_PENALTIES.search(name) or host.endswith(".googleapis.com"):
        return "unknown"
    if _OPENAI_OWN.match(name) or host.endswith((".openai.com", ".openai.azure.com")):
        return "openai"
    return "openai-compatible"


def note_joins(role: object, model: str | None) -> bool:
    """Whether a note to the model must join a last message of this role, instead of following it as the user's.

    Many chat templates refuse two user turns in a row, and Mistral's also refuse one after a tool's result.
    """
    return role == "user" or (role == "tool" and bool(_MISTRAL.search(_bare_name(model))))


def is_locked(provider: Provider, model: str | None, request: Mapping[str, object]) -> bool:
    """Whether the model refuses a change of sampling, given the request's other parameters."""
    name = _bare_name(model)
    if provider == "anthropic" or "claude" in name:
        thinking = request.get("thinking")
        thinks = isinstance(thinking, Mapping) and thinking.get("type") != "disabled"
        # Claude takes a temperature or a top_p, and refuses both together.
        has_top_p = request.get("top_p") is not None and request.get("temperature") is None
        return thinks or has_top_p or bool(_CLAUDE_FIXED.search(name))
    reasoning = request.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, Mapping) else request.get("reasoning_effort")
    return effort != "none" and bool(_OPENAI_REASONING.match(name))

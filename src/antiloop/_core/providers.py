"""What is known of providers and servers: the settings that they accept, and how they continue an answer.

Lists of model names always lag behind the providers. They only save a request: a retry that is refused all the same
is sent again without what was added.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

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

_OPENAI_REASONING = re.compile(r"o\d(-|$)|gpt-chat-latest|gpt-[5-9](?!-chat)")
_OPENAI_REASONS_ON_REQUEST = re.compile(r"gpt-5\.[1-4](?!\d|.*(codex|pro|chat))")
_FIXED = re.compile(r"claude-(opus-4[-.][7-9]|[a-z]+-([5-9]|latest))|kimi-k(2\.[6-9]|[3-9])|deepseek-reasoner")
_OPENAI_OWN = re.compile(r"o\d(-|$)|(ft:|chat)?gpt-(?!oss)")
_MISTRAL = re.compile(r"[sx]tral")
_REFUSES_PENALTIES = re.compile(r"gemini|claude|grok")
_CLAUDE_CONTINUES = re.compile(r"claude-(3|(haiku|sonnet|opus)-4([-.][015](?!\d)|-20\d{6}|$))")


def _bare_name(model: str | None) -> str:
    """Gateways put a vendor before the name, as in `openai/gpt-5`, and Bedrock as in `us.openai.gpt-5`."""
    return (model or "").lower().rpartition("/")[2].rpartition("openai.")[2]


def chat_provider(model: str | None, host: str) -> Provider:
    """Who is behind a Chat Completions endpoint. Gateways pass their upstream's refusals on, so the name counts."""
    name = _bare_name(model)
    if _REFUSES_PENALTIES.search(name) or host.endswith((".googleapis.com", ".groq.com")):
        return "unknown"
    if _OPENAI_OWN.match(name) or host.endswith((".openai.com", ".openai.azure.com")):
        return "openai"
    return "openai-compatible"


def note_joins(role: object, model: str | None) -> bool:
    """Whether a note to the model must join a last message of this role, instead of following it as the user's.

    Many chat templates refuse two user turns in a row, and Mistral's also refuse one after a tool's result.
    """
    return role == "user" or (role == "tool" and bool(_MISTRAL.search(_bare_name(model))))


def _thinks(request: Mapping[str, object]) -> bool:
    thinking = request.get("thinking")
    return isinstance(thinking, Mapping) and thinking.get("type") != "disabled"


def is_locked(provider: Provider, model: str | None, request: Mapping[str, object]) -> bool:
    """Whether the model refuses or ignores a change of sampling, given the request's other parameters."""
    name = _bare_name(model)
    if _FIXED.search(name) or ("deepseek" in name and _thinks(request)):
        return True
    if provider == "anthropic" or "claude" in name:
        # Claude takes a temperature or a top_p, and refuses both together.
        return _thinks(request) or (request.get("top_p") is not None and request.get("temperature") is None)
    reasoning = request.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, Mapping) else request.get("reasoning_effort")
    if effort is None and _OPENAI_REASONS_ON_REQUEST.match(name):
        return False
    return effort != "none" and bool(_OPENAI_REASONING.match(name))


@dataclass(frozen=True)
class Prefill:
    """How a server is told to continue a trailing assistant message."""

    request: Mapping[str, Any] = field(default_factory=dict)
    """Flags on the request."""
    message: Mapping[str, Any] = field(default_factory=dict)
    """Flags on the message."""
    takes_reasoning: bool = False
    """Whether the message may hold reasoning, which the server then closes so that the model must answer."""
    is_echoed: bool = False
    """Whether the server is known to repeat the prefix before it goes on."""


PLAIN_PREFILL = Prefill()
FLAGGED_PREFILL = Prefill({"continue_final_message": True, "add_generation_prompt": False})

_PREFILLS = {
    "llama.cpp": Prefill({**FLAGGED_PREFILL.request, "continue_final_message": "content"}, takes_reasoning=True),
    "vllm": FLAGGED_PREFILL,
    "sglang": FLAGGED_PREFILL,
    "ollama": PLAIN_PREFILL,
    "groq": PLAIN_PREFILL,
    "mistral": Prefill(message={"prefix": True}, is_echoed=True),
    "deepseek-beta": Prefill(message={"prefix": True}),
    "kimi": Prefill(message={"partial": True}),
}
_ADDRESSES = {
    "groq": re.compile(r"https://api\.groq\.com/"),
    "mistral": re.compile(r"https://(api|codestral)\.mistral\.ai/"),
    "deepseek-beta": re.compile(r"https://api\.deepseek\.com/beta/"),
    "kimi": re.compile(r"https://api\.moonshot\.(ai|cn)/"),
    "ollama": re.compile(r".*/api/(chat|generate)$"),
}
_SIGNATURES = {
    "llama.cpp": re.compile(r"llama\.cpp|b\d+-"),
    "ollama": re.compile("fp_ollama"),
    "vllm": re.compile("vllm"),
}


def server_of(url: str, header: str = "", first: Mapping[str, Any] | None = None) -> str | None:
    """Who answers, going by the address, the `Server` header and the response's first event. None if unknown."""
    first = first or {}
    marks = (header.lower(), str(first.get("system_fingerprint")))
    for name, signature in _SIGNATURES.items():
        if any(map(signature.match, marks)):
            return name
    choices = first.get("choices")
    if isinstance(choices, list) and choices and "matched_stop" in dict(choices[0]):
        return "sglang"
    return next((name for name, address in _ADDRESSES.items() if address.match(url)), None)


def prefill_of(server: str | None, provider: Provider, request: Mapping[str, Any]) -> Prefill | None:
    """None unless the server is known to continue this request. One that does not would silently start anew."""
    if request.get("continue_final_message"):
        return PLAIN_PREFILL
    if server == "deepseek-beta" and request.get("tools"):
        return None
    if server is None and provider == "anthropic":
        continues = _CLAUDE_CONTINUES.search(_bare_name(request.get("model"))) and not _thinks(request)
        return PLAIN_PREFILL if continues else None
    prefill = _PREFILLS.get(server or "")
    # The flags belong to Chat Completions. On their other APIs, only these two servers continue without any.
    if provider in ("anthropic", "openai-responses"):
        return PLAIN_PREFILL if provider == "anthropic" and server in ("llama.cpp", "ollama") else None
    return prefill

"""The model call that a callback is being told about.

LangChain gives a callback neither the model nor a say in whether the call streams. A handler can force streaming
for every call, but that mixes `n>1` choices into one and loses the usage of OpenAI-compatible servers. To decide call
by call, this module reads the model and its arguments from the stack of `on_chat_model_start`.
"""

import inspect
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage

from antiloop.langchain._models import provider_of, uses_chat_completions

_ENTRY_POINTS = frozenset({"generate", "agenerate", "stream", "astream"})
_MAX_DEPTH = 12


class _WantsTokens(BaseCallbackHandler):
    """LangChain streams a call if one of its handlers has these two methods."""

    run_inline = True
    ignore_llm = True
    ignore_chat_model = True

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output


_WANTS_TOKENS = _WantsTokens()


@dataclass(frozen=True)
class ModelCall:
    model: BaseChatModel
    method: str
    kwargs: dict[str, Any]
    """The very dict that the call goes on to use."""

    @property
    def is_async(self) -> bool:
        return self.method.startswith("a")

    def ask_for_tokens(self, manager: BaseCallbackManager, params: dict[str, Any]) -> bool:
        """Make `invoke` stream, unless it does already, may not, or has several choices. True if it now does."""
        if self.method.endswith("stream") or self._streams(manager):
            return False
        if max(params.get("n") or 1, params.get("candidate_count") or 1) > 1:
            return False
        manager.handlers.append(_WANTS_TOKENS)
        if not self._streams(manager):
            return False
        if uses_chat_completions(self.model, self.kwargs) and getattr(self.model, "stream_usage", True) is None:
            self.kwargs.setdefault("stream_usage", True)
        return True

    def _streams(self, manager: Any) -> bool:
        return self.model._should_stream(async_api=self.is_async, run_manager=manager, **self.kwargs)

    def restore_usage(self, message: AIMessage) -> None:
        """Put the counts back where an unstreamed call also has them."""
        if not (usage := message.usage_metadata):
            return
        used, written = usage["input_tokens"], usage["output_tokens"]
        if uses_chat_completions(self.model, self.kwargs):
            counts = {"prompt_tokens": used, "completion_tokens": written, "total_tokens": usage["total_tokens"]}
            message.response_metadata.setdefault("token_usage", counts)
        elif provider_of(self.model, self.kwargs) == "anthropic":
            details = usage.get("input_token_details", {})
            read, created = details.get("cache_read") or 0, details.get("cache_creation") or 0
            cached = {"cache_read_input_tokens": read, "cache_creation_input_tokens": created}
            counts = {"input_tokens": used - read - created, "output_tokens": written, **cached}
            message.response_metadata.setdefault("usage", counts)

    def sync_http_client(self) -> Any:
        """The httpx client of an OpenAI, Anthropic or Ollama model, or None."""
        sdk = getattr(self.model, "root_client", None) or getattr(self.model, "_client", None)
        client = getattr(sdk, "_client", None)
        return client if hasattr(client, "event_hooks") and not hasattr(client, "aclose") else None


def find_call() -> tuple[BaseCallbackManager | None, ModelCall | None]:
    """The callback manager and the call on whose behalf the running callback was called."""
    manager, frame = None, inspect.currentframe()
    for _ in range(_MAX_DEPTH):
        if frame is None or (frame := frame.f_back) is None:
            break
        name = frame.f_code.co_name
        if manager is None and name in ("on_chat_model_start", "on_llm_start"):
            if isinstance(owner := frame.f_locals.get("self"), BaseCallbackManager):
                manager = owner
        elif manager and name in _ENTRY_POINTS:
            local = frame.f_locals
            if isinstance(model := local.get("self"), BaseChatModel) and local.get("callback_manager") is manager:
                return manager, ModelCall(model, name, local["kwargs"])
    return manager, None

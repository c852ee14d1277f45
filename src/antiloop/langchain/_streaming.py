"""Making `invoke` stream, so that a loop is seen while it is generated.

A handler can force streaming for every call, but that mixes `n>1` choices into one and loses the usage of
OpenAI-compatible servers. So it is decided call by call.
"""

from collections.abc import AsyncIterator, Iterator
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.messages import AIMessage

from antiloop._streams.wire.model_calls import ModelCall
from antiloop.langchain._models import provider_of, uses_chat_completions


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


def ask_for_tokens(call: ModelCall, manager: BaseCallbackManager, params: dict[str, Any]) -> bool:
    """Make the call stream, unless it does already, may not, or has several choices. True if it now does."""
    if call.method.endswith("stream") or _streams(call, manager):
        return False
    if max(params.get("n") or 1, params.get("candidate_count") or 1) > 1:
        return False
    manager.handlers.append(_WANTS_TOKENS)
    if not _streams(call, manager):
        return False
    if uses_chat_completions(call.model, call.kwargs) and getattr(call.model, "stream_usage", True) is None:
        call.kwargs.setdefault("stream_usage", True)
    return True


def _streams(call: ModelCall, manager: Any) -> bool:
    return call.model._should_stream(async_api=call.is_async, run_manager=manager, **call.kwargs)


def restore_usage(call: ModelCall, message: AIMessage) -> None:
    """Put the counts back where an unstreamed call also has them."""
    usage = message.usage_metadata
    if not usage or "input_tokens" not in usage:  # A cached answer may have only a cost.
        return
    used, written = usage["input_tokens"], usage["output_tokens"]
    if uses_chat_completions(call.model, call.kwargs):
        counts = {"prompt_tokens": used, "completion_tokens": written, "total_tokens": usage["total_tokens"]}
        message.response_metadata.setdefault("token_usage", counts)
    elif provider_of(call.model, call.kwargs) == "anthropic":
        details = usage.get("input_token_details", {})
        read, created = details.get("cache_read") or 0, details.get("cache_creation") or 0
        cached = {"cache_read_input_tokens": read, "cache_creation_input_tokens": created}
        counts = {"input_tokens": used - read - created, "output_tokens": written, **cached}
        message.response_metadata.setdefault("usage", counts)

"""The LangChain model behind a callback or a plain iterator.

LangChain tells a callback neither which model is being called nor with which arguments, so they are read from the
stack of `on_chat_model_start`. This module loads LangChain's model classes: import it only once they are in use.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.language_models import BaseChatModel
from langchain_core.tracers.context import register_configure_hook

from antiloop._streams.wire.capture import Release, capture_sync

T = TypeVar("T")

_ENTRY_POINTS = frozenset({"generate", "agenerate", "stream", "astream"})
_MAX_DEPTH = 12


@dataclass(frozen=True)
class ModelCall:
    model: BaseChatModel
    method: str
    kwargs: dict[str, Any]
    """The very dict that the call goes on to use."""

    @property
    def is_async(self) -> bool:
        return self.method.startswith("a")

    def sync_http_client(self) -> Any:
        """The httpx client of a sync call to an OpenAI, Anthropic or Ollama model, or None."""
        if self.is_async:
            return None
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


class ClientFinder(BaseCallbackHandler):
    """Captures the responses of the models under a sync guard.

    Closing a sync chain or graph stream reads the model's answer to its end, unless the response is closed first.
    """

    run_inline = True
    ignore_llm = True

    def __init__(self) -> None:
        self._releases: dict[int, Release] | None = {}

    def around(self, step: Callable[[], T]) -> Callable[[], T]:
        """`step`, with this handler added to the model calls that it makes."""
        enter, leave = _current_finder.set, _current_finder.reset

        def found() -> T:
            token = enter(self)
            try:
                return step()
            finally:
                leave(token)

        return found

    def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
        call, releases = find_call()[1], self._releases
        if call and releases is not None and (client := call.sync_http_client()) and id(client) not in releases:
            release = capture_sync(client)
            if releases.setdefault(id(client), release) is not release or self._releases is None:
                release()  # Another thread was quicker, or the guard has ended meanwhile.

    def release(self) -> None:
        releases, self._releases = self._releases or {}, None
        for release in list(releases.values()):
            release()


_current_finder: ContextVar[ClientFinder | None] = ContextVar("antiloop_client_finder", default=None)
register_configure_hook(_current_finder, inheritable=False)

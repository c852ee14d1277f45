"""Finding the HTTP response under a framework's stream.

Closing a LangChain iterator, or raising from a callback, often leaves the socket open until the cycle collector runs,
and the server keeps generating. Closing the response itself always works, and reading it shows the reasoning that
ChatOpenAI drops. But no framework hands the response out, so it is picked up when the SDK starts to read it, through
a documented hook. A hook is in place only while a guarded call runs, and ignores calls outside a guard's context.
"""

import sys
import threading
from collections.abc import AsyncGenerator, Callable
from typing import Any

from antiloop._service.error import RepetitionError
from antiloop._service.log import log_fault
from antiloop._service.scope import Labels, Scope, claim_response, current_scope
from antiloop._service.watch import Watch, nearest_watch
from antiloop._streams.wire.tap import install, provider_of

Release = Callable[[], None]

_HIDDEN_UNDER = {"openai-compatible": b'"reasoning', "openai-responses": b".reasoning", "ollama": b'"thinking"'}
"""The providers whose reasoning LangChain may drop, and what marks a line that holds some."""

_client_lock = threading.RLock()


def capture_async() -> Release:
    """Capture this thread's async responses until released."""
    hook = sys.get_asyncgen_hooks().firstiter
    if not isinstance(hook, _FirstIteration):
        hook = _FirstIteration(hook)
        sys.set_asyncgen_hooks(firstiter=hook)
    hook.users += 1
    return hook.release


def capture_sync(client: Any) -> Release:
    """Capture the responses of a sync httpx client until released. Plain generators have no hook of their own."""

    def hook(response: Any) -> None:
        _adopt(response)

    def release() -> None:
        with _client_lock:
            client.event_hooks["response"] = [other for other in client.event_hooks["response"] if other is not hook]

    # Another thread may be iterating over the list, so it is replaced and not changed.
    with _client_lock:
        client.event_hooks["response"] = [*client.event_hooks["response"], hook]
    return release


class _FirstIteration:
    """Python calls this as each async generator starts. It goes in front of the event loop's own hook."""

    def __init__(self, chained: Callable[[AsyncGenerator[Any, Any]], None] | None) -> None:
        self._chained = chained
        self.users = 0

    def __call__(self, generator: Any) -> None:
        if self._chained:
            self._chained(generator)
        if generator.__qualname__ == "Response.aiter_bytes" and current_scope.get():
            frame = generator.ag_frame
            if frame.f_globals["__name__"] in ("httpx._models", "httpx2._models"):
                _adopt(frame.f_locals["self"])

    def release(self) -> None:
        self.users -= 1
        installed: object = sys.get_asyncgen_hooks().firstiter
        if not self.users and installed is self:
            sys.set_asyncgen_hooks(firstiter=self._chained)


def _adopt(response: Any) -> None:
    try:
        provider = provider_of(response)
        if provider and (scope := claim_response()) and (owner := nearest_watch(scope)):
            watch = _Reasoning(owner, scope)
            watch.needs_wire = owner.needs_wire and provider in _HIDDEN_UNDER
            install(response, provider, watch, _HIDDEN_UNDER.get(provider))
    except Exception as error:  # This runs inside the SDK's call, which must not fail because of it.
        log_fault("Capturing a response", error)


class _Reasoning(Watch):
    """Watches only the channel that frameworks hide. The owner reads the others from its chunks."""

    def __init__(self, owner: Watch, parent: Scope) -> None:
        super().__init__(owner.service, parent, cuts=owner.cuts, counted=False, describe=owner.labels)
        self._owner = owner

    def judge(self, labels: Labels | None = None) -> RepetitionError | None:
        self._owner.hidden_cut = error = super().judge(labels)
        return error

    def add(self, run: Any, channel: Any, text: str) -> None:
        if channel == "reasoning":
            super().add(run, channel, text)

    def add_args(self, run: Any, index: Any, text: str, tool: str | None, call_id: object) -> None:
        pass

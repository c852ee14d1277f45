"""A guard at the HTTP client, for any SDK or framework that accepts an httpx or httpx2 client."""

from collections.abc import Callable, Generator, Mapping
from typing import Any, Literal, TypeVar

from antiloop._service.arguments import check_choice, check_type
from antiloop._service.scope import Labels, claim_response
from antiloop._service.service import DetectorService
from antiloop._service.watch import Watch, nearest_watch
from antiloop._streams.wire.tap import install, provider_of

__all__ = ["event_hooks", "guard_client"]

_Client = TypeVar("_Client")


def guard_client(
    client: _Client,
    *,
    service: DetectorService | None = None,
    on_loop: Literal["raise", "observe"] = "raise",
    metadata: Mapping[str, Any] | None = None,
) -> _Client:
    """Guard the streamed OpenAI, Anthropic and Ollama responses of a sync or async client, and return it."""
    hooks = getattr(client, "event_hooks", None)
    if not isinstance(hooks, dict):
        raise TypeError(f"client must be an httpx or httpx2 client, not {type(client).__name__}")
    hooks["response"] += event_hooks(service=service, on_loop=on_loop, metadata=metadata)["response"]
    return client


def event_hooks(
    *,
    service: DetectorService | None = None,
    on_loop: Literal["raise", "observe"] = "raise",
    metadata: Mapping[str, Any] | None = None,
) -> dict[str, list[Callable[[Any], Any]]]:
    """The same guard as an `event_hooks=` argument, for an SDK that makes its own client, as Ollama's does."""
    check_type("service", service, DetectorService)
    check_choice("on_loop", on_loop, "raise", "observe")
    own = dict(metadata or {})

    def on_response(response: Any) -> _Done:
        if provider := provider_of(response):
            scope = claim_response()
            outer = nearest_watch(scope) if scope else None

            def describe() -> Labels:
                labels = outer.labels() if outer else {}
                return {**labels, "metadata": {**labels.get("metadata", {}), **own}}

            watch = Watch(service, scope, cuts=on_loop == "raise", describe=describe)
            install(response, provider, watch)
        return _Done()

    return {"response": [on_response]}


class _Done:
    """An async client awaits its hooks' results and a sync one ignores them, so one hook can serve both."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()

"""A model's streamed HTTP response, with its bytes read on their way to the SDK. Works on httpx and httpx2."""

import asyncio
import json
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any

from langchain_core.exceptions import ModelError

from antiloop._sampling.providers import Provider, chat_provider
from antiloop._sampling.settings import Sampling
from antiloop._service.background import EventLoop
from antiloop._service.log import log_fault
from antiloop._service.scope import Labels
from antiloop._service.watch import Watch
from antiloop._streams.readers import labels_of
from antiloop._streams.wire.body import Body, in_batches

_ENDPOINTS: dict[str, Provider] = {
    "/completions": "openai-compatible",
    "/responses": "openai-responses",
    "/messages": "anthropic",
    ":streamRawPredict": "anthropic",
    "/api/chat": "ollama",
    "/api/generate": "ollama",
    ":streamGenerateContent": "gemini",
}
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")


def provider_of(response: Any) -> Provider | None:
    """Whose streamed generation this is. None for any other traffic, and for one that is read or tapped."""
    if isinstance(response.stream, Tap):
        return None
    if response.status_code != 200 or response.is_stream_consumed or response.request.method != "POST":
        return None
    if not response.headers.get("content-type", "").lower().startswith(_STREAM_TYPES):
        return None
    path = response.request.url.path.rstrip("/")
    return next((provider for ending, provider in _ENDPOINTS.items() if path.endswith(ending)), None)


class ResponseSevered(ModelError, RuntimeError):
    """Stops whoever still reads a response that a guard has closed. Retry layers let these bases pass."""


class Tap(ABC):
    """Stands in for `response.stream`, so that every scope around the call can close the connection."""

    def __init__(self, response: Any, provider: Provider, watch: Watch, marker: bytes | None) -> None:
        self._stream = response.stream
        self._request = response.request
        self._provider = provider
        self._watch = watch
        self._body = Body(watch, _decompressor(response), marker)
        self._scopes = list(watch.outwards())[1:]
        self._severed = False
        for scope in self._scopes:
            scope.connections.add(self)
            if isinstance(scope, Watch):
                scope.sees_wire = True

    @property
    def elapsed(self) -> Any:
        """httpx2 looks for a response's duration on its stream."""
        return getattr(self._stream, "elapsed", None)

    def _reader(self) -> Callable[[bytes], object]:
        if not self._watch.needs_wire:
            return lambda data: None
        # Under another guard it must find a loop first, as the innermost, and so cannot hold anything back.
        alone = not any(isinstance(scope, Watch) for scope in self._scopes)
        return in_batches(self._body.feed) if alone else self._body.feed

    def _judge(self) -> None:
        # Whoever made the call knows its ids and its model better than the response does.
        if error := self._watch.judge({**self.labels(), **labels_of(self._body.culprit), **self._watch.describe()}):
            raise error

    def labels(self) -> Labels:
        try:
            request = dict(json.loads(self._request.content))
            options = dict(request.get("options") or {})
        except (ValueError, TypeError, RuntimeError):
            return {}
        model, provider = str(request.get("model", "")), self._provider
        if provider == "openai-compatible":
            provider = chat_provider(model, self._request.url.host)
        return {"sampling": Sampling.read(options, request, provider=provider)}

    @abstractmethod
    def sever(self) -> "Future[None] | None": ...

    def _release(self) -> None:
        for scope in self._scopes:
            scope.connections.discard(self)
        self._scopes.clear()
        self._watch.close()


class _SyncTap(Tap):
    _severed_on: int | None = None

    def __iter__(self) -> Iterator[bytes]:
        if self._severed:
            raise ResponseSevered
        feed, watch = self._reader(), self._watch
        try:
            for data in self._stream:
                if self._severed:
                    break
                feed(data)
                if watch.hits:
                    self._judge()
                yield data
        except Exception:
            if not self._severed:
                raise
        finally:
            self.close()
        if self._severed:
            # A chain that is being closed reads on to the end, partly in finalisers, which print any other error.
            raise GeneratorExit if self._severed_on == threading.get_ident() else ResponseSevered

    def sever(self) -> None:
        self._severed, self._severed_on = True, threading.get_ident()
        try:
            self.close()
        except Exception as error:
            log_fault("Closing a response", error)

    def close(self) -> None:
        self._release()
        self._stream.close()


class _AsyncTap(Tap):
    def __init__(self, response: Any, provider: Provider, watch: Watch, marker: bytes | None) -> None:
        super().__init__(response, provider, watch, marker)
        self._loop = EventLoop.current()
        self._closing: Future[None] | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        feed, watch, chunks = self._reader(), self._watch, aiter(self._stream)
        try:
            async for data in chunks:
                if self._severed:
                    break
                feed(data)
                if watch.hits:
                    self._judge()
                yield data
        except Exception:
            if not self._severed:
                await self._close_quietly()
                raise
        except asyncio.CancelledError:
            self.sever()
            raise
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
        if self._severed:
            # Whoever still reads was abandoned. An end would pass for success, and an error be logged or retried.
            raise asyncio.CancelledError if self._loop and self._loop.is_asyncio else ResponseSevered

    def sever(self) -> "Future[None] | None":
        # In a task of its own, the close survives a cancelled consumer and can start from a sync callback.
        if not self._severed and self._loop:
            self._severed = True
            self._closing = self._loop.spawn(self._close_quietly)
        return self._closing

    async def _close_quietly(self) -> None:
        try:
            await self.aclose()
        except Exception as error:
            log_fault("Closing a response", error)

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        except Exception:
            self._release()
            raise
        # After a cancelled close the connection may still be open, so the scopes keep it.
        self._release()


def install(response: Any, provider: Provider, watch: Watch, marker: bytes | None = None) -> None:
    """Put a tap on `response`. The tap owns `watch`, and closes it with the response."""
    tap = _tap_class(response.__class__, hasattr(response.stream, "aclose"))
    response.stream = tap(response, provider, watch, marker)
    # A fallback or a graph's next step may start a call while its guard is closing the stream.
    if any(isinstance(scope, Watch) and scope.ending for scope in watch.outwards()):
        response.stream.sever()


@cache
def _tap_class(response_class: type, is_async: bool) -> type[Tap]:
    """httpx and httpx2 each insist on their own base class."""
    package = next(
        name for base in response_class.__mro__ if (name := base.__module__.split(".")[0]).startswith("httpx")
    )
    library = sys.modules[package]
    return type("Tap", (_AsyncTap, library.AsyncByteStream) if is_async else (_SyncTap, library.SyncByteStream), {})


def _decompressor(response: Any) -> Any:
    """A second instance of the client's own decompressor, so that the bytes go on as they came."""
    encoding = response.headers.get("content-encoding")
    if not encoding:
        return None
    return (
        type(response)(200, headers={"content-encoding": encoding}, stream=response.stream)
        ._get_content_decoder()
        .decode
    )

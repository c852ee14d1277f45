"""The guard under an HTTP client. It sends what an `Exchange` asks for, and closes every response that it opens."""

import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from functools import cache
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary

import anyio
from langchain_core.exceptions import ModelError

from antiloop._core.events import RepetitionError
from antiloop._core.scope import Origin, Scope, open_scopes
from antiloop._core.service import await_listeners, wait_for_listeners
from antiloop._detection.policy import ChannelName
from antiloop._drivers.closing import close_async, close_sync
from antiloop._drivers.exchange import Exchange, Memory, UnfinishedError
from antiloop._drivers.internals import decompressor, library_of
from antiloop._drivers.replies import Reply, StreamReply
from antiloop._formats import api_at

_EXTENSION = "antiloop"
_BODY_HEADERS = ("content-length", "content-encoding", "transfer-encoding")

_memories: WeakKeyDictionary[Any, Memory] = WeakKeyDictionary()
"""By connection pool, which outlives the guards that borrow it."""


def _memory_of(pool: Any) -> Memory:
    try:
        return _memories.get(pool) or _memories.setdefault(pool, Memory())
    except TypeError:  # A user's own transport need not be hashable.
        return Memory()


class AbandonedError(ModelError, RuntimeError):
    """Stops a model call whose guarded stream has been closed. Retry layers let these bases pass."""


def abandonment(closed_on: int) -> BaseException:
    """A chain reads on while it is being closed, partly in finalisers, which print any error but GeneratorExit."""
    return GeneratorExit() if closed_on == threading.get_ident() else AbandonedError()


class Owner(Protocol):
    """A framework's model call, which knows more about its request than the request says."""

    may_stream: bool
    is_shown: bool
    """Whether anyone sees its tokens as they come."""
    rate_limiter: Any
    """The framework asks it before the first request, and the transport before each further one."""

    def origin_within(self, scopes: Sequence[Scope]) -> Origin: ...

    def opened(self, relay: "Relay") -> None: ...

    def closed(self) -> None: ...


class Transport:
    """Wraps a sync or async transport of httpx or httpx2. Requests that no guard covers go straight through."""

    def __init__(self, inner: Any, scopes: Sequence[Scope] = (), memory: Memory | None = None) -> None:
        self.inner = inner
        self.scopes = list(scopes)
        self.find_owner: Callable[[], Owner | None] = lambda: None
        self._memory = memory or _memory_of(inner)

    def _relay_for(self, request: Any, kind: type["Relay"]) -> Any:
        api = api_at(request.url.path) if request.method == "POST" else None
        owner = self.find_owner() if api else None
        if not api or not (owner or self.scopes):
            return None
        origin = owner.origin_within(self.scopes) if owner else Origin([*self.scopes, *open_scopes()])
        # A signature covers the body, which therefore cannot change.
        is_signed = request.headers.get("authorization", "").startswith("AWS4-")
        can_send = not is_signed and origin.cuts
        exchange = Exchange(
            api,
            str(request.url),
            _content(request),
            origin,
            can_send=can_send,
            may_fold=owner is None or owner.may_stream,
            memory=self._memory,
            is_shown=owner is None or owner.is_shown,
        )
        return kind(exchange, request, self.inner, owner)

    def handle_request(self, request: Any) -> Any:
        if (relay := self._relay_for(request, SyncRelay)) is None:
            return self.inner.handle_request(request)
        return relay.response_for(next(relay.chunks))

    async def handle_async_request(self, request: Any) -> Any:
        if (relay := self._relay_for(request, AsyncRelay)) is None:
            return await self.inner.handle_async_request(request)
        return relay.response_for(await anext(relay.chunks))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def __enter__(self) -> Self:
        self.inner.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.inner.__exit__(*exc_info)

    async def __aenter__(self) -> Self:
        await self.inner.__aenter__()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.inner.__aexit__(*exc_info)


def join_guard(response: Any, scope: Scope) -> bool:
    """If a response is being judged already, have that done for this scope too, so that it is judged only once."""
    exchange = response.extensions.get(_EXTENSION)
    if exchange and scope not in exchange.origin.scopes:
        exchange.add_scope(scope)
    return exchange is not None


def watch_response(response: Any, scopes: list[Scope], only: ChannelName | None = None) -> None:
    """Guard a response that someone else has asked for. There can be no other attempt."""
    request = response.request
    api = api_at(request.url.path) if request.method == "POST" else None
    if api and not response.is_stream_consumed:
        exchange = Exchange(api, str(request.url), _content(request), Origin(scopes), can_send=False, only=only)
        kind = AsyncRelay if hasattr(response.stream, "aclose") else SyncRelay
        library = library_of(response)
        upstream = library.Response(response.status_code, headers=response.headers, stream=response.stream)
        response.stream = kind(exchange, request, None, None, upstream).as_stream()
        response.extensions[_EXTENSION] = exchange


def _content(request: Any) -> bytes:
    try:
        return bytes(request.content)
    except RuntimeError:  # A body that is streamed can be sent only once, and only by the transport.
        return b""


class Relay:
    """Makes the attempts of an exchange. The first of its `chunks` is empty if a stream follows, or else the body."""

    chunks: Any

    def __init__(self, exchange: Exchange, request: Any, inner: Any, owner: Owner | None, response: Any = None) -> None:
        self.exchange = exchange
        self.is_open = True
        self.between_reads: list[Callable[[], None]] = []
        """Each is called after every read, and may raise to stop the reader."""
        self._request, self._inner, self._owner, self._response = request, inner, owner, response
        self._library = library_of(request)
        self._thread = threading.get_ident()
        self._status: int | None = None
        """Set if the body is not the last response's own."""
        self.chunks = self._run(response)
        if owner:
            owner.opened(self)

    def _run(self, response: Any) -> Any:
        raise NotImplementedError

    def _next_request(self) -> Any:
        if (changed := self.exchange.request) is None and self._response is None:
            return self._request
        # Under the same idempotency key, a server would answer with its record of the first attempt.
        dropped = _BODY_HEADERS if self._response is None else (*_BODY_HEADERS, "idempotency-key")
        return self._library.Request(
            "POST",
            changed.url if changed else self._request.url,
            headers=_without(self._request.headers, dropped),
            content=self.exchange.api.dump(changed.body) if changed else self._request.content,
            extensions=self._request.extensions,
        )

    def _begin(self, response: Any) -> tuple[Reply, Callable[[bytes], bytes], bool]:
        """The reply, how to feed it, and whether its head is that of the caller's stream."""
        self._response, was_live = response, self.exchange.is_live
        encoding = response.headers.get("content-encoding")
        decompress = decompressor(self._library, encoding) if encoding else None
        reply = self.exchange.begin(response.status_code, response.headers, decompress)
        timeout = self._request.extensions.get("timeout", {}).get("read")

        def feed_in_time(data: bytes) -> bytes:
            # An unstreamed request times out if the whole answer takes too long, and so must one that is folded.
            if time.monotonic() - reply.active_at > timeout:
                raise self._library.ReadTimeout("timed out", request=self._request)
            return reply.feed(data)

        is_timed = self.exchange.is_folding and timeout is not None and isinstance(reply, StreamReply)
        return reply, feed_in_time if is_timed else reply.feed, self.exchange.is_live and not was_live

    def _advance(self, reply: Reply) -> bool:
        try:
            return self.exchange.advance(reply)
        except RepetitionError as error:
            raise _fit_for_sdk(error, self._request) from None

    def _whole(self, reply: Any) -> bytes:
        try:
            self._status, body = self.exchange.result(reply) or (None, b"".join(reply.body))
        except UnfinishedError as error:
            raise self._library.RemoteProtocolError(str(error), request=self._request) from None
        return body

    def _release(self) -> None:
        if self.is_open:
            self.is_open = False
            self.exchange.close()
            if self._owner:
                self._owner.closed()
            self._owner = None

    def as_stream(self) -> Any:
        return _stream_class(self._library, isinstance(self, AsyncRelay))(self)

    def response_for(self, first: bytes) -> Any:
        exchange, response = self.exchange, self._response
        headers = response.headers
        if self._status:
            own = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(first))]
            headers = [*_without(headers, (*_BODY_HEADERS, "content-type")), *own]
        elif exchange.is_live and exchange.recovers:
            headers = _without(headers, _BODY_HEADERS[:2])
        return self._library.Response(
            self._status or response.status_code,
            headers=headers,
            stream=self.as_stream() if exchange.is_live else self._library.ByteStream(first),
            extensions={**response.extensions, _EXTENSION: exchange},
        )


class SyncRelay(Relay):
    def _run(self, response: Any) -> Generator[bytes, None, None]:
        try:
            while True:
                response = response or self._inner.handle_request(self._next_request())
                reply, feed, starts_stream = self._begin(response)
                try:
                    if starts_stream:
                        yield b""
                    for data in response.stream:
                        sent = feed(data)
                        if reply.is_cut:
                            break
                        if sent:
                            yield sent
                        for call in self.between_reads:
                            call()
                    else:
                        sent = reply.end()
                except Exception:
                    if self.exchange.is_live and (held := reply.flush()):
                        yield held
                    raise
                finally:
                    close_sync(response)
                wait_for_listeners(self.exchange.origin.take_news())
                if sent:
                    yield sent
                if not self._advance(reply):
                    break
                response = None
                time.sleep(self.exchange.delay)
                if self._owner and self._owner.rate_limiter:
                    self._owner.rate_limiter.acquire()
            whole = None if self.exchange.is_live else self._whole(reply)
        finally:
            self._release()
        if whole is not None:
            yield whole

    def abandon(self) -> None:
        """Stop the reader, from any thread. A socket is closed here only if no other thread may be reading it."""
        thread = threading.get_ident()

        def interrupt() -> None:
            raise abandonment(thread)

        self.between_reads = [interrupt]
        if not self.chunks.gi_running and thread == self._thread:
            close_sync(self._response)

    def close(self) -> None:
        if self.is_open:
            close_sync(self._response)
            self._release()
        wait_for_listeners(self.exchange.origin.take_news())


class AsyncRelay(Relay):
    async def _run(self, response: Any) -> AsyncGenerator[bytes, None]:
        try:
            while True:
                response = response or await self._inner.handle_async_request(self._next_request())
                chunks, is_closed = aiter(response.stream), False
                reply, feed, starts_stream = self._begin(response)
                try:
                    if starts_stream:
                        yield b""
                    async for data in chunks:
                        sent = feed(data)
                        if reply.is_cut:
                            break
                        if sent:
                            yield sent
                        for call in self.between_reads:
                            call()
                    else:
                        sent = reply.end()
                        await response.aclose()
                        is_closed = True
                except Exception:
                    if self.exchange.is_live and (held := reply.flush()):
                        yield held
                    raise
                finally:
                    if not is_closed:
                        await close_async(response, chunks)
                await await_listeners(self.exchange.origin.take_news())
                if sent:
                    yield sent
                if not self._advance(reply):
                    break
                response = None
                await anyio.sleep(self.exchange.delay)
                if self._owner and self._owner.rate_limiter:
                    await self._owner.rate_limiter.aacquire()
            whole = None if self.exchange.is_live else self._whole(reply)
        finally:
            self._release()
        if whole is not None:
            yield whole

    async def aclose(self) -> None:
        if self.is_open:
            await close_async(self._response, self.chunks)
            self._release()
        await await_listeners(self.exchange.origin.take_news())


@cache
def _stream_class(library: Any, is_async: bool) -> type:
    """httpx and httpx2 each insist on their own base class."""

    class Stream(library.AsyncByteStream if is_async else library.SyncByteStream):  # type: ignore[misc]
        def __init__(self, relay: Any) -> None:
            self._relay = relay
            self.__dict__["aclose" if is_async else "close"] = relay.aclose if is_async else relay.close

        def __iter__(self) -> Iterator[bytes]:
            return self._relay.chunks  # type: ignore[no-any-return]

        def __aiter__(self) -> Any:
            return self._relay.chunks

        @property
        def elapsed(self) -> Any:
            """httpx2 looks for a response's duration on its stream."""
            return getattr(self._relay._response.stream, "elapsed", None)

    return Stream


def _without(headers: Any, names: Sequence[str]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers.raw if name.lower().decode("latin-1") not in names]


def _fit_for_sdk(error: RepetitionError, request: Any) -> RepetitionError:
    """Some SDKs take any error from their HTTP client for a lost connection and retry, unless it is one of theirs."""
    package, name = (
        ("anthropic", "AnthropicError") if "anthropic-version" in request.headers else ("openai", "OpenAIError")
    )
    base = getattr(sys.modules.get(package), name, None)
    if base is not None and "x-stainless-lang" in request.headers:
        error.__class__ = _error_class(base)
    return error


@cache
def _error_class(base: type) -> type[RepetitionError]:
    return type("RepetitionError", (RepetitionError, base), {"__module__": RepetitionError.__module__})

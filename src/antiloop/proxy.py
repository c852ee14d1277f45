"""A guard for programs in any language: an ASGI app that relays every request to one upstream server.

The app decides nothing about loops. It hands each request to the transport that `guard_client` uses, and sends back
what that returns. A request for a generation is read whole, because a retry has to send it again; any other is
streamed. No HTTP client stands in between, so there are no cookies, redirects or proxies from the environment.

While a request is relayed, a second task waits for the client to leave and then cancels the first, which closes the
upstream connection. A failure becomes an error response if the client has had nothing yet. Later than that it becomes
an error event or a dropped connection, so that half an answer cannot pass for a whole one.
"""

import ipaddress
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, asynccontextmanager, suppress
from io import BytesIO
from typing import Literal
from urllib.parse import unquote, urlsplit

import anyio
import httpx2
from anyio.abc import TaskGroup
from anyio.streams.memory import MemoryObjectSendStream

from antiloop._core.events import RepetitionError
from antiloop._core.ladder import Ladder
from antiloop._core.scope import checked_scope
from antiloop._core.service import DetectorService
from antiloop._drivers.closing import close_async
from antiloop._drivers.exchange import STREAM_TYPES, Memory
from antiloop._drivers.retry import check_named_ladder
from antiloop._drivers.transport import Transport
from antiloop._errors import log_fault, logger, needs_extra
from antiloop._formats import CHAT, api_at
from antiloop._formats.base import Api

with needs_extra("proxy", "The proxy"):
    from starlette.requests import ClientDisconnect, Request
    from starlette.responses import Response
    from starlette.routing import Router
    from starlette.types import ASGIApp, Message, Receive, Scope, Send
    from starlette.websockets import WebSocket

__all__ = ["create_app"]

_MIB = 1 << 20
# A model may think for any length of time. It is for the client to give up, which ends the upstream request too.
_TIMEOUT = httpx2.Timeout(None, connect=30).as_dict()
_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
    | {b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"}
)
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal")
"""Nobody can register a name under these."""
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.([/\\;]|$)")
_ENDS_OF_EVENT = (b"\n\n", b"\r\n\r\n", b"\r\r")

_AT_HAND_SECONDS = 40e-6
"""A chunk that comes sooner than this had been read from the socket already."""
_BACKLOG_CHUNKS = 8
"""How many such chunks in a row show that the upstream is ahead."""
_READ_AHEAD_CHUNKS = 512

_Headers = list[tuple[bytes, bytes]]


def create_app(
    upstream: str,
    *,
    ladder: Ladder | None = None,
    service: DetectorService | None = None,
    on_loop: Literal["raise", "observe"] = "raise",
    max_body: int = 64 * _MIB,
    allowed_hosts: Iterable[str] = (),
) -> ASGIApp:
    """The proxy as an ASGI app.

    Args:
        upstream: The server's URL. Each request's path is appended to it.
        ladder: The attempts after a loop. The default is `Ladder()`.
        service: The policy and the listeners.
        on_loop: `"raise"` cuts and retries, and `"observe"` only reports.
        max_body: The most bytes that a request for a generation may have, after decompression too.
        allowed_hosts: Public names by which a client may call the proxy over loopback. `"*"` allows any.
    """
    if type(max_body) is not int or max_body < 1:
        raise ValueError(f"max_body must be a whole number of bytes from 1 up, not {max_body!r}")
    if isinstance(allowed_hosts, str):
        raise TypeError("allowed_hosts must be a list of names, not one string")
    url = _upstream_url(upstream)
    scope = checked_scope(service, on_loop, ladder=check_named_ladder(ladder) or Ladder())
    # A server may close an idle connection just as it is reused, which would fail a healthy request. Only the cost of a
    # TLS handshake makes that risk worth taking.
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100 if url.scheme == "https" else 0)
    transport = Transport(_BatchingTransport(limits=limits), [scope], Memory(keeps_refusals=False))

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with transport:
            yield

    proxy = _Proxy(url, transport, max_body, {_host_name(host) for host in allowed_hosts})
    return Router(default=proxy, lifespan=lifespan, redirect_slashes=False)


def _upstream_url(upstream: str) -> httpx2.URL:
    """The messages do not quote the URL, which may hold a key."""
    example = "such as http://127.0.0.1:11434"
    invalid = ValueError(f"upstream must be a URL with a valid host and port, {example}")
    try:
        url = httpx2.URL(upstream.strip() if isinstance(upstream, str) else upstream)
    except httpx2.InvalidURL:
        raise invalid from None
    if url.scheme not in ("http", "https"):
        raise ValueError(f"upstream must begin with http:// or https://, {example}")
    if not url.host or "%" in url.host or not 0 < (80 if url.port is None else url.port) < 65536:
        raise invalid
    if url.userinfo or url.query or url.fragment:
        raise ValueError("upstream must have no user, password, query or fragment; clients send their own credentials")
    return url.copy_with(query=None, fragment=None)


class _ProxyError(Exception):
    """An error of the proxy's own for the client. Its message holds nothing from the request or from the answer."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def as_response(self, api: Api) -> Response:
        body = api.dump(api.error(str(self), self.code, self.status))
        headers = {} if self.status == 502 else {"x-should-retry": "false"}
        return Response(body, self.status, headers, "application/json")

    def as_event(self, api: Api) -> bytes:
        return api.encode(api.error(str(self), self.code, self.status))


class _Proxy:
    def __init__(self, upstream: httpx2.URL, transport: Transport, max_body: int, allowed_hosts: set[str]) -> None:
        self._upstream, self._transport = upstream, transport
        self._max_body, self._allowed_hosts = max_body, allowed_hosts
        self._base_path = upstream.raw_path.rstrip(b"/")
        # What httpx2 can decompress depends on which packages are installed, and its clients announce it.
        announced = httpx2.Client(transport=httpx2.BaseTransport()).headers["accept-encoding"]
        self._encodings = {"identity", *_tokens(announced)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            websocket = WebSocket(scope, receive, send)
            with suppress(RuntimeError):  # Not every server can refuse with a response.
                return await websocket.send_denial_response(_no_websockets().as_response(CHAT))
            return await websocket.close()
        downstream = _Downstream(scope, receive, send)
        async with anyio.create_task_group() as tasks:
            try:
                await self._relay(Request(scope, receive), downstream, tasks)
            except ClientDisconnect:
                pass
            except Exception as error:
                with suppress(ClientDisconnect):
                    await downstream.fail(self._explain(error))
            tasks.cancel_scope.cancel()
        if downstream.is_broken:
            # Raising is how an ASGI app has its server drop the connection.
            raise ConnectionAbortedError("The response was broken off so that it cannot pass for a complete one")
        return None

    async def _relay(self, request: Request, downstream: "_Downstream", tasks: TaskGroup) -> None:
        self._check_host(request)
        if "websocket" in _tokens(request.headers.get("upgrade", "")):
            raise _no_websockets()
        target = self._target(request)
        try:
            url = self._upstream.copy_with(raw_path=target)
        except (httpx2.InvalidURL, UnicodeError):
            raise _ProxyError(400, "invalid_path", "The request's path or query is not valid in a URL.") from None
        # The server has answered `Expect` already.
        headers = _end_to_end(request.headers.raw, b"host", b"expect")
        body_is_read = anyio.Event()
        tasks.start_soon(_cancel_on_disconnect, request.receive, body_is_read, tasks.cancel_scope)
        async with aclosing(_read(request, body_is_read)) as body:
            if request.method == "POST" and (api := api_at(url.path)):
                downstream.api = api
                outgoing = await self._generation(url, httpx2.Headers(headers), body)
                outgoing.extensions["tasks"] = tasks
            else:
                # A URL is normalised, while the `target` extension goes out byte for byte.
                extensions = {"timeout": _TIMEOUT, "target": target}
                content = _prepend(first, body) if (first := await anext(body, b"")) else None
                outgoing = httpx2.Request(request.method, url, headers=headers, content=content, extensions=extensions)
            response = await self._transport.handle_async_request(outgoing)
        await downstream.relay(response)

    def _check_host(self, request: Request) -> None:
        """A web page can point its own name at 127.0.0.1, and the upstream never sees that name to refuse it."""
        listener = _ip_address((request.scope.get("server") or [""])[0])
        if not (listener and listener.is_loopback) or "*" in self._allowed_hosts:
            return
        name = _host_name(request.headers.get("host", "localhost"))
        is_public = "." in name and not name.endswith(_PRIVATE_DOMAINS) and not _ip_address(name)
        if is_public and name not in self._allowed_hosts:
            message = "The antiloop proxy does not answer to the name in the Host header. Allow it with --allow-host."
            raise _ProxyError(403, "host_not_allowed", message)

    def _target(self, request: Request) -> bytes:
        """The path and query for the upstream. Nothing in a request has a say in its scheme, host or port."""
        scope = request.scope
        path: bytes = scope.get("raw_path") or str(httpx2.URL(path=scope["path"])).encode()
        path = path.removeprefix(scope.get("root_path", "").encode()) or b"/"
        if not path.startswith(b"/") or request.method == "CONNECT":
            message = "The antiloop proxy serves one upstream. Use it as a base URL, not as an HTTP proxy."
            raise _ProxyError(400, "invalid_path", message)
        if self._base_path and _PARENT_SEGMENT.search(unquote(path)):
            raise _ProxyError(400, "invalid_path", "A path with '..' could lead out of the upstream's base path.")
        query: bytes = scope["query_string"]
        return self._base_path + path + (b"?" + query if query else b"")

    async def _generation(self, url: httpx2.URL, headers: httpx2.Headers, body: AsyncIterator[bytes]) -> httpx2.Request:
        self._check_size(int(headers.get("content-length", 0)))
        content = await self._gather(body)
        accepted = _tokens(headers.get("accept-encoding", ""))
        readable = [choice for choice in accepted if choice.partition(";")[0].strip() in self._encodings]
        if readable != accepted:
            headers["accept-encoding"] = ", ".join(readable) or "identity"
        plain = await self._decompress(content, headers.get("content-encoding", ""))
        headers["content-length"] = str(len(content))
        outgoing = httpx2.Request("POST", url, headers=headers, content=plain, extensions={"timeout": _TIMEOUT})
        # The guard reads the plain content. If it changes nothing, the client's own bytes go out.
        outgoing.stream = httpx2.ByteStream(content)
        return outgoing

    async def _decompress(self, content: bytes, encoding: str) -> bytes:
        if not encoding:
            return content
        if self._encodings.issuperset(_tokens(encoding)):
            packed = httpx2.Response(200, headers={"content-encoding": encoding}, content=_slices(content))
            with suppress(httpx2.DecodingError):
                try:
                    return await self._gather(plain := packed.aiter_bytes())
                finally:
                    await close_async(plain)
        logger.warning("A request's body cannot be decompressed, so it is not retried and its answer may go unchecked.")
        return content

    async def _gather(self, chunks: AsyncIterator[bytes]) -> bytes:
        content = BytesIO()
        async for chunk in chunks:
            self._check_size(content.tell() + len(chunk))
            content.write(chunk)
        return content.getvalue()

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            message = f"The request's body is over the antiloop proxy's limit of {self._max_body / _MIB:g} MiB."
            raise _ProxyError(413, "request_too_large", message)

    def _explain(self, error: Exception) -> _ProxyError:
        if isinstance(error, _ProxyError):
            return error
        if isinstance(error, RepetitionError):
            notes = getattr(error, "__notes__", ())
            # 400 is the status that SDKs and coding tools most widely take as final.
            return _ProxyError(400, "repetition_detected", " ".join([f"{error}.", *notes]))
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            problem = f"cannot be reached ({str(error) or type(error).__name__})"
        elif isinstance(error, httpx2.RequestError):
            # The message of any other error may quote a header or the answer.
            problem = f"broke off its response or sent an invalid one ({type(error).__name__})"
        else:
            log_fault("Relaying a request", error)
            return _ProxyError(500, "proxy_error", "The antiloop proxy failed. Its log says where.")
        message = f"The antiloop proxy's upstream at {self._upstream.netloc.decode()} {problem}."
        logger.warning("%s", message)
        return _ProxyError(502, "upstream_error", message)


class _Downstream:
    """The response to one client, and how far it has got."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.api: Api = api_at(scope["path"]) or CHAT
        """In whose form errors are given."""
        self.is_broken = False
        self._scope, self._receive, self._server_send = scope, receive, send
        self._head: httpx2.Headers | None = None
        self._last_chunk = b""

    async def _send(self, message: Message) -> None:
        try:
            await self._server_send(message)
        except OSError:  # This is how some servers report that the client has left.
            raise ClientDisconnect from None

    async def relay(self, response: httpx2.Response) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        send, chunks = self._send, aiter(response.stream)
        try:
            headers = _end_to_end(response.headers.raw)
            self._head = response.headers
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in chunks:
                self._last_chunk = chunk
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            await close_async(response, chunks)
        await send({"type": "http.response.body"})

    async def fail(self, error: _ProxyError) -> None:
        if self._head is None:
            await error.as_response(self.api)(self._scope, self._receive, self._send)
            return
        # A lost upstream is passed on as a lost connection, which clients know to retry. In HTTP/1.0, which some load
        # balancers speak, that is also how a good response ends, so there it needs the event as well.
        wants_event = error.status != 502 or self._scope["http_version"] == "1.0"
        if wants_event and self._is_between_events(self._head):
            await self._send({"type": "http.response.body", "body": error.as_event(self.api)})
        else:
            self.is_broken = True

    def _is_between_events(self, head: httpx2.Headers) -> bool:
        is_stream = head.get("content-type", "").lower().startswith(STREAM_TYPES)
        is_open_ended = "content-length" not in head and "content-encoding" not in head
        ends = _ENDS_OF_EVENT if self.api.is_sse else b"\n"
        return is_stream and is_open_ended and (not self._last_chunk or self._last_chunk.endswith(ends))


class _BatchingTransport(httpx2.AsyncHTTPTransport):
    """Batches the responses to requests that bring a task group for it, in their `tasks` extension."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await super().handle_async_request(request)
        if tasks := request.extensions.get("tasks"):
            assert isinstance(response.stream, httpx2.AsyncByteStream)
            response.stream = _BatchedStream(response.stream, tasks)
        return response


class _BatchedStream(httpx2.AsyncByteStream):
    """Joins the chunks that have piled up, which halves the cost of a token just when the proxy is behind.

    httpx2 hands over one chunk at a time and cannot say whether the next has arrived. So a second task reads ahead, and
    whatever it has when it must wait is a batch: no chunk waits for a later one. Switching tasks is not free, so this
    starts only on a backlog. It stops after a set number of chunks, so that a slow client still slows the upstream.
    """

    def __init__(self, stream: httpx2.AsyncByteStream, tasks: TaskGroup) -> None:
        self._stream, self._chunks, self._tasks = stream, aiter(stream), tasks
        self._error: Exception | None = None
        self._reading_ahead: anyio.CancelScope | None = None

    async def __aiter__(self) -> AsyncIterator[bytes]:
        at_hand, asked_at = 0, time.perf_counter()
        async for chunk in self._chunks:
            at_hand = at_hand + 1 if time.perf_counter() - asked_at < _AT_HAND_SECONDS else 0
            yield chunk
            if at_hand == _BACKLOG_CHUNKS:
                at_hand = 0
                sender, receiver = anyio.create_memory_object_stream[bytes](_READ_AHEAD_CHUNKS)
                self._reading_ahead = anyio.CancelScope()
                self._tasks.start_soon(self._read_ahead, sender, self._reading_ahead)
                with receiver:
                    async for first in receiver:
                        waiting = receiver.statistics().current_buffer_used
                        yield b"".join([first, *(receiver.receive_nowait() for _ in range(waiting))])
                # A cancelled read ends the chunks too, and that must not pass for the end of the response.
                await anyio.lowlevel.checkpoint_if_cancelled()
                if self._error:
                    raise self._error
            asked_at = time.perf_counter()

    async def _read_ahead(self, sender: MemoryObjectSendStream[bytes], scope: anyio.CancelScope) -> None:
        try:
            with scope, sender, suppress(StopAsyncIteration):
                for _ in range(_READ_AHEAD_CHUNKS):
                    sender.send_nowait(await anext(self._chunks))
        except Exception as error:  # It is raised for the reader, after the chunks that came before it.
            self._error = error
        finally:
            self._reading_ahead = None
        if scope.cancel_called:
            await close_async(self._chunks)

    async def aclose(self) -> None:
        # This must not wait for the other task. Under load that would outlast the time limit on closing.
        if self._reading_ahead:
            self._reading_ahead.cancel()
            await close_async(self._stream)
        else:
            await close_async(self._stream, self._chunks)


async def _cancel_on_disconnect(receive: Receive, body_is_read: anyio.Event, relaying: anyio.CancelScope) -> None:
    await body_is_read.wait()  # Until then the messages are the body's, and its reader notices a disconnect.
    while (await receive())["type"] != "http.disconnect":
        pass
    relaying.cancel()


async def _read(request: Request, done: anyio.Event) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(request.stream()) as chunks:
            async for chunk in chunks:
                if chunk:
                    yield chunk
    finally:
        done.set()


async def _prepend(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for chunk in rest:
        yield chunk


async def _slices(content: bytes, size: int = 1024) -> AsyncIterator[bytes]:
    """A few kilobytes can decompress to gigabytes, so the limit is checked after every small slice."""
    for start in range(0, len(content), size):
        yield content[start : start + size]


def _no_websockets() -> _ProxyError:
    return _ProxyError(501, "websocket_not_supported", "The antiloop proxy does not relay WebSockets. Use HTTP.")


def _end_to_end(headers: _Headers, *also_dropped: bytes) -> _Headers:
    """The headers without those that describe one connection. Repeated ones keep their order."""
    headers = [(name.lower(), value) for name, value in headers]
    dropped = {*_HOP_BY_HOP, *also_dropped}
    for name, value in headers:
        if name == b"connection":
            dropped.update(named.strip() for named in value.lower().split(b","))
        elif name == b"transfer-encoding":
            dropped.add(b"content-length")  # The chunks decide the length, whatever this header claims.
    return [(name, value) for name, value in headers if name not in dropped]


def _tokens(header: str) -> list[str]:
    return [token.strip() for token in header.lower().split(",") if token.strip()]


def _host_name(host: str) -> str:
    """A Host header or a URL without its port, in lower case."""
    try:
        return (urlsplit(host if "://" in host else f"//{host}").hostname or host).rstrip(".")
    except ValueError:
        return host


def _ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address

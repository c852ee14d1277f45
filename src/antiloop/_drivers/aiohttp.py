"""The HTTP guard as middleware for aiohttp, which google-genai uses for its async calls whenever it is installed."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import httpx2

from antiloop._drivers.transport import Owner, Transport

_Handler = Callable[[Any], Awaitable[Any]]


def middleware_for(find_owner: Callable[[], Owner | None]) -> Callable[[Any, _Handler], Awaitable[Any]]:
    async def guarded(request: Any, handler: _Handler) -> Any:
        if find_owner() is None or not hasattr(request.body, "as_bytes"):
            return await handler(request)
        sender = _Sender(request, handler)
        transport = Transport(sender)
        transport.find_owner = find_owner
        content = await request.body.as_bytes()
        result = await transport.handle_async_request(httpx2.Request(request.method, str(request.url), content=content))
        # The SDK insists on aiohttp's own class, so it gets the latest real response with the guarded body.
        response = sender.latest
        response.status, response.content = result.status_code, _Content(result)
        return response

    return guarded


class _Sender:
    def __init__(self, request: Any, handler: _Handler) -> None:
        self._request, self._handler = request, handler
        self.latest: Any = None

    async def handle_async_request(self, outgoing: httpx2.Request) -> httpx2.Response:
        request = self._request
        request.url = type(request.url)(str(outgoing.url), encoded=True)
        await request.update_body(outgoing.content)
        self.latest = response = await self._handler(request)
        # aiohttp has already undone the encoding.
        headers = [pair for pair in response.raw_headers if pair[0].lower() != b"content-encoding"]
        return httpx2.Response(response.status, headers=headers, stream=_Body(response))


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: Any) -> None:
        self._content, self._connection = response.content, response.connection

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._content.iter_any()  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        if self._connection and not self._content.is_eof():
            self._connection.close()


class _Content:
    """As much of aiohttp's `StreamReader` as its response and google-genai use."""

    def __init__(self, response: httpx2.Response) -> None:
        self.iter_any, self.read = response.aiter_bytes, response.aread
        self._lines = self._split()

    async def _split(self) -> AsyncIterator[bytes]:
        pieces: list[bytes] = []
        async for data in self.iter_any():
            *ends, rest = data.split(b"\n")
            for end in ends:
                yield b"".join([*pieces, end, b"\n"])
                pieces = []
            pieces.append(rest)
        yield b"".join(pieces)

    async def readline(self, **limits: int) -> bytes:
        """Older releases of google-genai read by line."""
        return await anext(self._lines, b"")

    def exception(self) -> None:
        return None

    def set_exception(self, *args: object) -> None:
        pass

"""Every use of the private names of HTTP clients and of the streams that guards are given."""

import asyncio
import gc
import sys
from collections.abc import AsyncGenerator, Callable, Iterator
from functools import lru_cache
from types import GeneratorType
from typing import Any

from httpx2._sse import _SSEEventDecoder as EventDecoder  # The public reader cannot give an event's own bytes.

__all__ = ["EventDecoder"]

_HTTP2_CANCEL = 8
_PACKAGES = ("httpx", "httpx2")


def library_of(item: object) -> Any:
    """httpx or httpx2, whichever this client, request or response is from. None for any other object."""
    return _library_of_type(type(item))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _library_of_type(kind: type) -> Any:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((sys.modules[name] for name in packages if name in _PACKAGES), None)


def http_client_of(holder: Any) -> Any:
    """An httpx client itself, or the one in an OpenAI, Anthropic or Ollama client or in one of its resources."""
    for _ in range(3):
        if library_of(holder) and hasattr(holder, "_mounts"):
            return holder
        holder = getattr(holder, "_client", None)
    return None


def replace_transports(client: Any, change: Callable[[Any], Any]) -> None:
    """Passing `transport=` to a new client would turn off its proxies, which are transports mounted beside it."""
    client._transport = change(client._transport)
    client._mounts = {pattern: mounted and change(mounted) for pattern, mounted in client._mounts.items()}


def decompressor(library: Any, encoding: str) -> Callable[[bytes], bytes]:
    """The client's own decompressor, so that the same encodings are understood."""
    decode = library.Response(200, headers={"content-encoding": encoding})._get_content_decoder().decode

    def decompress(data: bytes) -> bytes:
        plain = decode(data)
        return plain if isinstance(plain, bytes) else b"".join(plain)

    return decompress


def cancel_http2_stream(stream: Any) -> Any:
    """Tell the server to stop. httpcore only forgets a stream that is closed early, and the server would go on.

    Returns the result of the write, which an async caller awaits, or None if there is no such stream.
    """
    while stream is not None and not hasattr(stream, "_stream_id"):
        stream = getattr(stream, "_stream", None) or getattr(stream, "_httpcore_stream", None)
    if stream is None:
        return None
    connection, number = stream._connection, stream._stream_id
    state = connection._h2_state
    if number not in state.streams or state.streams[number].closed:
        return None
    state.reset_stream(number, _HTTP2_CANCEL)
    # Data that nobody will read still counts against the window that the other streams share.
    for event in connection._events.get(number, ()):
        if size := getattr(event, "flow_controlled_length", 0):
            state.acknowledge_received_data(size, number)
    return connection._write_outgoing_data(stream._request)


def response_read_by(generator: Any) -> Any:
    """The HTTP response that an async generator is about to read, if it is httpx's or google-genai's reader."""
    name = generator.__qualname__
    if name == "Response.aiter_bytes" and generator.ag_frame.f_globals["__name__"].startswith("httpx"):
        return generator.ag_frame.f_locals["self"]
    if name == "HttpResponse._aiter_response_stream":
        response = generator.ag_frame.f_locals["self"].response_stream
        return None if library_of(response) else response
    return None


def responses_under(generator: Any) -> list[Any]:
    """The responses that a suspended plain generator is reading, through other generators. These have no hook."""
    found, pending, seen = [], [generator], set()
    while pending:
        if isinstance(current := pending.pop(), GeneratorType) and current.gi_frame and id(current) not in seen:
            seen.add(id(current))
            if current.__qualname__ == "Response.iter_bytes" and library_of(owner := current.gi_frame.f_locals["self"]):
                found.append(owner)
            else:
                pending += gc.get_referents(current)
    return found


def response_of_stream(stream: Any) -> Any:
    """The HTTP response under a stream of the OpenAI, Anthropic or LiteLLM SDK."""
    stream = getattr(stream, "completion_stream", stream)
    response = getattr(stream, "response", None) or getattr(stream, "_response", None)
    return response if library_of(response) else None


def is_one_model_call(stream: Any) -> bool:
    """Whether this is a LangChain chat model's own stream, as against that of a chain, which may call further ones."""
    return getattr(stream, "__qualname__", None) in ("BaseChatModel.astream", "BaseChatModel.stream")


def has_producer(stream: Any) -> bool:
    """Whether this is a chat model's stream of version 3 events, which a task of its own fills."""
    return hasattr(stream, "_producer_task")


def is_producer_of(stream: Any) -> bool:
    return has_producer(stream) and stream._producer_task is asyncio.current_task()


def frames() -> Iterator[Any]:
    """The running code's callers. An awaiting coroutine counts as one."""
    frame = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back  # type: ignore[assignment]


generator_observers: list[Callable[[Any], None]] = []
"""Each is called as an async generator starts, while `GeneratorHook` is installed."""


class GeneratorHook:
    """Python's documented hook for the start of an async generator, chained before the event loop's own.

    No framework hands out the response under its stream, and closing the stream often leaves the socket open. The hook
    is in place on a thread only while a guard on it needs it.
    """

    def __init__(self, chained: Callable[[AsyncGenerator[Any, Any]], None] | None) -> None:
        self._chained = chained
        self._users = 0

    @classmethod
    def acquire(cls) -> "GeneratorHook":
        hook = sys.get_asyncgen_hooks().firstiter
        if not isinstance(hook, cls):
            hook = cls(hook)
            sys.set_asyncgen_hooks(firstiter=hook)
        hook._users += 1
        return hook

    def __call__(self, generator: Any) -> None:
        if self._chained:
            self._chained(generator)
        for observe in generator_observers:
            observe(generator)

    def release(self) -> None:
        self._users -= 1
        installed: object = sys.get_asyncgen_hooks().firstiter
        if not self._users and installed is self:
            sys.set_asyncgen_hooks(firstiter=self._chained)

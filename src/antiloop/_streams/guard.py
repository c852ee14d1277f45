"""The guard for async streams."""

import asyncio
import inspect
import sys
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping
from typing import Any, Generic, Self, TypeVar

from antiloop._service.event import RepetitionDetected
from antiloop._service.scope import Scope, current_scope
from antiloop._service.service import DetectorService
from antiloop._streams.checker import Checker, OnLoop, ReadChunk
from antiloop._streams.closing import close_async
from antiloop._streams.wire.capture import capture_async

T = TypeVar("T")

# There, asyncio.wait_for drops a cancellation that arrives together with a result, and ChatOpenAI reads through it.
LOSES_CANCELLATION = sys.version_info < (3, 12)


def guard(
    stream: AsyncIterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> "Guard[T]":
    """Yield the chunks of `stream` as they come, and close it if the model loops.

    Args:
        stream: Strings, or the chunks of LangChain, LangGraph, OpenAI, Anthropic, Ollama or LiteLLM.
        service: The policy and the listeners.
        on_loop: `"raise"` a `RepetitionError`, `"stop"` quietly and leave `.event`, or only `"observe"`.
        read: For other chunk types: a function that returns a chunk's text, or a dict from channel to text.
        metadata: Goes into the event.
    """
    return Guard(stream, Checker(service, on_loop, read, metadata))


class Guard(Generic[T]):
    """An async iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: AsyncIterable[T], checker: Checker, parent: Scope | None = None) -> None:
        if not isinstance(stream, AsyncIterable):
            advice = "await it first" if inspect.isawaitable(stream) else "for a plain iterator, use guard_sync()"
            raise TypeError(f"stream must be an async iterable, not {type(stream).__name__}; {advice}")
        self._checker = checker
        self._unopened = [stream]
        # The generator must not refer to this object: without a cycle, dropping the guard closes the stream at once.
        self._chunks = _relay(self._unopened, checker, parent)

    @property
    def event(self) -> RepetitionDetected | None:
        """The latest loop in this stream."""
        return self._checker.event

    def __aiter__(self) -> AsyncIterator[T]:
        return self._chunks

    async def __anext__(self) -> T:
        return await self._chunks.__anext__()

    async def aclose(self) -> None:
        """Close the stream."""
        await self._chunks.aclose()
        if self._unopened:
            await close_async(None, self._unopened.pop())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


async def _relay(unopened: list[AsyncIterable[T]], checker: Checker, parent: Scope | None) -> AsyncGenerator[T, None]:
    stream = unopened.pop()
    watch = checker.start(stream, parent)
    release = capture_async()
    enter, leave, check = current_scope.set, current_scope.reset, checker.check
    connections = watch.connections
    chunks = lane = task = None
    cancels = 0
    chunk: Any
    try:
        chunks = aiter(stream)
        step = chunks.__anext__
        while True:
            if task:
                cancels = task.cancelling()
            # The scope is set only while the upstream runs, so that the consumer's own calls stay outside it.
            token = enter(watch)
            try:
                chunk = await step()
            except StopAsyncIteration:
                watch.finish()
                return
            finally:
                leave(token)
            if task:
                if task.cancelling() > cancels and task is _current_task():
                    raise asyncio.CancelledError
            elif connections and LOSES_CANCELLATION:
                task = _current_task()
            if lane is None or type(chunk) is not str:
                lane = check(chunk, watch)
            elif chunk:
                lane.pieces.append(chunk)
                lane.room -= len(chunk)
                if lane.room <= 0:
                    checker.flush(lane, watch)
            yield chunk
    except BaseException as error:
        await close_async(watch, stream, chunks)
        checker.conclude(error, watch)
    finally:
        release()
        watch.close()


def _current_task() -> "asyncio.Task[Any] | None":
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None

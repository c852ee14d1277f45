"""The guard around a stream that the caller reads.

It checks each chunk as it passes. But a graph runs ahead of a slow reader, and frameworks drop reasoning, so where it
can, it also has the model calls under it judged at their source: LangChain's through a callback, and others through
their HTTP response. A background task's stream is never closed by it.
"""

import inspect
import sys
import traceback
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Mapping,
)
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

from antiloop._core.events import RepetitionDetected, RepetitionError
from antiloop._core.scope import OnLoop, Scope, checked_scope, current_scope, open_scopes
from antiloop._core.service import DetectorService, await_listeners, wait_for_listeners
from antiloop._drivers import internals
from antiloop._drivers.checker import Checker, ReadChunk
from antiloop._drivers.closing import Cancellation, close_async, close_sync, close_with_responses
from antiloop._drivers.exchange import STREAM_TYPES
from antiloop._drivers.internals import GeneratorHook
from antiloop._drivers.transport import AbandonedError, join_guard, watch_response
from antiloop._errors import log_fault

T = TypeVar("T")

_checkers: WeakValueDictionary[Scope | None, Checker] = WeakValueDictionary()
_produced_for: ContextVar[Checker | None] = ContextVar("antiloop_produced_for", default=None)
"""Set in the task that fills a guarded stream, if the stream has one, and so in the tasks that it starts to read."""


def guard(
    stream: AsyncIterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
    prompt: str | None = None,
) -> "Guard[T]":
    """Yield the chunks of `stream` as they come, and close it if the model loops.

    Args:
        stream: Strings, or the chunks of LangChain, LangGraph, OpenAI, Anthropic, Gemini, Ollama or LiteLLM.
        service: The policy and the listeners.
        on_loop: `"raise"` a `RepetitionError`, `"stop"` quietly and leave `.event`, or only `"observe"`.
        read: For other chunk types: a function that returns a chunk's text, or a dict from channel to text.
        metadata: Goes into the event.
        prompt: The text that the model was given, if the guard cannot see the request.
    """
    return Guard(
        stream, Checker(checked_scope(service, on_loop, metadata=metadata, prompt=prompt, may_stop=True), read)
    )


def guard_sync(
    stream: Iterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
    prompt: str | None = None,
) -> "SyncGuard[T]":
    """`guard` for a plain iterator."""
    return SyncGuard(
        stream, Checker(checked_scope(service, on_loop, metadata=metadata, prompt=prompt, may_stop=True), read)
    )


class _GuardBase:
    def __init__(self, stream: object, checker: Checker) -> None:
        self._scope = checker.scope
        # The generator must not refer to this object: without a cycle, dropping the guard closes the stream at once.
        self._unopened: list[Any] = [stream]

    @property
    def event(self) -> RepetitionDetected | None:
        """The latest loop in this stream."""
        return self._scope.event


class Guard(_GuardBase, Generic[T]):
    """An async iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: AsyncIterable[T], checker: Checker) -> None:
        if not isinstance(stream, AsyncIterable):
            advice = "await it first" if inspect.isawaitable(stream) else "for a plain iterator, use guard_sync()"
            raise TypeError(f"stream must be an async iterable, not {type(stream).__name__}; {advice}")
        super().__init__(stream, checker)
        self._chunks: AsyncGenerator[T, None] = _guarded_chunks(self._unopened, checker)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._chunks

    async def __anext__(self) -> T:
        return await self._chunks.__anext__()

    async def aclose(self) -> None:
        """Close the stream."""
        await self._chunks.aclose()
        if self._unopened:
            stream = self._unopened.pop()
            await close_async(internals.response_of_stream(stream), stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class SyncGuard(_GuardBase, Generic[T]):
    """An iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: Iterable[T], checker: Checker) -> None:
        if not isinstance(stream, Iterable):
            raise TypeError(f"stream must be an iterable, not {type(stream).__name__}; for an async one, use guard()")
        super().__init__(stream, checker)
        self._chunks: Generator[T, None, None] = _guarded_chunks_sync(self._unopened, checker)

    def __iter__(self) -> Generator[T, None, None]:
        return self._chunks

    def __next__(self) -> T:
        return next(self._chunks)

    def close(self) -> None:
        """Close the stream."""
        self._chunks.close()
        if self._unopened:
            stream = self._unopened.pop()
            close_sync(internals.response_of_stream(stream), stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


async def _guarded_chunks(unopened: list[Any], checker: Checker) -> AsyncGenerator[Any, None]:
    stream, chunks, scope = unopened.pop(), None, checker.scope
    checker.start(stream)
    if internals.has_producer(stream):
        _checkers[scope] = checker
    hook, cancellation, check = GeneratorHook.acquire(), None, checker.check
    try:
        chunks = aiter(stream)
        advance = chunks.__anext__
        while checker.is_needed:
            # An event loop that is run afresh for each chunk puts its own hook back each time.
            if sys.get_asyncgen_hooks().firstiter is not hook:
                hook.release()
                hook = GeneratorHook.acquire()
            if cancellation and cancellation.is_requested():
                cancellation.forget()
            # The scope is set only while the upstream runs, so that the consumer's own calls stay outside it.
            token = current_scope.set(scope)
            try:
                chunk = await advance()
            except StopAsyncIteration:
                break
            finally:
                current_scope.reset(token)
            if cancellation is None:
                cancellation = Cancellation() if scope.calls else None
            elif cancellation.is_requested():
                cancellation.deliver()
            if (released := check(chunk)) is None:
                yield chunk
            else:
                for item in released:
                    yield item
        else:
            cancellation = Cancellation()
            async for chunk in chunks:
                if cancellation.is_requested():
                    cancellation.deliver()
                yield chunk
                if cancellation.is_requested():
                    cancellation.forget()
        for item in checker.finish():
            yield item
    except BaseException as error:
        await close_with_responses(stream, checker.responses, chunks, *scope.own_runs)
        if isinstance(error, RepetitionError):
            # The frames of a `RunnableParallel` hold its other branches, which are closed only once they are dropped.
            traceback.clear_frames(error.__traceback__)
        error = checker.as_loop(error)
        await await_listeners(checker.origin.take_news())
        checker.conclude(error)
    finally:
        hook.release()
        checker.close()
    await await_listeners(checker.origin.take_news())


def _guarded_chunks_sync(unopened: list[Any], checker: Checker) -> Generator[Any, None, None]:
    stream, chunks, scope = unopened.pop(), None, checker.scope
    checker.start(stream)
    try:
        chunks = iter(stream)
        while checker.is_needed:
            token = current_scope.set(scope)
            try:
                chunk = next(chunks)
            except StopIteration:
                break
            finally:
                current_scope.reset(token)
            if (released := checker.check(chunk)) is None:
                yield chunk
            else:
                yield from released
        else:
            for chunk in chunks:
                yield chunk
        yield from checker.finish()
    except BaseException as error:
        close_sync(*checker.responses, *scope.own_runs)
        if isinstance(error, RepetitionError) and isinstance(chunks, Generator):
            # A chain takes being closed for a normal end, and would save what it has so far.
            with suppress(Exception):
                chunks.throw(error)
        close_sync(stream, chunks, expected=AbandonedError)
        error = checker.as_loop(error)
        wait_for_listeners(checker.origin.take_news())
        checker.conclude(error)
    finally:
        checker.close()
    wait_for_listeners(checker.origin.take_news())


def guard_on_stack() -> Checker | None:
    """The guard whose stream is being advanced by the running code itself, and not by a task or thread beside it."""
    generators = (_guarded_chunks.__code__, _guarded_chunks_sync.__code__)
    return next((frame.f_locals["checker"] for frame in internals.frames() if frame.f_code in generators), None)


def _note_response_reader(generator: Any) -> None:
    """Any model's response under a guard is watched for hidden reasoning, but only the stream's own is ever closed."""
    try:
        if not current_scope.get():
            return
        if _checkers and (checker := _checkers.get(current_scope.get())) and internals.is_producer_of(checker.stream):
            _produced_for.set(checker)
        if (response := internals.response_read_by(generator)) is None:
            return
        if checker := guard_on_stack() or _produced_for.get():
            checker.own(response)
        scopes = open_scopes()
        nearest = next((scope for scope in scopes if scope.on_loop), None)
        is_stream = internals.library_of(response) and response.headers.get("content-type", "").startswith(STREAM_TYPES)
        # The chunks of an SDK's stream hide nothing.
        is_visible = checker and response is internals.response_of_stream(checker.stream)
        if nearest and is_stream and not is_visible and not join_guard(response, nearest):
            watch_response(response, scopes, only="reasoning")
    except Exception as error:  # This runs inside the SDK's call, which must not fail because of it.
        log_fault("Finding a stream's response", error)


internals.generator_observers.append(_note_response_reader)

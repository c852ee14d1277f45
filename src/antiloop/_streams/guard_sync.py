"""The guard for plain iterators."""

import sys
from collections.abc import Generator, Iterable, Mapping
from typing import Any, Generic, Self, TypeVar

from antiloop._service.event import RepetitionDetected
from antiloop._service.scope import Scope, current_scope
from antiloop._service.service import DetectorService
from antiloop._streams.checker import Checker, OnLoop, ReadChunk
from antiloop._streams.closing import close_sync

T = TypeVar("T")


def guard_sync(
    stream: Iterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> "SyncGuard[T]":
    """`guard` for a plain iterator."""
    return SyncGuard(stream, Checker(service, on_loop, read, metadata))


class SyncGuard(Generic[T]):
    """An iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: Iterable[T], checker: Checker, parent: Scope | None = None) -> None:
        if not isinstance(stream, Iterable):
            raise TypeError(f"stream must be an iterable, not {type(stream).__name__}; for an async one, use guard()")
        self._checker = checker
        self._unopened = [stream]
        self._chunks = _relay(self._unopened, checker, parent)

    @property
    def event(self) -> RepetitionDetected | None:
        """The latest loop in this stream."""
        return self._checker.event

    def __iter__(self) -> Generator[T, None, None]:
        return self._chunks

    def __next__(self) -> T:
        return next(self._chunks)

    def close(self) -> None:
        """Close the stream."""
        self._chunks.close()
        if self._unopened:
            close_sync(None, self._unopened.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _relay(unopened: list[Iterable[T]], checker: Checker, parent: Scope | None) -> Generator[T, None, None]:
    stream = unopened.pop()
    watch = checker.start(stream, parent)
    enter, leave, check = current_scope.set, current_scope.reset, checker.check
    chunks = finder = lane = None
    chunk: Any
    try:
        chunks = iter(stream)
        step = chunks.__next__
        if "langchain_core.language_models.chat_models" in sys.modules:
            from antiloop._streams.wire.model_calls import ClientFinder

            finder = ClientFinder()
            step = finder.around(step)
        while True:
            token = enter(watch)
            try:
                chunk = step()
            except StopIteration:
                watch.finish()
                return
            finally:
                leave(token)
            if lane is None or type(chunk) is not str:
                lane = check(chunk, watch)
            elif chunk:
                lane.pieces.append(chunk)
                lane.room -= len(chunk)
                if lane.room <= 0:
                    checker.flush(lane, watch)
            yield chunk
    except BaseException as error:
        close_sync(watch, stream, chunks)
        checker.conclude(error, watch)
    finally:
        if finder:
            finder.release()
        watch.close()

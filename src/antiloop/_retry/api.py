"""Retrying without a framework."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from functools import partial
from typing import TypeVar

from antiloop._retry import drivers
from antiloop._retry.climb import Climb
from antiloop._sampling.ladder import Ladder
from antiloop._sampling.settings import Sampling
from antiloop._service.arguments import check_type
from antiloop._service.event import RepetitionDetected
from antiloop._service.service import DetectorService
from antiloop._service.watch import Watch
from antiloop._streams.checker import Checker, ReadChunk
from antiloop._streams.readers import labels_of, read

T = TypeVar("T")

_DEFAULT_LADDER = Ladder()


async def retry(
    call: Callable[[Sampling], Awaitable[T]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
) -> T:
    """Await `call(sampling)`, and again with the ladder's next sampling each time it loops.

    Args:
        call: Makes one attempt. It streams through a guard, or returns a whole response to be checked.
        ladder: The attempts after a loop.
        sampling: The settings of the first attempt, and the provider.
        service: The policy and the listeners, also for guards within `call` that have no service.
    """
    climb = _climber(ladder, sampling, service)()

    async def attempt(climb: Climb) -> T:
        if not inspect.isawaitable(result := call(climb.sampling)):
            raise TypeError("call must return an awaitable; use retry_stream() for a stream, or retry_sync()")
        return _checked(await result, climb)

    return await drivers.run(climb, attempt)


def retry_sync(
    call: Callable[[Sampling], T],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
) -> T:
    """`retry` for a plain function."""
    climb = _climber(ladder, sampling, service)()
    return drivers.run_sync(climb, lambda climb: _checked(call(climb.sampling), climb))


def retry_stream(
    open_stream: Callable[[Sampling], AsyncIterable[T] | Awaitable[AsyncIterable[T]]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    read: ReadChunk | None = None,
) -> AsyncGenerator[T | RepetitionDetected, None]:
    """Guard `open_stream(sampling)` and yield its chunks. Between attempts, yield the event: discard what you have."""
    start = _climber(ladder, sampling, service)
    return drivers.stream(start, lambda climb: open_stream(climb.sampling), lambda: Checker(None, read_chunk=read))


def retry_stream_sync(
    open_stream: Callable[[Sampling], Iterable[T]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    read: ReadChunk | None = None,
) -> Generator[T | RepetitionDetected, None, None]:
    """`retry_stream` for a plain iterator."""
    start = _climber(ladder, sampling, service)
    return drivers.stream_sync(start, lambda climb: open_stream(climb.sampling), lambda: Checker(None, read_chunk=read))


def _climber(ladder: Ladder | None, sampling: Sampling | None, service: DetectorService | None) -> Callable[[], Climb]:
    ladder = check_type("ladder", ladder, Ladder) or _DEFAULT_LADDER
    if not all(isinstance(model, str) for model in ladder.models):
        raise TypeError("ladder: a step's model must be a name here; model objects work with antiloop.langchain")
    first = check_type("sampling", sampling, Sampling) or Sampling()
    return partial(Climb, ladder, lambda _: first, check_type("service", service, DetectorService))


def _checked(result: T, climb: Climb) -> T:
    """Check a response that no guard has seen as a stream."""
    if isinstance(result, AsyncIterable | Iterator):
        raise TypeError("call returned a stream that it has not read; use retry_stream() or retry_stream_sync()")
    if climb.watched:
        return result
    watch = Watch(None, climb)
    try:
        if not read(result, watch):
            watch.warn(
                f"retry() saw no guarded stream and cannot find the text in a {type(result).__name__}, so the call "
                "went unchecked. Stream through guard() or antiloop.http, or return the response or its text."
            )
        if error := watch.judge(labels_of(result)):
            raise error
    finally:
        watch.close()
    return result

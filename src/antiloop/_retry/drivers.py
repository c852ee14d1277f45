"""Making the attempts of a `Climb`: for a call or a stream, sync or async."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable
from typing import TypeVar

from antiloop._retry.climb import Climb
from antiloop._service.error import RepetitionError
from antiloop._service.event import RepetitionDetected
from antiloop._streams.checker import Checker
from antiloop._streams.closing import close_async
from antiloop._streams.guard import Guard
from antiloop._streams.guard_sync import SyncGuard

T = TypeVar("T")


def run_sync(climb: Climb, call: Callable[[Climb], T]) -> T:
    with climb:
        while True:
            try:
                with climb.entered():
                    return call(climb)
            except Exception as error:
                if not climb.retries(error):
                    raise


async def run(climb: Climb, call: Callable[[Climb], Awaitable[T]]) -> T:
    with climb:
        while True:
            try:
                with climb.entered():
                    return await call(climb)
            except BaseException as error:
                # A server with one slot takes the retry only once the loop's connection is gone.
                await close_async(climb)
                if not climb.retries(error):
                    raise


def stream_sync(
    start: Callable[[], Climb], open_stream: Callable[[Climb], Iterable[T]], checker: Callable[[], Checker]
) -> Generator[T | RepetitionDetected, None, None]:
    """The climb starts with the first chunk, since only then is a guard around this stream in force."""
    with start() as climb:
        while True:
            try:
                with climb.entered():
                    opened = open_stream(climb)
                yield from SyncGuard(opened, checker(), climb)
                return
            except RepetitionError as error:
                if not climb.retries(error):
                    raise
                event = error.event
            yield event


async def stream(
    start: Callable[[], Climb],
    open_stream: Callable[[Climb], AsyncIterable[T] | Awaitable[AsyncIterable[T]]],
    checker: Callable[[], Checker],
) -> AsyncGenerator[T | RepetitionDetected, None]:
    with start() as climb:
        while True:
            try:
                with climb.entered():
                    opened = open_stream(climb)
                    if not isinstance(opened, AsyncIterable) and inspect.isawaitable(opened):
                        opened = await opened
                async with Guard(opened, checker(), climb) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except RepetitionError as error:
                if not climb.retries(error):
                    raise
                event = error.event
            yield event

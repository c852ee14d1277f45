"""Events as an async iterator."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Self

import anyio

from antiloop._service.background import EventLoop
from antiloop._service.event import RepetitionDetected


class EventReader:
    """Holds the events from its creation on. When it is full, the oldest gives way."""

    def __init__(self, buffer: int, on_drop: Callable[[], None]) -> None:
        self._events: deque[RepetitionDetected] = deque(maxlen=buffer)
        self._on_drop = on_drop
        self._waiting: dict[anyio.Event, EventLoop | None] = {}
        self._lock = threading.RLock()
        self._closed = False

    def deliver(self, event: RepetitionDetected) -> None:
        with self._lock:
            if self._closed:
                return
            if len(self._events) == self._events.maxlen:
                self._on_drop()
            self._events.append(event)
            self._wake()

    def _wake(self) -> None:
        while self._waiting:
            arrived, loop = self._waiting.popitem()
            if loop:
                loop.call_soon(arrived.set)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RepetitionDetected:
        while True:
            with self._lock:
                if self._events:
                    return self._events.popleft()
                if self._closed:
                    raise StopAsyncIteration
                self._waiting[arrived := anyio.Event()] = EventLoop.current()
            try:
                await arrived.wait()
            finally:
                with self._lock:
                    self._waiting.pop(arrived, None)

    async def aclose(self) -> None:
        """Take no more events. Iteration ends after those already held."""
        with self._lock:
            self._closed = True
            self._wake()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

"""Handing events to a user's callable without letting it hold up a stream."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context

from antiloop._service.background import EventLoop
from antiloop._service.event import RepetitionDetected
from antiloop._service.log import log_fault

BACKLOG = 10_000
GRACE_SECONDS = 0.04
"""How long a cut waits for listeners, so that quick ones have had the event by the time the error is raised."""
_QUICK_SECONDS = 0.01
_SLOW_CALLS = 2
"""One slow call may be no more than a garbage collection."""


class Listener:
    """Runs an async callable as a task, and a plain one on a thread of its own, where it may block."""

    def __init__(self, callback: Callable[[RepetitionDetected], object], on_drop: Callable[[], None]) -> None:
        self._callback = callback
        self._name = f"Listener {getattr(callback, '__qualname__', type(callback).__name__)}"
        self._is_async = inspect.iscoroutinefunction(callback)
        self._on_drop = on_drop
        self._home = EventLoop.current()
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="antiloop-listener")
        self._slow_calls = 0
        self.pending: set[Future[None]] = set()

    def deliver(self, event: RepetitionDetected, deadline: float) -> None:
        if len(self.pending) >= BACKLOG:
            self._on_drop()
            return
        here = EventLoop.current()
        if self._is_async and self._spawn(lambda: self._callback(event), here):
            return
        try:
            call = self._thread.submit(copy_context().run, self._call, event, here)
        except RuntimeError:  # The interpreter is exiting and starts no more work on threads.
            self._call(event, here)
            return
        self._track(call)
        if self._slow_calls < _SLOW_CALLS and wait([call], max(0, deadline - time.monotonic())).not_done:
            self._slow_calls = 0 if call.done() else _SLOW_CALLS

    def _call(self, event: RepetitionDetected, here: EventLoop | None) -> None:
        started = time.monotonic()
        try:
            result = self._callback(event)
            if inspect.isawaitable(result) and not self._spawn(lambda: result, here):
                asyncio.run(self._await(lambda: result))
        except Exception as error:
            log_fault(self._name, error)
        self._slow_calls = 0 if time.monotonic() - started < _QUICK_SECONDS else self._slow_calls + 1

    def _spawn(self, start: Callable[[], object], here: EventLoop | None) -> bool:
        """Prefers the loop that subscribed, which is where the listener's queues and clients live."""
        for loop in (self._home, here):
            if loop and (task := loop.spawn(lambda: self._await(start))):
                self._track(task)
                return True
        return False

    async def _await(self, start: Callable[[], object]) -> None:
        try:
            if isinstance(result := start(), Awaitable):
                await result
        except Exception as error:
            log_fault(self._name, error)

    def _track(self, work: "Future[None]") -> None:
        self.pending.add(work)
        work.add_done_callback(self.pending.discard)

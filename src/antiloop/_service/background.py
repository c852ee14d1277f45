"""Reaching an event loop from synchronous code or another thread, on asyncio and trio."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any

import anyio

Job = Callable[[], Awaitable[object]]

# asyncio holds its tasks only weakly.
_tasks: set["asyncio.Task[None]"] = set()


class EventLoop:
    """A handle on a running loop that any thread may use."""

    def __init__(self, native: Any) -> None:
        self._native = native

    @classmethod
    def current(cls) -> "EventLoop | None":
        """The loop that is running this code."""
        with suppress(RuntimeError):
            return cls(asyncio.get_running_loop())
        with suppress(KeyError, RuntimeError):
            return cls(sys.modules["trio"].lowlevel.current_trio_token())
        return None

    @property
    def is_asyncio(self) -> bool:
        return isinstance(self._native, asyncio.AbstractEventLoop)

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Schedule `callback`. False if the loop has stopped."""
        if self.is_asyncio and not self._native.is_running():
            return False
        try:
            (self._native.call_soon_threadsafe if self.is_asyncio else self._native.run_sync_soon)(callback)
        except RuntimeError:
            return False
        return True

    def spawn(self, job: Job) -> "Future[None] | None":
        """Run `job`, which must not raise, as a task of its own. None if the loop has stopped."""
        done: Future[None] = Future()
        context = copy_context()

        async def run() -> None:
            await job()

        async def run_on_trio() -> None:
            try:
                await job()
            finally:
                done.set_result(None)

        def start() -> None:
            if self.is_asyncio:
                _tasks.add(task := self._native.create_task(run(), context=context))
                task.add_done_callback(_tasks.discard)
                task.add_done_callback(lambda _: done.set_result(None))
            else:
                sys.modules["trio"].lowlevel.spawn_system_task(run_on_trio, context=context)

        if (here := EventLoop.current()) and here._native is self._native:
            start()
            return done
        return done if self.call_soon(start) else None


async def wait_for_all(futures: Iterable["Future[None]"], seconds: float) -> None:
    """Give work on any loop or thread a while to finish, without cancelling it afterwards."""
    deadline = time.monotonic() + seconds
    for future in futures:
        pause = 0.0
        while not future.done() and time.monotonic() < deadline:
            await anyio.sleep(pause)
            pause = min(pause + 0.0001, 0.01)

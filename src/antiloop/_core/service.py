"""The meeting point of streams and listeners."""

import json
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import anyio

from antiloop._core import listeners
from antiloop._core.events import RepetitionDetected
from antiloop._core.listeners import EventReader, Listener
from antiloop._detection.policy import Policy, checked_policy
from antiloop._errors import logger

Total = Literal["streams", "loops", "retries", "recovered", "exhausted", "dropped_events"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Stats:
    """A service's totals since it was made."""

    active: int = 0
    """Streams being watched now."""
    streams: int = 0
    """Streams watched in all."""
    loops: int = 0
    """Loops detected."""
    retries: int = 0
    """Attempts made after a loop."""
    recovered: int = 0
    """Calls that ended well after a retry."""
    exhausted: int = 0
    """Calls that still looped at the end of their ladder."""
    dropped_events: int = 0
    """Events that a listener or reader missed because it was too far behind."""


class DetectorService:
    """A policy, listeners and totals, shared by any number of streams, tasks and threads.

    Args:
        policy: The detection settings.
        save_to: A file to which each looping output is appended with its prompt, as JSON Lines for `antiloop scan`.
    """

    def __init__(self, policy: Policy | None = None, *, save_to: str | os.PathLike[str] | None = None) -> None:
        self._policy = checked_policy(policy)
        self._totals: Counter[str] = Counter()
        self._counters: set[Callable[[Total], None]] = set()
        self._listeners: tuple[Listener[RepetitionDetected], ...] = ()
        self._saver: Listener[dict[str, Any]] | None = None
        if save_to is not None:
            path = os.path.abspath(save_to)
            _append(path, b"")  # A path that cannot be written fails here, and not at the first loop.
            self._saver = Listener(partial(_save, path), self._count_drop)
        # Held weakly, so that a stream or reader that is simply dropped leaves nothing behind.
        self._streams: weakref.WeakSet[object] = weakref.WeakSet()
        self._readers: weakref.WeakSet[EventReader] = weakref.WeakSet()
        self._lock = threading.RLock()
        _services.add(self)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a chain or a config must still report to the same listeners."""
        return self

    @property
    def policy(self) -> Policy:
        """The detection settings of every stream on this service."""
        return self._policy

    @property
    def active(self) -> int:
        """The number of streams being watched now."""
        return len(self._streams)

    def stats(self) -> Stats:
        """The totals so far."""
        with self._lock:
            return Stats(active=self.active, **self._totals)

    def subscribe(self, listener: Callable[[RepetitionDetected], object]) -> Callable[[], None]:
        """Call `listener`, sync or async, once for each event. Returns a function that unsubscribes it."""
        if not callable(listener):
            raise TypeError(f"listener must be callable, not {type(listener).__name__}")
        added = Listener(listener, self._count_drop)
        with self._lock:
            self._listeners += (added,)

        def unsubscribe() -> None:
            with self._lock:
                self._listeners = tuple(other for other in self._listeners if other is not added)

        return unsubscribe

    def events(self, *, buffer: int = 1000) -> EventReader:
        """An async iterator of the events from this call on. It keeps the latest `buffer` unread ones."""
        if not isinstance(buffer, int) or buffer < 1:
            raise ValueError(f"buffer must be a whole number from 1 up, not {buffer!r}")
        reader = EventReader(buffer, self._count_drop)
        with self._lock:
            self._readers.add(reader)
        return reader

    # The rest is for antiloop's own guards.

    def _count(self, total: Total) -> int:
        with self._lock:
            self._totals[total] = count = self._totals[total] + 1
        for counter in self._counters.copy():
            counter(total)
        return count

    def _count_drop(self) -> None:
        dropped = self._count("dropped_events")
        if dropped == 1 or dropped % 1000 == 0:
            logger.warning("A listener or event reader is too far behind; events dropped so far: %d", dropped)

    def _open(self, stream: object) -> None:
        self._streams.add(stream)
        self._count("streams")

    def _close(self, stream: object) -> None:
        self._streams.discard(stream)

    def _publish(self, event: RepetitionDetected) -> None:
        self._count("loops")
        with self._lock:
            receivers: list[EventReader | Listener[RepetitionDetected]] = [*self._readers, *self._listeners]
        for receiver in receivers:
            receiver.deliver(event)


def _listeners_of(services: list[DetectorService]) -> list[Listener[Any]]:
    return [listener for service in services for listener in (*service._listeners, service._saver) if listener]


def wait_for_listeners(services: list[DetectorService]) -> None:
    deadline = time.monotonic() + listeners.GRACE_SECONDS
    for listener in _listeners_of(services):
        listener.wait(deadline)


async def await_listeners(services: list[DetectorService]) -> None:
    if services and (waited_for := _listeners_of(services)):
        with anyio.move_on_after(listeners.GRACE_SECONDS):
            for listener in waited_for:
                await listener.await_quiet()


def _save(path: str, record: dict[str, Any]) -> None:
    _append(path, json.dumps(record).encode() + b"\n")


def _append(path: str, line: bytes) -> None:
    """One unbuffered write, so that the lines of several processes do not mix. Only the owner may read the text."""
    with open(path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
        file.write(line)


def _unlock_after_fork() -> None:
    """Another thread may have held a lock at the fork, and that thread does not exist in the child."""
    for service in _services:
        service._lock = threading.RLock()


_services: weakref.WeakSet[DetectorService] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)

DEFAULT_SERVICE = DetectorService()

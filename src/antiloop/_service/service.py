"""The meeting point of streams and listeners."""

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from antiloop._detection.policy import Policy
from antiloop._service.arguments import check_type
from antiloop._service.event import RepetitionDetected
from antiloop._service.listener import GRACE_SECONDS, Listener
from antiloop._service.log import logger
from antiloop._service.reader import EventReader
from antiloop._service.tally import Stats, Tally


class DetectorService:
    """A policy, listeners and totals, shared by any number of streams, tasks and threads."""

    def __init__(self, policy: Policy | None = None) -> None:
        self._policy = check_type("policy", policy, Policy) or Policy()
        self._tally = Tally()
        self._on_drop = partial(_count_drop, self._tally)
        self._listeners: tuple[Listener, ...] = ()
        # Held weakly, so that a stream or reader that is simply dropped leaves nothing behind.
        self._watches: weakref.WeakSet[object] = weakref.WeakSet()
        self._readers: weakref.WeakSet[EventReader] = weakref.WeakSet()
        self._lock = threading.RLock()

    @property
    def policy(self) -> Policy:
        """The detection settings of every stream on this service."""
        return self._policy

    @property
    def active(self) -> int:
        """The number of streams being watched now."""
        return len(self._watches)

    def stats(self) -> Stats:
        """The totals so far."""
        return self._tally.snapshot(self.active)

    def subscribe(self, listener: Callable[[RepetitionDetected], object]) -> Callable[[], None]:
        """Call `listener`, sync or async, once for each event. Returns a function that unsubscribes it."""
        if not callable(listener):
            raise TypeError(f"listener must be callable, not {type(listener).__name__}")
        added = Listener(listener, self._on_drop)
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
        reader = EventReader(buffer, self._on_drop)
        with self._lock:
            self._readers.add(reader)
        return reader

    def _publish(self, event: RepetitionDetected) -> list["Future[None]"]:
        """Returns the listeners' unfinished work."""
        self._tally.add("loops")
        with self._lock:
            readers, listeners = list(self._readers), self._listeners
        for reader in readers:
            reader.deliver(event)
        deadline = time.monotonic() + GRACE_SECONDS
        for listener in listeners:
            listener.deliver(event, deadline)
        return [work for listener in listeners for work in listener.pending.copy()]


def _count_drop(tally: Tally) -> None:
    dropped = tally.add("dropped_events")
    if dropped == 1 or dropped % 1000 == 0:
        logger.warning("A listener or event reader is too far behind; events dropped so far: %d", dropped)

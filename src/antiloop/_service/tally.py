"""Running totals."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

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


class Tally:
    """Counts from any thread, and tells its observers of each one."""

    def __init__(self) -> None:
        self._observers: set[Callable[[Total], None]] = set()
        self._totals: Counter[str] = Counter()
        self._lock = threading.RLock()

    def add(self, total: Total) -> int:
        with self._lock:
            self._totals[total] = count = self._totals[total] + 1
        for observer in self._observers.copy():
            observer(total)
        return count

    def observe(self, observer: Callable[[Total], None]) -> Callable[[], None]:
        self._observers.add(observer)
        return lambda: self._observers.discard(observer)

    def snapshot(self, active: int) -> Stats:
        with self._lock:
            return Stats(active=active, **self._totals)

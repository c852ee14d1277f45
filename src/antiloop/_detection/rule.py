"""The plug-in point for further ways to spot a loop."""

from typing import Protocol, runtime_checkable

from antiloop._detection.loop import Loop


class Watcher(Protocol):
    """One rule's state for one stream."""

    def feed(self, text: str, /) -> Loop | None:
        """Take the next chunk, and return a `Loop` to cut the stream."""


@runtime_checkable
class Rule(Protocol):
    """Settings shared by every stream. State belongs in the watcher."""

    def start(self) -> Watcher:
        """Return a fresh watcher for a new stream."""

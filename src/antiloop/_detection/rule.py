"""The plug-in point for further ways to spot a loop, and the runner that keeps a faulty rule from breaking a stream."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from antiloop._detection.loop import Loop
from antiloop._errors import logger


class Watcher(Protocol):
    """One rule's state for one stream."""

    def feed(self, text: str, /) -> Loop | None:
        """Take the next chunk, and return a `Loop` to cut the stream."""


@runtime_checkable
class Rule(Protocol):
    """Settings shared by every stream. State belongs in the watcher."""

    def start(self) -> Watcher:
        """Return a fresh watcher for a new stream."""


class ExtraRules:
    """The watchers of a policy's further rules, for one stream."""

    __slots__ = ("_running",)

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._running: list[tuple[Rule, Watcher]] = []
        for rule in rules:
            try:
                self._running.append((rule, rule.start()))
            except Exception as error:
                _log_failure(rule, error)

    def feed(self, text: str) -> Loop | None:
        """Give the chunk to every rule, and return the loop that was certain first."""
        first = None
        for running in self._running:
            rule, watcher = running
            try:
                loop = watcher.feed(text)
                if loop is not None and not isinstance(loop, Loop):
                    raise TypeError("a rule must return a Loop or None")
            except Exception as error:
                _log_failure(rule, error)
                self._running = [other for other in self._running if other is not running]
                continue
            if loop and (first is None or loop.detected_at < first.detected_at):
                first = loop
        return first


def _log_failure(rule: Rule, error: Exception) -> None:
    # No message and no traceback, since either may quote generated text.
    logger.error("Rule %s failed with %s and is off for this stream", type(rule).__name__, type(error).__name__)

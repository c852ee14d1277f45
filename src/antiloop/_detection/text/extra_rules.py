"""Runs a policy's further rules on one stream, so that a faulty one cannot break it."""

import logging
from collections.abc import Iterable

from antiloop._detection.loop import Loop
from antiloop._detection.rule import Rule, Watcher

_logger = logging.getLogger("antiloop")


class ExtraRules:
    __slots__ = ("_running",)

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._running: list[tuple[Rule, Watcher]] = []
        for rule in rules:
            try:
                self._running.append((rule, rule.start()))
            except Exception as error:
                _report(rule, error)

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
                _report(rule, error)
                self._running = [other for other in self._running if other is not running]
                continue
            if loop and (first is None or loop.detected_at < first.detected_at):
                first = loop
        return first


def _report(rule: Rule, error: Exception) -> None:
    # No message and no traceback, since either may quote generated text.
    _logger.error("Rule %s failed with %s and is off for this stream", type(rule).__name__, type(error).__name__)

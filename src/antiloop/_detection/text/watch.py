"""Reads a stream block by block: a gate always, close study while it is open, and the fixed rules now and then."""

import re
from collections.abc import Callable

from antiloop._detection.loop import Loop
from antiloop._detection.text.condense import finished_length
from antiloop._detection.text.cycles import LONGEST_PERIOD, exact_cycle, whitespace_flood
from antiloop._detection.text.locate import describe
from antiloop._detection.text.signals import MEMORY, Signals
from antiloop._detection.text.stalls import PATIENCE, stalled

QUIET_BLOCK = 256
STUDY_BLOCK = 96
RULE_INTERVAL = 1_024
SHORTEST_CUT = 300

_KEPT = 3 * LONGEST_PERIOD + 2 * RULE_INTERVAL
_GATE_REACH = 6_000
_GATE_SAMPLE = 12
_find_digit = re.compile("[0-9]").search
_LOOK_BACK = 3 * STUDY_BLOCK


class Watch:
    """The state of one stream. Block sizes depend on the text alone, so chunking cannot change the verdict."""

    __slots__ = ("_judge", "_rules_due", "_signals", "_stalled", "_studied", "_text", "block_size", "position")

    def __init__(self, judge: Callable[[list[float]], bool]) -> None:
        self.block_size = QUIET_BLOCK
        self.position = 0
        self._judge = judge
        self._signals: Signals | None = None
        self._text = ""
        self._studied = 0
        self._stalled = False
        self._rules_due = RULE_INTERVAL

    def read(self, block: str) -> Loop | None:
        """Take the next `block_size` characters."""
        self._text = text = self._text + block
        self.position = position = self.position + self.block_size
        if position >= self._rules_due and (loop := self._apply_rules()):
            return loop
        # The gate: four short samples of the latest text all came before. Healthy text mostly fails the first.
        if self.block_size == STUDY_BLOCK or (
            _echoes(text, 0) and _echoes(text, 40) and _echoes(text, 80) and _echoes(text, 120)
        ):
            return self._study()
        return None

    def _apply_rules(self) -> Loop | None:
        if self._stalled:
            return describe(self._text, self.position)
        self._rules_due += RULE_INTERVAL
        self._text = text = self._text[-_KEPT:]
        end = self.position
        if loop := whitespace_flood(text, end) or exact_cycle(text, end):
            return loop
        if end >= PATIENCE:
            # A handful of characters in random order, such as emoji, never opens the gate.
            stale = (self._signals is not None and self._signals.stale) or len(set(text[-96:])) < 20
            self._stalled = stalled(text, stale)
            if self._stalled:
                # Describing the loop waits for the next block, so that no one `feed` pays for both.
                self._rules_due = 0
        return None

    def _study(self) -> Loop | None:
        signals = self._signals = self._signals or Signals()
        position = self.position
        if position - self._studied > _LOOK_BACK + STUDY_BLOCK:
            signals.skip(self._take(position - _LOOK_BACK))
        for end in reversed(range(position, self._studied + STUDY_BLOCK // 2, -STUDY_BLOCK)):
            signals.study(self._take(end))
        if not signals.echoing:
            self.block_size = QUIET_BLOCK
            return None
        self.block_size = STUDY_BLOCK
        if position >= SHORTEST_CUT and not signals.excused(position) and self._judge(signals.values(position)):
            return describe(self._text, position)
        return None

    def _take(self, end: int) -> str:
        """The text not yet studied, up to about the position `end`."""
        first = self.position - len(self._text)
        start = max(self._studied, end - MEMORY)
        piece = self._text[start - first : end - first]
        length = finished_length(piece)
        self._studied = start + length
        return piece[:length]


def _echoes(text: str, back: int) -> bool:
    """Whether a sample that ends about `back` characters ago came before. It steps around a number, which may count."""
    end = len(text) - back
    if digit := _find_digit(text, end - _GATE_SAMPLE - 1, end):
        end = digit.start() - 1
    return text.rfind(text[end - _GATE_SAMPLE : end], -_GATE_REACH, end - 1) >= 0

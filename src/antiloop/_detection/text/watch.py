"""Reads a stream block by block: fixed rules now and then, a gate always, and close study while the gate is open."""

from collections.abc import Callable

from antiloop._detection.loop import Loop
from antiloop._detection.text.condense import finished_length
from antiloop._detection.text.cycles import LONGEST_PERIOD, exact_cycle, whitespace_flood
from antiloop._detection.text.gate import Gate
from antiloop._detection.text.locate import describe
from antiloop._detection.text.signals import Signals
from antiloop._detection.text.stalls import PATIENCE, only_counts, same_few_words

QUIET_BLOCK = 192
STUDY_BLOCK = 96
RULE_INTERVAL = 768
SHORTEST_CUT = 288
WORDLESS_PATIENCE = 1_000

_KEPT = 3 * LONGEST_PERIOD + 2 * RULE_INTERVAL
_LOOK_BACK = 4 * STUDY_BLOCK
_STAYS_OPEN = 0.3
_STALE = 0.8


class Watch:
    """The state of one stream. Block sizes depend on the text alone, which makes the verdict ignore chunking."""

    __slots__ = ("_gate", "_judge", "_rules_due", "_signals", "_studied", "_text", "block_size", "position")

    def __init__(self, judge: Callable[[list[float]], bool]) -> None:
        self.block_size = QUIET_BLOCK
        self.position = 0
        self._judge = judge
        self._gate = Gate()
        self._signals: Signals | None = None
        self._text = ""
        self._studied = 0
        self._rules_due = 2 * RULE_INTERVAL

    def read(self, block: str) -> Loop | None:
        """Take the next `block_size` characters."""
        self._text += block
        self.position += len(block)
        if self.position >= self._rules_due and (loop := self._apply_rules()):
            return loop
        opens = self._gate.opens(block)
        if opens or self.block_size == STUDY_BLOCK:
            return self._study(opens)
        return None

    def _apply_rules(self) -> Loop | None:
        self._rules_due += RULE_INTERVAL
        self._text = text = self._text[-_KEPT:]
        end = self.position
        if loop := whitespace_flood(text, end) or exact_cycle(text, end):
            return loop
        if only_counts(text) or (self._signals and self._signals.stale > _STALE and same_few_words(text)):
            return describe(text, end, PATIENCE + RULE_INTERVAL)
        return None

    def _study(self, gate_opens: bool) -> Loop | None:
        signals = self._signals = self._signals or Signals()
        if self.position - self._studied > _LOOK_BACK + STUDY_BLOCK:
            signals.skip(self._take(self.position - _LOOK_BACK))
        for end in reversed(range(self.position, self._studied + STUDY_BLOCK // 2, -STUDY_BLOCK)):
            signals.study(self._take(end))
        echoing = signals.echo > _STAYS_OPEN
        self.block_size = STUDY_BLOCK if gate_opens or echoing else QUIET_BLOCK
        if not echoing or self.position < SHORTEST_CUT or (signals.echo_run < WORDLESS_PATIENCE and signals.wordless):
            return None
        if self._judge(signals.values(self.position)):
            return describe(self._text, self.position, int(signals.echo_run))
        return None

    def _take(self, end: int) -> str:
        """The text not yet studied, up to about the position `end`."""
        first = self.position - len(self._text)
        start = max(self._studied, first, end - 12_000)
        piece = self._text[start - first : end - first]
        length = finished_length(piece)
        self._studied = start + length
        return piece[:length]

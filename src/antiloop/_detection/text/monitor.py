"""Reads one stream block by block, and decides when it is a loop.

The work is staged, so that healthy text pays for little:

1. A *gate* looks up four short samples of the latest text. Ordinary text fails it, and is only kept.
2. While the text is repetitive, its `Signals` are measured and the fitted `Model` scores them.
3. At a fixed interval the fixed rules run, whatever the gate says.
4. Only when the model or a rule has found a loop is the `Prompt` read, to see whether it explains the repetition.

Block sizes depend on the text alone, so the way in which a stream is split into chunks cannot change the verdict.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from antiloop._detection.loop import Loop
from antiloop._detection.prompt_text import PromptSource
from antiloop._detection.text.condense import condense, finished_length, is_wordless, shared_ending, unescape
from antiloop._detection.text.fixed_rules import EXACT_PATIENCE, STALL_PATIENCE, stuck
from antiloop._detection.text.locate import LONGEST_PERIOD, describe, exact_cycle, exact_period, whitespace_flood
from antiloop._detection.text.model import Moment
from antiloop._detection.text.prompt import Prompt
from antiloop._detection.text.signals import Signals

Judge = Callable[[Sequence[float], Moment], str | None]
"""Takes the signals, and says why they show a loop, if they do."""

QUIET_BLOCK = 256
RULE_INTERVAL = 1_024
SHORTEST_CUT = 300

_KEPT = 3 * LONGEST_PERIOD + 2 * RULE_INTERVAL
_LONG_OUTPUT = 20_000
"""From here on the gate stays open, since a slow drift into old material shows only in unbroken measures."""
_GRACE = 300
"""Where expected repetition gives way to other text, neither is recognised, so no cut is made this soon after it."""
_GATE_SAMPLE = 11
_GATE_REACH = 6_000
_NOT_WORDING = b"0123456789 \\" + bytes(range(0xC0, 0x100))
_LONGEST_TOKEN = 40
_EQUAL_TOKENS = 24
_RULER = re.compile(r"[ \t]*(?:#+ |//|/\*|<!--|-- |[|+;%]).{0,120}(?:[-=*#_~─/]{8}| {8})")
_INDENT = re.compile(r"(?:\r?\n){0,3} {0,80}")


class Monitor:
    """The state of one stream."""

    __slots__ = (
        "_explained_from",
        "_explained_until",
        "_judge",
        "_measured",
        "_measuring",
        "_overrun_due",
        "_prompt",
        "_rules_due",
        "_signals",
        "_text",
        "_wording",
        "block_size",
        "position",
    )

    def __init__(self, judge: Judge, prompt: PromptSource = None) -> None:
        self.block_size = QUIET_BLOCK
        self.position = 0
        self._judge = judge
        self._prompt = Prompt(prompt)
        self._text = ""
        self._wording = b""
        self._signals: Signals | None = None
        self._measuring = False
        self._measured = self._explained_from = self._explained_until = 0
        self._rules_due = RULE_INTERVAL
        self._overrun_due = STALL_PATIENCE

    def read(self, block: str) -> Loop | None:
        """Take the next `block_size` characters."""
        self._text = text = self._text + block
        self.position = position = self.position + self.block_size
        if self._gate_opens(block) or position > _LONG_OUTPUT:
            signals = self._measure()
            self._measuring = signals.repetitive
            self.block_size = _piece_size(position) if self._measuring or position > _LONG_OUTPUT else QUIET_BLOCK
            due = self._measuring and position > max(SHORTEST_CUT, self._explained_until)
            if due and (loop := self._unexplained(self._judged(signals, "running"))):
                return loop
        if position < self._rules_due:
            return None
        self._rules_due += RULE_INTERVAL
        self._text, self._wording = text[-_KEPT:], self._wording[-_GATE_REACH:]
        return self._unexplained(stuck(self._text, position, self._stale)) or self._overrun()

    def finish(self, rest: str, capped: bool) -> Loop | None:
        """Judge the stream as if it ended with `rest`. This changes nothing, so more text may still come."""
        if self.position + len(rest) <= SHORTEST_CUT:
            return None
        ended = self._with(rest)
        return ended._unexplained(ended._endings(capped))

    def repeating(self, rest: str) -> bool:
        """Whether the stream, with `rest`, ends in mid-repetition."""
        ended = self._with(rest)
        if _ends_in_copies(unescape(ended._text[-4_000:])):
            return True
        return ended.position > SHORTEST_CUT and any(ended._endings(capped=True))

    def _gate_opens(self, block: str) -> bool:
        """Whether four short samples of the block came before. Numbers are left out, since they may count up."""
        new = block.encode("utf-8", "replace").translate(None, _NOT_WORDING)
        self._wording = wording = self._wording + new
        if self._measuring or len(new) < 4 * _GATE_SAMPLE:
            return True
        # Ordinary text nearly always fails the first sample, which is why that one stands apart.
        return wording.find(wording[-_GATE_SAMPLE:], 0, -1) >= 0 and all(
            wording.find(wording[end - _GATE_SAMPLE : end], 0, end - 1) >= 0 for end in (-80, -55, -28)
        )

    def _with(self, rest: str) -> "Monitor":
        ended = Monitor.__new__(Monitor)
        for name in self.__slots__:
            setattr(ended, name, getattr(self, name))
        ended._text += rest
        ended.position += len(rest)
        ended._signals = self._signals and self._signals.copy()
        return ended

    def _endings(self, capped: bool) -> Iterator[Loop]:
        text, end = self._text, self.position
        yield from stuck(text, end, self._stale)
        if capped:
            if flood := whitespace_flood(text, end, 200, "only whitespace up to the token limit"):
                yield flood
            # Ruled lines and rows of numbers are often cut off while healthy, so they must run for longer than words.
            least = 400 if is_wordless(condense(text[-100:])) else 100
            if cycle := exact_cycle(text, end, least, 4, "an exact cycle up to the token limit"):
                yield cycle
        if capped or (self._measuring and not self._explained_until):
            yield from self._judged(self._measure(), "capped" if capped else "finished")

    @property
    def _stale(self) -> bool:
        return self._measuring and self._signals is not None and self._signals.stale

    def _judged(self, signals: Signals, moment: Moment) -> Iterator[Loop]:
        if (moment == "capped" or not signals.excused) and (reason := self._judge(signals.values(), moment)):
            yield describe(self._text, self.position, reason)

    def _unexplained(self, loops: Iterable[Loop]) -> Loop | None:
        """The first of `loops` that the prompt does not account for."""
        for loop in loops:
            # A stretch that reaches back to the oldest text held is the one that was explained before.
            continued = self._explained_until and loop.onset < self.position - _KEPT // 2 < self._explained_until
            start = min(loop.onset, self._explained_from) if continued else loop.onset
            length = self.position - start
            if expected(loop, self._text, length, self._prompt):
                # Searching a long prompt is slow, so the model waits a little before it asks again.
                self._explained_from, self._explained_until = start, self.position + min(length // 8, 2_000)
            elif not self._explained_until or self.position > self._explained_until + _GRACE:
                return loop
        return None

    def _overrun(self) -> Loop | None:
        """A list that is the whole output and looks healthy, but is many times as long as the prompt asks."""
        position = self.position
        # The count is followed from the start of the output, so all of that must still be held.
        if position < self._overrun_due or position > len(self._text):
            return None
        self._overrun_due = position + 3 * RULE_INTERVAL
        reason = self._prompt.overrun(self._text, self._stale)
        return describe(self._text, position, reason) if reason else None

    def _measure(self) -> Signals:
        """Bring the signals up to date. Of text that the gate passed over, only the last few pieces are measured."""
        signals = self._signals = self._signals or Signals()
        position, size = self.position, _piece_size(self.position)
        if position - self._measured > 4 * size:
            signals.skip(self._take(position - 3 * size))
        for end in reversed(range(position, self._measured + size // 4, -size)):
            signals.measure(self._take(end))
        return signals

    def _take(self, end: int) -> str:
        """The text not yet measured, up to about the position `end`."""
        first = self.position - len(self._text)
        start = max(self._measured, first)
        piece = self._text[start - first : end - first]
        length = finished_length(piece)
        self._measured = start + length
        return piece[:length]


def expected(loop: Loop, text: str, length: int, prompt: Prompt) -> bool:
    """Whether there is a reason for `loop`, which fills the last `length` characters of a stream ending in `text`."""
    # Placeholder text is meant to say nothing.
    filler = length < EXACT_PATIENCE and "lorem ipsum" in text[-length:].lower()
    return filler or prompt.explains(loop, text, length)


def _piece_size(position: int) -> int:
    """How much is measured at once. A long output is given more patience, so it needs fewer looks."""
    return 128 if position < 6_000 else 256 if position < _LONG_OUTPUT else 512


def _ends_in_copies(plain: str) -> bool:
    """Whether `plain` ends in two dozen equal tokens, however spaced, or in four copies of something longer."""
    blank = plain[len(plain.rstrip()) :]
    if len(blank) >= _EQUAL_TOKENS and not ("\n" in blank and _INDENT.fullmatch(blank)):
        return not _RULER.fullmatch(plain.rpartition("\n")[2])
    # Comments and tables draw lines with one character.
    if _RULER.fullmatch(plain.rpartition("\n")[2]):
        return False
    dense = "".join(plain.split())
    for period in range(1, min(_LONGEST_TOKEN, len(dense) // _EQUAL_TOKENS) + 1):
        if shared_ending(dense, len(dense) - period, len(dense)) >= (_EQUAL_TOKENS - 1) * period:
            return True
    return exact_period(condense(plain[: finished_length(plain)]).decode("latin-1"), 80, 4) > 0

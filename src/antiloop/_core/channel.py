"""The text of one channel of a response, and what can be told from how it ends."""

import io
import re
from collections.abc import Callable
from functools import cache

from antiloop._detection.detector import Detector
from antiloop._detection.loop import Loop
from antiloop._detection.policy import ChannelName

TEXT_LIMIT = 1_000_000
"""Characters of a channel that are kept."""
SILENT_CUT_COPIES = 28
"""Older Ollama ends the stream without a word once a token has come about 31 times."""
_TAIL = 2000


class Channel:
    """The text, the reasoning or one tool call's arguments.

    A detector looks only once in many tokens, so text collects here until one is due. That changes no verdict.
    """

    __slots__ = ("_taken", "call_id", "detectors", "due", "length", "name", "quiet_until", "skipped", "tool", "unread")

    def __init__(self, name: ChannelName, tool: str | None = None, call_id: object = None) -> None:
        self.name, self.tool, self.call_id = name, tool, call_id
        self.length = 0
        self.due = 0
        """The length at which the detectors must be given the text."""
        self.detectors: list[tuple[Detector, bool]] = []
        """Each with whether it cuts."""
        self.skipped = (0, 0)
        """Where the text that the detectors have not been given starts, and its length."""
        self.quiet_until: Callable[[], int] | None = None
        """While the detectors rest, the length at which they start again."""
        self._taken = io.StringIO()
        self.unread = ""
        """The end of the text, which the detectors have yet to be given."""

    def take_unread(self) -> str:
        unread, self.unread = self.unread, ""
        self._taken.write(unread[: TEXT_LIMIT - self._taken.tell()])
        return unread

    def schedule(self) -> None:
        waits = [0] if self.quiet_until else [detector._until_due for detector, _ in self.detectors]
        self.due = self.length + min(waits, default=_TAIL)

    @property
    def text(self) -> str:
        return (self._taken.getvalue() + self.unread)[:TEXT_LIMIT]

    @property
    def is_repeating(self) -> bool:
        detector = Detector()
        return bool(self.length > TEXT_LIMIT or detector.feed(self.text[-_TAIL:]) or detector.repeating)

    def trailing_repetition(self, copies: int) -> Loop | None:
        """The run of equal pieces that the text ends in, ignoring whitespace as the servers do."""
        tail = self.text[-2 * _TAIL :]
        blank = len(tail) - len(tail.rstrip())
        if blank >= SILENT_CUT_COPIES:
            start, period, repeats = len(tail) - blank, 0, blank
        else:
            places = [index for index in reversed(range(len(tail))) if not tail[index].isspace()]
            if not (run := _copies_at_start(copies).match("".join(tail[index] for index in places))):
                return None
            start, repeats = places[run.end() - 1], run.end() // len(run[1])
            period = places[run.end() - len(run[1]) - 1] - start
        onset, sample = self.length - len(tail) + start, tail[start : start + period]
        return Loop(
            kind="server_cut", onset=onset, detected_at=self.length, period=period, repeats=repeats, sample=sample
        )


@cache
def _copies_at_start(copies: int) -> re.Pattern[str]:
    return re.compile(rf"(.{{1,400}}?)\1{{{copies - 1},}}", re.DOTALL)

"""One channel of one response."""

from antiloop._detection.detector import Detector
from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel, Policy

PARTIAL_LIMIT = 1_000_000
"""Characters of a channel that are kept for `RepetitionError.partial`."""
_JOIN_EVERY = 4096


class Lane:
    """A detector, and the text that it has seen."""

    __slots__ = ("_feed", "_joined", "_kept", "_pieces", "_room", "call_id", "channel", "tool")

    def __init__(self, policy: Policy, channel: Channel, tool: str | None = None, call_id: object = None) -> None:
        self.channel = channel
        self.tool = tool
        self.call_id = call_id
        self._joined: list[str] = []
        self._pieces: list[str] = []
        self._kept = 0
        self._room = _JOIN_EVERY
        watched = channel in policy.channels and tool not in policy.exempt_tools
        self._feed = Detector(policy).feed if watched else None

    def add(self, text: str) -> Loop | None:
        """Take a chunk that is not empty. A lane gives its loop once, and ignores what follows."""
        feed = self._feed
        if feed is None:
            return None
        loop = feed(text)
        self._pieces.append(text)
        self._room -= len(text)
        if self._room < 0:
            self._join()
        if loop is not None:
            self._feed = None
        return loop

    @property
    def text(self) -> str:
        self._join()
        return "".join(self._joined)

    def _join(self) -> None:
        """Token-sized strings take some fifteen times the memory of their text."""
        if text := "".join(self._pieces)[: PARTIAL_LIMIT - self._kept]:
            self._joined.append(text)
            self._kept += len(text)
        self._pieces.clear()
        self._room = _JOIN_EVERY

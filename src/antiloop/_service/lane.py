"""One channel of one response."""

from antiloop._detection.detector import Detector
from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel, Policy

PARTIAL_LIMIT = 1_000_000
"""Characters of a channel that are kept for `RepetitionError.partial`."""
_IDLE_BATCH = 4096


class Lane:
    """A detector, and the text that it has seen.

    Writers append to `pieces`, take their length off `room`, and call `flush` once that is used up. The detector would
    not look at the text any sooner, and a call for each token would cost more than the detection does.
    """

    __slots__ = ("_detector", "_kept", "_size", "call_id", "channel", "pieces", "room", "tool")

    def __init__(self, policy: Policy, channel: Channel, tool: str | None = None, call_id: object = None) -> None:
        self.channel = channel
        self.tool = tool
        self.call_id = call_id
        self.pieces: list[str] = []
        self._kept: list[str] = []
        self._size = 0
        watched = channel in policy.channels and tool not in policy.exempt_tools
        self._detector = Detector(policy) if watched else None
        self.room = self._detector._room if self._detector else 0

    def flush(self) -> Loop | None:
        """A lane gives its loop once, and ignores what follows."""
        text = "".join(self.pieces)
        self.pieces.clear()
        detector = self._detector
        if detector is None:
            self.room = _IDLE_BATCH
            return None
        if self._size < PARTIAL_LIMIT:
            self._kept.append(text[: PARTIAL_LIMIT - self._size])
            self._size += len(text)
        if (loop := detector.feed(text)) is not None:
            self._detector = None
        self.room = detector._room
        return loop

    @property
    def text(self) -> str:
        """What had arrived by the last flush."""
        return "".join(self._kept)

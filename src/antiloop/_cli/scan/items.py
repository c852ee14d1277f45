"""What passes between the stages of a scan."""

from collections.abc import Iterable
from dataclasses import dataclass

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Channel


@dataclass(frozen=True, slots=True)
class Record:
    """A JSON value, and the line on which it starts."""

    line: int
    value: object


@dataclass(frozen=True, slots=True)
class Output:
    """What one detector would have watched."""

    blocks: Iterable[str]
    line: int | None = None
    """None for plain text, which spans its file."""
    path: str = ""
    """Where it is within its record."""
    channel: Channel = "text"
    tool: str | None = None


@dataclass(frozen=True, slots=True)
class Cut:
    loop: Loop
    line: int
    lead_in: str
    """The text just before the repeating part."""


@dataclass(frozen=True, slots=True)
class Scanned:
    output: Output
    chars: int
    cut: Cut | None

    @property
    def saved(self) -> int:
        return self.chars - self.cut.loop.detected_at if self.cut else 0


@dataclass(frozen=True, slots=True)
class Problem:
    """Input that could not be scanned."""

    message: str
    line: int | None = None


@dataclass(slots=True)
class Totals:
    files: int = 0
    outputs: int = 0
    chars: int = 0
    loops: int = 0
    saved_chars: int = 0
    problems: int = 0

"""Exact repetition at the end of the latest text. `end` is always the length of the stream so far."""

import re

from antiloop._detection.loop import Loop

FLOOD_LENGTH = 1_000
LONGEST_PERIOD = 8_000
EXACT_PATIENCE = 3_000

_PROBE = 48
_ENDING = re.compile(r".{0,8}?(?:\n|\\n){1,4}|[.!?。]? ?")
_BACKWARD_WHITESPACE = re.compile(r"\\?(?:\s|[nrt]\\)*+")


def whitespace_flood(text: str, end: int, patience: int = FLOOD_LENGTH) -> Loop | None:
    """Nothing but whitespace, plain or JSON-escaped, for `patience` characters."""
    tail = text[-8:]
    if not (tail.isspace() or "\\" in tail):
        return None
    run = _BACKWARD_WHITESPACE.match(text[: -3 * FLOOD_LENGTH : -1])
    if not run or run.end() < patience:
        return None
    length = run.end()
    return Loop(
        kind="whitespace_flood", onset=end - length, detected_at=end, period=0, repeats=length, sample=text[-length:]
    )


def exact_cycle(text: str, end: int, patience: int = EXACT_PATIENCE, copies: int = 3) -> Loop | None:
    """At least `copies` copies of one unit, with at least `patience` characters after the first."""
    period = _period(text, patience, copies)
    if not period:
        return None
    length = period + shared_ending(text, len(text) - period, len(text))
    length -= to_boundary(text, len(text) - length, period)
    return Loop(
        kind="exact_repeat",
        onset=end - length,
        detected_at=end,
        period=period,
        repeats=length // period,
        sample=text[-length:][:period],
    )


def _period(text: str, patience: int, copies: int) -> int:
    """The shortest period that the end of `text` has kept for long enough, or 0."""
    if len(text) <= patience or text.rfind(text[-_PROBE:], -LONGEST_PERIOD - _PROBE, -1) < 0:
        return 0
    # `find` takes linear time on long needles, and `rfind` does not.
    backward = text[::-1]
    period, needed = 0, patience
    while (period := backward.find(backward[:needed], period + 1, LONGEST_PERIOD + needed)) > 0:
        needed = max(patience, (copies - 1) * period)
        if backward.startswith(backward[:needed], period):
            return period
    return 0


def shared_ending(text: str, earlier: int, later: int) -> int:
    """How many characters before the position `earlier` equal those before `later`."""
    low, high = 0, earlier
    while low < high:
        middle = (low + high + 1) // 2
        if text.endswith(text[earlier - middle : earlier], 0, later):
            low = middle
        else:
            high = middle - 1
    return low


def to_boundary(text: str, start: int, period: int) -> int:
    """How far to move `start` past the end of the line or sentence before it, which a unit often shares by chance."""
    if not start or text.endswith(("\n", "\\n"), 0, start):
        return 0
    ending = _ENDING.match(text, start, start + period // 2)
    return ending.end() - start if ending else 0

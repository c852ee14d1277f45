"""Finds where a loop began, once the text is known to be one."""

from antiloop._detection.loop import Loop
from antiloop._detection.text.condense import unescape
from antiloop._detection.text.cycles import exact_cycle, shared_ending, to_boundary, whitespace_flood
from antiloop._detection.text.stalls import one_template

_SEARCHED = 12_000
_PROBE = 16
_MOST_PROBES = 100


def describe(text: str, end: int) -> Loop:
    """The loop that `text` ends in. `end` is the length of the stream."""
    if flood := whitespace_flood(text, end, patience=200):
        return flood
    latest = text[-_SEARCHED:]
    first, second = _first_two_copies(latest)
    repeated = len(latest) - second
    if exact := exact_cycle(text, end, patience=max(100, repeated * 2 // 3), copies=2):
        return exact
    return Loop(
        kind="counter" if _counts(unescape(latest[second:])) else "near_repeat",
        onset=end - len(latest) + first,
        detected_at=end,
        period=second - first,
        repeats=max(2, 1 + round(repeated / (second - first))),
        sample=latest[first:second],
    )


def _counts(plain: str) -> bool:
    return any(digit in plain for digit in "0123456789") and one_template(plain[:-12])


def _first_two_copies(text: str) -> tuple[int, int]:
    """Where the first copy starts, and where the stretch starts that mostly came before."""
    # In escaped CJK a character takes six, and only the digits that start a line are not content.
    escaped = text.count("\\u", -600) > 60
    probe, lead = (3 * _PROBE, "\\n") if escaped else (_PROBE, "")
    for digit in "123456789":
        text = text.replace(lead + digit, lead + "0")
    # Once in long strides, and then closely from there.
    later = _earliest_echo(text, len(text), probe, stride=max(probe, len(text) // 30), misses=1)
    later = _earliest_echo(text, later, probe, stride=probe // 2, misses=8)
    earlier = text.find(text[later - probe : later], 0, later - 1) + probe
    if earlier < probe:
        return len(text) - probe, len(text)
    shared = shared_ending(text, earlier, later)
    shift = to_boundary(text, later - shared, later - earlier) - shared
    return earlier + shift, later + shift


def _earliest_echo(text: str, start: int, probe: int, stride: int, misses: int) -> int:
    """Walks back from `start` to the point after which probes that came before most outnumber new ones."""
    balance, best, earliest = 0, 0, start
    for end in range(start, probe, -stride)[:_MOST_PROBES]:
        balance += 1 if text.find(text[end - probe : end], 0, end - 1) >= 0 else -1
        if balance > best:
            best, earliest = balance, end
        elif balance < best - misses:
            break
    return earliest

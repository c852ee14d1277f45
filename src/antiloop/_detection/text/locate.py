"""Finds where a loop began, once the text is known to be one."""

from antiloop._detection.loop import Loop
from antiloop._detection.text.condense import unescape
from antiloop._detection.text.cycles import exact_cycle, shared_ending, to_boundary
from antiloop._detection.text.stalls import one_template

_SEARCHED = 12_000
_PROBE = 20
_MOST_PROBES = 64
_MISSES_TO_STOP = 6


def describe(text: str, end: int, rough_length: int) -> Loop:
    """The loop that fills about the last `rough_length` characters of `text`. `end` is the length of the stream."""
    latest = text[-_SEARCHED:]
    first, second = _first_two_copies(latest, rough_length)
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


def _first_two_copies(text: str, rough_length: int) -> tuple[int, int]:
    """Where the first copy starts, and where the stretch starts that mostly came before."""
    # In escaped CJK the digits are the content, and a character takes six.
    escaped = text.count("\\u", -600) > 30
    probe = 3 * _PROBE if escaped else _PROBE
    masked = text
    for digit in "" if escaped else "123456789":
        masked = masked.replace(digit, "0")
    stride = max(probe // 2, 3 * rough_length // 2 // _MOST_PROBES)
    balance = best = 0
    earlier, later = len(text) // 2, len(text)
    for end in range(len(text), probe, -stride)[:_MOST_PROBES]:
        found = masked.find(masked[end - probe : end], 0, end - 1)
        balance += 1 if found >= 0 else -1
        if balance > best:
            best, earlier, later = balance, found + probe, end
        elif balance < best - _MISSES_TO_STOP:
            break
    # A probe's first occurrence may be many copies back, so step to earlier copies until the probe is in the second.
    for _ in range(4):
        shared = shared_ending(masked, earlier, later)
        earlier, later = earlier - shared, later - shared
        found = masked.find(masked[earlier : earlier + probe], earlier + 1, later + probe)
        later = found if found > 0 else later
        found = masked.find(masked[max(0, later - probe) : later], 0, later - 1)
        if found < 0:
            break
        earlier = found + min(probe, later)
    else:
        earlier = max(0, min(earlier, later - 1) - probe)
    shift = to_boundary(text, later, later - earlier)
    return earlier + shift, later + shift

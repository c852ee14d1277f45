"""The default detector for one stream of text."""

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy

_STRIDE = 128
_KEPT = 32_768


class Detector:
    """Watches one stream of text. `feed` returns None, or the same `Loop` from the cut on."""

    def __init__(self, policy: Policy | None = None) -> None:
        self._cap = policy.max_chars if policy else None
        self._watchers = [rule.start() for rule in policy.rules] if policy else []
        self._pending = self._kept = ""
        self._seen = 0
        self._loop: Loop | None = None

    def feed(self, text: str) -> Loop | None:
        """Take the next chunk."""
        if self._loop:
            return self._loop
        pending, start = self._pending + text, 0
        while len(pending) - start >= _STRIDE and not self._loop:
            self._kept = self._kept[-_KEPT:] + pending[start : start + _STRIDE]
            start += _STRIDE
            self._seen += _STRIDE
            self._loop = self._cycle()
        self._pending = pending[start:]
        cap = self._cap
        if cap and self._seen + len(self._pending) > cap and not (self._loop and self._loop.detected_at <= cap):
            self._loop = Loop(kind="output_cap", onset=cap, detected_at=cap + 1, period=0, repeats=0, sample="")
        for watcher in self._watchers:
            self._loop = self._loop or watcher.feed(text)
        return self._loop

    def _cycle(self) -> Loop | None:
        kept = self._kept
        period = len(kept) - 64 - kept.rfind(kept[-64:], 0, -1)
        start = len(kept) - max(500, 4 * period)
        if start < 0 or kept[start:-period] != kept[start + period :]:
            return None
        while start and kept[start - 1] == kept[start - 1 + period]:
            start -= 1
        unit = kept[start : start + period]
        return Loop(
            kind="whitespace_flood" if unit.isspace() else "exact_repeat",
            onset=self._seen - len(kept) + start,
            detected_at=self._seen,
            period=0 if unit.isspace() else period,
            repeats=(len(kept) - start) // period,
            sample=unit,
        )

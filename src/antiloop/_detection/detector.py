"""The detector for one stream of text.

`feed` is called for every token, so it only collects text until a block is full. The `Monitor`, which does the reading,
is made when the first block is, and is dropped at the cut.
"""

from collections.abc import Sequence
from functools import partial

from antiloop._detection.loop import Loop
from antiloop._detection.policy import Policy, checked_policy
from antiloop._detection.prompt_text import PromptSource, checked_prompt
from antiloop._detection.rule import ExtraRules
from antiloop._detection.text.model import Moment, shipped_model
from antiloop._detection.text.monitor import QUIET_BLOCK, Monitor

_NO_CAP = 2**62


class Detector:
    """Watches one stream of text. Not for use by two threads at once.

    `prompt` is the text that the model was given, without its own earlier turns. Repetition that the prompt holds or
    asks for is let through, up to that amount. It may be a function, which is called at most once, when a cut is near.
    """

    __slots__ = ("__weakref__", "_cap", "_due", "_loop", "_monitor", "_pending", "_prompt", "_rules", "_sensitivity")

    def __init__(self, policy: Policy | None = None, *, prompt: PromptSource = None) -> None:
        policy = checked_policy(policy)
        self._prompt = checked_prompt(prompt)
        self._sensitivity = policy.sensitivity
        self._cap = policy.max_chars or _NO_CAP
        self._rules = ExtraRules(policy.rules) if policy.rules else None
        self._monitor: Monitor | None = None
        self._loop: Loop | None = None
        self._pending = ""
        # `feed` has nothing to do until this much text is pending. With 0 it looks at every chunk.
        self._due = 0 if self._rules or self._cap < QUIET_BLOCK else QUIET_BLOCK

    def feed(self, text: str) -> Loop | None:
        """Take the next chunk. Returns None, or the same `Loop` from the cut on."""
        try:
            self._pending = pending = self._pending + text
        except TypeError:
            raise TypeError(f"feed() takes a str, not {type(text).__name__}") from None
        if len(pending) < self._due:
            return None
        return self._read(text)

    def finish(self, capped: bool = False) -> Loop | None:
        """Judge the end of the text. Returns None or the `Loop`, and may be called again.

        `capped` says that the text hit the token limit. Ending there in mid-repetition is a loop on far less evidence.
        """
        if self._loop is None and (loop := self._started().finish(self._pending, capped)):
            self._cut(loop)
        return self._loop

    @property
    def repeating(self) -> bool:
        """Whether the text so far ends in mid-repetition, on light evidence and whatever the prompt says."""
        if self._loop:
            return self._loop.kind != "output_cap"
        return self._started().repeating(self._pending)

    @property
    def _until_due(self) -> int:
        """Characters that can arrive before `feed` looks again, so a caller may hold back fewer than this."""
        return self._due - len(self._pending)

    def _started(self) -> Monitor:
        if self._monitor is None:
            self._monitor, self._prompt = Monitor(partial(_verdict, self._sensitivity), self._prompt), None
        return self._monitor

    def _read(self, chunk: str) -> Loop | None:
        """Pass every whole block of pending text to the monitor, then apply the cap and the further rules."""
        if self._loop:
            self._pending = ""
            return self._loop
        monitor = self._monitor or self._started()
        pending, start, loop = self._pending, 0, None
        allowed = self._cap - monitor.position
        while loop is None and (end := start + monitor.block_size) <= len(pending) and end <= allowed:
            loop = monitor.read(pending[start:end])
            start = end
        if loop is None and len(pending) > allowed:
            cap, reason = self._cap, f"more than max_chars, {self._cap:,} characters"
            loop = Loop(
                kind="output_cap", onset=cap, detected_at=cap + 1, period=0, repeats=0, sample="", reason=reason
            )
        if self._rules is None:
            self._due = monitor.block_size if end <= allowed else allowed - start + 1
        elif (extra := self._rules.feed(chunk)) and (loop is None or extra.detected_at < loop.detected_at):
            loop = extra
        if loop is None:
            self._pending = pending[start:]
        else:
            self._cut(loop)
        return loop

    def _cut(self, loop: Loop) -> None:
        self._loop, self._pending, self._due, self._monitor, self._rules = loop, "", 0, None, None


def _verdict(sensitivity: str, signals: Sequence[float], moment: Moment) -> str | None:
    """The model file is read here, so a process that sees only healthy text never reads it."""
    return shipped_model(sensitivity).verdict(signals, moment)

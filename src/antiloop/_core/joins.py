"""Finding where a new attempt's text attaches to the text that was kept, so that nothing is spliced blindly."""

import re

from antiloop._core.sampling import MIN_OVERLAP

_PREAMBLE = 200
"""How much a model that was asked to go on may say before it gets to the last words."""
_THINKING, _THOUGHT = "<think>", "</think>"
_LONGEST_THOUGHT = 16_000
_NEW_START = 40
"""A reply that begins with this much of the kept text, and then departs from it, is a new answer."""


def _shared_start(first: str, second: str) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _alike(kept: str, expected: str) -> int:
    """For how long the two agree. An answer that has repeated from its first character goes on as it began."""
    length = _shared_start(kept, expected)
    return len(kept) if length == len(expected) >= _NEW_START else length


class Join:
    """Takes the start of a new attempt's text, and gives the part that follows the kept text."""

    def __init__(self, kept: str, expected: str = "") -> None:
        """`expected` is how a reply would begin that went on as the cut attempt did."""
        self.failed = False
        self._kept = kept.strip()
        self._alike = _alike(self._kept, expected)
        """So much of the kept text at the start of a reply does not show that the model has started again."""
        self._trailing_space = kept[len(kept.rstrip()) :]
        self._reply = ""

    def feed(self, text: str, *, is_last: bool = False) -> str | None:
        """None until it is known where the reply attaches."""
        self._reply += text
        rest = self._find(self._reply, is_last)
        # The whitespace after the kept text has been shown already, and the model writes it again.
        if rest is None or (not is_last and rest != self._trailing_space and self._trailing_space.startswith(rest)):
            return None
        return rest[_shared_start(rest, self._trailing_space) :]

    def at_tool_call(self) -> str | None:
        return self.feed("", is_last=True)

    def _repeats_all(self, reply: str) -> bool:
        return self._alike < len(self._kept) and reply.startswith(self._kept)

    def _find(self, reply: str, is_last: bool) -> str | None:
        """After a prefix. Some servers repeat it first."""
        if self._repeats_all(reply):
            return reply[len(self._kept) :]
        if self._kept.startswith(reply) and not is_last:
            return None
        telling = self._alike + _NEW_START
        self.failed = len(reply) >= telling and self._kept.startswith(reply[:telling])
        return None if self.failed else reply


class AskedJoin(Join):
    """After an instruction, the reply must quote the last words and add to them, or repeat all of the kept text."""

    def __init__(self, kept: str, last_words: str | None, expected: str = "") -> None:
        super().__init__(kept, expected)
        words = list(map(re.escape, (last_words or "").split()))
        quotes = [r"\s*".join(words[first:]) for first in range(len(words))]
        shorter = (quote for first, quote in enumerate(quotes) if len("".join(words[first:])) >= MIN_OVERLAP)
        # All the words may follow a preamble. Fewer of them prove less, and must open the reply.
        self._quote = re.compile(rf'(")?{quotes[0]}(?(1)"?)', re.IGNORECASE) if quotes else None
        self._opening = re.compile("|".join(shorter) or "(?!)", re.IGNORECASE)
        self._quote_length = len("".join((last_words or "").split()))
        self._window = _PREAMBLE + len(last_words or "")

    def _find(self, reply: str, is_last: bool) -> str | None:
        reply = reply.lstrip()
        if not self._repeats_all(reply):
            if self._kept.startswith(reply) and not is_last:
                return None
            if self._quote and self._opens_with_reasoning(reply):
                thought, is_over, answer = reply.partition(_THOUGHT)
                if not is_over and not is_last and len(thought) < _LONGEST_THOUGHT:
                    return None
                if not is_over and reply.startswith(_THINKING):
                    self.failed = True
                    return None
                reply = answer.lstrip() if is_over else reply
        return self._find_in_answer(reply, is_last)

    def _opens_with_reasoning(self, reply: str) -> bool:
        """Some servers leave reasoning in the text, and there a model quotes its instruction."""
        return reply.startswith(_THINKING) or (_THOUGHT in self._kept and not self._opening.match(reply))

    def _find_in_answer(self, reply: str, is_last: bool) -> str | None:
        if self._repeats_all(reply):
            end = len(self._kept)
        elif not is_last and len("".join(reply.split())) <= self._quote_length:
            return None  # Words that repeat begin with their own ending, which is not yet known to be a shorter quote.
        else:
            found = self._quote and (self._opening.match(reply) or self._quote.search(reply, 0, self._window))
            end = found.end() if found else 0
        if end and reply[end:].strip():
            return reply[end:]
        self.failed = is_last or (not end and (len(reply) >= self._window or self._quote is None))
        return None

    def at_tool_call(self) -> str:
        """A tool call follows on from any text."""
        rest, self.failed = super().at_tool_call(), False
        return rest or ""


class RestartedJoin(Join):
    """The text that was shown is complete, and only its tool call looped. The new call's preamble is left out."""

    def _find(self, reply: str, is_last: bool) -> str | None:
        if not is_last and len(reply) < len(self._kept) + 10 * _PREAMBLE:
            return None
        reply = reply.lstrip()
        return reply[len(self._kept) :] if reply.startswith(self._kept) else reply and f"\n\n{reply}"

    def at_tool_call(self) -> str:
        return ""

"""Find how much repetition a prompt asks for.

A prompt is full of numbers that ask for nothing, so a number counts only when its sentence has a word in common with
the call, or when it stands at the end of the prompt, where the request usually is.
"""

import re
from dataclasses import dataclass

from antiloop._detection.prompt_text import NUMBER_IN_WORDS, PromptSource, checked_prompt, ends_of, value_of
from antiloop._detection.steps.wording import words_of

_EDGE = 20_000
_REQUEST = 1000
_SENTENCE_REACH = 120
_STEM = 4
_MOST_THINGS = 1000
_MOST_UNRELATED_THINGS = 30

_NUMBER = re.compile(
    rf"""(?<![a-z\d$€£#.,:/_-])
      (?P<before>[x×]\ ?)?
      (?P<number>\d{{1,3}}(?:,\d{{3}}){{1,2}}|\d{{1,9}}|{NUMBER_IN_WORDS})
      (?![.,:/]?\d)""",
    re.VERBOSE,
)
_TIMES = re.compile(
    r"[ -]?(?:[a-z]+ ){0,2}?(?:times|runs|rounds|repetitions|iterations|attempts|tries|retries|trials|calls)\b"
    r"| ?(?:[x×]|mal|fois|veces|vezes|volte|keer|razy|раза?)\b| ?[次回遍번]"
)
_THINGS = re.compile(
    r" (?!(?:is|was|has|and|or|to|for|in|on|at|by|with|from|that|which|[kmg]?b|ms|percent"
    r"|(?:second|minute|hour|day|week|month|year|dollar|euro|word|character|token)s?)\b)[^\W\d]| ?[个個件封张枚개]"
)
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_PERIOD = r"(?:(\d{1,6}|[a-z]+) ?)??(s(?:ec(?:ond)?)?|min(?:ute)?|h(?:our)?)s?\b"
_EVERY = re.compile(rf"\b(?:every|once a|once per) {_PERIOD}")
_FOR = re.compile(rf"\bfor (?:up to |the next |at most )?{_PERIOD}")
_SENTENCE_END = re.compile(r"[.!?]\s|[\n。]")
_COMMON = frozenset(["the", "and", "for", "with", "this", "that", "from", "you", "are", "get"])


@dataclass(frozen=True, slots=True)
class Amount:
    rounds: int = 0
    """From "20 times": how often the call, or the whole cycle of calls, may come."""
    things: int = 0
    """From "20 invoices": how many calls one tool may get."""


@dataclass(frozen=True, slots=True)
class _Mention:
    amount: Amount
    stems: frozenset[str]
    in_request: bool


class AskedAmounts:
    """The amounts in one prompt, which is read once, at the first question."""

    def __init__(self, prompt: PromptSource) -> None:
        self._prompt = checked_prompt(prompt)
        self._mentions: list[_Mention] = []
        self._last: tuple[str, Amount] | None = None

    def for_calls(self, text: str) -> Amount:
        """The largest amounts that may be meant for the calls whose tools and arguments are in `text`."""
        if self._prompt is not None:
            unread, self._prompt = self._prompt, None
            prompt: object = unread if isinstance(unread, str) else unread()
            if not isinstance(prompt, str):
                raise TypeError(f"the prompt function must return a str, got {type(prompt).__name__}")
            self._mentions = _mentions(prompt)
        if self._last is None or self._last[0] != text:
            stems, rounds, things = _topic_stems(text), 0, 0
            for mention in self._mentions:
                related = not stems.isdisjoint(mention.stems)
                if related or mention.in_request:
                    rounds = max(rounds, mention.amount.rounds)
                    if mention.amount.things <= (_MOST_THINGS if related else _MOST_UNRELATED_THINGS):
                        things = max(things, mention.amount.things)
            self._last = text, Amount(rounds, things)
        return self._last[1]


def _mentions(prompt: str) -> list[_Mention]:
    text = ends_of(prompt, _EDGE)
    found = []
    for match in _NUMBER.finditer(text):
        if match["before"] or _TIMES.match(text, match.end()):
            found.append((match, Amount(rounds=value_of(match["number"]))))
        elif _THINGS.match(text, match.end()):
            found.append((match, Amount(things=value_of(match["number"]))))
    for match in _EVERY.finditer(text):
        if span := _FOR.search(_sentence_of(match)):
            found.append((match, Amount(rounds=_seconds(span) // _seconds(match) + 1)))
    return [
        _Mention(amount, _topic_stems(_sentence_of(match)), len(text) - match.start() <= _REQUEST)
        for match, amount in found
    ]


def _sentence_of(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - _SENTENCE_REACH) : match.start()]
    after = match.string[match.start() : match.end() + _SENTENCE_REACH]
    return _SENTENCE_END.split(before)[-1] + _SENTENCE_END.split(after)[0]


def _seconds(period: re.Match[str]) -> int:
    return max(1, value_of(period[1] or "1")) * _SECONDS[period[2][0]]


def _topic_stems(text: str) -> frozenset[str]:
    words = (word for word in words_of(text) if word.isalpha() and word not in _COMMON)
    return frozenset(word[:_STEM] for word in words if len(word) > 2 or not word.isascii())

"""Words and sentences for the generators."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count
from pydoc_data.topics import topics
from random import Random

Maker = Callable[[Random], Iterable[str]]
"""Yields the pieces of one output, without end where its shape allows."""

_NOUNS = """account archive badge basket branch bridge budget cable camera cart channel client cluster comment contract
coupon customer device draft engine export folder garden group harbour image invoice journal kettle ladder lesson
licence member message meter network order parcel payment permit planet policy profile project quota receipt refund
report review route sensor server session shelf ticket token tunnel upload vendor wallet window"""
_VERBS = "check read open update verify fetch close list delete create rename inspect merge load save send sort count"
_ADJECTIVES = "red blue green small large old new quiet bright hidden shared final local remote empty stale rapid plain"
_NAMES = "Ada Bo Carmen Dmitri Elif Femi Grace Hiro Ines Jonas Kavya Liam Mei Noor Omar Priya Quinn Rosa Sven Tara"
NOUNS, VERBS, ADJECTIVES, NAMES = (words.split() for words in (_NOUNS, _VERBS, _ADJECTIVES, _NAMES))
STATES = [
    ["active", "inactive"],
    ["true", "false"],
    ["passing", "failing", "skipped"],
    ["✅", "❌"],
    ["Yes", "No", "N/A"],
    ["low", "medium", "high", "critical"],
    ["north", "south", "east", "west"],
]
_OPENERS = [
    "I need to",
    "Let me",
    "Wait, I should",
    "Now I will",
    "Actually, let's",
    "Maybe we can",
    "Next, please",
    "Okay, time to",
]


@cache
def _manual() -> list[str]:
    """Real English: the sentences of the running Python's language reference."""
    sentences = re.findall(r"(?<=\. )[A-Z][a-z ][A-Za-z ,-]{25,140}\.", " ".join(" ".join(topics.values()).split()))
    return sorted(set(sentences))


def _script(rng: Random, first: int, letters: int, length: int) -> str:
    return "".join(chr(first + int(letters * rng.random() ** 2)) for _ in range(length))


def english(rng: Random) -> str:
    return rng.choice(_manual())


def chinese(rng: Random) -> str:
    return "，".join(_script(rng, 0x4E00, 900, rng.randint(5, 12)) for _ in range(rng.randint(1, 3))) + "。"


def russian(rng: Random) -> str:
    return " ".join(_script(rng, 0x430, 32, rng.randint(2, 9)) for _ in range(rng.randint(4, 12))).capitalize() + "."


def intention(rng: Random) -> str:
    return f"{rng.choice(_OPENERS)} {rng.choice(VERBS)} the {rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}."


def language(rng: Random) -> Callable[[Random], str]:
    """A source of sentences."""
    return rng.choice([english, english, english, english, chinese, russian])


def distinct_names(rng: Random, joiner: str = "_") -> Iterator[str]:
    """Names that never recur: plain nouns first, then compounds."""
    yield from rng.sample(NOUNS, len(NOUNS))
    for turn in count():
        pairs = [(first, noun) for first in (NOUNS if turn else ADJECTIVES) for noun in NOUNS]
        rng.shuffle(pairs)
        for pair in pairs:
            yield joiner.join(pair) + (str(turn) if turn > 1 else "")


def clock(seconds: int) -> str:
    return f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

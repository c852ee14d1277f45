"""How the text detector and the step detector both read a prompt: its two ends, and its numbers."""

import re
from collections.abc import Callable

PromptSource = str | Callable[[], str] | None

_SMALL = """one two three four five six seven eight nine ten eleven twelve
    thirteen fourteen fifteen sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {
    **{word: value for value, word in enumerate(_SMALL.split(), 1)},
    **{word: 10 * value for value, word in enumerate(_TENS.split(), 2)},
    **{word: value for value, word in enumerate("一二三四五六七八九", 1)},
}
_FACTORS = {"dozen": 12, "hundred": 100, "thousand": 1_000, "十": 10, "百": 100, "千": 1_000}
_ENGLISH = "|".join(sorted(filter(str.isascii, _VALUES | _FACTORS), key=len, reverse=True))
_NUMERALS = re.compile(rf"{_ENGLISH}|[一二三四五六七八九十百千]")

NUMBER_IN_WORDS = rf"(?:{_ENGLISH})(?:(?:[ -]|\ and\ )(?:{_ENGLISH})){{0,4}}\b"
"""The pattern of an English number in lower case."""


def checked_prompt(prompt: PromptSource) -> PromptSource:
    if not (prompt is None or isinstance(prompt, str) or callable(prompt)):
        raise TypeError(f"prompt must be a str, a function that returns one, or None, not {type(prompt).__name__}")
    return prompt


def ends_of(prompt: str, length: int) -> str:
    """In lower case. Instructions stand at the ends of a long prompt, and the middle is material to work on."""
    return (prompt if len(prompt) <= 2 * length else f"{prompt[:length]}\n{prompt[-length:]}").lower()


def value_of(number: str) -> int:
    """Of a whole number in digits, or in English or Chinese words. Other words count as 0."""
    if number[0].isdecimal():
        return int(number.replace(",", ""))
    total = group = 0
    for word in _NUMERALS.findall(number):
        if word in _VALUES:
            group += _VALUES[word]
        elif _FACTORS[word] > total:  # As in "two hundred thousand".
            total, group = (total + group or 1) * _FACTORS[word], 0
        else:
            total, group = total + (group or 1) * _FACTORS[word], 0
    return total + group

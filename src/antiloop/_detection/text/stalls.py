"""Text that is no exact cycle, yet has said nothing new for `PATIENCE` characters."""

import re

from antiloop._detection.text.condense import NOT_LETTERS, condense, mark_list_numbers, unescape

PATIENCE = 6_000

_LONGEST_UNIT = 1_000
_MOST_NUMBERS_PER_UNIT = 12
_MOST_WORDS = 80
_NUMBER_OR_CLOCK = re.compile(r"[0-9]{1,18}(?:(?::[0-9][0-9])+(?:[.,][0-9]{3}\b)?)?")
_UNSPACED_BREAKS = "，。、！？"


def one_template(plain: str) -> bool:
    """Whether `plain` is one short unit over and over, once digits and spaces are left out."""
    template = plain.encode("utf-8", "replace").translate(None, b"0123456789 ")
    period = template.find(template[: len(template) // 2], 1)
    return not template or (0 < period <= _LONGEST_UNIT and template.endswith(template[:-period]))


def only_counts(text: str) -> bool:
    """Whether `text` ends in one short unit over and over, in which only a count or a clock moves."""
    # The glance spares healthy text the long look.
    if len(text) < PATIENCE or not one_template(unescape(text[-2 * _LONGEST_UNIT - 200 :])[20:-20]):
        return False
    # The edges may hold part of an escape, a number or a clock.
    plain = unescape(text[-PATIENCE:])[20:-20]
    if not one_template(plain):
        return False
    numbers = [0 if ":" in found else int(found) for found in _NUMBER_OR_CLOCK.findall(plain)[4:-4]]
    return bool(numbers) and any(_move_as_one(numbers, columns) for columns in range(1, _MOST_NUMBERS_PER_UNIT + 1))


def same_few_words(text: str) -> bool:
    """Whether `text` ends in prose that only rearranges a few words. Data is allowed to do that."""
    if len(text) < PATIENCE:
        return False
    plain = unescape(text[-PATIENCE:])
    spaced = mark_list_numbers(plain)
    for mark in _UNSPACED_BREAKS:
        spaced = spaced.replace(mark, " ")
    words = spaced.split()[1:-1]
    unbroken = len(words) < 20
    if unbroken:
        words = [plain[at : at + 2] for at in range(20, len(plain) - 20, 6)]
    half = len(words) // 2
    known = set(words[:half])
    if len(known) > _MOST_WORDS or len(set(words[half:]) - known) > half / 100:
        return False
    content = condense(plain)
    data_marks = len(content) - len(content.translate(None, b"0123456789|{<=:&("))
    if unbroken:
        # Sequences, such as DNA, are data in a few ASCII letters.
        return not plain.isascii() and data_marks < 0.04 * len(content)
    bare_commas = plain.count(",") - plain.count(", ") - plain.count(",\n")
    symbols = content.count(0xE2) + content.count(0xF0)
    letters = len(content.translate(None, NOT_LETTERS)) - 3 * symbols
    return data_marks + bare_commas + plain.count("\t") < 0.04 * len(content) and letters > 0.6 * len(content)


def _move_as_one(numbers: list[int], columns: int) -> bool:
    """Whether, read as rows of `columns` numbers, every column stands still or moves by one common step."""
    steps = [later - earlier for earlier, later in zip(numbers[:columns], numbers[columns:], strict=False)]
    return len(set(steps) - {0}) <= 1 and all(
        numbers[at + columns] - numbers[at] == steps[at % columns] for at in range(len(numbers) - columns)
    )

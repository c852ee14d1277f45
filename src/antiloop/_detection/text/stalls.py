"""Text that is no exact cycle, yet has said nothing new for `PATIENCE` characters."""

import re

from antiloop._detection.text.condense import (
    LIST_MARK,
    NOT_LETTERS,
    condense,
    is_wordless,
    letter_count,
    mark_list_numbers,
    unescape,
)

PATIENCE = 6_000

_LONGEST_UNIT = 1_000
_MOST_NUMBERS_PER_UNIT = 12
_SHORT_LINE = 24
_MOST_LINES = 12
_MOST_WORDS = 80
_SENTENCE_ENDS = (". ", "? ", "! ", "}, ")
_NUMBER_OR_CLOCK = re.compile(r"[0-9]{1,18}(?:(?::[0-9][0-9])+(?:[.,][0-9]{3}\b)?)?")
_UNSPACED_BREAKS = "，。、！？"


def one_template(plain: str) -> bool:
    """Whether `plain` is one short unit over and over, once digits and spaces are left out."""
    template = plain.encode("utf-8", "replace").translate(None, b"0123456789 ")
    period = template.find(template[: len(template) // 2], 1)
    return not template or (0 < period <= _LONGEST_UNIT and template.endswith(template[:-period]))


def stalled(text: str, stale: bool) -> bool:
    """Whether `text` ends in a stall. Rearrangements are looked for only in text already known to be `stale`."""
    # The edges may hold part of an escape, a number or a clock.
    if one_template(unescape(text[-2 * _LONGEST_UNIT - 200 :])[20:-20]):
        plain = unescape(text[-PATIENCE:])[20:-20]
        # Reading numbers is slow, and the last few rule out nearly all healthy data.
        return _only_counts(plain[-600:]) and one_template(plain) and _only_counts(plain)
    if not stale:
        return False
    plain = mark_list_numbers(unescape(text[-PATIENCE:]))
    # Short numbered lines are an answer key or a list of labels, where a few values in any order are the content.
    return plain.count(LIST_MARK.decode()) < len(plain) / _SHORT_LINE and (_few_lines(plain) or _few_words(plain))


def _only_counts(plain: str) -> bool:
    """Whether nothing but one count, or a clock, moves."""
    numbers = [0 if ":" in found else int(found) for found in _NUMBER_OR_CLOCK.findall(plain)[4:-4]]
    return not numbers or any(_move_as_one(numbers, columns) for columns in range(1, _MOST_NUMBERS_PER_UNIT + 1))


def _few_lines(plain: str) -> bool:
    """Whether the same few lines or sentences come in changing order."""
    for mark in _SENTENCE_ENDS:
        plain = plain.replace(mark, "\n")
    lines = plain.split("\n")[1:-1]
    distinct = set(lines)
    if len(lines) < 3 * _MOST_LINES or len(distinct) > _MOST_LINES:
        return False
    contents = {condense(line) for line in distinct}
    wordings = {content.translate(None, NOT_LETTERS) for content in contents}
    # Lines that differ only in numbers or symbols are the rows of a table or a grid.
    return len(wordings) == len(contents) and not is_wordless(b"".join(contents))


def _few_words(plain: str) -> bool:
    """Whether prose uses the same few words, or one line the same few emoji. Data is allowed to."""
    for mark in _UNSPACED_BREAKS:
        plain = plain.replace(mark, " ")
    words = plain.split()[1:-1]
    if len(words) < 20:
        # Without spaces a word is two characters. In ASCII such text is a sequence, like DNA, and so is data.
        if plain.isascii():
            return False
        words = [plain[at : at + 2] for at in range(20, len(plain) - 20, 3)]
    half = len(words) // 2
    known = set(words[:half])
    if len(known) > _MOST_WORDS or len(set(words[half:]) - known) > half / 100:
        return False
    content = condense(plain)
    data_marks = len(content) - len(content.translate(None, b"0123456789|{<=:&("))
    data_marks += plain.count("\t") + plain.count(",") - plain.count(", ") - plain.count(",\n")
    one_line_of_emoji = "\n" not in plain and b"\xf0" in content
    prose = letter_count(content) > 0.6 * len(content) and not is_wordless(content[-400:])
    return data_marks < 0.04 * len(content) and (one_line_of_emoji or prose)


def _move_as_one(numbers: list[int], columns: int) -> bool:
    """Whether, read as rows of `columns` numbers, every column stands still or moves by one common step."""
    steps = [later - earlier for earlier, later in zip(numbers[:columns], numbers[columns:], strict=False)]
    return len(set(steps) - {0}) <= 1 and all(
        numbers[at + columns] - numbers[at] == steps[at % columns] for at in range(len(numbers) - columns)
    )

"""The rules that cut whatever the fitted model says.

Each one names a way of saying nothing new, and has a patience: the characters for which it must hold. The less a
pattern resembles healthy work, the shorter its patience. The rules give the detector its guarantees, and catch kinds of
loop that are too rare among real outputs for the model to learn. They run on every stream, so each starts with a test
that ordinary text fails at once.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from antiloop._detection.loop import Loop
from antiloop._detection.text.condense import (
    LIST_MARK,
    LONGEST_TEMPLATE,
    NOT_LETTERS,
    condense,
    is_wordless,
    letter_count,
    mark_list_numbers,
    one_template,
    sentences,
    unescape,
)
from antiloop._detection.text.locate import describe, exact_cycle, whitespace_flood

FLOOD_PATIENCE = 1_000
PHRASE_PATIENCE = 1_800
SALAD_PATIENCE = 2_000
EXACT_PATIENCE = 3_000
WORD_LIST_PATIENCE = 3_600
STALL_PATIENCE = 6_000
RECORD_PATIENCE = 9_000

_FLOOD_REASON = f"only whitespace for {FLOOD_PATIENCE:,} characters"
_EXACT_REASON = f"an exact cycle for {EXACT_PATIENCE:,} characters"
_MOST_PHRASES = 40
_MOST_LINES = 30
_MOST_WORDS, _STRAY_WORDS = 120, 3
_MOST_NUMBERS_PER_UNIT = 12
_SHORT_LINE = 24
_SENTENCE_ENDS = (". ", "? ", "! ", "}, ")
_WORD_BREAKS = ",.!?:*，。、！？"
_DIGIT = re.compile("[0-9]")
_STOPS = bytes.maketrans(b"!?\n", b"...")
_NUMBER_OR_CLOCK = re.compile(r"[0-9]{1,18}(?:(?::[0-9][0-9])+(?:[.,][0-9]{3}\b)?)?")
_SECTION_NUMBER = re.compile(r"(?<![0-9.])([0-9]{1,4})\.([0-9]{1,4})\.([0-9]{1,4})(?!\.?[0-9])")
_CELL_BORDER = re.compile(r'["|<>\t\n]|: ')
_HEX_ID = re.compile(r"\b[0-9a-f]{8}[0-9a-f-]*")
_PHRASE = re.compile(r"\s*(?:[^\W\d][^\s\d]* ){3,}[^\W\d][^\s\d]* *")
_BACKWARD_UNPUNCTUATED = re.compile(r"(?:[^\W\d]|[ '’#-])*+")
_BACKWARD_WORD_LIST = re.compile(
    r'[^,]{0,40}+(?:,"?\\?[^\W\d_]{2,20}+(?:[ -][^\W\d_]{2,20}+)?+"?\\?(?:\s|n\\){0,12}+(?=,))*+'
)
_WORD = re.compile(r"[^\W\d_]{2,}")


def stuck(text: str, end: int, stale: bool) -> Iterator[Loop]:
    """Each loop that `text` ends in. `stale` says that its phrases are known to have come before."""
    if flood := whitespace_flood(text, end, FLOOD_PATIENCE, _FLOOD_REASON):
        yield flood
    if end < PHRASE_PATIENCE:
        return
    if cycle := exact_cycle(text, end, EXACT_PATIENCE, 3, _EXACT_REASON):
        yield cycle
    familiar = _familiar(text)
    if familiar and _stock_phrases(text):
        yield describe(text, end, f"the same few sentences in changing order for {PHRASE_PATIENCE:,} characters")
    if salad := _word_salad(text, end):
        yield salad
    if end >= STALL_PATIENCE and familiar and (stall := _stall(text)):
        yield describe(text, end, f"{stall} for {STALL_PATIENCE:,} characters")
    if end >= RECORD_PATIENCE and (stale or familiar) and _recycled_records(text):
        yield describe(text, end, f"the same few records under new numbers for {RECORD_PATIENCE:,} characters")


def _familiar(text: str) -> bool:
    """Whether the last few words have nearly all come before. Numbers do not count."""
    words = text[-160:].split()[1:-1] or [text[at : at + 2] for at in range(-160, -8, 16)]
    earlier, allowed = text[-2_400:-160], 1 + len(words) // 16
    # Long words are the likeliest to be new, so they end the search soonest.
    for word in sorted(words, key=len, reverse=True):
        if word[:6] not in earlier and not _DIGIT.search(word) and (allowed := allowed - 1) < 0:
            return False
    return True


def _stock_phrases(text: str) -> bool:
    """Whether prose draws its sentences from a small pool, in no fixed order."""
    rough = unescape(text[-PHRASE_PATIENCE:]).replace("。", ".").encode("utf-8", "replace").translate(_STOPS, b" ")
    pieces = list(filter(None, rough.split(b".")))
    if len(set(pieces)) > min(2 * _MOST_PHRASES, 0.8 * len(pieces)):
        return False
    # In escaped text a character may take six.
    plain = unescape(text[-6 * PHRASE_PATIENCE :])
    latest = [piece.strip() for piece in sentences(plain[-PHRASE_PATIENCE:])[1:-1]]
    pool = set(latest)
    if len(latest) < 20 or len(pool) > _MOST_PHRASES or len(set(pairwise(latest))) < 1.25 * len(pool):
        return False
    # Labels, answers and rows may come in any order. Sentences end in a stop, and hold words and little else.
    content = condense(" ".join(latest))
    if sum(piece.endswith(tuple(".!?…。！？")) for piece in latest) < 0.7 * len(latest) or not _is_mostly_words(
        content
    ):
        return False
    known = plain[-STALL_PATIENCE:]
    if len({_DIGIT.sub("", piece) for piece in pool}) < 0.9 * len(pool):
        return False
    return sum(len(piece) for piece in pool if known.count(piece) < 2) < 0.15 * PHRASE_PATIENCE


def _is_mostly_words(content: bytes) -> bool:
    data_marks = len(content) - len(content.translate(None, b'0123456789|{<=&("'))
    return data_marks < 0.04 * len(content) and letter_count(content) > 0.6 * len(content)


def _word_salad(text: str, end: int) -> Loop | None:
    """Ever new words that never make a sentence: a chain of associations, bare or as the items of one list."""
    if text.find(".", -SALAD_PATIENCE) >= 0:
        return None
    backward = text[::-1]
    for pattern, patience, what in (
        (_BACKWARD_UNPUNCTUATED, SALAD_PATIENCE, "words with no punctuation"),
        (_BACKWARD_WORD_LIST, WORD_LIST_PATIENCE, "one list of loose words"),
    ):
        run = pattern.match(backward)
        if not run or run.end() < patience:
            continue
        words = _WORD.findall(text[-patience:])[1:-1]
        joiner = Counter(words).most_common(1)
        words = [word for word in words if word != joiner[0][0]]
        # Speech without punctuation reuses its small words. A word list is sorted, of names, or of one length.
        if len(words) < patience / 20 or len(set(words)) < 0.7 * len(words) or len(set(map(len, words))) < 5:
            continue
        if sum(first[0] <= second[0] for first, second in pairwise(words)) > 0.8 * len(words):
            continue
        if pattern is _BACKWARD_WORD_LIST and sum(map(str.islower, words)) < 0.8 * len(words):
            continue
        # The first few words are usually still to the point.
        start = len(text) - run.end()
        start = max(start, text.rfind(" ", start, start + 100))
        return Loop(
            kind="word_salad",
            onset=end - len(text) + start,
            detected_at=end,
            period=0,
            repeats=len(_WORD.findall(text, start)),
            sample=text[start:],
            reason=f"{what} for {patience:,} characters",
        )
    return None


def _stall(text: str) -> str | None:
    """How `text` has stood still for `STALL_PATIENCE` characters, if it has."""
    # The edges may hold part of an escape, a number or a clock.
    if one_template(unescape(text[-2 * LONGEST_TEMPLATE - 200 :])[20:-20]):
        plain = unescape(text[-STALL_PATIENCE:])[20:-20]
        # Reading numbers is slow, and the last few rule out nearly all healthy data.
        counts = _only_counts(plain[-600:]) and one_template(plain) and _only_counts(plain)
        return "nothing but a count moving" if counts else None
    if len(set(text[-1_200:].split())) > _MOST_WORDS:
        return None
    plain = mark_list_numbers(unescape(text[-STALL_PATIENCE:]))
    # Short numbered lines are an answer key or a list of labels, where a few values in any order are the content.
    if plain.count(LIST_MARK.decode()) >= len(plain) / _SHORT_LINE:
        return None
    return "the same few lines" if _few_lines(plain) else "the same few words" if _few_words(plain) else None


def _only_counts(plain: str) -> bool:
    """Whether nothing moves but one count, a clock or a section number."""
    sections = [tuple(map(int, found)) for found in _SECTION_NUMBER.findall(plain)[1:-1]]
    if sections and all(earlier < later for earlier, later in pairwise(sections)):
        plain = _SECTION_NUMBER.sub("0", plain)
    numbers = [0 if ":" in found else int(found) for found in _NUMBER_OR_CLOCK.findall(plain)[4:-4]]
    return not numbers or any(_move_as_one(numbers, columns) for columns in range(1, _MOST_NUMBERS_PER_UNIT + 1))


def _move_as_one(numbers: list[int], columns: int) -> bool:
    """Whether, read as rows of `columns` numbers, every column stands still or moves by one common step."""
    steps = [later - earlier for earlier, later in zip(numbers[:columns], numbers[columns:], strict=False)]
    return len(set(steps) - {0}) <= 1 and all(
        numbers[at + columns] - numbers[at] == steps[at % columns] for at in range(len(numbers) - columns)
    )


def _few_lines(plain: str) -> bool:
    """Whether the same few lines or sentences come in changing order."""
    for mark in _SENTENCE_ENDS:
        plain = plain.replace(mark, "\n")
    lines = list(filter(None, plain.split("\n")[1:-1]))
    distinct = set(lines)
    if len(lines) < max(36, 3 * len(distinct)) or len(distinct) > _MOST_LINES or _still_growing(lines):
        return False
    contents = {condense(line) for line in distinct}
    wordings = {content.translate(None, NOT_LETTERS) for content in contents}
    # Lines that differ only in numbers or symbols are the rows of a table or a grid.
    if len(wordings) < len(contents) or is_wordless(b"".join(contents)):
        return False
    # Rows made of a few categories have only so many forms, so data is allowed a larger pool than a loop has.
    return len(distinct) <= 12 or (_is_mostly_words(b"".join(contents)) and plain.count(" ") > 3 * len(lines))


def _still_growing(pieces: list[str]) -> bool:
    """Whether the last third holds pieces that are new, as when one template is filled in with name after name."""
    return len(set(pieces)) > len(set(pieces[: 2 * len(pieces) // 3])) + 2


def _few_words(plain: str) -> bool:
    """Whether prose uses the same few words, or one line the same few emoji. Data is allowed to."""
    spaced = plain.lower()
    for mark in _WORD_BREAKS:
        spaced = spaced.replace(mark, " ")
    words = spaced.split()[1:-1]
    if len(words) < 20:
        # Without spaces a word is two characters. In ASCII such text is a sequence, like DNA, and so is data.
        if plain.isascii():
            return False
        words = [plain[at : at + 2] for at in range(20, len(plain) - 20, 3)]
    half = len(words) // 2
    known = set(words[:half])
    if len(known) > _MOST_WORDS or len(set(words[half:]) - known) > _STRAY_WORDS:
        return False
    content = condense(plain)
    data_marks = len(content) - len(content.translate(None, b"0123456789|{[<>=&()" + LIST_MARK)) + plain.count("→")
    # Colons on short lines part keys from values.
    data_marks += plain.count(":") * (plain.count("\n") > len(plain) / 40)
    data_marks += plain.count("\t") + plain.count(",") - plain.count(", ") - plain.count(",\n")
    one_line_of_emoji = "\n" not in plain and b"\xf0" in content
    prose = letter_count(content) > 0.6 * len(content) and not is_wordless(content[-400:])
    return data_marks < 0.02 * len(content) and (one_line_of_emoji or prose)


def _recycled_records(text: str) -> bool:
    """Whether records keep stating the same few phrases, while only ids, scores or coordinates change."""
    if len(set(_cells(unescape(text[-1_200:])))) > _MOST_PHRASES:
        return False
    plain = unescape(text[-RECORD_PATIENCE:])
    cells = _cells(plain)
    distinct = set(cells)
    if len(cells) < 120 or len(distinct) > _MOST_PHRASES or _still_growing(cells):
        return False
    # A phrase with a number in it says something new each time, so it must stand in the text as it is.
    phrases = [cell for cell in distinct if len(cell) < 400 and _PHRASE.fullmatch(cell)]
    return (
        sum(len(phrase) * plain.count(phrase) for phrase in phrases if plain.count(phrase) >= cells.count(phrase))
        > len(plain) / 6
    )


def _cells(plain: str) -> list[str]:
    """The whole keys, values and lines of `plain`, without their numbers and ids."""
    bare = _HEX_ID.sub("", plain).encode("utf-8", "replace").translate(None, b"0123456789")
    return _CELL_BORDER.split(bare.decode())[2:-2]

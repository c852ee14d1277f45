"""The close study of suspicious text: how it repeats, and what kind of text it is."""

import re
from itertools import islice
from math import exp, log1p
from typing import NamedTuple

from antiloop._detection.text.condense import LIST_MARK, NOT_LETTERS, condense, is_wordless, letter_count, unescape

MEMORY = 12_000
"""Bytes of condensed text in which an echo is looked for."""
PADDING_PATIENCE, GRID_PATIENCE = 600, 1_300
"""Characters without words, on one line and on several, before which nothing is judged."""

_NEAR = 500
_MAKEUP_WINDOW = 384
# Characters over which the two running averages fade.
_RECENT, _SUSTAINED = 320, 1_600
_LONGEST_RUN = 8_000
_LONG_OUTPUT, _LONGEST_POSITION = 10_000, 64_000
_NUMBER = re.compile(rb"[0-9]+")


def _character_class(byte: int) -> int:
    """One mark each for symbols, digits and markup. Line breaks and list marks stay as they are."""
    character = chr(byte)
    if byte >= 0xC0:
        return ord("*")
    if character in "0123456789":
        return ord("0")
    if character in '|"<>={};_[]()/&':
        return ord("=")
    return byte if byte < 0x20 else ord(".")


_CLASSES = bytes(map(_character_class, range(256)))


class Echoes(NamedTuple):
    """How a piece of condensed text repeats, as shares of three points in it."""

    phrase_seen: float
    """The 12 bytes up to the point came before."""
    phrase_near: float
    """They came within the last 500 bytes."""
    wording_near: float
    """So did the last 12 letters, whatever the numbers and punctuation between them."""
    back_to_back: float
    """All the text since the last 24 bytes were last seen is a copy of the text just before it."""
    line_seen: float
    """The last 48 bytes came before."""
    line_often: float
    """They came twice before."""
    passage_often: float
    """The last 128 bytes came twice before."""
    numbers_move: float
    """The piece has a number that is new in its place."""


class Makeup(NamedTuple):
    """What the latest text is made of and how long it has gone on, each scaled to about 0 to 1."""

    letters: float
    digits: float
    symbols: float
    """Emoji, arrows and box drawing."""
    markup: float
    """The brackets, bars and quotes of code and data."""
    line_breaks: float
    earlier_line_breaks: float
    list_numbers: float
    in_a_list: float
    alphabet: float
    """How many different characters."""
    position: float
    """How long the output already is."""
    echo_run: float
    """How long the text has mostly echoed itself."""
    wordless_run: float
    """How long it has been padding, a grid or a drawing."""
    copy_run: float
    """How long whole passages have come again and again."""


NAMES = (
    *(f"recent_{name}" for name in Echoes._fields),
    *(f"sustained_{name}" for name in Echoes._fields),
    *Makeup._fields,
)
_NO_ECHOES = Echoes._make([0.0] * len(Echoes._fields))


class Signals:
    """Running measurements of one stream. Text that is skipped counts as new."""

    __slots__ = (
        "_content",
        "_copy_run",
        "_echo_run",
        "_recent",
        "_repeats_now",
        "_sustained",
        "_wording",
        "_wordless_run",
    )

    def __init__(self) -> None:
        self._content = self._wording = b""
        self._recent = self._sustained = _NO_ECHOES
        self._echo_run = self._copy_run = 0.0
        self._wordless_run = 0
        self._repeats_now = False

    def skip(self, text: str) -> None:
        """Remember `text` without studying it."""
        self._remember(unescape(text))
        self._average(_NO_ECHOES, len(text))
        self._wordless_run = 0

    def study(self, text: str) -> None:
        """Remember and measure the next piece."""
        plain = unescape(text)
        content, wording = self._remember(plain)
        self._repeats_now = False
        if content:
            self._average(self._echoes(content, wording), len(plain))
        wordless = is_wordless(self._content[-64:]) or len(set(self._content[-12:])) < 3
        self._wordless_run = self._wordless_run + len(plain) if wordless else 0

    @property
    def echoing(self) -> bool:
        """Whether the recent text repeats enough to be worth further study."""
        recent = self._recent
        return recent.phrase_near > 0.3 or recent.wording_near > 0.3 or recent.line_seen > 0.3 or self.stale

    @property
    def stale(self) -> bool:
        """Whether the last few thousand characters are nearly all phrases that came before."""
        return self._sustained.phrase_seen > 0.7

    def excused(self, position: int) -> bool:
        """Whether the text has a plain reason to repeat, which no fitted weight may overrule."""
        recent = self._recent
        if not self._repeats_now or recent.numbers_move > 0.35:
            return True
        latest = self._content[-_MAKEUP_WINDOW:]
        if 0 < self._wordless_run < (GRID_PATIENCE if latest.count(b"\n", -200) > 1 else PADDING_PATIENCE):
            return True
        # Long work, such as reasoning, often stutters and recovers.
        if position > _LONG_OUTPUT and 16 * self._copy_run < min(position, _LONGEST_POSITION):
            return True
        # Code and data reuse their parts all the time, so there it takes copies in a row.
        return recent.back_to_back < 0.3 and letter_count(latest) < 0.8 * len(latest)

    def values(self, position: int) -> list[float]:
        """Every signal, in the order of `NAMES`."""
        content = self._content
        classes = content[-_MAKEUP_WINDOW:].translate(_CLASSES)
        count, size = classes.count, len(classes) + 1
        list_numbers = count(LIST_MARK)
        makeup = Makeup(
            letters=letter_count(content[-_MAKEUP_WINDOW:]) / size,
            digits=min(1, 3 * count(b"0") / size),
            symbols=min(1, 3 * count(b"*") / size),
            markup=min(1, 4 * count(b"=") / size),
            line_breaks=min(1, 10 * count(b"\n") / size),
            earlier_line_breaks=min(1, content.count(b"\n", -4 * _MAKEUP_WINDOW) / 60),
            list_numbers=min(1, 40 * list_numbers / size),
            in_a_list=list_numbers > 0,
            alphabet=min(1, len(set(content[-192:])) / 48),
            position=log1p(min(position, _LONGEST_POSITION) / 1_000) / 3,
            echo_run=log1p(self._echo_run / 500) / 3,
            wordless_run=min(1, self._wordless_run / 3_000),
            copy_run=log1p(self._copy_run / 500) / 3,
        )
        return [*self._recent, *self._sustained, *makeup]

    def _remember(self, plain: str) -> tuple[int, int]:
        content = condense(plain)
        wording = content.translate(None, NOT_LETTERS)
        self._content = self._content[-MEMORY:] + content
        self._wording = self._wording[-_NEAR:] + wording
        return len(content), len(wording)

    def _echoes(self, new_content: int, new_wording: int) -> Echoes:
        content, wording = self._content, self._wording
        seen = near = worded = square = line = often = passage = 0
        ends_in_echo = thrice = False
        for third in range(3):
            worded += new_wording > 2 and _distance(wording, len(wording) - new_wording * third // 3, 12) > 0
            end = len(content) - new_content * third // 3
            # Each longer search runs only where the shorter one found something.
            if not (distance := _distance(content, end, 12)):
                continue
            seen += 1
            ends_in_echo |= third == 0
            thrice = thrice or _distance(content, end - distance, 12) > 0
            near += distance < _NEAR
            if not (distance := _distance(content, end, 24)):
                continue
            square += content.endswith(content[end - distance : end], 0, end - distance)
            if not (distance := _distance(content, end, 48)):
                continue
            line += 1
            if _distance(content, end - distance, 48):
                often += 1
                distance = _distance(content, end, 128)
                passage += distance > 0 and _distance(content, end - distance, 128) > 0
        # Saying something twice is no loop, and neither is text that has just moved on.
        self._repeats_now = ends_in_echo and thrice
        numbers = _NUMBER.finditer(content, len(content) - new_content)
        moved = any(not _distance(content, found.end(), len(found[0]) + 3) for found in islice(numbers, 4))
        return Echoes(seen / 3, near / 3, worded / 3, square / 3, line / 3, often / 3, passage / 3, moved)

    def _average(self, echoes: Echoes, size: int) -> None:
        self._recent = _blend(self._recent, echoes, exp(-size / _RECENT))
        self._sustained = _blend(self._sustained, echoes, exp(-size / _SUSTAINED))
        self._echo_run = _run(self._echo_run, size, max(echoes.phrase_seen, echoes.wording_near), setback=2)
        self._copy_run = _run(self._copy_run, size, echoes.passage_often, setback=3)


def _blend(average: Echoes, latest: Echoes, kept: float) -> Echoes:
    return Echoes._make([new + (average[at] - new) * kept for at, new in enumerate(latest)])


def _run(length: float, size: int, share: float, setback: int) -> float:
    """A length that grows with text that echoes and shrinks `setback` times as fast with text that does not."""
    return min(_LONGEST_RUN, max(0, length + size * (share - setback * (1 - share))))


def _distance(text: bytes, end: int, length: int) -> int:
    """How far back the `length` bytes before `end` last occurred, or 0."""
    found = text.rfind(text[end - length : end], 0, end - 1) if end > length else -1
    return end - length - found if found >= 0 else 0

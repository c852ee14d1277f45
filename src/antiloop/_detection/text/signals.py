"""The close study of suspicious text: how it repeats, and what kind of text it is."""

import re
from math import exp, log1p
from typing import NamedTuple

from antiloop._detection.text.condense import LIST_MARK, NOT_LETTERS, condense, unescape

_KEPT = 12_000
_NEAR = 500
_MAKEUP_WINDOW = 384
# Characters over which the two running averages fade.
_RECENT, _SUSTAINED = 320, 1_600
_LONGEST_RUN = 8_000
_NUMBER_IN_PLACE = re.compile(rb"[^0-9]{0,3}[0-9]+")


def _character_class(byte: int) -> int:
    character = chr(byte)
    if byte >= 0xC0:
        return ord("*")
    if byte >= 0x80 or character.isalpha():
        return ord("a")
    if character.isdigit():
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
    copy_run: float
    """How long whole passages have come again and again."""


NAMES = (
    *(f"recent_{name}" for name in Echoes._fields),
    *(f"sustained_{name}" for name in Echoes._fields),
    *Makeup._fields,
)
_NO_ECHOES = (0.0,) * len(Echoes._fields)


class Signals:
    """Running measurements of one stream. Text that is skipped counts as new."""

    __slots__ = ("_content", "_copy_run", "_recent", "_sustained", "_wording", "echo_run")

    def __init__(self) -> None:
        self._content = self._wording = b""
        self._recent = self._sustained = list(_NO_ECHOES)
        self.echo_run = self._copy_run = 0.0

    def skip(self, text: str) -> None:
        """Remember `text` without studying it."""
        self._remember(unescape(text))
        self._average(Echoes._make(_NO_ECHOES), len(text))

    def study(self, text: str) -> None:
        """Remember and measure the next piece."""
        plain = unescape(text)
        content, wording = self._remember(plain)
        if content:
            self._average(self._echoes(content, wording), len(plain))

    @property
    def echo(self) -> float:
        """How much of the recent text repeats in any way, from 0 to 1."""
        _, phrase_near, wording_near, _, line_seen, *_ = self._recent
        return max(phrase_near, wording_near, line_seen)

    @property
    def stale(self) -> float:
        """How much of the last few thousand characters is made of phrases that came before."""
        return self._sustained[0]

    @property
    def wordless(self) -> bool:
        """Whether the latest text is padding, a grid or a drawing."""
        latest = self._content[-64:]
        letters = latest.translate(None, NOT_LETTERS)
        return len(set(letters)) < 4 or len(letters) - 3 * letters.count(0xE2) < len(latest) / 4

    def values(self, position: int) -> list[float]:
        """Every signal, in the order of `NAMES`."""
        content = self._content
        classes = content[-_MAKEUP_WINDOW:].translate(_CLASSES)
        count, size = classes.count, len(classes) + 1
        symbols, list_numbers = count(b"*"), count(LIST_MARK)
        makeup = Makeup(
            letters=max(0, count(b"a") - 2 * symbols) / size,
            digits=min(1, 3 * count(b"0") / size),
            symbols=min(1, 3 * symbols / size),
            markup=min(1, 4 * count(b"=") / size),
            line_breaks=min(1, 10 * count(b"\n") / size),
            earlier_line_breaks=min(1, content.count(b"\n", -4 * _MAKEUP_WINDOW) / 60),
            list_numbers=min(1, 40 * list_numbers / size),
            in_a_list=list_numbers > 0,
            alphabet=min(1, len(set(content[-192:])) / 48),
            position=log1p(min(position, 64_000) / 1_000) / 3,
            echo_run=log1p(self.echo_run / 500) / 3,
            copy_run=log1p(self._copy_run / 500) / 3,
        )
        return [*self._recent, *self._sustained, *makeup]

    def _remember(self, plain: str) -> tuple[int, int]:
        content = condense(plain)
        wording = content.translate(None, NOT_LETTERS)
        self._content = self._content[-_KEPT:] + content
        self._wording = self._wording[-_NEAR:] + wording
        return len(content), len(wording)

    def _echoes(self, new_content: int, new_wording: int) -> Echoes:
        content, wording = self._content, self._wording
        seen = near = worded = square = line = often = passage = 0
        for third in range(3):
            worded += new_wording > 2 and _distance(wording, len(wording) - new_wording * third // 3, 12) > 0
            end = len(content) - new_content * third // 3
            # Each longer search runs only where the shorter one found something.
            if not (distance := _distance(content, end, 12)):
                continue
            seen += 1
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
        numbers = _NUMBER_IN_PLACE.findall(content, len(content) - new_content) if new_wording < new_content else []
        moved = any(content.count(number) < 2 for number in numbers[-4:])
        return Echoes(seen / 3, near / 3, worded / 3, square / 3, line / 3, often / 3, passage / 3, moved)

    def _average(self, echoes: Echoes, size: int) -> None:
        recent, sustained = exp(-size / _RECENT), exp(-size / _SUSTAINED)
        self._recent = [new + (old - new) * recent for old, new in zip(self._recent, echoes, strict=True)]
        self._sustained = [new + (old - new) * sustained for old, new in zip(self._sustained, echoes, strict=True)]
        self.echo_run = _run(self.echo_run, size, max(echoes.phrase_seen, echoes.wording_near), setback=2)
        self._copy_run = _run(self._copy_run, size, echoes.passage_often, setback=3)


def _run(length: float, size: int, share: float, setback: int) -> float:
    """A length that grows with text that echoes and shrinks `setback` times as fast with text that does not."""
    return min(_LONGEST_RUN, max(0, length + size * (share - setback * (1 - share))))


def _distance(text: bytes, end: int, length: int) -> int:
    """How far back the `length` bytes before `end` last occurred, or 0."""
    found = text.rfind(text[end - length : end], 0, end - 1) if end > length else -1
    return end - length - found if found >= 0 else 0

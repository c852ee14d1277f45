"""What the prompt leads one to expect, in rules that a person can read.

Repetition is expected up to an amount, and is a loop beyond it. The prompt can set that amount in three ways:

- It **holds** the repeated text, as a file to copy or edit does.
- It holds a **source** that repeats in the same way, which is to be translated or converted.
- It **asks** for a count, a range, a grid or a size, or for an answer to each of its lines.

A mistake here in the text's favour only delays a cut, since every amount is finite. So the rules lean that way. The one
rule that brings a cut about, `overrun`, wants a short prompt and a wide margin.

The prompt is fetched on first use, and each view of it is made when a rule first needs it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from statistics import median_low

from antiloop._detection.loop import Loop
from antiloop._detection.prompt_text import NUMBER_IN_WORDS, PromptSource, ends_of, value_of
from antiloop._detection.text.condense import is_wordless, mark_list_numbers, unescape
from antiloop._detection.text.locate import exact_period
from antiloop._errors import logger

_PROBE, _PROBES = 24, 13
_EDGE = 50_000
"""Requests and sources are looked for this far from each end of a long prompt. Copies are looked for in all of it."""
_MOST_NUMBERS = 3_000
_SHORT_PROMPT = 4_000
_USUAL_ITEM, _LONGEST_ITEM = 400, 1_500
_LARGEST_GRID = 250_000
_LEAST_OVERRUN = 120
_SHORT_UNIT = 8
_LONGEST_REVIEW = 6_000
_FEWEST_ITEMS = 8
"""So few items are not repetitive enough to need an excuse, and small numbers are in every prompt."""

_DIGITS = b"0123456789"
# Copying into a table, a string or a diff changes these marks and nothing else.
_LAYOUT = b" \t\r\n\\,;:|&\"'`[]{}+" + bytes(range(0xC0, 0xE2)) + bytes(range(0xE3, 0xF0))

_NUMBER = re.compile(
    r"(?<![\d.$])(?:\d{1,3}(?:,\d{3}){1,2}|\d{1,7})(?!\d|\.\d)"
    rf"|\b{NUMBER_IN_WORDS}|[一二三四五六七八九十百千]{{1,7}}"
)

# A number is read by the words around it. These patterns see the prompt in lower case.
_REQUEST = re.compile(
    r"\b(?:writ|repeat|print|say|type|output|list|give|make|generat|creat|produc|draw|fill|show|count|cop[yi]|add|insert"
    r"|pad|need|want|build|return|expand|sing|put|emit|render|seed|populat|enumerat|provid|prepar|spell|recit|reply|respond"
    r"|schreib|wiederhol|escrib|escrev|repit|répét|répèt|écri|scriv|ripet|напиш|повтор)|[写寫書复複返出生列]|반복|써"
)
# The exceptions are arithmetic, as in "four times as many" and "3x + 1".
_TIMES = re.compile(
    r"[ -]?(?:(?:more|separate|consecutive) )?"
    r"(?:(?:times(?! (?:as|more|less|\w+er than|that|its|\d)\b)|x(?![\^_(]|\)? ?[-+=*/<>\\$])"
    r"|copies|repetitions|repeats|reps|mal|veces|fois|volte|vezes|keer|razy|kez|раза?)\b|[×次遍回번])"
)
# What stands before a count in a song sheet or a program, as in "x32" and "range(150)".
_MULTIPLIED = re.compile(
    r"(?:(?<![\w])x|×|\*|(?:repeats?|repetitions|copies|times)[:=]|range\((?:\d+,)?|; ?\w+ ?<=?|\{1\.\.) ?\Z"
)
_SAMENESS = re.compile(
    r"identical|\bsame\b|repeat|duplicate|empty|blank|placeholder|filler|lorem|dummy|padding|of the form|zero|copies"
)
_GRID = re.compile(
    r"(?: ?(?:x|×|\*|-?by-?) ?| rows?,? (?:and|by|of|with|x) | col\w+,? (?:and|by|x) )(\d{1,7})( ?px| ?pixel)?"
)
_RANGE = re.compile(
    r"(?:\b(?:to|through|thru|until|till|bis|hasta|до|from|first|below|under|length|size)(?: of)? [a-z_$#]{0,8}"
    r"|\d ?(?:-|–|\.\.) ?|[到至])\Z"
)
_SIZE = re.compile(r"[ -]?(?:(char|byte|digit|decimal|letter|space|dash|zero|字|文字)|(word)|(k[i]?b|kilobyte))")
_NOT_ITEMS = re.compile(
    r"[ -]?(?:%|(?:px|pixels?|ms|tokens|[kmg]?g|[kcm]?m|[mg]b|dollars|lit(?:er|re)s?|units|is|was|as|has|years? old)\b)"
)
_ITEMS = re.compile(r"-[a-z]|(?: [\w-]+){0,3} [a-z-]+s\b| (?:people|children)| ?[^\x00-\x7f]| \w+en\b")
_LINES = re.compile(r"(?: [\w-]+){0,2}?[ -](?:lines?|rows?|verses?)\b| ?行")
_PERIODS = {"year": 12, "month": 31, "week": 7, "day": 24, "hour": 60}
_PERIOD = re.compile(rf"[ -]({'|'.join(_PERIODS)})")
_CALENDAR = re.compile(r"\b(?:every|each|per) (day|date|hour|minute)\b")
_INTERVAL = re.compile(r"every ([1-9][0-9]?) min|\b([1-9][0-9]?)[ -]minute (?:slot|interval|step|increment)")
_ADDRESS = re.compile(r"\b\d{1,3}(?:\.\d{1,3}){3}\b")
_FOR_EACH = re.compile(r"\b(?:each|every|per line|classify|label)\b")
_CALENDAR_ITEMS = {"day": 366, "date": 366, "hour": 168, "minute": 1_440}
_TRANSFORM = re.compile(
    r"translat|transliterat|transcrib|convert|reformat|rewrite|proofread|redact|anonymi"
    r"|\b(?:turn|put|format) (?:this|these|it|the)\b"
    r"|übersetz|tradu[ciz]|перев[ео]д|翻[译譯訳]|번역"
)
_DATA_FORMAT = re.compile(r"\b(?:table|csv|tsv|json|yaml|list)\b")
_OPEN_ENDED = re.compile(r"\b(?:each|every|per|all|least|more|extend|continue|forecast|fill|full|complete|generate)\b")
_SENTENCE_END = re.compile(r"[.!?] ")
_UNIT_END = re.compile(r"[\n.!?。！？]|\},")


@dataclass
class _Asked:
    """The largest amount of each kind that the prompt asks for."""

    copies: int = 0
    """Of anything, as in "100 times" or "30 identical labels"."""
    marked_copies: int = 0
    """Of text that stands in the prompt, as in "(x32)"."""
    items: int = 0
    """That differ at least in their numbers, as in "150 sample tasks" or "from 1 to 500"."""
    entries: int = 0
    """Lines of the prompt, when each is to get an answer."""
    largest: int = 0
    """Any number in a short prompt, which may be the length of a run of some short unit."""
    grid: tuple[int, int] = (0, 0)
    size: int = 0
    """Characters of padding, digits or loose words."""
    filler: int = 0
    """Characters of anything, as in "2,000 words of filler"."""


class _Stretch:
    """The repeating end of the output, measured in the terms that a prompt uses."""

    def __init__(self, text: str, length: int) -> None:
        plain = unescape(text[-length:])
        self.scale = max(1.0, length / len(text))
        """How much longer the stretch is than the part of it that is still held."""
        self.size = len(plain) * self.scale
        latest = plain[-800:]
        self.wordless = is_wordless(_essence(latest, digits=True)[-200:] or b"0")
        self.essence = _essence(unescape(text), digits=self.wordless)
        self.plain = plain
        reach = min(len(_essence(latest, digits=self.wordless)) - _PROBE, 600)
        # Uneven steps keep the probes from all landing on the same part of a period.
        ends = [len(self.essence) - int(reach * (n / _PROBES) ** 1.3) for n in range(_PROBES)]
        self.probes = [self.essence[end - _PROBE : end] for end in ends] if reach >= 0 else []
        """Samples of the latest text. A stretch of nothing but layout has none."""
        numbers = re.findall(r"[0-9]+", mark_list_numbers(plain[-1_500:])[20:-20])
        # Numbers that only go round with the rest of the text are not data.
        self.varied = self.wordless or (len(set(numbers)) > 3 and not exact_period(plain[-4_000:], 200, 2))
        """Whether the copies are data, and not the same words again."""
        lines = [line for line in plain.split("\n") if line.strip()]
        self.line_length = len(plain) / len(lines) if len(lines) > 2 and len(lines[-1]) < _LONGEST_ITEM else 0
        self.copies = self._copies(plain, len(lines)) * self.scale

    def _copies(self, plain: str, lines: int) -> float:
        template = re.sub(r"[0-9]+", "0", plain).replace(" ", "")[:-8]
        if period := exact_period(template, max(8, len(template) // 2), 2):
            copies = len(template) / period
        else:
            own = _essence(plain, digits=self.wordless)
            copies = max(len(plain) / _USUAL_ITEM, median_low([own.count(probe) for probe in self.probes] or [0]))
        # A line of equal cells is one item, and not one for each cell.
        return min(copies, lines) if self.line_length else copies


class Prompt:
    """The text that the model was given."""

    def __init__(self, source: PromptSource) -> None:
        self._source = source

    def explains(self, loop: Loop, text: str, length: int) -> bool:
        """Whether the prompt accounts for `loop`, the last `length` characters of a stream that ends in `text`."""
        if not self._text:
            return False
        if loop.kind == "whitespace_flood":
            return length <= 2 * max(self._longest_whitespace, self._request.filler)
        stretch = _Stretch(text, length)
        if loop.kind == "word_salad":
            return self._holds(stretch) or stretch.size <= 1.5 * max(self._request.size, 14 * self._request.items)
        # Reasoning goes over the facts that it was given, in many orders, before it comes to an answer.
        if (
            loop.kind == "near_repeat"
            and stretch.size <= min(_LONGEST_REVIEW, 3 * len(self._text))
            and self._quotes(stretch, 14)
        ):
            return True
        return self._holds(stretch) or self._asks_for(stretch, loop) or self._has_source_of(stretch)

    def overrun(self, text: str, stale: bool) -> str | None:
        """How an output that is one long list has run far past what a short prompt asked for, if it has."""
        plain = unescape(text)
        # Following a count is slow, so it must start early and the number that it has to pass must be in sight.
        counts = str(_LEAST_OVERRUN) in plain and _highest_count(plain[:1_500]) > 3
        reached = _highest_count(plain) if counts else 0
        rows = plain.count("\n") if stale else 0
        if rows >= _LEAST_OVERRUN:
            rows = max(Counter(_essence(line, digits=False) for line in plain.split("\n") if line).values(), default=0)
        if max(reached, rows) < _LEAST_OVERRUN:
            return None
        prompt = self._edges
        if not 0 < len(prompt) <= _SHORT_PROMPT or _OPEN_ENDED.search(prompt):
            return None
        asked, lines = self._request.items, prompt.count("\n") + 1
        if lines < 8:
            # The count must be the largest number in sight, or the list may be running towards another.
            clear = asked >= (2 if "exactly" in prompt else 5) and asked == self._request.largest
            far = reached > max(8 * asked, _LEAST_OVERRUN)
            return f"a list has counted to {reached:,} where the prompt asks for {asked:,}" if clear and far else None
        instruction = prompt.partition("\n")[0]
        clear = bool(
            _TRANSFORM.search(instruction) and _DATA_FORMAT.search(instruction) and not _NUMBER.search(instruction)
        )
        given, written = (len(re.findall("[0-9]+", part)) for part in (prompt, plain))
        far = rows > 4 * lines and written > 5 * given >= 5 * lines
        return f"over {rows:,} rows were made from a source of {lines:,} lines" if clear and far else None

    def _holds(self, stretch: _Stretch) -> bool:
        """Whether the latest text is in the prompt about as often as in the output."""
        if not stretch.probes:
            ending = stretch.plain[-_PROBE:]
            return stretch.plain.count(ending) * stretch.scale <= 2 * self._text.count(ending)
        source = self._with_digits if stretch.wordless else self._without_digits
        # An edit states the old text and the new, and work on a grid draws it a few times.
        factor = 4 if stretch.wordless else 2
        held = sum(
            stretch.essence.count(probe) * stretch.scale <= factor * source.count(probe) for probe in stretch.probes
        )
        if held > len(stretch.probes) / 2:
            return True
        # Where only a part of each line is copied, long samples span the parts that were left out.
        parts = [probe[start : start + 10] for probe in stretch.probes for start in (0, 13)]
        held = sum(
            max(_FEWEST_ITEMS, stretch.essence.count(part) * stretch.scale) <= 1.25 * source.count(part)
            for part in parts
        )
        return held > len(parts) / 3

    def _asks_for(self, stretch: _Stretch, loop: Loop) -> bool:
        request = self._request
        copies = request.copies
        if request.marked_copies > copies and self._quotes(stretch, 5):
            copies = request.marked_copies
        # Models count badly, so a little too much is not yet a loop.
        if (copies and stretch.copies <= 1.25 * copies + 3) or stretch.size <= 1.25 * request.filler:
            return True
        unit = stretch.size / max(1, stretch.copies)
        if unit <= _SHORT_UNIT and stretch.copies <= 1.25 * request.largest:
            return True
        # Many entries may get the same answer, under their numbers or as a short label.
        answers = loop.kind == "counter" or (stretch.line_length and unit <= 3 * _SHORT_UNIT)
        if answers and request.entries >= _FEWEST_ITEMS and stretch.copies <= 1.25 * request.entries:
            return True
        if not stretch.varied:
            return False
        short, long = sorted(request.grid)
        in_rows = stretch.wordless and stretch.line_length >= short
        items = max(request.items, 2 * long if in_rows else short * long)
        return (items >= _FEWEST_ITEMS and stretch.copies <= 1.5 * items + 3) or (
            stretch.wordless
            and min(stretch.size, stretch.copies if unit <= _SHORT_UNIT else stretch.size) <= 1.5 * request.size
        )

    def _quotes(self, stretch: _Stretch, length: int) -> bool:
        """Whether many samples of the latest text, of `length` bytes, are in the prompt."""
        source = self._with_digits if stretch.wordless else self._without_digits
        return sum(probe[:length] in source for probe in stretch.probes) > len(stretch.probes) / 3

    def _has_source_of(self, stretch: _Stretch) -> bool:
        """Whether the prompt repeats something as often, and about as closely, in other words or another layout."""
        period = stretch.size / max(1, stretch.copies)
        for count, gap, wordless in self._refrains:
            if stretch.copies > 1.5 * count + 3 or gap > 4 * period + 40 or (wordless and not stretch.varied):
                continue
            # A log in a tool result must not excuse every loop, so the refrain has to be what the request is about.
            dominates = not wordless and len(self._edges) < min(3 * count * gap, _SHORT_PROMPT)
            if self._transforms or dominates or (wordless and stretch.wordless):
                return True
        return False

    @cached_property
    def _text(self) -> str:
        source, self._source = self._source, None
        try:
            text = source() if callable(source) else source or ""
            # Tool results are often JSON, and so escaped once more than the rest.
            return unescape(text)
        except Exception as error:
            # No message and no traceback, since either may quote the prompt.
            logger.error("Reading the prompt failed with %s, so this stream is judged without it", type(error).__name__)
            return ""

    @cached_property
    def _edges(self) -> str:
        return ends_of(self._text, _EDGE)

    @cached_property
    def _with_digits(self) -> bytes:
        return _essence(self._text, digits=True)

    @cached_property
    def _without_digits(self) -> bytes:
        return _essence(self._text, digits=False)

    @cached_property
    def _longest_whitespace(self) -> int:
        return max(map(len, re.findall(r"(?<!\s)\s{100,}", self._text)), default=0)

    @cached_property
    def _transforms(self) -> bool:
        return _TRANSFORM.search(self._edges) is not None

    @cached_property
    def _refrains(self) -> list[tuple[int, int, bool]]:
        """For the commonest lines and sentences: how often each comes, how far apart, and whether it has no words."""
        places: dict[bytes, list[int]] = {}
        position = 0
        for unit in _UNIT_END.split(self._edges):
            position += len(unit) + 1
            if len(unit) > 3:
                places.setdefault(_essence(unit, digits=False), []).append(position)
        common = sorted(places.items(), key=lambda item: len(item[1]), reverse=True)[:20]
        return [
            (len(at), median_low(later - earlier for earlier, later in pairwise(at)), is_wordless(unit or b"0"))
            for unit, at in common
            if len(at) > 3
        ]

    @cached_property
    def _request(self) -> _Asked:
        prompt, request = self._edges, _Asked()
        for value, before, after in _numbers(prompt):
            if _TIMES.match(after) or (_MULTIPLIED.search(before) and not re.search(r"\d ?. ?\Z", before)):
                request.marked_copies = max(request.marked_copies, value)
            # In a long prompt most numbers are facts in some document, so there a request needs its verb.
            if len(prompt) < 200 or _REQUEST.search(before) or _REQUEST.search(after):
                _read_amount(request, value, before, after)
        if len(prompt) <= _SHORT_PROMPT:
            request.items = max(request.items, *_implied_counts(prompt))
            request.largest = max((value for value, _, _ in _numbers(prompt) if not 1900 < value < 2100), default=0)
        instruction = prompt[:200] + prompt[-200:]
        if _FOR_EACH.search(instruction) or _TRANSFORM.search(instruction):
            request.entries = sum(1 for line in prompt.split("\n") if line.strip())
        return request


def _implied_counts(prompt: str) -> Iterator[int]:
    """Counts that go without saying: the days of a year, the slots of a day, the hosts of a network."""
    yield 256 if _ADDRESS.search(prompt) else 0
    yield from (_CALENDAR_ITEMS[unit] for unit in _CALENDAR.findall(prompt))
    yield from (1_440 // int(every or each) for every, each in _INTERVAL.findall(prompt))
    if re.search("daily|calendar|planner", prompt):
        yield 366


def _read_amount(request: _Asked, value: int, before: str, after: str) -> None:
    """Add to `request` what one number asks for, given the words around it."""
    same = _SAMENESS.search(_SENTENCE_END.split(before)[-1] + _SENTENCE_END.split(after)[0]) is not None
    if grid := _GRID.match(after):
        if not grid[2] and request.grid[0] * request.grid[1] < value * int(grid[1]) <= _LARGEST_GRID:
            request.grid = value, int(grid[1])
    elif _TIMES.match(after):
        request.copies = max(request.copies, value)
    elif size := _SIZE.match(after):
        characters = value * (1 if size[1] else 9 if size[2] else 1_024)
        request.size = max(request.size, characters)
        request.filler = max(request.filler, characters * (same or size[1] == "space"))
    elif not _NOT_ITEMS.match(after) and (_ITEMS.match(after) or _RANGE.search(before)):
        period = _PERIOD.match(after)
        request.items = max(request.items, value * (_PERIODS[period[1]] if period else 1))
        if (same and value >= _FEWEST_ITEMS) or _LINES.match(after):
            request.copies = max(request.copies, value)


def _numbers(prompt: str) -> Iterator[tuple[int, str, str]]:
    """Each whole number, in digits or words, with the text just before and after it on its line."""
    numbers = list(_NUMBER.finditer(prompt))
    # Thousands of numbers are data, and the request stands before or after them.
    del numbers[_MOST_NUMBERS // 2 : -_MOST_NUMBERS // 2]
    for found in numbers:
        before = prompt[max(0, found.start() - 160) : found.start()].rpartition("\n")[2]
        after = prompt[found.end() : found.end() + 80].partition("\n")[0]
        yield value_of(found[0]), before, after


def _highest_count(plain: str) -> int:
    """How far the numbers in `plain` count up from 1, whatever stands between them."""
    reached = 0
    for number in re.findall("[0-9]{1,7}", plain):
        reached += int(number) == reached + 1
    return reached


def _essence(plain: str, digits: bool) -> bytes:
    """What a copy keeps, whatever its layout."""
    return plain.encode("utf-8", "replace").translate(None, _LAYOUT if digits else _LAYOUT + _DIGITS).lower()

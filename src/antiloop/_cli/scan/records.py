"""Parse JSON Lines and JSON one record at a time, so that memory follows the record and not the file."""

import json
import re
from collections.abc import Iterator

from antiloop._cli.scan.items import Problem, Record
from antiloop._cli.scan.source import BAD_BYTES, has_bad_bytes

RECORD_LIMIT = 64_000_000

# Not strict: a raw tab in a string harms nothing.
_DECODER = json.JSONDecoder(strict=False)
_VISIBLE = re.compile(r"[^\s\ufeff]")
# A value that stops this close to the end of what has been read may go on in the next block.
_LONGEST_TOKEN = 32


def json_lines(blocks: Iterator[str]) -> Iterator[Record | Problem]:
    """A bad line is reported, and the next is read."""
    for number, line in enumerate(_lines(blocks), 1):
        if line is None:
            yield Problem(_too_long(), number)
        elif has_bad_bytes(line):
            yield Problem(BAD_BYTES, number)
        elif start := _VISIBLE.search(line):
            try:
                # Joined files leave byte-order marks at the start of lines. Spaces keep the column numbers right.
                yield Record(number, _DECODER.decode(" " * start.start() + line[start.start() :]))
            except (ValueError, RecursionError) as error:
                column = f" at column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
                yield Problem(_invalid(error) + column, number)


def _lines(blocks: Iterator[str]) -> Iterator[str | None]:
    """Yields None for a line as soon as it passes the limit, and skips the rest of it."""
    parts: list[str] = []
    length = 0
    for block in blocks:
        for index, piece in enumerate(block.split("\n")):
            if index:
                if length <= RECORD_LIMIT:
                    yield "".join(parts)
                parts, length = [], 0
            if length <= RECORD_LIMIT:
                parts.append(piece)
                length += len(piece)
                if length > RECORD_LIMIT:
                    parts = []
                    yield None
    if parts:
        yield "".join(parts)


def json_document(blocks: Iterator[str]) -> Iterator[Record | Problem]:
    """The items of a top-level array, or the top-level values. Nothing marks a place to resume after an error."""
    cursor = _Cursor(blocks)
    try:
        while cursor.peek():
            if not cursor.take("["):
                yield cursor.record()
            elif not cursor.take("]"):
                yield cursor.record()
                while not cursor.take("]"):
                    if not cursor.take(","):
                        raise _Unreadable("invalid JSON: expected ',' or ']'")
                    yield cursor.record()
    except _Unreadable as error:
        yield Problem(f"{error}; the rest of the file was not scanned", cursor.line)


class _Unreadable(Exception):
    pass


class _Cursor:
    """A position in JSON text that is read as far as needed."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks = blocks
        self._text = ""
        self._position = 0
        self.line = 1

    def peek(self) -> str:
        """Move to the next visible character and return it, or "" at the end."""
        while not (found := _VISIBLE.search(self._text, self._position)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self._position += 1
        return found

    def record(self) -> Record:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                if not ((self._near_end(error.pos) or error.msg.startswith("Unterminated")) and self._read_more()):
                    self._move(error.pos)
                    raise _Unreadable(_invalid(error)) from None
            except (ValueError, RecursionError) as error:
                raise _Unreadable(_invalid(error)) from None
            else:
                if not (self._near_end(end) and self._read_more()):
                    break
        if has_bad_bytes(self._text[self._position : end]):
            raise _Unreadable(BAD_BYTES)
        record = Record(self.line, value)
        self._move(end)
        return record

    def _near_end(self, position: int) -> bool:
        return len(self._text) - position < _LONGEST_TOKEN

    def _move(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double what is held, so that parsing a long record again and again stays linear."""
        held = len(self._text) - self._position
        if held > RECORD_LIMIT:
            raise _Unreadable(_too_long())
        more, length = [], held
        for block in self._blocks:
            more.append(block)
            length += len(block)
            if length > min(2 * held, RECORD_LIMIT):
                break
        if more:
            self._text, self._position = "".join([self._text[self._position :], *more]), 0
        return bool(more)


def _too_long() -> str:
    return f"a record is longer than the limit of {RECORD_LIMIT:,} characters"


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}"
    return "JSON nested too deeply" if isinstance(error, RecursionError) else "invalid JSON: a number is too long"

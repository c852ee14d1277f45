"""Turn folders into files, and files into records.

A file is read as blocks of text. Its suffix and its first block decide the format. Each format's reader yields one
record at a time, so that memory follows the largest record and not the file. A record that cannot be read becomes a
`Problem`, and reading goes on wherever the format marks a place to resume.
"""

import codecs
import csv
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import chain, islice
from typing import Any, Literal

import ijson  # type: ignore[import-untyped]

Format = Literal["text", "jsonl", "json", "csv", "tsv"]

STDIN = "-"
BLOCK = 65_536
RECORD_LIMIT = 64_000_000
"""Characters in one record."""
DEPTH_LIMIT = 500
MAX_EXPANSION = 200
EXPANSION_ALLOWANCE = 128_000_000
"""Characters that a compressed file may give beyond `MAX_EXPANSION` times its size."""
_READ_AHEAD = 3 * BLOCK
"""Bytes that may have been read and not yet decompressed."""

TOO_DEEP = "JSON nested too deeply"
_BAD_BYTES = "not text in the expected encoding; name its encoding with --encoding, or convert it to JSON Lines or CSV"
_LONG_NUMBER = "invalid JSON: a number is too long"
_REST_UNREAD = "; the rest of the file was not scanned"


@dataclass(slots=True)
class Record:
    """A JSON value or a table's row, and the line on which it starts."""

    line: int
    value: Any
    path: str = ""
    """Which row it is, in a JSON value that holds a whole table."""


@dataclass(slots=True)
class PlainText:
    """A file that is one output."""

    blocks: Iterator[str]


@dataclass(slots=True)
class Problem:
    """Input that could not be scanned."""

    message: str
    line: int | None = None


class Unreadable(Exception):
    """Ends the reading of a file."""


# Folders

_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".ico", ".mp3", ".wav", ".mp4")


def files_in(folder: str, leave_out: Callable[[str], None]) -> Iterator[tuple[str, Problem | None]]:
    """Every file below a folder, in order of name. `leave_out` is told of hidden entries and of media."""
    errors: list[OSError] = []
    visited = {os.path.realpath(folder)}

    def is_wanted(path: str) -> bool:
        if os.path.basename(path).startswith(".") or (path.lower().endswith(_MEDIA) and not os.path.isdir(path)):
            leave_out(path)
            return False
        # A link may lead back up, or to a file that is read under its own name too.
        is_new = (real := os.path.realpath(path)) not in visited
        visited.add(real)
        return is_new

    for parent, folders, names in os.walk(folder, onerror=errors.append, followlinks=True):
        folders[:] = [name for name in sorted(folders) if is_wanted(os.path.join(parent, name))]
        for path in filter(is_wanted, (os.path.join(parent, name) for name in sorted(names))):
            # Opening a named pipe would wait for a writer.
            yield path, None if os.path.isfile(path) else Problem("not a regular file")
    for error in errors:
        yield error.filename, Problem(error.strerror or str(error))


# Bytes to text


class _Counted(io.RawIOBase):
    """Counts the bytes that are read, since a pipe cannot tell its position."""

    def __init__(self, source: Any, advance: Callable[[int], None]) -> None:
        self._source, self._advance = source, advance
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._source.readinto(buffer)
        self.count += size
        self._advance(size)
        return size


def _blocks(name: str, encoding: str, advance: Callable[[int], None], problems: list[Problem]) -> Iterator[str]:
    """Line endings become `\\n`. A failure is added to `problems`, so that the text before it is still scanned."""
    # A bad byte is kept as a surrogate, so that one bad line need not end the scan.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True)
    held: list[str] = []
    length = 0
    try:
        with nullcontext(sys.stdin.buffer) if name == STDIN else open(name, "rb") as source:
            counted = _Counted(source, advance)
            buffered = io.BufferedReader(counted, BLOCK)
            stream = gzip.GzipFile(fileobj=buffered) if buffered.peek(2).startswith(b"\x1f\x8b") else buffered
            while data := stream.read1(BLOCK):
                held.append(decoder.decode(data))
                length += len(data)
                # Text that expands suspiciously is held back, so that a bomb is refused before any time goes into it.
                if stream is buffered or (excess := length - MAX_EXPANSION * (counted.count - _READ_AHEAD)) <= 0:
                    yield from held
                    held = []
                elif excess > EXPANSION_ALLOWANCE + MAX_EXPANSION * _READ_AHEAD:
                    limit = f"it expands to more than {MAX_EXPANSION} times its size"
                    raise Unreadable(f"{limit}; if that is as it should be, decompress it first")
            held.append(decoder.decode(b"", final=True))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        problems.append(Problem(f"damaged gzip data: {error}"))
    except OSError as error:
        problems.append(Problem(error.strerror or str(error)))
    except UnicodeError:
        problems.append(Problem(_BAD_BYTES))
    yield from held


_BAD_BYTE = re.compile(r"[\udc80-\udcff]")


def _has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _BAD_BYTE.search(text) is not None


def _lines(blocks: Iterator[str]) -> Iterator[str | None]:
    """Yields None for a line as soon as it passes the limit, and skips the rest of it."""
    parts: list[str] = []
    length = 0
    for block in blocks:
        first, *others = block.split("\n")
        if length <= RECORD_LIMIT:
            parts.append(first)
            length += len(first)
            if length > RECORD_LIMIT:
                parts = []
                yield None
        if others:
            line, parts = "".join(parts), [others.pop()]
            if length <= RECORD_LIMIT:
                yield line
            yield from others
            length = len(parts[0])
    if last := "".join(parts):
        yield last


def _too_long() -> str:
    return f"a record is longer than the limit of {RECORD_LIMIT:,} characters"


# Choosing the format

_SUFFIX = re.compile(r"(\.[a-z]+)?(?:[.-][\d-]+)*(?:\.gz)?$")
"""The suffix that says what a file holds comes before those of rotation and compression."""
_LINES_COMPARED = 5
_ARRAY_START = re.compile(r'\s*\[\s*[\[{"\]]')
_OBJECT_START = re.compile(r'\s*\{\s*["}]')
_RECORD_LINE = re.compile(r'(?:\[ ?)?\{ ?".*[\]}]\s*$')


@dataclass(frozen=True)
class Reader:
    """How the user has asked for files to be read."""

    encoding: str
    format: Format | None
    has_field: bool
    rank_column: Callable[[str], int]
    """How likely a column of this name is to hold the output, which tells a table's header from other lines."""

    def read(self, name: str, advance: Callable[[int], None]) -> Iterator[Record | PlainText | Problem]:
        """`advance` is told of the bytes as they are read. This and `PlainText.blocks` may raise `Unreadable`."""
        problems: list[Problem] = []
        blocks, head = _blocks(name, self.encoding, advance, problems), ""
        while len(head) < BLOCK and (block := next(blocks, None)) is not None:
            head += block
        # UTF-16 without a byte-order mark is valid UTF-8, in which every other character is a null.
        if 4 * head.count("\0") > len(head) and head.strip("\0"):
            raise Unreadable(_BAD_BYTES)
        head = head.removeprefix("\ufeff")
        blocks = chain([head], blocks)
        match self.format or self._guess_format(name, head):
            case "text":
                yield PlainText(map(_checked, blocks))
            case "jsonl":
                yield from _json_lines(blocks)
            case "json":
                yield from _json_document(blocks)
            case table:
                yield from _rows(blocks, self._find_header(head) or _first_row(head, table))
        yield from problems

    def _guess_format(self, name: str, head: str) -> Format:
        """Go mostly by the first lines, since JSON and JSON Lines often bear each other's suffix."""
        found = _SUFFIX.search(os.path.basename(name).lower())
        suffix = found and found[1]
        if suffix in (".txt", ".md") and not self.has_field:
            return "text"
        if suffix in (".csv", ".tsv") and not _OBJECT_START.match(head):
            return "csv" if suffix == ".csv" else "tsv"
        first, *rest = list(islice(filter(str.strip, head.split("\n")), _LINES_COMPARED)) or [""]
        # The first line may be the bad one, as in a log that was cut by size.
        if 2 * sum(bool(_RECORD_LINE.match(line)) for line in rest) > len(rest):
            return "jsonl"
        if _ARRAY_START.match(head):
            # An array on one line goes to the reader that takes it an item at a time.
            return "jsonl" if rest and first.rstrip().endswith("]") else "json"
        if suffix in (".jsonl", ".ndjson"):
            return "jsonl"
        if _OBJECT_START.match(head):
            return "jsonl" if not rest or first.rstrip().endswith("}") else "json"
        if suffix == ".json":
            return "json"
        if (header := self._find_header(head)) and (self.has_field or _starts_a_table(header, head)):
            return "csv"
        return "jsonl" if self.has_field else "text"

    def _find_header(self, head: str) -> "_Header | None":
        """Of the first lines, the one that looks most like a header. A title and notes may stand above it."""
        best, best_rank = None, (0, False)
        for number, line in enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES], 1):
            header = _split_header(line, number, _DELIMITERS)
            names = list(filter(None, header.names))
            likeness = max(map(self.rank_column, names), default=0)
            if likeness and (rank := (likeness, len(names) > 1)) > best_rank:
                best, best_rank = header, rank
            # What stands above the header is not scanned, so it must be too short to loop.
            if len(line) > _LONGEST_TITLE:
                break
        return best


def _checked(block: str) -> str:
    if _has_bad_bytes(block):
        raise Unreadable(_BAD_BYTES)
    return block


# JSON Lines and JSON

# Not strict: a raw tab in a string harms nothing.
_DECODER = json.JSONDecoder(strict=False)
# Joined files leave byte-order marks at the start of lines, and a crash may leave nulls.
_PADDING = " \t\ufeff\0"


def _records(line: int, value: Any) -> list[Record]:
    """pandas' `to_json` writes a whole table as one object: by column, by row number, or as lists of cells."""
    rows: dict[str, Any] = {}
    if type(value) is dict and type(head := next(iter(value.values()), None)) is dict:
        is_grid = all(type(part) is dict and part.keys() == head.keys() for part in value.values())
        if is_grid and all(map(str.isdigit, value)):
            rows = value
        elif is_grid and all(map(str.isdigit, head)):
            rows = {number: {name: column[number] for name, column in value.items()} for number in head}
    elif type(value) is dict and "columns" in value and value.keys() <= {"columns", "index", "data"}:
        with suppress(KeyError, TypeError, ValueError):
            names = [str(name) for name in value["columns"]]
            rows = {f"data.{at}": dict(zip(names, cells, strict=True)) for at, cells in enumerate(value["data"])}
    return [Record(line, row, path) for path, row in rows.items()] if rows else [Record(line, value)]


def _json_lines(blocks: Iterator[str]) -> Iterator[Record | Problem]:
    for number, line in enumerate(_lines(blocks), 1):
        if line is None:
            yield Problem(_too_long(), number)
        elif _has_bad_bytes(line):
            yield Problem(_BAD_BYTES, number)
        elif (text := line.lstrip(_PADDING)) and not text.isspace():
            try:
                value = _DECODER.decode(text)
            except json.JSONDecodeError as error:
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                yield Problem(f"invalid JSON: {cause} at column {error.colno + len(line) - len(text)}", number)
            except ValueError:
                yield Problem(_LONG_NUMBER, number)
            except RecursionError:
                yield Problem(TOO_DEEP, number)
            else:
                yield from _records(number, value)


# Python's `json.dump` writes both of these, and ijson refuses them. Only a key can end in a letter and a bare quote.
_NOT_A_NUMBER = re.compile(r'(?<=\w)(": ?)(?:NaN|-?Infinity)')
_LONE_SURROGATE = re.compile(r"\\u(?<!\\u[dD][89abAB]..\\u)[dD][c-fC-F]..")


def _json_document(blocks: Iterator[str]) -> Iterator[Record | Problem]:
    """The items of a top-level array, or the top-level values. Nothing marks a place to resume after an error.

    ijson reports no positions, so it is given a line at a time.
    """
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    builder, in_array = ijson.ObjectBuilder(), False
    depth = length = 0
    line = start = 1
    for piece in chain(_pieces(blocks), [None]):
        failure = None
        try:
            if piece is None:
                parser.close()
            elif (length := length + len(piece)) > RECORD_LIMIT + 2 * BLOCK:
                failure = _too_long()
            elif _has_bad_bytes(piece):
                failure = _BAD_BYTES
            elif piece:
                parser.send(piece.encode(errors="replace"))
        except (SystemError, ArithmeticError):
            # ijson does not check Python's refusal of such a number, and leaves a broken event behind.
            events.clear()
            failure = _LONG_NUMBER
        except (ijson.JSONError, ValueError) as error:
            # Its further lines quote the input.
            failure = "invalid JSON: " + str(error).partition("\n")[0].rpartition(": ")[2].rstrip(".")
        for event, value in events:
            if not depth:
                if event == "end_array" or (event == "start_array" and not in_array):
                    in_array = not in_array
                    continue
                builder, start = ijson.ObjectBuilder(), line
            builder.event(event, float(value) if type(value) is Decimal else value)
            if event in ("start_map", "start_array"):
                if (depth := depth + 1) > DEPTH_LIMIT:
                    failure = TOO_DEEP
                    break
            elif event in ("end_map", "end_array"):
                depth -= 1
            if not depth:
                length = 0
                yield from _records(start, builder.value)
        events.clear()
        if failure:
            with suppress(ijson.JSONError, ValueError, SystemError, ArithmeticError):
                parser.close()
            yield Problem(failure + _REST_UNREAD, line)
            return
        line += bool(piece and piece[-1] == "\n")


def _pieces(blocks: Iterator[str]) -> Iterator[str]:
    """The lines, with long ones in parts that end after a brace or a comma.

    ijson starts again on a string that it has had only a part of, so a part is at least as long as that string so far.
    """
    held: list[str] = []
    length = unfinished = 0
    for block in chain(blocks, [None]):
        held.append(block or "")
        length += len(held[-1])
        if block is not None and length <= unfinished:
            continue
        text = "".join(held)
        end = len(text) if block is None else (max(map(text.rfind, "\n},")) + 1 or len(text))
        text, held = text[:end], [text[end:]]
        length = len(held[0])
        has_new_object = '{"' in text or "\n" in text
        unfinished = 0 if has_new_object else min(unfinished + len(text), RECORD_LIMIT // 8)
        if "NaN" in text or "Infinity" in text:
            text = _NOT_A_NUMBER.sub(r"\1null", text)
        text = _LONE_SURROGATE.sub(r"\\ufffd", text).replace("\n\ufeff", "\n")
        yield from io.StringIO(text) if "\n" in text else [text]


# CSV and TSV

_DELIMITERS = ",\t;|"
_TITLE_LINES = 10
_LONGEST_TITLE = 200
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[\s-]+")


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool
    """Whether a space follows each delimiter, and so is no part of the cell."""


def column_name(title: str) -> str:
    """`Finish Reason` and `finishReason` are both `finish_reason`."""
    return _WORD_BREAK.sub("_", title.strip().strip('\ufeff"')).lower()


def _split_header(line: str, number: int, delimiters: str) -> _Header:
    splits = {delimiter: next(csv.reader([line[:BLOCK]], delimiter=delimiter)) for delimiter in delimiters}
    delimiter = max(splits, key=lambda delimiter: len(splits[delimiter]))
    titles = splits[delimiter]
    is_spaced = len(titles) > 1 and all(title.startswith(" ") for title in titles[1:])
    return _Header(number, delimiter, [column_name(title) for title in titles], is_spaced)


def _first_row(head: str, table: Format) -> _Header:
    """The header of a table in which no column is known, so that the user can be told which there are."""
    lines = enumerate(head.split("\n"), 1)
    number, line = next(((number, line) for number, line in lines if line.strip(_DELIMITERS + " ")), (1, ""))
    return _split_header(line, number, "\t" if table == "tsv" else _DELIMITERS)


def _starts_a_table(header: _Header, head: str) -> bool:
    """Prose has commas too, so without a suffix it takes a first line of short names and a row to match."""
    names = header.names
    words = 2 if f"{header.delimiter} " in head.partition("\n")[0] else 6
    is_header = len(set(names)) == len(names) > 1 and all(name.count("_") < words for name in names)
    if not is_header or header.line > 1 or header.delimiter == "|":
        return False
    lines = io.StringIO(head[:BLOCK])
    row = next(filter(None, islice(csv.reader(lines, delimiter=header.delimiter), 1, None)), [])
    return len(row) == len(names) or (len(row) < len(names) and lines.tell() == BLOCK)


def _rows(blocks: Iterator[str], header: _Header) -> Iterator[Record | Problem]:
    length = 0

    def bounded_lines() -> Iterator[str]:
        nonlocal length
        for line in islice(_lines(blocks), header.line, None):
            if line is None or (length := length + len(line) + 1) > RECORD_LIMIT:
                raise Unreadable(_too_long())
            yield line + "\n"

    names: dict[str, None] = {}
    for index, name in enumerate(header.names, 1):
        names[f"{name}_{index}" if name in names else name] = None
    # With one column a comma separates nothing, and people do not quote it.
    delimiter = "\x1f" if len(names) == 1 else header.delimiter
    # Without `strict`, a quote that is never closed would swallow the following rows unnoticed.
    rows = csv.reader(bounded_lines(), delimiter=delimiter, skipinitialspace=header.is_spaced, strict=True)
    earlier_limit = csv.field_size_limit(RECORD_LIMIT)
    try:
        while True:
            line, length = header.line + rows.line_num + 1, 0
            try:
                cells = next(rows)
            except StopIteration:
                return
            except Unreadable as error:
                yield Problem(f"{error}{_REST_UNREAD}", line)
                return
            except csv.Error as error:
                yield Problem(f"invalid row: {error}; put a cell in quotes, and double each quote within it", line)
                continue
            if not any(map(str.strip, cells)):
                continue
            if any(map(_has_bad_bytes, cells)):
                yield Problem(_BAD_BYTES, line)
            elif any(map(str.strip, cells[len(names) :])) or any(header.names[len(cells) :]):
                yield Problem(f"the header has {len(names)} columns, and this row has {len(cells)}", line)
            # Joined files repeat the header.
            elif (
                column_name(cells[0][:_LONGEST_TITLE]) != header.names[0] or [*map(column_name, cells)] != header.names
            ):
                yield Record(line, dict(zip(names, cells, strict=False)))
    finally:
        csv.field_size_limit(earlier_limit)

"""Scan one file, whatever its format."""

from collections.abc import Iterator
from itertools import chain

from antiloop._cli.scan.check import check
from antiloop._cli.scan.formats import Format, guess_format
from antiloop._cli.scan.items import Output, Problem, Scanned
from antiloop._cli.scan.outputs import outputs_of
from antiloop._cli.scan.records import json_document, json_lines
from antiloop._cli.scan.source import BAD_BYTES, has_bad_bytes
from antiloop._detection.policy import Policy


def scan_file(
    name: str, blocks: Iterator[str], policy: Policy, *, file_format: Format | None, field: str | None
) -> Iterator[Scanned | Problem]:
    """Yields something for every file, so that one with nothing to read cannot pass as clean."""
    silent = True
    try:
        for item in _outputs(name, blocks, file_format, field):
            result = item if isinstance(item, Problem) else check(item, policy)
            if isinstance(result, Problem) or result.chars:
                silent = False
                yield result
    except OSError as error:
        yield Problem(error.strerror or str(error))
    except UnicodeError:
        yield Problem(BAD_BYTES)
    else:
        if silent:
            yield Problem("no model output in this file")


def _outputs(
    name: str, blocks: Iterator[str], file_format: Format | None, field: str | None
) -> Iterator[Output | Problem]:
    head = next(blocks, "")
    file_format = file_format or guess_format(name, head, has_field=field is not None)
    blocks = chain([head], blocks)
    if file_format == "text":
        yield Output(map(_decoded, blocks))
        return
    for record in json_lines(blocks) if file_format == "jsonl" else json_document(blocks):
        yield from [record] if isinstance(record, Problem) else outputs_of(record, field)


def _decoded(block: str) -> str:
    if has_bad_bytes(block):
        raise UnicodeError
    return block

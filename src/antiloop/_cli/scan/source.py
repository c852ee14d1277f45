"""Read a file, or standard input, as blocks of text."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext

STDIN = "-"
BLOCK = 65_536

# Decoding keeps a bad byte as a surrogate, so that one bad line need not end the scan.
_BAD_BYTE = re.compile(r"[\udc80-\udcff]")
BAD_BYTES = "not text in the expected encoding; decompress the file, or name its encoding with --encoding"


def read_blocks(name: str, encoding: str, advance: Callable[[int], None]) -> Iterator[str]:
    """Line endings become `\\n`. `advance` is told roughly how many bytes each block took."""
    with nullcontext(sys.stdin.buffer) if name == STDIN else open(name, "rb") as binary:
        text = io.TextIOWrapper(binary, encoding, errors="surrogateescape")
        position = 0
        try:
            while block := text.read(BLOCK):
                reached = binary.tell() if binary.seekable() else position + len(block)
                advance(reached - position)
                position = reached
                yield block
        finally:
            text.detach()  # or it would close standard input


def has_bad_bytes(text: str) -> bool:
    return not text.isascii() and _BAD_BYTE.search(text) is not None

"""Tell plain text, JSON Lines and JSON apart."""

import re
from pathlib import PurePath
from typing import Literal

Format = Literal["text", "jsonl", "json"]

_LINES_COMPARED = 5
_ARRAY_START = re.compile(r'\s*\[\s*[\[{"\]]')
_OBJECT_START = re.compile(r'\s*\{\s*["}]')
_RECORD_LINE = re.compile(r'(?:\[ ?)?\{ ?".*[\]}]\s*$')


def guess_format(name: str, head: str, *, has_field: bool) -> Format:
    """Go mostly by the first lines, since JSON and JSON Lines often bear each other's suffix."""
    suffix = PurePath(name).suffix.lower()
    if suffix in (".txt", ".md") and not has_field:
        return "text"
    first, *rest = [line for line in head.split("\n") if line.strip()][:_LINES_COMPARED] or [""]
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
    return "jsonl" if has_field else "text"

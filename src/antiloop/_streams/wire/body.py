"""Reading a streamed response body as it goes by."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import from_json

from antiloop._service.watch import Watch
from antiloop._streams.readers import read

LINE_LIMIT = 32 * 1024 * 1024


class Body:
    """Every supported API sends one JSON document a line: bare for Ollama, behind `data:` for the others."""

    def __init__(self, watch: Watch, decode: Callable[[bytes], Any] | None, *, reasoning_only: bool) -> None:
        self._watch = watch
        self._decode = decode
        self._reasoning_only = reasoning_only
        self._unfinished = bytearray()
        self.culprit: Any = None
        """The document that completed the first loop."""

    def feed(self, data: bytes) -> None:
        if self._decode is None:
            self._split(data)
        else:
            decoded = self._decode(data)
            for piece in [decoded] if isinstance(decoded, bytes) else decoded:
                self._split(piece)

    def _split(self, data: bytes) -> None:
        whole, newline, rest = data.rpartition(b"\n")
        if newline:
            if self._unfinished:
                whole = bytes(self._unfinished) + whole
                self._unfinished.clear()
            if not self._reasoning_only or b'"reasoning' in whole or b".reasoning" in whole or b'"thinking"' in whole:
                self._read(whole.split(b"\n"))
        if rest:
            self._unfinished += rest
            if len(self._unfinished) > LINE_LIMIT:
                self._unfinished.clear()
                self._watch.warn(f"A line of a streamed response is over {LINE_LIMIT >> 20} MiB and goes unchecked.")

    def _read(self, lines: Iterable[bytes]) -> None:
        watch = self._watch
        for line in lines:
            if line.startswith(b"data:"):
                line = line[5:]
            elif not line.startswith(b"{"):
                continue
            try:
                document = from_json(line)
            except ValueError:
                document = _read_leniently(line)
            if not read(document, watch) and not self._reasoning_only:
                watch.warn("Part of a streamed response is in a format that antiloop cannot read and goes unchecked.")
            if watch.hits and self.culprit is None:
                self.culprit = document


def _read_leniently(line: bytes) -> Any:
    """The fast parser refuses lone surrogates, which the SDKs accept."""
    try:
        return None if line.strip() in (b"[DONE]", b"") else json.loads(line)
    except (ValueError, RecursionError):
        return line

"""Reading a streamed response body as it goes by."""

import json
from collections.abc import Callable
from typing import Any

from pydantic_core import from_json

from antiloop._service.log import log_fault
from antiloop._service.watch import Watch
from antiloop._streams.readers import read

LINE_LIMIT = 32 * 1024 * 1024
_BATCH = 16
_SIZE_MARGIN = 20
_TOKEN_EVENT_LIMIT = 512


class Body:
    """Every supported API sends one JSON document a line: bare for Ollama, behind `data:` for the others."""

    def __init__(self, watch: Watch, decompress: Callable[[bytes], Any] | None, marker: bytes | None) -> None:
        """With a `marker`, only the lines that contain it are read."""
        self._watch = watch
        self._decompress = decompress
        self._marker = marker
        self._unfinished = bytearray()
        self.culprit: Any = None
        """The document that completed the first loop."""

    @property
    def feed(self) -> Callable[[bytes], None]:
        return self._feed_compressed if self._decompress else self._feed

    def _feed_compressed(self, data: bytes) -> None:
        if self._decompress is None:
            return
        try:
            plain = self._decompress(data)
            for piece in [plain] if isinstance(plain, bytes) else plain:
                self._feed(piece)
        except Exception as error:  # The SDK meets the same bytes next, and has its own error for them.
            log_fault("Decompressing a streamed response", error)
            self._decompress = None

    def _feed(self, data: bytes) -> None:
        marker, watch = self._marker, self._watch
        if marker and not self._unfinished and data[-1:] == b"\n" and data.find(marker) < 0:
            return
        lines = data.split(b"\n")
        rest = lines.pop()
        if self._unfinished and lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        for line in lines:
            if line[:5] == b"data:":
                line = line[5:]
            elif line[:1] != b"{":
                continue
            if marker and line.find(marker) < 0:
                continue
            try:
                document = from_json(line)
            except ValueError:
                document = _read_leniently(line)
            if not read(document, watch) and not marker:
                watch.warn("Part of a streamed response is in a format that antiloop cannot read and goes unchecked.")
            if watch.hits and self.culprit is None:
                self.culprit = document
        if rest:
            self._unfinished += rest
            if len(self._unfinished) > LINE_LIMIT:
                self._unfinished.clear()
                watch.warn(f"A line of a streamed response is over {LINE_LIMIT >> 20} MiB and goes unchecked.")


def in_batches(feed: Callable[[bytes], None]) -> Callable[[bytes], None]:
    """Parse a run of token events together, which is cheaper than one by one between the SDK's own work.

    Tokens come in reads of about one size. Any other read, such as the end of the answer, is parsed at once with all
    that was held, so nothing is left unchecked by the time the SDK learns that the answer is complete.
    """
    held: list[bytes] = []
    usual = 0

    def feed_later(data: bytes) -> None:
        nonlocal usual
        held.append(data)
        if len(held) == _BATCH or not -_SIZE_MARGIN < len(data) - usual < _SIZE_MARGIN or data[-1:] != b"\n":
            usual = len(data) if len(data) < _TOKEN_EVENT_LIMIT else 0
            batch = b"".join(held)
            held.clear()
            feed(batch)

    return feed_later


def _read_leniently(line: bytes) -> Any:
    """The fast parser refuses lone surrogates, which the SDKs accept."""
    try:
        return None if line.strip() in (b"[DONE]", b"") else json.loads(line)
    except (ValueError, RecursionError):
        return line

"""Splitting a response's body into its events, each with the very bytes that it came as."""

import json
import re
from typing import Any

from pydantic_core import from_json

from antiloop._detection.policy import ChannelName

DONE = "[DONE]"

Frame = tuple[bytes, Any]
"""An event's bytes, and its document: None for a comment, and the text itself if it is not JSON."""


def parse(data: str | bytes) -> Any:
    try:
        return from_json(data)
    except (ValueError, TypeError):
        try:
            return json.loads(data)  # The fast parser refuses lone surrogates, which the SDKs accept.
        except (ValueError, RecursionError):
            return data.strip() or None


class Framer:
    def __init__(self, decoder: Any) -> None:
        """`decoder` takes the lines of server-sent events. Without one, each line is a document."""
        self._decoder = decoder
        self._event: list[bytes] = []
        self._line = bytearray()
        self._ends_in_return = False
        self.pending = 0
        """How many bytes have come since the last event."""

    def feed(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        if self._ends_in_return and data[:1] == b"\n":
            # A read has ended between the two characters of one line end.
            self._event.append(b"\n") if self._event else frames.append((b"\n", None))
            data = data[1:]
        self._ends_in_return = data[-1:] == b"\r"
        self.pending += len(data)
        lines = data.splitlines(keepends=True)
        rest = lines.pop() if lines and data[-1] not in b"\r\n" else b""
        if self._line and lines:
            lines[0], self._line = bytes(self._line) + lines[0], bytearray()
        self._line += rest
        for line in lines:
            if self._decoder is None:
                frames.append((line, parse(line)))
                continue
            self._event.append(line)
            text = line.decode(errors="replace").rstrip("\r\n")
            event = self._decoder.decode(text)
            if not text:
                frames.append((b"".join(self._event), event and (DONE if event.data == DONE else parse(event.data))))
                self._event = []
        if frames:
            self.pending = len(self._line) + sum(map(len, self._event))
        return frames

    def rest(self) -> Frame:
        """What the body has ended with, if that is not a whole event. SDKs read it all the same."""
        if not (raw := b"".join((*self._event, self._line))):
            return raw, None
        documents = [document for _, document in self.feed(b"\n\n\n") if isinstance(document, dict) or document == DONE]
        return raw, documents[0] if documents else None


_PLAIN = rb'[^"\\\x00-\x1f]*+'
# Half of a surrogate pair is left out, since in a batch it would join the other half and change the text's length.
_ESCAPE = (
    rb'\\(?:["\\/bfnrt]|u(?:[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(?![dD][89a-fA-F])[0-9a-fA-F]{4}))'
)
_STRING = b"%b(?:%b%b)*+" % (_PLAIN, _ESCAPE, _PLAIN)
_TEXT_KEYS = b"content|text|delta|thinking|reasoning|reasoning_content|response"
_VARYING_KEYS = b"id|item_id|responseId|created|created_at|createTime|obfuscation|sequence_number"
_VALUES = re.compile(rb'"(?:(%b)|%b)": ?(?:"(%b)"|(\d+))' % (_TEXT_KEYS, _VARYING_KEYS, _STRING))


class Tokens:
    """Events that are byte for byte like one already parsed, except for their text, ids and times.

    Nearly all of a stream is such events. Parsing each one adds a quarter to the CPU time of a client, mostly because
    the code has left the processor's cache by the next token. So they are only matched, and are read in batches.
    """

    __slots__ = ("channel", "events", "match", "texts")

    def __init__(self, shape: bytes, channel: ChannelName) -> None:
        self.match = re.compile(shape).fullmatch
        self.channel = channel
        self.events: list[bytes] = []
        self.texts: list[bytes] = []

    @staticmethod
    def shape_of(raw: bytes, text: str) -> bytes | None:
        """The pattern of an event that has been found to carry this text and nothing else."""
        shape, texts, position = b"", [], 0
        for value in _VALUES.finditer(raw):
            key, string, _ = value.groups()
            if key and not string:
                continue
            start, end = value.span(3 if string is None else 2)
            wildcard = b"(%b)" % _STRING if key else rb"\d++" if string is None else b'[^"]*+'
            shape += re.escape(raw[position:start]) + wildcard
            texts += [string] * bool(key)
            position = end
        return shape + re.escape(raw[position:]) if len(texts) == 1 and _unescaped(texts[0]) == text else None

    def take(self) -> tuple[list[bytes], str]:
        """The events that have been matched, and their text."""
        events, texts, self.events, self.texts = self.events, self.texts, [], []
        return events, _unescaped(b"".join(texts))


def _unescaped(string: bytes) -> str:
    text = string.decode(errors="replace")
    return json.loads(f'"{text}"') if "\\" in text else text

"""Reading one HTTP response: bytes in, bytes out, and no I/O.

A driver passes the body to `feed`, stops early if `is_cut`, and otherwise calls `end`. What these return is what the
caller's stream goes on with. `CallerResponse` lasts over all the attempts, and makes one response of what they release.
"""

import copy
import json
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from antiloop._core.call import MAX_UNREAD, Call, Sink
from antiloop._core.events import Attempt, RepetitionError, recovery_note, total_usage
from antiloop._core.providers import Prefill
from antiloop._core.recovery import Recovery
from antiloop._detection.policy import ChannelName
from antiloop._drivers.internals import EventDecoder
from antiloop._errors import log_fault, logger
from antiloop._formats.base import MALFORMED, Api, Fold, Json, error_of
from antiloop._formats.framing import DONE, Frame, Framer, Tokens, parse

EVENT_LIMIT = 32 * 1024 * 1024
HEARTBEAT_SECONDS = 0.25
BATCH = MAX_UNREAD // 3
"""How many characters of plain tokens are read at a time while echoes are held back, and otherwise twice as many."""
_UNSEEN_BATCH = 128
_SHAPES_TRIED = 12

_latest_shapes: dict[Api, tuple[bytes, ChannelName]] = {}
"""The next response most likely has the same one, which spares it the learning."""

Decompress = Callable[[bytes], bytes] | None


class CallerResponse:
    """The caller's response, made of the events that have been released."""

    def __init__(self, api: Api, *, is_stream: bool, is_shown: bool) -> None:
        """Until something `is_shown`, the answer may yet start again."""
        self.api, self.is_stream, self.is_shown = api, is_stream, is_shown
        self.server: str | None = None
        self.is_malformed = False
        self.restart()

    def restart(self) -> None:
        self.splice = self.api.splice(self.api)
        self.fold: Fold | None = None
        self._unsent: list[bytes] = []

    def resume(self, cut: list[Attempt]) -> None:
        self.splice.resume(total_usage(cut), recovery_note(cut))

    def write(self, frames: list[Frame], *, is_cut: bool = False) -> bytes:
        for raw, document in frames:
            try:
                if type(document) is not dict:
                    self._unsent += [raw] * self.is_stream
                elif self.splice.note is None:
                    self._add(document, raw)
                else:
                    for rewritten in self.splice.rewrite(document):
                        self._add(rewritten, b"")
            except MALFORMED:
                self._unsent += [raw] * self.is_stream
                self.is_malformed = True
        if is_cut and not self.is_shown:
            return b""
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)

    def _add(self, document: Json, raw: bytes) -> None:
        self.splice.sent(document)
        if self.is_stream:
            self._unsent.append(raw or self.api.encode(document))
        else:
            self.fold = self.fold or self.api.fold(self.server)
            self.fold.add(document)

    def heartbeat(self, held: Any) -> bytes:
        with suppress(*MALFORMED):
            if self.is_stream and (heartbeat := self.splice.heartbeat(held)):
                return self.api.encode(heartbeat)
        return b""


class Reply:
    """A response that cannot be read, and is passed on as it comes."""

    def __init__(self, api: Api, call: Call, status: int, decompress: Decompress, meet: Callable[[Json], None]) -> None:
        """`meet` is given the first document that belongs to an answer."""
        self.api, self.call, self.status = api, call, status
        self.is_cut = False
        self.error: RepetitionError | None = None
        self.server_error: Json | None = None
        self.has_ended = False
        """Whether the server has said that the answer is over."""
        self.active_at = time.monotonic()
        """When the server last did what would have kept an unstreamed request from timing out."""
        self._sink: Sink = call
        self._decompress = decompress
        self._meet: Callable[[Json], None] | None = meet
        self._has_warned = False

    def feed(self, data: bytes) -> bytes:
        return data

    def end(self) -> bytes:
        return b""

    def flush(self) -> bytes:
        """What is held back, when the response fails."""
        return b""

    def warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s, and goes unchecked.", problem)

    def _read(self, document: Any) -> None:
        is_known: bool | None = document is None or document == DONE
        with suppress(*MALFORMED):
            if document == DONE:
                self._sink.break_off()
            elif type(document) is dict and (error := error_of(document)):
                self.server_error, is_known = error, True
                self._sink.fail(str(error))
            elif type(document) is dict:
                if self._meet and document.get("choices") != []:
                    self._meet(document)
                    self._meet = None
                is_known = self.api.read(document, self._sink)
            self.has_ended = self.call.ending is not None
        if is_known is False:
            self.warn("Part of a response is in a format that antiloop cannot read")

    def _judge(self) -> bool:
        self.error = self.call.judge()
        self.is_cut = self.error is not None
        return self.is_cut


class WholeReply(Reply):
    """A response that is read to its end, and checked if it is an answer."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.body: list[bytes] = []
        self.document: Any = None

    def feed(self, data: bytes) -> bytes:
        self.body.append(data)
        return b""

    def end(self) -> bytes:
        with suppress(Exception):  # The SDK meets the same bytes next, and has its own error for them.
            content = b"".join(self.body)
            self.document = parse(self._decompress(content) if self._decompress else content)
        if self.status != 200:
            self.call.fail(str(self.document))
        elif isinstance(self.document, dict):
            self._read(self.document)
            self.call.break_off()
        self._judge()
        return b""


class StreamReply(Reply):
    """A stream of events. Without a `CallerResponse` it is only watched, and its own bytes are passed on."""

    def __init__(
        self,
        *args: Any,
        output: CallerResponse | None,
        recovery: Recovery[Frame] | None,
        prefill: Callable[[], Prefill | None],
    ) -> None:
        super().__init__(*args)
        self._output, self._recovery, self._prefill = output, recovery, prefill
        self._framer = self._new_framer()
        self._sent_at = time.monotonic()
        self._passes_tokens = output is None or output.is_shown
        self._tokens: Tokens | None = None
        self._batch_left = 0
        """How many more characters of tokens may be matched before they are read."""
        self._shape: bytes | None = None
        # A user's own rule may count on getting each token by itself.
        has_rules = any(policy.rules for policy in self.call.origin.policies())
        self._shapes_left = 0 if has_rules or self._decompress else _SHAPES_TRIED
        if self._shapes_left and (latest := _latest_shapes.get(self.api)):
            self._tokens = Tokens(*latest)
        self._passed: list[str] = []
        """The text of the tokens that have gone to the caller without `CallerResponse` having been told."""
        self._last_passed = b""
        if recovery:
            recovery.start(self.call)
            self._sink = recovery

    def _new_framer(self) -> Framer:
        return Framer(EventDecoder() if self.api.is_sse else None)

    def feed(self, data: bytes) -> bytes:
        tokens = self._tokens
        if tokens is None:
            return self._parse(data, is_new_shape=True)
        found = tokens.match(data)
        if found is None or self._batch_left <= 0 or len(text := found[1]) > BATCH:
            sent = self._read_tokens(tokens)
            return sent if self.is_cut else sent + self._parse(data, is_new_shape=found is None)
        tokens.texts.append(text)
        tokens.events.append(data)
        self._batch_left -= len(text)
        sent = data if self._passes_tokens else b""
        return sent if self._batch_left > 0 else sent + self._read_tokens(tokens)

    def _read_tokens(self, tokens: Tokens) -> bytes:
        sent = b""
        if tokens.events:
            events, text = tokens.take()
            self.call.deltas += len(events) - 1
            if not self._passes_tokens:
                sent = self._pass_on([(b"".join(events), self._document_with(events[-1], text))])
            elif self._recovery:
                self._recovery.add_shown(tokens.channel, text)
                self._passed.append(text)
                self._last_passed = events[-1]
            else:
                self.call.add(tokens.channel, text)
            if self.call.found:
                self._tell_output()
                sent += self._stop()
        self._size_batch(tokens)
        return sent

    def _size_batch(self, tokens: Tokens) -> None:
        if self._framer.pending or self.has_ended:
            self._batch_left = 0
        elif not self._passes_tokens:
            self._batch_left = _UNSEEN_BATCH
        elif self._recovery and self._output:
            self._batch_left = (
                self._recovery.showable_unread(tokens.channel, BATCH) if self._output.splice.note is None else 0
            )
        else:
            self._batch_left = 2 * BATCH

    def _document_with(self, event: bytes, text: str) -> Any:
        assert self._tokens
        return self.api.edit(self._framer.feed(event)[0][1], self._tokens.channel, text)

    def _tell_output(self) -> None:
        if self._passed and self._output:
            self._output.splice.sent(self._document_with(self._last_passed, "".join(self._passed)))
            self._passed, self._sent_at = [], time.monotonic()

    def _parse(self, data: bytes, *, is_new_shape: bool) -> bytes:
        self._tell_output()
        try:
            frames = self._framer.feed(self._decompress(data) if self._decompress else data)
        except Exception as error:
            if self._output:
                raise
            log_fault("Decompressing a response", error)  # The SDK meets the same bytes next, and has its own error.
            self._decompress = lambda data: b""
            return data
        deltas = self.call.deltas
        sent = self._pass_on(frames) if self._output else self._watch(frames, data)
        if is_new_shape and self._shapes_left and self.call.deltas > deltas and frames[0][0] == data:
            self._learn_shape(*frames[0])
        if self._tokens:
            self._size_batch(self._tokens)
        return sent

    def _learn_shape(self, raw: bytes, document: Any) -> None:
        """Compiling a pattern is worth it only once two events in a row have had it."""
        probe = _Probe()
        with suppress(*MALFORMED):
            if error_of(document) or not self.api.read(document, probe) or len(probe.found) != 1:
                return
            channel, text = probe.found[0]
            earlier, self._shape = self._shape, Tokens.shape_of(raw, text) if text else None
            self._shapes_left -= bool(text)
            if self._shape and self._shape == earlier and self._is_editable(document, channel, text):
                self._tokens = Tokens(self._shape, channel)
                _latest_shapes[self.api] = self._shape, channel

    def _is_editable(self, document: Json, channel: ChannelName, text: str) -> bool:
        """A batch is read as one event with all the text, so putting other text in must change nothing else."""
        edited = self.api.edit(copy.deepcopy(document), channel, "\0")
        return json.dumps(edited) == json.dumps(document).replace(json.dumps(text), json.dumps("\0"))

    def _watch(self, frames: list[Frame], data: bytes) -> bytes:
        for _, document in frames:
            self._read(document)
            if self.call.found and self._judge():
                return b""
        if self._framer.pending > EVENT_LIMIT:
            self.warn(f"An event of a streamed response is over {EVENT_LIMIT >> 20} MiB")
            self._framer = self._new_framer()
        return data

    def _pass_on(self, frames: list[Frame]) -> bytes:
        assert self._output
        output, recovery, sent = self._output, self._recovery, []
        for frame in frames:
            if frame[1] is None:  # A comment keeps a connection alive, and must not wait.
                self.active_at = time.monotonic()
                sent.append(frame[0] if output.is_stream else b"")
                continue
            self._read(frame[1])
            released = recovery.push(frame) if recovery else [frame]
            if self.call.found or (recovery and recovery.has_bad_join):
                sent.append(self._stop())
                if self.is_cut:
                    break
                released = recovery.release() if recovery else released
            if released:
                sent.append(output.write(released))
                self._sent_at = time.monotonic()
            elif time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
                sent.append(output.heartbeat(frame[1]))
                self._sent_at = time.monotonic()
        # An SDK may stop reading as soon as it has the ending.
        if recovery and self.has_ended and not self.is_cut:
            recovery.retries.succeed()
        return b"".join(sent)

    def _stop(self) -> bytes:
        """Deal with a finding or a bad join, and return the last of what is kept. An observed loop goes on."""
        recovery = self._recovery
        if recovery is None or self._output is None:
            self._judge()
        elif recovery.has_bad_join:
            self.is_cut = True
        elif finding := self.call.take_cut():
            kept, self.error = recovery.cut(finding, self._prefill())
            self.is_cut = True
            if recovery.rewinds:
                self._output.restart()
            return self._output.write(kept, is_cut=True)
        return b""

    def flush(self) -> bytes:
        sent = self._read_tokens(self._tokens) if self._tokens and not self._passes_tokens else b""
        if self.is_cut or not (self._recovery and self._output):
            return sent
        return sent + self._output.write(self._recovery.flush())

    def end(self) -> bytes:
        sent = self._read_tokens(self._tokens) if self._tokens else b""
        self._tell_output()
        raw, document = self._framer.rest()
        if document and not self.is_cut:
            sent += self._pass_on([(raw, document)]) if self._output else self._watch([(raw, document)], b"")
        if not self.is_cut and not self.server_error:
            self._sink.break_off()
            sent += self._stop()
        if self.is_cut or not (self._output and self._output.is_stream):
            return sent + self.flush()
        return sent + self.flush() + (b"" if document else raw)


class _Probe:
    """A sink that finds out whether an event is a plain token."""

    def __init__(self) -> None:
        self.found: list[tuple[ChannelName, str]] = []

    def add(self, name: ChannelName, text: str, choice: Hashable = 0) -> None:
        self.found.append((name, "" if choice else text))

    def _other(self, *args: Any, **kwargs: Any) -> None:
        self.found.append(("text", ""))

    add_arguments = note_hosted_tool = end = break_off = fail = _other

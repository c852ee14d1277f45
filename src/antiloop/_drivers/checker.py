"""What a guard does with each item of its stream, sync or async.

An item may hold chunks of several model calls. Each chunk goes to a `Call` for its model call, unless that call is
already being judged at its source.
"""

import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, get_args
from weakref import WeakSet

from antiloop import _formats as formats
from antiloop._core.call import Call, Sink
from antiloop._core.channel import Channel
from antiloop._core.events import RepetitionDetected, RepetitionError
from antiloop._core.scope import MAX_CALLS, Labels, Origin, Scope, current_scope, open_scopes
from antiloop._detection.policy import ChannelName
from antiloop._drivers import internals
from antiloop._drivers.transport import join_guard
from antiloop._errors import causes, check_choice, logger
from antiloop._formats.base import MALFORMED, Api, Request
from antiloop._formats.framing import parse

ReadChunk = Callable[[Any], str | Mapping[ChannelName, str | None] | None]

_SILENT_CHUNKS = 100
_MAX_RESPONSES = 64
_GROWTHS = 3
_REVISABLE = 16
"""How much of its text's end a parser may change, as when an escape becomes complete."""
_CHANNEL_NAMES = get_args(ChannelName)


class _Snapshots:
    """Recognises strings that each hold the whole text so far, as a JSON parser's do. Joined, they look like a loop."""

    def __init__(self) -> None:
        self.are_certain = self.are_ruled_out = False
        self._latest = ""
        self._growths = 0

    def new_part(self, text: str, is_judged: Callable[[str], bool]) -> str:
        """A short field of an answer stops growing early. It may come again and again if `is_judged` elsewhere."""
        earlier, goes_on = self._latest, text.startswith(self._latest)
        if not text or self.are_ruled_out:
            return text
        self._latest = text
        if self.are_certain:
            if goes_on or (len(earlier) > 2 * _REVISABLE and text.startswith(earlier[:-_REVISABLE])):
                return text[len(earlier) :]
            self.are_certain, self._growths = False, 1  # Another text begins, which may come in either way.
            return text
        self._growths += len(text) > len(earlier)
        self.are_certain, self.are_ruled_out = goes_on and self._growths > _GROWTHS, not goes_on
        return "" if text == earlier and is_judged(text) else text


class Checker:
    """The state of one guarded stream."""

    def __init__(self, scope: Scope, read: ReadChunk | None = None) -> None:
        if read is not None and not callable(read):
            raise TypeError(f"read must be a function of one chunk, not {type(read).__name__}")
        self.scope = scope
        self.stream: object = None
        self.is_needed = True
        """False once the rest of the stream is known to be one model call that is judged at its source."""
        self._responses: deque[Any] = deque(maxlen=_MAX_RESPONSES)
        self.read: Callable[[Any, Sink], bool] = partial(_read_with, read) if read else formats.read
        self._knows_format = read is None
        self._calls: dict[Hashable, Call] = {}
        self._snapshots: dict[Hashable, _Snapshots] = {}
        self._item: Any = None
        self._kind: Any = None
        """The type of the items that go on with `_latest`, or with a call that is judged at its source."""
        self._latest: Call | None = None
        self._text: Channel | None = None
        """Where the items go, if they are strings."""
        self._is_message = False
        self._message_id: str | None = None
        self._has_read = self._has_warned = self._has_had_text = False
        self._chunks_without_text = 0

    def start(self, stream: object) -> None:
        scope, self.stream = self.scope, stream
        scope.parent, scope.calls = scope.parent or current_scope.get(), deque(maxlen=MAX_CALLS)
        scope.own_runs = WeakSet()
        self.origin = Origin(open_scopes(scope))
        self.origin.services[0]._open(self)
        if response := internals.response_of_stream(stream):
            self._responses.append(response)
            join_guard(response, scope)
        if "langchain_core.language_models.chat_models" in sys.modules:
            from antiloop._drivers.langchain import callback  # noqa: F401  It attaches itself to calls under a guard.

    @property
    def responses(self) -> list[Any]:
        """The HTTP responses that the stream itself reads."""
        return [*self._responses, *internals.responses_under(self.stream)]

    def own(self, response: Any) -> None:
        if not any(response is known for known in self._responses):
            self._responses.append(response)

    def request(self) -> tuple[Api, Request] | None:
        """The stream's latest request, if it can be seen."""
        for response in reversed(self.responses):
            with suppress(RuntimeError, *MALFORMED):
                api, body = formats.api_at(response.request.url.path), parse(response.request.content)
                if api and api.is_generation(body):
                    return api, Request(str(response.request.url), body)
        return None

    def _prompt(self) -> str:
        found = self.request()
        if found is None and len(calls := list(self.scope.calls or ())) == 1:
            return calls[0].prompt()  # The stream's one model call is read in a task of its own.
        return found[0].prompt(found[1].body) if found else ""

    def _labels(self) -> Labels:
        found = self.request()
        return {**formats.labels_of(self._item), **({"sampling": found[0].sampling(found[1])} if found else {})}

    def new_call(self, key: Hashable = None) -> Call:
        self._has_had_text = True
        call = self._calls[key] = Call(self.origin, self._prompt, self._labels, is_source=False)
        if len(self._calls) > MAX_CALLS:
            del self._calls[oldest := next(iter(self._calls))]
            self._snapshots.pop(oldest, None)
        return call

    def check(self, item: Any) -> list[Any] | None:
        """Raises if the stream is to be cut. Returns what to pass on instead of the item, if that is not the item."""
        self._item = item
        # Nearly every item is one more chunk of the call before it, and need not be taken apart again.
        if type(item) is not self._kind or (self._is_message and (item.id != self._message_id or item.chunk_position)):
            self._check_pieces(item)
        elif call := self._latest:
            if self._text and item:
                call.append(self._text, item)
            elif not self.read(item, call):
                self._unreadable(item)
            if call.found:
                self.judge(call)
        return None

    def _check_pieces(self, item: Any) -> None:
        if type(item) is str and not item and self._has_had_text and self._knows_format:
            return  # A model that reasons sends a long run of these through a parser.
        self._kind = None
        if type(item) is RepetitionDetected:
            self._calls, self._snapshots = {}, {}  # What came so far has been discarded, and another attempt follows.
            return
        try:
            pieces = formats.pieces(item, self._calls) if self._knows_format else [(None, item, False)]
            pieces = None if pieces is None else list(pieces)
        except MALFORMED:
            pieces = None
        if pieces is None:
            self._unreadable(item)
        for key, chunk, is_last in pieces or ():
            call = None if key in self.scope.judged_runs else self._check_piece(key, chunk, is_last)
            is_settled = key not in self._snapshots or self._snapshots[key].are_ruled_out
            if chunk is item and not is_last and is_settled and (call is None or call.deltas):
                self._expect_more(item, call)
        self._has_read |= pieces is not None

    def _check_piece(self, key: Hashable, chunk: Any, is_last: bool) -> Call:
        if isinstance(chunk, str) and self._knows_format:
            chunk = self._new_text(key, chunk)
        call = self._calls.get(key) or self.new_call(key)
        if not self.read(chunk, call):
            self._unreadable(self._item)
        elif not call.channels:
            self._note_silence(call)
        if is_last:
            self._snapshots.pop(key, None)
            self._calls.pop(key).finish()
        if call.found:
            self.judge(call)
        if is_last:
            call.close()
        return call

    def _new_text(self, key: Hashable, text: str) -> str:
        snapshots = self._snapshots.get(key) or self._snapshots.setdefault(key, _Snapshots())
        were_certain = snapshots.are_certain
        new = snapshots.new_part(text, self._is_judged_at_source)
        if snapshots.are_certain and not were_certain:
            self._calls.pop(key, None)  # It has been given the first few in full.
            return text
        return new

    def _is_judged_at_source(self, text: str) -> bool:
        calls = list(self.scope.calls or ())[-1:] if self.scope.has_judged_at_source else []
        return any(text in channel.text for call in calls for channel in list(call.channels.values()))

    def _expect_more(self, item: Any, call: Call | None) -> None:
        """`call` is None if the item's call is judged at its source."""
        self._is_message = self._knows_format and hasattr(item, "additional_kwargs")
        # The type of a dict says nothing of what it holds, and only a model's own chunks say which is their last.
        if hasattr(item, "chunk_position") if self._is_message else not (self._knows_format and isinstance(item, dict)):
            self.is_needed = call is not None or not internals.is_one_model_call(self.stream)
            self._kind, self._latest, self._message_id = type(item), call, item.id if self._is_message else None
            self._text = (
                call.channels.get((0, "text")) if call and self._knows_format and isinstance(item, str) else None
            )

    def judge(self, call: Call) -> None:
        if error := call.judge():
            raise error

    def _warn(self, message: str) -> None:
        if not self._has_warned and not self.scope.has_judged_at_source:
            self._has_warned = True
            logger.warning(message)

    def _note_silence(self, call: Call) -> None:
        self._chunks_without_text += not call.tools and hasattr(self._item, "additional_kwargs")
        if self._chunks_without_text == _SILENT_CHUNKS and not self.scope.calls:
            self._warn(
                "A model sends only empty chunks. If it is reasoning, its LangChain class drops that text, so a loop "
                "in it cannot be seen from here. To watch it, give the model a guarded HTTP client, as in "
                "ChatOpenAI(http_async_client=antiloop.http.guard_client(httpx2.AsyncClient()))."
            )

    def _unreadable(self, item: Any) -> None:
        problem = f"antiloop cannot find the text in a chunk of type {type(item).__name__}"
        if self._has_read or self.scope.on_loop == "observe" or self.scope.has_judged_at_source:
            self._warn(f"{problem}, so such chunks go unchecked. Pass read=<function> to guard() to read them.")
        else:
            # Failing on the first chunk shows the mistake in development. Later on it would cut healthy work.
            raise TypeError(
                f"{problem}. Pass read=<function> to guard(), stream a graph with stream_mode='messages', "
                "or attach RepetitionCallbackHandler, which sees the model's own tokens."
            )

    def finish(self) -> Iterable[Any]:
        """The stream has ended by itself. Returns the last items to pass on."""
        # Only an SDK's chunks always say that the answer is over, so only there does silence mean something.
        tells_ending = not isinstance(self._item, str) and self._knows_format and formats.is_editable(self._item)
        if self._item is not None and not self._has_had_text:
            self._warn(
                "A guarded stream had no model tokens, so nothing was checked. For a graph, add 'messages' to "
                "stream_mode; for a chain that parses its output, use RepetitionCallbackHandler."
            )
        for call in list(self._calls.values()):
            call.break_off() if tells_ending else call.finish()
            self.judge(call)
        return ()

    def as_loop(self, error: BaseException) -> BaseException:
        """The loop behind an error: one cut under an SDK that has dressed it as its own, or one that a server cut."""
        if not isinstance(error, Exception):
            return error
        if cut := next((cause for cause in causes(error) if isinstance(cause, RepetitionError)), None):
            return cut if cut is error or cut.event is self.scope.event else error
        call = next(reversed(self._calls.values()), None) or self.new_call()
        call.fail(str(error))
        try:
            self.judge(call)
        except RepetitionError as cut:
            return cut
        return error

    def conclude(self, error: BaseException) -> None:
        """Raise what ended the stream, unless it is a loop and the guard is to stop quietly."""
        if isinstance(error, RepetitionError):
            self.scope.event = error.event
            if self.scope.on_loop == "stop":
                return
        raise error

    def close(self) -> None:
        for call in self._calls.values():
            call.close()
        self.origin.services[0]._close(self)
        self.scope.close()
        self._calls, self._snapshots, self._item, self.stream = {}, {}, None, None
        self._latest = self._text = None
        self._responses.clear()


def _read_with(read: ReadChunk, chunk: Any, sink: Sink) -> bool:
    found = read(chunk)
    if not isinstance(found, str | Mapping | None):
        raise TypeError(f"read must return a str, a dict of channels or None, not {type(found).__name__}")
    channels: Mapping[ChannelName, str | None] = {"text": found} if isinstance(found, str | None) else found
    for channel, text in channels.items():
        check_choice("A channel returned by read", channel, *_CHANNEL_NAMES)
        sink.add(channel, text or "")
    return True

"""The guard around a stream that the caller reads.

It checks each chunk as it passes. But a graph runs ahead of a slow reader, and frameworks drop reasoning, so where it
can, it also has the model calls under it judged at their source: LangChain's through a callback, and others through
their HTTP response. A background task's stream is never closed by it.
"""

import inspect
import sys
import traceback
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Hashable,
    Iterable,
    Mapping,
)
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, Self, TypeVar, get_args
from weakref import WeakValueDictionary

from antiloop import _formats as formats
from antiloop._core.call import Call, Sink
from antiloop._core.channel import Channel
from antiloop._core.events import RepetitionDetected, RepetitionError
from antiloop._core.scope import MAX_CALLS, Labels, OnLoop, Origin, Scope, checked_scope, current_scope, open_scopes
from antiloop._core.service import DetectorService, await_listeners, wait_for_listeners
from antiloop._detection.policy import ChannelName
from antiloop._drivers import internals
from antiloop._drivers.closing import Cancellation, close_async, close_sync, close_with_responses
from antiloop._drivers.exchange import STREAM_TYPES
from antiloop._drivers.internals import GeneratorHook
from antiloop._drivers.transport import AbandonedError, join_guard, watch_response
from antiloop._errors import causes, check_choice, log_fault, logger
from antiloop._formats.base import MALFORMED, Api, Request
from antiloop._formats.framing import parse

T = TypeVar("T")
ReadChunk = Callable[[Any], str | Mapping[ChannelName, str | None] | None]

_SILENT_CHUNKS = 100
_MAX_RESPONSES = 64
_CHANNEL_NAMES = get_args(ChannelName)

_checkers: WeakValueDictionary[Scope | None, "Checker"] = WeakValueDictionary()
_produced_for: ContextVar["Checker | None"] = ContextVar("antiloop_produced_for", default=None)
"""Set in the task that fills a guarded stream, if the stream has one, and so in the tasks that it starts to read."""


def guard(
    stream: AsyncIterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
    prompt: str | None = None,
) -> "Guard[T]":
    """Yield the chunks of `stream` as they come, and close it if the model loops.

    Args:
        stream: Strings, or the chunks of LangChain, LangGraph, OpenAI, Anthropic, Gemini, Ollama or LiteLLM.
        service: The policy and the listeners.
        on_loop: `"raise"` a `RepetitionError`, `"stop"` quietly and leave `.event`, or only `"observe"`.
        read: For other chunk types: a function that returns a chunk's text, or a dict from channel to text.
        metadata: Goes into the event.
        prompt: The text that the model was given, if the guard cannot see the request.
    """
    return Guard(
        stream, Checker(checked_scope(service, on_loop, metadata=metadata, prompt=prompt, may_stop=True), read)
    )


def guard_sync(
    stream: Iterable[T],
    *,
    service: DetectorService | None = None,
    on_loop: OnLoop = "raise",
    read: ReadChunk | None = None,
    metadata: Mapping[str, Any] | None = None,
    prompt: str | None = None,
) -> "SyncGuard[T]":
    """`guard` for a plain iterator."""
    return SyncGuard(
        stream, Checker(checked_scope(service, on_loop, metadata=metadata, prompt=prompt, may_stop=True), read)
    )


class Checker:
    """What a guard does with each chunk, for sync and async streams alike."""

    def __init__(self, scope: Scope, read: ReadChunk | None = None) -> None:
        if read is not None and not callable(read):
            raise TypeError(f"read must be a function of one chunk, not {type(read).__name__}")
        self.scope = scope
        self.stream: object = None
        self._responses: deque[Any] = deque(maxlen=_MAX_RESPONSES)
        self.read: Callable[[Any, Sink], bool] = partial(_read_with, read) if read else formats.read
        self._knows_format = read is None
        self._calls: dict[Hashable, Call] = {}
        self._item: Any = None
        self._kind: Any = None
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
        self.origin = Origin(open_scopes(scope))
        if internals.has_producer(stream):
            _checkers[scope] = self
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
            del self._calls[next(iter(self._calls))]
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
        self._kind = None
        if type(item) is RepetitionDetected:
            self._calls.clear()  # What came so far has been discarded, and another attempt follows.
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
            if chunk is item and not is_last and (call is None or call.deltas):
                self._expect_more(item, call)
        self._has_read |= pieces is not None

    def _check_piece(self, key: Hashable, chunk: Any, is_last: bool) -> Call:
        call = self._calls.get(key) or self.new_call(key)
        if not self.read(chunk, call):
            self._unreadable(self._item)
        elif not call.channels:
            self._note_silence(call)
        if is_last:
            self._calls.pop(key).finish()
        if call.found:
            self.judge(call)
        if is_last:
            call.close()
        return call

    def _expect_more(self, item: Any, call: Call | None) -> None:
        """`call` is None if the item's call is judged at its source."""
        self._is_message = self._knows_format and hasattr(item, "additional_kwargs")
        # The type of a dict says nothing of what it holds, and only a model's own chunks say which is their last.
        if hasattr(item, "chunk_position") if self._is_message else not (self._knows_format and isinstance(item, dict)):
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
        self._calls, self._item, self.stream = {}, None, None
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


class _GuardBase:
    def __init__(self, stream: object, checker: Checker) -> None:
        self._scope = checker.scope
        # The generator must not refer to this object: without a cycle, dropping the guard closes the stream at once.
        self._unopened: list[Any] = [stream]

    @property
    def event(self) -> RepetitionDetected | None:
        """The latest loop in this stream."""
        return self._scope.event


class Guard(_GuardBase, Generic[T]):
    """An async iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: AsyncIterable[T], checker: Checker) -> None:
        if not isinstance(stream, AsyncIterable):
            advice = "await it first" if inspect.isawaitable(stream) else "for a plain iterator, use guard_sync()"
            raise TypeError(f"stream must be an async iterable, not {type(stream).__name__}; {advice}")
        super().__init__(stream, checker)
        self._chunks: AsyncGenerator[T, None] = _guarded_chunks(self._unopened, checker)

    def __aiter__(self) -> AsyncIterator[T]:
        return self._chunks

    async def __anext__(self) -> T:
        return await self._chunks.__anext__()

    async def aclose(self) -> None:
        """Close the stream."""
        await self._chunks.aclose()
        if self._unopened:
            stream = self._unopened.pop()
            await close_async(internals.response_of_stream(stream), stream)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()


class SyncGuard(_GuardBase, Generic[T]):
    """An iterator. As a context manager it also closes the stream when the block is left early."""

    def __init__(self, stream: Iterable[T], checker: Checker) -> None:
        if not isinstance(stream, Iterable):
            raise TypeError(f"stream must be an iterable, not {type(stream).__name__}; for an async one, use guard()")
        super().__init__(stream, checker)
        self._chunks: Generator[T, None, None] = _guarded_chunks_sync(self._unopened, checker)

    def __iter__(self) -> Generator[T, None, None]:
        return self._chunks

    def __next__(self) -> T:
        return next(self._chunks)

    def close(self) -> None:
        """Close the stream."""
        self._chunks.close()
        if self._unopened:
            stream = self._unopened.pop()
            close_sync(internals.response_of_stream(stream), stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


async def _guarded_chunks(unopened: list[Any], checker: Checker) -> AsyncGenerator[Any, None]:
    stream, chunks, scope = unopened.pop(), None, checker.scope
    checker.start(stream)
    hook, cancellation, check = GeneratorHook.acquire(), None, checker.check
    try:
        chunks = aiter(stream)
        advance = chunks.__anext__
        while True:
            # An event loop that is run afresh for each chunk puts its own hook back each time.
            if sys.get_asyncgen_hooks().firstiter is not hook:
                hook.release()
                hook = GeneratorHook.acquire()
            if cancellation and cancellation.is_requested():
                cancellation.forget()
            # The scope is set only while the upstream runs, so that the consumer's own calls stay outside it.
            token = current_scope.set(scope)
            try:
                chunk = await advance()
            except StopAsyncIteration:
                break
            finally:
                current_scope.reset(token)
            if cancellation is None:
                cancellation = Cancellation() if scope.calls else None
            elif cancellation.is_requested():
                cancellation.deliver()
            if (released := check(chunk)) is None:
                yield chunk
            else:
                for item in released:
                    yield item
        for item in checker.finish():
            yield item
    except BaseException as error:
        await close_with_responses(stream, checker.responses, chunks, *scope.own_runs)
        if isinstance(error, RepetitionError):
            # The frames of a `RunnableParallel` hold its other branches, which are closed only once they are dropped.
            traceback.clear_frames(error.__traceback__)
        error = checker.as_loop(error)
        await await_listeners(checker.origin.take_news())
        checker.conclude(error)
    finally:
        hook.release()
        checker.close()
    await await_listeners(checker.origin.take_news())


def _guarded_chunks_sync(unopened: list[Any], checker: Checker) -> Generator[Any, None, None]:
    stream, chunks, scope = unopened.pop(), None, checker.scope
    checker.start(stream)
    try:
        chunks = iter(stream)
        while True:
            token = current_scope.set(scope)
            try:
                chunk = next(chunks)
            except StopIteration:
                break
            finally:
                current_scope.reset(token)
            if (released := checker.check(chunk)) is None:
                yield chunk
            else:
                yield from released
        yield from checker.finish()
    except BaseException as error:
        close_sync(*checker.responses, *scope.own_runs)
        if isinstance(error, RepetitionError) and isinstance(chunks, Generator):
            # A chain takes being closed for a normal end, and would save what it has so far.
            with suppress(Exception):
                chunks.throw(error)
        close_sync(stream, chunks, expected=AbandonedError)
        error = checker.as_loop(error)
        wait_for_listeners(checker.origin.take_news())
        checker.conclude(error)
    finally:
        checker.close()
    wait_for_listeners(checker.origin.take_news())


def guard_on_stack() -> Checker | None:
    """The guard whose stream is being advanced by the running code itself, and not by a task or thread beside it."""
    generators = (_guarded_chunks.__code__, _guarded_chunks_sync.__code__)
    return next((frame.f_locals["checker"] for frame in internals.frames() if frame.f_code in generators), None)


def _note_generator(generator: Any) -> None:
    """Any model's response under a guard is watched for hidden reasoning, but only the stream's own is ever closed."""
    try:
        if not current_scope.get():
            return
        if _checkers and (checker := _checkers.get(current_scope.get())) and internals.is_producer_of(checker.stream):
            _produced_for.set(checker)
        if (response := internals.response_read_by(generator)) is None:
            return
        if checker := guard_on_stack() or _produced_for.get():
            checker.own(response)
        scopes = open_scopes()
        nearest = next((scope for scope in scopes if scope.on_loop), None)
        is_stream = internals.library_of(response) and response.headers.get("content-type", "").startswith(STREAM_TYPES)
        # The chunks of an SDK's stream hide nothing.
        is_visible = checker and response is internals.response_of_stream(checker.stream)
        if nearest and is_stream and not is_visible and not join_guard(response, nearest):
            watch_response(response, scopes, only="reasoning")
    except Exception as error:  # This runs inside the SDK's call, which must not fail because of it.
        log_fault("Finding a stream's response", error)


internals.generator_observers.append(_note_generator)

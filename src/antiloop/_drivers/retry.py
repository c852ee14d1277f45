"""Retrying without a framework. The caller's own function makes each attempt."""

import inspect
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from antiloop import _formats as formats
from antiloop._core.call import Call
from antiloop._core.events import RepetitionDetected, RepetitionError
from antiloop._core.ladder import Ladder, model_objects
from antiloop._core.providers import Prefill, prefill_of, server_of
from antiloop._core.recovery import Recovery, choose_prefill
from antiloop._core.retries import Retries
from antiloop._core.sampling import Sampling
from antiloop._core.scope import MAX_CALLS, Origin, Scope, current_scope, open_scopes, service_of
from antiloop._core.service import DetectorService, await_listeners, wait_for_listeners
from antiloop._drivers.checker import Checker, ReadChunk
from antiloop._drivers.guard import Guard, SyncGuard
from antiloop._errors import check_type, logger
from antiloop._formats.base import Json, fields
from antiloop._formats.responses import put_whole_text

T = TypeVar("T")

_OPENING_DELTAS = 3


async def retry(
    call: Callable[[Sampling], Awaitable[T]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    prompt: str | None = None,
) -> T:
    """Await `call(sampling)`, and again with the ladder's next sampling each time it loops.

    Args:
        call: Makes one attempt. It streams through a guard, or returns a whole response to be checked.
        ladder: The attempts after a loop.
        sampling: The settings of the first attempt, and the provider.
        service: The policy and the listeners, also for guards within `call` that have no service.
        prompt: The text that the model is given, if no guard within `call` can see the request.
    """
    start = _starter(ladder, sampling, service, prompt)
    with start() as (scope, retries):
        for attempt in retries:
            with attempt, _one_attempt(scope):
                if not inspect.isawaitable(pending := call(retries.setup.sampling)):
                    raise TypeError("call must return an awaitable; use retry_stream() for a stream, or retry_sync()")
                result = await pending
                origin, error = _check(result, scope)
                await await_listeners(origin.take_news())
                if error:
                    raise error
                break
    return result


def retry_sync(
    call: Callable[[Sampling], T],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    prompt: str | None = None,
) -> T:
    """`retry` for a plain function."""
    start = _starter(ladder, sampling, service, prompt)
    with start() as (scope, retries):
        for attempt in retries:
            with attempt, _one_attempt(scope):
                result = call(retries.setup.sampling)
                origin, error = _check(result, scope)
                wait_for_listeners(origin.take_news())
                if error:
                    raise error
                break
    return result


def retry_stream(
    open_stream: Callable[[Sampling], AsyncIterable[T] | Awaitable[AsyncIterable[T]]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    read: ReadChunk | None = None,
    prompt: str | None = None,
) -> AsyncGenerator[T | RepetitionDetected, None]:
    """Guard `open_stream(sampling)` and yield its chunks.

    If the request is built with `sampling.messages`, an answer goes on after a loop as if there had been none. Where
    it has to start again instead, the event comes first, which means: discard what you have.
    """
    start = _starter(ladder, sampling, service, prompt)

    async def attempts() -> AsyncGenerator[Any, None]:
        with start() as (scope, retries):
            stream = _StreamAttempts(scope, retries, read)
            while True:
                try:
                    with scope.entered():
                        opened = open_stream(stream.next_sampling())
                        if not isinstance(opened, AsyncIterable) and inspect.isawaitable(opened):
                            opened = await opened
                    async with Guard(opened, _ResumingChecker(stream)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    retries.succeed()
                    return
                except Exception as error:
                    between = stream.recover(error)
                for item in between:
                    yield item

    return attempts()


def retry_stream_sync(
    open_stream: Callable[[Sampling], Iterable[T]],
    *,
    ladder: Ladder | None = None,
    sampling: Sampling | None = None,
    service: DetectorService | None = None,
    read: ReadChunk | None = None,
    prompt: str | None = None,
) -> Generator[T | RepetitionDetected, None, None]:
    """`retry_stream` for a plain iterator."""
    start = _starter(ladder, sampling, service, prompt)

    def attempts() -> Generator[Any, None, None]:
        with start() as (scope, retries):
            stream = _StreamAttempts(scope, retries, read)
            while True:
                try:
                    with scope.entered():
                        opened = open_stream(stream.next_sampling())
                    yield from SyncGuard(opened, _ResumingChecker(stream))
                    retries.succeed()
                    return
                except Exception as error:
                    between = stream.recover(error)
                yield from between

    return attempts()


def check_named_ladder(ladder: Ladder | None) -> Ladder | None:
    if check_type("ladder", ladder, Ladder) and ladder and model_objects(ladder):
        raise TypeError("ladder: a step's model must be a name here; model objects work with antiloop.langchain")
    return ladder


def _starter(ladder: Any, sampling: Any, service: Any, prompt: Any) -> Callable[[], Any]:
    """Checks the arguments now. A stream's scope starts with its first chunk, when a guard around it is in force."""
    ladder = check_named_ladder(ladder) or Ladder()
    first = check_type("sampling", sampling, Sampling) or Sampling()
    check_type("service", service, DetectorService)
    check_type("prompt", prompt, str)

    @contextmanager
    def start() -> Iterator[tuple[Scope, Retries]]:
        scope = Scope(service, None, prompt=prompt, parent=current_scope.get(), calls=deque(maxlen=MAX_CALLS))
        scope.retries = Retries(ladder, lambda _: first, service_of(open_scopes(scope)))
        try:
            yield scope, scope.retries
        finally:
            scope.close()

    return start


@contextmanager
def _one_attempt(scope: Scope) -> Iterator[None]:
    scope.calls = deque(maxlen=MAX_CALLS)
    try:
        with scope.entered():
            yield
    except RepetitionError:
        raise
    except Exception as error:
        call = Call(Origin([Scope(), *open_scopes(scope)]), is_source=False)
        call.fail(str(error))
        if cut := call.judge():  # The error is a server's way of cutting a loop.
            raise cut from error
        raise


def _check(result: object, scope: Scope) -> tuple[Origin, RepetitionError | None]:
    """Judge what an attempt has returned, as far as no guard within it has."""
    if isinstance(result, AsyncIterable | Iterator):
        raise TypeError("call returned a stream that it has not read; use retry_stream() or retry_stream_sync()")
    origin = Origin([Scope(calls=scope.calls), *open_scopes(scope)])
    was_watched = bool(scope.calls)
    if not was_watched:
        origin.services[0]._count("streams")
    call = Call(origin, describe=lambda: formats.labels_of(result), is_source=False)
    if not formats.read(result, call) and not was_watched:
        logger.warning(
            "retry() saw no guarded stream and cannot find the text in a %s, so the call went unchecked. Stream "
            "through guard() or antiloop.http, or return the response or its text.",
            type(result).__name__,
        )
    call.break_off() if not isinstance(result, str) and formats.is_editable(result) else call.finish()
    error = call.judge()
    call.close()
    return origin, error


class _BadJoinError(Exception):
    """An attempt has not gone on from the kept text."""


class _StreamAttempts:
    """What lasts from one attempt of a stream to the next."""

    def __init__(self, scope: Scope, retries: Retries, read: ReadChunk | None) -> None:
        self.scope, self.retries, self.read = scope, retries, read
        self.recovery: Recovery[Any] | None = None
        self.first_body: Json = {}
        self.kept: list[Any] | None = None
        """The last chunks of a cut attempt, if the next one goes on from it."""

    def next_sampling(self) -> Sampling:
        self.sampling = self.retries.setup.sampling._continuing(self.recovery.continuation if self.recovery else None)
        return self.sampling

    def recover(self, error: Exception) -> list[Any]:
        """The items to yield before the next attempt. Raises `error` if there is none."""
        retries, recovery, kept = self.retries, self.recovery, self.kept
        self.kept = None
        if isinstance(error, _BadJoinError):
            if recovery and recovery.try_another_join():
                return []
        elif retries.advance(error):
            if kept is not None or not isinstance(error, RepetitionError):
                return kept or []
        elif not (recovery and recovery.continuation and retries.is_refusal(error)):
            raise error
        elif recovery.try_another_join(without_prefix=True):
            return []
        self.recovery = None
        return [retries.attempts[-1].event]


class _ResumingChecker(Checker):
    """Holds echoes back and joins attempts, if the caller's requests take the continuation."""

    def __init__(self, attempts: _StreamAttempts) -> None:
        super().__init__(Scope(parent=attempts.scope), attempts.read)
        self._attempts = attempts
        self._recovery: Recovery[Any] | None = None
        self._is_decided = self._closes_items = False

    def _decide(self, first: Any) -> None:
        attempts, self._is_decided, self._first = self._attempts, True, first
        can_resume = attempts.sampling._resumption.is_applied and attempts.retries.ladder.resume != "never"
        if attempts.recovery is None and can_resume and not attempts.read and formats.is_editable(first):
            api, request = self.request() or (None, None)
            # Whatever judges the text nearer to the model cannot see the kept text, nor say what to keep.
            if (not api or not request or api.is_resumable(request.body)) and not self.scope.has_judged_at_source:
                attempts.recovery = Recovery(
                    attempts.retries, formats.edit, live=True, holding="echoes", resumable=True
                )
        if recovery := attempts.recovery:
            self._recovery = recovery
            recovery.start(self.new_call())
            is_responses = not isinstance(first, str) and formats.api_of(fields(first)) is formats.RESPONSES
            self._closes_items = is_responses and bool(attempts.retries.attempts)

    def check(self, item: Any) -> list[Any] | None:
        if not self._is_decided:
            self._decide(item)
        if (recovery := self._recovery) is None:
            return super().check(item)
        self._item = item
        if recovery.call.deltas < _OPENING_DELTAS and formats.has_snapshots(item):
            recovery.is_resumable = False
        elif (
            self._closes_items and (channel := recovery.call.channels.get((0, "text"))) and "delta" not in fields(item)
        ):
            put_whole_text(item, channel.text)
        self.read(item, recovery)
        released = recovery.push(item)
        self.judge(recovery.call)
        return released

    def finish(self) -> Iterable[Any]:
        if not self._is_decided and self._attempts.recovery:
            raise _BadJoinError
        if (recovery := self._recovery) is None:
            return super().finish()
        recovery.end("") if isinstance(self._first, str) else recovery.break_off()
        self.judge(recovery.call)
        return recovery.flush()

    def judge(self, call: Call) -> None:
        recovery = self._recovery
        if recovery is None:
            super().judge(call)
        elif recovery.has_bad_join:
            raise _BadJoinError
        elif call.found and (finding := call.take_cut()):
            if not recovery.can_follow(finding):
                raise call.cut(finding)
            self._attempts.kept, error = recovery.cut(finding, self._prefill())
            raise error

    def _prefill(self) -> Prefill | None:
        provider = self._attempts.sampling.provider
        api, request = self.request() or (None, None)
        header = next((response.headers.get("server", "") for response in reversed(self.responses)), "")
        first = None if isinstance(self._first, str) else fields(self._first)
        server = "ollama" if provider == "ollama" else server_of(request.url if request else "", header, first)
        # A later request has the flags that were added for the prefix, which would pass for the caller's own.
        self._attempts.first_body = body = self._attempts.first_body or (request.body if request else {})
        known = prefill_of(server, api.provider if api else provider, body)
        return choose_prefill(self._attempts.retries.ladder.resume, known, provider)

"""One HTTP request for a generation, over all its attempts. It decides what to send, and does no I/O.

The transport sends `request`, gives the response's head to `begin`, and feeds its body to the `Reply` that it gets.
It then closes the response and asks `advance` whether to send again. A response is treated in one of three ways:

- A stream that the caller asked for is relayed as it comes.
- For a caller that did not ask for one, the request is streamed all the same, so that a loop can be cut, and the
  events are folded into the response that the server would have sent.
- Anything else is read whole, and checked if it is an answer.
"""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from antiloop._core.call import Call
from antiloop._core.events import RECOVERY_KEY, recovery_note, total_usage
from antiloop._core.ladder import begin
from antiloop._core.providers import Prefill, prefill_of, server_of
from antiloop._core.recovery import Recovery, choose_prefill
from antiloop._core.retries import REFUSALS, Retries
from antiloop._core.scope import Labels, Origin, Scope
from antiloop._detection.policy import ChannelName
from antiloop._drivers.replies import CallerResponse, Decompress, Reply, StreamReply, WholeReply
from antiloop._formats.base import CUT_SIGNATURE, MALFORMED, Api, Json, Request
from antiloop._formats.framing import Frame, parse

T = TypeVar("T")

STREAM_TYPES = ("text/event-stream", "application/x-ndjson")

_REFUSES_STREAM = (*REFUSALS, 403, 404, 405, 406, 415, 501)
_BUSY = (429, 503, 529)
_BUSY_DELAYS = (0.5, 1.0)
"""Seconds before each further try, if the server does not say."""
_LONGEST_DELAY = 10.0
_REMEMBERED = 10_000
_ABOUT_THE_PREFIX = ("prefill", "prefix", "assistant", "continue_final", "last message", "generation_prompt")


class UnfinishedError(Exception):
    """A folded stream ended before the answer did. To the caller that is a dropped connection."""


class _BoundedMap(Generic[T]):
    """The latest entries, for any number of threads."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self.get, self.pop = self._entries.get, self._entries.pop

    def put(self, key: Hashable, value: T) -> None:
        self._entries[key] = value
        if len(self._entries) > _REMEMBERED:
            self._entries.popitem(last=False)


class Folding(Enum):
    """What an endpoint's responses have shown about streaming an unstreamed request."""

    REFUSED = auto()
    LOSES_USAGE = auto()
    """Its stream had no usage, which its whole responses may have."""
    HAS_NO_USAGE = auto()
    """Neither has any, so nothing is lost."""


class Memory(_BoundedMap[Folding]):
    """By endpoint and model."""

    def __init__(self, *, keeps_refusals: bool = True) -> None:
        """A refusal may be due to one odd request, which must not decide for the other users of a shared pool."""
        super().__init__()
        self.keeps_refusals = keeps_refusals


_stored_as = _BoundedMap[object]()
"""For an endpoint and the id under which a recovered response was streamed, the id under which it has been stored."""


class Exchange:
    def __init__(
        self,
        api: Api,
        url: str,
        content: bytes,
        origin: Origin,
        *,
        can_send: bool,
        may_fold: bool = False,
        memory: Memory | None = None,
        only: ChannelName | None = None,
        is_shown: bool = True,
    ) -> None:
        """Make ready the first attempt.

        Args:
            can_send: Otherwise it only watches the response to a request that it has no say in.
            may_fold: Whether an unstreamed request may be streamed.
            memory: What earlier requests through the same client have shown.
            only: The one channel to watch.
            is_shown: False if the caller streams only to put the answer together, so that it can be kept waiting.
        """
        self.api, self.origin = api, origin
        self.request: Request | None = None
        """What to send. None is the caller's own request, unchanged."""
        self.is_live = False
        """Whether the caller has been given the head of a stream."""
        self.is_folding = False
        self.delay = 0.0
        """Seconds to wait before sending `request`."""
        self.first: Json | None = None
        """The first document of the latest answer."""
        body = parse(content)
        self._is_generation = isinstance(body, dict) and api.is_generation(body)
        self._original = self._base = Request(url, body if self._is_generation else {})
        self._only, self._memory = only, memory or Memory()
        self._address = url.partition("?")[0]  # A query may hold a key.
        self._endpoint = hash((self._address, str(self._base.body.get("model"))))
        self._server: str | None = ""
        self._is_streamed = api.is_streamed(self._base)
        self._folding = self._memory.get(self._endpoint)
        self._may_fold = may_fold and not self._is_streamed and self._folding in (None, Folding.HAS_NO_USAGE)
        self._was_fold_refused = False
        self._first_id: object = None
        self._busy_delays = iter(_BUSY_DELAYS)
        self._headers: Mapping[str, str] = {}
        self._output = CallerResponse(api, is_stream=self._is_streamed, is_shown=self._is_streamed and is_shown)
        self._recovery: Recovery[Frame] | None = None
        self._call: Call | None = None
        if can_send and self._is_generation:
            try:
                self._plan(content)
            except MALFORMED:  # The server has its own error for such a request.
                self.request, self.is_folding, self._recovery = None, False, None

    @property
    def recovers(self) -> bool:
        """If so, the caller's stream is made of events, and is not the server's bytes as they come."""
        return self._recovery is not None

    def _plan(self, content: bytes) -> None:
        api, origin = self.api, self.origin
        if CUT_SIGNATURE.encode() in content:
            self._base = Request(self._base.url, api.without_cut_reasoning(self._base.body))
        if api.is_stored and (stored := _stored_as.get((self._address, self._base.body.get("previous_response_id")))):
            self._base = Request(self._base.url, {**self._base.body, "previous_response_id": stored})
        if origin.retries and (name := origin.retries.renamed_model) and "/deployments/" in self._base.url:
            self._base = api.with_model(self._base, name)  # A framework cannot change the address of its client.
        if origin.retrying and (ladder := origin.retrying.ladder):
            base = self._base
            origin.retries = origin.retries or Retries(ladder, lambda _: api.sampling(base), origin.services[0])
            origin.retries.counted = 0  # This may be an SDK's own second try, whose response starts afresh.
            self._recovery = Recovery(
                origin.retries,
                lambda item, *args, **kwargs: (b"", api.edit(item[1], *args, **kwargs)),
                live=self._output.is_shown,
                holding="everything" if ladder.resume == "never" else api.holding(base.body),
                resumable=api.is_resumable(base.body),
            )
        self._prepare()

    def _prepare(self) -> None:
        request, recovery = self._base, self._recovery
        if recovery and ((step := recovery.retries.pending_step()) or recovery.continuation):
            before = self.api.sampling(request)
            after = begin(before, step).model_copy(update={"model": step.model or before.model}) if step else before
            request = self.api.retry(request, before, after, recovery.continuation, self._server)
        streamed = self.api.as_stream(request) if self._may_fold else None
        self.is_folding = streamed is not None
        self.request = streamed or (None if request is self._original else request)

    def _new_call(self, is_answer: bool) -> Call:
        api, original, sent = self.api, self._original, self.request or self._original
        call = Call(self.origin, lambda: api.prompt(original.body), self.labels, only=self._only, is_source=is_answer)
        call.history_length = lambda: len(api.prompt(sent.body, with_answers=True))
        # On this API, vLLM reports its own cut as a completed answer.
        call.doubts_endings = "repetition_detection" in original.body and api.provider == "openai-responses"
        return call

    def labels(self) -> Labels:
        try:
            return {**self.api.labels(self.first or {}), "sampling": self.api.sampling(self.request or self._original)}
        except MALFORMED:
            return {}

    def begin(self, status: int, headers: Mapping[str, str], decompress: Decompress) -> Reply:
        kind, header = headers.get("content-type", "").lower(), headers.get("server", "")
        is_stream = status == 200 and kind.startswith(STREAM_TYPES)
        self.close()
        self._headers, self.delay = headers, 0.0
        self._call = self._new_call(is_stream or (status == 200 and self._is_generation))
        common = (self.api, self._call, status, decompress, lambda first: self._meet(first, header))
        is_open_ended = self._is_streamed and status == 200 and not self.is_live and "content-length" not in headers
        if is_stream:
            if not self._is_streamed and not self.is_folding:
                self._recovery = None  # The server streams unasked, so no other attempt could be joined on.
            self.is_live = not self.is_folding
            output = self._output if self._recovery or self.is_folding else None
            return StreamReply(*common, output=output, recovery=self._recovery, prefill=self._prefill)
        if self._is_generation and not is_open_ended:
            return WholeReply(*common)
        # Reading this whole could hold up a stream in a form that is unknown here.
        self.is_live, self._recovery, reply = True, None, Reply(*common)
        if self._is_generation:
            reply.warn(f"A response of type {kind!r} cannot be read as it streams")
        return reply

    def _meet(self, first: Json, header: str) -> None:
        self.first = first
        if self._recovery and self.api.is_stored and (name := self.api.labels(first).get("message_id")):
            self._first_id = self._first_id or name
            if name != self._first_id:
                _stored_as.put((self._address, self._first_id), name)
            else:
                _stored_as.pop((self._address, name), None)  # Some servers count their ids afresh after a restart.
        self._output.server = self._server = server_of(self._base.url, header, first)
        if self._server == "ollama" and self.api.provider != "ollama" and self.origin.retries:
            self.origin.retries.ignored.add("repeat_penalty")

    def _prefill(self) -> Prefill | None:
        assert self._recovery
        body, api = self._base.body, self.api
        known = prefill_of(self._server, api.provider, body)
        return api.prefill(body, choose_prefill(self._recovery.retries.ladder.resume, known, api.provider))

    def advance(self, reply: Reply) -> bool:
        """Whether to send `request` next. Raises if the call ends in a loop."""
        recovery = self._recovery
        if reply.error:
            if not recovery or recovery.retries.switches_object or not recovery.retries.advance(reply.error):
                raise reply.error
        elif recovery and reply.is_cut:
            if not recovery.try_another_join():
                raise recovery.retries.give_up()
        elif not (self._waits_for_server(reply) or self._takes_back_a_change(reply)):
            if recovery and self.is_live and isinstance(reply, WholeReply):
                error = recovery.retries.give_up()
                error.add_note(f"The server answered the retry with HTTP {reply.status} and no stream.")
                raise error
            return False
        if not self._output.is_shown and not (recovery and recovery.continuation):
            self._output.restart()
        if recovery and (cut := recovery.retries.attempts):
            self._output.resume(cut)
            recovery.retries.counted = len(cut)
        self._prepare()
        return True

    def _waits_for_server(self, reply: Reply) -> bool:
        """The SDK cannot repeat a retry that it knows nothing of, and the kept text would be lost with it."""
        retries = self._recovery.retries if self._recovery else None
        if reply.status not in _BUSY or not (retries and retries.counted) or not (delay := next(self._busy_delays, 0)):
            return False
        for name, unit in (("retry-after", 1), ("retry-after-ms", 0.001)):
            with suppress(KeyError, ValueError):
                delay = float(self._headers[name]) * unit
        self.delay = delay
        return 0 <= delay <= _LONGEST_DELAY and retries.repeat()

    def _takes_back_a_change(self, reply: Reply) -> bool:
        """A request must not fail because of what was added to it."""
        recovery, is_whole = self._recovery, isinstance(reply, WholeReply)
        document = reply.document if isinstance(reply, WholeReply) else None
        if recovery and recovery.retries.attempts and reply.status in REFUSALS:
            blames_prefix = any(word in str(document).lower() for word in _ABOUT_THE_PREFIX)
            if blames_prefix and recovery.try_another_join(without_prefix=True):
                return True
            return recovery.retries.withdraw() or recovery.try_another_join(without_prefix=True)
        if is_whole:
            is_unfit = reply.status in _REFUSES_STREAM or (reply.status == 200 and not isinstance(document, dict))
        else:
            is_unfit = self._output.is_malformed or (reply.has_ended and self._output.fold is None)
        if self.is_folding and is_unfit and not reply.server_error:
            self._may_fold, self._was_fold_refused = False, True
            if recovery:
                recovery.try_another_join()
            return True
        # A whole answer cannot be joined to the text that was kept.
        is_unjoinable = is_whole and reply.status == 200 and not self.is_live
        return bool(recovery and recovery.continuation and is_unjoinable and recovery.try_another_join())

    def result(self, reply: Reply) -> tuple[int, bytes] | None:
        """The status and body for a caller that has no stream. None if the last response stands as it is."""
        if isinstance(reply, WholeReply):
            if reply.status == 200 and self._was_fold_refused and self._memory.keeps_refusals:
                self._memory.put(self._endpoint, Folding.REFUSED)
            elif reply.status == 200 and self._folding is Folding.LOSES_USAGE and self.api.lacks_usage(reply.document):
                self._memory.put(self._endpoint, Folding.HAS_NO_USAGE)
            whole = self._marked(reply.document) if reply.status == 200 else None
        elif reply.server_error:
            return self.api.status_of(reply.server_error), self.api.dump(reply.server_error)
        elif not reply.has_ended or self._output.fold is None:
            raise UnfinishedError("The server ended its response before the answer was complete")
        else:
            try:
                whole = self._output.fold.whole()
            except MALFORMED:
                raise UnfinishedError("The server's stream does not add up to a response") from None
            if stored := _stored_as.pop((self._address, whole.get("id")), None):
                whole["id"] = stored  # The caller has not seen the first attempt's.
            if whole.get("status") == "failed":
                return self.api.status_of(whole), self.api.dump({"error": whole.get("error")})
            if self._folding is None and self.api.lacks_usage(whole):
                self._estimate_usage(whole, reply.call)
        return None if whole is None else (200, self.api.dump(whole))

    def _estimate_usage(self, whole: Json, call: Call) -> None:
        """Asking again could run the server's tools twice. Later requests stay unstreamed, and get its own counts."""
        self._memory.put(self._endpoint, Folding.LOSES_USAGE)
        whole["usage"] = {"estimated": True}
        for usage in (call.usage(), total_usage(self._recovery.retries.attempts if self._recovery else ())):
            self.api.add_usage(whole, usage)

    def _marked(self, whole: Any) -> Json | None:
        if not (self._recovery and (cut := self._recovery.retries.attempts) and isinstance(whole, dict)):
            return None
        self._recovery.retries.succeed()
        self._recovery.retries.counted = len(cut)
        self.api.add_usage(whole, total_usage(cut))
        return {**whole, RECOVERY_KEY: recovery_note(cut)}

    def add_scope(self, scope: Scope) -> None:
        """A guard has been put around the response after it began."""
        self.origin.scopes.append(scope)
        if self._call:
            scope.note_call(self._call, is_complete=self._only is None)

    def close(self) -> None:
        if self._call:
            self._call.close()

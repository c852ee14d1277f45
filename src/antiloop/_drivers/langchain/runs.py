"""One run of a LangChain model under the guards that are attached to it.

If the model has an HTTP client, the run borrows it, and the guarded transport acts on the run's own request.
LangChain then makes the call as it always does, and sees only what the transport releases.

A model without such a client is read from its tokens, and is asked to stream them.
"""

import json
import sys
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, CallbackManager
from langchain_core.callbacks.usage import UsageMetadataCallbackHandler
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.rate_limiters import BaseRateLimiter
from langchain_core.runnables import RunnableConfig

from antiloop._core.call import Call
from antiloop._core.events import RECOVERY_KEY, Attempt, RepetitionDetected, RepetitionError, recovery_note, total_usage
from antiloop._core.listeners import EventLoop
from antiloop._core.scope import Labels, Origin, Scope
from antiloop._detection.policy import Policy
from antiloop._drivers.closing import Cancellation, close_async
from antiloop._drivers.guard import guard_on_stack
from antiloop._drivers.internals import GeneratorHook, generator_observers
from antiloop._drivers.langchain import borrowing, internals
from antiloop._drivers.langchain.models import sampling_of
from antiloop._drivers.transport import AsyncRelay, Relay, SyncRelay, abandonment
from antiloop._errors import check_type
from antiloop._formats import langchain as formats
from antiloop._formats.base import read_content

POLICY_KEY = "repetition_policy"
"""In a config's `configurable`: the policy for that run."""

_runs: WeakValueDictionary[UUID, "Run"] = WeakValueDictionary()
_streaming_run: ContextVar[UUID | None] = ContextVar("antiloop_streaming_run", default=None)
"""Set as a model's own generator starts, so that tasks which other callbacks have started do not have it."""
_started_run: ContextVar[UUID | None] = ContextVar("antiloop_started_run", default=None)


def current_run() -> "Run | None":
    """The guarded run that the running code belongs to."""
    if (run_id := internals.run_on_stack()) is not None:
        return _runs.get(run_id)
    # A stream's request may be sent from a task of its own, to put a time limit on it.
    run = _runs.get(_streaming_run.get())  # type: ignore[arg-type]
    if run is None and (run := _runs.get(_started_run.get())) and not run.has_missed_its_generator:  # type: ignore[arg-type]
        return None
    return run if run and not run.has_response else None


def _note_model_generator(generator: Any) -> None:
    if generator.__name__.startswith("_astream"):
        run_id = internals.run_on_stack()
        if run_id in _runs or _streaming_run.get():
            _streaming_run.set(run_id)
        if run := _runs.get(run_id):  # type: ignore[arg-type]
            run.generators.append(generator)


generator_observers.append(_note_model_generator)


def _check_before_caching(generations: Sequence[Any]) -> None:
    if run := current_run():
        run.succeed(generations)


def policy_in(config: RunnableConfig) -> Policy | None:
    policy = (config.get("configurable") or {}).get(POLICY_KEY)
    return Policy.model_validate(policy) if isinstance(policy, dict) else check_type(POLICY_KEY, policy, Policy)


def announcer(manager: BaseCallbackManager, run_id: UUID | None = None) -> Any:
    """Sends events as plain data to LangGraph's `custom` stream and to `astream_events`."""
    context = copy_context()
    # dispatch_custom_event() refuses a bare model call, which has no parent run.
    owner = manager.parent_run_id or run_id
    handlers, tags, metadata = list(manager.handlers), manager.tags, manager.metadata

    def write_to_graph(data: dict[str, Any]) -> None:
        if graph_config := sys.modules.get("langgraph.config"):
            with suppress(RuntimeError, KeyError):  # Either means that this is not a graph's node.
                graph_config.get_stream_writer()(data)

    def announce(event: RepetitionDetected) -> None:
        context.copy().run(write_to_graph, event.model_dump(mode="json"))
        if owner:
            sender = CallbackManager(handlers, tags=tags, metadata=metadata)
            sender.on_custom_event(event.type, event.model_dump(mode="json"), run_id=owner)

    return announce


class _WantsTokens(BaseCallbackHandler):
    """LangChain streams a call if one of its handlers has these two methods."""

    run_inline = ignore_llm = ignore_chat_model = True

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[Any]) -> AsyncIterator[Any]:
        return output

    def tap_output_iter(self, run_id: UUID, output: Iterator[Any]) -> Iterator[Any]:
        return output


_WANTS_TOKENS = _WantsTokens()


class Run:
    """The `Owner` of a model's request, and the reader of its tokens if no request comes."""

    def __init__(self, run_id: UUID, scopes: list[Scope], prompt: Sequence[Any], metadata: dict[str, Any]) -> None:
        self.run_id = run_id
        self.origin = Origin(scopes, self._labels)
        self.has_response = False
        self.may_stream, self.is_shown = False, True
        self.rate_limiter: BaseRateLimiter | None = None
        self.generators: list[Any] = []
        """The model's own async generators, which LangChain does not close."""
        self.cancellation: Cancellation | None = None
        self.on_wire: Any = lambda is_reading: None
        """Told when the transport starts and stops doing all the work."""
        self._prompt, self._metadata = prompt, metadata
        self._model: Any = None
        self._kwargs: Any = {}
        self._handlers: list[Any] = []
        self._relay: Relay | None = None
        self._call: Call | None = None
        self._message_id: str | None = None
        self._uses_events = self._is_marked = self._is_checked = False
        self._was_asked_for_tokens = False
        self._abandoned_on: int | None = None
        self._loop = EventLoop.current()
        self._hook: Any = None
        self._releases: list[borrowing.Release] = []
        _runs[run_id] = self

    def attach(self, invocation: internals.Invocation, params: dict[str, Any], *, is_asked_for: bool) -> None:
        """`is_asked_for` says that a guard was given this very call, and not only a stream that it is part of."""
        model, manager = invocation.model, invocation.manager
        self._model, self._kwargs, self._handlers = model, invocation.kwargs, list(manager.handlers)
        self.rate_limiter = getattr(model, "rate_limiter", None)
        if self.origin.retries and self.origin.retrying and self.origin.retrying.ladder:
            self.origin.retries.start_another_call()
        self._announce = announcer(manager, self.run_id)
        self.origin.announce = self._on_event
        self.may_stream = (
            self.origin.cuts and is_asked_for and not internals.forbids_streaming(model, invocation.kwargs)
        )
        is_whole = invocation.method.endswith("generate")
        self.is_shown = not is_whole or len(manager.handlers) > 1
        if invocation.is_async:
            self._hook = GeneratorHook.acquire()
            self._releases.append(self._hook.release)
            _started_run.set(self.run_id)
            self.cancellation = Cancellation(is_awaited=True) if invocation.method == "agenerate" else None
        spans = [scope for scope in self.origin.scopes if scope.calls is not None and scope.on_loop]
        for scope in spans:
            scope.note_run(str(self.run_id), f"lc_run--{self.run_id}")
        if spans and (checker := guard_on_stack()):
            checker.scope.own_runs.add(self)
        elif spans and not invocation.is_async and internals.is_in_graph_node():
            spans[0].own_runs.add(self)
        if release := borrowing.borrow_client(model, current_run, is_async=invocation.is_async):
            self._releases.append(release)
        elif self.may_stream and is_whole:
            self._ask_for_tokens(invocation, params)
        if is_whole and borrowing.cache_of(model) is not None:
            self._releases.append(borrowing.borrow_cache(model, _check_before_caching))

    @property
    def has_missed_its_generator(self) -> bool:
        """An event loop that is run afresh for each chunk removes the hook each time."""
        return not self.generators and sys.get_asyncgen_hooks().firstiter is not self._hook

    def _ask_for_tokens(self, invocation: internals.Invocation, params: dict[str, Any]) -> None:
        """A streamed answer is put together differently. That is safe only in the cases that can be put right."""
        model = invocation.model
        if not isinstance(model, BaseChatModel) or not internals.gains_from_streaming(model):
            return
        has_choices = max(params.get("n") or 1, params.get("candidate_count") or 1) > 1
        is_cached = borrowing.cache_of(model) is not None
        handlers = invocation.manager.handlers
        if has_choices or (is_cached and invocation.kwargs.get("tools")):
            return
        if _WANTS_TOKENS in handlers or not internals.streams(invocation):
            handlers += [_WANTS_TOKENS] * (_WANTS_TOKENS not in handlers)
            self._was_asked_for_tokens = True

    def _labels(self) -> Labels:
        labels = formats.labels_of_metadata(self._metadata)
        if isinstance(self._model, BaseChatModel):
            labels["sampling"] = sampling_of(self._model, self._kwargs)
        return {**labels, "run_id": self.run_id, "message_id": self._shown_id()}

    def _shown_id(self) -> str:
        """LangChain names a message after its run, unless the provider's package has taken the server's id."""
        exchange = self._relay.exchange if self._relay else None
        from_server = exchange.labels() if exchange and exchange.api.is_stored and internals.keeps_servers_ids() else {}
        return self._message_id or from_server.get("message_id") or f"lc_run--{self.run_id}"

    def _on_event(self, event: RepetitionDetected) -> None:
        self.on_wire(False)
        self._announce(event)

    def origin_within(self, scopes: Sequence[Scope]) -> Origin:
        own = self.origin
        self.origin = Origin(
            [*scopes, *(s for s in own.scopes if s not in scopes)], own.describe, own.announce, own.policy
        )
        return self.origin

    def opened(self, relay: Relay) -> None:
        self._relay, self.has_response = relay, True
        if self.cancellation:
            relay.between_reads.append(self.cancellation.deliver)
        if relay.exchange.recovers and not relay.exchange.is_folding:
            relay.between_reads += internals.idle_clocks(self._handlers)  # Tokens that are held back reset no clock.
        if (retrying := self.origin.retrying) and retrying.retries:
            retrying.is_seamless = relay.exchange.recovers
        if not (self.origin.retries and self.origin.retries.attempts):
            self.on_wire(True)

    def closed(self) -> None:
        self.on_wire(False)

    def _own_call(self) -> Call | None:
        """None if the transport has read the response."""
        if self._call is None and not (self._relay and self._relay.exchange.first):
            prompt = self._prompt
            self._call = call = Call(self.origin, lambda: formats.prompt_of(prompt))
            call.history_length = lambda: len(formats.prompt_of(prompt, with_answers=True))
        return self._call

    def read_token(self, token: Any, chunk: Any) -> None:
        message = getattr(chunk, "message", None)
        is_last = getattr(message, "chunk_position", None) == "last"
        if not self._uses_events and (call := self._call or self._own_call()):
            self.has_response = True
            if message is None:
                read_content(token, call)
            else:
                self._message_id = message.id
                formats.read_message(message, call)
            if is_last:
                call.finish()
            self._judge(call)
        if is_last and not self._is_marked:
            self._is_marked = self._mark(message)

    def read_event(self, event: Any) -> None:
        """Version 3 streams repeat each token as an event, and only the events are complete."""
        if not self._uses_events and self._call:
            self._call.close()
            self._call = None
        self._uses_events = True
        if event["event"] == "message-start":
            self._message_id = event.get("id") or event.get("message_id")
        if call := self._own_call():
            formats.read_protocol_event(event, call)
            self._judge(call)

    def _judge(self, call: Call) -> None:
        if self._abandoned_on is not None:
            raise abandonment(self._abandoned_on)
        if self.cancellation:
            self.cancellation.deliver()
        if call.found and (error := call.judge()):
            raise error

    def _check_result(self, generations: Sequence[Any]) -> None:
        """Judge the ending, and whatever did not come as tokens."""
        if self._is_checked or (call := self._own_call()) is None:
            return
        self._is_checked = True
        has_streamed = bool(call.channels or call.tools)
        for choice, generation in enumerate(generations):
            if (message := getattr(generation, "message", None)) is None:
                read_content(None if has_streamed else generation.text, call, choice)
            elif RECOVERY_KEY in message.response_metadata and not has_streamed:
                continue  # It comes from a cache, and any repetition in it has been accepted as intended.
            elif not has_streamed:
                self._message_id = message.id
                formats.read_message(message, call, choice)
            formats.read_ending(generation.generation_info or {}, call, choice)
        call.finish()
        self._judge(call)

    def succeed(self, generations: Sequence[Any]) -> None:
        """Called before the answer is cached, and again when the run ends."""
        self._check_result(generations)
        for generation in generations:
            if isinstance(message := getattr(generation, "message", None), AIMessage):
                self._restore_torn_calls(message)
                if RECOVERY_KEY not in message.response_metadata:
                    self._mark(message)
                if not message.usage_metadata and self.origin.retries and (cut := self.origin.retries.attempts):
                    message.usage_metadata = _usage_metadata(cut)  # The stream had no counts to add them to.

    def _restore_torn_calls(self, message: AIMessage) -> None:
        """LangChain completes the JSON of a streamed tool call, and so would run one that the token limit tore."""
        streamed = self._call.tool_calls if self._call and self._was_asked_for_tokens else ()
        for channel in (channel for channel in streamed if not _is_json(channel.text)):
            same = (c for c in reversed(message.tool_calls) if (c["id"], c["name"]) == (channel.call_id, channel.tool))
            if call := next(same, None):
                message.tool_calls[:] = [other for other in message.tool_calls if other is not call]
                invalid = invalid_tool_call(name=call["name"], args=channel.text, id=call["id"], error=None)
                message.invalid_tool_calls.append(invalid)

    def _mark(self, message: Any) -> bool:
        """Say on a recovered answer that it is one, and count the attempts that the response does not count."""
        retries = self.origin.retries
        if retries is None or not retries.attempts:
            return False
        message.response_metadata[RECOVERY_KEY] = recovery_note(retries.attempts)
        if uncounted := retries.attempts[retries.counted :]:
            message.usage_metadata = add_usage(message.usage_metadata, _usage_metadata(uncounted))
        return True

    def fail(self, error: BaseException) -> None:
        """Raises instead if the error is a server's way of cutting a loop."""
        if isinstance(error, RepetitionError):
            self._report_usage(error)
        elif isinstance(error, Exception) and not self._relay and (call := self._own_call()):
            call.fail(str(error))
            if cut := call.judge():
                self._report_usage(cut)
                raise cut from error

    def _report_usage(self, error: RepetitionError) -> None:
        """Usage callbacks hear only of calls that end well, so they are told of the last cut directly."""
        if not error.event.will_retry:
            metadata = {"model_name": error.event.model or "unknown"}
            message = AIMessage("", usage_metadata=_usage_metadata(error.attempts), response_metadata=metadata)
            for handler in self._handlers:
                if isinstance(handler, UsageMetadataCallbackHandler):
                    handler.on_llm_end(LLMResult(generations=[[ChatGeneration(message=message)]]))

    def close(self) -> None:
        """Stop a sync run from a guard around it."""
        self._abandoned_on = threading.get_ident()
        if isinstance(self._relay, SyncRelay):
            self._relay.abandon()

    async def aclose(self) -> None:
        self.close()
        await close_async(self._relay if isinstance(self._relay, AsyncRelay) else None, *self.generators)

    def release(self) -> None:
        """The run is over, or whoever made it has dropped it."""
        if isinstance(self._relay, AsyncRelay) and self._relay.is_open and self._loop:
            self._loop.spawn(self._relay.aclose)
        if self._call:
            self._call.close()
        while self._releases:
            self._releases.pop()()
        _runs.pop(self.run_id, None)
        self._relay, self._prompt, self._metadata, self._handlers, self.generators = None, (), {}, [], []
        self.origin.describe, self.origin.announce, self.on_wire = dict, None, lambda is_reading: None


def _usage_metadata(attempts: Sequence[Attempt]) -> UsageMetadata:
    usage = total_usage(attempts)
    read, written = usage.input_tokens, usage.output_tokens
    return UsageMetadata(input_tokens=read, output_tokens=written, total_tokens=read + written)


def _is_json(text: str) -> bool:
    try:
        json.loads(text or "{}", strict=False)
    except ValueError:
        return False
    return True

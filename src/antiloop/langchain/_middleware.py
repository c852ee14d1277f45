"""The guard, the ladder and the step detector for `create_agent`."""

import uuid
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import get_callback_manager_for_config, var_child_runnable_config

from antiloop._retry import drivers
from antiloop._retry.climb import Climb
from antiloop._sampling.ladder import Ladder
from antiloop._service.arguments import check_choice, check_type
from antiloop._service.error import RepetitionError
from antiloop._service.report import Report, make_event
from antiloop._service.service import DetectorService
from antiloop._streams.readers.langchain import labels_of_metadata
from antiloop.langchain._announce import announcer
from antiloop.langchain._bindings import (
    check_ladder,
    configured,
    instructed,
    portable,
    resample_bound,
    sampling_for_step,
)
from antiloop.langchain._cache import without_caching_loops
from antiloop.langchain._callback import RepetitionCallbackHandler, with_handler
from antiloop.langchain._history import (
    STOP_KEY,
    WARNING_KEY,
    StepLoop,
    find_step_loop,
    warning_about,
    with_warnings,
)


class RepetitionMiddleware(AgentMiddleware[Any, Any, Any]):
    """Retries a model call that loops, and warns, then stops, an agent whose tool calls go in circles.

    Args:
        ladder: The attempts after a loop.
        service: The policy and the listeners.
        on_failure: When the ladder has run out or the warning was ignored: raise the `"error"`, or `"continue"`
            with a last message that says why the agent stopped.
    """

    def __init__(
        self,
        *,
        ladder: Ladder | None = None,
        service: DetectorService | None = None,
        on_failure: Literal["error", "continue"] = "error",
    ) -> None:
        super().__init__()
        check_choice("on_failure", on_failure, "error", "continue")
        self._ladder = check_ladder(ladder)
        self._service = check_type("service", service, DetectorService)
        self._on_failure = on_failure
        self._handler = RepetitionCallbackHandler(service=service)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | AIMessage:
        call = _AgentCall(request, self._ladder, self._service)
        try:
            with call.guarded(self._handler):
                return call.marked(drivers.run_sync(call.climb, lambda _: handler(call.next_request())))
        except RepetitionError as error:
            return self._give_up(error)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | AIMessage:
        call = _AgentCall(request, self._ladder, self._service)
        try:
            with call.guarded(self._handler):
                return call.marked(await drivers.run(call.climb, lambda _: handler(call.next_request())))
        except RepetitionError as error:
            return self._give_up(error)

    def _give_up(self, error: RepetitionError) -> AIMessage:
        if self._on_failure == "error":
            raise error
        event = error.event
        what = "the same tool calls" if event.channel == "steps" else "itself"
        return AIMessage(
            f"Stopped: the model kept repeating {what} ({event.kind}), on {event.attempt} attempts.",
            name=event.agent,
            response_metadata={STOP_KEY: {**event.model_dump(mode="json"), "sample": ""}},
        )


@dataclass
class _NodeRun:
    """What one run of the model node has used up. Retry and fallback middleware call this one several times in it."""

    state: object
    loops: int = 0
    step_error: RepetitionError | None = None


# Each middleware runs in a context of its own, so a run is known by its state. The entry lasts for as long as an outer
# middleware holds the error, whose traceback holds the call.
_node_runs: WeakValueDictionary[int, _NodeRun] = WeakValueDictionary()


class _AgentCall:
    def __init__(self, request: ModelRequest[Any], ladder: Ladder, service: DetectorService | None) -> None:
        self._run = run = _node_runs.setdefault(id(request.state), _NodeRun(request.state))
        self._request = request
        self._warning: str | None = None
        self._model = configured(request.model, var_child_runnable_config.get() or {})
        sampling_of = partial(sampling_for_step, self._model, request.model_settings)
        self.climb = Climb(ladder, sampling_of, service, loops=run.loops)

    @contextmanager
    def guarded(self, handler: RepetitionCallbackHandler) -> Iterator[None]:
        """Through the config, the handler also reaches a model that inner middleware swaps in."""
        if found := find_step_loop(self._request.state.get("messages", ()), self.climb.service.policy):
            self._run.step_error = self._run.step_error or self._report(found)
            if found.warned:
                raise self._run.step_error
            self._warning = warning_about(found.loop)
        token = var_child_runnable_config.set(with_handler(None, handler))
        try:
            yield
        finally:
            var_child_runnable_config.reset(token)
            self._run.loops = self.climb.loops

    def _report(self, found: StepLoop) -> RepetitionError:
        config = ensure_config()
        labels = {
            **labels_of_metadata(config.get("metadata", {})),
            "stream_id": uuid.uuid4().hex,
            "tool": found.tool,
            "sampling": self.climb.sampling,
            "attempt": 1 + found.warned,
            "will_retry": not found.warned,
        }
        event = make_event(found.loop, "steps", labels)
        Report(event, cut=found.warned).publish(self.climb, announcer(get_callback_manager_for_config(config)))
        error = RepetitionError(event)
        error._ladder = self._run  # Other sampling is no answer to it, so no ladder further out takes it up.
        return error

    def next_request(self) -> ModelRequest[Any]:
        request = self._request
        model, settings = request.model, request.model_settings
        messages = with_warnings(request.messages, self._warning, lambda: self.climb.sampling.model)
        if attempt := self.climb.attempt:
            model = self._model
            if attempt.model is not None:
                model, settings = attempt.model, portable(settings)
            model, settings = resample_bound(model, settings, attempt.sampling)
            messages = instructed(messages, attempt.sampling)
        model = without_caching_loops(model, self.climb.service.policy)
        return request.override(model=model, model_settings=settings, messages=messages)

    def marked(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        """Record a warning on the answer to it, which is how the next call knows of it."""
        answer = next((message for message in response.result if isinstance(message, AIMessage)), None)
        if self._warning and answer:
            answer.response_metadata[WARNING_KEY] = self._warning
        return response

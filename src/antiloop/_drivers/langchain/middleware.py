"""The guard, the ladder and the step detector for `create_agent`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

from langchain.agents.middleware import AgentMiddleware, ExtendedModelResponse, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage
from langchain_core.runnables import ensure_config
from langchain_core.runnables.config import get_callback_manager_for_config, var_child_runnable_config
from langgraph.errors import GraphInterrupt
from langgraph.types import Command, interrupt

from antiloop._core.call import make_event
from antiloop._core.events import Action, RepetitionDetected, RepetitionError
from antiloop._core.ladder import Ladder
from antiloop._core.retries import Retries
from antiloop._core.scope import Origin, Scope, checked_scope, open_scopes
from antiloop._core.service import DetectorService, await_listeners, wait_for_listeners
from antiloop._detection.loop import Loop
from antiloop._drivers.langchain import chains
from antiloop._drivers.langchain.callback import ScopeHandler, with_scope
from antiloop._drivers.langchain.history import RESUMED_KEY, STOP_KEY, WARNING_KEY, Turn, warning_about, with_warnings
from antiloop._drivers.langchain.internals import agent_config
from antiloop._drivers.langchain.runs import announcer, policy_in
from antiloop._errors import check_choice
from antiloop._formats.langchain import labels_of_metadata

OnFailure = Literal["error", "continue", "interrupt"]


class RepetitionMiddleware(AgentMiddleware[Any, Any, Any]):
    """Recovers a model call that loops, and redirects, then stops, an agent whose tool calls go in circles.

    Args:
        ladder: The attempts after a loop.
        service: The policy and the listeners.
        on_failure: When the ladder has run out: raise the `"error"`, `"continue"` with a last message that says why
            the agent stopped, or `"interrupt"` the graph so that a person can decide.
        on_loop: `"observe"` only reports, and changes nothing about any request.
    """

    def __init__(
        self,
        *,
        ladder: Ladder | None = None,
        service: DetectorService | None = None,
        on_failure: OnFailure = "error",
        on_loop: Literal["raise", "observe"] = "raise",
    ) -> None:
        super().__init__()
        check_choice("on_failure", on_failure, "error", "continue", "interrupt")
        self._ladder = chains.check_ladder(ladder)
        self._settings = checked_scope(service, on_loop)
        self._on_failure = on_failure

    @property
    def transformers(self) -> tuple[()]:  # type: ignore[override]
        """`create_agent` reads this as it compiles, which is the one moment to reach the whole agent.

        Other middleware, tools and sub-agents call models too, and no hook of a middleware runs around those calls.
        """
        if (config := agent_config()) is not None:
            config["callbacks"] = [ScopeHandler(self._settings)]
        return ()

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        call = _AgentCall(request, self._ladder, self._settings, self._on_failure)
        try:
            with call.guarded():
                for attempt in call.retries:
                    with attempt:
                        response = handler(call.next_request())
                        break
        except RepetitionError as error:
            return call.give_up(error)
        finally:
            wait_for_listeners(call.origin.take_news())
        return call.marked(response)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        call = _AgentCall(request, self._ladder, self._settings, self._on_failure)
        try:
            with call.guarded():
                for attempt in call.retries:
                    with attempt:
                        response = await handler(call.next_request())
                        break
        except RepetitionError as error:
            return call.give_up(error)
        finally:
            await await_listeners(call.origin.take_news())
        return call.marked(response)


@dataclass
class _NodeRun:
    """What one run of the model node has used up. Retry and fallback middleware call this one several times in it."""

    steps_used: int = 0
    step_event: RepetitionDetected | None = None


# An entry lasts for as long as an outer middleware holds the error, whose traceback holds the call.
_node_runs: WeakValueDictionary[object, _NodeRun] = WeakValueDictionary()


class _AgentCall:
    def __init__(self, request: ModelRequest[Any], ladder: Ladder, settings: Scope, on_failure: OnFailure) -> None:
        config = ensure_config()
        self._request, self._on_failure = request, on_failure
        self._is_observing = settings.on_loop == "observe"
        self._scope = scope = Scope(settings.service, settings.on_loop)
        self._metadata = config.get("metadata", {})
        self._config = config
        self.origin = Origin([scope, *open_scopes()], partial(labels_of_metadata, self._metadata))
        self._service = self.origin.services[0]
        self._policy = policy_in(config) or self._service.policy
        # The namespace holds the id of this run of the node.
        node = self._metadata.get("langgraph_checkpoint_ns") or object()
        self._run = _node_runs.setdefault(node, _NodeRun())
        sampling_of = partial(chains.sampling_for_step, request.model, config, request.model_settings)
        ladder = Ladder(steps=()) if self._is_observing else ladder
        scope.retries = self.retries = Retries(ladder, sampling_of, self._service, used=self._run.steps_used)
        scope.ladder = None if ladder.resume == "never" else ladder
        self._marks: dict[str, Any] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Through the config, the scope also reaches a model that inner middleware swaps in."""
        self._judge_steps()
        token = var_child_runnable_config.set(with_scope(None, self._scope))
        try:
            yield
        except GraphInterrupt:
            self._run.steps_used = 0
            raise
        except Exception:
            self._run.steps_used = self.retries.used
            raise
        finally:
            var_child_runnable_config.reset(token)

    def _judge_steps(self) -> None:
        """The first loop in a turn gets a warning, each further one a step of the ladder, and the last one a stop."""
        turn = Turn.of(self._request.state.get("messages", ()))
        system = self._request.system_message.text if self._request.system_message else ""
        found = turn.find_loop(self._policy, system, is_new=self._is_observing)
        steps = len(self.retries.ladder.retries)
        if self._is_observing:
            if found:
                self._report(*found, "observed", 1)
        elif found and turn.warnings > steps:
            self._stop(*found, turn.warnings + 1)
        else:
            self.retries.start_from(min(turn.warnings - (not found), steps))
            if found:
                self._report(*found, "retried" if turn.warnings else "warned", turn.warnings + 1)
                self._marks[WARNING_KEY] = warning_about(found[0], is_last=turn.warnings == steps)

    def _event(self, loop: Loop, tool: str, action: Action, attempt: int) -> RepetitionDetected:
        known = {"tool": tool, "sampling": self.retries.setup.sampling, "attempt": attempt}
        labels = {**self.origin.labels({}), **known, "will_retry": action in ("warned", "retried")}
        return make_event(loop, "steps", action, labels)

    def _report(self, loop: Loop, tool: str, action: Action, attempt: int) -> RepetitionDetected:
        if self._run.step_event is None:
            self._publish(self._event(loop, tool, action, attempt))
        return self._run.step_event  # type: ignore[return-value]

    def _publish(self, event: RepetitionDetected) -> None:
        self._run.step_event = event
        self.origin.announce = announcer(get_callback_manager_for_config(self._config))
        self.origin.publish(event)
        if event.action == "cut":
            self._service._count("exhausted")

    def _stop(self, loop: Loop, tool: str, attempt: int) -> None:
        if self._on_failure != "interrupt":
            # Other sampling is no answer to it, so no ladder further out takes it up.
            raise RepetitionError(self._report(loop, tool, "cut", attempt), exhausted=True)
        event = self._event(loop, tool, "cut", attempt)
        try:
            answer = interrupt(_without_sample(event))
        except GraphInterrupt:
            self._publish(event)  # The node runs again when it is resumed, and that is not another loop.
            raise
        self._marks[RESUMED_KEY] = True
        if isinstance(answer, str) and answer.strip():
            self._marks[WARNING_KEY] = answer

    def next_request(self) -> ModelRequest[Any]:
        request, retries = self._request, self.retries
        if self._is_observing:
            return request
        model, settings = request.model, request.model_settings
        messages = with_warnings(request.messages, self._marks.get(WARNING_KEY), lambda: retries.setup.sampling.model)
        if retries.is_changed:
            model = chains.configured(model, self._config)
            if retries.setup.model is not None:
                model, settings = retries.setup.model, chains.portable(settings)
            model, settings = chains.resample_bound(model, settings, retries.setup.sampling)
            messages = chains.instructed(messages, retries.setup.sampling)
        return request.override(model=model, model_settings=settings, messages=messages)

    def marked(self, response: ModelResponse[Any]) -> ModelResponse[Any]:
        """Record a warning on the answer to it, which is how the next call knows of it."""
        if answer := next((message for message in response.result if isinstance(message, AIMessage)), None):
            answer.response_metadata.update(self._marks)
        return response

    def give_up(self, error: RepetitionError) -> ModelResponse[Any] | ExtendedModelResponse[Any]:
        event = error.event
        while self._on_failure == "interrupt":
            # Each earlier answer of the person has already had its run of this node, and returns at once.
            self._run.steps_used = 0
            interrupt(_without_sample(event))
        if self._on_failure == "error":
            raise error
        what = "the same tool calls" if event.channel == "steps" else "itself"
        message = AIMessage(
            f"Stopped: the model kept repeating {what} ({event.kind}), on {event.attempt} attempts.",
            name=event.agent,
            response_metadata={STOP_KEY: _without_sample(event)},
        )
        response: ModelResponse[Any] = ModelResponse([message])
        # An agent that waits for structured output would take this message for one more failed try.
        ending: Command[Any] = Command(update={"jump_to": "end"})
        return ExtendedModelResponse(response, ending) if self._request.response_format else response


def _without_sample(event: RepetitionDetected) -> dict[str, Any]:
    """This goes into a checkpoint, which must hold no looped text."""
    return {**event.model_dump(mode="json"), "sample": ""}
